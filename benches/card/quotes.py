"""Eight replies at once to one cached prefix of 5,000 tokens, each with three quotes from a source.

llama.cpp cannot bind a quote to a source, so it is held to the texts that vivad wrote.
"""

import json
import random
import re
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from children import Child, Failed, OutOfTime
from job import Job
from report import Figure
from vocabulary import COMMON_WORDS

REPLIES = 8
# The first round fills the prefix cache and is not timed.
ROUNDS = 3
SOURCE = " ".join(COMMON_WORDS)
PREFIX = " ".join([*random.Random(1).choices(COMMON_WORDS, k=5000 - len(COMMON_WORDS)), SOURCE])
QUOTE = {"type": "string", "minLength": 60, "maxLength": 80, "x-quote-from": "source"}
SCHEMA = {"type": "object", "properties": dict.fromkeys("abc", QUOTE), "required": list("abc")}
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Reply:
    question: str
    text: str
    tokens: int
    cached_tokens: int


@dataclass
class Round:
    replies: list[Reply]
    ms: float


def ready_url(server: Child, deadline: float) -> str:
    while time.monotonic() < deadline:
        if server.process.poll() is not None:
            raise server.failure()
        log = server.errors()
        url = re.search(r"http://127\.0\.0\.1:\d+", log)
        if url and " is ready after " in log:
            return url[0]
        time.sleep(0.1)
    raise OutOfTime("the server was not ready in time")


def ask(url: str, deadline: float, question: str) -> Reply:
    body = {
        "model": "base",
        "messages": [{"role": "user", "content": PREFIX + question}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "quotes", "schema": SCHEMA}},
        "sources": {"source": SOURCE},
        "temperature": 0,
        "max_tokens": 320,
    }
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
    try:
        with DIRECT.open(request, timeout=max(deadline - time.monotonic(), 0.01)) as response:
            answer = json.load(response)
    except urllib.error.HTTPError as error:
        raise Failed(f"the server answered {error.code}: {error.read().decode()}") from None
    except TimeoutError:
        raise OutOfTime("the server did not reply in time") from None
    choice = answer["choices"][0]
    if choice["finish_reason"] != "stop":
        raise Failed(f"a reply ended with `{choice['finish_reason']}`")
    return Reply(
        question=question,
        text=choice["message"]["content"],
        tokens=answer["usage"]["completion_tokens"],
        cached_tokens=answer["usage"]["prompt_tokens_details"]["cached_tokens"],
    )


def play(url: str, deadline: float) -> list[Round]:
    rounds = []
    with ThreadPoolExecutor(REPLIES) as pool:
        for first in range(0, ROUNDS * REPLIES, REPLIES):
            questions = [f" {word}?" for word in COMMON_WORDS[first : first + REPLIES]]
            began = time.perf_counter()
            replies = list(pool.map(partial(ask, url, deadline), questions))
            rounds.append(Round(replies, 1000 * (time.perf_counter() - began)))
    return rounds


def peer_arguments(rounds: list[Round]) -> list[str]:
    """The prefix, then the rest of each prompt and its reply, as the seeded file's chat template renders them."""
    arguments = [f"<|im_start|>user\n{PREFIX}"]
    for one in rounds:
        for reply in one.replies:
            arguments += [f"{reply.question}<|im_end|>\n<|im_start|>assistant\n", reply.text]
    return arguments


def replies(job: Job) -> None:
    serve = ["serve", "--config", str(job.llm_config()), "--grpc=127.0.0.1:0", "--http=127.0.0.1:0"]
    with job.start("vivad", [job.paths.vivad, *serve]) as server:
        rounds = play(ready_url(server, job.deadline), job.deadline)
    job.place.confirm(server.errors())
    timed = [reply for one in rounds[1:] for reply in one.replies]
    figure = Figure(f"{REPLIES} replies with quotes", sum(one.ms for one in rounds[1:]) / (ROUNDS - 1), "ms")
    job.result.figures.append(figure)
    job.result.notes.append(
        f"- vivad wrote {sum(reply.tokens for reply in timed)} tokens in {len(timed)} replies, "
        f"each after at least {min(reply.cached_tokens for reply in timed)} cached tokens."
    )
    output = job.run("llama", [job.tool("llama_driver"), job.weights(), "replies", *peer_arguments(rounds)])
    theirs = [json.loads(line) for line in output.splitlines()][1:]
    figure.against = "llama.cpp"
    figure.baseline = sum(one["ms"] for one in theirs) / (ROUNDS - 1)
    figure.target = 3.0
    job.result.notes.append(
        f"- llama.cpp wrote the same texts in {sum(one['tokens'] for one in theirs)} tokens, "
        f"each after {theirs[0]['cached_tokens']} cached tokens."
    )
