"""Compares transcripts with their references. Spacing, punctuation and case do not count."""

from collections.abc import Sequence

import numpy as np
from dialogues import Case

RESAMPLES = 10_000


def letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.lower()))


def edits(reference: str, text: str, *, anywhere: bool = False) -> int:
    """The Levenshtein distance. With `anywhere`, to the part of `text` that is nearest to `reference`."""
    row = [0] * (len(text) + 1) if anywhere else list(range(len(text) + 1))
    for i, x in enumerate(reference, 1):
        above, row = row, [i]
        for j, y in enumerate(text):
            row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
    return min(row) if anywhere else row[-1]


def is_lost(turn: str, text: str) -> bool:
    """Whether no part of the text has even half of the turn's letters."""
    return 2 * edits(letters(turn), letters(text), anywhere=True) > len(letters(turn))


def errors(cases: Sequence[Case], texts: Sequence[str]) -> list[int]:
    return [edits(letters(case.text), letters(text)) for case, text in zip(cases, texts, strict=True)]


def summary(cases: Sequence[Case], texts: Sequence[str]) -> str:
    length = sum(len(letters(case.text)) for case in cases)
    lost = [is_lost(turn, text) for case, text in zip(cases, texts, strict=True) for turn in case.turns]
    return (
        f"{sum(errors(cases, texts)) / length:.2%} of {length} characters wrong, {sum(lost)} of {len(lost)} turns lost"
    )


def paired(differences: Sequence[float], totals: Sequence[float]) -> str:
    """The sum of the differences as a percentage of the totals', with a 95% bootstrap interval over the cases."""
    picks = np.random.default_rng(1).integers(len(totals), size=(RESAMPLES, len(totals)))
    low, high = np.percentile(100 * np.take(differences, picks).sum(1) / np.take(totals, picks).sum(1), [2.5, 97.5])
    return f"{100 * sum(differences) / sum(totals):+.2f} ({low:+.2f} to {high:+.2f})"


def difference(cases: Sequence[Case], texts: Sequence[str], baseline: Sequence[str]) -> str:
    """In points of the character error rate."""
    differences = [a - b for a, b in zip(errors(cases, texts), errors(cases, baseline), strict=True)]
    return paired(differences, [len(letters(case.text)) for case in cases])
