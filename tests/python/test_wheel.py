"""The client as a user gets it: built from its source archive, and installed where there is no checkout."""

import subprocess
import sys

import pytest
from conftest import FIXTURES, ROOT, WHISPER_TINY

INTERVIEW = """
import sys
from pathlib import Path
import vivad

assert Path(vivad.__file__).is_relative_to(sys.prefix)
recording = Path(sys.argv[2]).read_bytes()
with vivad.Client(sys.argv[1]) as client, client.interview() as live:
    for start in range(0, len(recording), 500):
        live.send_audio(recording[start : start + 500])
    live.end_answer("q1")
    answer = next(event for event in live if isinstance(event, vivad.Answer))
print(answer.id, answer.transcript.text)
"""

# A strict check also fails on an `ignore` that is not needed, so these lines must be errors.
TYPES = """
from typing import Any, assert_type
from pydantic import BaseModel
import vivad

class Summary(BaseModel):
    text: str

def blocking(client: vivad.Client) -> None:
    assert_type(client.generate("?", schema=Summary).parsed, Summary)
    assert_type(client.generate("?", schema={"type": "object"}).parsed, Any)
    assert_type(next(client.generate_stream("?", schema=Summary)), vivad.Delta | vivad.Generation[Summary])
    with client.interview(partials=True) as live:
        assert_type(live, vivad.Interview)
    client.embed(["a"], overflow="cut")  # type: ignore[arg-type]
    client.generate([{"role": "user", "text": "?"}])  # type: ignore[typeddict-item, typeddict-unknown-key]

async def asynchronous(client: vivad.AsyncClient) -> None:
    assert_type((await client.generate("?", schema=Summary)).parsed, Summary)
    async with client.interview() as live:
        assert_type(live, vivad.AsyncInterview)
    await client.transcribe("a.wav", words=True)  # type: ignore[call-arg]
"""


def run(folder, *command):
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(folder, sys.executable, "-m", "build", "--no-isolation", "--outdir=.", ROOT / "clients/python")
    [wheel] = folder.glob("vivad-*-py3-none-any.whl")
    run(folder, sys.executable, "-m", "venv", "venv")
    run(folder, folder / "venv/bin/pip", "install", "--no-compile", wheel)
    return folder / "venv/bin/python"


def test_the_installed_wheel_runs_a_live_interview(python, serve, tmp_path):
    output = run(tmp_path, python, "-I", "-c", INTERVIEW, serve(WHISPER_TINY).grpc, FIXTURES / "audio/live.webm")
    assert output.lower().startswith("q1 good morning")


def test_a_type_checker_sees_through_the_installed_wheel(python, tmp_path):
    output = run(tmp_path, sys.executable, "-m", "mypy", "--strict", f"--python-executable={python}", "-c", TYPES)
    assert output.startswith("Success")
