"""Prints a table of quick exchanges like `short_turns.tsv`, from clips of the outside data that it does not use.

The cuts and the texts are model-labelled, by whisper-small on each whole clip. Levels and gaps vary.
"""

import csv
import random
import sys
from typing import Any

import dialogues
from common import data
from serving import serve

DIALOGUES = 16
PHRASES = 6
PAUSE_S = 0.08


def phrases_of(words: list[Any], draw: random.Random) -> list[tuple[float, float, str]]:
    """Runs of words of about one to four seconds, which end at a pause where there is one."""
    phrases = []
    first = 0
    wanted_s = draw.uniform(0.9, 3)
    for index, word in enumerate(words):
        length_s = word["end_s"] - words[first]["start_s"]
        pauses = index + 1 == len(words) or words[index + 1]["start_s"] - word["end_s"] > PAUSE_S
        if length_s > wanted_s + (0 if pauses else 1):
            text = " ".join(one["text"] for one in words[first : index + 1])
            phrases.append((words[first]["start_s"], word["end_s"], text))
            first = index + 1
            wanted_s = draw.uniform(0.9, 3)
    return phrases


def main() -> None:
    folder = data() / "audio"
    used = {row["file"] for row in dialogues.table("short_turns.tsv")}
    clips = sorted([*folder.glob("ko/*.flac"), *folder.glob("ko_more/*.ogg")])
    draw = random.Random(3)
    draw.shuffle(clips)
    phrases: list[tuple[str, float, float, str]] = []
    with serve("[speech]\nmodel = 'openai/whisper-small'\nlanguage = 'ko'\nprecision = 'int8'") as server:
        for name in (str(clip.relative_to(folder)) for clip in clips):
            if name not in used and len(phrases) < DIALOGUES * PHRASES:
                segments = server.call("transcribe", folder / name, "--words")["transcript"]["segments"]
                words = [word for segment in segments for word in segment["words"]]
                phrases += [(name, *phrase) for phrase in phrases_of(words, draw)]
    rows = csv.writer(sys.stdout, delimiter="\t", quoting=csv.QUOTE_NONE, quotechar=None, lineterminator="\n")
    rows.writerow(["dialogue", "file", "start_s", "end_s", "text", "level_db", "gap_s"])
    for index, (name, start_s, end_s, text) in enumerate(draw.sample(phrases, DIALOGUES * PHRASES)):
        numbers = [round(draw.uniform(-36, -22)), round(draw.uniform(0.1, 0.8), 2)]
        rows.writerow([index // PHRASES, name, f"{start_s:.2f}", f"{end_s:.2f}", text, *numbers])


if __name__ == "__main__":
    main()
