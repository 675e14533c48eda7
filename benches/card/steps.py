"""Cuts a trace from trace.so into steps, at each copy to the host, and says where each kind of step spends its time."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

# Work that ran fewer times than this is loading or warming up.
MIN_REPEATS = 3
KERNELS_SHOWN = 10


@dataclass(slots=True)
class Launch:
    start_ns: int
    end_ns: int
    # A kernel's grid, or a copy's bytes.
    size: str
    name: str


Step = list[Launch]


def read(lines: Iterable[str]) -> list[Launch]:
    launches = []
    for line in lines:
        # A process that was killed leaves its last line unfinished.
        if line.endswith("\n"):
            start, end, size, name = line[:-1].split("\t")
            launches.append(Launch(int(start), int(end), size, name))
    return sorted(launches, key=lambda launch: launch.start_ns)


def duration_ms(step: Step) -> float:
    return (step[-1].end_ns - step[0].start_ns) / 1e6


def kinds(launches: list[Launch]) -> list[list[Step]]:
    """Steps are of one kind if they launch the same kernels on the same grids."""
    found: dict[tuple[str, ...], list[Step]] = defaultdict(list)
    step: Step = []
    for launch in launches:
        step.append(launch)
        if launch.name == "copy to host":
            kernels = tuple(one.name + one.size for one in step if not one.name.startswith("copy "))
            if kernels:
                found[kernels].append(step)
            step = []
    return [steps for steps in found.values() if len(steps) >= MIN_REPEATS]


def short_name(symbol: str) -> str:
    """The function's name in a mangled symbol, without its template arguments."""
    mangled = re.match(r"_ZL?(\d+)(.*)", symbol)
    return mangled[2][: int(mangled[1])] if mangled else symbol


def summary(lines: Iterable[str]) -> list[str]:
    """Markdown for the median step of each kind."""
    text = []
    for steps in kinds(read(lines)):
        step = sorted(steps, key=duration_ms)[len(steps) // 2]
        busy_ns: Counter[str] = Counter()
        calls: Counter[str] = Counter()
        for launch in step:
            name = short_name(launch.name)
            busy_ns[name] += launch.end_ns - launch.start_ns
            calls[name] += 1
        text.append(
            f"- {len(steps)} steps of {duration_ms(step):.2f} ms, busy for {busy_ns.total() / 1e6:.2f}, "
            f"with {len(step)} kernels and copies and {step[-1].size} bytes back"
        )
        text += [f"  - `{name}` × {calls[name]}: {ns / 1e6:.2f} ms" for name, ns in busy_ns.most_common(KERNELS_SHOWN)]
    return text
