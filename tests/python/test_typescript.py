"""The TypeScript example, run as its README says, on the Korean clips of the hands-free tests. It needs `npm ci`."""

import json
import os
import re
import signal
import subprocess
import time
from contextlib import ExitStack, closing, suppress
from difflib import SequenceMatcher

import pytest
from conftest import ROOT, until
from test_hands_free import CONFIG, heard, interview, say, silence  # noqa: F401 - a fixture
from test_resume import SECOND, Relay

EXAMPLE = ROOT / "examples/typescript"
KEY = "sesame"
RETRY, REOPENED = "(trying again in ", "(the answer goes on)"


class Example:
    def __init__(self, folder, address, *arguments, key=KEY):
        self.output, self.errors = folder / "output", folder / "errors"
        command = ["npm", "start", "--silent", "--", f"--server={address}", "--no-speech-ms=0", *arguments]
        with self.output.open("w") as output, self.errors.open("w") as errors:
            self.process = subprocess.Popen(
                command,
                cwd=EXAMPLE,
                env=os.environ | {"VIVAD_API_KEY": key},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )

    def hear(self, *parts):
        self.process.stdin.write(b"".join(parts))
        self.process.stdin.flush()

    def log(self, *starts):
        lines = self.errors.read_text("utf-8", errors="replace").split("\n")[:-1]
        return [line for line in lines if line.startswith(starts)]

    def conversation(self):
        """Without void questions, since whether one is put depends on how soon the reply is done."""
        lines = self.log("Q: ", "A: ", REOPENED)
        return [line for at, line in enumerate(lines) if line[0] != "Q" or lines[at + 1 : at + 2] != [REOPENED]]

    def outline(self):
        return "".join(line[0] for line in self.conversation())

    def wait_for(self, done):
        until(lambda: self.process.poll() is not None or done(), patience_s=120)
        assert done(), self.errors.read_text("utf-8")

    def turns(self, status=0):
        assert self.process.wait(120) == status, self.errors.read_text("utf-8")
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    def close(self):
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        with suppress(BrokenPipeError):
            self.process.stdin.close()


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    subprocess.run(["npm", "run", "--silent", "build"], cwd=EXAMPLE, check=True)
    with ExitStack() as stack:

        def start(*arguments, **options):
            return stack.enter_context(closing(Example(tmp_path_factory.mktemp("example"), *arguments, **options)))

        yield start


@pytest.fixture(scope="module")
def server(data, serve_for_module):
    return serve_for_module(CONFIG, env={"VIVAD_API_KEYS": KEY})


def three_answers(example, say, interrupt):  # noqa: F811
    """The first has a pause in mid-sentence, the second reopens, and the input's end ends the third."""

    def wait_for(outline):
        example.wait_for(lambda: example.outline().startswith(outline))

    # An odd length ends within a sample.
    example.hear(say.half[: 2 * SECOND + 1])
    interrupt(after_bytes=2 * SECOND)
    example.hear(say.half[2 * SECOND + 1 :], silence(2), say.rest, silence(2))
    wait_for("QA")
    interrupt()
    wait_for("QAQ")
    interrupt()
    example.hear(say.first, silence(2), say.second, silence(2))
    wait_for("QAQA(")
    interrupt()
    wait_for("QAQA(AQ")
    example.hear(say.third)
    example.process.stdin.close()
    interrupt(after_bytes=len(say.third))

    turns = example.turns()
    assert example.outline() == "QAQA(AQA"
    assert [heard(turn["answer"]) for turn in turns] == [["half", "rest"], ["first", "second"], ["third"]]
    asked = [line[3:] for line in example.conversation() if line[0] == "Q"]
    assert [turn["question"].split("\n")[0] for turn in turns] == asked
    for turn in turns:
        assert re.search(rf"(^|[.?!] ){re.escape(turn['quote'])}((?<=[.?!]) |$)", turn["answer"])
    return turns


def test_broken_streams_leave_every_answer_under_its_question(run, server, say):  # noqa: F811
    def interrupt(after_bytes=0):
        example.wait_for(lambda: relay.sockets and relay.sent >= after_bytes)
        before = len(example.log(RETRY))
        relay.reset()
        example.wait_for(lambda: len(example.log(RETRY)) > before)

    unbroken = three_answers(run(server.grpc, "--retries=0"), say, lambda **_: None)
    with closing(Relay(server.grpc)) as relay:
        # There are more breaks than retries, which new speech restores.
        example = run(relay.address, "--retries=4")
        broken = three_answers(example, say, interrupt)
    assert broken[0] == unbroken[0] and broken[1]["question"] == unbroken[1]["question"]
    # A stream that begins within the audio cuts its segments a few hundredths of a second apart. Whisper may then spell
    # a syllable differently, and the questions after that differ too.
    for turn, expected in zip(broken, unbroken, strict=True):
        assert SequenceMatcher(None, turn["answer"], expected["answer"]).ratio() > 0.9


@pytest.mark.parametrize("is_replaced", [True, False])
def test_what_a_stopping_server_cuts_off_is_used_only_if_no_stream_follows(is_replaced, run, serve, server, say):  # noqa: F811
    leaving = serve(CONFIG)
    with closing(Relay(leaving.grpc)) as relay:
        example = run(relay.address, f"--retries={int(is_replaced)}")
        example.hear(say.half, silence(1))
        example.wait_for(lambda: relay.sent > len(say.half) + SECOND // 2)
        relay.target = "127.0.0.1", int(server.grpc.rsplit(":", 1)[1])
        leaving.process.terminate()
        if is_replaced:
            example.wait_for(lambda: example.log(RETRY))
            example.hear(say.rest)
            example.process.stdin.close()
        [turn] = example.turns(status=0 if is_replaced else 1)
    assert "사람들" in turn["answer"] and ("rest" in heard(turn["answer"])) == is_replaced
    assert example.log("A: ") == [f"A: {turn['answer']}"]
    assert ["UNAVAILABLE" in line for line in example.log("error: ")] == ([] if is_replaced else [True])


def test_a_busy_server_is_tried_again_when_it_asks_and_an_unanswered_question_is_the_last(run, serve):
    busy = serve(f"server.max_interviews = 1\n{CONFIG}")
    with interview(busy.grpc):
        example = run(busy.grpc, "--no-speech-ms=1000")
        example.hear(silence(2))
        example.wait_for(lambda: example.log(RETRY))
        refused = time.monotonic()
    assert example.turns() == []
    [line] = example.log(RETRY)
    waited_ms, asked_s = map(int, re.search(r"(\d+) ms: .*RESOURCE_EXHAUSTED.*retry in (\d+) s", line).groups())
    assert time.monotonic() - refused > asked_s - 0.5 and waited_ms >= 1000 * asked_s


def test_retries_run_out(run, server):
    with closing(Relay(server.grpc)) as relay:
        example = run(relay.address, "--retries=2")
        for retries in range(3):
            example.wait_for(lambda retries=retries: relay.sockets and len(example.log(RETRY)) == retries)
            relay.reset()
        assert example.turns(status=1) == [] and len(example.log(RETRY)) == 2


@pytest.mark.parametrize(
    ("arguments", "key", "named"),
    [([], "barley", "UNAUTHENTICATED"), ([], "열쇠", "VIVAD_API_KEY"), (["--retries=many"], KEY, "--retries")],
)
def test_an_error_that_no_retry_can_cure_is_named_at_once(arguments, key, named, run, server):
    example = run(server.grpc, *arguments, key=key)
    assert example.turns(status=1) == [] and not example.log(RETRY)
    [error] = example.log("error: ")
    assert named in error and key not in error
