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
    report = server.call("interview", *arguments)
    waits = ", ".join(f"{key} {report[f'wait_{key}_ms']:.0f} ms" for key in ["p50", "p95", "worst"])
    print(f"{name}: {len(report['answers'])} answers, {waits}, {report['llm_tokens_per_second']:.1f} LLM tokens/s")


def main(server: Server) -> None:
    speech = np.append(samples(data() / "audio/en_jfk.flac"), np.zeros(RATE // 3))
    short, usual, long, upload = (
        str(server.recording(str(seconds), np.resize(speech, seconds * RATE))) for seconds in [11, 25, 180, 600]
    )
    show("a 25 s answer", server, usual, "--answers=3")
    show("a 3-minute answer", server, long)

    interviews = [short, "--streams=2", "--answers=10"]
    show("2 interviews alone", server, *interviews)
    with ThreadPoolExecutor() as pool:
        live = pool.submit(show, "2 interviews beside other work", server, *interviews, "--generations=1")
        while not live.done():
            server.call("transcribe", upload)
        live.result()


if __name__ == "__main__":
    with serve(CONFIG) as running:
        main(running)
