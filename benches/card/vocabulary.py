"""A seeded byte-level BPE vocabulary. As in a real one, a common word with its leading space is one token."""

import random
from collections.abc import Iterator
from itertools import islice

SPACE = "Ġ"
CONSONANTS = "bcdfghklmnprstvz"
VOWELS = "aeiou"
SPECIAL = ["<|im_start|>", "<|im_end|>"]
JSON_TOKENS = ['{"', '":', '",', '"}', f'{SPACE}"']
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def words() -> Iterator[str]:
    """Distinct words of 3 to 8 letters, without end."""
    generator = random.Random(1)
    seen = set()
    while True:
        letters = [CONSONANTS, VOWELS] * 4
        word = "".join(generator.choice(choices) for choices in letters[: generator.randint(3, 8)])
        if word not in seen:
            seen.add(word)
            yield word


COMMON_WORDS = list(islice(words(), 400))


def alphabet() -> list[str]:
    """GPT-2's printable stand-in for each of the 256 bytes."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    return [chr(code) for code in [*printable, *range(256, 512 - len(printable))]]


def chain(token: str) -> dict[str, None]:
    """The merges that build a token from left to right, as an ordered set."""
    return {f"{token[:end]} {token[end]}": None for end in range(1, len(token))}


def merges(size: int) -> list[str]:
    """The merges of a vocabulary of `size` tokens. Each makes one token."""
    unspaced: dict[str, None] = {}
    for token in JSON_TOKENS + COMMON_WORDS:
        unspaced |= chain(token)
    wanted = size - len(alphabet()) - len(SPECIAL) - len(unspaced)
    spaced: dict[str, None] = {}
    for word in words():
        spaced |= chain(SPACE + word)
        if len(spaced) >= wanted:
            break
    # Merges after a space rank first, so that no other merge splits a word in running text.
    return [*islice(spaced, wanted), *unspaced]
