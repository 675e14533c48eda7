"""Summarises a résumé, evaluates it against a posting, and drafts a recommendation for the person who decides.

Each step is saved with its provenance as soon as it ends, so a later failure keeps the earlier steps.
It reads only the two texts: no expression data goes into a score.
"""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import vivad
from pydantic import BaseModel, Field

DATA = Path(__file__).parent / "data"
Step = TypeVar("Step", bound=BaseModel)
# Whole sentences, since a part of one can leave out its "없습니다".
Evidence = Annotated[str | None, vivad.Quote("resume", unit="sentence")]


class Summary(BaseModel):
    career_quote: Evidence
    years: Annotated[int | None, vivad.Number("resume")]
    summary: str = Field(max_length=60)


class Criterion(BaseModel):
    evidence: Evidence
    score: int = Field(ge=0, le=100)


class Evaluation(BaseModel):
    required: Criterion
    preferred: Criterion
    culture: Criterion


class Recommendation(BaseModel):
    reason: str = Field(max_length=60)
    suggestion: Literal["면접 권장", "추가 검토", "요건 미달"]


def total(required: int, preferred: int, culture: int) -> float:
    """Arithmetic and policy belong in code. A résumé says little of culture, so that cannot sink a qualified one."""
    if required >= 70:
        culture = max(culture, 50)
    return (60 * required + 10 * preferred + 30 * culture) / 100


def chain(client: vivad.Client, resume: str, posting: str, out: Path) -> None:
    record: dict[str, Any] = {}

    def step(name: str, schema: type[Step], task: str) -> Step:
        # The résumé leads each prompt, so the prefix cache serves it after the first.
        reply = client.generate(
            f"이력서:\n{resume}\n{task} JSON으로 답하세요.",
            schema=schema,
            sources={"resume": resume},
            expected_adapter_digest=record["summary"]["provenance"]["adapter_digest"] if record else "",
            temperature=0,
            background=True,
        )
        cited = {one.pointer: resume[one.sentence_start : one.sentence_end] for one in reply.citations}
        record[name] = {"result": reply.parsed.model_dump(), "sentences": cited, "provenance": asdict(reply.provenance)}
        save()
        return reply.parsed

    def save() -> None:
        out.write_text(json.dumps(record, ensure_ascii=False, indent=2), "utf-8")

    summary = step("summary", Summary, "경력을 인용하고, 경력 연수(없으면 null)와 한 줄 요약을 쓰세요.")
    task = f"공고:\n{posting}\n요약: {summary.summary}\n필수, 우대, 문화 항목마다 근거를 인용하고 0~100점을 주세요."
    evaluation = step("evaluation", Evaluation, task)
    record["total"] = total(evaluation.required.score, evaluation.preferred.score, evaluation.culture.score)
    save()
    task = f"평가: {evaluation.model_dump_json()}\n총점: {record['total']}\n채용 담당자에게 줄 의견과 이유를 쓰세요."
    advice = step("recommendation", Recommendation, task)
    print(f"총점 {record['total']}, 제안: {advice.suggestion} ({advice.reason})\n결정은 채용 담당자가 합니다.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the JSON file that gets the steps")
    parser.add_argument("--server", default="127.0.0.1:50051")
    parser.add_argument("--resume", type=Path, default=DATA / "resume.txt")
    parser.add_argument("--posting", type=Path, default=DATA / "posting.txt")
    arguments = parser.parse_args()
    with vivad.Client(arguments.server) as client:
        try:
            chain(client, arguments.resume.read_text("utf-8"), arguments.posting.read_text("utf-8"), arguments.out)
        except vivad.VivadError as error:
            sys.exit(f"{error}\nAny steps that ended before this are in {arguments.out}.")


if __name__ == "__main__":
    main()
