"""The official ollama package against vivad."""

import json

import httpx
import numpy as np
import ollama
import pytest
from conftest import FIXTURES, SMOLLM2

HELLO = [{"role": "user", "content": "안녕하세요"}]
GREEDY = {"temperature": 0, "num_predict": 24}


@pytest.fixture
def client(tiny):
    return ollama.Client(tiny.http)


def test_chat_and_generate_give_what_grpc_gives_whole_and_streamed(tiny, client):
    expected = tiny.call("generate", "안녕하세요", "--system=짧게", "--temperature=0", "--max-tokens=24")
    options = {"options": GREEDY | {"num_ctx": 16384, "repeat_penalty": 1.0}, "keep_alive": "1h"}
    messages = [{"role": "system", "content": "짧게"}, *HELLO]
    for parts in [
        [client.chat("qwen3:8b", messages, **options)],
        list(client.chat("chat:latest", messages, stream=True, **options)),
        [client.generate("qwen3:8b", "안녕하세요", system="짧게", **options)],
        list(client.generate("qwen3:8b", "안녕하세요", system="짧게", stream=True, **options)),
    ]:
        last = parts[-1]
        assert (
            "".join(part.message.content if "message" in part else part.response for part in parts) == expected["text"]
        )
        assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
        assert (last.done_reason, last.prompt_eval_count, last.eval_count) == (
            "length",
            expected["usage"]["prompt_tokens"],
            24,
        )
        assert last.total_duration >= last.prompt_eval_duration + last.eval_duration > 10_000


def test_a_request_typed_by_hand_streams_lines(tiny):
    body = json.dumps({"model": "base", "prompt": "안녕", "options": GREEDY}, ensure_ascii=False)
    reply = httpx.post(f"{tiny.http}/api/generate", content=body.encode("utf-8-sig"))
    assert reply.headers["content-type"] == "application/x-ndjson"
    assert json.loads(reply.text.split("\n")[-2])["eval_count"] == 24


def test_format_and_think(client):
    schema = {"type": "object", "properties": {"단계": {"enum": ["서류", "면접"]}}, "required": ["단계"]}
    reply = client.chat("base", HELLO, format=schema, think=True, options={"num_predict": 100, "seed": 1})
    assert reply.message.thinking and json.loads(reply.message.content)["단계"] in ["서류", "면접"]
    assert client.generate("base", "안녕", format="json", options=GREEDY).response.startswith("{")


def test_tools_as_the_client_writes_them_are_accepted(client):
    def find(key: int | str, limit: int | None = None) -> str:
        """Finds an applicant."""
        return str(key)

    parameters = {"$defs": {"id": {"type": "integer"}}, "properties": {"id": {"$ref": "#/$defs/id"}}}
    tools = [find, {"type": "function", "function": {"name": "read", "parameters": parameters}}]
    assert (
        client.chat("base", HELLO, tools=tools, options=GREEDY).prompt_eval_count
        > client.chat("base", HELLO, options=GREEDY).prompt_eval_count
    )


def test_an_empty_request_loads_the_model(client):
    assert client.chat("base").done_reason == client.generate("base").done_reason == "load"


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"options": {"repeat_penalty": 1.1}}, "options.repeat_penalty"),
        ({"options": {"mirostat": 2}}, "options.mirostat"),
        ({"raw": True}, "raw"),
        ({"context": [1]}, "context"),
        ({"template": "{{ .Prompt }}"}, "template"),
        ({"suffix": "."}, "suffix"),
        ({"images": [b"x"]}, "images"),
    ],
)
def test_an_option_that_is_not_supported_is_refused_by_name(client, options, name):
    with pytest.raises(ollama.ResponseError) as refused:
        client.generate("base", "안녕", **options)
    assert refused.value.status_code == 400 and refused.value.error.startswith(f"`{name}` is not supported")


def test_embed_truncates_unless_told_not_to(tiny, client):
    texts = ["결제 시스템", "긴 문장입니다. " * 200]
    expected = [one["values"] for one in tiny.call("embed", *texts)["embeddings"]]
    assert np.array_equal(np.float32(client.embed("any", texts).embeddings), np.float32(expected))
    assert len(client.embed("any", texts[0]).embeddings) == 1
    with pytest.raises(ollama.ResponseError, match="text 1 has at least"):
        client.embed("any", texts, truncate=False)


def test_tags_show_and_version(tiny, client):
    status, digests = tiny.call("status"), {model.model: model.digest for model in client.list().models}
    assert digests["qwen3:8b"] == digests["chat"] == status["adapters"][0]["digest"] != digests["other"]
    assert client.show("qwen3:8b").parameters == "num_ctx 4096"
    assert client.show(f"{FIXTURES}/roberta").capabilities == ["embedding"]
    assert httpx.get(f"{tiny.http}/api/version").json() == {"version": status["version"]}
    with pytest.raises(ollama.ResponseError, match="qwen3:8b") as refused:
        client.show("llama3")
    assert refused.value.status_code == 404


def test_a_python_function_makes_a_round_trip_as_a_tool(serve, data):
    def stage(applicant: int) -> str:
        """Gives an applicant's stage."""
        return "interview"

    def turn(number):
        call = {"function": {"name": "stage", "arguments": {"applicant": number}}}
        return [
            {"role": "user", "content": f"Applicant {number}?"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_name": "stage", "content": stage(number)},
            {"role": "assistant", "content": "At the interview stage."},
        ]

    # Ollama's API cannot require a call, so the small model is shown some.
    client, history = ollama.Client(serve(SMOLLM2).http), [*turn(3), *turn(7), *turn(9), turn(12)[0]]
    options = {"tools": [stage], "options": {"temperature": 0, "num_predict": 60}}
    message = client.chat("base", history, **options).message
    streamed = [
        call for part in client.chat("base", history, stream=True, **options) for call in part.message.tool_calls or []
    ]
    assert streamed == message.tool_calls
    assert (streamed[0].function.name, streamed[0].function.arguments) == ("stage", {"applicant": 12})
    result = {"role": "tool", "tool_name": "stage", "content": stage(12)}
    assert "interview" in client.chat("base", [*history, message, result], **options).message.content
