"""The Responses API, through the official openai package and the Agents SDK."""

import asyncio
import json
from itertools import groupby

import agents
import openai
import pytest
from chats import BRIEFLY, CITATION, HELLO, MOVE, STAGE, TOO_LONG, TOOLS, YEARS, Result, called, client, complete
from conftest import salt
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

FUNCTIONS = [{"type": "function", "name": name, "parameters": STAGE, "strict": True} for name in ["look", "move"]]
MUST_MOVE = {"tools": FUNCTIONS, "tool_choice": {"type": "function", "name": "move"}, "max_output_tokens": 200}
GREEDY = {"model": "base", "input": "안녕하세요", "temperature": 0, "max_output_tokens": 24}


@pytest.fixture
def respond(tiny):
    """The SDK checks no reply, so this holds each one, and each event, to the SDK's own types."""

    def respond(**options):
        reply = client(tiny).responses.create(**GREEDY | options)
        if options.get("stream"):
            return [TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict()) for event in reply]
        return Response.model_validate(reply.to_dict())

    return respond


def kinds(events):
    return [kind.removeprefix("response.") for kind, _ in groupby(event.type for event in events)]


def deltas(events, kind):
    return "".join(event.delta for event in events if event.type == f"response.{kind}.delta")


@pytest.mark.parametrize(
    "options",
    [
        {"instructions": "짧게"},
        {"input": BRIEFLY},
        {
            "input": [
                {"type": "message", "role": "developer", "content": "짧게"},
                {"role": "user", "content": [{"type": "input_text", "text": "안녕하세요"}]},
            ]
        },
    ],
)
def test_each_form_of_input_gives_what_chat_completions_give(tiny, respond, options):
    (message, usage), reply = complete(tiny, BRIEFLY, model="qwen3:8b"), respond(model="qwen3:8b", **options)
    assert (reply.output_text, reply.model, reply.provenance["adapter"]) == (message.content, "qwen3:8b", "chat")
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (usage.prompt_tokens, 24)
    assert reply.usage.total_tokens == usage.total_tokens


def test_a_stream_has_every_event_in_order(respond):
    events = respond(stream=True)
    assert kinds(events) == [
        "created",
        "in_progress",
        "output_item.added",
        "content_part.added",
        "output_text.delta",
        "output_text.done",
        "content_part.done",
        "output_item.done",
        "incomplete",
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    *_, text, part, item, last = events
    assert deltas(events, "output_text") == text.text == part.part.text == respond().output_text
    assert last.response.output == [item.item] and last.response.usage.output_tokens == 24
    assert {event.item_id for event in events if hasattr(event, "item_id")} == {item.item.id}


def test_a_pydantic_model_is_parsed_whole_and_streamed(tiny):
    options = GREEDY | {"text_format": Result, "max_output_tokens": 200}
    whole = client(tiny).responses.parse(**options)
    with client(tiny).responses.stream(**options) as stream:
        streamed = stream.get_final_response()
    assert isinstance(whole.output_parsed, Result) and whole.output_parsed == streamed.output_parsed
    assert (whole.status, whole.incomplete_details) == ("completed", None)
    again = client(tiny).responses.create(**GREEDY | {"input": [*HELLO, *streamed.output, *HELLO]})
    history = [*HELLO, {"role": "assistant", "content": whole.output_text}, *HELLO]
    assert again.output_text == complete(tiny, history)[0].content


def test_json_mode_and_bound_values(respond):
    assert respond(text={"format": {"type": "json_object"}}).output_text.startswith("{")
    text = {"format": {"type": "json_schema", "name": "years", "schema": YEARS}}
    reply = respond(text=text, extra_body={"sources": {"cv": "경력 13년"}})
    assert (reply.output_text, reply.citations) == ("13", [CITATION])


def test_reasoning_is_an_item_that_may_be_sent_back(tiny, respond):
    message, _ = complete(tiny, reasoning_effort="low")
    events = respond(reasoning={"effort": "low", "summary": "auto"}, stream=True)
    assert deltas(events, "reasoning_text") == message.reasoning_content
    for reply in [respond(reasoning={"effort": "low"}), events[-1].response]:
        assert [item.type for item in reply.output] == ["reasoning", "message"]
        assert (reply.output[0].content[0].text, reply.output_text) == (message.reasoning_content, message.content)
    history = [*HELLO, {"role": "assistant", "content": message.content}, *HELLO]
    assert respond(input=[*HELLO, *reply.output, *HELLO]).output_text == complete(tiny, history)[0].content


def test_a_tool_call_comes_whole_and_streamed(tiny, respond):
    (expected,) = complete(tiny, **MOVE)[0].tool_calls
    events = respond(stream=True, **MUST_MOVE)
    assert kinds(events)[2:] == [
        "output_item.added",
        "function_call_arguments.delta",
        "function_call_arguments.done",
        "output_item.done",
        "completed",
    ]
    assert deltas(events, "function_call_arguments") == expected.function.arguments
    with client(tiny).responses.stream(**GREEDY | MUST_MOVE) as stream:
        replies = [respond(**MUST_MOVE), events[-1].response, stream.get_final_response()]
    for reply in replies:
        (call,) = reply.output
        assert (reply.status, call.name, call.arguments) == ("completed", "move", expected.function.arguments)
    assert len({reply.output[0].call_id for reply in replies}) == 3
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "옮겼습니다"}
    history = [*HELLO, *called(("move", json.loads(call.arguments), "옮겼습니다"))]
    assert (
        respond(input=[*HELLO, call, result], tools=FUNCTIONS, tool_choice="none").output_text
        == complete(tiny, history, tools=TOOLS, tool_choice="none")[0].content
    )


def test_calls_that_follow_each_other_are_one_turn(tiny, respond):
    items = [
        *HELLO,
        {"role": "assistant", "content": "잠시만요"},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": '{"id": 12}'},
        {"type": "function_call", "call_id": "b", "name": "move", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": "서류"},
        {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "면접"}]},
    ]
    history = [*HELLO, *called(("look", {"id": 12}, "서류"), ("move", {}, "면접"), text="잠시만요")]
    (message, usage), reply = complete(tiny, history), respond(input=items)
    assert (reply.output_text, reply.usage.input_tokens) == (message.content, usage.prompt_tokens)


def test_one_call_is_required_without_parallel_calls(respond):
    reply = respond(**MUST_MOVE | {"tool_choice": "required", "parallel_tool_calls": False})
    assert [item.type for item in reply.output] == ["function_call"]


def test_a_prompt_is_cached_for_its_salt_alone(respond):
    first, second = salt(), salt()
    usages = [respond(extra_body={"cache_salt": one}).usage for one in [first, first, second]]
    assert [usage.input_tokens_details.cached_tokens > 0 for usage in usages] == [False, True, False]


def test_options_that_change_nothing_pass(respond):
    options = {"store": True, "background": False, "include": [], "tools": [], "truncation": "disabled", "user": "u"}
    options |= {"reasoning": {"effort": "none"}, "text": {"verbosity": "low"}, "metadata": {"a": "b"}}
    assert respond(previous_response_id=None, **options).output_text == respond().output_text


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"tools": [{"type": "web_search"}]}, "tools[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0]"),
        ({"extra_body": {"temprature": 1}}, "temprature"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(respond, options, name):
    with pytest.raises(openai.BadRequestError) as refused:
        respond(**options)
    assert name in refused.value.body["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_over_the_context_has_its_code(respond, stream):
    with pytest.raises(openai.BadRequestError, match="prompt is too long") as refused:
        respond(input=TOO_LONG, stream=stream)
    assert refused.value.code == "context_length_exceeded"


@pytest.mark.parametrize("streamed", [False, True])
def test_an_agent_calls_its_tool_and_gives_its_output_type(tiny, streamed):
    moves = []

    # Seeded weights might call it for ever, so it is withdrawn after one call.
    @agents.function_tool(is_enabled=lambda *_: not moves)
    def move(final: bool) -> str:
        """Moves the applicant."""
        moves.append(final)
        return "옮겼습니다"

    settings = agents.ModelSettings(temperature=0, tool_choice="required", parallel_tool_calls=False)
    agent = agents.Agent(
        "recruiter", instructions="짧게", model="base", tools=[move], output_type=Result, model_settings=settings
    )

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{tiny.http}/v1", api_key="unused", max_retries=0) as connection:
            provider = agents.OpenAIProvider(openai_client=connection)
            config = agents.RunConfig(model_provider=provider, tracing_disabled=True)
            if not streamed:
                return await agents.Runner.run(agent, "안녕하세요", run_config=config)
            result = agents.Runner.run_streamed(agent, "안녕하세요", run_config=config)
            events = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
            assert Result.model_validate_json(deltas(events, "output_text")) == result.final_output
            return result

    agents.set_tracing_disabled(True)
    result = asyncio.run(run())
    (final,) = moves
    schema = {"type": "json_schema", "json_schema": {"name": "result", "schema": Result.model_json_schema()}}
    history = [*BRIEFLY, *called(("move", {"final": final}, "옮겼습니다"))]
    message, usage = complete(tiny, history, response_format=schema, max_tokens=200)
    assert result.final_output == Result.model_validate_json(message.content)
    assert len(result.raw_responses) == 2 and result.raw_responses[1].usage.input_tokens == usage.prompt_tokens
