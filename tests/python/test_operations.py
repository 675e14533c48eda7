"""Limits, probes, metrics, logs and stopping, as HTTP shows them."""

import json
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import pytest
import vivad
from conftest import ROOT, TINY_EMBEDDER, TINY_LLM, VIT, VIVAD, WHISPER_TINY, long_chat, until
from routes import INFERENCE, rpc

LATENCIES = ["time_to_first_token", "generation"]


def send(server, head, body=b""):
    host, port = server.http.removeprefix("http://").split(":")
    connection = socket.create_connection((host, port), timeout=60)
    connection.sendall(f"POST /api/generate HTTP/1.1\r\nHost: vivad\r\n{head}\r\n\r\n".encode() + body)
    return connection


@pytest.fixture(scope="module")
def narrow(serve_for_module):
    return serve_for_module(
        f"limits = {{ request_size = '4MiB', open_calls = 1, idle_seconds = 1, texts = 2 }}\n{TINY_LLM}{TINY_EMBEDDER}"
    )


@pytest.mark.parametrize(
    ("head", "body", "status"),
    [
        ("Content-Length: 99999999999", b"", b"413"),
        ("Transfer-Encoding: chunked", b"FFFFFFF\r\n" + b" " * ((4 << 20) + 1), b"413"),
        ("Content-Length: 10", b"{", b"408"),
    ],
    ids=["announced", "unannounced", "stalled"],
)
def test_a_body_is_refused_before_its_end(narrow, head, body, status):
    with send(narrow, head, body) as connection:
        assert connection.recv(100).split()[1] == status


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "not JSON"),
        (b"[]", "not a JSON object"),
        ('{"input": "가"}'.encode("cp949"), "UTF-8"),
        (b'{"input": ' + b"[" * 100_000, "not JSON"),
        (b'{"input": [' + b"0," * 1_500_000, "JSON values"),
        (b"{}", "`input` is missing"),
        (b'{"input": ["a", "b", "c"]}', "`limits.texts` is 2"),
    ],
    ids=range(7),
)
def test_a_bad_body_is_named(narrow, body, message):
    reply = httpx.post(f"{narrow.http}/v1/embeddings", content=body)
    assert reply.status_code == 400 and message in reply.json()["error"]["message"]


def test_a_connection_that_stalls_within_its_second_request_is_closed(narrow):
    with send(narrow, "Content-Length: 2", b"{}POST /api/generate HTTP/1.1\r\nHo") as connection:
        connection.settimeout(300)
        assert connection.makefile("rb").read().startswith(b"HTTP/1.1 400")


def test_each_reply_of_an_interview_has_its_own_log_line(serve, data):
    server = serve(WHISPER_TINY + TINY_LLM)
    with vivad.Client(server.grpc) as client, client.interview() as live:
        for tokens in [2, 3, 4]:
            live.reply("They said: ", max_tokens=tokens, temperature=0)
            live.send_audio(ROOT / "crates/cli/samples/answer.opus")
            live.end_answer()
        live.finish()
        assert sum(isinstance(event, vivad.ReplyDone) for event in live) == 3
    until(lambda: server.records()[-1].get("status") == "Ok")
    *replies, whole = [one for one in server.records() if one.get("route") == INFERENCE + "StreamInterview"]
    assert sorted((one["answer_index"], one["completion_tokens"]) for one in replies) == [(0, 2), (1, 3), (2, 4)]
    assert {(one["request_id"], one["model"][-5:]) for one in replies} == {(whole["request_id"], "qwen3")}
    assert whole["model"] == "openai/whisper-tiny" and "completion_tokens" not in whole


def test_huge_arguments_are_refused_before_they_are_parsed(narrow):
    call = {"function": {"name": "f", "arguments": "[" + "0," * 1_000_000}}
    reply = httpx.post(
        f"{narrow.http}/api/chat", json={"model": "base", "messages": [{"role": "assistant", "tool_calls": [call]}]}
    )
    assert reply.status_code == 400 and "2000001 bytes of arguments" in reply.text


@pytest.mark.parametrize("stream", [True, False])
def test_a_full_queue_says_when_to_retry_and_a_disconnect_cancels_the_work(narrow, stream):
    body, before = json.dumps(long_chat(4000, stream=stream)).encode(), narrow.metrics()
    with send(narrow, f"Content-Length: {len(body)}", body):
        until(lambda: narrow.metrics()["vivad_kv_tokens_used"] > 0)
        refused = httpx.post(f"{narrow.http}/api/generate", json=long_chat(1))
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    until(lambda: narrow.metrics()["vivad_kv_tokens_used"] == 0)
    cancelled = 'vivad_requests_total{route="/api/generate",status="Cancelled"}'
    until(lambda: narrow.metrics().get(cancelled, 0) == before.get(cancelled, 0) + 1, patience_s=60)
    grown = {name: value - before.get(name, 0) for name, value in narrow.metrics().items()}
    assert (grown["vivad_completion_tokens_total"], grown['vivad_refusals_total{cause="overloaded"}']) == (0, 1)


def test_calls_are_logged_and_counted_on_both_protocols(tiny):
    before, body = tiny.metrics(), long_chat(5, model="other", prompt="같은 시작 " * 20)
    for name in ["first", "second"]:
        reply = httpx.post(f"{tiny.http}/api/generate", json=body, headers={"x-request-id": name})
    with grpc.insecure_channel(tiny.grpc) as channel:
        rpc(
            channel,
            INFERENCE + "GenerateStream",
            {"messages": [{"role": "user"}], "maxTokens": 3, "regex": "[a-z]{99}"},
        )
        rpc(channel, INFERENCE + "Generate")
    until(lambda: tiny.records()[-1].get("status") == "InvalidArgument")
    first, second, third, _ = tiny.records()[-4:]
    assert reply.headers["x-request-id"] == second["request_id"] == "second"
    assert (second["route"], second["status"], second["adapter"], second["completion_tokens"]) == (
        "/api/generate",
        "200",
        "other",
        5,
    )
    assert (
        second["model"].endswith("qwen3")
        and second["prompt_tokens"] >= second["cached_tokens"] > first["cached_tokens"]
    )
    assert (third["route"], third["status"], third["adapter"], third["completion_tokens"]) == (
        INFERENCE + "GenerateStream",
        "Ok",
        "chat",
        3,
    )
    after = tiny.metrics()
    grown = {name: value - before.get(name, 0) for name, value in after.items()}
    for count in ["prompt_tokens", "cached_tokens", "completion_tokens"]:
        assert grown[f"vivad_{count}_total"] == first[count] + second[count] + third[count]
    assert grown['vivad_requests_total{route="/api/generate",status="200"}'] == 2
    assert grown['vivad_queue_seconds_count{role="llm"}'] == 3
    for adapter, calls in [("other", 2), ("chat", 1), ("base", 0)]:
        first_token, whole = (f'vivad_{name}_seconds_%s{{adapter="{adapter}"}}' for name in LATENCIES)
        assert grown[first_token % "count"] == grown[whole % "count"] == calls
        assert (0 < grown[first_token % "sum"] < grown[whole % "sum"]) == bool(calls)
    assert grown['vivad_batch_size_count{role="llm"}'] >= 3 and grown['vivad_compute_seconds_sum{role="llm"}'] > 0
    assert 0 < after["vivad_memory_used_bytes"] < after["vivad_memory_budget_bytes"]


def test_a_stopping_server_turns_readiness_off_lingers_and_finishes_open_calls(serve):
    server = serve(f"server.linger_seconds = 600\n{TINY_LLM}")
    server.process.terminate()
    until(lambda: httpx.get(f"{server.http}/readyz").status_code == 503)
    assert httpx.get(f"{server.http}/healthz").status_code == 200
    with ThreadPoolExecutor() as pool:
        running = pool.submit(
            httpx.post, f"{server.http}/api/generate", json=long_chat(3000, stream=False), timeout=600
        )
        until(lambda: server.metrics()["vivad_kv_tokens_used"])
        server.process.terminate()
        assert running.result().json()["eval_count"] == 3000
    assert server.process.wait(60) == 0 and "cut off" not in server.log()


def test_the_interview_command_shows_what_it_heard_before_the_server_stopped(serve, data):
    server = serve(WHISPER_TINY + VIT)
    command = [VIVAD, "interview", ROOT / "crates/cli/samples/answer.opus", "--answers=100", "--server", server.grpc]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as playing:
        until(lambda: playing.poll() is not None or server.metrics()["vivad_answer_wait_seconds_count"])
        server.process.terminate()
        shown, said = playing.communicate(timeout=120)
    assert playing.returncode == 1 and "Unavailable" in said and len(shown.splitlines()[1].split()) > 8
