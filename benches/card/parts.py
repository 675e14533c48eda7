"""The parts of a run, in order of worth. Each fills its result as it goes, so a failure keeps what came before."""

import importlib.util
import json
import re
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import steps
from children import Failed, OutOfTime
from job import HERE, Job, Skipped
from quotes import replies
from report import Figure

INTERVIEWS = 40
TURNS = 6
TURN_S = 40
# The start-up, and the turn over which the interviews' starts are spread.
LIVE_OVERHEAD_S = 70
# The wait from the end of an answer to its reply that `vivad plan` sizes a card for.
FIRST_TOKEN_P95_MS = 1000
START_S = 10
LLM_TARGETS = {
    "llm: prefill of 512": 1.0,
    "llm: decode of 1 at 512": 1.0,
    "llm: decode of 8 at 512": 1.5,
    "llm: decode of 16 at 512": 1.5,
    "llm: decode of 32 at 512": 1.5,
    "llm: decode of 1 at 6000": 1.0,
    "llm: decode of 8 at 6000": 1.5,
}
# At most 10% slower than with no adapter.
ADAPTER_TARGETS = {f"llm: {count} sequences, 3 adapters": 1 / 1.1 for count in [8, 32]}
# The time to keep for reading a trace.
SUMMARY_S = 3


def bench_llm(job: Job, only: str, *config: str) -> dict[str, Figure]:
    """Adds the figures of `vivad bench` on the seeded file to the result, and returns them by name."""
    output = job.bench("--config", job.llm_config(*config), "--only", only)
    for one in output["figures"]:
        job.result.figures.append(Figure(one["name"], one["value"], one["unit"], one["against"], one["baseline"]))
    if not job.result.figures:
        raise Failed(f"`vivad bench --only {only}` gave no figures")
    return {figure.name: figure for figure in job.result.figures}


def named(figures: dict[str, Figure], name: str) -> Figure:
    if name not in figures:
        raise Failed(f"`vivad bench` gave no figure named `{name}`")
    return figures[name]


def doctor(job: Job) -> None:
    with job.start("vivad", [job.paths.vivad, "doctor", "--device", "cuda", "--profile", "t4", "--json"]) as child:
        try:
            child.wait(job.deadline)
        finally:
            checks: list[Any] = json.loads(child.output() or "{}").get("checks", [])
            failed = [check for check in checks if not check["passed"]]
            if checks:
                job.result.notes.append(f"- {len(checks) - len(failed)} of {len(checks)} checks pass.")
            for check in failed:
                detail = check["failure"] or f"an error of {check['error']}, where {check['tolerance']} is allowed"
                job.result.notes.append(f"- {check['name']}: {detail}")


def bandwidth(job: Job) -> None:
    for one in job.bench("--profile", "t4", "--synthetic", "--only", "bandwidth")["figures"]:
        job.result.figures.append(Figure(one["name"], one["value"], one["unit"]))


def live(job: Job) -> None:
    answers = max(2, min(TURNS, int(job.deadline - time.monotonic() - LIVE_OVERHEAD_S) // TURN_S))
    job.result.notes.append(f"- Each interview plays {answers} of the scenario's {TURNS} turns.")
    load = ["--interviews", str(INTERVIEWS), "--answers", str(answers)]
    output = job.bench("--profile", "t4", "--synthetic", "--only", "live", *load)
    played = output["live"]
    turns = played["turns"]
    job.result.figures += [
        Figure(f"refused, of {INTERVIEWS}", played["refused"], "interviews", limit=0),
        Figure("wait for a transcript, p50", played["wait_p50_ms"], "ms"),
        Figure("wait for a transcript, p95", played["wait_p95_ms"], "ms"),
        Figure("wait for a transcript, worst", played["wait_worst_ms"], "ms"),
        Figure(f"dropped, of {played['frames']}", played["frames_dropped"], "frames"),
        Figure("replies that failed", played["replies_failed"], "replies", limit=0),
        Figure("wait for the first token, p95", turns["first_token_p95_ms"], "ms", limit=FIRST_TOKEN_P95_MS),
        Figure("wait for the first sentence, p95", turns["first_sentence_p95_ms"], "ms"),
        Figure("a reply's rate, p5", turns["rate_p5"], "tokens/s"),
        Figure("peak memory", output["peak_bytes"] / 2**20, "MiB", limit=output["budget_bytes"] / 2**20),
        Figure("start to all four ready", output["start_s"], "s", limit=START_S),
    ]


def llm(job: Job) -> None:
    ours = bench_llm(job, "shapes")
    output = job.run("llama", [job.tool("llama_driver"), job.weights(), "shapes"])
    theirs = {one["name"]: one["value"] for one in map(json.loads, output.splitlines())}
    for name, target in LLM_TARGETS.items():
        figure = named(ours, name)
        figure.against = "llama.cpp"
        figure.baseline = theirs[name]
        figure.target = target


def adapters(job: Job) -> None:
    ours = bench_llm(job, "adapters")
    for name, target in ADAPTER_TARGETS.items():
        named(ours, name).target = target


def encoders(job: Job) -> None:
    for package in ["torch", "transformers", "sentence_transformers"]:
        if importlib.util.find_spec(package) is None:
            raise Skipped(f"{package} is not installed")
    # PyTorch is not preloaded with the slice. The script takes the slice's stream, and preloads it for vivad.
    environment = {
        "LD_PRELOAD": "",
        "SLICE_LIBRARY": job.place.environment(job.paths.tools).get("LD_PRELOAD", ""),
        "PYTHONPATH": str(HERE.parents[1] / "scripts"),
        "VIVAD": str(job.paths.vivad),
    }
    with job.start("torch", [sys.executable, HERE.parent / "peers/gpu.py", job.paths.scratch], environment) as child:
        try:
            child.wait(job.deadline)
        finally:
            job.result.figures += [Figure(**json.loads(line)) for line in child.output().splitlines()]
    job.place.confirm(child.errors(), processes=2)


def plain(job: Job) -> None:
    """The plain path, beside the default path's figures from the `llm` part."""
    ours = bench_llm(job, "shapes", "device.kernels = 'plain'")
    for result in job.earlier:
        if result.part == "llm" and result.on == job.result.on:
            for default in result.figures:
                figure = named(ours, default.name)
                figure.against = "the default path"
                figure.baseline = default.value


def step(job: Job) -> None:
    bench_llm(job, "step")


def kernels(job: Job) -> None:
    if not shutil.which("ptxas"):
        raise Skipped("ptxas is not on PATH")
    bench_llm(job, "kernels")


def trace(job: Job) -> None:
    """Traces the LLM's shapes for as long as there is time."""
    folder = job.paths.scratch
    environment = {"CUDA_INJECTION64_PATH": str(job.tool("trace.so")), "TRACE_FOLDER": str(folder)}
    command = job.bench_command("--config", job.llm_config(), "--only", "shapes")
    with job.start("vivad", command, environment) as child:
        try:
            child.wait(job.deadline - SUMMARY_S)
        except OutOfTime:
            job.result.notes.append("- Time ran out, so the trace lacks the later shapes.")
    job.place.confirm(child.errors())
    path = folder / f"{child.process.pid}.tsv"
    if not path.exists():
        raise Failed("the driver did not load trace.so")
    with path.open() as lines:
        summary = steps.summary(lines)
    if not summary:
        raise Failed("the trace holds no repeated step")
    job.result.notes += summary


def sanitizer(job: Job) -> None:
    program = shutil.which("compute-sanitizer")
    if program is None:
        raise Skipped("compute-sanitizer is not on PATH")
    memcheck = [program, "--tool", "memcheck", "--error-exitcode", "1"]
    with job.start("memcheck", [*memcheck, job.paths.vivad, "doctor", "--device", "cuda"]) as child:
        try:
            child.wait(job.deadline)
        finally:
            findings = re.findall(r"^=+ (\S.*)", child.output(), re.MULTILINE)
            job.result.notes += [f"- {line}" for line in list(dict.fromkeys(findings))[:20]]


@dataclass(frozen=True)
class Part:
    measure: Callable[[Job], None]
    # Its seconds in a run of 8 minutes, before any that earlier parts leave.
    share: int
    sliced: bool = True
    # Whether it runs again on the larger slice, if time is left.
    repeated: bool = False

    @property
    def name(self) -> str:
        return self.measure.__name__


PARTS = [
    Part(doctor, 55, sliced=False),
    Part(bandwidth, 5, repeated=True),
    Part(live, 130, repeated=True),
    Part(llm, 90, repeated=True),
    Part(replies, 35, repeated=True),
    Part(adapters, 15, repeated=True),
    Part(encoders, 65, repeated=True),
    Part(step, 5),
    Part(kernels, 5),
    Part(plain, 30),
    Part(trace, 20),
    Part(sanitizer, 25, sliced=False),
]
