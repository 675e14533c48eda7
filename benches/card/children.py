"""Child processes that end by a deadline, each in a process group of its own."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[str | Path]


class Failed(Exception):
    """A part cannot go on. The message says why."""


class OutOfTime(Failed):
    pass


@dataclass
class Child:
    process: subprocess.Popen[bytes]
    stdout: Path
    stderr: Path

    def output(self) -> str:
        return self.stdout.read_text(encoding="utf-8", errors="replace")

    def errors(self) -> str:
        return self.stderr.read_text(encoding="utf-8", errors="replace")

    def failure(self) -> Failed:
        last_lines = " ".join(self.errors().splitlines()[-3:])[-500:]
        return Failed(f"{self.stderr.stem} exited with {self.process.returncode}: {last_lines}")

    def wait(self, deadline: float) -> None:
        try:
            self.process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            raise OutOfTime(f"{self.stderr.stem} ran out of time and was killed") from None
        if self.process.returncode:
            raise self.failure()


@contextmanager
def start(command: Command, environment: Mapping[str, str], log: Path) -> Iterator[Child]:
    """Output goes to LOG.out and LOG.err. On leaving, the child and all that it started are killed."""
    stdout = log.with_suffix(".out")
    stderr = log.with_suffix(".err")
    with stdout.open("wb") as output, stderr.open("wb") as errors:
        process = subprocess.Popen(
            command,
            env={**os.environ, **environment},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        )
    try:
        yield Child(process, stdout, stderr)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        # A process that is stuck in the driver can outlive SIGKILL.
        with suppress(subprocess.TimeoutExpired):
            process.wait(3)
