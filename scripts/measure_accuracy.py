"""Measures a Whisper model's transcripts: of dialogues, with keywords, and of sounds that are not speech."""

import argparse
import random
import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import dialogues
import numpy as np
import vivad
from dialogues import Case
from scoring import difference, is_lost, letters, paired, summary
from serving import RATE, Server, serve

TERMS = ["곽혜린", "Kubernetes", "Kafka", "삼성전자", "PostgreSQL"]


def transcribe(server: Server, case: Case, keywords: Sequence[str] = ()) -> Any:
    flags = [f"--keyword={keyword}" for keyword in keywords]
    return server.call("transcribe", server.recording("case", case.audio), "--language", case.language, *flags)


def text(reply: Any) -> str:
    return str(reply["transcript"]["text"])


def unmarked_losses(cases: Sequence[Case], replies: Sequence[Any]) -> int:
    losses = 0
    for case, reply in zip(cases, replies, strict=True):
        transcript = reply["transcript"]
        if not transcript["rejected"] and not any(segment["doubtful"] for segment in transcript["segments"]):
            losses += sum(is_lost(turn, transcript["text"]) for turn in case.turns)
    return losses


def faster_whisper_texts(model: str, cases: Sequence[Case]) -> list[str]:
    """Greedy and in int8, with its default timestamp tokens."""
    import faster_whisper
    from ctranslate2.converters import TransformersConverter

    with tempfile.TemporaryDirectory() as folder:
        converter = TransformersConverter(model, copy_files=["tokenizer.json", "preprocessor_config.json"])
        converter.convert(folder, quantization="int8", force=True)
        peer = faster_whisper.WhisperModel(folder, "cpu", compute_type="int8")
        results = (peer.transcribe(case.audio, case.language, beam_size=1, temperature=0)[0] for case in cases)
        return ["".join(segment.text for segment in segments) for segments in results]


def beside_baseline(server: Server, baseline: Server, cases: Sequence[Case]) -> list[str]:
    """The two servers take turns, so that a noisy machine slows both."""
    pairs = [(transcribe(server, case), transcribe(baseline, case)) for case in cases]
    ours, theirs = [text(pair[0]) for pair in pairs], [text(pair[1]) for pair in pairs]
    print(f"the baseline: {summary(cases, theirs)}; vivad differs by {difference(cases, ours, theirs)} points")
    times = [[sum(reply["timing"].values()) for reply in pair] for pair in pairs]
    print(f"time against the baseline: {paired([a - b for a, b in times], [b for _, b in times])}%")
    return ours


def measure_variant(config: str, name: str, cases: Sequence[Case], reference: Sequence[str]) -> None:
    with serve(config) as server:
        texts = [text(transcribe(server, case)) for case in cases]
    same = sum(letters(a) == letters(b) for a, b in zip(texts, reference, strict=True))
    print(f"{name}: {summary(cases, texts)}; {difference(cases, texts, reference)} points; {same} texts are the same")


def measure_hands_free(server: Server, cases: Sequence[Case], reference: Sequence[str]) -> None:
    """A hands-free stream settles shorter segments. The waits are so long that no turn ends."""
    texts = []
    waits = vivad.TurnDetection(finished_ms=60_000, no_speech_ms=0)
    with vivad.Client(server.address) as client:
        for case in cases:
            with client.interview(sample_rate=RATE, language=case.language, turn_detection=waits) as live:
                live.send_audio((np.clip(case.audio, -1, 1) * 32767).astype("<i2").tobytes())
                live.finish()
                texts.append(" ".join(event.transcript.text for event in live if isinstance(event, vivad.Answer)))
    print(f"hands-free: {summary(cases, texts)}; {difference(cases, texts, reference)} points")


def measure_windows(server: Server, config: str, language: str, count: int) -> None:
    """A fitted window leaves a second of silence after its audio."""
    for shortest_s, window_s in [(0, 10), (9, 15), (14, 20)]:
        cases = dialogues.of_length(language, shortest_s, window_s - 1, count)
        full = [text(transcribe(server, case)) for case in cases]
        print(f"{len(cases)} clips in the full window: {summary(cases, full)}")
        measure_variant(f"{config}\nwindow = 'fitted'", f"in the window of {window_s} s", cases, full)


def measure_reduced(server: Server, config: str, language: str, count: int) -> None:
    """The window of 20 s, on recordings of every length that it takes. A quarter are an answer's last few words."""
    cases = dialogues.phrases()[: count // 4]
    for shortest_s, longest_s in [(0, 9), (9, 14), (14, 19)]:
        cases += dialogues.of_length(language, shortest_s, longest_s, count // 4)
    full = [text(transcribe(server, case)) for case in cases]
    print(f"{len(cases)} recordings in the full window: {summary(cases, full)}")
    measure_variant(f"{config}\nwindow = 'reduced'", "in the window of 20 s", cases, full)


def measure_keywords(server: Server, cases: Sequence[Case], plain: Sequence[str]) -> None:
    """A rare word has three letters or more, and is in one clip alone."""
    clips = dialogues.read(f"{cases[0].language}_more")
    counts = Counter(word for clip in clips for word in set(map(letters, clip.text.split())))
    rare = [word for word, count in sorted(counts.items()) if count == 1 and len(word) >= 3]
    wrong = right = 0
    unrelated = []
    for case, before in zip(cases, plain, strict=True):
        own = [word for word in rare if word in map(letters, case.text.split())]
        if missed := [word for word in own if word not in letters(before)]:
            after = letters(text(transcribe(server, case, own)))
            wrong, right = wrong + len(missed), right + sum(word in after for word in missed)
        others = [word for word in rare if word not in letters(case.text)]
        unrelated.append(text(transcribe(server, case, random.Random(case.name).sample(others, 200))))
    print(f"as keywords, {right} of {wrong} wrong rare words become right")
    print(f"200 unrelated keywords: {difference(cases, unrelated, plain)} points")


def measure_sounds(server: Server, language: str) -> None:
    sounds = dialogues.no_speech(language)
    for keywords in [[], TERMS]:
        texts = {case.name: text(transcribe(server, case, keywords)) for case in sounds}
        given = [name for name, said in texts.items() if said]
        terms = sum(letters(term) in letters(said) for said in texts.values() for term in TERMS)
        print(
            f"with {len(keywords)} keywords, {len(given)} of {len(sounds)} sounds give text {given}, {terms} a keyword"
        )
    heard: dict[str, list[bool]] = {}
    for case in dialogues.hard_speech():
        kind, said = case.name.split("-")[0], text(transcribe(server, case))
        heard.setdefault(kind, []).append(bool(said) if kind == "word" else not is_lost(case.text, said))
    print("heard:", ", ".join(f"{kind} {sum(each)} of {len(each)}" for kind, each in heard.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--set", action="append", default=[], help="a line for [speech], such as precision='int8'")
    parser.add_argument("--language", choices=["ko", "en"], default="ko")
    parser.add_argument("--dialogues", type=int, default=60)
    parser.add_argument(
        "--short-turns",
        nargs="?",
        const="short_turns.tsv",
        metavar="TABLE",
        help="take quick exchanges, from this absolute path or the outside data's",
    )
    parser.add_argument("--baseline", metavar="BINARY", help="another vivad to compare with")
    parser.add_argument("--beside", action="append", default=[], help="a line to compare with those of --set")
    parser.add_argument("--fitted", type=int, default=0, metavar="CLIPS", help="so many for each size of window")
    parser.add_argument("--reduced", type=int, default=0, metavar="CLIPS", help="so many in the window of 20 s")
    parser.add_argument("--hands-free", action="store_true")
    parser.add_argument("--faster-whisper", action="store_true")
    parser.add_argument("--keywords", type=int, default=0, metavar="DIALOGUES")
    parser.add_argument("--sounds", action="store_true")
    arguments = parser.parse_args()

    table = f"[speech]\nmodel = '{arguments.model}'"
    config = "\n".join([table, *arguments.set])
    if arguments.short_turns:
        cases = dialogues.short_turns(arguments.short_turns)
    else:
        cases = dialogues.dialogues(arguments.language, arguments.dialogues)
    with ExitStack() as servers:
        server = servers.enter_context(serve(config))
        if arguments.baseline:
            ours = beside_baseline(server, servers.enter_context(serve(config, arguments.baseline)), cases)
        else:
            replies = [transcribe(server, case) for case in cases]
            ours = list(map(text, replies))
            print(
                f"{unmarked_losses(cases, replies)} turns are lost with nothing rejected or doubtful in their dialogue"
            )
        if cases:
            print(f"vivad: {summary(cases, ours)}")
        if arguments.keywords:
            measure_keywords(server, cases[: arguments.keywords], ours[: arguments.keywords])
        if arguments.hands_free:
            measure_hands_free(server, cases, ours)
        if arguments.fitted:
            measure_windows(server, config, arguments.language, arguments.fitted)
        if arguments.reduced:
            measure_reduced(server, config, arguments.language, arguments.reduced)
        if arguments.sounds:
            measure_sounds(server, arguments.language)
    for line in arguments.beside:
        measure_variant(f"{table}\n{line}", line, cases, ours)
    if arguments.faster_whisper:
        theirs = faster_whisper_texts(arguments.model, cases)
        print(f"faster-whisper: {summary(cases, theirs)}; vivad differs by {difference(cases, ours, theirs)} points")


if __name__ == "__main__":
    main()
