"""The Python client against real servers. Most tests run once for each of its two classes."""

import asyncio
import dataclasses
import inspect
import pickle
import socket
import subprocess
import sys
import threading
import time
import traceback
import wave
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Annotated, Literal

import grpc
import numpy as np
import pytest
import vivad
from conftest import FIXTURES, ROOT, TINY_EMBEDDER, TINY_LLM, VIT, WHISPER_TINY, salt, until
from pydantic import BaseModel, Field, field_validator
from tokenizers import Tokenizer

PHRASE = FIXTURES / "audio/phrase.wav"
FACE = ROOT / "crates/cli/samples/face.jpg"
with wave.open(str(PHRASE)) as recording:
    PCM = recording.readframes(recording.getnframes())
ADAPTER = f"[llm.adapters]\nchat = '{FIXTURES}/qwen3/all'\n"
RESUME = "백엔드 개발자로 3년 동안 결제 시스템을 만들었습니다."
# Seeded weights cannot end a reply that this holds.
ENDLESS = {"regex": "[a-z]{20000}", "max_tokens": 4000}


class Waited:
    """Shows an asynchronous object as a blocking one."""

    def __init__(self, inner, runner):
        self.inner, self.runner = inner, runner

    def wait(self, value):
        if inspect.iscoroutine(value):
            value = self.runner.run(value)
        return Waited(value, self.runner) if hasattr(value, "__anext__") or hasattr(value, "__aenter__") else value

    def __getattr__(self, name):
        value = getattr(self.inner, "aclose" if name == "close" and inspect.isasyncgen(self.inner) else name)
        if not callable(value):
            return value

        async def call(*args, **kwargs):
            result = value(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        return lambda *args, **kwargs: self.wait(call(*args, **kwargs))

    def __enter__(self):
        return self.__getattr__("__aenter__")()

    def __exit__(self, *error):
        return self.__getattr__("__aexit__")(*error)

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self.__getattr__("__anext__")()
        except StopAsyncIteration:
            raise StopIteration from None


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request, monkeypatch):
    monkeypatch.delenv("VIVAD_API_KEY", raising=False)
    with asyncio.Runner() as runner, ExitStack() as stack:

        def connect(address, **options):
            if request.param == "blocking":
                return stack.enter_context(vivad.Client(address, **options))
            return stack.enter_context(Waited(vivad.AsyncClient(address, **options), runner))

        yield connect


@pytest.fixture(scope="module")
def tiny_server(serve_for_module):
    return serve_for_module(TINY_EMBEDDER + TINY_LLM + ADAPTER)


@pytest.fixture(scope="module")
def media_server(serve_for_module):
    return serve_for_module(WHISPER_TINY + VIT)


@pytest.fixture
def tiny(connect, tiny_server):
    return connect(tiny_server.grpc)


@pytest.fixture
def media(connect, media_server):
    return connect(media_server.grpc)


def answers(events):
    return [event for event in events if isinstance(event, vivad.Answer)]


# ---- Speech and vision ----


def test_a_path_its_bytes_and_its_samples_give_one_transcript(media):
    transcript = media.transcribe(PHRASE, word_timestamps=True)
    assert "good morning" in transcript.text.lower()
    assert (transcript.language, transcript.provenance.model) == ("en", "openai/whisper-tiny")
    words = transcript.segments[0].words
    assert len(words) == 2 and 0 <= words[0].start_s <= words[1].start_s <= transcript.duration_s
    assert transcript.timing.compute_ms > 0
    assert media.transcribe(PHRASE.read_bytes()).text == transcript.text
    stereo = np.repeat(np.frombuffer(PCM, np.int16), 2)
    assert media.transcribe(stereo.data, sample_rate=16000, channels=2).text == transcript.text


def test_channels_keywords_and_pace_reach_the_caller(media):
    right = np.frombuffer(PCM, np.int16)
    stereo = np.stack([np.zeros_like(right), right], axis=1).tobytes()
    options = {"keywords": ["Kubernetes", "곽혜린"], "separate_channels": True, "word_timestamps": True}
    transcript = media.transcribe(stereo, sample_rate=16000, channels=2, **options)
    (segment,), (speaker,) = transcript.segments, transcript.speakers
    assert "good morning" in segment.text.lower() and (segment.channel, speaker.channel) == (1, 1)
    assert all(word.channel == 1 and 0 < word.probability <= 1 for word in segment.words)
    spoken_s = sum(interval.end_s - interval.start_s for interval in speaker.speech)
    assert speaker.syllables_per_minute * spoken_s / 60 == pytest.approx(3, abs=0.01)
    assert (transcript.rejected, transcript.unread_s, transcript.prompt_truncated) == ((), 0, False)
    with pytest.raises(vivad.InvalidRequestError, match="keywords"):
        media.transcribe(PHRASE, keywords=[f"term{index}" for index in range(201)])


def test_a_covered_camera_stays_out_of_the_statistics(media):
    features = media.features([FACE, FIXTURES / "covered.jpg"])
    assert features.blank == (False, True) and (features.summary.count, features.summary.blank_count) == (1, 1)
    np.testing.assert_allclose(features.probabilities[0], features.summary.mean, atol=1e-6)


def test_an_unreadable_image_keeps_its_row(media):
    features = media.features([str(FACE), b"no image", FACE.read_bytes()], boxes=[None, None, (10, 10, 90, 90)])
    assert features.embeddings.shape == (3, 768) and features.embeddings.dtype == np.float32
    assert features.probabilities.shape == (3, len(features.summary.labels))
    assert [error is None for error in features.errors] == [True, False, True]
    assert np.isnan(features.embeddings).all(axis=1).tolist() == [False, True, False]
    assert not np.allclose(features.embeddings[0], features.embeddings[2], atol=0.01)
    np.testing.assert_allclose(np.nanmean(features.probabilities, axis=0), features.summary.mean, atol=1e-6)
    assert media.features(b"no image").probabilities.shape == (1, 1000)


def test_a_detectors_box_is_rounded_and_clipped(media):
    boxes = [(0, 0, 125, 130), (-15, -10, 140, 140), np.float32([-15.2, -9.6, 139.7, 140.4]), (0, 0, 140, 140)]
    clipped, negative, floats, moved = media.features([FACE] * 4, boxes=boxes).embeddings
    np.testing.assert_allclose([negative, floats], [clipped, clipped], atol=1e-4)
    assert not np.allclose(moved, clipped, atol=0.01)
    whole, huge = media.features([FACE] * 2, boxes=[None, np.int64([-1, -1, 2**40, 2**40])]).embeddings
    np.testing.assert_allclose(huge, whole, atol=1e-4)


def test_a_box_with_nothing_in_it_costs_only_its_image_or_frame(media):
    boxes = np.array(
        [(-50, 0, 50, 9), (0, 0, 9, -9), (np.nan, 0, 9, 9), (0, 0, np.inf, 9), (1e20, 0, 9, 9), (-1.5,) * 4]
    )
    features = media.features([FACE] * 7, boxes=np.vstack([boxes, (-15.2, -10, 140, 140)]))
    assert all("box" in error for error in features.errors[:6]) and features.errors[6] is None
    assert features.summary.count == 1 and np.isnan(features.embeddings[:6]).all()
    with media.interview(sample_rate=16000) as live:
        live.send_frame(FACE, box=boxes[2])
        assert "box" in next(live).error
        live.send_frame(FACE, box=(-15.2, -10, 140, 140))
        np.testing.assert_allclose(next(live).probabilities, features.probabilities[6], atol=1e-5)
    with pytest.raises(ValueError, match="not 3 numbers"):
        media.features(FACE, boxes=[(1, 2, 3)])


# ---- Interviews ----


def test_an_interview_gives_each_answer_with_its_frames(media):
    with media.interview(sample_rate=16000, frame_embeddings=True) as live:
        live.send_frame(FACE, time_s=0.5)
        frame = next(live)
        for start in range(0, len(PCM), 1601):
            live.send_audio(PCM[start : start + 1601])
        live.end_answer("q1")
        live.send_audio(PCM)
        live.finish()
        events = list(live)
        assert list(live) == []
        with pytest.raises(ValueError, match="finished"):
            live.send_audio(PCM)
    assert (frame.time_s, frame.embedding.shape, frame.probabilities.shape) == (0.5, (768,), (len(live.labels),))
    assert live.vision.model == "google/vit-base-patch16-224"
    first, second = answers(events)
    assert (first.answer_index, first.id, first.end_reason, first.features.count) == (0, "q1", "end_answer", 1)
    assert (second.answer_index, second.id, second.end_reason) == (1, "", "stream_closed")
    assert "good morning" in first.transcript.text.lower()
    assert first.transcript.provenance.model == "openai/whisper-tiny"
    settled = [event.segment for event in events if isinstance(event, vivad.Settled)]
    assert settled == [*first.transcript.segments, *second.transcript.segments]


def test_options_change_in_mid_interview_and_the_rest_stay(media):
    stereo = np.stack([np.zeros(len(PCM) // 2, np.int16), np.frombuffer(PCM, np.int16)], axis=1).tobytes()
    changes = [{}, {"prompt": "Hello there. " * 300}, {"word_timestamps": False}, {"language": "de", "prompt": ""}, {}]
    with media.interview(sample_rate=16000, channels=2, separate_channels=True, word_timestamps=True) as live:
        for change in changes:
            live.set_options(**change)
            live.send_audio(stereo)
            live.end_answer()
        live.finish()
        transcripts = [answer.transcript for answer in answers(live)]
    assert [(one.language, one.prompt_truncated, bool(one.segments[0].words)) for one in transcripts[:3]] == [
        ("en", False, True),
        ("en", True, True),
        ("en", True, False),
    ]
    assert [(one.language, one.prompt_truncated) for one in transcripts[3:5]] == [("de", False)] * 2
    assert {segment.channel for one in transcripts for segment in one.segments} == {1}


def test_keywords_stay_until_they_are_cleared(media, data):
    clip, texts = data / "audio/ko/104_003_0019.flac", []
    with media.interview(language="ko") as live:
        for change in [{"keywords": "홍익대"}, {"word_timestamps": True}, {"keywords": []}]:
            live.set_options(**change)
            live.send_audio(clip)
            live.end_answer()
            texts.append(next(event.transcript.text for event in live if isinstance(event, vivad.Answer)))
    assert ["홍익대" in text for text in texts] == [True, True, False]


def test_partials_come_and_silence_ends_an_answer(media):
    with media.interview(sample_rate=16000, partials=True, end_silence_ms=1000) as live:
        live.send_audio(PCM * 2)
        assert isinstance(partial := next(live), vivad.Partial) and partial.text
        live.send_audio(bytes(64000))
        assert next(event for event in live if isinstance(event, vivad.Answer)).end_reason == "silence"


def test_leaving_an_interview_frees_its_seat_and_its_threads(media):
    before = set(threading.enumerate())
    with media.interview() as live:
        live.send_audio((FIXTURES / "audio/live.webm").read_bytes()[:500])
        assert media.status().open_interviews == 1
    until(lambda: media.status().open_interviews == 0 and set(threading.enumerate()) <= before, patience_s=10)


def test_unreadable_audio_breaks_an_interview_with_its_cause(media):
    with media.interview() as live, pytest.raises(vivad.StreamBrokenError) as raised:
        live.send_audio(b"no audio " * 1000)
        live.finish()
        list(live)
    assert raised.value.code == "INVALID_ARGUMENT"


def test_a_reader_that_gives_up_waiting_loses_no_event(media_server):
    async def interview():
        async with vivad.AsyncClient(media_server.grpc) as client, client.interview(sample_rate=16000) as live:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(live), 0.05)
            await live.end_answer("q1")
            return await anext(live)

    assert asyncio.run(interview()).id == "q1"


@pytest.mark.parametrize("resume", [False, True])
def test_a_stopping_server_delivers_the_answer_to_a_caller_that_is_still_sending(connect, serve, resume):
    """No replica is left to resume on."""
    server = serve(WHISPER_TINY)
    with connect(server.grpc, retries=1).interview(sample_rate=16000, resume=resume) as live:
        live.send_audio(PCM)
        live.end_answer("q1")
        live.send_audio(PCM)
        events = [next(live)]
        server.process.terminate()
        with pytest.raises(vivad.StreamBrokenError):
            while True:
                live.send_audio(bytes(2))
        with pytest.raises(vivad.StreamBrokenError) as raised:
            events.extend(live)
    assert raised.value.code == "UNAVAILABLE"
    assert [answer.end_reason for answer in answers(events)] == ["end_answer", "server_stopping"]
    assert "good morning" in answers(events)[1].transcript.text.lower()


def test_a_killed_server_frees_a_sender_that_waits_on_it(connect, serve):
    server = serve(WHISPER_TINY)
    with connect(server.grpc, retries=1).interview(sample_rate=16000) as live:
        assert live.vision is None
        threading.Timer(1, server.process.kill).start()
        with pytest.raises(vivad.StreamBrokenError, match="UNAVAILABLE"):
            while True:
                live.send_audio(PCM * 10)


def test_an_interview_waits_for_a_seat_as_long_as_the_server_asks(connect, serve):
    server = serve("[server]\nmax_interviews = 1\n" + WHISPER_TINY)
    with vivad.Client(server.grpc) as other, other.interview() as seated:
        with pytest.raises(vivad.BusyError) as raised, connect(server.grpc, retries=0).interview():
            pass
        threading.Timer(0.5, seated.finish).start()
        start = time.monotonic()
        with connect(server.grpc, retries=1).interview(sample_rate=16000) as live:
            assert time.monotonic() - start >= raised.value.retry_after_s >= 1
            live.end_answer("q1")
            assert next(live).id == "q1"


# ---- Embeddings ----


def test_texts_become_rows(tiny):
    embeddings = tiny.embed([RESUME, "hello"])
    assert embeddings.vectors.dtype == np.float32 and embeddings.truncated[1] is False
    np.testing.assert_allclose(np.linalg.norm(embeddings.vectors, axis=1), [1, 1], atol=1e-5)
    np.testing.assert_allclose(tiny.embed("hello", background=True).vectors, embeddings.vectors[1:], atol=1e-5)
    assert abs(np.linalg.norm(tiny.embed("hello", normalize=False).vectors) - 1) > 0.01
    with pytest.raises(dataclasses.FrozenInstanceError):
        embeddings.vectors = None


def test_a_long_text_is_averaged_cut_split_or_refused(tiny):
    text = " ".join([RESUME] * 30)
    assert (tiny.embed(text).truncated, tiny.embed(text, overflow="truncate").truncated) == ((False,), (True,))
    assert np.array_equal(tiny.embed(text).vectors, tiny.embed(text, overflow="split").vectors)
    [passages] = tiny.embed(text, overflow="split").passages
    assert len(passages) > 1 and (passages[0].start, passages[-1].end) == (0, len(text))
    with pytest.raises(vivad.InvalidRequestError):
        tiny.embed(text, overflow="reject")


def test_a_reply_may_pass_4_mib(connect, serve):
    client = connect(serve("[limits]\ntexts = 100000\npassages = 100000\n" + TINY_EMBEDDER).grpc)
    assert client.embed([""] * ((4 << 20) // client.embed("").vectors.nbytes + 1)).vectors.nbytes > 4 << 20


# ---- Generation ----


class Career(BaseModel):
    quote: Annotated[str, vivad.Quote("resume"), Field(max_length=20)]
    years: Annotated[int, vivad.Number("resume", "letter")]
    salary: Annotated[int | None, vivad.Number("letter")]
    level: Literal["신입", "경력"]


class Move(BaseModel):
    stage: Literal["면접", "합격"]
    notify: bool


def test_a_model_comes_back_parsed_and_bound_to_its_sources(tiny):
    sources = {"resume": RESUME, "letter": "숫자가 없습니다."}
    reply = tiny.generate("경력은?", schema=Career, sources=sources, seed=1)
    assert isinstance(reply.parsed, Career) and (reply.parsed.years, reply.parsed.salary) == (3, None)
    cited = {citation.pointer: sources[citation.source][citation.start : citation.end] for citation in reply.citations}
    assert cited == {"/quote": reply.parsed.quote, "/years": "3"}


def test_the_other_constraints_hold(tiny):
    assert tiny.generate("?", schema={"type": "null"}).parsed is None
    assert tiny.generate("?", regex="예|아니요").text in ("예", "아니요")
    assert tiny.generate("?", lark_grammar='start: "a" "b"').text == "ab"
    with pytest.raises(ValueError, match="only one"):
        tiny.generate("?", schema=Move, regex="a")


def test_a_cut_reply_is_an_error_only_where_it_had_to_be_whole(tiny):
    with pytest.raises(vivad.CutOffError, match="after 3 tokens; raise `max_tokens`") as raised:
        tiny.generate("?", schema=Move, max_tokens=3)
    assert raised.value.text.startswith("{")
    with pytest.raises(vivad.CutOffError):
        list(tiny.generate_stream("?", tools=[vivad.Tool("move", "", Move)], tool_choice="required", max_tokens=3))
    assert tiny.generate("?", max_tokens=3, temperature=0).finish_reason == "length"


def test_a_failed_validator_does_not_put_the_reply_in_a_traceback(tiny):
    class Picky(BaseModel):
        word: Annotated[str, vivad.Quote("text")]

        @field_validator("word")
        @classmethod
        def refuse(cls, word):
            raise ValueError(f"not {word}")

    sources = {"text": "비밀"}
    with pytest.raises(vivad.InvalidReplyError, match="Picky") as raised:
        tiny.generate("?", schema=Picky, sources=sources)
    assert "비밀" in raised.value.text and "비밀" not in "".join(traceback.format_exception(raised.value))


def test_a_tool_call_makes_a_round_trip(tiny):
    tools, chat = [vivad.Tool("move", "단계를 옮깁니다.", Move)], [{"role": "user", "content": "옮겨줘"}]
    reply = tiny.generate(chat, tools=tools, tool_name="move")
    [call] = reply.tool_calls
    assert (reply.finish_reason, call.name) == ("tool_calls", "move")
    assert Move.model_validate(call.arguments, strict=True).model_dump() == call.arguments
    with pytest.raises(ValueError, match="called tools"):
        _ = reply.parsed

    def prompt_tokens(turn):
        turns = [*chat, turn, {"role": "tool", "content": "ok", "tool_call_id": call.id}]
        return tiny.generate(turns, tools=tools, tool_choice="none", max_tokens=1).usage.prompt_tokens

    assert prompt_tokens(reply.message) > prompt_tokens({"role": "assistant", "content": ""}) + 10


def test_the_pieces_of_a_stream_add_up_to_the_whole_reply(tiny):
    options = {"regex": "[가-힣]{12}", "temperature": 1, "seed": 7}
    *pieces, reply = tiny.generate_stream("?", **options)
    assert len(pieces) > 1 and "".join(piece.text for piece in pieces) == reply.text
    assert reply.text == tiny.generate("?", **options).text != tiny.generate("?", **options | {"seed": 8}).text


def test_each_penalty_reaches_the_sampler(tiny):
    options = {"regex": "[a-z]{60}", "temperature": 0}
    plain = tiny.generate("?", **options).text
    assert tiny.generate("?", frequency_penalty=0, repetition_penalty=1, **options).text == plain
    for penalty in [{"frequency_penalty": 2}, {"repetition_penalty": 2}]:
        assert list(tiny.generate_stream("?", **penalty, **options))[-1].text != plain


def test_a_prompt_is_cached_for_its_salt_alone(tiny):
    def cached(salt):
        return tiny.generate(RESUME * 5, max_tokens=1, cache_salt=salt).usage.cached_tokens

    first, second = salt(), salt()
    assert cached(first) == 0 < cached(first) and cached(second) == 0


def test_a_final_message_is_continued(tiny):
    chat = [{"role": "user", "content": "?"}]
    reply = tiny.generate([*chat, {"role": "assistant", "content": "a"}], continue_final_message=True, max_tokens=1)
    tokenizer = Tokenizer.from_file(f"{FIXTURES}/qwen3/tokenizer.json")
    assert reply.usage.prompt_tokens == len(tokenizer.encode("<|im_start|>user\n?<|im_end|>\n<|im_start|>assistant\na"))
    with pytest.raises(vivad.InvalidRequestError):
        tiny.generate(chat, continue_final_message=True)


def test_closing_a_stream_stops_its_work(tiny):
    def steps():
        return tiny.status().models["llm"].items

    before, stream = steps(), tiny.generate_stream("?", **ENDLESS)
    next(stream)
    stream.close()
    until(lambda: tiny.status().kv_tokens_used == 0, patience_s=60)
    assert steps() - before < 2000


def test_cancelling_a_task_stops_its_work(tiny_server):
    async def cancel(client):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(client.generate("?", **ENDLESS), 0.1)

    with vivad.Client(tiny_server.grpc) as watcher:
        before, client = watcher.status().models["llm"].items, vivad.AsyncClient(tiny_server.grpc)
        asyncio.run(cancel(client))
        until(lambda: watcher.status().kv_tokens_used == 0, patience_s=60)
        assert watcher.status().models["llm"].items - before < 2000
        asyncio.run(client.close())


def test_a_killed_server_breaks_a_streamed_reply(connect, serve):
    server = serve(TINY_LLM)
    stream = connect(server.grpc).generate_stream("?", **ENDLESS)
    next(stream)
    server.process.kill()
    with pytest.raises(vivad.StreamBrokenError, match="UNAVAILABLE"):
        list(stream)


def test_status_reload_and_replies_name_the_same_adapter(tiny):
    status = tiny.status()
    assert {role: model.ready for role, model in status.models.items()} == {"embedding": True, "llm": True}
    [adapter] = status.adapters
    assert tiny.reload() == (adapter,) and (adapter.name, adapter.is_default) == ("chat", False)
    reply = tiny.generate("?", adapter="chat", expected_adapter_digest=adapter.digest, max_tokens=1)
    assert (reply.provenance.adapter, reply.provenance.adapter_digest) == ("chat", adapter.digest)


def test_status_tells_of_a_failed_reload_until_one_succeeds(connect, serve):
    server = serve(TINY_LLM + ADAPTER)
    client, config = connect(server.grpc), server.folder / "models.toml"
    status = client.status()
    assert (status.reload_error, status.warnings, status.models["llm"].failing) == ("", (), False)
    config.write_text(TINY_LLM + ADAPTER.replace("qwen3/all", "qwen3/absent"))
    with pytest.raises(vivad.VivadError):
        client.reload()
    assert "absent" in client.status().reload_error
    config.write_text(TINY_LLM + ADAPTER)
    assert client.reload() == status.adapters and client.status().reload_error == ""


# ---- Errors and retries ----


def test_each_refusal_has_its_type(connect, tiny, tiny_server):
    with pytest.raises(vivad.NotFoundError, match="chat") as raised:
        next(tiny.generate_stream("?", adapter="other"))
    assert pickle.loads(pickle.dumps(raised.value)).code == "NOT_FOUND"
    with pytest.raises(vivad.PreconditionError):
        tiny.generate("?", adapter="chat", expected_adapter_digest="0" * 64)
    with pytest.raises(vivad.PreconditionError), tiny.interview():
        pass
    with pytest.raises(vivad.InvalidRequestError, match="resume"):
        tiny.generate("?", schema=Career)
    with pytest.raises(vivad.DeadlineError):
        connect(tiny_server.grpc, timeout_s=0.1).generate("?", **ENDLESS)


@contextmanager
def refusing(code, pushback_ms=None):
    """A server that refuses every call. It yields its address and the time of each attempt."""
    times = []

    def refuse(requests, context):
        times.append(time.monotonic())
        context.set_trailing_metadata([("grpc-retry-pushback-ms", pushback_ms)] if pushback_ms else [])
        context.abort(code, "refused")

    class Everything(grpc.GenericRpcHandler):
        def service(self, details):
            return grpc.stream_stream_rpc_method_handler(refuse)

    with ThreadPoolExecutor(1) as pool:
        server = grpc.server(pool, [Everything()])
        address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        server.start()
        try:
            yield address, times
        finally:
            server.stop(None).wait()


@pytest.mark.parametrize(
    ("code", "pushback_ms", "options", "error", "delays_s"),
    [
        ("RESOURCE_EXHAUSTED", "600", {"retries": 2}, vivad.BusyError, [0.6, 0.6]),
        ("RESOURCE_EXHAUSTED", "60000", {"timeout_s": 30}, vivad.BusyError, []),
        ("RESOURCE_EXHAUSTED", None, {}, vivad.BusyError, []),
        ("UNAVAILABLE", None, {"retries": 2}, vivad.UnavailableError, [0.25, 0.5]),
        ("INTERNAL", None, {}, vivad.VivadError, []),
    ],
)
def test_retries_are_bounded_and_wait_as_asked(connect, code, pushback_ms, options, error, delays_s):
    with refusing(grpc.StatusCode[code], pushback_ms) as (address, times), pytest.raises(error, match=code):
        connect(address, **options).embed("a")
    assert len(times) == len(delays_s) + 1 and all(np.diff(times) >= delays_s)


def test_a_call_waits_for_a_server_that_is_starting(connect, serve):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (time.sleep(0.3), serve(TINY_EMBEDDER, arguments=[f"--grpc={address}"])))
        assert len(connect(address, retries=10).embed("a").vectors) == 1


def test_coroutines_share_a_client_and_outlast_a_full_queue(serve):
    server = serve("[limits]\nopen_calls = 1\n" + TINY_LLM)

    async def burst(retries):
        async with vivad.AsyncClient(server.grpc, retries=retries) as client:
            calls = [client.generate("?", regex="[a-z]{100}") for _ in range(3)]
            return {type(reply) for reply in await asyncio.gather(*calls, return_exceptions=True)}

    assert asyncio.run(burst(0)) == {vivad.Generation, vivad.BusyError}
    assert asyncio.run(burst(20)) == {vivad.Generation}


# ---- Keys and TLS ----


def test_keys_open_what_they_should(connect, serve, monkeypatch):
    server = serve(TINY_EMBEDDER + TINY_LLM, env={"VIVAD_API_KEYS": "ordinary-key", "VIVAD_ADMIN_KEYS": "admin-key"})
    with pytest.raises(vivad.AuthError, match="UNAUTHENTICATED"):
        connect(server.grpc).embed("a")
    monkeypatch.setenv("VIVAD_API_KEY", "ordinary-key\n")
    client = connect(server.grpc)
    assert len(client.embed("a").vectors) == 1
    assert list(client.generate_stream("?", regex="a"))[-1].text == "a"
    with pytest.raises(vivad.AuthError, match="PERMISSION_DENIED"):
        client.status()
    assert connect(server.grpc, api_key="admin-key").status().models["llm"].ready


def test_tls_trusts_only_the_given_authority(connect, serve, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=vivad"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", *request.split(), *names, "-out", cert, "-keyout", key], check=True, capture_output=True)
    server = serve(f"[server]\ntls = {{ cert = '{cert}', key = '{key}' }}\n" + TINY_EMBEDDER)
    assert len(connect(f"https://{server.grpc}", ca_file=cert).embed("a").vectors) == 1
    for address in (f"https://{server.grpc}", server.grpc):
        with pytest.raises(vivad.UnavailableError):
            connect(address, retries=0).embed("a")


def test_a_setting_that_would_mislead_is_refused(connect, tiny, tiny_server):
    with pytest.raises(ValueError, match="https://"):
        connect(tiny_server.grpc, ca_file=FACE)
    with pytest.raises(ValueError, match="host:port"):
        connect(f"grpcs://{tiny_server.grpc}")
    with pytest.raises(ValueError, match="^the API key must be printable ASCII$"):
        connect(tiny_server.grpc, api_key="two\nlines")
    with pytest.raises(ValueError, match="boxes"):
        tiny.features([FACE, FACE], boxes=[None])


def test_the_application_may_have_its_own_stubs_of_the_proto(tmp_path):
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}/proto/vivad/v1", "--python_out=.", "vivad.proto"]
    subprocess.run(protoc, cwd=tmp_path, check=True)
    program = "import vivad_pb2, vivad; print(vivad_pb2.DESCRIPTOR.package, vivad.Client.__name__)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "vivad.v1 Client\n"
