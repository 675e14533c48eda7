"""Serves an interview room in front of vivad: a page for the applicant, and another for the recruiter."""

import argparse
import asyncio
import contextlib
import logging
import secrets
import socket
from urllib.parse import urlsplit

import vivad
from aiohttp import web
from backend import Backend


def origin(url: str) -> str:
    """The URL as a browser writes it in the Origin header."""
    parts = urlsplit(url.lower())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.path.strip("/"):
        raise argparse.ArgumentTypeError("give only a scheme, a host and a port, as in https://room.example.com")
    return f"{parts.scheme}://{parts.netloc}".removesuffix(":443" if parts.scheme == "https" else ":80")


async def serve(listener: socket.socket, url: str, servers: list[str]) -> None:
    lobby_key = secrets.token_urlsafe(24)
    async with vivad.AsyncClient(servers) as client:
        runner = web.AppRunner(Backend(client, url, lobby_key).application(), access_log=None, shutdown_timeout=1)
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
    arguments = parser.parse_args()
    try:
        listener = socket.create_server((arguments.host, arguments.port))
    except (OSError, OverflowError) as error:
        parser.error(f"cannot listen there; choose another --host or --port ({error})")
    url = arguments.public_url or origin(f"http://{arguments.host}:{listener.getsockname()[1]}")
    # aiohttp quotes malformed requests in its log.
    logging.getLogger("aiohttp").setLevel(logging.CRITICAL + 1)
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve(listener, url, arguments.server or ["127.0.0.1:50051"]))


if __name__ == "__main__":
    main()
