"""Prints a Whisper model's character error rate under each setting named: full, fitted or int8."""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
from common import clips, data, samples
from numpy.typing import NDArray
from serving import RATE, serve

NOISE_DB = 10
SETTINGS = {"full": "window = 'full'", "fitted": "window = 'fitted'", "int8": "precision = 'int8'"}
JOINED_S = [8, 11, 14, 17, 19, 28]


@dataclass
class Case:
    audio: NDArray[Any]
    language: str
    text: str


def letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))


def edits(a: str, b: str) -> int:
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
    return row[-1]


def groups() -> dict[str, list[Case]]:
    random = np.random.default_rng(1)
    clean = [Case(samples(data() / "audio" / name), language, text) for name, language, text in clips()]
    korean = [case for case in clean if case.language == "ko"]

    def noisy(case: Case) -> Case:
        noise = random.normal(0, case.audio.std() * 10 ** (-NOISE_DB / 20), len(case.audio))
        return Case(case.audio + noise, case.language, case.text)

    def joined(seconds: int) -> Case:
        """The longest of some random runs of Korean clips that fit."""
        runs = [[korean[i] for i in random.permutation(len(korean))[: random.integers(1, 6)]] for _ in range(200)]
        cases = [Case(np.concatenate([c.audio for c in run]), "ko", " ".join(c.text for c in run)) for run in runs]
        return max((case for case in cases if len(case.audio) <= seconds * RATE), key=lambda case: len(case.audio))

    return {"clean": clean, "noisy": list(map(noisy, clean)), "joined": list(map(joined, JOINED_S))}


def measure(model: str, setting: str, cases: dict[str, list[Case]]) -> None:
    wrong = total = 0
    with serve(f"[speech]\nmodel = '{model}'\n{SETTINGS[setting]}") as server:
        for name, group in cases.items():
            replies = [
                server.call("transcribe", server.recording(name, c.audio), "--language", c.language) for c in group
            ]
            pairs = [(letters(r["transcript"]["text"]), letters(c.text)) for r, c in zip(replies, group, strict=True)]
            errors, length = sum(edits(*pair) for pair in pairs), sum(len(pair[1]) for pair in pairs)
            busy = sum(reply["timing"]["compute_ms"] for reply in replies) / 1000
            spoken = sum(len(case.audio) for case in group) / RATE
            rate = f"{errors} of {length} characters, {errors / length:.2%}"
            print(f"{model} {setting} {name}: {rate}; {spoken:.0f} s of audio in {busy:.0f} s", flush=True)
            wrong, total = wrong + errors, total + length
    print(f"{model} {setting} all: {wrong / total:.2%}", flush=True)


if __name__ == "__main__":
    all_cases = groups()
    for setting_name in sys.argv[2:] or SETTINGS:
        measure(sys.argv[1], setting_name, all_cases)
