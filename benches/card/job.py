"""What one part has to work with: a place on the card, a deadline, and a result to fill."""

import json
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import children
from children import Child, Command
from machine import Place
from report import Result

HERE = Path(__file__).resolve().parent


class Skipped(Exception):
    """A tool that the part needs is missing. The message says which."""


@dataclass(frozen=True)
class Paths:
    vivad: Path
    tools: Path
    weights: Path
    logs: Path
    scratch: Path


@dataclass
class Job:
    paths: Paths
    place: Place
    deadline: float
    result: Result
    earlier: list[Result]

    def tool(self, name: str) -> Path:
        path = self.paths.tools / name
        if not path.exists():
            raise Skipped(f"{name} is missing; run benches/card/build.py")
        return path

    def start(
        self, name: str, command: Command, environment: Mapping[str, str] | None = None
    ) -> AbstractContextManager[Child]:
        log = self.paths.logs / f"{self.result.part}-{self.place.multiprocessors or 'whole'}-{name}"
        return children.start(command, {**self.place.environment(self.paths.tools), **(environment or {})}, log)

    def run(self, name: str, command: Command) -> str:
        """The output of a program that works on the card."""
        with self.start(name, command) as child:
            child.wait(self.deadline)
        self.place.confirm(child.errors())
        return child.output()

    def bench_command(self, *arguments: str | Path) -> Command:
        return [self.paths.vivad, "bench", "--json", "--device", "cuda", *arguments]

    def bench(self, *arguments: str | Path) -> Any:
        output = json.loads(self.run("vivad", self.bench_command(*arguments)))
        self.result.kernels = output.get("kernels", {})
        return output

    def weights(self) -> Path:
        if not self.paths.weights.exists():
            command: Command = [sys.executable, HERE / "weights.py", self.paths.weights]
            with children.start(command, {}, self.paths.logs / "weights") as child:
                child.wait(self.deadline)
        return self.paths.weights

    def llm_config(self, *lines: str) -> Path:
        """A config of the seeded LLM alone, in the t4 profile's budget."""
        path = self.paths.scratch / "models.toml"
        common = [
            "device.kind = 'cuda'",
            "device.memory_budget = '14GiB'",
            f"llm.model = {json.dumps(str(self.weights()), ensure_ascii=False)}",
            "llm.context = 8192",
        ]
        path.write_text("\n".join([*common, *lines]), encoding="utf-8")
        return path
