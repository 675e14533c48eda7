"""Serves an interview room in front of vivad: a page for the applicant, and another for the recruiter."""

import argparse
import asyncio
import contextlib
import logging
import math
import secrets
import socket
from urllib.parse import urlsplit

import vivad
from aiohttp import web
from backend import Backend
from interviewer import Limits


def origin(url: str) -> str:
    """The URL as a browser writes it in the Origin header."""
    parts = urlsplit(url.lower())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.path.strip("/"):
        raise argparse.ArgumentTypeError("give only a scheme, a host and a port, as in https://room.example.com")
    return f"{parts.scheme}://{parts.netloc}".removesuffix(":443" if parts.scheme == "https" else ":80")


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError("give a number above 0")
    return float(text)


async def serve(listener: socket.socket, url: str, servers: list[str], limits: Limits) -> None:
    lobby_key = secrets.token_urlsafe(24)
    async with vivad.AsyncClient(servers) as client:
        application = Backend(client, url, lobby_key, limits).application()
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            print(f"The recruiter opens {url}/#{lobby_key}", flush=True)
            await asyncio.Event().wait()
        finally:
            await runner.cleanup()


def main() -> None:
    parser = argparse.ArgumentParser(prog="interview_room", description=__doc__)
    parser.add_argument("--server", action="append", help="vivad's gRPC address; repeat it for replicas")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8090)
    parser.add_argument("--public-url", type=origin, help="what browsers open, such as the address of a TLS proxy")
    parser.add_argument("--room-hours", type=positive, default=4, help="how long a room is kept")
    parser.add_argument(
        "--absence-seconds",
        type=positive,
        default=240,
        help="how long an interview waits for a page that is offline; keep it under vivad's limits.idle_seconds",
    )
    arguments = parser.parse_args()
    limits = Limits(arguments.room_hours * 3600, arguments.absence_seconds)
    try:
        listener = socket.create_server((arguments.host, arguments.port))
    except (OSError, OverflowError) as error:
        parser.error(f"cannot listen there; choose another --host or --port ({error})")
    url = arguments.public_url or origin(f"http://{arguments.host}:{listener.getsockname()[1]}")
    # aiohttp quotes malformed requests in its log.
    logging.getLogger("aiohttp").setLevel(logging.CRITICAL + 1)
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve(listener, url, arguments.server or ["127.0.0.1:50051"], limits))


if __name__ == "__main__":
    main()
