"""Writes the Korean words that only look as if they ended in a particle, from mecab-ko-dic.

It needs `pip install python-mecab-ko`, which brings the dictionary.
"""

import re
import textwrap
from pathlib import Path

import mecab
import mecab_ko_dic

TARGET = Path(__file__).parent.parent / "crates/text/src/source/whole_words.txt"
HEADER = """\
# Korean nouns and adverbs whose last syllables could be read as a particle or an ending.
# Selected by scripts/make_whole_words.py from mecab-ko-dic 2.1.1, by Yongwoon Lee and Yungho Yu (Apache-2.0).
"""
AFTER_VOWEL = ["가", "는", "를", "와", "나", "랑", "라도", "라고", "로"]
AFTER_CONSONANT = ["이", "은", "을", "과", "이나", "이랑"]
AFTER_EITHER = [
    "의",
    "에",
    "도",
    "만",
    "요",
    "인",
    "임",
    "들",
    "께",
    "뿐",
    "대로",
    "이다",
    "이자",
    "이면",
    "이란",
    "이기",
    "이고",
    "이서",
    "인지",
    "하고",
    "보다",
    "마다",
]
AFTER_TWO_SYLLABLES = ["한", "할", "함", "해", "하기", "하지", "하다", "해서", "해야"]
RIEUL = 8
# Common on résumés, and the dictionary has each only as two words.
MISSING = ["공학과", "복잡도"]


def looks_inflected(word: str) -> bool:
    for cut in range(1, len(word)):
        ending = word[cut:]
        final = (ord(word[cut - 1]) - ord("가")) % 28
        if (
            ending in AFTER_EITHER
            or ending in (AFTER_CONSONANT if final else AFTER_VOWEL)
            or (ending == "로" and final == RIEUL)
            or (ending in AFTER_TWO_SYLLABLES and cut > 1)
        ):
            return True
    return False


def main() -> None:
    entries = (Path(mecab_ko_dic.dictionary_path) / "sys.dic").read_bytes().decode(errors="ignore")
    words = set(re.findall(r"\0(?:NNG|MAG|MAJ),[^,\0]*,[TF],([가-힣]{2,8}),", entries))
    tagger = mecab.MeCab()
    # An entry that is split even before a copula is too rare to matter.
    whole = sorted(word for word in words if looks_inflected(word) and tagger.morphs(f"{word}입니다")[0] == word)
    TARGET.write_text(HEADER + textwrap.fill(" ".join(whole + MISSING), 72) + "\n")


if __name__ == "__main__":
    main()
