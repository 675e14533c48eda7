"""The card script, with small fake programs in place of the card, of vivad and of llama.cpp."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import gguf
import numpy as np
import pytest
from conftest import ROOT, until

CARD = ROOT / "benches/card"
sys.path.insert(0, str(CARD))

import quotes  # noqa: E402
import steps  # noqa: E402
import weights  # noqa: E402

SHAPES = ["prefill of 512", *(f"decode of {n} at 512" for n in [1, 8, 16, 32]), "decode of 1 at 6000"]
SHAPES.append("decode of 8 at 6000")

VIVAD = f"""
if "SLICE_SMS" in os.environ and "ESCAPE" not in os.environ:
    print("slice:", os.environ["SLICE_SMS"], "of 132 multiprocessors", file=sys.stderr)
if "doctor" in sys.argv:
    check = dict(name="matmul", passed=False, failure=None, error=0.5, tolerance=0.003)
    print(json.dumps(dict(checks=[check])))
    sys.exit("1 checks failed")
if "live" in sys.argv:
    Path("grandchild").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    time.sleep(600)
if "bandwidth" in sys.argv:
    time.sleep(1)
    sys.exit(print(json.dumps(dict(figures=[dict(name="memory: read bandwidth", value=251, unit="GB/s")]))))
plain = "plain" in Path(sys.argv[sys.argv.index("--config") + 1]).read_text()
alone = dict(unit="tokens/s", value=60 if plain else 120, against="", baseline=None)
figures = [dict(alone, name=f"llm: {{name}}") for name in {SHAPES}]
if "adapters" in sys.argv:
    step = dict(unit="ms a step", against="no adapter", baseline=100)
    figures = [dict(step, name=f"llm: {{n}} sequences, 3 adapters", value=ms) for n, ms in [(8, 109), (32, 111)]]
print(json.dumps(dict(figures=figures, kernels=dict(llm="plain" if plain else "fused"))))
"""

# Utilisation, clock and power. The first sample is of an idle card.
CLOCKS = "0, 1590, 12.0\n99, 780, 69.5\n100, 810, 70.1\n98, 900, 70.0"

LLAMA = f"""
for name in {SHAPES}:
    print(json.dumps(dict(name=f"llm: {{name}}", value=100 if name == "decode of 16 at 512" else 80)))
"""

SLICE = r"""
#include <stdio.h>
#include <stdlib.h>
void slice_stream(void) { fprintf(stderr, "slice: %s of 132 multiprocessors\n", getenv("SLICE_SMS")); }
"""


class FakeCard:
    def __init__(self, folder, name):
        self.folder = folder
        self.program("nvidia-smi", f"print({CLOCKS!r} if '--loop-ms=250' in sys.argv else '{name}, 580.1')")
        self.program("vivad", VIVAD)
        (folder / "model.gguf").touch()

    def program(self, name, body):
        path = self.folder / name
        path.write_text(f"#!{sys.executable}\nimport json, os, subprocess, sys, time\nfrom pathlib import Path\n{body}")
        path.chmod(0o755)

    def add_slice(self):
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", self.folder / "slice.so"]
        subprocess.run(command, input=SLICE, text=True, check=True)

    def start(self, parts, minutes=8, **env):
        options = ["--vivad=vivad", "--out=out", "--tools=.", "--weights=model.gguf", f"--minutes={minutes}"]
        return subprocess.Popen(
            [sys.executable, "-S", CARD / "run.py", *options, f"--only={parts}"],
            cwd=self.folder,
            env=os.environ | env | {"PATH": f"{self.folder}:{os.environ['PATH']}"},
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, parts, **options):
        process = self.start(parts, **options)
        self.printed = process.communicate()[0]
        return process.returncode

    def results(self):
        return json.loads((self.folder / "out/report.json").read_text())["results"]

    def markdown(self):
        return (self.folder / "out/report.md").read_text(encoding="utf-8")

    def grandchild(self):
        path = self.folder / "grandchild"
        return path.exists() and path.read_text()


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.fixture
def t4(tmp_path):
    return FakeCard(tmp_path, "Tesla T4")


@pytest.fixture
def h100(tmp_path):
    return FakeCard(tmp_path, "NVIDIA H100")


@pytest.fixture(scope="module")
def tiny_gguf(tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "tiny.gguf"
    weights.write(path, weights.TINY)
    return path


def test_the_run_goes_on_after_a_failure_a_hang_and_a_missing_tool(t4):
    assert t4.run("doctor,live,llm,trace", minutes=0.25) == 1
    doctor, live, llm, trace = t4.results()
    assert doctor["status"] == "failed" and "1 checks failed" in doctor["reason"]
    assert "matmul: an error of 0.5" in t4.markdown()
    assert live["status"] == "failed" and "ran out of time" in live["reason"]
    until(lambda: has_ended(t4.grandchild()), 60)
    assert llm["status"] == "skipped" and "llama_driver is missing" in llm["reason"]
    assert len(llm["figures"]) == len(SHAPES)
    assert "trace.so is missing" in trace["reason"]
    assert "live, on the whole Tesla T4, failed" in t4.printed


def test_a_stopped_run_keeps_its_report_and_leaves_no_child(t4):
    process = t4.start("doctor,live")
    grandchild = until(t4.grandchild, 60)
    process.terminate()
    process.communicate()
    until(lambda: has_ended(grandchild), 60)
    assert [result["status"] for result in t4.results()] == ["failed", "not run"]


def test_the_report_holds_the_ratios_and_just_the_missed_targets(t4):
    t4.program("llama_driver", LLAMA)
    assert t4.run("llm,adapters,plain") == 1
    llm, adapters, plain = t4.results()
    missed = [figure["name"] for result in t4.results() for figure in result["figures"] if figure["missed"]]
    assert missed == ["llm: decode of 16 at 512", "llm: 32 sequences, 3 adapters"]
    assert all(name in t4.printed for name in missed)
    assert [result["status"] for result in [llm, adapters, plain]] == ["done"] * 3
    assert [llm["kernels"]["llm"], plain["kernels"]["llm"]] == ["fused", "plain"]
    assert {figure["speedup"] for figure in plain["figures"]} == {0.5}
    assert "| 120 tokens/s | llama.cpp: 100 | 1.20× | at least 1.5×, **missed** |" in t4.markdown()
    assert "Driver: 580.1" in t4.markdown()


def test_the_report_has_the_bandwidth_and_the_clock_under_load(t4):
    assert t4.run("bandwidth") == 0
    assert "| memory: read bandwidth | 251 GB/s |" in t4.markdown()
    assert "the clock was 810 MHz (median; 780 to 900), at 70 W" in t4.markdown()


def test_a_t4_is_not_sliced(t4):
    t4.add_slice()
    assert t4.run("llm") == 0
    assert [result["on"] for result in t4.results()] == ["the whole Tesla T4"]


def test_a_larger_card_runs_on_both_slices_or_says_why_not(h100):
    assert h100.run("llm") == 0
    assert [result["on"] for result in h100.results()] == ["the whole NVIDIA H100"]
    assert "slice.so is missing" in h100.markdown()
    h100.add_slice()
    assert h100.run("llm") == 0
    assert [result["on"] for result in h100.results()] == [f"{n} multiprocessors of NVIDIA H100" for n in [4, 8]]
    assert "T4" not in h100.markdown()


def test_figures_from_a_process_that_missed_the_slice_are_refused(h100):
    h100.add_slice()
    assert h100.run("step", ESCAPE="1") == 1
    (step,) = h100.results()
    assert "not confined" in step["reason"] and not step["figures"]


def test_a_trace_is_summed_for_the_median_step_of_each_kind():
    lines = ["0\t5\t1x1x1\trepack\n", "5\t9\t4\tcopy to host\n"]
    for index, matmul_ms in enumerate([9, 1, 2]):
        start = (index + 1) * 100_000_000
        end = start + matmul_ms * 1_000_000
        lines += [
            f"{start}\t{end}\t8x1x1\t_Z6matmulILi8EEvPf\n",
            f"{end + 1_000_000}\t{end + 1_250_000}\t1x1x1\trope\n",
            f"{end + 1_250_000}\t{end + 1_500_000}\t1x1x1\trope\n",
            f"{end + 1_500_000}\t{end + 1_600_000}\t32\tcopy to host\n",
        ]
    assert steps.summary([*reversed(lines), "900000000\t9"]) == [
        "- 3 steps of 3.60 ms, busy for 2.60, with 4 kernels and copies and 32 bytes back",
        "  - `matmul` × 1: 2.00 ms",
        "  - `rope` × 2: 0.50 ms",
        "  - `copy to host` × 1: 0.10 ms",
    ]


def test_the_seeded_file_has_finite_weights_and_a_row_for_each_token(tiny_gguf):
    reader = gguf.GGUFReader(tiny_gguf)
    values = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    assert {tensor.tensor_type.name for tensor in reader.tensors} == {"F32", "Q4_K", "Q6_K"}
    for name, tensor in values.items():
        assert (tensor == 1).all() if "norm" in name else 0.005 < tensor.std() < 0.05, name
    tokens = reader.fields["tokenizer.ggml.tokens"].contents()
    assert len(set(tokens)) == len(np.unique(values["token_embd.weight"], axis=0)) == weights.TINY.vocabulary


def test_vivad_quotes_from_the_seeded_file_after_a_token_for_each_word(tiny_gguf, serve):
    server = serve(f"llm = {{ model = '{tiny_gguf}', context = 8192 }}")
    rounds = quotes.play(server.http, time.monotonic() + 900)
    for reply in rounds[-1].replies:
        assert 4990 <= reply.cached_tokens <= 5020
        assert all(quote in quotes.SOURCE for quote in json.loads(reply.text).values())
