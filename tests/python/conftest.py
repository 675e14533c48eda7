"""Starts real servers for the Python tests. VIVAD_BIN names the binary; by default it is the one on PATH."""

import json
import os
import re
import subprocess
import time
import tomllib
import urllib.request
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
VIVAD = os.environ.get("VIVAD_BIN", "vivad")

WHISPER_TINY = "[speech]\nmodel = 'openai/whisper-tiny'\nlanguage = 'en'\n"
VIT = "[vision]\nmodel = 'google/vit-base-patch16-224'\n"
SMOLLM2 = "[llm]\nmodel = 'HuggingFaceTB/SmolLM2-135M-Instruct'\ncontext = 4096\n"
MINILM = "[embedding]\nmodel = 'sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2'\n"
# These have seeded weights, and start at once.
TINY_VIT = f"[vision]\nmodel = '{FIXTURES}/vit'\n"
TINY_EMBEDDER = f"[embedding]\nmodel = '{FIXTURES}/roberta'\n"
TINY_LLM = f"[llm]\nmodel = '{FIXTURES}/qwen3'\n"


def until(done, patience_s=900):
    """The patience covers a first download."""
    deadline = time.monotonic() + patience_s
    while not (result := done()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def salt():
    """A `cache_salt` under which nothing is cached yet."""
    return uuid.uuid4().hex


def long_chat(tokens, **more):
    """It runs for exactly this many tokens."""
    schema = {"type": "string", "minLength": 100_000}
    return {"model": "base", "prompt": "Go on.", "format": schema, "options": {"num_predict": tokens}} | more


class Server:
    """`vivad serve` on free loopback ports, with every role ready."""

    def __init__(self, folder, config, env=None, arguments=("--grpc=127.0.0.1:0", "--http=127.0.0.1:0")):
        self.folder = folder
        (folder / "models.toml").write_text(config, encoding="utf-8")
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [VIVAD, "serve", *arguments], cwd=folder, env=os.environ | (env or {}), stdout=log, stderr=log
            )
        roles = len(tomllib.loads(config).keys() & {"speech", "vision", "embedding", "llm"})
        until(lambda: self.process.poll() is not None or self.log().count(" is ready after ") == roles)
        assert self.process.poll() is None, self.log()
        self.grpc = re.search(r"listening on ([^,]+),", self.log())[1]
        self.http = next(iter(re.findall(r"https?://[\d.]+:\d+", self.log())), None)

    def log(self):
        return (self.folder / "log").read_text(encoding="utf-8")

    def records(self):
        return [json.loads(line) for line in self.log().splitlines()]

    def call(self, *arguments, env=None):
        """A client command's JSON: the same work over gRPC."""
        command = [VIVAD, *map(str, arguments), "--json", "--server", self.grpc]
        return json.loads(subprocess.check_output(command, env=os.environ | (env or {})))

    def metrics(self):
        with urllib.request.urlopen(f"{self.http}/metrics") as reply:
            lines = [line.rsplit(" ", 1) for line in reply.read().decode().splitlines() if not line.startswith("#")]
        return {name: float(value) for name, value in lines}

    def close(self):
        self.process.kill()
        self.process.wait()


def starter(tmp_path_factory):
    with ExitStack() as stack:

        def start(config, **options):
            server = Server(tmp_path_factory.mktemp("server"), config, **options)
            stack.callback(server.close)
            return server

        yield start


serve = pytest.fixture(starter, name="serve")
serve_for_module = pytest.fixture(starter, name="serve_for_module", scope="module")


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("VIVAD_TEST_DATA"):
        pytest.skip("needs VIVAD_TEST_DATA and a download")
    return Path(os.environ["VIVAD_TEST_DATA"])


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The tiny LLM, with two adapters and an alias, and the tiny embedder."""
    adapters = f"adapters = {{ chat = '{FIXTURES}/qwen3/all', other = '{FIXTURES}/qwen3/patterned' }}"
    llm = f"{TINY_LLM}aliases = ['qwen3:8b']\ndefault_adapter = 'chat'\n{adapters}\n"
    server = Server(tmp_path_factory.mktemp("server"), llm + TINY_EMBEDDER)
    yield server
    server.close()
