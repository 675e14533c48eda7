"""The card, its slices, and the folder of tools that build.py fills."""

import os
import re
import shutil
import statistics
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from children import Failed, start

TOOLS = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "vivad-card"
SLICES = [4, 8]
BUSY_PERCENT = 50
ENVIRONMENT = {
    # A card newer than a T4 compiles the PTX at its first run. This is the largest cache that the driver allows.
    "CUDA_CACHE_MAXSIZE": str(4 << 30),
    # CUDA then numbers the cards as nvidia-smi does.
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
}


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    driver: str

    @property
    def is_t4(self) -> bool:
        return re.search(r"\bT4\b", self.name) is not None


@dataclass(frozen=True)
class Place:
    """The whole card, or a slice of it."""

    card: DeviceProperties
    multiprocessors: int | None = None

    def __str__(self) -> str:
        if self.multiprocessors is None:
            return f"the whole {self.card.name}"
        return f"{self.multiprocessors} multiprocessors of {self.card.name}"

    def environment(self, tools: Path) -> dict[str, str]:
        if self.multiprocessors is None:
            return ENVIRONMENT
        return ENVIRONMENT | {"SLICE_SMS": str(self.multiprocessors), "LD_PRELOAD": str(tools / "slice.so")}

    def confirm(self, errors: str, processes: int = 1) -> None:
        """slice.so says what it was granted. A process that made its streams some other way had the whole card."""
        if self.multiprocessors is not None and errors.count(f"slice: {self.multiprocessors} of ") < processes:
            raise Failed(f"the process was not confined to {self}")


def query(fields: str, *options: str) -> list[str]:
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    return ["nvidia-smi", f"--id={first}", f"--query-gpu={fields}", "--format=csv,noheader,nounits", *options]


@contextmanager
def watch_clock(log: Path, notes: list[str]) -> Iterator[None]:
    """Adds a note on the clock while the card was busy. A T4 at its power cap may run at half of its boost clock."""
    if not shutil.which("nvidia-smi"):
        yield
        return
    with start(query("utilization.gpu,clocks.sm,power.draw", "--loop-ms=250"), {}, log) as child:
        yield
    samples = re.findall(r"^(\d+), (\d+), ([\d.]+)$", child.output(), re.MULTILINE)
    busy = [(int(clock), float(watts)) for use, clock, watts in samples if int(use) >= BUSY_PERCENT]
    if busy:
        clocks, watts = zip(*busy, strict=True)
        notes.append(
            f"- While busy, the clock was {statistics.median(clocks):.0f} MHz (median; {min(clocks)} to {max(clocks)}),"
            f" at {statistics.median(watts):.0f} W."
        )


def find_card(logs: Path, deadline: float) -> DeviceProperties:
    command = query("name,driver_version")
    with start(command, {}, logs / "nvidia-smi") as child:
        child.wait(deadline)
    name, _, driver = child.output().strip().rpartition(", ")
    return DeviceProperties(name, driver)


def try_slice(place: Place, tools: Path, logs: Path, deadline: float) -> None:
    """Raises unless the driver grants a slice of just this size."""
    library = tools / "slice.so"
    if not library.exists():
        raise Failed("slice.so is missing; run benches/card/build.py")
    command = [sys.executable, "-c", "import ctypes, sys; ctypes.CDLL(sys.argv[1]).slice_stream()", str(library)]
    with start(command, place.environment(tools), logs / f"slice-{place.multiprocessors}") as child:
        child.wait(deadline)
    place.confirm(child.errors())
