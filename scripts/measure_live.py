"""Prints the wait for live transcripts on this machine: after long answers, and beside other work."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from common import data, samples
from serving import RATE, Server, serve

CONFIG = """
speech = { model = "openai/whisper-tiny", language = "en" }
llm = { model = "HuggingFaceTB/SmolLM2-135M-Instruct" }
"""


def show(name: str, server: Server, *arguments: str) -> None:
    report = server.call("interview", "--no-replies", *arguments)
    waits = ", ".join(f"{key} {report[f'wait_{key}_ms']:.0f} ms" for key in ["p50", "p95", "worst"])
    print(f"{name}: {len(report['answers'])} answers, {waits}, {report['llm_tokens_per_second']:.1f} LLM tokens/s")


def recording(server: Server, seconds: int) -> str:
    speech = np.append(samples(data() / "audio/en_jfk.flac"), np.zeros(RATE // 3))
    return str(server.recording(str(seconds), np.resize(speech, seconds * RATE)))


def one_answer(server: Server, seconds: int) -> None:
    answer = recording(server, seconds)
    tail = seconds - server.call("transcribe", answer)["transcript"]["segments"][-1]["start_s"]
    show(f"an answer of {seconds} s, whose last segment has {tail:.0f} s", server, answer)


def beside_other_work(server: Server) -> None:
    interviews, upload = [recording(server, 11), "--streams=2", "--answers=10"], recording(server, 600)
    show("2 interviews alone", server, *interviews)
    with ThreadPoolExecutor() as pool:
        live = pool.submit(show, "2 interviews beside other work", server, *interviews, "--generations=1")
        while not live.done():
            server.call("transcribe", upload)
        live.result()


if __name__ == "__main__":
    with serve(CONFIG) as running:
        for length in [25, 180]:
            one_answer(running, length)
        beside_other_work(running)
