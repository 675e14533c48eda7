"""Realtime transcription with the openai package, Pipecat and LiveKit. Results are held to what gRPC gives."""

import base64
import json
import socket
import subprocess

import httpx
import openai
import pytest
import vivad
from chats import client
from conftest import ROOT, WHISPER_TINY, until
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from routes import SOCKETS
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

(ROUTE,) = SOCKETS
RATE = 24_000
SECOND = 2 * RATE
EVENT = TypeAdapter(RealtimeServerEvent)
MARK = "zq7mark"
KEY = {"authorization": "Bearer key"}


def ffmpeg(*arguments, piped=None):
    return subprocess.check_output(["ffmpeg", "-v", "error", *map(str, arguments), "-"], input=piped)


def decode(path):
    return ffmpeg("-i", path, "-ac", 1, "-ar", RATE, "-f", "s16le")


@pytest.fixture(scope="module")
def speech():
    return decode(ROOT / "crates/cli/samples/answer.opus")


@pytest.fixture(scope="module")
def jfk(data):
    return decode(data / "audio/en_jfk.flac")


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(WHISPER_TINY)


@pytest.fixture(scope="module")
def strict(serve_for_module):
    config = f"server.max_interviews = 1\nlimits.request_size = '1MiB'\n{WHISPER_TINY}"
    return serve_for_module(config, env={"VIVAD_API_KEYS": "key"})


@pytest.fixture(scope="module")
def said(server, speech):
    text = transcribe(server, speech)
    assert "payment" in text
    return text


@pytest.fixture
def live(server):
    """The openai package's connection, after `session.created`."""
    with client(server).realtime.connect(extra_query={"intent": "transcription"}) as connection:
        assert read(connection, "created")[0].session.audio.input.turn_detection.silence_duration_ms == 500
        yield connection


def transcribe(server, audio, rate=RATE, **options):
    with vivad.Client(server.grpc) as grpc:
        return grpc.transcribe(audio, sample_rate=rate, **options).text


def answers(server, *pieces, end_silence_ms):
    """The texts of a gRPC interview, with `end_answer` between the pieces."""
    with vivad.Client(server.grpc) as grpc, grpc.interview(sample_rate=RATE, end_silence_ms=end_silence_ms) as call:
        for index, piece in enumerate(pieces):
            if index:
                call.end_answer()
            call.send_audio(piece)
        call.finish()
        return [event.transcript.text for event in call if isinstance(event, vivad.Answer)]


def kind(event):
    return event.type.rsplit(".")[-1]


def read(connection, last, count=1):
    """Events up to the `count`th of the kind `last`. Each is checked against the openai package's types."""
    events = []
    while len(only(events, last)) < count:
        events.append(EVENT.validate_json(connection.recv_bytes()))
        assert events[-1].type != "error" or last == "error", events[-1]
    return events


def only(events, wanted):
    return [event for event in events if kind(event) == wanted]


def update(connection, **settings):
    connection.session.update(session={"type": "transcription", "audio": {"input": settings}})
    return read(connection, "updated")[-1].session.audio.input


def append(connection, audio, piece=4801):
    """The odd size cuts samples in two."""
    for start in range(0, len(audio), piece):
        connection.input_audio_buffer.append(audio=base64.b64encode(audio[start : start + piece]).decode())


def commit(connection):
    connection.input_audio_buffer.commit()
    return read(connection, "completed")


def open_socket(server, headers=KEY, query="?intent=transcription", **options):
    return connect(server.http.replace("http", "ws", 1) + ROUTE + query, additional_headers=headers, **options)


def send_answer(raw, audio):
    """Returns once the server has read the audio, and leaves its answer open."""
    raw.send(json.dumps({"type": "session.update", "session": {"audio": {"input": {"turn_detection": None}}}}))
    raw.send(json.dumps({"type": "input_audio_buffer.append", "audio": base64.b64encode(audio).decode()}))
    raw.send(json.dumps({"type": "session.update", "session": {}}))
    assert [json.loads(raw.recv())["type"] for _ in range(3)] == ["session.created", *["session.updated"] * 2]


def rest(raw):
    """The events that are left, and the server's close frame."""
    events = []
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            events.append(json.loads(raw.recv()))
    return events, closed.value.rcvd


def statuses(server):
    return [record["status"] for record in server.records() if record.get("route") == ROUTE and "status" in record]


# ---- Transcripts ----


def test_a_commit_gives_what_grpc_gives(live, speech, said):
    assert update(live, turn_detection=None).turn_detection is None
    append(live, speech)
    committed, *deltas, completed = commit(live)
    assert (kind(committed), committed.previous_item_id) == ("committed", None)
    assert "".join(delta.delta for delta in deltas) == completed.transcript == said
    assert {event.item_id for event in [*deltas, completed]} == {committed.item_id}
    assert completed.usage.seconds == pytest.approx(len(speech) / SECOND, abs=0.05)
    assert [language.code for language in completed.languages] == ["en"]


def test_settled_text_comes_before_the_commit_and_deltas_join_to_the_transcript(server, live, speech, jfk):
    first = speech + bytes(4 * SECOND)
    update(live, turn_detection=None)
    append(live, first)
    events = read(live, "delta")
    append(live, jfk)
    events += commit(live)
    deltas = [event.delta for event in only(events, "delta")]
    assert len(deltas) > 1
    assert "".join(deltas) == events[-1].transcript == transcribe(server, first + jfk)


def test_an_empty_commit_gives_an_empty_item_and_no_error(live):
    first = commit(live)
    append(live, bytes(SECOND))
    second = commit(live)
    assert [kind(event) for event in first + second] == ["committed", "completed"] * 2
    assert first[1].transcript == second[1].transcript == ""
    assert second[0].previous_item_id == first[0].item_id != second[0].item_id
    assert len({event.event_id for event in first + second}) == 4


@pytest.mark.parametrize(("name", "law"), [("audio/pcmu", "mulaw"), ("audio/pcma", "alaw")])
def test_g711_gives_the_text_of_ffmpegs_decoding(server, live, speech, name, law):
    coded = ffmpeg("-f", "s16le", "-ar", RATE, "-i", "-", "-ar", 8000, "-f", law, piped=speech)
    decoded = ffmpeg("-f", law, "-ar", 8000, "-i", "-", "-f", "s16le", piped=coded)
    assert update(live, format={"type": name}, turn_detection=None).format.type == name
    append(live, coded, piece=160)
    text = commit(live)[-1].transcript
    assert "payment" in text and text == transcribe(server, decoded, rate=8000)


def test_options_apply_and_those_left_out_keep_their_value(server, live, speech, said):
    options = {"prompt": "all in lower case with no stops so it goes on", "keywords": ["Kafka"]}
    update(live, transcription={"model": "whisper-1", **options}, turn_detection=None)
    shown = update(live, transcription={"languages": ["en"]})
    assert (shown.transcription.prompt, shown.transcription.language) == (options["prompt"], "en")
    assert shown.turn_detection is None
    append(live, speech)
    assert commit(live)[-1].transcript == transcribe(server, speech, **options) != said


def test_clear_drops_the_audio_so_far(live, speech, jfk):
    update(live, turn_detection=None)
    append(live, jfk)
    live.input_audio_buffer.clear()
    events = commit(live)
    assert [kind(event) for event in events] == ["cleared", "committed", "completed"]
    assert events[-1].transcript == ""
    append(live, jfk)
    live.input_audio_buffer.clear()
    append(live, speech)
    text = commit(live)[-1].transcript
    assert "payment" in text and "country" not in text


def test_clear_ends_an_item_whose_text_was_already_sent(live, speech, jfk):
    update(live, turn_detection=None)
    append(live, speech + bytes(4 * SECOND))
    events = read(live, "delta")
    append(live, jfk)
    live.input_audio_buffer.clear()
    events += read(live, "completed")
    assert "".join(event.delta for event in only(events, "delta")) == events[-1].transcript
    assert "payment" in events[-1].transcript and "country" not in events[-1].transcript
    assert commit(live)[-1].transcript == ""


def test_silence_ends_each_turn(server, live, speech, jfk):
    audio = bytes(SECOND) + speech + bytes(3 * SECOND) + jfk + bytes(3 * SECOND)
    update(live, turn_detection={"type": "server_vad", "silence_duration_ms": 2000})
    append(live, audio)
    events = read(live, "completed", count=2)
    completed = only(events, "completed")
    assert [event.transcript for event in completed] == answers(server, audio, end_silence_ms=2000)
    start_s = 1
    for item, clip in zip(completed, [speech, jfk], strict=True):
        started, stopped, committed, *_ = [event for event in events if event.item_id == item.item_id]
        assert [kind(started), kind(stopped), kind(committed)] == ["speech_started", "speech_stopped", "committed"]
        end_s = start_s + len(clip) / SECOND
        assert started.audio_start_ms / 1000 == pytest.approx(start_s, abs=0.7)
        assert stopped.audio_end_ms / 1000 == pytest.approx(end_s + 2, abs=0.9)
        start_s = end_s + 3


def test_a_model_that_has_no_turn_detection_at_openai_starts_without_it(live):
    assert update(live, transcription={"model": "gpt-realtime-whisper"}).turn_detection is None
    assert update(live, turn_detection={"type": "server_vad"}).turn_detection.silence_duration_ms == 500


def test_the_beta_client_gets_its_own_session_events(server, speech, said):
    # It would turn any base URL into wss://.
    plain = client(server).with_options(websocket_base_url=server.http.replace("http", "ws") + "/v1")
    with plain.beta.realtime.connect(model="any", extra_query={"intent": "transcription"}) as beta:
        assert beta.recv().type == "transcription_session.created"
        settings = {"input_audio_format": "pcm16", "input_audio_transcription": {"language": "en"}}
        beta.transcription_session.update(session=settings | {"turn_detection": None})
        updated = beta.recv()
        assert (updated.type, updated.session.input_audio_format) == ("transcription_session.updated", "pcm16")
        append(beta, speech)
        assert commit(beta)[-1].transcript == said


# ---- Agent frameworks ----

PIPECAT = """
import asyncio, json, sys
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.openai.stt import OpenAIRealtimeSTTService
from pipecat.workers.runner import WorkerRunner

async def main(url, audio):
    texts = asyncio.Queue()
    errors = []

    class Collector(FrameProcessor):
        async def process_frame(self, frame, direction):
            await super().process_frame(frame, direction)
            if isinstance(frame, frames.TranscriptionFrame):
                texts.put_nowait(frame.text)
            await self.push_frame(frame, direction)

    stt = OpenAIRealtimeSTTService(api_key="unused", base_url=url.replace("http", "ws", 1) + "/realtime")
    worker = PipelineWorker(
        Pipeline([stt, Collector()]), enable_rtvi=False, params=PipelineParams(audio_in_sample_rate=24000)
    )
    started = asyncio.Event()
    worker.add_event_handler("on_pipeline_started", lambda *_: started.set())
    worker.add_event_handler("on_pipeline_error", lambda _, frame: errors.append(frame.error))
    runner = WorkerRunner()
    await runner.add_workers(worker)
    running = asyncio.create_task(runner.run())
    await started.wait()
    # The audio comes all at once, so it would overtake the service's settings.
    while not stt._session_ready:
        await asyncio.sleep(0.01)
    heard = []
    for _ in range(2):
        await worker.queue_frame(frames.VADUserStoppedSpeakingFrame())
        for start in range(0, len(audio), 960):
            await worker.queue_frame(frames.InputAudioRawFrame(audio[start : start + 960], 24000, 1))
        await worker.queue_frame(frames.VADUserStoppedSpeakingFrame())
        heard.append(await texts.get())
    await worker.queue_frame(frames.EndFrame())
    await running
    print(json.dumps({"texts": heard, "errors": errors}))

asyncio.run(asyncio.wait_for(main(sys.argv[1], sys.stdin.buffer.read()), 300))
"""

LIVEKIT = """
import asyncio, json, sys
from livekit import rtc
from livekit.agents import stt, utils
from livekit.plugins import openai

async def main(url, turns, audio):
    events = []
    async with utils.http_context.open():
        stream = openai.STT(base_url=url, api_key="unused", use_realtime=True).stream()
        stream.push_frame(rtc.AudioFrame(audio, 24000, 1, len(audio) // 2))
        async for event in stream:
            events.append([event.type.value, "".join(one.text for one in event.alternatives)])
            if sum(name == stt.SpeechEventType.RECOGNITION_USAGE.value for name, _ in events) == turns:
                break
        await stream.aclose()
    print(json.dumps(events))

asyncio.run(asyncio.wait_for(main(sys.argv[1], int(sys.argv[2]), sys.stdin.buffer.read()), 300))
"""


def run_with(package, script, *arguments, audio):
    """Each framework gets an environment of its own, since Pipecat needs an older protobuf than the tests do."""
    command = ["uv", "run", "--quiet", "--no-project", "--isolated", "--with", package, "python", "-c", script]
    return json.loads(subprocess.check_output([*command, *map(str, arguments)], input=audio))


def test_pipecat_needs_only_the_url(server, speech):
    result = run_with("pipecat-ai==1.15.0", PIPECAT, f"{server.http}/v1", audio=speech)
    assert result == {"texts": answers(server, speech, speech, end_silence_ms=0), "errors": []}


def test_livekit_needs_only_the_url(server, speech):
    audio = (speech + bytes(SECOND)) * 2
    expected = answers(server, audio, end_silence_ms=350)
    events = run_with("livekit-plugins-openai==1.8.9", LIVEKIT, f"{server.http}/v1", len(expected), audio=audio)
    assert [text for name, text in events if name == "final_transcript"] == [text for text in expected if text]
    assert [name for name, _ in events if name.endswith("of_speech")] == ["start_of_speech", "end_of_speech"] * len(
        expected
    )


# ---- Refusals ----


def settings_event(**settings):
    return {"type": "session.update", "session": {"audio": {"input": settings}}}


def test_a_bad_event_is_refused_by_name_and_changes_nothing(server, live, speech, said):
    prefix = "session.audio.input."
    bad = [
        ({}, "type"),
        ({"type": MARK}, "type"),
        ({"type": "response.create"}, "type"),
        ({"type": "input_audio_buffer.append"}, "audio"),
        ({"type": "input_audio_buffer.append", "audio": f"{MARK}!"}, "audio"),
        ({"type": "session.update", "session": {"type": "realtime"}}, "session.type"),
        ({"type": "session.update", "session": {"include": [MARK]}}, "session.include"),
        (settings_event(format={"type": MARK}), prefix + "format.type"),
        (settings_event(format={"rate": 0}), prefix + "format.rate"),
        (settings_event(turn_detection={"type": MARK}), prefix + "turn_detection.type"),
        ({"type": "response.create"}, "type"),
        (settings_event(turn_detection={"silence_duration_ms": -1}), prefix + "turn_detection.silence_duration_ms"),
        (settings_event(transcription={"prompt": [MARK]}), prefix + "transcription.prompt"),
        (settings_event(transcription={"prompt": MARK * 200_000}), "session"),
        (settings_event(transcription={"keywords": [MARK * 100]}), None),
        (settings_event(format={"type": "audio/pcmu"}, transcription={"language": "xx"}), None),
    ]
    update(live, turn_detection=None)
    append(live, speech[:SECOND])
    for number, (event, param) in enumerate(bad):
        live.send_raw(json.dumps(event | {"event_id": f"e{number}"}))
        (refusal,) = read(live, "error")
        assert (refusal.error.param, refusal.error.event_id) == (param, f"e{number}")
        assert refusal.error.type == "invalid_request_error" and MARK not in refusal.error.message
    for message in [MARK, f'"{MARK}"', f'{{"type": "{MARK}', "[" * 1000, json.dumps([0] * 5000), MARK.encode()]:
        live.send_raw(message)
        assert MARK not in read(live, "error")[0].error.message
    append(live, speech[SECOND:])
    assert commit(live)[-1].transcript == said
    assert MARK not in server.log() and "payment" not in server.log()


def refusal(server, **options):
    with pytest.raises(InvalidStatus) as refused, open_socket(server, **options):
        pass
    return refused.value.response


def test_the_handshake_needs_a_key_an_intent_and_a_speech_model(strict, tiny):
    for headers in [{}, {"authorization": "Bearer wrong"}]:
        response = refusal(strict, headers=headers)
        assert (response.status_code, json.loads(response.body)["error"]["code"]) == (401, "invalid_api_key")
    response = refusal(strict, query="?model=gpt-realtime")
    assert (response.status_code, json.loads(response.body)["error"]["param"]) == (400, "intent")
    assert httpx.get(f"{strict.http}{ROUTE}?intent=transcription", headers=KEY).status_code == 400
    assert refusal(tiny).status_code == 404


def test_a_socket_holds_a_seat_and_is_logged_when_it_ends(strict):
    before = len(statuses(strict))
    stock = openai.OpenAI(base_url=f"{strict.http}/v1", api_key="key")
    with stock.realtime.connect(extra_query={"intent": "transcription"}) as connection:
        read(connection, "created")
        response = refusal(strict)
        assert (response.status_code, response.headers["retry-after"]) == (429, "5")
        assert until(lambda: statuses(strict)[before:]) == ["429"]
    assert until(lambda: statuses(strict)[before + 1 :]) == ["200"]
    with open_socket(strict) as raw:
        raw.recv()
        raw.socket.shutdown(socket.SHUT_RDWR)
    assert until(lambda: statuses(strict)[before + 2 :]) == ["Cancelled"]


def test_a_message_over_the_limit_ends_the_session_after_its_answer(strict, speech, said):
    with open_socket(strict) as raw:
        send_answer(raw, speech)
        raw.send("x" * (2**20 + 1))
        events, close = rest(raw)
    assert events[-2]["transcript"] == said
    assert "limits.request_size" in events[-1]["error"]["message"] and close.code == 1009
    until(lambda: statuses(strict)[-1:] == ["413"])


# ---- Endings ----


def test_an_idle_session_is_closed_without_an_error_event(serve):
    server = serve(f"limits.idle_seconds = 1\n{WHISPER_TINY}")
    with open_socket(server, ping_interval=0.1) as raw:
        events, close = rest(raw)
    assert [event["type"] for event in events] == ["session.created"]
    assert close.code == 1001 and "limits.idle_seconds" in close.reason
    assert until(lambda: statuses(server)) == ["408"]


def test_sigterm_delivers_the_open_answer_before_the_server_exits(serve, speech, said):
    server = serve(WHISPER_TINY)
    with open_socket(server) as raw:
        send_answer(raw, speech)
        server.process.terminate()
        events, close = rest(raw)
    assert (events[-1]["transcript"], close.code) == (said, 1001)
    assert server.process.wait() == 0
    assert statuses(server) == ["503"] and "cut off" not in server.log()
