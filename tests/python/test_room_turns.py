"""The room's turns against scripted events, in orders that a real server gives only by chance."""

import asyncio
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest
import vivad
from test_room_rig import NO_FRAMES, room_module

conversation, marks, prompts, recital, state, views = map(
    room_module, ["conversation", "marks", "prompts", "recital", "state", "views"]
)
SENTENCES = [
    (language, f"{sentence.strip()}.")
    for language, script in prompts.SCRIPTS.items()
    for sentence in (script.instructions + script.ask_next).split(".")[:-1]
]


def answer(index, text, reason="silence"):
    segments = (vivad.Segment(text, 0, 1, 0, ()),) if text else ()
    transcript = vivad.Transcript(text, "en", segments, 1, None, None)
    return vivad.Answer(index, "", transcript, NO_FRAMES, 0, reason, 1, can_reopen=reason == "silence")


def done(index, text):
    return vivad.ReplyDone(index, SimpleNamespace(text=text))


class Talk:
    """A hands-free room whose first question has been put."""

    def __init__(self, questions=3, language="en"):
        self.room = state.Room("A", language, questions, True, [state.Turn("First?")], 0)
        self.live = AsyncMock(finish=Mock())
        client = Mock(generate=AsyncMock(return_value=SimpleNamespace(text="Generated?")))
        self.conversation = conversation.Conversation(client, self.live, self.room, Mock())
        asyncio.run(self.conversation.begin())
        self.show()

    def page(self, kind, data=b""):
        asyncio.run(self.conversation.take(conversation.Input(kind, 0, data)))

    def show(self):
        self.page("shown", b"%d" % self.room.offer.serial)

    def vivad(self, *events):
        for event in events:
            asyncio.run(self.conversation.follow(event))

    def record(self):
        return [(turn.question, turn.text) for turn in self.room.turns]


@pytest.mark.parametrize("was_put", [False, True])
def test_an_answer_that_reopens_withdraws_the_next_question(was_put):
    talk = Talk()
    talk.vivad(answer(0, "One."), done(0, "Early?"))
    early = b"%d" % talk.room.offer.serial
    if was_put:
        talk.show()
    talk.vivad(vivad.Reopened(0, 2), vivad.Partial(0, "Two"))
    talk.page("shown", early)
    assert talk.record() == [("First?", "One. Two")] and not talk.room.offer
    talk.vivad(answer(0, "One. Two."), done(0, "Late?"))
    talk.show()
    talk.vivad(vivad.ReplySkipped(1, "replaced"), answer(1, "Three."), done(1, "Last?"))
    assert talk.record() == [("First?", "One. Two."), ("Late?", "Three.")]
    assert talk.room.offer.turn.question == "Last?"
    assert "One. Two." in talk.live.reply.call_args.args[0][2]["content"]


def test_a_withdrawn_question_that_stood_for_vivad_gets_its_words():
    talk = Talk()
    talk.vivad(answer(0, "One."), done(0, "Early?"))
    talk.show()
    talk.vivad(vivad.Reopened(0, 2), answer(0, "One. Two."), answer(1, "Three."), done(0, "Late?"))
    assert talk.record() == [("First?", "One. Two."), ("Early?", "Three.")] and not talk.room.offer


def test_words_under_an_index_that_no_question_opened_are_kept():
    talk = Talk()
    talk.vivad(answer(0, "One.", "end_answer"), answer(1, "Two."))
    assert talk.record() == [("First?", "One. Two.")] and talk.room.offer.turn.question == "Generated?"


def test_finish_under_a_question_that_proves_void_ends_the_answer_before():
    talk = Talk()
    talk.vivad(answer(0, "One."), done(0, "Early?"))
    talk.show()
    talk.page("end")
    talk.vivad(vivad.Reopened(0, 2), answer(0, "One. Two.", "end_answer"), done(0, "Late?"))
    talk.show()
    assert talk.record() == [("First?", "One. Two."), ("Late?", "")] and talk.live.end_answer.call_count == 1


def test_a_question_that_follows_finish_stands():
    talk = Talk()
    talk.vivad(answer(0, "One."))
    talk.page("end")
    talk.vivad(done(0, "Next?"))
    talk.show()
    talk.vivad(vivad.Reopened(0, 2), answer(0, "One. Two.", "end_answer"), done(0, "Late?"), answer(1, "Three."))
    assert talk.record() == [("First?", "One. Two."), ("Next?", "Three.")]


def test_a_question_is_shown_as_it_is_written_only_after_finish():
    talk = Talk()
    talk.vivad(answer(0, "One."), vivad.ReplyDelta(0, "Why 3", ""))
    assert views.for_applicant(talk.room)["draft"] == ""
    talk.page("end")
    assert views.for_applicant(talk.room)["draft"] == "Why 3"
    talk.vivad(vivad.ReplyDelta(0, " or 4", ""))
    assert views.for_applicant(talk.room)["draft"] == "Why 3 or 4"


def test_the_last_answer_can_reopen_until_the_page_has_stopped():
    talk = Talk(questions=1)
    talk.vivad(answer(0, "One."))
    assert talk.room.is_closing and not talk.live.finish.called
    talk.vivad(vivad.Reopened(0, 2))
    assert not talk.room.is_closing
    talk.vivad(answer(0, "One. Two."))
    talk.page("end")
    assert talk.live.finish.called and not talk.live.reply.called


def test_silence_is_pointed_out_and_an_empty_answer_gets_the_same_question():
    talk = Talk()
    talk.vivad(vivad.NoSpeech(0, 10))
    assert talk.room.heard_nothing and not talk.room.is_closing
    talk.page("end")
    talk.vivad(answer(0, "", "end_answer"), vivad.ReplySkipped(0, "empty_answer"))
    talk.show()
    talk.vivad(answer(1, "One."))
    assert talk.record() == [("First?", "One.")] and talk.live.reply.call_count == 2


def test_an_interrupted_answer_needs_nothing_added():
    talk = Talk()
    talk.vivad(vivad.Partial(0, "One"))
    talk.room.turns[0].keep()
    talk.vivad(vivad.NoSpeech(0, 10))
    assert talk.room.is_closing
    talk.page("end")
    talk.vivad(answer(0, "", "end_answer"), vivad.ReplySkipped(0, "empty_answer"))
    assert talk.record() == [("First?", "One")] and talk.room.offer.turn.question == "Generated?"


def test_a_reply_that_failed_early_gives_a_fixed_question_each_time_its_answer_ends():
    talk = Talk()
    talk.vivad(vivad.ReplyFailed(0, vivad.InvalidRequestError("too long")))
    assert not talk.room.offer
    talk.vivad(answer(0, "One."), vivad.Reopened(0, 2), answer(0, "One. Two."))
    assert talk.room.offer.turn.problems == [state.Problem("noQuestion", "too long")]


@pytest.mark.parametrize(("language", "sentence"), SENTENCES)
def test_no_part_of_a_recited_sentence_is_shown(language, sentence):
    for recited in (sentence, sentence.upper().replace(" ", "  ").rstrip(".")):
        talk = Talk(language=language)
        talk.page("end")
        talk.vivad(answer(0, "One.", "end_answer"))
        for character in f"7: {recited}":
            talk.vivad(vivad.ReplyDelta(0, character, ""))
            assert "7: ".startswith(views.for_applicant(talk.room)["draft"])
        talk.vivad(done(0, f"7: {recited}"))
        assert talk.room.offer.turn.question == prompts.SCRIPTS[language].spare_question


def test_a_long_run_is_a_recital_and_an_ordinary_question_is_not():
    ordinary = "이력서와 직전 답변이 다른 이유는 무엇인가요? Does your last answer match the résumé?"
    for script in prompts.SCRIPTS.values():
        assert recital.recites(script, f"Sure: {script.instructions[10:42]}")
        assert not recital.recites(script, script.first_question + script.spare_question + ordinary)


def test_marks_are_asked_for_again_after_a_loss_and_not_after_a_refusal():
    def marked(*outcomes):
        turn = state.Turn("First?", answer=answer(0, "One."))
        room = state.Room("A", "en", 1, True, [turn], 0)
        asyncio.run(marks.Marker(Mock(generate=AsyncMock(side_effect=outcomes)), room).make(turn))
        return turn.citations, turn.problems

    assert marked(vivad.UnavailableError("gone"), SimpleNamespace(citations=("mark",))) == (("mark",), [])
    assert marked(vivad.InvalidRequestError("too long")) == ((), [state.Problem("noMarks", "too long")])
