"""What can be checked of a build with the cuda feature on a machine with no GPU. VIVAD_CUDA_BIN names it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

BINARY = os.environ.get("VIVAD_CUDA_BIN")
pytestmark = pytest.mark.skipif(not BINARY, reason="needs VIVAD_CUDA_BIN and the CUDA toolkit")


def run(*command, **environment):
    return subprocess.run(command, check=False, capture_output=True, text=True, env=os.environ | environment)


def test_it_plans_where_nvidias_driver_is_not_installed():
    needed = run("readelf", "--dynamic", BINARY).stdout
    assert "libcublas" in needed and "libcuda.so" not in needed
    assert json.loads(run(BINARY, "plan", "--profile=t4", "--json").stdout)["device"] == "cuda"


def test_its_calls_reach_the_driver_that_is_installed(tmp_path):
    # The toolkit's stub answers every call with an error of its own.
    shutil.copy(Path(os.environ["CUDA_HOME"]) / "lib/stubs/libcuda.so", tmp_path / "libcuda.so.1")
    libraries = f"{tmp_path}:{os.environ.get('LD_LIBRARY_PATH', '')}"
    assert "CUDA_ERROR_STUB_LIBRARY" in run(BINARY, "doctor", "--device=cuda", LD_LIBRARY_PATH=libraries).stderr


def test_candles_kernels_have_ptx_for_cards_newer_than_a_t4():
    machine_code, ptx = (run("cuobjdump", kind, BINARY).stdout.count("sm_75") for kind in ["--list-elf", "--list-ptx"])
    assert ptx == machine_code > 0


def test_the_hot_kernels_spill_nothing_and_keep_eight_warps_on_a_t4s_multiprocessor():
    report = json.loads(run(BINARY, "bench", "--json", "--device=cpu", "--only=kernels").stdout)
    figures = {figure["name"]: figure["value"] for figure in report["figures"]}
    kernels = {name.split(":")[0] for name in figures}
    assert {"quantized_matmul_24", "paged_attention_128_int8", "attention_128_f32_f16", "sample"} <= kernels
    assert {"tiled_matmul_128_f16", "tiled_matmul_128_int8", "skinny_matmul_8_f16", "greedy"} <= kernels
    for kernel in kernels:
        assert figures[f"{kernel}: spills"] == 0 and figures[f"{kernel}: warps"] >= 8, kernel
