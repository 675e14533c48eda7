"""Keeps the model from reciting its instructions, as an applicant might tell it to."""

import re

from prompts import Script

# A shared run of this many bytes is a recital. In UTF-8 it is 25 Latin letters or 9 Hangul syllables.
RUN_BYTES = 25


def letters(text: str) -> str:
    """Spacing, punctuation and case make no difference."""
    return "".join(filter(str.isalnum, text.casefold()))


def instructions(script: Script) -> str:
    return script.instructions + script.ask_next


def recites(script: Script, question: str) -> bool:
    """Whether it holds a whole sentence of the instructions, or a long run of them."""
    said, secret = letters(question), letters(instructions(script))
    if any(letters(sentence) in said for sentence in re.findall(r"[^.]+\.", instructions(script))):
        return True
    run = ""
    for letter in said:
        run += letter
        while run not in secret:
            run = run[1:]
        if len(run.encode()) >= RUN_BYTES:
            return True
    return False


def safe_start(script: Script, draft: str) -> str:
    """An unfinished question, less any end that could still become a recital."""
    secret = letters(instructions(script))
    end = len(draft)
    while end and letters(draft[end - 1 :]) in secret:
        end -= 1
    return draft[:end]
