"""Counts the sm_75 instructions of the kernels' tensor-core loops. It needs cuobjdump and nvdisasm, and no GPU.

A quarter of a Turing multiprocessor issues one instruction a cycle. HMMA holds it for 8 cycles and IMMA for 4. Other
f16 arithmetic shares their pipe, and holds it for 2. A loop's cycles are the sum, with every branch inside it counted.
That is what a loop costs when nothing waits, so compare two builds by it, and do not read it as a time.
"""

import argparse
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

CYCLES = {"HMMA": 8, "IMMA": 4, "HADD2": 2, "HMUL2": 2, "HFMA2": 2}
INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z0-9_]+)([^;]*);")


@dataclass(frozen=True)
class Counts:
    instructions: int
    mma: int
    f16: int
    cycles: int


@dataclass(frozen=True)
class Kernel:
    name: str
    # The innermost loops that have an mma, in the order of their addresses.
    loops: list[Counts]
    outside: Counts


def count(opcodes: Sequence[str]) -> Counts:
    return Counts(
        instructions=len(opcodes),
        mma=sum(opcode.endswith("MMA") for opcode in opcodes),
        f16=sum(CYCLES.get(opcode) == 2 for opcode in opcodes),
        cycles=sum(CYCLES.get(opcode, 1) for opcode in opcodes),
    )


def read_kernel(listing: str) -> Kernel:
    opcodes: dict[int, str] = {}
    loops: list[range] = []
    for place, condition, opcode, operands in INSTRUCTION.findall(listing):
        address = int(place, 16)
        opcodes[address] = opcode
        # A jump back with no condition returns from the slow path of a shuffle, and closes no loop.
        target = re.search(r"0x([0-9a-f]+)\s*$", operands) if opcode == "BRA" and condition else None
        if target and int(target[1], 16) < address:
            loops.append(range(int(target[1], 16), address + 1))

    def within(loop: range) -> list[str]:
        return [opcode for address, opcode in opcodes.items() if address in loop]

    loops = [loop for loop in loops if count(within(loop)).mma]
    innermost = [a for a in loops if not any(b != a and b.start >= a.start and b.stop <= a.stop for b in loops)]
    outside = [opcode for address, opcode in opcodes.items() if not any(address in loop for loop in innermost)]
    return Kernel(listing.split()[0], [count(within(loop)) for loop in innermost], count(outside))


def kernels(program: Path, names: Sequence[str]) -> list[Kernel]:
    """The named kernels of a vivad binary, or of a cubin."""
    command = ["cuobjdump", "--dump-sass", "--function", ",".join(names), str(program)]
    listing = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return sorted(map(read_kernel, listing.split("Function : ")[1:]), key=lambda kernel: names.index(kernel.name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    parser.add_argument("kernels", nargs="+")
    arguments = parser.parse_args()
    print(f"{'':38}instructions    mma    f16  cycles")
    for kernel in kernels(arguments.program, arguments.kernels):
        for part, counts in [*(("loop", loop) for loop in kernel.loops), ("rest", kernel.outside)]:
            print(f"{kernel.name:32}{part:6}{counts.instructions:12}{counts.mma:7}{counts.f16:7}{counts.cycles:8}")


if __name__ == "__main__":
    main()
