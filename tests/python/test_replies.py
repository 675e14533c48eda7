"""Replies within an interview, through both Python clients."""

import inspect
from typing import Annotated, get_type_hints

import pytest
import vivad
from conftest import TINY_LLM, WHISPER_TINY
from pydantic import BaseModel, Field, field_validator
from test_client import ENDLESS, PCM, connect  # noqa: F401 - a fixture

ENDINGS = (vivad.ReplyDone, vivad.ReplyFailed, vivad.ReplySkipped)


class Evidence(BaseModel):
    quote: Annotated[str, vivad.Quote("answer"), Field(min_length=1, max_length=30)]
    skill: Annotated[str, vivad.Quote("resume"), Field(min_length=1, max_length=10)]


class Verdict(BaseModel):
    passed: bool


@pytest.fixture(scope="module")
def server(data, serve_for_module):
    return serve_for_module(f"{WHISPER_TINY}window = 'fitted'\n{TINY_LLM}")


@pytest.fixture
def client(connect, server):  # noqa: F811
    return connect(server.grpc)


def of(kind, events):
    return [event for event in events if isinstance(event, kind)]


def rest(live):
    live.finish()
    return list(live)


def test_a_reply_takes_every_option_of_generate():
    [options] = get_type_hints(vivad.Interview.reply)["options"].__args__
    assert list(get_type_hints(options)) == list(inspect.signature(vivad.Client.generate).parameters)[2:]


def test_a_reply_follows_its_answer_and_is_what_generate_gives(client):
    options = {"regex": "[a-z]{12}", "temperature": 0}
    with client.interview(sample_rate=16000) as live:
        live.reply("They said: ", after="\nAsk one more thing.", **options)
        live.send_audio(PCM)
        live.end_answer()
        answer, *deltas, done = of((vivad.Answer, vivad.ReplyDelta, *ENDINGS), rest(live))
    alone = client.generate(f"They said: {answer.transcript.text}\nAsk one more thing.", **options)
    assert "".join(delta.text for delta in deltas) == done.result.text == alone.text
    assert (done.answer_index, done.result.usage.prompt_tokens) == (0, alone.usage.prompt_tokens)


def test_each_reply_is_parsed_by_its_own_schema_and_a_quote_has_its_time(client):
    with client.interview(sample_rate=16000, end_silence_ms=1000) as live:
        # The first answer has no reply, and silence ends each before any event is read.
        live.send_audio(PCM + bytes(48000))
        live.reply("Passed? ", schema=Verdict)
        live.send_audio(PCM + bytes(48000))
        live.reply("Quote: ", schema=Evidence, sources={"resume": "Rust and Kafka"}, seed=1)
        live.send_audio(PCM)
        events = rest(live)
    results = {done.answer_index: done.result for done in of(ENDINGS, events)}
    assert {index: type(result.parsed) for index, result in results.items()} == {1: Verdict, 2: Evidence}
    said = of(vivad.Answer, events)[2].transcript
    quote, skill = sorted(results[2].citations, key=lambda citation: citation.pointer)
    assert said.text[quote.start : quote.end] == results[2].parsed.quote and skill.time_s is None
    assert said.segments[0].start_s <= quote.time_s[0] < quote.time_s[1] <= said.segments[-1].end_s


def test_a_reply_that_is_not_written_says_why(client):
    with client.interview(sample_rate=16000) as live:
        live.reply("?")
        live.end_answer()
        live.reply("?", schema=Evidence, sources={"resume": "Rust"})
        live.reply("?", schema=Verdict)
        live.send_audio(PCM)
        live.end_answer()
        live.reply("?")
        live.cancel_reply(2)
        live.send_audio(PCM)
        events = rest(live)
    empty, replaced, done, cancelled = sorted(of(ENDINGS, events), key=lambda event: event.answer_index)
    assert empty == vivad.ReplySkipped(0, "empty_answer") and cancelled == vivad.ReplySkipped(2, "cancelled")
    assert replaced == vivad.ReplySkipped(1, "replaced") and isinstance(done.result.parsed, Verdict)


def test_a_cancel_stops_a_reply_that_is_being_written(client):
    with client.interview(sample_rate=16000) as live:
        live.reply("?", **ENDLESS)
        live.send_audio(PCM)
        live.end_answer()
        next(event for event in live if isinstance(event, vivad.ReplyDelta))
        live.cancel_reply()
        assert of(ENDINGS, rest(live)) == [vivad.ReplySkipped(0, "cancelled")]


def test_a_failed_reply_is_an_event_and_the_interview_goes_on(client):
    class Faulty(Verdict):
        @field_validator("passed")
        @classmethod
        def stumble(cls, passed):
            raise KeyError(passed)

    requests = [{"adapter": "absent"}, {"schema": Verdict, "max_tokens": 2}, {"schema": Faulty}]
    with client.interview(sample_rate=16000) as live:
        for options in requests:
            live.reply("?", **options)
            live.send_audio(PCM)
            live.end_answer()
        events = rest(live)
    errors = {failed.answer_index: type(failed.error) for failed in of(ENDINGS, events)}
    assert errors == {0: vivad.NotFoundError, 1: vivad.CutOffError, 2: vivad.InvalidReplyError}
    assert len(of(vivad.Answer, events)) == len(of(ENDINGS, events)) == 3
