"""Builds slice.so, trace.so and the llama.cpp peer for run.py. It needs nvcc on PATH, gcc, g++ and CMake."""

import argparse
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import machine
import weights
from prune_llama import prune

HERE = Path(__file__).resolve().parent
LLAMA_OPTIONS = [
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_CUDA=ON",
    # Like vivad, the peer runs a T4's code on every card.
    "-DCMAKE_CUDA_ARCHITECTURES=75",
    "-DGGML_CUDA_FA_QUANTS=f16-f16",
    "-DGGML_CUDA_NCCL=OFF",
    "-DGGML_NATIVE=OFF",
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in ["APP", "COMMON", "EXAMPLES", "SERVER", "TESTS", "TOOLS"]),
]


def call(*command: str | Path) -> None:
    subprocess.run(command, check=True, env=os.environ | machine.ENVIRONMENT)


def cuda_file(pattern: str) -> Path:
    """A file of the CUDA toolkit, or of NVIDIA's Python packages."""
    nvcc = shutil.which("nvcc")
    roots = [Path(nvcc).resolve().parents[1]] if nvcc else []
    if packages := importlib.util.find_spec("nvidia"):
        roots += map(Path, packages.submodule_search_locations or [])
    for root in roots:
        for path in root.rglob(pattern):
            return path
    raise FileNotFoundError(f"{pattern} is not in the toolkit of the nvcc on PATH, or in NVIDIA's Python packages")


def build_slice(tools: Path) -> None:
    headers = cuda_file("cuda_runtime_api.h").parent
    libraries = [f"-L{cuda_file('libcuda.so').parent}", "-lcuda", "-ldl", "-lpthread"]
    call("gcc", "-shared", "-fPIC", "-O2", HERE / "slice.c", "-o", tools / "slice.so", f"-I{headers}", *libraries)


def build_trace(tools: Path) -> None:
    headers = [f"-I{cuda_file(name).parent}" for name in ["cuda_runtime_api.h", "cupti_activity.h"]]
    cupti = cuda_file("libcupti.so*")
    libraries = [str(cupti), f"-Wl,-rpath,{cupti.parent}"]
    call("g++", "-shared", "-fPIC", "-O2", HERE / "trace.cpp", "-o", tools / "trace.so", *headers, *libraries)


def stubs(library: Path) -> str:
    """C++ that defines each function that pruning took out of the library, to abort with its name."""
    listing = subprocess.run(["ldd", "-r", library], check=False, capture_output=True, text=True)
    missing = set(re.findall(r"undefined symbol: ((?:_Z|ggml_)\w+)\s", listing.stdout + listing.stderr))
    lines = ["#include <cstdio>", "#include <cstdlib>"]
    for name in sorted(missing):
        lines.append(
            f'extern "C" void {name}() {{ fputs("{name} was pruned; build with --whole\\n", stderr); abort(); }}'
        )
    return "\n".join(lines)


def build_llama(tools: Path, source: Path, whole: bool) -> None:
    folder = tools / "llama"
    driver = tools / "llama_driver"
    shutil.rmtree(folder, ignore_errors=True)
    driver.unlink(missing_ok=True)
    if not whole:
        prune(source, folder / "source")
        source = folder / "source"
    call("cmake", "-S", source, "-B", folder / "build", *LLAMA_OPTIONS)
    call("cmake", "--build", folder / "build", "--target", "llama", "--parallel", str(len(os.sched_getaffinity(0))))
    built = folder / "build/bin"
    (folder / "stubs.cpp").write_text(stubs(built / "libggml-cuda.so"))
    sources = [HERE / "llama_driver.cpp", folder / "stubs.cpp"]
    headers = [f"-I{source / 'include'}", f"-I{source / 'ggml/include'}"]
    libraries = [f"-L{built}", "-lllama", "-lggml", f"-Wl,-rpath,{built}", "-Wl,--allow-shlib-undefined"]
    call("g++", "-std=c++17", "-O2", "-rdynamic", *sources, "-o", driver, *headers, *libraries)
    if shutil.which("nvidia-smi"):
        # This proves the pruned build, and fills the driver's cache of compiled PTX before the timed run.
        weights.write(folder / "tiny.gguf", weights.TINY)
        call(driver, folder / "tiny.gguf", "shapes")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama", type=Path, metavar="DIR", help="llama.cpp's source; without it, no peer is built")
    parser.add_argument("--whole", action="store_true", help="build all of llama.cpp's kernels, which is slow")
    parser.add_argument("--tools", type=Path, default=machine.TOOLS, metavar="DIR", help="[default: %(default)s]")
    arguments = parser.parse_args()
    tools = arguments.tools.resolve()
    tools.mkdir(parents=True, exist_ok=True)
    builds: dict[str, Callable[[Path], None]] = {"slice.so": build_slice, "trace.so": build_trace}
    if arguments.llama:
        builds["llama_driver"] = lambda tools: build_llama(tools, arguments.llama.resolve(), arguments.whole)
    failures = []
    for name, build in builds.items():
        try:
            build(tools)
            print(f"built {tools / name}")
        except (OSError, subprocess.CalledProcessError) as error:
            failures.append(f"{name} failed: {error}")
    for failure in failures:
        print(failure, file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
