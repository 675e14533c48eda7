"""Prints how well Rank finds KLUE's passages by their claims, beside each method alone. It needs the Python client.

The peers are rank_bm25 on character pairs, and the cosine of vivad's own vectors, by a long document's best window.
Rank's terms and weights were chosen on the even rows, so the odd ones are measured.
"""

import argparse
import re
import time
from collections.abc import Sequence

import numpy as np
import vivad
from common import data
from numpy.typing import NDArray
from rank_bm25 import BM25Okapi
from serving import serve

Scores = NDArray[np.float64]
PASSAGES_A_DOCUMENT = 20
BOILERPLATE = (
    "저희와 함께 성장할 동료를 찾습니다. 유연 근무와 점심 식대를 지원하며, 서류 전형 뒤에 두 차례 면접이 있습니다."
)


def pairs(text: str) -> list[str]:
    letters = re.sub(r"\W", "", text.lower())
    return [letters[at : at + 2] for at in range(len(letters) - 1)]


def by_words(queries: Sequence[str], documents: Sequence[str]) -> Scores:
    index = BM25Okapi([pairs(document) for document in documents])
    return np.array([index.get_scores(pairs(query)) for query in queries])


def by_meaning(client: vivad.Client, queries: list[str], documents: list[str]) -> Scores:
    asked = client.embed(queries).vectors
    windows = client.embed(documents, overflow="split").passages
    return np.array([(np.array([one.vector for one in own]) @ asked.T).max(axis=0) for own in windows]).T


def by_rank(client: vivad.Client, queries: list[str], documents: list[str]) -> Scores:
    scores = np.zeros((len(queries), len(documents)))
    for row, query in zip(scores, queries, strict=True):
        for result in client.rank(query, documents):
            row[result.index] = result.score
    return scores


def ndcg_at_10(scores: Scores, right: Sequence[int]) -> float:
    """A tie counts against the right document."""
    places = (scores >= scores[np.arange(len(scores)), right][:, None]).sum(axis=1)
    return float(np.where(places <= 10, 1 / np.log2(places + 1), 0).mean())


def compare(client: vivad.Client, name: str, queries: list[str], documents: list[str], right: Sequence[int]) -> None:
    methods = {
        "Rank": by_rank(client, queries, documents),
        "words": by_words(queries, documents),
        "meaning": by_meaning(client, queries, documents),
    }
    print(f"{name}:", ", ".join(f"{method} {ndcg_at_10(scores, right):.3f}" for method, scores in methods.items()))


def time_a_resume(client: vivad.Client, passages: list[str]) -> None:
    """Each résumé has 30 paragraphs of two sentences."""
    paragraphs = [" ".join(passages[at : at + 2]) for at in range(0, 300, 2)]
    times_s = []
    for first in range(0, 150, 30):
        for query in passages[-2:]:
            start = time.monotonic()
            client.rank(query, "\n\n".join(paragraphs[first : first + 30]), passages=True)
            times_s.append(time.monotonic() - start)
    print(f"a résumé of 30 passages: {np.median(times_s[::2]):.2f} s, and {np.median(times_s[1::2]):.2f} s again")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
    arguments = parser.parse_args()
    lines = (data() / "text/klue-nli-dev.tsv").read_text(encoding="utf-8").splitlines()[1:]
    passages, agreeing, contradicting = map(list, zip(*(line.split("\t") for line in lines), strict=True))
    odd = range(1, len(passages), 2)
    count = len(passages) // PASSAGES_A_DOCUMENT
    long = [" ".join(passages[first::count]) for first in range(count)]

    with serve(f"embedding.model = '{arguments.model}'") as server, vivad.Client(server.address) as client:
        time_a_resume(client, passages)
        compare(client, "claims that agree", agreeing[1::2], passages, odd)
        compare(client, "claims that contradict", contradicting[1::2], passages, odd)
        compare(client, "long documents", contradicting[1::2], long, [row % count for row in odd])
        # Two claims about the right document and one each about three others, among text that bears on none.
        rows = [[first, first + count, first + 1, first + 2, first + 3] for first in range(1, 500, 5)]
        postings = ["\n\n".join([BOILERPLATE, *(agreeing[row] for row in own), BOILERPLATE]) for own in rows]
        compare(client, "long queries", postings, long, [own[0] % count for own in rows])


if __name__ == "__main__":
    main()
