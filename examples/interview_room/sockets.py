"""The two WebSockets. Views go down as JSON, and the applicant's recording comes up in numbered binary messages."""

import asyncio
import contextlib
import struct
from collections.abc import AsyncIterator, Callable

import views
from aiohttp import WSCloseCode, WSMsgType, web
from conversation import Input, Kind
from interviewer import Interviewer
from pydantic import ValidationError
from state import Choices, Room

# After these close codes a page does not connect again. static/socket.js has them too.
CLOSE_CODES = {"gone": 4404, "deleted": 4410}
# A page takes a longer silence for a dead socket.
HEARTBEAT_S = 3
# The kind, the message's number on its page, and the take. Frames have no number, as they may be lost.
HEADER = struct.Struct(">cII")
NUMBERED: dict[bytes, Kind] = {b"A": "audio", b"Q": "shown", b"S": "spoken", b"R": "read", b"E": "end"}
FRAMES: dict[bytes, Kind] = {b"F": "frame", b"M": "square"}
MAX_PAGES = 1000


@contextlib.asynccontextmanager
async def showing(socket: web.WebSocketResponse, room: Room, view: Callable[[], views.Json]) -> AsyncIterator[None]:
    """Sends the view whenever it differs. A slow page skips to the newest, so nothing queues up for it."""
    changed = asyncio.Event()

    async def show() -> None:
        clock = asyncio.get_running_loop().time
        shown, due = None, clock()
        with contextlib.suppress(ConnectionError):
            while not room.closed:
                changed.clear()
                current = view()
                # A change in the room need not be one in this view, so it does not put the heartbeat off.
                if current != shown or clock() >= due:
                    await socket.send_json(None if current == shown else current)
                    shown, due = current, clock() + HEARTBEAT_S
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout_at(due):
                        await changed.wait()
            await socket.close(code=CLOSE_CODES[room.closed])

    room.watchers.add(changed)
    task = asyncio.create_task(show())
    try:
        yield
    finally:
        room.watchers.discard(changed)
        if room.closed:
            await task
        task.cancel()


async def serve_recruiter(socket: web.WebSocketResponse, room: Room) -> None:
    async with showing(socket, room, lambda: views.for_recruiter(room)):
        async for _ in socket:
            pass


class Applicant:
    """The applicant's side of a room. It outlasts sockets and pages, and takes each numbered message once, in order."""

    def __init__(self, interviewer: Interviewer) -> None:
        self.interviewer = interviewer
        self.room = interviewer.room
        self.received: dict[str, int] = {}  # for each load of the page, the numbered messages taken from it
        self.page = ""  # the last of them, which alone may speak
        self.lock = asyncio.Lock()

    async def serve(self, socket: web.WebSocketResponse, page: str) -> None:
        async with self.lock:
            if page not in self.received:
                if len(self.received) >= MAX_PAGES:
                    del self.received[next(iter(self.received))]
                self.page, self.received[page] = page, 0
                await self.interviewer.change_page()
        self.room.changed()
        async with showing(socket, self.room, lambda: self.view(page)):
            async for message in socket:
                if page != self.page:
                    await socket.send_json(self.view(page))
                elif message.type == WSMsgType.TEXT and self.choose(message.data):
                    self.interviewer.start()
                elif message.type != WSMsgType.BINARY or not await self.receive(message.data, page):
                    await socket.close(code=WSCloseCode.PROTOCOL_ERROR)

    def view(self, page: str) -> views.Json:
        received = {"received": self.received.get(page, 0)}
        if page != self.page:
            return {"replaced": True} | received
        return views.for_applicant(self.room) | received | {"absence_s": self.interviewer.limits.absence_s}

    def choose(self, message: str) -> bool:
        """The applicant's choices come with each press of Start or Continue."""
        try:
            self.room.choices = Choices.model_validate_json(message)
        except ValidationError:
            return False
        return True

    async def receive(self, message: bytes, page: str) -> bool:
        """False if the message is malformed, or one before it is missing."""
        if len(message) < HEADER.size:
            return False
        kind, number, take = HEADER.unpack_from(message)
        data = message[HEADER.size :]
        if kind in FRAMES:
            await self.interviewer.accept(Input(FRAMES[kind], take, data))
            return True
        # A socket that its page has given up may still deliver what the next one sends again.
        async with self.lock:
            if kind not in NUMBERED or page != self.page or number > self.received[page]:
                return False
            if number == self.received[page]:
                await self.interviewer.accept(Input(NUMBERED[kind], take, data))
                self.received[page] += 1
                self.room.changed()
        return True
