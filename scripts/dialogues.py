"""Test audio from the outside data: dialogues, clips with no speech, and speech that is easy to mistake for none."""

import csv
import random
from dataclasses import dataclass

import numpy as np
from common import data, samples
from numpy.typing import NDArray

RATE = 16_000
Audio = NDArray[np.float32]


@dataclass(frozen=True)
class Clip:
    name: str
    speaker: str
    text: str
    audio: Audio


@dataclass(frozen=True)
class Case:
    name: str
    language: str
    turns: tuple[str, ...]
    audio: Audio

    @property
    def text(self) -> str:
        return " ".join(self.turns)


def table(name: str) -> list[dict[str, str]]:
    with (data() / "audio" / name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def read(folder: str) -> list[Clip]:
    path = data() / "audio" / folder
    rows = table(f"{folder}/index.tsv")
    return [
        Clip(row["file"], row.get("speaker", ""), row.get("transcript", ""), samples(path / row["file"]))
        for row in rows
    ]


def at_level(audio: Audio, decibels: float) -> Audio:
    """With this RMS, relative to full scale."""
    return np.asarray(audio * (10 ** (decibels / 20) / np.sqrt(np.mean(audio**2))), np.float32)


def silence(seconds: float) -> Audio:
    return np.zeros(int(seconds * RATE), np.float32)


def dialogues(language: str, count: int, seed: int = 1) -> list[Case]:
    """Two speakers up to 12 dB apart take two to four turns, with gaps of 0 to 1 s. Each is at most 28 s long."""
    clips = read(f"{language}_more")
    speakers = sorted({clip.speaker for clip in clips})
    draw = random.Random(seed)
    cases: list[Case] = []
    while len(cases) < count:
        pair = draw.sample(speakers, 2)
        levels = [-24.0, -24.0 - draw.uniform(0, 12)]
        draw.shuffle(levels)
        turns: list[Clip] = []
        parts: list[Audio] = []
        for turn in range(4):
            clip = draw.choice([clip for clip in clips if clip.speaker == pair[turn % 2]])
            more = [at_level(clip.audio, levels[turn % 2]), silence(draw.uniform(0, 1))]
            if sum(map(len, parts + more)) > 28 * RATE or any(clip is earlier for earlier in turns):
                break
            turns.append(clip)
            parts += more
        if len(turns) >= 2:
            texts = tuple(clip.text for clip in turns)
            cases.append(Case(f"{language}-{len(cases)}", language, texts, np.concatenate(parts).clip(-1, 1)))
    return cases


def phrase(row: dict[str, str]) -> Audio:
    start, end = (int(float(row[edge]) * RATE) for edge in ["start_s", "end_s"])
    audio = samples(data() / "audio" / row["file"])[start:end]
    return at_level(audio, float(row["level_db"])) if "level_db" in row else audio


def phrases() -> list[Case]:
    """Phrases of one to four seconds, in a seeded order. The texts are model-labelled."""
    cases = [Case(row["file"], "ko", (row["text"],), phrase(row)) for row in table("short_turns.tsv")]
    random.Random(1).shuffle(cases)
    return cases


def short_turns(file: str) -> list[Case]:
    """Quick exchanges of six phrases, with 0.3 s between them unless the table says otherwise."""
    rows = table(file)
    cases = []
    for name in dict.fromkeys(row["dialogue"] for row in rows):
        own = [row for row in rows if row["dialogue"] == name]
        audio = np.concatenate([part for row in own for part in (phrase(row), silence(float(row.get("gap_s", 0.3))))])
        cases.append(Case(f"short-{name}", "ko", tuple(row["text"] for row in own), audio))
    return cases


def of_length(language: str, shortest_s: float, longest_s: float, count: int) -> list[Case]:
    """Single clips as they were recorded, and then dialogues where there are too few of those."""
    clips = [Case(clip.name, language, (clip.text,), clip.audio) for clip in read(f"{language}_more")]
    random.Random(1).shuffle(clips)
    cases = clips + dialogues(language, 300)
    return [case for case in cases if shortest_s < len(case.audio) / RATE <= longest_s][:count]


def no_speech(language: str) -> list[Case]:
    return [Case(clip.name, language, (), clip.audio) for clip in read("no_speech")]


def hard_speech(seed: int = 1) -> list[Case]:
    """Speech at -55 dB, speech 6 dB over music, and the first 0.7 s of speech, which is about one word."""
    draw = random.Random(seed)
    music = [clip.audio for clip in read("no_speech") if clip.name.startswith("music") and len(clip.audio) >= 9 * RATE]
    cases = []
    for language in ["ko", "en"]:
        short = [clip for clip in read(f"{language}_more") if len(clip.audio) < 9 * RATE]
        for index, clip in enumerate(draw.sample(short, 4)):
            over_music = at_level(clip.audio, -24) + at_level(music[index % len(music)], -30)[: len(clip.audio)]
            loudness = np.convolve(np.abs(clip.audio), np.ones(RATE // 10), "same")
            onset = max(int(np.argmax(loudness > 0.4 * loudness.max())) - RATE // 10, 0)
            word = np.concatenate([silence(0.5), clip.audio[onset:][: 7 * RATE // 10], silence(0.5)])
            kinds = {"quiet": at_level(clip.audio, -55), "music": over_music, "word": word}
            cases += [Case(f"{kind}-{clip.name}", language, (clip.text,), audio) for kind, audio in kinds.items()]
    return cases
