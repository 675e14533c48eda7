"""A recruiter's chat. Tools that read run at once, and tools that write wait for a yes.

Type one request a line. Start it with a tool's name, as in `/change_stage 12번을 면접으로`, to require that tool, as a
button would. The small profile's model seldom calls one by itself.
"""

import argparse
import json
import sys
from typing import Annotated, Literal

import vivad
from pydantic import BaseModel, Field

FIXED_PROMPT = "당신은 채용 담당자의 비서입니다. 지원자 정보는 도구로만 확인하고, 짧게 답하세요."
MAX_ROUNDS = 4
APPLICATIONS = {
    12: {"name": "지원자 A", "skills": "Python, PostgreSQL", "stage": "서류"},
    15: {"name": "지원자 B", "skills": "Kotlin", "stage": "서류"},
}
# Bound to this source, the model cannot write an id that does not exist.
ApplicationId = Annotated[int, vivad.Number("ids")]


class Search(BaseModel):
    skill: str = Field(max_length=20)


class Lookup(BaseModel):
    application_id: ApplicationId


class StageChange(BaseModel):
    application_id: ApplicationId
    stage: Literal["면접", "합격", "불합격"]


def search_applications(skill: str) -> object:
    return {id: row["name"] for id, row in APPLICATIONS.items() if skill.lower() in row["skills"].lower()}


def get_application(application_id: int) -> object:
    return APPLICATIONS[application_id]


def change_stage(application_id: int, stage: str) -> object:
    APPLICATIONS[application_id]["stage"] = stage
    return APPLICATIONS[application_id]


TOOLS = [
    vivad.Tool("search_applications", "기술로 지원서 찾기", Search),
    vivad.Tool("get_application", "지원서 보기", Lookup),
    vivad.Tool("change_stage", "전형 단계 바꾸기", StageChange),
]


def run(call: vivad.ToolCall) -> object:
    """The code asks for the yes, so nothing that the model writes can stand in for it."""
    match call.name:
        case "search_applications":
            return search_applications(**call.arguments)
        case "get_application":
            return get_application(**call.arguments)
    print(f"확인: {call.name} {call.arguments} 진행할까요? (y/N)", flush=True)
    if sys.stdin.readline().strip().lower() in ("y", "예", "네"):
        return change_stage(**call.arguments)
    return {"error": "사용자가 취소했습니다"}


def answer(client: vivad.Client, chat: list[vivad.Message], tool_name: str, max_tokens: int) -> str:
    sources = {"ids": " ".join(map(str, APPLICATIONS))}
    for round in range(1, MAX_ROUNDS + 1):
        reply = client.generate(
            chat,
            tools=TOOLS,
            tool_name=tool_name if round == 1 else "",
            tool_choice="none" if round == MAX_ROUNDS else "auto",
            sources=sources,
            max_tokens=max_tokens,
            temperature=0,
        )
        print(f"캐시: {reply.usage.cached_tokens}/{reply.usage.prompt_tokens}")
        chat.append(reply.message)
        if not reply.tool_calls:
            break
        for call in reply.tool_calls:
            result = json.dumps(run(call), ensure_ascii=False)
            print(f"도구: {call.name} {result}")
            chat.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return reply.text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", default="127.0.0.1:50051")
    parser.add_argument("--user", default="담당자 A")
    parser.add_argument("--max-tokens", type=int, default=300)
    arguments = parser.parse_args()
    # The tools follow the first system message. With the user's details in a second, all users share that prefix.
    chat: list[vivad.Message] = [
        {"role": "system", "content": FIXED_PROMPT},
        {"role": "system", "content": f"현재 사용자: {arguments.user}"},
    ]
    with vivad.Client(arguments.server) as client:
        for line in filter(None, map(str.strip, sys.stdin)):
            tool_name, _, request = line[1:].partition(" ") if line.startswith("/") else ("", "", line)
            turn: list[vivad.Message] = [*chat, {"role": "user", "content": request}]
            try:
                print("비서:", answer(client, turn, tool_name, arguments.max_tokens), flush=True)
                chat = turn
            except (vivad.InvalidRequestError, vivad.CutOffError) as error:
                print(error, file=sys.stderr)


if __name__ == "__main__":
    main()
