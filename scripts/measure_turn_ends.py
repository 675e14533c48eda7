"""Prints how well hands-free turns end, with whisper-small on the Korean recordings. It needs the Python client.

ends        the pauses of turn_ends.tsv: sentence ends that close the turn, and pauses within a sentence that do
cuts        pauses that are put between two words of a sentence, and close the turn
background  a sentence over each sound with no speech, and over a second voice
quiet       a speaker whose second sentence is softer than the first
latency     the wait from the turn's end to the first token, in real time
"""

import argparse
import csv
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path
from threading import Event
from typing import Any, TypeVar

import numpy as np
import vivad
from common import data, samples
from numpy.typing import NDArray
from serving import RATE, serve

Audio = NDArray[Any]
Case = TypeVar("Case")

LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WAITS = vivad.TurnDetection(no_speech_ms=0)
ROOM_DB = 45  # how far the room's noise is under the speaker
FRAME = RATE // 50
PIECE = RATE // 20


def rows(name: str) -> list[dict[str, str]]:
    with (data() / "audio" / name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def clip(name: str) -> Audio:
    return samples(data() / "audio" / name)


def until_pause(row: dict[str, str]) -> Audio:
    return clip(row["file"])[: round(float(row["speech_ends_s"]) * RATE)]


def with_last_syllable(row: dict[str, str]) -> Audio:
    """A few labels stand in the closure before a last 다, as in 있다. Loud sound within 0.25 s of a label is kept."""
    whole, end = clip(row["file"]), len(until_pause(row))
    loud = [at for at in range(end, end + RATE // 4, FRAME) if whole[at : at + FRAME].std() > level(whole) / 10]
    return whole[: loud[-1] + FRAME if loud else end]


def sentences() -> list[dict[str, str]]:
    """Whole sentences, with the speakers taking turns and each one's shortest first."""
    by_speaker: dict[str, list[dict[str, str]]] = {}
    for row in sorted(rows("turn_ends.tsv"), key=lambda row: float(row["speech_ends_s"])):
        if row["label"] == "sentence_end":
            by_speaker.setdefault(speaker(row), []).append(row)
    return sorted(
        (row for own in by_speaker.values() for row in own), key=lambda row: by_speaker[speaker(row)].index(row)
    )


def speaker(row: dict[str, str]) -> str:
    return Path(row["file"]).name.split("_")[0]


def level(audio: Audio) -> float:
    """The amplitude of the loud frames, so that pauses do not lower it: the 90th percentile of each 20 ms."""
    frames = audio[: len(audio) // FRAME * FRAME].reshape(-1, FRAME)
    return float(np.percentile(np.sqrt(np.mean(frames**2, axis=1)), 90))


def under(sound: Audio, speech: Audio, db: float) -> Audio:
    return np.asarray(sound * (level(speech) / level(sound) * 10 ** (-db / 20)))


def quiet(seconds: float) -> Audio:
    return np.zeros(round(seconds * RATE))


def in_a_room(speech: Audio, *rest: Audio) -> Audio:
    """Joins the parts over a low rumble, since no microphone gives digital silence."""
    audio = np.concatenate([speech, *rest])
    rumble = np.convolve(np.random.default_rng(0).standard_normal(len(audio)), 0.9 ** np.arange(64), "same")
    return np.asarray(audio + under(rumble, speech, ROOM_DB))


def pcm(audio: Audio) -> bytes:
    return bytes((np.clip(audio, -1, 1) * 32767).astype("<i2").tobytes())


def letters(text: str) -> str:
    return re.sub(r"\W", "", text)


def shared(text: str, other: str) -> int:
    """How many letters the texts share, in runs of two or more."""
    blocks = SequenceMatcher(None, letters(text), letters(other), autojunk=False).get_matching_blocks()
    return sum(block.size for block in blocks if block.size >= 2)


def wait_s(answers: Sequence[vivad.Answer], speech: Audio) -> float:
    """From the last word to the end of the turn. It is infinite if no wait ended the turn."""
    ends_s = [answer.end_s - len(speech) / RATE for answer in answers if answer.end_reason == "silence"]
    return min((end_s for end_s in ends_s if end_s > 0), default=np.inf)


def transcripts(answers: Sequence[vivad.Answer]) -> list[vivad.Transcript]:
    """An answer that reopened counts once."""
    return list({answer.answer_index: answer.transcript for answer in answers}.values())


def text_of(answers: Sequence[vivad.Answer]) -> str:
    return " ".join(transcript.text for transcript in transcripts(answers)).strip()


def background_of(answers: Sequence[vivad.Answer]) -> str:
    return " ".join(segment.text for transcript in transcripts(answers) for segment in transcript.background)


class Tally:
    def __init__(self) -> None:
        self.hits: Counter[str] = Counter()
        self.cases: Counter[str] = Counter()

    def add(self, claim: str, holds: bool) -> None:
        self.hits[claim] += holds
        self.cases[claim] += 1

    def show(self) -> None:
        for claim, cases in self.cases.items():
            print(f"== {claim}: {self.hits[claim]} of {cases} ({self.hits[claim] / cases:.1%})")


@dataclass
class Run:
    client: vivad.Client
    first: int
    every: int
    limit: int | None

    def some(self, cases: Sequence[Case]) -> Sequence[Case]:
        return cases[self.first :: self.every][: self.limit]

    def answers(self, audio: Audio) -> list[vivad.Answer]:
        """No question is put, so words after the end of a turn reopen it."""
        with self.client.interview(sample_rate=RATE, turn_detection=WAITS, without_replies=True) as live:
            for start in range(0, len(audio), RATE):
                live.send_audio(pcm(audio[start : start + RATE]))
            live.finish()
            return [event for event in live if isinstance(event, vivad.Answer)]

    def alone(self, speech: Audio) -> str:
        return self.client.transcribe(pcm(speech), sample_rate=RATE).text


def ends(run: Run, tally: Tally) -> None:
    for label, limit_s in [("sentence_end", 1.2), ("mid_sentence", 3.0)]:
        for row in run.some([row for row in rows("turn_ends.tsv") if row["label"] == label]):
            speech = with_last_syllable(row) if label == "sentence_end" else until_pause(row)
            answers = run.answers(in_a_room(speech, quiet(5)))
            waited_s = wait_s(answers, speech)
            is_closed = waited_s <= limit_s
            tally.add(f"{label} closed within {limit_s} s", is_closed)
            mark = "ok  " if is_closed == (label == "sentence_end") else "MISS"
            print(f"{mark} {label} {row['file']} at {row['speech_ends_s']}: {waited_s:.2f} s | {text_of(answers)}")


def cuts(run: Run, tally: Tally) -> None:
    """Each clip's first sentence is cut after two of its words, which are drawn from all but the last two."""
    random = np.random.default_rng(0)
    firsts = {row["file"]: row for row in reversed(rows("turn_ends.tsv")) if row["label"] == "sentence_end"}
    for row in run.some(sorted(firsts.values(), key=lambda row: row["file"])):
        sentence = until_pause(row)
        transcript = run.client.transcribe(pcm(sentence), sample_rate=RATE, word_timestamps=True)
        inner = [word for segment in transcript.segments for word in segment.words][:-2]
        for index in random.permutation(len(inner))[:2]:
            speech = sentence[: round(inner[index].end_s * RATE)]
            answers = run.answers(in_a_room(speech, quiet(3.2)))
            is_closed = wait_s(answers, speech) <= 3
            tally.add("a pause that was put in closed within 3 s", is_closed)
            print(f"{'MISS' if is_closed else 'ok  '} {row['file']} after {inner[index].text} | {text_of(answers)}")


def over(run: Run, tally: Tally, kind: str, row: dict[str, str], name: str, db: int, alone: str) -> None:
    """Plays a sentence with a sound looped under it, and for 10 s after it."""
    speech = until_pause(row)
    audio = in_a_room(speech, quiet(10))
    answers = run.answers(audio + under(np.resize(clip(name), len(audio)), speech, db))
    waited_s, text = wait_s(answers, speech), text_of(answers)
    is_cut = any(answer.transcript.text and answer.end_reason != "silence" for answer in answers)
    has_ended = waited_s <= 10 and not is_cut
    # Noise changes a few letters of the sentence itself, but does not lengthen it.
    added = len(letters(text)) - len(letters(alone))
    tally.add(f"{kind} {db} dB under, ended within 10 s and stayed ended", has_ended)
    tally.add(f"{kind} {db} dB under, words got in", added > 3)
    print(
        f"{'ok  ' if has_ended and added <= 3 else 'MISS'} {row['file']} over {name} at {db} dB: {waited_s:.2f} s, "
        f"{len(answers)} answers, {added:+} letters | {text} | background: {background_of(answers)}"
    )


def background(run: Run, tally: Tally) -> None:
    spoken = sentences()
    sounds = [f"no_speech/{row['file']}" for row in rows("no_speech/index.tsv")]
    # Each sound meets two speakers, and each second voice is another speaker than the first.
    noises = [(row, name) for row in spoken[:2] for name in sounds]
    voices = []
    for index, row in enumerate(spoken[:12]):
        voices.append((row, next(other["file"] for other in spoken[12 + index :] if speaker(other) != speaker(row))))
    alone: dict[str, str] = {}
    for kind, cases, levels in [("no speech", noises, (15, 20)), ("second voice", voices, (20, 26))]:
        for row, name in run.some(cases):
            if row["file"] not in alone:
                alone[row["file"]] = run.alone(until_pause(row))
            for db in levels:
                over(run, tally, kind, row, name, db, alone[row["file"]])


def softer(run: Run, tally: Tally) -> None:
    spoken = sentences()
    for row in run.some(spoken[:12]):
        others = [o for o in spoken[12:] + spoken if speaker(o) == speaker(row) and o["file"] != row["file"]]
        if not others:
            continue
        later = others[0]
        first, second = until_pause(row), until_pause(later)
        alone = run.alone(second)
        for db in (6, 10, 14):
            answers = run.answers(in_a_room(first, quiet(0.5), under(second, first, db), quiet(5)))
            share = shared(alone, text_of(answers)) / max(len(letters(alone)), 1)
            tally.add(f"a sentence {db} dB softer is in the text", share >= 0.7)
            print(
                f"{'ok  ' if share >= 0.7 else 'MISS'} {row['file']} then {later['file']} at {db} dB: {share:.0%} of it"
                f" | {text_of(answers)} | background: {background_of(answers)}"
            )


def speak(live: vivad.Interview, audio: Audio, start: float, is_over: Event) -> None:
    """Sends each piece at the moment when a microphone would have it."""
    for at in range(0, len(audio), PIECE):
        if is_over.wait(max(start + (at + PIECE) / RATE - time.monotonic(), 0)):
            break
        live.send_audio(pcm(audio[at : at + PIECE]))
    live.finish()


def latency(run: Run, tally: Tally, waits: vivad.TurnDetection) -> None:
    waits_ms = []
    for row in run.some(sentences()[:12]):
        speech, is_over = until_pause(row), Event()
        audio = in_a_room(speech, quiet(60))
        with run.client.interview(sample_rate=RATE, turn_detection=waits) as live, ThreadPoolExecutor() as pool:
            live.reply("The applicant said: ", after="\nAsk one follow-up question.", max_tokens=30, temperature=0)
            start = time.monotonic()
            sender = pool.submit(speak, live, audio, start, is_over)
            end_s = answer_s = token_s = np.inf
            for event in live:
                if isinstance(event, vivad.Answer):
                    end_s, answer_s = event.end_s, time.monotonic() - start
                elif isinstance(event, vivad.ReplyDelta) and end_s > len(speech) / RATE:
                    token_s = time.monotonic() - start
                    break
            is_over.set()
            sender.result()
        waits_ms.append(1000 * (token_s - end_s))
        tally.add("first token within 100 ms of the turn's end", waits_ms[-1] <= 100)
        print(
            f"{row['file']}: the turn ended {end_s - len(speech) / RATE:.2f} s after the last word, the answer came "
            f"{1000 * (answer_s - end_s):.0f} ms later, and the first token {waits_ms[-1]:.0f} ms later"
        )
    print(f"== turn's end to first token: median {np.median(waits_ms):.0f} ms, worst {max(waits_ms):.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["ends", "cuts", "background", "quiet", "latency"])
    parser.add_argument("--first", type=int, default=0, help="leave out the cases before this one, from 0")
    parser.add_argument("--every", type=int, default=1, help="take every nth case of each kind")
    parser.add_argument("--limit", type=int, help="take at most this many cases of each kind")
    parser.add_argument("--server", help="a running server, in place of one that is started here")
    parser.add_argument("--whisper", default="openai/whisper-small")
    parser.add_argument("--window", choices=["full", "fitted"], default="full")
    parser.add_argument("--finished-ms", type=int, default=1000, help="for latency: a wait that the models finish in")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]

    config = f"speech = {{ model = '{arguments.whisper}', language = 'ko', window = '{arguments.window}' }}\n"
    if "latency" in arguments.parts:
        config += f"llm = {{ model = '{LLM}' }}\n"
    waits = vivad.TurnDetection(finished_ms=arguments.finished_ms, no_speech_ms=0)
    parts: dict[str, Callable[[Run, Tally], None]] = {
        "ends": ends,
        "cuts": cuts,
        "background": background,
        "quiet": softer,
        "latency": lambda run, tally: latency(run, tally, waits),
    }
    with ExitStack() as stack:
        client = stack.enter_context(vivad.Client(arguments.server or stack.enter_context(serve(config)).address))
        for name in arguments.parts:
            tally = Tally()
            parts[name](Run(client, arguments.first, arguments.every, arguments.limit), tally)
            tally.show()


if __name__ == "__main__":
    main()
