"""Checks and measures vivad on a card within one deadline, and writes one report. See docs/internals/card.md."""

import argparse
import shutil
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import machine
from children import Failed, OutOfTime
from job import Job, Paths, Skipped
from machine import DeviceProperties, Place
from parts import PARTS, Part
from report import Report, Result

# The share of the time that is kept for killing the last child and removing the weights.
CLOSING_SHARE = 0.01
PROBE_S = 15


@dataclass
class Turn:
    part: Part
    place: Place
    result: Result
    # The same part's result on the smaller slice. A turn that has one gets no share, and runs only if time is left.
    first: Result | None = None


def survey(paths: Paths, notes: list[str], end: float) -> list[Place]:
    """Where to measure: the slices that the driver grants, or else the whole card."""
    deadline = min(time.monotonic() + PROBE_S, end)
    try:
        card = machine.find_card(paths.logs, deadline)
    except (Failed, OSError) as error:
        notes.append(f"nvidia-smi did not name the card: {error}")
        card = DeviceProperties("unknown card", "unknown")
    if card.is_t4:
        return [Place(card)]
    places = []
    for multiprocessors in machine.SLICES:
        place = Place(card, multiprocessors)
        try:
            machine.try_slice(place, paths.tools, paths.logs, deadline)
            places.append(place)
        except Failed as error:
            notes.append(f"Nothing ran on {place}: {error}")
    return places or [Place(card)]


def plan(parts: list[Part], places: list[Place]) -> list[Turn]:
    turns = []
    for part in parts:
        place = places[0] if part.sliced else Place(places[0].card)
        turns.append(Turn(part, place, Result(part.name, str(place))))
    repeats = [
        Turn(turn.part, place, Result(turn.part.name, str(place)), first=turn.result)
        for place in places[1:]
        for turn in turns
        if turn.part.repeated
    ]
    return turns + repeats


def take(turn: Turn, job: Job) -> None:
    result = turn.result
    began = time.monotonic()
    try:
        if began + (turn.first.seconds if turn.first else 0) >= job.deadline:
            raise Skipped("too little time was left")
        turn.part.measure(job)
        result.status = "done"
    except Skipped as error:
        result.status = "skipped"
        result.reason = str(error)
    except Exception as error:  # noqa: BLE001 (no fault in one part may end the run)
        result.status = "skipped" if turn.first and isinstance(error, OutOfTime) else "failed"
        result.reason = str(error) if isinstance(error, Failed) else repr(error)
    result.seconds = time.monotonic() - began


def run(parts: list[Part], paths: Paths, out: Path, seconds: float) -> Report:
    end = time.monotonic() + seconds * (1 - CLOSING_SHARE)
    notes: list[str] = []
    places = survey(paths, notes, end)
    turns = plan(parts, places)
    report = Report(places[0].card.name, places[0].card.driver, notes, [turn.result for turn in turns])
    report.write(out)
    deadline = time.monotonic()
    seconds_a_share = (end - deadline) / sum(part.share for part in parts)
    for turn in turns:
        # Deadlines add up from the start, so the time that one part leaves goes to the next.
        deadline = end if turn.first else deadline + turn.part.share * seconds_a_share
        log = paths.logs / f"{turn.part.name}-{turn.place.multiprocessors or 'whole'}-clock"
        with machine.watch_clock(log, turn.result.notes):
            take(turn, Job(paths, turn.place, deadline, turn.result, report.results))
        report.write(out)
        print(f"{turn.part.name}, on {turn.place}: {turn.result.status}", file=sys.stderr)
    return report


def chosen_parts(text: str) -> list[Part]:
    names = text.split(",")
    if unknown := set(names) - {part.name for part in PARTS}:
        raise argparse.ArgumentTypeError(f"no part is named {', '.join(sorted(unknown))}")
    return [part for part in PARTS if part.name in names]


def main() -> int:
    names = ", ".join(part.name for part in PARTS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vivad", required=True, metavar="PATH", help="a binary built with the cuda feature")
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="where the report and the logs go")
    parser.add_argument("--minutes", type=float, default=8, help="the deadline of the whole run [default: 8]")
    parser.add_argument("--only", type=chosen_parts, default=PARTS, metavar="PARTS", help=f"some of: {names}")
    parser.add_argument("--tools", type=Path, default=machine.TOOLS, metavar="DIR", help="what build.py built")
    parser.add_argument("--weights", type=Path, metavar="FILE", help="keep the seeded GGUF file here between runs")
    arguments = parser.parse_args()
    vivad = shutil.which(arguments.vivad)
    if vivad is None:
        parser.error(f"{arguments.vivad} is not a program")
    if not arguments.minutes > 0:
        parser.error("--minutes must be above 0")
    # Children are in groups of their own, so a signal must unwind this process to end them.
    for number in [signal.SIGTERM, signal.SIGHUP]:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    logs = arguments.out.resolve() / "logs"
    logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="vivad-card-") as scratch:
        paths = Paths(
            vivad=Path(vivad).absolute(),
            tools=arguments.tools.resolve(),
            weights=(arguments.weights or Path(scratch, "qwen3.gguf")).resolve(),
            logs=logs,
            scratch=Path(scratch),
        )
        report = run(arguments.only, paths, arguments.out, 60 * arguments.minutes)
    print(*report.notes, *report.gaps(), *report.problems(), arguments.out / "report.md", sep="\n")
    return 1 if report.problems() else 0


if __name__ == "__main__":
    sys.exit(main())
