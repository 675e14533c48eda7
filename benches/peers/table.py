"""The side-by-side table, and the ways in which both sides are timed."""

import json
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from serving import VIVAD

THREADS = len(os.sched_getaffinity(0))
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "vivad-peers"


def timed(work: Callable[[], object]) -> Callable[[], float]:
    def milliseconds() -> float:
        start = time.perf_counter()
        work()
        return (time.perf_counter() - start) * 1000

    return milliseconds


def in_turns(rounds: int, *sides: Callable[[], float]) -> list[float]:
    """Each side's best time. They take turns, so that a machine whose speed drifts treats them alike."""
    best = [float("inf")] * len(sides)
    for _ in range(rounds):
        for index, side in enumerate(sides):
            # Idle threads spin for a while, and would be charged to the next side.
            time.sleep(0.3)
            best[index] = min(best[index], side())
    return best


def bench(*arguments: str | Path) -> dict[str, float]:
    """The figures of `vivad bench`, by name."""
    report = json.loads(subprocess.check_output([VIVAD, "bench", "--json", "--only=shapes", *arguments]))
    return {figure["name"]: figure["value"] for figure in report["figures"]}


def head() -> None:
    print("| Work | vivad | Peer | Speed against it | Target |\n|---|---|---|---|---|")


def row(work: str, ours: float, peer: str, theirs: float, target: float = 1.0, unit: str = "ms") -> None:
    ratio = ours / theirs if unit.endswith("/s") else theirs / ours
    ours_text, theirs_text = (f"{value:,.{int(value < 100)}f} {unit}" for value in (ours, theirs))
    verdict = "" if ratio >= target else ", missed"
    print(f"| {work} | {ours_text} | {peer}: {theirs_text} | {ratio:.2f}× | {target}×{verdict} |", flush=True)
