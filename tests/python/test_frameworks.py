"""LangChain's chat models and embedders against vivad, as they come."""

import operator
from functools import reduce

import numpy as np
import ollama
import pytest
from chats import BRIEFLY, HELLO, TOO_LONG, Result, called, complete
from conftest import SMOLLM2
from langchain_anthropic import ChatAnthropic
from langchain_core.exceptions import ContextOverflowError
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.utils.function_calling import convert_to_openai_tool
from langchain_ollama import ChatOllama, OllamaEmbeddings
from langchain_openai import ChatOpenAI, OpenAIEmbeddings

CAN_REQUIRE = ["completions", "responses", "anthropic"]
EVERY = [*CAN_REQUIRE, "ollama"]


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING_V2", "false")


def model(server, api, max_tokens=None):
    options = {"model": "base", "temperature": 0}
    if api == "ollama":
        return ChatOllama(base_url=server.http, num_predict=max_tokens, **options)
    options |= {"api_key": "unused", "max_retries": 0, "max_tokens": max_tokens, "stream_usage": True}
    if api == "anthropic":
        return ChatAnthropic(base_url=server.http, **options)
    return ChatOpenAI(base_url=f"{server.http}/v1", use_responses_api=api == "responses", **options)


def whole_and_streamed(chat, messages):
    return [chat.invoke(messages), reduce(operator.add, chat.stream(messages))]


def move(final: bool) -> str:
    """Moves the applicant."""
    return "옮겼습니다"


@pytest.mark.parametrize("api", EVERY)
def test_invoke_and_stream_give_what_chat_completions_give(tiny, api):
    message, usage = complete(tiny, BRIEFLY)
    for reply in whole_and_streamed(model(tiny, api, 24), BRIEFLY):
        assert reply.text == message.content
        assert [reply.usage_metadata[f"{side}_tokens"] for side in ["input", "output"]] == [usage.prompt_tokens, 24]


@pytest.mark.parametrize("api", EVERY)
def test_structured_output(tiny, api):
    assert isinstance(model(tiny, api).with_structured_output(Result).invoke(HELLO), Result)


@pytest.mark.parametrize("api", CAN_REQUIRE)
def test_a_tool_makes_a_round_trip(tiny, api):
    for reply in whole_and_streamed(model(tiny, api).bind_tools([move], tool_choice="move"), HELLO):
        (call,) = reply.tool_calls
        result = move(**call["args"])
        again = model(tiny, api, 24).invoke([*HELLO, reply, ToolMessage(result, tool_call_id=call["id"])])
        assert again.text == complete(tiny, [*HELLO, *called((call["name"], call["args"], result))])[0].content


def test_a_tool_is_called_through_ollamas_api(serve, data):
    def stage(applicant: int) -> str:
        """Gives an applicant's stage."""
        return "interview"

    # This API cannot require a call, so a real model is shown some.
    history = []
    for number in [3, 7, 9]:
        turn = called(("stage", {"applicant": number}, stage(number)))
        history += [f"Applicant {number}?", *turn, AIMessage("At the interview stage.")]
    chat = model(serve(SMOLLM2), "ollama", 60).bind_tools([stage])
    for reply in whole_and_streamed(chat, [*history, "Applicant 12?"]):
        assert [(call["name"], call["args"]) for call in reply.tool_calls] == [("stage", {"applicant": 12})]


@pytest.mark.parametrize("api", EVERY)
def test_tools_and_their_results_reach_the_prompt(tiny, api):
    turn = AIMessage("", tool_calls=[{"id": "a", "name": "move", "args": {"final": True}}])
    reply = model(tiny, api, 1).bind_tools([move]).invoke([*HELLO, turn, ToolMessage("옮겼습니다", tool_call_id="a")])
    history = [*HELLO, *called(("move", {"final": True}, "옮겼습니다"))]
    tool = convert_to_openai_tool(move)
    if api == "ollama":  # whose client reorders the keys
        tool = ollama.Tool.model_validate(tool).model_dump(exclude_none=True)
    _, usage = complete(tiny, history, tools=[tool])
    assert reply.usage_metadata["input_tokens"] == usage.prompt_tokens


@pytest.mark.parametrize("api", CAN_REQUIRE)
def test_a_prompt_over_the_context_is_recognised(tiny, api):
    with pytest.raises(ContextOverflowError):
        model(tiny, api).invoke(TOO_LONG)
    with pytest.raises(ContextOverflowError):
        list(model(tiny, api).stream(TOO_LONG))


def test_embedders_give_what_grpc_gives_once_they_send_text(tiny):
    expected = np.float32(tiny.call("embed", "결제 시스템")["embeddings"][0]["values"])
    for embedder in [
        OpenAIEmbeddings(base_url=f"{tiny.http}/v1", api_key="unused", check_embedding_ctx_length=False),
        OllamaEmbeddings(base_url=tiny.http, model="any"),
    ]:
        assert np.array_equal(np.float32(embedder.embed_query("결제 시스템")), expected)
