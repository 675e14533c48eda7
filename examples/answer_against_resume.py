"""Hears one answer live, finds the nearest résumé passages, compares the two, and writes a follow-up question."""

import argparse
import json
import sys
from pathlib import Path
from typing import Annotated, Literal

import vivad
from pydantic import BaseModel, Field

HERE = Path(__file__).parent


class Comparison(BaseModel):
    # The quotes come first, so that the verdict is written with them in view.
    answer_quote: Annotated[str, vivad.Quote("answer")]
    resume_quote: Annotated[str, vivad.Quote("resume")]
    verdict: Literal["일치", "불일치", "확인 필요"]


class FollowUp(BaseModel):
    question: str = Field(min_length=5, max_length=60)


def hear(client: vivad.Client, recording: bytes) -> vivad.Transcript:
    # A button ends this answer, so silence must not.
    with client.interview() as live:
        for start in range(0, len(recording), 2000):  # as a browser's recorder would hand them over
            live.send_audio(recording[start : start + 2000])
        live.end_answer("career")
        return next(event.transcript for event in live if isinstance(event, vivad.Answer))


def nearest(client: vivad.Client, answer: str, passages: list[str], count: int) -> list[str]:
    vectors = client.embed([answer, *passages]).vectors
    similarities = vectors[1:] @ vectors[0]
    return [passages[index] for index in similarities.argsort()[::-1][:count]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="127.0.0.1:50051")
    parser.add_argument("--audio", type=Path, default=HERE.parent / "crates/cli/samples/answer.opus")
    parser.add_argument("--resume", type=Path, default=HERE / "data/resume.txt")
    arguments = parser.parse_args()
    lines = [line for line in arguments.resume.read_text("utf-8").splitlines() if line.strip()]

    with vivad.Client(arguments.server) as client:
        answer = hear(client, arguments.audio.read_bytes()).text
        if not answer:
            sys.exit("nobody spoke in the recording")
        passages = nearest(client, answer, lines, count=2)
        sources = {"answer": answer, "resume": "\n".join(passages)}
        prompt = (
            f"답변: {answer}\n이력서: {sources['resume']}\n\n양쪽에서 근거를 인용하고, 서로 맞는지 JSON으로 답하세요."
        )
        chat: list[vivad.Message] = [{"role": "user", "content": prompt}]
        comparison = client.generate(chat, schema=Comparison, sources=sources, temperature=0)
        chat += [comparison.message, {"role": "user", "content": "이를 확인할 꼬리 질문 하나를 JSON으로 쓰세요."}]
        follow_up = client.generate(chat, schema=FollowUp, temperature=0)

    result = {
        "answer": answer,
        "passages": passages,
        "comparison": comparison.parsed.model_dump(),
        "citations": [vars(citation) for citation in comparison.citations],
        "follow_up": follow_up.parsed.question,
    }
    print(json.dumps(result, ensure_ascii=False, indent=2))


if __name__ == "__main__":
    main()
