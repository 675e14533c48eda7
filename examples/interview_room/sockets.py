"""The two WebSockets. Views go down as JSON, and the applicant's recording comes up in numbered binary messages."""

import asyncio
import contextlib
import struct
from collections.abc import AsyncIterator, Callable

import views
from aiohttp import WSCloseCode, WSMsgType, web
from interviewer import Input, Interviewer
from state import Room

# After this close code a page does not connect again. static/socket.js has it too.
NO_ROOM = 4404
# A page takes a longer silence for a dead socket.
HEARTBEAT_S = 3
# The kind, the message's number on its page, and the take. Frames have no number, as they may be lost.
HEADER = struct.Struct(">cII")
MAX_PAGES = 1000


@contextlib.asynccontextmanager
async def showing(socket: web.WebSocketResponse, room: Room, view: Callable[[], views.Json]) -> AsyncIterator[None]:
    """Sends the view whenever it differs. A slow page skips to the newest, so nothing queues up for it."""
    changed = asyncio.Event()

    async def show() -> None:
        shown = None
        with contextlib.suppress(ConnectionError):
            while not room.deleted:
                changed.clear()
                if (current := view()) != shown:
                    shown = current
                    await socket.send_json(current)
                try:
                    async with asyncio.timeout(HEARTBEAT_S):
                        await changed.wait()
                except TimeoutError:
                    await socket.send_json(None)
            await socket.close(code=NO_ROOM)

    room.watchers.add(changed)
    task = asyncio.create_task(show())
    try:
        yield
    finally:
        room.watchers.discard(changed)
        if room.deleted:
            await task
        task.cancel()


async def serve_recruiter(socket: web.WebSocketResponse, room: Room, delete: Callable[[], None]) -> None:
    async with showing(socket, room, lambda: views.for_recruiter(room)):
        async for message in socket:
            if message.data == "delete":
                delete()


class Applicant:
    """The applicant's side of a room. It outlasts sockets and pages, and takes each numbered message once, in order."""

    def __init__(self, interviewer: Interviewer) -> None:
        self.interviewer = interviewer
        self.room = interviewer.room
        self.pages: list[str] = []  # each load of the page; only the last may speak
        self.received = 0  # the numbered messages taken from that page
        self.lock = asyncio.Lock()

    async def serve(self, socket: web.WebSocketResponse, page: str) -> None:
        async with self.lock:
            if page not in self.pages:
                self.pages = [*self.pages[-MAX_PAGES:], page]
                self.received = 0
        self.room.changed()
        async with showing(socket, self.room, lambda: self.view(page)):
            async for message in socket:
                if page != self.pages[-1]:
                    await socket.send_json(self.view(page))
                elif message.data == "start":
                    self.interviewer.start()
                elif message.type != WSMsgType.BINARY or not await self.receive(message.data, page):
                    await socket.close(code=WSCloseCode.PROTOCOL_ERROR)

    def view(self, page: str) -> views.Json:
        if page != self.pages[-1]:
            return {"replaced": True}
        return views.for_applicant(self.room) | {"received": self.received}

    async def receive(self, message: bytes, page: str) -> bool:
        """False if the message is malformed, or one before it is missing."""
        if len(message) < HEADER.size:
            return False
        kind, number, take = HEADER.unpack_from(message)
        data = message[HEADER.size :]
        if kind == b"F":
            await self.interviewer.accept(Input("frame", take, data))
            return True
        # A socket that its page has given up may still deliver what the next one sends again.
        async with self.lock:
            if kind not in (b"A", b"E") or page != self.pages[-1] or number > self.received:
                return False
            if number == self.received:
                await self.interviewer.accept(Input("audio" if kind == b"A" else "end", take, data))
                self.received += 1
                self.room.changed()
        return True
