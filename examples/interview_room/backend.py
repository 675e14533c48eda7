"""The HTTP routes, and who may use them.

Each link holds its key in the fragment, which a browser puts in no request. So no proxy's log can have a key.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Annotated, Literal

import prompts
import sockets
import views
import vivad
from aiohttp import web
from interviewer import Interviewer, Limits
from pydantic import BaseModel, Field, StringConstraints, ValidationError
from state import Room, Turn

HERE = Path(__file__).parent
SAMPLES = {"en": HERE / "resume.txt", "ko": HERE.parent / "data/resume.txt"}
MAX_ROOMS = 64
SWEEP_S = 1
HELLO_S = 10
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


class NewRoom(BaseModel):
    resume: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=10_000)]
    language: Literal["en", "ko"]
    questions: int = Field(ge=1, le=10)
    hands_free: bool = True


class Hello(BaseModel):
    """A socket's first message."""

    key: str
    page: str = Field(max_length=64)


def file(path: Path) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
    async def send(request: web.Request) -> web.StreamResponse:
        return web.FileResponse(path)

    return send


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(HEADERS)


def bearer(request: web.Request) -> str:
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


class Backend:
    def __init__(self, client: vivad.AsyncClient, origin: str, lobby_key: str, limits: Limits) -> None:
        self.client = client
        self.origin = origin
        self.lobby_key = lobby_key
        self.limits = limits
        self.by_applicant_key: dict[str, sockets.Applicant] = {}
        self.by_recruiter_key: dict[str, Room] = {}

    def application(self) -> web.Application:
        application = web.Application()
        application.on_response_prepare.append(add_headers)
        application.on_shutdown.append(self.close_all)
        application.cleanup_ctx.append(self.sweeping)
        application.add_routes(
            [
                web.get("/", file(HERE / "static/lobby.html")),
                web.get("/applicant", file(HERE / "static/applicant.html")),
                web.get("/recruiter", file(HERE / "static/recruiter.html")),
                *(web.get(f"/samples/{language}", file(path)) for language, path in SAMPLES.items()),
                web.static("/static", HERE / "static"),
                web.get("/rooms", self.list_rooms),
                web.post("/rooms", self.create),
                web.delete("/room", self.delete),
                web.get("/{role:applicant|recruiter}/socket", self.connect),
            ]
        )
        return application

    def check_lobby_key(self, request: web.Request) -> None:
        key = bearer(request)
        if not (key.isascii() and secrets.compare_digest(key, self.lobby_key)):
            raise web.HTTPForbidden(text="Open the whole link that the backend printed when it started.")

    async def list_rooms(self, request: web.Request) -> web.Response:
        self.check_lobby_key(request)
        return web.json_response([views.for_lobby(room) for room in self.by_recruiter_key.values()])

    async def create(self, request: web.Request) -> web.Response:
        self.check_lobby_key(request)
        try:
            new = NewRoom.model_validate_json(await request.read())
        except ValidationError:
            raise web.HTTPBadRequest(text="Give a résumé of up to 10,000 characters, and 1 to 10 questions.") from None
        if len(self.by_recruiter_key) >= MAX_ROOMS:
            raise web.HTTPTooManyRequests(text=f"{MAX_ROOMS} rooms are open. Delete one first.")
        first = Turn(prompts.SCRIPTS[new.language].first_question)
        room = Room(new.resume, new.language, new.questions, new.hands_free, [first], time.time() + self.limits.life_s)
        self.by_recruiter_key[room.recruiter_key] = room
        self.by_applicant_key[room.applicant_key] = sockets.Applicant(Interviewer(self.client, room, self.limits))
        return web.json_response({"recruiter_key": room.recruiter_key})

    async def delete(self, request: web.Request) -> web.Response:
        room = self.by_recruiter_key.get(bearer(request))
        if not room:
            raise web.HTTPNotFound(text="No room has this key.")
        self.close(room, "deleted")
        return web.Response(status=204)

    def close(self, room: Room, how: Literal["deleted", "gone"]) -> None:
        room.closed = how
        room.changed()
        del self.by_recruiter_key[room.recruiter_key]
        self.by_applicant_key.pop(room.applicant_key).interviewer.stop()

    async def close_all(self, application: web.Application) -> None:
        for room in list(self.by_recruiter_key.values()):
            self.close(room, "gone")

    async def sweeping(self, application: web.Application) -> AsyncIterator[None]:
        async def sweep() -> None:
            while True:
                await asyncio.sleep(SWEEP_S)
                for room in list(self.by_recruiter_key.values()):
                    if not room.is_running and time.time() >= room.expires_at:
                        self.close(room, "gone")

        task = asyncio.create_task(sweep())
        yield
        task.cancel()

    async def connect(self, request: web.Request) -> web.WebSocketResponse:
        # Browsers let any site open a WebSocket to any host.
        if request.headers.get("Origin") not in (self.origin, self.origin.replace("//127.0.0.1:", "//localhost:")):
            raise web.HTTPForbidden(text="This socket is only for the room's own pages.")
        socket = web.WebSocketResponse(heartbeat=30, compress=False)
        await socket.prepare(request)
        try:
            hello = Hello.model_validate_json(await socket.receive_str(timeout=HELLO_S))
        except (TypeError, TimeoutError, ValidationError):
            await socket.close()
            return socket
        role = request.match_info["role"]
        if role == "applicant" and (applicant := self.by_applicant_key.get(hello.key)):
            await applicant.serve(socket, hello.page)
        elif role == "recruiter" and (room := self.by_recruiter_key.get(hello.key)):
            await sockets.serve_recruiter(socket, room)
        else:
            await socket.close(code=sockets.CLOSE_CODES["gone"])
        return socket
