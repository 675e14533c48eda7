"""Finds the sentences of an answer and of the résumé that are on one subject."""

import asyncio

import prompts
import vivad
from state import REFUSALS, Problem, Room, Turn

MAX_DELAY_S = 15


class Marker:
    def __init__(self, client: vivad.AsyncClient, room: Room) -> None:
        self.client = client
        self.room = room
        self.tasks: dict[Turn, asyncio.Task[None]] = {}

    def mark(self, turn: Turn) -> None:
        if turn.answer and turn not in self.tasks:
            self.tasks[turn] = asyncio.create_task(self.make(turn))

    def unmark(self, turn: Turn) -> None:
        """For an answer whose text is about to change."""
        if task := self.tasks.pop(turn, None):
            task.cancel()
        turn.citations = None
        turn.problems = [problem for problem in turn.problems if problem.kind != "noMarks"]

    def stop(self) -> None:
        for task in self.tasks.values():
            task.cancel()

    async def make(self, turn: Turn) -> None:
        """Tries until vivad gives the marks or refuses them, however long it is away."""
        room = self.room
        delay_s = 1
        while turn.citations is None:
            try:
                reply = await self.client.generate(
                    prompts.marks_prompt(prompts.SCRIPTS[room.language], room.resume, turn.text),
                    schema=prompts.Pairs,
                    sources={"answer": turn.text, "resume": room.resume},
                    temperature=0,
                    cache_salt=room.cache_salt,
                    background=True,
                )
                turn.citations = reply.citations
            except REFUSALS as error:
                turn.citations = ()
                turn.problems.append(Problem.of("noMarks", error))
            except vivad.VivadError:
                await asyncio.sleep(delay_s)
                delay_s = min(2 * delay_s, MAX_DELAY_S)
        room.changed()
