"""Conducts one room's interview. Every call to vivad is here."""

import asyncio
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Literal

import prompts
import vivad
from state import Room, Turn

# An absent applicant gives up the stream after this long. It is below vivad's `limits.idle_seconds`.
ABSENCE_S = 120


@dataclass(frozen=True)
class Input:
    kind: Literal["audio", "frame", "end"]
    take: int
    data: bytes


class Interrupted(Exception):
    """The interview cannot go on in this stream."""


class Interviewer:
    def __init__(self, client: vivad.AsyncClient, room: Room) -> None:
        self.client = client
        self.room = room
        self.script = prompts.SCRIPTS[room.language]
        # When it is full, the applicant's socket is not read, and the page keeps the audio.
        self.inputs: asyncio.Queue[Input] = asyncio.Queue(64)
        self.tasks: set[asyncio.Task[None]] = set()
        # A reply can fail before its answer ends, as when the prompt is too long.
        self.early_failure: vivad.ReplyFailed | None = None

    def start(self) -> None:
        """Begins the interview, or goes on with a paused one."""
        if self.room.phase in ("waiting", "paused") and not self.room.deleted:
            self.room.phase = "connecting"
            self.room.problem = ""
            self.room.changed()
            self.spawn(self.run())

    def stop(self) -> None:
        for task in self.tasks:
            task.cancel()

    def spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    def wants(self, given: Input) -> bool:
        return self.room.phase == "answering" and given.take == self.room.take

    async def accept(self, given: Input) -> None:
        if self.wants(given) and not (given.kind == "frame" and self.inputs.full()):
            await self.inputs.put(given)

    async def run(self) -> None:
        room = self.room
        try:
            # A button ends each answer, so silence must not.
            async with (
                self.client.interview(language=room.language, partials=True) as live,
                asyncio.TaskGroup() as group,
            ):
                room.vision_model = live.vision.model if live.vision else ""
                sender = group.create_task(self.send_inputs(live))
                await self.converse(live)
                sender.cancel()
            room.phase = "done"
        except* (vivad.VivadError, Interrupted) as failures:
            # The client could reach no replica, or the applicant left. The open question is put again.
            room.phase = "paused"
            room.problem = str(failures.exceptions[0])
        finally:
            while not self.inputs.empty():
                self.inputs.get_nowait()
            room.changed()

    async def send_inputs(self, live: vivad.AsyncInterview) -> None:
        while True:
            try:
                async with asyncio.timeout(ABSENCE_S):
                    given = await self.inputs.get()
            except TimeoutError:
                raise Interrupted(f"nothing came from the applicant for {ABSENCE_S} s") from None
            if not self.wants(given):
                continue
            if given.kind == "audio":
                await live.send_audio(given.data)
            elif given.kind == "frame" and live.vision:
                await live.send_frame(given.data)
            elif given.kind == "end":
                self.room.phase = "asking"
                self.room.changed()
                await live.end_answer()

    async def converse(self, live: vivad.AsyncInterview) -> None:
        room = self.room
        while True:
            turn = room.turns[-1]
            is_last = len(room.turns) == room.questions
            await self.begin_answer(live, turn, is_last)
            answer = await self.hear(live, turn)
            turn.rejected_s += sum(sound.end_s - sound.start_s for sound in answer.transcript.rejected)
            room.heard_nothing = not answer.transcript.text
            if room.heard_nothing:
                continue
            turn.answer = answer
            try:
                if is_last:
                    return
                room.turns.append(Turn())
                room.changed()
                await self.ask(live, room.turns[-1], answer.answer_index)
            finally:
                # Only now, so that it does not delay the question that the applicant is waiting for.
                if not room.deleted:
                    self.spawn(self.mark(turn))

    async def begin_answer(self, live: vivad.AsyncInterview, turn: Turn, is_last: bool) -> None:
        room = self.room
        turn.question = turn.question or self.script.spare_question
        turn.settled.clear()
        turn.partial = ""
        self.early_failure = None
        if not is_last:
            # vivad reads this prompt while the applicant speaks.
            chat = prompts.question_chat(self.script, room.resume, [(each.question, each.text) for each in room.turns])
            await live.reply(chat, after=self.script.ask_next, max_tokens=120, stop="\n\n", cache_salt=room.cache_salt)
        room.take += 1
        room.phase = "answering"
        room.changed()

    async def hear(self, live: vivad.AsyncInterview, turn: Turn) -> vivad.Answer:
        """Keeps the captions up to date until the answer ends."""
        async for event in live:
            match event:
                case vivad.Partial(text=text):
                    turn.partial = text
                case vivad.Settled(segment=segment):
                    turn.settled.append(segment.text)
                    turn.partial = ""
                case vivad.ReplyFailed():
                    self.early_failure = event
                case vivad.Answer(end_reason="end_answer"):
                    return event
                case vivad.Answer():
                    break
            self.room.changed()
        raise Interrupted("vivad ended the answer")

    async def ask(self, live: vivad.AsyncInterview, turn: Turn, answer_index: int) -> None:
        """Streams the reply to that answer into the turn's question. If there is none, the question stays empty."""
        if self.early_failure and self.early_failure.answer_index == answer_index:
            turn.problem = str(self.early_failure.error)
            return
        try:
            async for event in live:
                if event.answer_index != answer_index:
                    continue
                match event:
                    case vivad.ReplyDelta(text=text):
                        if prompts.recites(self.script, turn.question + text):
                            turn.problem = "the model recited its instructions"
                            await live.cancel_reply()
                            break
                        turn.question += text
                    case vivad.ReplyRestarted():
                        turn.question = ""
                    case vivad.ReplyDone():
                        turn.question = turn.question.strip()
                        return
                    case vivad.ReplyFailed(error=error):
                        turn.problem = str(error)
                        break
                    case vivad.ReplySkipped():
                        break
                self.room.changed()
        except BaseException:
            turn.question = ""
            raise
        turn.question = ""

    async def mark(self, turn: Turn) -> None:
        room = self.room
        try:
            reply = await self.client.generate(
                prompts.marks_prompt(self.script, room.resume, turn.text),
                schema=prompts.Pairs,
                sources={"answer": turn.text, "resume": room.resume},
                temperature=0,
                cache_salt=room.cache_salt,
                background=True,
            )
            turn.citations = reply.citations
        except vivad.VivadError as error:
            turn.citations = ()
            turn.problem = f"no marks: {error}"
        room.changed()
