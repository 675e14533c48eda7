"""Runs the vivad binary, which VIVAD names, for the scripts that measure it."""

import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from common import ROOT, ffmpeg
from numpy.typing import NDArray

VIVAD = os.environ.get("VIVAD", str(ROOT / "target/release/vivad"))
RATE = 16_000


@dataclass
class Server:
    address: str
    folder: Path

    def call(self, command: str | Path, *arguments: str | Path) -> Any:
        return json.loads(subprocess.check_output([VIVAD, command, "--json", "--server", self.address, *arguments]))

    def milliseconds(self, *arguments: str | Path) -> float:
        """From the call's arrival to its result."""
        return float(sum(self.call(*arguments)["timing"].values()))

    def recording(self, name: str, audio: NDArray[Any]) -> Path:
        path = self.folder / f"{name}.flac"
        ffmpeg("-f", "f32le", "-ar", str(RATE), "-i", "-", path, stdin=audio.astype(np.float32).tobytes())
        return path


@contextmanager
def serve(config: str, binary: str = VIVAD) -> Iterator[Server]:
    """A server on a free loopback port, with every model ready."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "models.toml").write_text(config)
        log = folder / "log"
        with log.open("w") as errors:
            process = subprocess.Popen([binary, "serve", "--grpc", "127.0.0.1:0"], cwd=folder, stderr=errors)
        try:
            while process.poll() is None:
                time.sleep(0.2)
                if found := re.search(r"listening on (\S+),", log.read_text()):
                    server = Server(found[1], folder)
                    if all(model["ready"] for model in server.call("status")["models"]):
                        yield server
                        return
            raise RuntimeError(log.read_text())
        finally:
            process.terminate()
            process.wait()
