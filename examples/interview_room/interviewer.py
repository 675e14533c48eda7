"""Opens a room's stream to vivad, and pauses the room when the stream cannot go on."""

import asyncio
import time
from dataclasses import dataclass

import vivad
from conversation import WHOLE, Conversation, Input
from marks import Marker
from state import REFUSALS, Cause, Problem, Room

# A page that records nothing but silence gives up its stream after this long, so that its room can expire.
IDLE_S = 15 * 60
# After an interview stops, there is this long to save its record, or the room's whole life if that is shorter.
SAVING_S = 30 * 60


@dataclass(frozen=True)
class Limits:
    life_s: float
    absence_s: float  # how long the stream waits for a page that sends nothing


class Interviewer:
    def __init__(self, client: vivad.AsyncClient, room: Room, limits: Limits) -> None:
        self.client = client
        self.room = room
        self.limits = limits
        self.marker = Marker(client, room)
        # When it is full, the applicant's socket is not read, and the page keeps the audio.
        self.inputs: asyncio.Queue[Input] = asyncio.Queue(64)
        self.task: asyncio.Task[None] | None = None

    def start(self) -> None:
        """Begins the interview, or goes on with a paused one."""
        if self.room.phase in ("waiting", "paused") and not self.room.closed:
            self.room.phase = "connecting"
            self.room.problem = None
            self.room.changed()
            self.task = asyncio.create_task(self.run())

    def stop(self) -> None:
        self.marker.stop()
        if self.task:
            self.task.cancel()

    async def accept(self, given: Input) -> None:
        is_wanted = self.room.phase in ("answering", "asking") and given.take == self.room.take
        if is_wanted and not (given.kind in ("frame", "square") and self.inputs.full()):
            await self.inputs.put(given)

    async def change_page(self) -> None:
        """The page before may have had audio that it never sent, and its voice has stopped."""
        if self.room.phase == "answering":
            self.room.turns[-1].note_gap("reloaded")
            await self.accept(Input("read", self.room.take))

    async def run(self) -> None:
        room = self.room
        try:
            async with self.client.interview(
                language=room.language, partials=True, turn_detection=room.hands_free
            ) as live:
                room.take += 1
                room.vision_model = live.vision.model if live.vision else ""
                room.finds_faces = bool(live.vision and live.faces)
                problem = await self.converse(Conversation(self.client, live, room, self.marker))
            self.conclude(problem)
        except vivad.BusyError:
            room.problem = Problem("full")
        except REFUSALS as error:
            room.problem = Problem.of("misconfigured", error)
        except vivad.VivadError:
            room.problem = Problem("unavailable")
        finally:
            if room.phase != "done":
                room.phase = "paused"
            room.offer, room.draft = None, ""
            room.is_closing = room.is_speaking = room.heard_nothing = False
            room.expires_at = max(room.expires_at, time.time() + min(SAVING_S, self.limits.life_s))
            while not self.inputs.empty():
                self.inputs.get_nowait()
            room.changed()

    async def converse(self, conversation: Conversation) -> Problem:
        """Follows the stream to its end. Gives the reason, in case the interview is not over."""
        await conversation.begin()
        sender = asyncio.create_task(self.send_inputs(conversation))
        try:
            async for event in conversation.live:
                await conversation.follow(event)
        except vivad.VivadError as error:
            if error.code in ("INVALID_ARGUMENT", "OUT_OF_RANGE", "FAILED_PRECONDITION"):
                return Problem("rejected", str(error))
        finally:
            cause = sender.result() if sender.done() and not sender.cancelled() else "interrupted"
            sender.cancel()
        return Problem(cause)

    async def send_inputs(self, conversation: Conversation) -> Cause:
        """A failure here must not stop the reading, because a stopping server still delivers the open answer."""
        try:
            while time.monotonic() - conversation.heard_at < IDLE_S:
                async with asyncio.timeout(self.limits.absence_s):
                    given = await self.inputs.get()
                if given.take == self.room.take:
                    await conversation.take(given)
            return "idle"
        except TimeoutError:
            return "absent"
        except vivad.VivadError:
            return "interrupted"
        finally:
            conversation.live.finish()

    def conclude(self, problem: Problem) -> None:
        room = self.room
        turn = room.turns[-1]
        if turn.is_final and turn.answer and turn.answer.end_reason in WHOLE:
            self.marker.mark(turn)
            if len(room.turns) == room.questions:
                room.phase = "done"
                return
        else:
            turn.keep()
            turn.note_gap(problem.kind)
        room.problem = problem
