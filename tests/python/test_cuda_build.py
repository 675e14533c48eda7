"""What can be checked of a build with the cuda feature on a machine with no GPU. VIVAD_CUDA_BIN names it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "benches"))
import machine_code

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


def test_kernels_have_machine_code_for_a_t4_and_ptx_for_newer_cards():
    compiled, ptx = (run("cuobjdump", kind, BINARY).stdout.count("sm_75") for kind in ["--list-elf", "--list-ptx"])
    assert ptx == compiled > 0


def test_the_shipped_machine_code_dequantises_a_tile_in_at_most_160_f16_instructions():
    names = [f"quantized_matmul_{tokens}" for tokens in range(8, 65, 8)]
    kernels = machine_code.kernels(Path(BINARY), names)
    assert [kernel.name for kernel in kernels] == names
    for tiles_of_tokens, kernel in enumerate(kernels, 1):
        # One loop is for Q4_K and one for Q6_K. Each of a tile's 128 pairs of weights takes an instruction.
        f16 = [loop.f16 for loop in kernel.loops if loop.mma == 64 * tiles_of_tokens]
        assert len(f16) == 2 and all(128 <= count <= 160 for count in f16), kernel


def test_the_hot_kernels_spill_nothing_and_keep_eight_warps_on_a_t4s_multiprocessor():
    report = json.loads(run(BINARY, "bench", "--json", "--device=cpu", "--only=kernels").stdout)
    figures = {figure["name"]: figure["value"] for figure in report["figures"]}
    kernels = {name.split(":")[0] for name in figures}
    assert {"quantized_matmul_24", "paged_attention_128_int8", "attention_128_f32_f16", "sample"} <= kernels
    assert {"prefill_attention_128_int8", "add_rms_norm", "silu_and_mul"} <= kernels
    assert {"tiled_matmul_128_f16", "tiled_matmul_128_int8", "skinny_matmul_8_f16", "sample_f16"} <= kernels
    for kernel in kernels:
        assert figures[f"{kernel}: spills"] == 0 and figures[f"{kernel}: warps"] >= 8, kernel
