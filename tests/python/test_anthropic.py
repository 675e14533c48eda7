"""The official anthropic package against vivad."""

import json
import re
from itertools import groupby

import anthropic
import pytest
import vivad
from anthropic.types import Message, RawMessageStreamEvent
from chats import BRIEFLY, HELLO, MOVE, STAGE, TOO_LONG, TOOLS, YEARS, Result, called, complete
from conftest import TINY_LLM, salt
from pydantic import TypeAdapter

FUNCTIONS = [{"name": name, "input_schema": STAGE} for name in ["look", "move"]]
MUST_MOVE = {"tools": FUNCTIONS, "tool_choice": {"type": "tool", "name": "move"}, "max_tokens": 200}
CACHED = {"cache_control": {"type": "ephemeral"}}


def client(server, api_key="unused"):
    return anthropic.Anthropic(base_url=server.http, api_key=api_key, max_retries=0)


def greedy(extra_body=None, **options):
    """The SDK has no argument for the temperature."""
    extra_body = {"temperature": 0} | (extra_body or {})
    return {"model": "base", "messages": HELLO, "max_tokens": 24, "extra_body": extra_body} | options


@pytest.fixture(params=["whole", "streamed"])
def send(request, tiny):
    def send(**options):
        if request.param == "whole":
            # The SDK checks no reply, so this holds each one to the SDK's own types.
            return Message.model_validate(client(tiny).messages.create(**greedy(**options)).to_dict())
        with client(tiny).messages.stream(**greedy(**options)) as stream:
            return stream.get_final_message()

    return send


def text(reply):
    (block,) = reply.content
    return block.text


def prompt_tokens(reply):
    return reply.usage.input_tokens + reply.usage.cache_read_input_tokens


@pytest.mark.parametrize(
    "options",
    [
        {"system": "짧게", "metadata": {"user_id": "u"}, "thinking": {"type": "disabled"}},
        {
            "system": [{"type": "text", "text": "짧게", **CACHED}],
            "messages": [{"role": "user", "content": [{"type": "text", "text": "안녕하세요", **CACHED}]}],
            **CACHED,
        },
    ],
)
def test_strings_and_blocks_give_what_chat_completions_give(tiny, send, options):
    (message, usage), reply = complete(tiny, BRIEFLY, model="qwen3:8b"), send(model="qwen3:8b", **options)
    assert (text(reply), reply.model, reply.stop_reason) == (message.content, "qwen3:8b", "max_tokens")
    assert (prompt_tokens(reply), reply.usage.output_tokens) == (usage.prompt_tokens, 24)


@pytest.mark.parametrize(("options", "blocks"), [({}, 1), (MUST_MOVE, 1), ({"thinking": {"type": "adaptive"}}, 2)])
def test_a_stream_has_every_event_in_order(tiny, options, blocks):
    stream = client(tiny).messages.create(**greedy(stream=True, **options))
    events = [TypeAdapter(RawMessageStreamEvent).validate_python(event.to_dict()) for event in stream]
    assert [key for key, _ in groupby((event.type, getattr(event, "index", None)) for event in events)] == [
        ("message_start", None),
        *[(f"content_block_{step}", index) for index in range(blocks) for step in ["start", "delta", "stop"]],
        ("message_delta", None),
        ("message_stop", None),
    ]


def test_a_stop_sequence_is_named(tiny, send):
    whole = complete(tiny)[0].content
    stop = re.findall("[a-z]{2}", whole)[-1]
    reply = send(stop_sequences=["never written", stop])
    assert (text(reply), reply.stop_reason, reply.stop_sequence) == (whole.split(stop)[0], "stop_sequence", stop)


def test_a_final_assistant_message_is_continued(tiny, send):
    begun = [*HELLO, {"role": "assistant", "content": "a"}]
    with vivad.Client(tiny.grpc) as grpc:
        expected = grpc.generate(begun, continue_final_message=True, adapter="", temperature=0, max_tokens=24)
    reply = send(messages=begun)
    assert (text(reply), prompt_tokens(reply)) == (expected.text, expected.usage.prompt_tokens)


def test_thinking_is_a_block_that_may_be_sent_back(tiny, send):
    message, _ = complete(tiny, reasoning_effort="low")
    thought, answer = send(thinking={"type": "adaptive"}).content
    assert (thought.thinking, answer.text) == (message.reasoning_content, message.content)
    again = send(messages=[*HELLO, {"role": "assistant", "content": [thought, answer]}, *HELLO])
    assert text(again) == complete(tiny, [*HELLO, {"role": "assistant", "content": answer.text}, *HELLO])[0].content
    short = send(thinking={"type": "enabled", "budget_tokens": 4}).content[0].thinking
    assert thought.thinking.startswith(short) and len(short) < len(thought.thinking)


def test_a_pydantic_model_is_parsed_whole_and_streamed(tiny):
    options = greedy(output_format=Result, max_tokens=200)
    whole = client(tiny).messages.parse(**options)
    with client(tiny).messages.stream(**options) as stream:
        assert stream.get_final_message().parsed_output == whole.parsed_output
    assert isinstance(whole.parsed_output, Result) and (whole.stop_reason, whole.stop_sequence) == ("end_turn", None)


def test_a_value_is_bound_to_its_source(send):
    config = {"format": {"type": "json_schema", "schema": YEARS}}
    assert text(send(output_config=config, extra_body={"sources": {"cv": "경력 13년"}})) == "13"


def test_a_tool_makes_a_round_trip(tiny, send):
    (expected,), reply = complete(tiny, **MOVE)[0].tool_calls, send(**MUST_MOVE)
    (call,) = reply.content
    assert (reply.stop_reason, call.name, call.input) == ("tool_use", "move", json.loads(expected.function.arguments))
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "옮겼습니다", "is_error": False}
    turns = [*HELLO, {"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    again = send(messages=turns, tools=FUNCTIONS, tool_choice={"type": "none"})
    message, usage = complete(
        tiny, [*HELLO, *called(("move", call.input, "옮겼습니다"))], tools=TOOLS, tool_choice="none"
    )
    assert (text(again), prompt_tokens(again)) == (message.content, usage.prompt_tokens)


def test_a_turn_may_mix_text_with_calls_or_with_results(tiny, send):
    calls = [
        {"type": "text", "text": "잠시만요"},
        {"type": "tool_use", "id": "a", "name": "look", "input": {"id": 12}},
        {"type": "tool_use", "id": "b", "name": "move", "input": {}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "서류"}]},
        {"type": "tool_result", "tool_use_id": "b"},
        {"type": "text", "text": "안녕하세요"},
    ]
    reply = send(messages=[*HELLO, {"role": "assistant", "content": calls}, {"role": "user", "content": results}])
    history = [*HELLO, *called(("look", {"id": 12}, "서류"), ("move", {}, ""), text="잠시만요"), *HELLO]
    message, usage = complete(tiny, history)
    assert (text(reply), prompt_tokens(reply)) == (message.content, usage.prompt_tokens)


def test_one_call_is_required_without_parallel_calls(send):
    reply = send(**MUST_MOVE | {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}})
    assert [block.type for block in reply.content] == ["tool_use"]


def test_the_tool_runner_sends_the_whole_history_when_it_is_refused_a_thread(tiny):
    @anthropic.beta_tool
    def now() -> str:
        """Gives the time."""
        return "정오" * 50

    options = greedy(tools=[now], tool_choice={"type": "tool", "name": "now"}, max_tokens=200)
    first, second = client(tiny).beta.messages.tool_runner(max_iterations=2, **options)
    assert [(block.name, block.input) for block in first.content] == [("now", {})]
    assert prompt_tokens(second) > prompt_tokens(first) + 100


def test_cached_tokens_are_counted_apart_and_for_one_salt(send):
    first, second = salt(), salt()
    cold, warm, other = (send(extra_body={"cache_salt": one}) for one in [first, first, second])
    assert cold.usage.cache_read_input_tokens == other.usage.cache_read_input_tokens == 0
    assert 0 < warm.usage.input_tokens < cold.usage.input_tokens == prompt_tokens(warm)


@pytest.mark.parametrize("options", [{}, {"system": "짧게", "tools": FUNCTIONS}, {"thinking": {"type": "adaptive"}}])
def test_tokens_are_counted_as_a_call_counts_them(tiny, options):
    count = client(tiny).messages.count_tokens(model="base", messages=HELLO, **options)
    assert count.input_tokens == prompt_tokens(client(tiny).messages.create(**greedy(**options)))


def test_a_prompt_over_the_context_is_counted_but_refused(tiny, send):
    messages = [{"role": "user", "content": TOO_LONG}]
    assert client(tiny).messages.count_tokens(model="base", messages=messages).input_tokens > 4096
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        send(messages=messages)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "messages[0].content[0]"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0]"),
        ({"extra_body": {"temprature": 1}}, "temprature"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(send, options, name):
    with pytest.raises(anthropic.BadRequestError) as refused:
        send(**options)
    body = refused.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert name in body["error"]["message"]


def test_an_unknown_model_is_not_found(send):
    with pytest.raises(anthropic.NotFoundError, match="qwen3:8b") as refused:
        send(model="another")
    assert refused.value.body["error"]["type"] == "not_found_error"


def test_the_key_is_read_from_its_own_header(serve):
    server = serve(TINY_LLM, env={"VIVAD_API_KEYS": "right"})
    assert client(server, "right").messages.create(**greedy()).usage.output_tokens == 24
    with pytest.raises(anthropic.AuthenticationError) as refused:
        client(server, "wrong").messages.create(**greedy())
    assert (refused.value.body["type"], refused.value.body["error"]["type"]) == ("error", "authentication_error")


def test_turns_of_one_role_are_one_and_no_tokens_only_fill_the_cache(send):
    own = {"cache_salt": salt()}
    joined = [{"role": "user", "content": "안녕하세요. 반갑습니다.\n자기소개를 하겠습니다."}]
    warmed = send(messages=joined, max_tokens=0, extra_body=own)
    assert (warmed.content, warmed.stop_reason, warmed.usage.output_tokens) == ([], "max_tokens", 0)
    reply = send(
        messages=[{"role": "user", "content": line} for line in joined[0]["content"].split("\n")], extra_body=own
    )
    assert prompt_tokens(reply) == prompt_tokens(warmed) and reply.usage.input_tokens <= 16


def test_a_misspelt_nested_option_is_refused_by_name(send):
    with pytest.raises(anthropic.BadRequestError, match=r"output_config\.fromat"):
        send(extra_body={"output_config": {"fromat": {"type": "json_schema", "schema": STAGE}}})
