"""Prints what uploads, photos and schemas cost live interviews, and what vanished clients leave in memory.

It needs the Python client and Pillow. All load goes to a server of its own, on loopback.
"""

import contextlib
import io
import json
import socket
import struct
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import vivad
from common import data, ffmpeg
from measure_live import recording
from PIL import Image
from serving import Server, serve

CONFIG = """
speech = { model = "openai/whisper-tiny", language = "en" }
vision = { model = "google/vit-base-patch16-224" }
llm = { model = "HuggingFaceTB/SmolLM2-135M-Instruct" }
"""


def interviews(name: str, server: Server) -> None:
    report = server.call("interview", recording(server, 11), "--streams=2", "--answers=10", "--no-replies")
    waits = ", ".join(f"{key} {report[f'wait_{key}_ms']:.0f} ms" for key in ["p50", "p95", "worst"])
    print(f"2 interviews {name}: {waits}, {report['frames_dropped']} frames dropped")


def heavy_calls(server: Server) -> list[Callable[[vivad.Client], object]]:
    hour = server.folder / "hour.opus"
    ffmpeg("-stream_loop", "-1", "-i", data() / "audio/en_more/1688-142285-0001.ogg", "-t", "3600", "-c", "copy", hour)
    photo = io.BytesIO()
    Image.open(data() / "images/face_astronaut.png").convert("RGB").resize((6000, 4000)).save(photo, "JPEG")

    def schema(client: vivad.Client) -> object:
        # Each differs, so that none is cached.
        first = np.random.default_rng().integers(1 << 40)
        properties = {f"p{first + n}": {"type": "string", "pattern": f"^[a-z]{{2,{n + 2}}}$"} for n in range(900)}
        return client.generate("Fill it in.", schema={"type": "object", "properties": properties}, max_tokens=8)

    return [
        *[lambda client: client.transcribe(hour)] * 4,
        *[schema] * 4,
        lambda client: client.features([photo.getvalue()] * 32),
    ]


def beside_heavy_calls(server: Server) -> None:
    done = threading.Event()

    def repeat(call: Callable[[vivad.Client], object]) -> None:
        with vivad.Client(server.address, timeout_s=30) as client:
            while not done.is_set():
                with contextlib.suppress(vivad.DeadlineError, vivad.CutOffError):
                    call(client)

    calls = heavy_calls(server)
    with ThreadPoolExecutor(len(calls)) as pool:
        loops = [pool.submit(repeat, call) for call in calls]
        try:
            interviews("beside 4 uploads of an hour, 4 large schemas and 32 photos", server)
        finally:
            done.set()
        for loop in loops:
            loop.result()


def vanish(server: Server, index: int) -> None:
    """Opens an interview, a generation or an upload, and resets the connection in the middle of it."""

    def frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
        return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload

    def message(body: bytes) -> bytes:
        return struct.pack(">BI", 0, len(body)) + body

    pcm_start = message(b"\x0a\x04\x0a\x02\x08\x01")
    second_of_audio = message(b"\x12\x80\x7d" + bytes(16_000))
    question = message(b"\x0a\x0b\x0a\x04user\x12\x03Hi.")
    cut_upload = struct.pack(">BI", 0, 1 << 20) + b"\x0a\x80\x80\x20" + bytes(16_000)
    method, body, flags = [
        ("StreamInterview", pcm_start + second_of_audio, 0),
        ("GenerateStream", question, 1),
        ("Transcribe", cut_upload, 0),
    ][index % 3]
    headers = {":method": "POST", ":scheme": "http", ":path": f"/vivad.v1.InferenceService/{method}"}
    headers |= {":authority": "vivad", "content-type": "application/grpc"}
    block = b"".join(bytes([0, len(k)]) + k.encode() + bytes([len(v)]) + v.encode() for k, v in headers.items())
    host, port = server.address.split(":")
    with socket.create_connection((host, int(port))) as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        opening = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(4, 0, 0, b"")
        connection.sendall(opening + frame(1, 4, 1, block) + frame(0, flags, 1, body))
        connection.settimeout(0.01)
        with contextlib.suppress(TimeoutError):
            while connection.recv(4096):
                pass


def vanishing_clients(server: Server) -> None:
    resident = []
    with ThreadPoolExecutor(8) as pool:
        for _ in range(6):
            list(pool.map(lambda index: vanish(server, index), range(1000)))
            resident.append(server.call("status")["memory_used_bytes"] >> 20)
    calls = [json.loads(line) for line in (server.folder / "log").read_text().splitlines()]
    cancelled = sum(call.get("status") == "Cancelled" for call in calls)
    print(f"MiB resident after each 1,000 clients that vanish: {resident}; {cancelled} calls were cancelled")


if __name__ == "__main__":
    with serve(CONFIG) as running:
        vanishing_clients(running)
        interviews("alone", running)
        beside_heavy_calls(running)
