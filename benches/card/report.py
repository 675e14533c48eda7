"""What a run found, and its two files: report.json and report.md."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal


@dataclass
class Figure:
    name: str
    value: float
    unit: str
    against: str | None = None
    baseline: float | None = None
    # The least speedup that is wanted over the baseline.
    target: float | None = None
    # The greatest value that is wanted.
    limit: float | None = None

    @property
    def speedup(self) -> float | None:
        if not self.baseline or not self.value:
            return None
        return self.value / self.baseline if self.unit.endswith("/s") else self.baseline / self.value

    @property
    def missed(self) -> bool:
        too_slow = self.target is not None and (self.speedup is None or not self.speedup >= self.target)
        return too_slow or (self.limit is not None and not self.value <= self.limit)

    @property
    def wanted(self) -> str:
        if self.target is not None:
            return f"at least {self.target:.3g}×"
        return "" if self.limit is None else f"at most {number(self.limit)}"

    def row(self) -> str:
        cells = [
            self.name,
            f"{number(self.value)} {self.unit}",
            "" if self.baseline is None else f"{self.against}: {number(self.baseline)}",
            "" if self.speedup is None else f"{self.speedup:.2f}×",
            self.wanted + (", **missed**" if self.missed else ""),
        ]
        return f"| {' | '.join(cells)} |"


@dataclass
class Result:
    """One part, on the whole card or on one slice."""

    part: str
    on: str
    status: Literal["not run", "done", "skipped", "failed"] = "not run"
    reason: str = ""
    seconds: float = 0.0
    kernels: dict[str, str] = field(default_factory=dict)
    figures: list[Figure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def section(self) -> list[str]:
        lines = [f"## {self.part}, on {self.on}", ""]
        lines += [f"{self.status.capitalize()}, after {self.seconds:.0f} s. {self.reason}".strip(), ""]
        for role, kernels in self.kernels.items():
            lines += [f"The {role} kernels: {kernels}", ""]
        if self.figures:
            lines += ["| Work | vivad | Beside | Speedup | Target |", "|---|---|---|---|---|"]
            lines += [*(figure.row() for figure in self.figures), ""]
        return [*lines, *self.notes, ""] if self.notes else lines


@dataclass
class Report:
    card: str
    driver: str
    notes: list[str]
    results: list[Result]

    def problems(self) -> list[str]:
        found = []
        for result in self.results:
            where = f"{result.part}, on {result.on},"
            if result.status == "failed":
                found.append(f"{where} failed: {result.reason}")
            found += [f"{where} missed: {one.name}, {one.wanted}" for one in result.figures if one.missed]
        return found

    def gaps(self) -> list[str]:
        return [
            f"{result.part}, on {result.on}: {result.reason or result.status}"
            for result in self.results
            if result.status in ("not run", "skipped")
        ]

    def markdown(self) -> str:
        lines = [f"# vivad on {self.card}", "", f"Driver: {self.driver}", ""]
        for title, items in {"Notes": self.notes, "Problems": self.problems(), "Not measured": self.gaps()}.items():
            if items:
                lines += [f"## {title}", "", *(f"- {item}" for item in items), ""]
        for result in self.results:
            if result.status in ("done", "failed") or result.figures:
                lines += result.section()
        return "\n".join(lines)

    def write(self, folder: Path) -> None:
        data = asdict(self)
        data["problems"] = self.problems()
        for result, saved in zip(self.results, data["results"], strict=True):
            for figure, fields in zip(result.figures, saved["figures"], strict=True):
                fields.update(speedup=figure.speedup, missed=figure.missed)
        unfinished = folder / "report.part"
        for name, text in {"report.json": json.dumps(data, indent=2), "report.md": self.markdown()}.items():
            unfinished.write_text(text, encoding="utf-8")
            unfinished.replace(folder / name)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
