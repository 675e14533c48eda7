"""Takes turns on one stream: what the page sends goes to vivad, and vivad's events move the room on."""

import time
from dataclasses import dataclass
from typing import Literal

import prompts
import recital
import vivad
from marks import Marker
from state import Offer, Problem, Room, Turn

# No question follows the last answer, so nothing could reopen it. It gets longer pauses instead.
LAST_WAITS = vivad.TurnDetection(finished_ms=4000, unfinished_ms=6000)
WHOLE = ("end_answer", "silence", "audio_stopped")
MAX_QUESTION_TOKENS = 120

# The page says "shown" or "spoken" as it puts a question, with the offer's serial, and "read" when its voice stops.
# A "frame" is the camera's whole picture, and a "square" is its middle.
Kind = Literal["audio", "frame", "square", "shown", "spoken", "read", "end"]
Heard = vivad.Partial | vivad.Settled | vivad.Frame | vivad.Answer
Moment = vivad.SpeechStarted | vivad.SpeechStopped | vivad.Reopened | vivad.NoSpeech
Written = vivad.ReplyDelta | vivad.ReplyDone | vivad.ReplyFailed | vivad.ReplySkipped | vivad.ReplyRestarted
Event = Heard | Moment | Written


@dataclass(frozen=True)
class Input:
    kind: Kind
    take: int
    data: bytes = b""


class Conversation:
    """`take` and `follow` run in two tasks, so each changes the room before it awaits anything."""

    def __init__(self, client: vivad.AsyncClient, live: vivad.AsyncInterview, room: Room, marker: Marker) -> None:
        self.client = client
        self.live = live
        self.room = room
        self.marker = marker
        self.script = prompts.SCRIPTS[room.language]
        self.turns: dict[int, Turn] = {}  # by vivad's answer index
        self.index = -1  # of the answer to the question that was put last
        self.reply = ""  # to that answer
        self.delivered = -1  # the index of the latest Answer
        self.replied: set[int] = set()  # the answers that a reply was asked for
        self.failures: dict[int, Problem] = {}  # a reply can fail before its answer ends
        self.withdrawn: Turn | None = None
        self.is_reading = False
        self.heard_at = time.monotonic()

    @property
    def turn(self) -> Turn:
        return self.room.turns[-1]

    @property
    def is_last(self) -> bool:
        return len(self.room.turns) == self.room.questions

    @property
    def wants_question(self) -> bool:
        answer = self.turn.answer
        return bool(answer and answer.end_reason in WHOLE and not self.is_last and not self.room.offer)

    async def begin(self) -> None:
        self.room.phase = "asking"
        if self.turn.is_final:
            await self.ask_without_reply()
        else:
            self.offer(self.turn)
        self.room.changed()

    async def take(self, given: Input) -> None:
        room = self.room
        match given.kind:
            case "audio" if room.phase == "answering":
                await self.live.send_audio(given.data)
            case "frame" if room.phase == "answering" and room.finds_faces:
                await self.live.send_frame(given.data, find_face=True)
            case "square" if room.phase == "answering" and self.live.vision:
                await self.live.send_frame(given.data)
            case "shown" | "spoken" if room.offer and given.data == b"%d" % room.offer.serial:
                await self.put(room.offer, aloud=given.kind == "spoken")
            case "read" if self.is_reading:
                self.is_reading = False
                await self.live.end_question()
            case "end" if room.phase == "answering":
                room.phase, room.is_closing, self.turn.is_final, self.is_reading = "asking", False, True, False
                room.changed()
                await self.live.end_answer()
                self.finish_if_over()

    async def follow(self, event: Event) -> None:
        room = self.room
        if event.answer_index > self.index and has_words(event):
            self.catch_up(event.answer_index)
        if isinstance(event, vivad.Answer):
            self.delivered = event.answer_index
        turn = self.turns.get(event.answer_index)
        is_open = event.answer_index == self.index
        match event:
            case vivad.SpeechStarted() | vivad.SpeechStopped():
                room.is_speaking = isinstance(event, vivad.SpeechStarted)
            case vivad.Frame(error=str()):
                # The stream may have resumed on a replica with no face detector. Squares need none.
                room.finds_faces = False
            case vivad.ReplyFailed(error=error):
                self.failures[event.answer_index] = Problem.of("noQuestion", error)
                if is_open and self.wants_question:
                    self.ask("", self.failures[self.index])
            case vivad.Partial(text=text) if turn and not turn.answer:
                turn.partial = text
            case vivad.Settled(segment=segment) if turn and not turn.answer:
                turn.settle(segment)
            case vivad.NoSpeech() if is_open:
                # After an interruption, the applicant may have nothing to add.
                room.is_closing, room.heard_nothing = bool(self.turn.text), not self.turn.text
            case vivad.Reopened() if turn:
                self.reopen(turn, event.answer_index)
            case vivad.Answer() if turn:
                turn.answer, room.is_speaking = event, False
                if turn is not self.turn:
                    self.marker.mark(turn)
                elif event.end_reason in WHOLE:
                    await self.answered(event)
            case _ if is_open and self.wants_question:
                self.write(event)
        if has_words(event):
            self.heard_at = time.monotonic()
            if not isinstance(event, vivad.Answer) and not self.turn.answer:
                room.is_closing = False
        room.changed()

    def offer(self, turn: Turn) -> None:
        room = self.room
        room.offers += 1
        room.offer = Offer(room.offers, len(room.turns) + (turn is not self.turn), turn)
        room.draft = ""

    def open(self, turn: Turn, index: int) -> None:
        """Gives that answer of vivad's to this turn."""
        room = self.room
        if turn is not self.turn:
            self.marker.mark(self.turn)
            room.turns.append(turn)
            room.heard_nothing = False
        self.index, self.turns[index] = index, turn
        self.reply, self.withdrawn = "", None
        room.offer, room.draft, room.is_closing = None, "", False

    def catch_up(self, index: int) -> None:
        """vivad runs behind the page, and an answer that reopened can end again before vivad gets to the question.

        That question then stands for vivad, though it was withdrawn here. Its words must still have a turn.
        """
        if not self.withdrawn:
            self.turn.keep()
        self.open(self.withdrawn or self.turn, index)

    async def put(self, offer: Offer, aloud: bool) -> None:
        room = self.room
        self.open(offer.turn, max(self.index, self.delivered) + 1)
        self.failures.pop(self.index, None)
        offer.turn.serial, room.phase, self.is_reading = offer.serial, "answering", aloud and room.hands_free
        room.changed()
        waits, chat = LAST_WAITS if self.is_last else None, None if self.is_last else self.chat()
        if chat:
            self.replied.add(self.index)
            # vivad reads this prompt while the applicant speaks.
            await self.live.reply(
                chat,
                after=self.script.ask_next,
                max_tokens=MAX_QUESTION_TOKENS,
                stop="\n\n",
                cache_salt=room.cache_salt,
            )
        if room.hands_free:
            await self.live.put_question(str(offer.serial), aloud=aloud, turn_detection=waits)

    def reopen(self, turn: Turn, index: int) -> None:
        room = self.room
        turn.reopen()
        self.marker.unmark(turn)
        if turn.is_final and (room.offer or turn is not self.turn):
            return  # Finish came before the next question, so no word of this answer can land under it.
        if turn is not self.turn:
            self.withdrawn = room.turns.pop()
            self.withdrawn.settled, self.withdrawn.partial = [], ""
            turn.is_final = self.withdrawn.is_final
        self.turns.pop(index + 1, None)
        self.index, self.reply = index, ""
        room.offer, room.draft, room.is_closing, room.heard_nothing = None, "", False, False

    async def answered(self, answer: vivad.Answer) -> None:
        room = self.room
        room.heard_nothing = not self.turn.text
        if room.heard_nothing:
            self.turn.keep()
            self.offer(self.turn)
        elif self.is_last:
            room.is_closing = not self.turn.is_final
            self.finish_if_over()
        elif room.offer:
            return
        elif not answer.transcript.text or self.index not in self.replied:
            await self.ask_without_reply()
        elif failure := self.failures.get(self.index):
            self.ask("", failure)

    def finish_if_over(self) -> None:
        # `end_answer` brings no event if the answer had ended, so only the stream's end shows that no word is to come.
        if self.is_last and self.turn.is_final and self.turn.answer:
            self.live.finish()

    def write(self, event: Event) -> None:
        match event:
            case vivad.ReplyDelta(text=text):
                self.reply += text
                if recital.recites(self.script, self.reply):
                    self.ask(self.reply)
                else:
                    self.room.draft = recital.safe_start(self.script, self.reply)
            case vivad.ReplyRestarted():
                self.reply = self.room.draft = ""
            case vivad.ReplyDone(result=result):
                self.ask(result.text)
            case vivad.ReplySkipped(reason=reason) if reason != "replaced":
                self.ask("")

    def ask(self, question: str, problem: Problem | None = None) -> None:
        if recital.recites(self.script, question):
            question, problem = "", Problem("recited")
        self.offer(Turn(question.strip() or self.script.spare_question, problems=[problem] if problem else []))

    async def ask_without_reply(self) -> None:
        """For an answer that vivad writes no reply to, such as one that an earlier stream heard all of."""
        self.room.changed()
        chat = self.chat()
        chat[-1]["content"] = chat[-1]["content"].rstrip() + self.script.ask_next
        try:
            written = await self.client.generate(
                chat, max_tokens=MAX_QUESTION_TOKENS, stop="\n\n", cache_salt=self.room.cache_salt
            )
            self.ask(written.text)
        except vivad.VivadError as error:
            self.ask("", Problem.of("noQuestion", error))

    def chat(self) -> list[vivad.Message]:
        turns = [(turn.question, turn.text) for turn in self.room.turns]
        return prompts.question_chat(self.script, self.room.resume, turns)


def has_words(event: Event) -> bool:
    match event:
        case vivad.Partial(text=text) | vivad.Settled(segment=vivad.Segment(text=text)):
            return bool(text)
        case vivad.Answer(transcript=transcript):
            return bool(transcript.text)
    return isinstance(event, vivad.SpeechStarted)
