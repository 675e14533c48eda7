"""An interview whose streams break gives what an unbroken one gives."""

import asyncio
import math
import random
import re
import socket
import struct
import subprocess
import threading
from contextlib import suppress
from itertools import groupby
from typing import Annotated

import grpc
import numpy as np
import pytest
import vivad
from conftest import ROOT, TINY_LLM, VIT, WHISPER_TINY, until
from pydantic import BaseModel, Field
from vivad import _proto as pb

CONFIG = f"{WHISPER_TINY}window = 'fitted'\n{TINY_LLM}"
SPEECH = ROOT / "crates/cli/samples/answer.opus"
FACE = ROOT / "crates/cli/samples/face.jpg"
PHRASE = ROOT / "tests/fixtures/audio/phrase.wav"
RAW = ("-f", "s16le", "-ar", "16000", "-ac", "1")
SECOND = 32000
CLUSTER, UNKNOWN_SIZE = b"\x1f\x43\xb6\x75", b"\x01" + b"\xff" * 7
ENDINGS = (vivad.ReplyDone, vivad.ReplyFailed, vivad.ReplySkipped)
SHORT = {"regex": "[a-z]{5}", "temperature": 0}


def ffmpeg(*arguments, stdin=None):
    return subprocess.check_output(["ffmpeg", "-v", "error", *arguments, "-"], input=stdin)


def encode(pcm, *arguments):
    return ffmpeg(*RAW, "-i", "-", *arguments, stdin=pcm)


def ogg_packets(ogg):
    at, packet = 0, b""
    while at < len(ogg):
        sizes = ogg[at + 27 : at + 27 + ogg[at + 26]]
        at += 27 + len(sizes)
        for size in sizes:
            packet += ogg[at : at + size]
            at += size
            if size < 255:
                yield packet
                packet = b""


def element(id, *parts):
    body = b"".join(parts)
    return bytes.fromhex(id) + (0x4000 | len(body)).to_bytes(2) + body


def chrome_webm(pcm, tick_ms=20.0):
    """Clusters of unknown size, a second each. The padding of every packet looks like the start of one."""
    head, _, *packets = ogg_packets(encode(pcm, "-c:a", "libopus", "-b:a", "48k", "-f", "ogg"))
    audio = element("e1", element("b5", struct.pack(">f", 48000)), element("9f", b"\1"))
    numbers = [element("d7", b"\1"), element("73c5", b"\1"), element("83", b"\2")]
    track = element("ae", *numbers, element("86", b"A_OPUS"), element("63a2", head), audio)
    info = element("1549a966", element("2ad7b1", (10**6).to_bytes(3)), element("4d80", b"x"), element("5741", b"x"))
    # The server finds the scale only behind a size of one byte, as browsers write it.
    info = info.replace(b"\x2a\xd7\xb1\x40\x03", b"\x2a\xd7\xb1\x84\x00")
    file = b"\x1a\x45\xdf\xa3\x87\x42\x82\x84webm" + b"\x18\x53\x80\x67" + UNKNOWN_SIZE + info
    file += element("1654ae6b", track)
    decoy = CLUSTER + UNKNOWN_SIZE + b"\xe7\x81\x00"
    for index, packet in enumerate(packets):
        if index % 50 == 0:
            cluster_ms = round(index * tick_ms)
            file += CLUSTER + UNKNOWN_SIZE + b"\xe7\x84" + cluster_ms.to_bytes(4)
        padded = bytes([packet[0] | 3, 0x41, len(decoy)]) + packet[1:] + decoy
        file += element("a3", b"\x81", (round(index * tick_ms) - cluster_ms).to_bytes(2), b"\x80", padded)
    return file


def offset_of(file, time_s):
    """How many bytes of a `chrome_webm` hold its audio up to the time. Each block ends with its decoy."""
    blocks = list(re.finditer(re.escape(CLUSTER + UNKNOWN_SIZE + b"\xe7\x81\x00"), file))
    return blocks[math.ceil(time_s * 50) - 1].end()


class Relay:
    """A TCP proxy that can reset its connections."""

    def __init__(self, address):
        host, port = address.rsplit(":", 1)
        self.target = host, int(port)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self.listener.getsockname()[1]}"
        self.sockets = []
        self.sent = 0  # towards the server, since the last reset
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with suppress(OSError):
            while True:
                near, _ = self.listener.accept()
                far = socket.create_connection(self.target)
                self.sockets += [near, far]
                for ends in [(near, far, 1), (far, near, 0)]:
                    threading.Thread(target=self.copy, args=ends, daemon=True).start()

    def copy(self, source, sink, counts):
        with suppress(OSError), source:
            while piece := source.recv(1 << 16):
                self.sent += counts * len(piece)
                sink.sendall(piece)

    def reset(self):
        sockets, self.sockets = self.sockets, []
        for one in sockets:
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)
        self.sent = 0

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
        self.reset()


@pytest.fixture(scope="module")
def survivor(data, serve_for_module):
    return serve_for_module(CONFIG + VIT)


@pytest.fixture
def relay(survivor):
    relay = Relay(survivor.grpc)
    yield relay
    relay.close()


@pytest.fixture(scope="module")
def speech():
    return ffmpeg("-i", SPEECH, *RAW)


@pytest.fixture(scope="module")
def phrase():
    return ffmpeg("-i", PHRASE, *RAW)


def of(kind, events):
    return [event for event in events if isinstance(event, kind)]


def read_to(kind, live):
    events = [next(live)]
    while not isinstance(events[-1], kind):
        events.append(next(live))
    return events


def send(live, audio):
    """In pieces that are cut anywhere."""
    sizes = random.Random(len(audio))
    while audio:
        size = sizes.randrange(1, 3000)
        live.send_audio(audio[:size])
        audio = audio[size:]


def run(address, script, interrupt=lambda: None, **options):
    """`script(live, interrupt)` yields the events that it reads. The others follow."""
    with vivad.Client(address) as client, client.interview(**options) as live:
        events = list(script(live, interrupt))
        live.finish()
        return events + list(live)


def words(text):
    return re.findall(r"\w+", text.lower())


def assert_same(events, unbroken):
    def outline(answer):
        has_words = [bool(segment.words) for segment in answer.transcript.segments]
        return answer.answer_index, answer.id, answer.end_reason, words(answer.transcript.text), has_words

    def times(answer):
        return [answer.transcript.duration_s, *(t for s in answer.transcript.segments for t in (s.start_s, s.end_s))]

    answers = of(vivad.Answer, events)
    assert list(map(outline, answers)) == list(map(outline, of(vivad.Answer, unbroken)))
    for answer, expected in zip(answers, of(vivad.Answer, unbroken), strict=True):
        assert times(answer) == pytest.approx(times(expected), abs=0.15)
        settled = [
            event.segment.text for event in of(vivad.Settled, events) if event.answer_index == answer.answer_index
        ]
        assert words(" ".join(settled)) == words(answer.transcript.text)
    assert endings(events) == endings(unbroken)


def endings(events):
    return sorted((event.answer_index, type(event).__name__) for event in of(ENDINGS, events))


def three_answers(audio, silence_end, middle, button):
    """Silence, the button and the stream's end each end one. The arguments are offsets in `audio`."""

    def script(live, interrupt):
        send(live, audio[:silence_end])
        yield from read_to(vivad.Answer, live)
        live.set_options(word_timestamps=True)
        live.reply("They said: ", **SHORT)
        send(live, audio[silence_end:middle])
        interrupt()
        send(live, audio[middle:button])
        live.end_answer("second")
        yield from read_to(ENDINGS, live)
        interrupt()
        send(live, audio[button:])

    return script


def recording(format, speech, phrase):
    """Gives the script and the options of three answers."""
    parts = [phrase + bytes(3 * SECOND), speech[: 2 * SECOND], speech[2 * SECOND :] + bytes(SECOND), phrase]
    pcm = b"".join(parts)
    if format == "pcm":
        # An odd offset is in the middle of a sample.
        offsets = [len(b"".join(parts[:count])) - 1 for count in (1, 2, 3)]
        return three_answers(pcm, *offsets), {"sample_rate": 16000, "end_silence_ms": 2000}
    # Without a constant rate, a share of the bytes would not be that share of the time.
    constant = ("-c:a", "libopus", "-vbr", "off")
    file = {
        "chrome": lambda: chrome_webm(pcm),
        "webm": lambda: encode(pcm, *constant, "-cluster_time_limit", "700", "-f", "webm"),
        "ogg": lambda: encode(pcm, *constant, "-page_duration", "100000", "-f", "ogg"),
    }[format]()
    times_s = [len(b"".join(parts[:count])) / SECOND - 0.3 for count in (1, 2, 3)]
    if format == "chrome":
        offsets = [offset_of(file, time_s) + 7 for time_s in times_s]
    else:
        offsets = [int(len(file) * time_s * SECOND / len(pcm)) for time_s in times_s]
    return three_answers(file, *offsets), {"end_silence_ms": 2000}


@pytest.mark.parametrize("format", ["pcm", "chrome"])
def test_another_replica_takes_over_from_a_killed_one(format, serve, survivor, relay, speech, phrase):
    script, options = recording(format, speech, phrase)
    victim = serve(CONFIG)
    interruptions = iter([victim.close, relay.reset])
    events = run([victim.grpc, relay.address], script, lambda: next(interruptions)(), **options)
    assert [answer.end_reason for answer in of(vivad.Answer, events)] == ["silence", "end_answer", "stream_closed"]
    assert_same(events, run(survivor.grpc, script, **options))


@pytest.mark.parametrize("format", ["webm", "ogg"])
def test_a_reset_costs_nothing_in_other_files(format, survivor, relay, speech, phrase):
    script, options = recording(format, speech, phrase)
    assert_same(run(relay.address, script, relay.reset, **options), run(survivor.grpc, script, **options))


def test_each_answer_may_be_a_file_of_its_own(survivor, relay, phrase):
    flac = encode(phrase, "-f", "flac")

    def script(live, interrupt):
        # A break comes before the next file, within its signature, and after that.
        for sent in (0, 3, 500):
            live.send_audio(flac[:sent])
            interrupt()
            live.send_audio(flac[sent:])
            live.end_answer(str(sent))
            yield from read_to(vivad.Answer, live)
        interrupt()
        live.send_audio(flac)

    assert_same(run(relay.address, script, relay.reset), run(survivor.grpc, script))


def test_unanswered_requests_keep_their_places(survivor, relay, phrase):
    def script(live, interrupt):
        for index in range(3):
            live.set_options(word_timestamps=index == 1)
            live.reply("?", **SHORT)
            live.send_audio(phrase if index else b"")
            live.end_answer(str(index))
        live.finish()
        interrupt()
        return []

    options = {"sample_rate": 16000}
    assert_same(run(relay.address, script, relay.reset, **options), run(survivor.grpc, script, **options))


def test_no_segment_or_frame_comes_twice_and_the_summary_has_every_frame(data, survivor, relay, speech, phrase):
    def script(live, interrupt):
        live.send_frame(FACE, time_s=1)
        yield from read_to(vivad.Frame, live)
        send(live, speech + bytes(4 * SECOND))
        yield from read_to(vivad.Settled, live)
        interrupt()
        send(live, phrase + bytes(4 * SECOND))
        yield from read_to(vivad.Settled, live)
        live.send_frame(data / "images/face_camera_gray.png", time_s=2)

    options = {"sample_rate": 16000, "end_silence_ms": 0}
    events = run(relay.address, script, relay.reset, **options)
    assert_same(events, run(survivor.grpc, script, **options))
    frames, [answer] = of(vivad.Frame, events), of(vivad.Answer, events)
    assert [frame.time_s for frame in frames] == [1, 2] and answer.features.count == 2
    probabilities = [frame.probabilities for frame in frames]
    np.testing.assert_allclose(answer.features.mean, np.mean(probabilities, axis=0), atol=1e-6)
    np.testing.assert_allclose(answer.features.std, np.std(probabilities, axis=0), atol=1e-4)


def test_the_part_of_an_answer_that_a_stopping_replica_gives_is_not_delivered(serve, survivor, speech):
    def script(live, interrupt):
        live.reply("?", **SHORT)
        send(live, speech[: 2 * SECOND])
        interrupt()
        send(live, speech[2 * SECOND :])
        live.end_answer("whole")
        return []

    def stop():
        leaving.process.terminate()
        assert leaving.process.wait(60) == 0

    leaving = serve(CONFIG)
    events = run([leaving.grpc, survivor.grpc], script, stop, sample_rate=16000)
    assert_same(events, run(survivor.grpc, script, sample_rate=16000))


class Essay(BaseModel):
    quote: Annotated[str, vivad.Quote("answer"), Field(min_length=1, max_length=30)]
    filler: Annotated[str, Field(pattern="^[a-z]{1500}$")]


@pytest.mark.parametrize("word_timestamps", [False, True])
def test_a_reply_that_outlives_its_stream_is_written_again(word_timestamps, serve, survivor, relay, speech):
    async def interview(address, interrupt):
        async with (
            vivad.AsyncClient(address) as client,
            client.interview(sample_rate=16000, word_timestamps=word_timestamps) as live,
        ):
            await live.reply("They said: ", after="\nQuote it.", schema=Essay, temperature=0, max_tokens=3000)
            await live.send_audio(speech)
            await live.end_answer()
            events = [await anext(live)]
            while not isinstance(events[-1], vivad.ReplyDelta):
                events.append(await anext(live))
            interrupt()
            live.finish()
            return events + [event async for event in live]

    if word_timestamps:
        events = asyncio.run(interview(relay.address, relay.reset))
    else:
        victim = serve(CONFIG)
        events = asyncio.run(interview([victim.grpc, survivor.grpc], victim.close))
    unbroken = asyncio.run(interview(survivor.grpc, lambda: None))
    assert_same(events, unbroken)
    kinds = [kind for kind, _ in groupby(map(type, events))]
    assert kinds[1:] == [vivad.Answer, vivad.ReplyDelta, vivad.ReplyRestarted, vivad.ReplyDelta, vivad.ReplyDone]
    result, expected = events[-1].result, unbroken[-1].result
    assert "".join(delta.text for delta in events[events.index(vivad.ReplyRestarted(0)) + 1 : -1]) == result.text
    assert (result.parsed.quote, result.usage.prompt_tokens) == (expected.parsed.quote, expected.usage.prompt_tokens)
    [citation], [exact] = result.citations, expected.citations
    assert (citation.start, citation.end) == (exact.start, exact.end)
    assert citation.time_s == exact.time_s


def test_a_reply_that_is_being_written_again_can_be_cancelled(relay, phrase):
    def script(live, interrupt):
        live.reply("?", regex="[a-z]{20000}", max_tokens=4000)
        live.send_audio(phrase)
        live.end_answer()
        yield from read_to(vivad.ReplyDelta, live)
        interrupt()
        yield from read_to(vivad.ReplyRestarted, live)
        live.cancel_reply(0)

    assert of(ENDINGS, run(relay.address, script, relay.reset, sample_rate=16000)) == [
        vivad.ReplySkipped(0, "cancelled")
    ]


@pytest.mark.parametrize("format", ["pcm", "chrome"])
def test_only_the_open_answer_counts_against_the_limit(format, relay, phrase):
    pcm = bytes(60 * SECOND) + phrase
    audio, options = (pcm, {"sample_rate": 16000}) if format == "pcm" else (chrome_webm(pcm), {})
    button = 59 * SECOND if format == "pcm" else offset_of(audio, 59)
    options["resume_limit_bytes"] = len(audio) // 2

    def script(live, interrupt):
        send(live, audio[:button])
        live.end_answer("too long to keep")
        yield from read_to(vivad.Answer, live)
        interrupt()
        send(live, audio[button:])

    answer = of(vivad.Answer, run(relay.address, script, relay.reset, **options))[1]
    assert words(answer.transcript.text)[:2] == ["good", "morning"] and relay.sent < len(audio) // 4
    assert answer.transcript.segments[0].start_s == pytest.approx(60, abs=0.3)

    with vivad.Client(relay.address) as client, client.interview(**options) as live:
        send(live, audio)
        relay.reset()
        with pytest.raises(vivad.StreamBrokenError, match="resume_limit_bytes"):
            list(live)


def test_an_interview_can_do_without_resuming(relay):
    with vivad.Client(relay.address) as client, client.interview(resume=False) as live:
        relay.reset()
        with pytest.raises(vivad.StreamBrokenError, match="not sent again"):
            list(live)


def test_an_error_of_the_caller_is_not_resumed_and_delivers_the_answer_so_far(relay, phrase):
    with vivad.Client(relay.address) as client, client.interview(sample_rate=16000) as live:
        live.send_audio(phrase)
        live.set_options(language="none such")
        assert words(read_to(vivad.Answer, live)[-1].transcript.text)[:2] == ["good", "morning"]
        with pytest.raises(vivad.StreamBrokenError, match="INVALID_ARGUMENT.*not sent again"):
            next(live)
        assert relay.sent < 2 * len(phrase)


def test_closing_the_client_ends_its_interview(survivor):
    with vivad.Client(survivor.grpc) as watcher, (client := vivad.Client(survivor.grpc)).interview() as live:
        client.close()
        with pytest.raises(vivad.StreamBrokenError):
            list(live)
        until(lambda: watcher.status().open_interviews == 0, patience_s=60)


def test_any_call_tries_each_replica_before_it_spends_a_retry(survivor):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        addresses = [f"127.0.0.1:{unused.getsockname()[1]}", survivor.grpc]
        with vivad.Client(addresses, retries=0) as client:
            assert client.generate("?", regex="a").text == "a"
        with vivad.Client(addresses, retries=0) as client:
            assert list(client.generate_stream("?", regex="a"))[-1].text == "a"
    with pytest.raises(ValueError, match="empty"):
        vivad.Client([])


def test_a_webm_is_cut_by_the_time_that_the_server_hears(survivor):
    # These timestamps run 5% fast, which the server ignores.
    file = chrome_webm(bytes(5 * SECOND), tick_ms=21)
    clusters = [found.start() for found in re.finditer(re.escape(CLUSTER + UNKNOWN_SIZE + b"\xe7\x84"), file)]
    Request = pb.StreamInterviewRequest
    for before in (b"", file):
        requests = [Request(start={"resumable": True}), Request(audio=before + file[: offset_of(file, 3.1)])]
        with grpc.insecure_channel(survivor.grpc) as channel:
            route = "/vivad.v1.InferenceService/StreamInterview"
            call = channel.stream_stream(route, Request.SerializeToString, pb.StreamInterviewResponse.FromString)
            point = list(call(iter([*requests, Request(end_answer={})])))[1].checkpoint
        assert (point.header, point.audio_offset) == (file[: clusters[0]], len(before) + clusters[3])
        assert (point.skip_s, point.requests_read, point.pending_requests) == (pytest.approx(0.1, abs=0.015), 1, [])
