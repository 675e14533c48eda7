"""Interviews that end their own turns, on Korean speech. A clip is known by one word that whisper-tiny hears in it."""

import json
import runpy
import subprocess
import sys
from contextlib import closing, contextmanager
from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest
import vivad
from conftest import ROOT, TINY_LLM
from test_client import connect  # noqa: F401 - a fixture
from test_resume import ENDINGS, RAW, SECOND, Relay, ffmpeg, of, read_to

EXAMPLE = ROOT / "examples/hands_free.py"
SPEECH = "[speech]\nmodel = 'openai/whisper-tiny'\nlanguage = 'ko'\nwindow = 'fitted'\n"
# The limit fails a test that waits for an event that never comes.
CONFIG = f"{SPEECH}{TINY_LLM}[limits]\nidle_seconds = 60\n"
# While a test waits for an event it sends no audio, and that must not count as an unanswered question.
PATIENT = vivad.TurnDetection(no_speech_ms=0)
REPLY = {"regex": "[a-z]{12}", "temperature": 0}
TURNS = (vivad.SpeechStarted, vivad.SpeechStopped, vivad.Reopened, vivad.NoSpeech, vivad.Answer)
CLIPS = {
    "half": ("ko_more/126_003_2881.ogg", "atrim=0.8:3.74", "바울"),  # it stops in mid-sentence
    "rest": ("ko_more/126_003_2881.ogg", "atrim=3.85:6.6", "제시"),
    "first": ("ko_more/126_003_2058.ogg", "atrim=0:4.61", "보도록"),
    "second": ("ko_more/126_003_2800.ogg", "atrim=0:5.22", "여전히"),
    "third": ("ko_more/126_003_1763.ogg", "atrim=0:5.38", "뚜껑"),
    "stranger": ("ko_more/105_003_2853.ogg", "atrim=0:5.41", "마이너스"),
    "yes": ("ko_wudale.wav", "atrim=4.72:4.96,atempo=0.6,areverse,afade=d=0.06,areverse", None),  # the 네 of 좋네요
    "cough": ("no_speech/cough_3.ogg", "anull", None),
}


def softer(pcm, db):
    return (np.frombuffer(pcm, "<i2") * 10 ** (-db / 20)).astype("<i2").tobytes()


def silence(seconds):
    return bytes(2 * round(seconds * SECOND / 2))


def length_s(*parts):
    return sum(map(len, parts)) / SECOND


@pytest.fixture(scope="module")
def say(data):
    """The clips as PCM. Their loud frames are at -20 dB, and each starts with its sound."""

    def clip(file, filters):
        pcm = ffmpeg("-i", data / "audio" / file, "-af", filters, *RAW)
        frames = np.frombuffer(pcm[: len(pcm) // 640 * 640], "<i2").reshape(-1, 320)
        levels_db = 20 * np.log10(frames.std(axis=1) / 32768 + 1e-6)
        loud_db = np.percentile(levels_db, 90)
        start = max(np.argmax(levels_db > loud_db - 12) - 4, 0)
        return softer(pcm[640 * start :], loud_db + 20)

    return SimpleNamespace(**{name: clip(file, filters) for name, (file, filters, _) in CLIPS.items()})


@pytest.fixture(scope="module")
def server(data, serve_for_module):
    return serve_for_module(CONFIG)


@contextmanager
def interview(address, **options):
    options = options or {"turn_detection": PATIENT}
    with vivad.Client(address) as client, client.interview(sample_rate=16000, **options) as live:
        yield live


@pytest.fixture
def live(server):
    with interview(server.grpc) as live:
        yield live


def rest(live):
    live.finish()
    return list(live)


def heard(text):
    """The names of the clips in the text, in its order."""
    text = text.replace(" ", "")
    found = [
        (at, name)
        for name, (_, _, word) in CLIPS.items()
        for at in range(len(text))
        if word and text.startswith(word, at)
    ]
    return [name for _, name in sorted(found)]


def answers(events):
    return [(answer.answer_index, answer.id, heard(answer.transcript.text)) for answer in of(vivad.Answer, events)]


def background(answer):
    return " ".join(segment.text for segment in answer.transcript.background)


def kinds(events, *wanted):
    return [kind for kind, _ in groupby(map(type, of(wanted, events)))]


def test_a_finished_sentence_gets_the_short_wait_and_an_unfinished_one_the_long(live, say):
    live.put_question("finished")
    live.send_audio(say.first + silence(2))
    live.put_question("unfinished")
    live.send_audio(say.half + silence(5))
    live.put_question("hurried", turn_detection=vivad.TurnDetection(finished_ms=600, unfinished_ms=2000))
    live.send_audio(say.half + silence(5))
    live.put_question("as before")
    live.send_audio(say.half + silence(5))
    events = rest(live)
    ended = of(vivad.Answer, events)
    assert [answer.id for answer in ended] == ["finished", "unfinished", "hurried", "as before"]
    assert all(answer.end_reason == "silence" and answer.can_reopen for answer in ended)
    last_words_s = [length_s(say.first)] + [length_s(say.first, say.half * n) + 2 + 5 * (n - 1) for n in (1, 2, 3)]
    waits_s = [answer.end_s - last_s for answer, last_s in zip(ended, last_words_s, strict=True)]
    assert waits_s == pytest.approx([1, 4, 2, 4], abs=0.3)
    assert kinds(events, *TURNS) == [vivad.SpeechStarted, vivad.SpeechStopped, vivad.Answer] * 4


def test_every_word_of_an_applicant_is_under_its_question_in_the_example_backend(live, say):
    class Voice:
        on_end = None
        interrupted = 0

        def say(self, text, on_end):
            assert self.on_end is None
            self.on_end = on_end

        def finish(self):
            on_end, self.on_end = self.on_end, None
            on_end()

        def stop(self):
            if self.on_end:
                self.interrupted += 1
                self.finish()

    def speak(*parts):
        """Speaks, and lets the backend work until it has put the next question."""
        live.send_audio(b"".join(parts) + silence(2))
        for event in read_to(vivad.ReplyDone, live):
            backend.handle(event)

    voice = Voice()
    backend = runpy.run_path(EXAMPLE)["Backend"](live, voice)
    # They say 네 under the question, cough, and think in mid-sentence.
    live.send_audio(silence(0.5) + say.yes + silence(1.5))
    voice.finish()
    speak(say.cough, silence(2), say.half, silence(2.5), say.rest)
    assert voice.interrupted == 0
    # They interrupt the second question, and go on just before the third is put.
    live.send_audio(say.first + silence(2) + say.second[: SECOND // 4])
    for event in read_to(vivad.ReplyDone, live):
        backend.handle(event)
    speak(say.second[SECOND // 4 :])
    assert voice.interrupted == 2
    # They hear the third question out.
    live.send_audio(silence(1))
    voice.finish()
    speak(silence(1), say.third)

    assert not of(vivad.Answer, rest(live))
    first, second, _void, third, _unanswered = backend.questions
    assert [(question, heard(answer)) for question, answer in backend.turns.values()] == [
        (first, ["half", "rest"]),
        (second, ["first", "second"]),
        (third, ["third"]),
    ]
    assert not backend.turns[0][1].startswith("네")


def test_the_example_runs_and_the_manual_shows_its_backend(server, say):
    command = [sys.executable, EXAMPLE, f"--server={server.grpc}", "--no-speech-ms=2000"]
    [line] = subprocess.check_output(command, input=say.first, timeout=300).splitlines()
    assert heard(json.loads(line)["answer"]) == ["first"]
    source = EXAMPLE.read_text("utf-8")
    backend = source[source.index("class Backend") : source.index("def listen")].strip()
    assert backend in (ROOT / "docs/interviews.md").read_text("utf-8")


def test_the_same_audio_gives_the_same_turns_however_it_is_cut(server, say):
    audio = say.half + silence(2) + say.rest + silence(1.5) + say.cough + silence(1) + say.first + silence(2)

    def turns(piece_bytes, **options):
        with interview(server.grpc, turn_detection=PATIENT, **options) as live:
            for start in range(0, len(audio), piece_bytes):
                live.send_audio(audio[start : start + piece_bytes])
            events = of(TURNS, rest(live))
        assert answers(events) == [(0, "", ["half", "rest"]), (0, "", ["half", "rest", "first"])]
        return [(e.end_s, e.transcript.text) if isinstance(e, vivad.Answer) else e for e in events]

    assert turns(len(audio)) == turns(1600, partials=True) == turns(7777)


def test_a_long_answer_is_settled_while_it_goes_on_and_stays_one_answer(live, say):
    live.send_audio(silence(0.6).join([say.second, say.third, say.first]) + silence(5))
    events = rest(live)
    assert answers(events) == [(0, "", ["second", "third", "first"])]
    assert kinds(events, vivad.Settled, vivad.SpeechStopped) == [vivad.Settled, vivad.SpeechStopped, vivad.Settled]


def test_soft_speech_that_gives_no_words_as_a_fragment_is_not_lost(serve, data, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    made = runpy.run_path(str(ROOT / "scripts/measure_turn_ends.py"))
    loud, soft = (made["clip"](f"ko_more/132_003_{number}.ogg") for number in ["1101", "0946"])
    loud, soft = loud[:69_120], soft[:78_400]
    audio = made["in_a_room"](loud, made["quiet"](0.5), made["under"](soft, loud, 14), made["quiet"](5))
    with interview(serve("[speech]\nmodel = 'openai/whisper-small'\nlanguage = 'ko'").grpc) as live:
        live.send_audio(made["pcm"](audio))
        transcript = of(vivad.Answer, rest(live))[-1].transcript
    assert "10억 달러 투자를" in transcript.text and not transcript.rejected


def test_a_reply_is_what_generate_gives_and_is_written_again_when_its_answer_reopens(connect, server, say):  # noqa: F811
    client = connect(server.grpc)
    with client.interview(sample_rate=16000, turn_detection=PATIENT) as live:
        live.reply("They said: ", after="\nAsk more.", **REPLY)
        live.put_question("only")
        live.send_audio(say.first + silence(2))
        before = read_to(ENDINGS, live)
        live.send_audio(say.second + silence(2))
        after = rest(live)
    assert answers(before + after) == [(0, "only", ["first"]), (0, "only", ["first", "second"])]
    assert kinds(after, *TURNS) == [vivad.Reopened, vivad.SpeechStarted, vivad.SpeechStopped, vivad.Answer]
    for events in (before, after):
        answer, *deltas, done = of((vivad.Answer, vivad.ReplyDelta, *ENDINGS), events)
        alone = client.generate(f"They said: {answer.transcript.text}\nAsk more.", **REPLY)
        assert "".join(delta.text for delta in deltas) == done.result.text == alone.text
        assert (done.answer_index, done.result.usage.prompt_tokens) == (0, alone.usage.prompt_tokens)


def test_a_reply_that_is_being_written_is_withdrawn_when_its_answer_reopens(live, say):
    live.reply("?", regex="[a-z]{1500}", max_tokens=3000, temperature=0)
    live.send_audio(say.first + silence(1.5) + say.second + silence(2))
    events = rest(live)
    again = events[events.index(of(vivad.Reopened, events)[0]) :]
    assert kinds(again, vivad.Answer, vivad.ReplyDelta, *ENDINGS) == [vivad.Answer, vivad.ReplyDelta, vivad.ReplyDone]
    assert "".join(delta.text for delta in of(vivad.ReplyDelta, again)) == again[-1].result.text


@pytest.mark.parametrize("spoken_s", [0.25, 3])
def test_a_question_that_is_put_after_the_person_went_on_is_void(spoken_s, connect, server, say):  # noqa: F811
    place = len(silence(spoken_s))
    with connect(server.grpc).interview(sample_rate=16000, turn_detection=PATIENT) as live:
        live.reply("?", regex="old")
        live.put_question("first")
        live.send_audio(say.first + silence(2) + say.second[:place])
        live.reply("?", regex="void")
        live.put_question("void", aloud=True)
        live.send_audio(say.second[place:] + silence(2))
        live.reply("?", regex="new")
        live.put_question("next", aloud=True)
        live.end_question()
        live.send_audio(say.third + silence(2))
        events = rest(live)
    assert answers(events) == [(0, "first", ["first"]), (0, "first", ["first", "second"]), (1, "next", ["third"])]
    assert {(done.answer_index, done.result.text) for done in of(vivad.ReplyDone, events)} == {(0, "old"), (1, "new")}
    assert of(vivad.ReplySkipped, events) == [vivad.ReplySkipped(1, "replaced")]


def test_a_question_ends_an_answer_with_words_and_only_renames_one_without(live, say):
    live.put_question("unanswered")
    live.send_audio(silence(1))
    live.put_question("cut short")
    live.send_audio(say.half + silence(1))
    live.put_question("next")
    live.send_audio(say.first + silence(2))
    events = rest(live)
    assert answers(events) == [(0, "cut short", ["half"]), (1, "next", ["first"])]
    assert [(a.end_reason, a.can_reopen) for a in of(vivad.Answer, events)] == [
        ("end_answer", False),
        ("silence", True),
    ]


def test_the_button_is_final_and_brings_no_second_answer(live, say):
    live.send_audio(say.first + silence(2))
    live.end_answer("late")
    live.send_audio(say.half)
    live.end_answer("pressed")
    live.send_audio(silence(1) + say.second + silence(2))
    events = rest(live)
    assert answers(events) == [(0, "", ["first"]), (1, "pressed", ["half"]), (2, "", ["second"])]
    assert not of(vivad.Reopened, events) and not of(vivad.Answer, events)[1].can_reopen


def test_a_cough_or_a_lone_yes_does_not_reopen_an_answer(live, say):
    live.send_audio(say.first + silence(2) + say.cough + silence(2) + say.yes + silence(2))
    live.put_question("next")
    events = rest(live)
    assert answers(events)[0] == (0, "", ["first"]) and len(of(vivad.SpeechStarted, events)) == 1
    assert not of(vivad.Reopened, events)


def test_a_lone_yes_is_background_under_a_question_and_an_answer_after_it(live, say):
    live.put_question("yes or no", aloud=True)
    live.send_audio(silence(1) + say.yes + silence(2))
    live.end_question()
    live.send_audio(silence(1) + say.yes + silence(2))
    events = rest(live)
    [started], [answer] = of(vivad.SpeechStarted, events), of(vivad.Answer, events)
    assert answer.transcript.text.strip(".") == background(answer).strip(".") == "네"
    assert started.time_s == pytest.approx(4 + length_s(say.yes), abs=0.3)
    assert answer.end_s == pytest.approx(5 + 2 * length_s(say.yes), abs=0.3)


def test_speech_is_announced_while_it_goes_on(live, say):
    live.put_question("interrupted", aloud=True)
    live.send_audio(silence(1) + say.first[: 3 * SECOND])
    [started] = of(TURNS, read_to(TURNS, live))
    assert isinstance(started, vivad.SpeechStarted) and started.time_s == pytest.approx(1, abs=0.3)


def test_no_speech_comes_once_for_each_question_and_leaves_the_answer_open(server, say):
    with interview(server.grpc, turn_detection=vivad.TurnDetection(no_speech_ms=3000)) as live:
        live.put_question("unanswered")
        live.send_audio(silence(0.5) + say.cough + silence(7.5 - length_s(say.cough)))
        live.put_question("again")
        live.send_audio(silence(4) + say.first + silence(5))
        events = rest(live)
    assert [event.time_s for event in of(vivad.NoSpeech, events)] == pytest.approx([3, 11], abs=0.1)
    assert answers(events) == [(0, "again", ["first"])]


@pytest.mark.parametrize("timer", [{"turn_detection": True}, {"end_silence_ms": 1000}], ids=min)
def test_the_clock_ends_an_answer_whose_audio_stops(timer, server, say):
    with interview(server.grpc, **timer) as live:
        live.reply("?", **REPLY)
        live.send_audio(say.first)
        events = read_to(ENDINGS, live)
    assert answers(events) == [(0, "", ["first"])] and isinstance(events[-1], vivad.ReplyDone)
    assert of(vivad.Answer, events)[0].end_reason == "audio_stopped"


def test_a_cough_does_not_use_up_the_reply_of_a_plain_timer(server, say):
    with interview(server.grpc, end_silence_ms=2000) as live:
        live.reply("?", **REPLY)
        live.send_audio(silence(0.5) + say.cough + silence(3.5) + say.first + silence(3))
        events = rest(live)
    [answer] = of(TURNS, events)
    assert (heard(answer.transcript.text), answer.end_reason, answer.can_reopen) == (["first"], "silence", False)
    assert answer.transcript.rejected[0].end_s < 2 and kinds(events, *ENDINGS) == [vivad.ReplyDone]


@pytest.mark.parametrize("timer", [{"turn_detection": PATIENT}, {"end_silence_ms": 1000}], ids=min)
def test_a_voice_far_under_the_speaker_holds_no_turn_and_is_listed_apart(timer, server, say):
    with interview(server.grpc, **timer) as live:
        live.send_audio(say.first + softer(say.stranger, 26) + silence(0.5) + say.second + silence(2))
        ended = of(vivad.Answer, rest(live))
    # Until a background has been heard, up to 0.6 s of faint voice may be the speaker's last word.
    assert 1 <= ended[0].end_s - length_s(say.first) <= 1.6
    final = {answer.answer_index: answer for answer in ended}.values()
    assert heard(" ".join(answer.transcript.text for answer in final)) == ["first", "second"]
    # The turn's end may cut the other voice within a word.
    assert "목적" in " ".join(map(background, final))


def test_a_far_voice_is_listed_with_the_words_that_follow_the_speaker_closely(live, say):
    live.send_audio(say.first + silence(1.5) + softer(say.stranger, 26) + silence(2))
    ended = of(vivad.Answer, rest(live))
    assert [heard(answer.transcript.text) for answer in ended] == [["first"], []]
    assert heard(background(ended[1])) == ["stranger"] and "목적" in background(ended[1])


def test_a_yes_just_before_the_question_does_not_pull_its_answer_back(live, say):
    live.put_question("first")
    live.send_audio(say.first + silence(2) + say.yes + silence(0.3))
    live.put_question("second")
    live.send_audio(silence(0.4) + say.second + silence(2))
    assert answers(rest(live)) == [(0, "first", ["first"]), (1, "second", ["second"])]


def test_a_speaker_who_leans_back_is_still_heard(live, say):
    live.send_audio(say.first + silence(0.5) + softer(say.second, 10) + silence(2))
    [answer] = of(vivad.Answer, rest(live))
    assert heard(answer.transcript.text) == ["first", "second"] and not answer.transcript.background


@pytest.mark.parametrize("moment", ["ended", "reopened", "ended again", "question put"])
def test_a_broken_stream_changes_no_turn(moment, server, say):
    def interrupt(now):
        if now == moment:
            relay.reset()

    with closing(Relay(server.grpc)) as relay, interview(relay.address) as live:
        live.reply("?", regex="one")
        live.put_question("first")
        live.send_audio(say.first + silence(2))
        events = read_to(ENDINGS, live)
        interrupt("ended")
        live.send_audio(silence(5) + say.second + silence(0.3))
        events += read_to(vivad.Reopened, live)
        interrupt("reopened")
        live.send_audio(silence(2))
        events += read_to(ENDINGS, live)
        interrupt("ended again")
        live.reply("?", regex="two")
        live.put_question("second", aloud=True)
        live.send_audio(silence(1) + say.yes + silence(1.5))
        live.end_question()
        live.send_audio(say.half + silence(0.3))
        events += read_to(vivad.SpeechStarted, live)
        interrupt("question put")
        live.send_audio(silence(2) + say.rest + silence(2))
        events += rest(live)
    assert answers(events) == [
        (0, "first", ["first"]),
        (0, "first", ["first", "second"]),
        (1, "second", ["half", "rest"]),
    ]
    assert [(done.answer_index, done.result.text) for done in of(ENDINGS, events)] == [
        (0, "one"),
        (0, "one"),
        (1, "two"),
    ]
    moments = of(TURNS[:-1], events)
    assert len(of(vivad.Reopened, events)) == 1 and len({(type(m), round(m.time_s, 1)) for m in moments}) == len(
        moments
    )
    assert background(of(vivad.Answer, events)[-1]).strip(".") == "네"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"turn_detection": vivad.TurnDetection(finished_ms=299)}, "finished_ms"),
        ({"turn_detection": vivad.TurnDetection(finished_ms=60_001)}, "finished_ms"),
        ({"turn_detection": vivad.TurnDetection(unfinished_ms=60_001)}, "unfinished_ms"),
        ({"turn_detection": vivad.TurnDetection(finished_ms=2000, unfinished_ms=1999)}, "unfinished_ms"),
        ({"turn_detection": True, "end_silence_ms": 1000}, "end_silence_ms"),
    ],
)
def test_invalid_waits_are_refused_by_name(options, named, server):
    with pytest.raises(vivad.InvalidRequestError, match=named), interview(server.grpc, **options):
        pass


def test_a_question_with_invalid_waits_ends_the_stream(live):
    live.put_question(turn_detection=vivad.TurnDetection(finished_ms=1))
    with pytest.raises(vivad.StreamBrokenError, match="INVALID_ARGUMENT.*finished_ms"):
        rest(live)
