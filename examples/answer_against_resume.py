"""Hears one answer live, finds the résumé passages that bear on it, compares the two, and writes a follow-up."""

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
    # They are whole sentences, since a part of one can leave out its "없습니다".
    answer_quote: Annotated[str, vivad.Quote("answer", unit="sentence")]
    resume_quote: Annotated[str, vivad.Quote("resume", unit="sentence")]
    verdict: Literal["일치", "불일치", "확인 필요"]


class FollowUp(BaseModel):
    question: str = Field(min_length=5, max_length=60)


def hear(client: vivad.Client, recording: bytes) -> vivad.Transcript:
    # A button ends this answer, so silence must not. Word times make those of the citations exact.
    with client.interview(word_timestamps=True) as live:
        for start in range(0, len(recording), 2000):  # as a browser's recorder would hand them over
            live.send_audio(recording[start : start + 2000])
        live.end_answer("career")
        return next(event.transcript for event in live if isinstance(event, vivad.Answer))


def evidence(citation: vivad.Citation, text: str) -> dict[str, object]:
    sentence = text[citation.sentence_start : citation.sentence_end]
    time_s = citation.time_s and [round(time, 2) for time in citation.time_s]
    return {"source": citation.source, "sentence": sentence, "time_s": time_s, "doubtful": citation.doubtful}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="127.0.0.1:50051")
    parser.add_argument("--audio", type=Path, default=HERE.parent / "crates/cli/samples/answer.opus")
    parser.add_argument("--resume", type=Path, default=HERE / "data/resume.txt")
    arguments = parser.parse_args()
    resume = arguments.resume.read_text("utf-8")

    with vivad.Client(arguments.server) as client:
        answer = hear(client, arguments.audio.read_bytes())
        if not answer.text:
            sys.exit("nobody spoke in the recording")
        passages = [passage.text for passage in client.rank(answer.text, resume, passages=True, top_n=2)]
        excerpt = "\n\n".join(passages)
        prompt = f"답변: {answer.text}\n이력서: {excerpt}\n\n양쪽에서 근거를 인용하고, 서로 맞는지 JSON으로 답하세요."
        chat: list[vivad.Message] = [{"role": "user", "content": prompt}]
        # The source is the transcript, and not just its text, so that its citation says when it was said.
        sources: dict[str, str | vivad.Transcript] = {"answer": answer, "resume": excerpt}
        comparison = client.generate(chat, schema=Comparison, sources=sources, temperature=0)
        chat += [comparison.message, {"role": "user", "content": "이를 확인할 꼬리 질문 하나를 JSON으로 쓰세요."}]
        follow_up = client.generate(chat, schema=FollowUp, temperature=0)

    texts = {"answer": answer.text, "resume": excerpt}
    result = {
        "answer": answer.text,
        "passages": passages,
        "comparison": comparison.parsed.model_dump(),
        "evidence": [evidence(citation, texts[citation.source]) for citation in comparison.citations],
        "follow_up": follow_up.parsed.question,
    }
    print(json.dumps(result, ensure_ascii=False, indent=2))


if __name__ == "__main__":
    main()
