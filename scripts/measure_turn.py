"""Prints the wait from a transcript to the next question's first token: in the stream, and by a call after the answer.

It needs the Python client. The prompt has about 1,700 cached tokens and 1,000 new ones. The answer takes 60 s.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import numpy as np
import vivad
from common import data, samples
from serving import RATE, serve

CONFIG = """
speech = { model = "openai/whisper-tiny", language = "en" }
llm = { model = "HuggingFaceTB/SmolLM2-135M-Instruct" }
"""
RUNS = 3
PIECE = RATE // 20
AFTER = "\nAsk the next question."
SYSTEM = "You are a fair and careful interviewer here. " * 167


def conversation(applicant: int) -> list[vivad.Message]:
    resume = f"Applicant {applicant}: " + "I built a payment system for three years. " * 111
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": f"{resume}\nThe answer: "}]


def speak(live: vivad.Interview, pcm: bytes) -> None:
    start = time.monotonic()
    for index, offset in enumerate(range(0, len(pcm), 2 * PIECE)):
        time.sleep(max(0, start + index * PIECE / RATE - time.monotonic()))
        live.send_audio(pcm[offset : offset + 2 * PIECE])
    live.end_answer()
    live.finish()


def wait_ms(client: vivad.Client, pcm: bytes, applicant: int, in_stream: bool) -> float:
    messages = conversation(applicant)
    with client.interview(sample_rate=RATE) as live, ThreadPoolExecutor() as pool:
        if in_stream:
            live.reply(messages, after=AFTER, max_tokens=1)
        speaking = pool.submit(speak, live, pcm)
        answer = next(event for event in live if isinstance(event, vivad.Answer))
        start = time.monotonic()
        if in_stream:
            result = next(event for event in live if isinstance(event, vivad.ReplyDone)).result
        else:
            messages[-1]["content"] += answer.transcript.text + AFTER
            result = client.generate(messages, max_tokens=1)
        wait = 1000 * (time.monotonic() - start)
        speaking.result()
    print(f"in the stream: {in_stream}; {wait:.0f} ms; {result.usage}")
    return wait


if __name__ == "__main__":
    speech = np.resize(np.append(samples(data() / "audio/en_jfk.flac"), np.zeros(RATE // 3)), 60 * RATE)
    audio = (speech * 32767).astype("<i2").tobytes()
    with serve(CONFIG) as server, vivad.Client(server.address) as caller:
        caller.generate(conversation(0), max_tokens=1)
        inside = median(wait_ms(caller, audio, 10 + run, in_stream=True) for run in range(RUNS))
        after = median(wait_ms(caller, audio, 20 + run, in_stream=False) for run in range(RUNS))
    print(f"median: {inside:.0f} ms in the stream, {after:.0f} ms by a call after the answer: {inside / after:.2f}")
