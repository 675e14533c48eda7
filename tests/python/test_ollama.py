"""The official ollama package and command against vivad."""

import json
import os
import re
import subprocess

import httpx
import numpy as np
import ollama
import pytest
import vivad
from chats import HELLO, TOO_LONG, complete
from conftest import FIXTURES, SMOLLM2, salt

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


@pytest.mark.parametrize(
    ("option", "name"), [("repeat_penalty", "repetition_penalty"), ("frequency_penalty", "frequency_penalty")]
)
def test_a_penalty_applies(tiny, client, option, name):
    reply = client.chat("base", HELLO, options=GREEDY | {option: 2})
    assert reply.message.content == complete(tiny, extra_body={name: 2})[0].content != complete(tiny)[0].content


def test_a_final_assistant_message_is_continued(tiny, client):
    begun = [*HELLO, {"role": "assistant", "content": "a"}]
    with vivad.Client(tiny.grpc) as grpc:
        expected = grpc.generate(begun, continue_final_message=True, adapter="", temperature=0, max_tokens=24)
    reply = client.chat("base", begun, options=GREEDY)
    assert (reply.message.content, reply.prompt_eval_count) == (expected.text, expected.usage.prompt_tokens)


@pytest.mark.parametrize(("route", "prompt"), [("chat", {"messages": HELLO}), ("generate", {"prompt": "안녕하세요"})])
def test_a_prompt_is_cached_for_its_salt_alone(tiny, route, prompt):
    # This API does not count cached tokens, so another one reads what the call left.
    first, second = salt(), salt()
    body = {"model": "base", "options": GREEDY, "cache_salt": first, **prompt}
    httpx.post(f"{tiny.http}/api/{route}", json=body).raise_for_status()
    usages = [complete(tiny, extra_body={"cache_salt": one})[1] for one in [first, second]]
    assert [usage.prompt_tokens_details.cached_tokens > 0 for usage in usages] == [True, False]


def test_a_prompt_over_the_context_is_refused(client):
    with pytest.raises(ollama.ResponseError, match="prompt is too long") as refused:
        client.generate("base", TOO_LONG)
    assert refused.value.status_code == 400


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


def test_embed_reads_a_long_text_whole_unless_told_to_truncate(tiny, client):
    texts = ["결제 시스템", "긴 문장입니다. " * 200]
    expected = [one["values"] for one in tiny.call("embed", *texts, "--overflow=average")["embeddings"]]
    assert np.array_equal(np.float32(client.embed("any", texts).embeddings), np.float32(expected))
    assert len(client.embed("any", texts[0]).embeddings) == 1
    with pytest.raises(ollama.ResponseError, match="text 1 has at least"):
        client.embed("any", texts, truncate=False)
    cut = httpx.post(f"{tiny.http}/api/embed", json={"model": "any", "input": texts, "truncate": True}).json()
    assert cut["truncated"] == [False, True] and not np.allclose(cut["embeddings"][1], expected[1], atol=1e-3)


@pytest.mark.parametrize("text", ["결제 시스템", "긴 문장입니다. " * 40 + "결제 시스템 " * 40], ids=["short", "long"])
def test_the_older_embeddings_route_points_the_same_way(client, text):
    vector = np.float32(client.embeddings("any", text).embedding)
    np.testing.assert_allclose(vector / np.linalg.norm(vector), client.embed("any", text).embeddings[0], atol=1e-6)


def test_tags_show_and_version(tiny, client):
    status, digests = tiny.call("status"), {model.model: model.digest for model in client.list().models}
    assert digests["qwen3:8b"] == digests["chat:latest"] == status["adapters"][0]["digest"] != digests["other:latest"]
    assert "base:latest" in digests and all(re.fullmatch("[0-9a-f]{64}", digest) for digest in digests.values())
    assert all(":" in name and client.show(name).capabilities for name in digests)
    assert {model.model: model.digest for model in client.ps().models}.items() <= digests.items()
    assert client.show("qwen3:8b").parameters == "num_ctx 4096"
    assert client.show(f"{FIXTURES}/roberta").capabilities == ["embedding"]
    assert httpx.get(f"{tiny.http}/api/version").json() == {"version": status["version"]}
    with pytest.raises(ollama.ResponseError, match="qwen3:8b") as refused:
        client.show("llama3")
    assert refused.value.status_code == 404


@pytest.fixture
def command(tiny, tmp_path):
    def command(*arguments):
        env = os.environ | {"OLLAMA_HOST": tiny.http, "HOME": str(tmp_path)}
        return subprocess.check_output(["ollama", *arguments], env=env, stdin=subprocess.DEVNULL).decode()

    return command


def test_the_command_lists_and_shows_the_models(tiny, client, command):
    assert httpx.get(tiny.http).status_code == httpx.head(tiny.http).status_code == 200
    for name, listed in [("list", client.list()), ("ps", client.ps())]:
        rows = [row.split()[:2] for row in command(name).splitlines()[1:]]
        assert rows == [[model.model, model.digest[:12]] for model in listed.models] != []
    assert re.search(r"100% CPU +4096", running := command("ps")) and "Stopping" not in running
    assert re.search(r"num_ctx +4096", shown := command("show", "qwen3:8b")) and "tools" in shown


def test_the_command_runs_a_model(command):
    # It sets no temperature and no limit, so a schema makes the reply known.
    schema = json.dumps({"const": "면접"})
    assert command("run", "qwen3:8b", "--think=false", "--format", schema, "안녕하세요").strip() == '"면접"'


@pytest.fixture(scope="module")
def smollm2(serve_for_module, data):
    return serve_for_module(SMOLLM2)


def test_a_function_without_parameters_gets_no_arguments(smollm2):
    def now() -> str:
        """Gives the time."""
        return "noon"

    # The model is shown calls with a made-up argument, and would copy it if it could.
    turn = [
        {"role": "user", "content": "What time is it?"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "now", "arguments": {"city": "Seoul"}}}]},
        {"role": "tool", "tool_name": "now", "content": now()},
        {"role": "assistant", "content": "It is noon."},
    ]
    options = {"temperature": 0, "num_predict": 60}
    message = ollama.Client(smollm2.http).chat("base", [*turn * 3, turn[0]], tools=[now], options=options).message
    assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == [("now", {})]


def test_a_python_function_makes_a_round_trip_as_a_tool(smollm2):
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
    client, history = ollama.Client(smollm2.http), [*turn(3), *turn(7), *turn(9), turn(12)[0]]
    options = {"tools": [stage], "options": {"temperature": 0, "num_predict": 60}}
    message = client.chat("base", history, **options).message
    streamed = [
        call for part in client.chat("base", history, stream=True, **options) for call in part.message.tool_calls or []
    ]
    assert streamed == message.tool_calls
    assert (streamed[0].function.name, streamed[0].function.arguments) == ("stage", {"applicant": 12})
    result = {"role": "tool", "tool_name": "stage", "content": stage(12)}
    assert "interview" in client.chat("base", [*history, message, result], **options).message.content
