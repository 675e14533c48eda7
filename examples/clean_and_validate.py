"""Turns scraped job postings into records, and leaves what it cannot vouch for to a person.

Rules drop what is not worth a call. The model cleans the rest, and then rules and the model check its work. A record
that fails is tried again with the reasons. The folder gets dropped.jsonl, clean.jsonl and review.jsonl.
"""

import argparse
import asyncio
import json
import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal

import vivad
from pydantic import BaseModel, Field

MAX_ATTEMPTS = 3
AT_ONCE = 8
Words = Annotated[str, vivad.Quote("posting"), Field(max_length=20)]


class Posting(BaseModel):
    title: Words
    min_years: Annotated[int | None, vivad.Number("posting")]
    skills: list[Words] = Field(max_length=3)


class Check(BaseModel):
    problem: Literal["없음", "직무가 틀림", "경력이 틀림", "기술이 틀림"]


def reason_to_drop(text: str, seen: set[str]) -> str | None:
    if len(text) < 15:
        return "너무 짧음"
    if not re.search("[가-힣]", text):
        return "한국어가 아님"
    return "중복" if text in seen else None


def broken_rules(posting: Posting, text: str) -> list[str]:
    """Binding proves that a value stands in the text. These rules ask whether it is the right one."""
    stated = re.search(r"경력 ?(\d+)년", text)
    rules = {
        "min_years가 공고의 경력과 다릅니다": posting.min_years == (int(stated[1]) if stated else None),
        "경력이 30년을 넘습니다": (posting.min_years or 0) <= 30,
        "연락처나 태그가 남았습니다": not re.search("[@<>]", " ".join([posting.title, *posting.skills])),
        "기술이 중복됩니다": len(set(posting.skills)) == len(posting.skills),
    }
    return [reason for reason, holds in rules.items() if not holds]


async def clean(client: vivad.AsyncClient, text: str) -> tuple[str, dict[str, Any]]:
    """Returns the name of the file that the posting belongs in, and its record."""
    prompt = f"공고: {text}\n직무, 최소 경력 연수(없으면 null), 기술을 JSON으로 뽑으세요."
    chat: list[vivad.Message] = [{"role": "user", "content": prompt}]
    failures: list[list[str]] = []
    while len(failures) < MAX_ATTEMPTS:
        reply = await client.generate(chat, schema=Posting, sources={"posting": text}, temperature=0, background=True)
        record = {"posting": reply.parsed.model_dump(), "failures": failures, "provenance": vars(reply.provenance)}
        record["sentences"] = {one.pointer: text[one.sentence_start : one.sentence_end] for one in reply.citations}
        reasons = broken_rules(reply.parsed, text)
        if not reasons:
            # A chat of its own, so that the checker does not defend what it wrote.
            question = f"공고: {text}\n추출: {reply.text}\n추출에 문제가 있는지 JSON으로 답하세요."
            check = await client.generate(question, schema=Check, temperature=0, background=True)
            if check.parsed.problem == "없음":
                return "clean", record
            reasons = [check.parsed.problem]
        failures.append(reasons)
        chat += [reply.message, {"role": "user", "content": f"고쳐서 다시 쓰세요: {', '.join(reasons)}"}]
    return "review", record


async def sort(server: str, rows: list[dict[str, str]], out: Path) -> Counter[str]:
    seen: set[str] = set()
    counts: Counter[str] = Counter()
    room = asyncio.Semaphore(AT_ONCE)

    async def settle(row: dict[str, str]) -> None:
        text = " ".join(row["text"].split())
        reason = reason_to_drop(text, seen)
        seen.add(text)
        name, record = "dropped", dict[str, Any](reason=reason)
        if not reason:
            async with room:
                try:
                    name, record = await clean(client, text)
                except (vivad.InvalidRequestError, vivad.InvalidReplyError) as error:
                    name, record = "review", {"failures": [[str(error)]]}
        with (out / f"{name}.jsonl").open("a", encoding="utf-8") as file:
            print(json.dumps(row | record, ensure_ascii=False), file=file)
        counts[name] += 1

    async with vivad.AsyncClient(server) as client:
        await asyncio.gather(*map(settle, rows))
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the three files")
    parser.add_argument("--server", default="127.0.0.1:50051")
    parser.add_argument("--postings", type=Path, default=Path(__file__).parent / "data/raw_postings.jsonl")
    arguments = parser.parse_args()
    rows = [json.loads(line) for line in arguments.postings.read_text("utf-8").splitlines() if line.strip()]
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in ("dropped", "clean", "review"):
        (arguments.out / f"{name}.jsonl").write_text("")
    print(json.dumps(asyncio.run(sort(arguments.server, rows, arguments.out))))


if __name__ == "__main__":
    main()
