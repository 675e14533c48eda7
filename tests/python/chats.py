"""One chat in the words of chat completions. The other chat routes are held to what that route gives for it."""

import json
from typing import Literal

import openai
from pydantic import BaseModel

HELLO = [{"role": "user", "content": "안녕하세요"}]
BRIEFLY = [{"role": "system", "content": "짧게"}, *HELLO]
TOO_LONG = "긴 문장입니다. " * 1000
STAGE = {
    "type": "object",
    "properties": {"id": {"enum": [12]}, "final": {"type": "boolean"}},
    "required": ["id", "final"],
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": STAGE}} for name in ["look", "move"]]
MOVE = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "move"}}, "max_tokens": 200}
YEARS = {"type": "integer", "x-number-from": "cv"}


class Result(BaseModel):
    stage: Literal["서류", "면접"]
    passed: bool


def client(server):
    return openai.OpenAI(base_url=f"{server.http}/v1", api_key="unused", max_retries=0)


def complete(server, messages=HELLO, **options):
    """The greedy reply's message, and its usage."""
    options = {"model": "base", "temperature": 0, "max_tokens": 24} | options
    reply = client(server).chat.completions.create(messages=messages, **options)
    return reply.choices[0].message, reply.usage


def called(*calls, text=None):
    """An assistant's turn and its results. Each call is a name, its arguments and its result."""
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments, _ in calls]
    turn = [{"id": f"c{index}", "type": "function", "function": one} for index, one in enumerate(functions)]
    results = [{"role": "tool", "tool_call_id": f"c{index}", "content": one[2]} for index, one in enumerate(calls)]
    return [{"role": "assistant", "content": text, "tool_calls": turn}, *results]


# Where `13` and its sentence stand in `경력 13년`.
CITATION = {"pointer": "", "source": "cv", "start": 3, "end": 5, "start_utf16": 3, "end_utf16": 5}
CITATION |= {"sentence_start": 0, "sentence_end": 6, "sentence_start_utf16": 0, "sentence_end_utf16": 6}
