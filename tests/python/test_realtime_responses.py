"""Conversations over the Realtime protocol. Responses are held to what Chat Completions gives."""

import json

import pytest
from chats import STAGE, client
from conftest import SMOLLM2, TINY_LLM, WHISPER_TINY
from test_realtime import EVENT, SECOND, append, jfk, refusal, run_with, speech  # noqa: F401 - fixtures

INSTRUCTIONS = "You are an interviewer. Ask one short question."
SEMANTIC = {"input": {"turn_detection": {"type": "semantic_vad"}}}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(WHISPER_TINY + SMOLLM2)


def read(live, last):
    """Events up to the first of this type. Each is checked against the openai package's types."""
    events = []
    while not events or events[-1].type != last:
        events.append(EVENT.validate_json(live.recv_bytes()))
        assert events[-1].type != "error" or last == "error", events[-1]
    return events


def text(events):
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


def say(live, words, **more):
    item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": words}]}
    live.conversation.item.create(item=item, **more)
    return read(live, "conversation.item.done")[-1]


def prompt_tokens(server, messages):
    reply = client(server).chat.completions.create(model="base", messages=messages, max_tokens=1)
    return reply.usage.prompt_tokens


@pytest.fixture
def live(server):
    with client(server).realtime.connect(model="gpt-realtime") as connection:
        assert read(connection, "session.created")[0].session.output_modalities == ["text"]
        settings = {"type": "realtime", "instructions": INSTRUCTIONS, "max_output_tokens": 12, "audio": SEMANTIC}
        connection.session.update(session=settings)
        assert read(connection, "session.updated")[0].session.audio.input.turn_detection.eagerness == "auto"
        yield connection


def test_three_spoken_turns_each_get_a_response_to_the_whole_conversation(server, live, speech, jfk):  # noqa: F811
    messages = [{"role": "system", "content": INSTRUCTIONS}]
    for audio, word in [(speech, "payment"), (jfk[7 * SECOND :], "country"), (speech, "payment")]:
        append(live, audio + bytes(5 * SECOND))
        events = read(live, "response.done")
        types = [event.type for event in events]
        order = ["speech_started", "speech_stopped", "committed", "transcription.completed", "response.created"]
        assert [name for kind in types for name in order if kind.endswith(name)] == order
        said = events[types.index("conversation.item.input_audio_transcription.completed")].transcript
        messages.append({"role": "user", "content": said})
        response = events[-1].response
        assert word in said and text(events) == response.output[0].content[0].text != ""
        assert response.usage.input_tokens == prompt_tokens(server, messages)
        messages.append({"role": "assistant", "content": text(events)})


def test_a_response_that_is_asked_for_waits_for_the_committed_speech(server, live, speech):  # noqa: F811
    live.session.update(session={"type": "realtime", "audio": {"input": {"turn_detection": None}}})
    append(live, speech)
    live.input_audio_buffer.commit()
    live.response.create(response={"instructions": "Be brief.", "metadata": {"mine": "7"}})
    events = read(live, "response.done")
    [said] = [event.transcript for event in events if event.type.endswith("transcription.completed")]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": said}]
    assert events[-1].response.usage.input_tokens == prompt_tokens(server, messages)
    assert events[-1].response.metadata == {"mine": "7"}


def test_items_are_placed_and_deleted_by_their_ids(server, live):
    dropped = say(live, "This one is deleted again.")
    assert say(live, "Second.").previous_item_id == dropped.item.id
    assert say(live, "First.", previous_item_id="root").previous_item_id is None
    live.conversation.item.delete(item_id=dropped.item.id)
    live.response.create()
    messages = [("system", INSTRUCTIONS), ("user", "First."), ("user", "Second.")]
    expected = prompt_tokens(server, [{"role": role, "content": content} for role, content in messages])
    assert read(live, "response.done")[-1].response.usage.input_tokens == expected


@pytest.mark.parametrize("reason", ["client_cancelled", "turn_detected"])
def test_a_response_stops_for_a_cancel_or_for_words(reason, serve, speech):  # noqa: F811
    with client(serve(WHISPER_TINY + TINY_LLM)).realtime.connect(model="base") as live:
        # A string that may not end keeps the response going.
        endless = {"type": "object", "properties": {"a": {"type": "string", "minLength": 9000}}, "required": ["a"]}
        say(live, "Go on.")
        tools = [{"type": "function", "name": "write", "parameters": endless}]
        live.response.create(response={"tools": tools, "tool_choice": "required"})
        read(live, "response.created")
        live.response.create()
        assert "in progress" in read(live, "error")[-1].error.message
        if reason == "client_cancelled":
            live.response.cancel()
        else:
            append(live, speech[: 2 * SECOND])
        response = read(live, "response.done")[-1].response
        assert (response.status, response.status_details.reason) == ("cancelled", reason)


def test_a_tool_is_called_and_its_result_is_read(serve):
    with client(serve(WHISPER_TINY + TINY_LLM)).realtime.connect(model="base") as live:
        tools = [{"type": "function", "name": "move", "parameters": STAGE}]
        live.session.update(session={"type": "realtime", "tools": tools, "tool_choice": "none", "max_output_tokens": 3})
        say(live, "Move on.")
        live.response.create(response={"tool_choice": {"type": "function", "name": "move"}, "max_output_tokens": 200})
        first = read(live, "response.done")[-1].response
        [call] = first.output
        assert (first.status, call.name) == ("completed", "move")
        assert json.loads(call.arguments).keys() >= set(STAGE["required"])
        live.conversation.item.create(item={"type": "function_call_output", "call_id": call.call_id, "output": "ok"})
        live.response.create()
        second = read(live, "response.done")[-1].response
        assert second.output[0].type == "message" and second.usage.input_tokens > first.usage.total_tokens


def test_what_cannot_be_served_is_refused_by_name(server, live):
    audio_item = {"type": "message", "role": "user", "content": [{"type": "input_audio", "audio": "AAAA"}]}
    for event, param in [
        ({"type": "session.update", "session": {"output_modalities": ["audio"]}}, "session.output_modalities"),
        ({"type": "response.create", "response": {"output_modalities": ["audio"]}}, "response.output_modalities"),
        ({"type": "response.create", "response": {"conversation": "none"}}, "response.conversation"),
        ({"type": "conversation.item.create", "item": audio_item}, "item.content[0].type"),
        ({"type": "conversation.item.delete", "item_id": "none"}, "item_id"),
        ({"type": "conversation.item.truncate"}, "type"),
    ]:
        live.send_raw(json.dumps(event))
        assert read(live, "error")[0].error.param == param
    assert refusal(server, query="?model=no-such-adapter").status_code == 404


LIVEKIT = """
import asyncio, json, sys
from livekit import rtc
from livekit.agents import utils
from livekit.plugins import openai

async def main(url, audio):
    heard, replies, errors, generations = [], [], [], asyncio.Queue()
    async with utils.http_context.open():
        session = openai.realtime.RealtimeModel(base_url=url, api_key="unused", modalities=["text"]).session()
        session.on("generation_created", generations.put_nowait)
        session.on("input_audio_transcription_completed", lambda one: one.is_final and heard.append(one.transcript))
        session.on("error", lambda event: errors.append(str(event)))
        await session.update_instructions("You are an interviewer. Ask one short question.")
        for _ in range(3):
            session.push_audio(rtc.AudioFrame(audio, 24000, 1, len(audio) // 2))
            messages = (await generations.get()).message_stream
            replies.append("".join([piece async for one in messages async for piece in one.text_stream]))
        roles = [item.role for item in session.chat_ctx.items]
        await session.aclose()
    print(json.dumps({"heard": heard, "replies": replies, "roles": roles, "errors": errors}))

asyncio.run(asyncio.wait_for(main(sys.argv[1], sys.stdin.buffer.read()), 300))
"""


def test_livekit_holds_a_conversation_by_the_url(serve, speech):  # noqa: F811
    server = serve(f"limits.reply_tokens = 16\n{WHISPER_TINY}{SMOLLM2}")
    result = run_with("livekit-plugins-openai==1.8.9", LIVEKIT, f"{server.http}/v1", audio=speech + bytes(5 * SECOND))
    assert (result["roles"], result["errors"]) == (["user", "assistant"] * 3, [])
    assert all(result["replies"]) and ["payment" in said for said in result["heard"]] == [True] * 3
