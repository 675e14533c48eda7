"""Eight replies at once to one long prefix, each with three quotes from a source. The prefix is cached beforehand.

llama.cpp cannot bind a quote to a source, so it gets the same schema with free strings.
"""

import json
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from serving import serve
from table import timed

PREFIX = "0123456789" * 500
SOURCE = " ".join(f"word{number * 37 % 1000}" for number in range(400))
QUOTE = {"type": "string", "minLength": 60, "maxLength": 80, "x-quote-from": "source"}
SCHEMA = {"type": "object", "properties": dict.fromkeys("abc", QUOTE), "required": list("abc")}


def together_ms(ask: Callable[[str], object]) -> float:
    with ThreadPoolExecutor(8) as pool:

        def ask_all(turn: int) -> None:
            list(pool.map(ask, [f"{PREFIX}\n{turn}{question}" for question in range(8)]))

        return min([timed(partial(ask_all, turn))() for turn in range(3)][1:])


def vivad_ms(model: Path) -> float:
    with serve(f"llm = {{ model = '{model}', context = 8192 }}") as server:
        schema, source = server.folder / "schema.json", server.folder / "source.txt"
        schema.write_text(json.dumps(SCHEMA))
        source.write_text(SOURCE)
        return together_ms(
            partial(server.call, "generate", f"--schema={schema}", f"--source=source={source}", "--temperature=0")
        )


def llama_server_ms(model: Path) -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(prompt: str) -> None:
        body = {"prompt": prompt, "json_schema": SCHEMA, "temperature": 0, "n_predict": 1024}
        opener.open(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode()).read()

    command = [
        "llama-server",
        f"--model={model}",
        f"--port={port}",
        "--parallel=8",
        "--ctx-size=49152",
        "--gpu-layers=999",
    ]
    with subprocess.Popen(
        [part for option in command for part in option.split("=", 1)], stderr=subprocess.DEVNULL
    ) as server:
        try:
            while server.poll() is None:
                try:
                    opener.open(f"http://127.0.0.1:{port}/health")
                except OSError:
                    time.sleep(0.2)
                else:
                    return together_ms(ask)
        finally:
            server.terminate()
    raise RuntimeError("llama-server did not start")
