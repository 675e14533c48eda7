"""Two replicas behind HAProxy with deploy/haproxy.cfg. Each process has a loopback address of its own."""

import json
import os
import re
import shutil
import socket
import socketserver
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from urllib.request import Request, urlopen

import pytest
import vivad
from conftest import ROOT, TINY_EMBEDDER, TINY_LLM, WHISPER_TINY, until

PROXY, FIRST, SECOND = "127.0.6.1", "127.0.6.2", "127.0.6.3"
SPEECH = (ROOT / "crates/cli/samples/answer.opus").read_bytes()
TIMEOUT_S = 60


class NameServer(socketserver.UDPServer):
    """Answers each A query with `addresses`, as a cluster does for a headless Service."""

    def __init__(self, addresses):
        super().__init__((PROXY, 0), None)
        self.addresses = addresses

    def finish_request(self, request, asker):
        query, channel = request
        question = query[12 : query.index(0, 12) + 5]
        addresses = self.addresses if question.endswith(b"\0\1\0\1") else []
        header = query[:2] + struct.pack(">5H", 0x8180, 1, len(addresses), 0, 0)
        # Each record points back to the question's name.
        records = [struct.pack(">3HIH", 0xC00C, 1, 1, 1, 4) + socket.inet_aton(address) for address in addresses]
        channel.sendto(header + question + b"".join(records), asker)


def total(replica, series):
    """The sum of the replica's samples whose lines begin like the pattern `series`."""
    with urlopen(f"{replica.http}/metrics", timeout=TIMEOUT_S) as reply:
        return sum(map(float, re.findall(rf"^{series}.* (\S+)$", reply.read().decode(), re.MULTILINE)))


def next_answer(interview):
    return next(event for event in interview if isinstance(event, vivad.Answer))


def speak(interview, id):
    interview.send_audio(SPEECH)
    interview.end_answer(id)
    answer = next_answer(interview)
    assert (answer.id, answer.end_reason) == (id, "end_answer")
    return answer.transcript.text


class Cluster:
    def __init__(self, serve, folder, stack, linger_s):
        self.stack, self.folder = stack, folder
        config = f"[server]\nlinger_seconds = {linger_s}\n{WHISPER_TINY}window = 'fitted'\n{TINY_EMBEDDER}{TINY_LLM}"

        def replica(host, grpc, http):
            arguments = (f"--grpc={host}:{grpc}", f"--http={host}:{http}")
            return serve(config, env={"RAYON_NUM_THREADS": "1"}, arguments=arguments)

        first = replica(FIRST, 0, 0)
        grpc, http = (address.rpartition(":")[2] for address in (first.grpc, first.http))
        self.replicas = [first, replica(SECOND, grpc, http)]
        self.start_proxy(grpc, http)
        self.http = f"http://{PROXY}:{http}"
        # One connection for all calls, as a backend has. Retries would hide a failure.
        self.grpc = f"{PROXY}:{grpc}"
        self.client = stack.enter_context(vivad.Client(self.grpc, retries=0, timeout_s=TIMEOUT_S))
        self.words = self.client.transcribe(SPEECH).text
        assert len(self.words.split()) > 8

    def start_proxy(self, grpc, http):
        self.names = self.stack.enter_context(NameServer([FIRST, SECOND]))
        threading.Thread(target=self.names.serve_forever).start()
        self.stack.callback(self.names.shutdown)

        haproxy = shutil.which("haproxy", path=f"{os.environ['PATH']}:/usr/sbin")
        assert haproxy, "these tests need haproxy"
        env = {
            "VIVAD_REPLICAS": "vivad.test",
            "VIVAD_DNS": f"{PROXY}:{self.names.server_address[1]}",
            "VIVAD_PROXY_HOST": PROXY,
            "VIVAD_GRPC_PORT": grpc,
            "VIVAD_HTTP_PORT": http,
        }
        with (self.folder / "proxy.log").open("w") as log:
            proxy = subprocess.Popen([haproxy, "-db", "-f", ROOT / "deploy/haproxy.cfg"], env=env, stdout=log)
        # An interview has no deadline, so this is what ends a test that hangs.
        watchdog = threading.Timer(3 * TIMEOUT_S, proxy.kill)
        watchdog.start()
        for step in (proxy.wait, proxy.kill, watchdog.cancel):
            self.stack.callback(step)
        self.wait_for_log(r"Server \S+ .*is UP", 4)

    def log(self):
        return (self.folder / "proxy.log").read_text()

    def wait_for_log(self, pattern, times):
        until(lambda: len(re.findall(pattern, self.log())) >= times, TIMEOUT_S)

    def open_interviews(self):
        return [total(replica, "vivad_open_interviews") for replica in self.replicas]

    def interview(self):
        return self.stack.enter_context(self.client.interview())

    def interview_on_each(self):
        """Each replica with its interview, in the order that the proxy chose them."""
        one = self.interview()
        chosen = self.open_interviews().index(1)
        other = self.interview()
        assert self.open_interviews() == [1, 1]
        return (self.replicas[chosen], one), (self.replicas[1 - chosen], other)

    def call_each_way(self):
        assert len(self.client.embed(["하나", "둘"]).vectors) == 2
        *pieces, whole = self.client.generate_stream("Hello", regex="[a-z]{20}", max_tokens=40)
        assert "".join(piece.text for piece in pieces) == whole.text and len(whole.text) == 20
        body = json.dumps({"model": "any", "input": "셋"}).encode()
        request = Request(f"{self.http}/v1/embeddings", body, {"Content-Type": "application/json"})
        with urlopen(request, timeout=TIMEOUT_S) as reply:
            assert len(json.load(reply)["data"]) == 1

    @contextmanager
    def under_load(self):
        """Callers that never pause, from when both replicas serve both protocols. One failed call fails the test."""
        over = threading.Event()

        def call():
            while not over.is_set():
                self.call_each_way()
            self.call_each_way()

        def spread():
            routes = [rf'vivad_requests_total{{route="\S*{name}"' for name in ("Embed", "embeddings")]
            return all(total(replica, route) >= 3 for replica in self.replicas for route in routes)

        with ThreadPoolExecutor(4) as pool:
            callers = [pool.submit(call) for _ in range(4)]
            try:
                until(lambda: spread() or any(caller.done() for caller in callers), TIMEOUT_S)
                yield
            finally:
                over.set()
                for caller in callers:
                    caller.result()


@pytest.fixture
def start_cluster(data, serve, tmp_path):
    with ExitStack() as stack:
        yield lambda linger_s: Cluster(serve, tmp_path, stack, linger_s)


def test_a_stopping_replica_fails_no_call_and_lets_its_interview_finish(start_cluster):
    cluster = start_cluster(linger_s=1800)
    (leaving, its_interview), (_, other_interview) = cluster.interview_on_each()
    with cluster.under_load():
        its_interview.send_audio(SPEECH[:8000])
        leaving.process.terminate()
        cluster.wait_for_log(r"Server \S+ is DOWN.*code: 503", 2)
        # Kubernetes also takes a stopping replica's address out of the name.
        cluster.names.addresses = [address for address in (FIRST, SECOND) if address not in leaving.grpc]
        cluster.wait_for_log(r"Server \S+ .*No IP for server", 2)

        its_interview.send_audio(SPEECH[8000:])
        its_interview.end_answer("begun before")
        assert next_answer(its_interview).transcript.text == cluster.words
        assert speak(its_interview, "begun after") == cluster.words
        assert speak(cluster.interview(), "new") == cluster.words
        assert sorted(cluster.open_interviews()) == [1, 2] and total(leaving, "vivad_open_interviews") == 1

        its_interview.finish()
        assert not any(event.transcript.text for event in its_interview)
        assert leaving.process.wait(TIMEOUT_S) == 0
        assert speak(other_interview, "undisturbed") == cluster.words


def test_an_answer_that_outlasts_the_linger_is_delivered(start_cluster):
    cluster = start_cluster(linger_s=5)
    (leaving, its_interview), (_, other_interview) = cluster.interview_on_each()
    with cluster.under_load():
        its_interview.send_audio(SPEECH)
        leaving.process.terminate()

        answer = next_answer(its_interview)
        assert (answer.transcript.text, answer.end_reason) == (cluster.words, "server_stopping")
        with pytest.raises(vivad.StreamBrokenError) as ended:
            next(its_interview)
        assert ended.value.code == "UNAVAILABLE"
        assert leaving.process.wait(TIMEOUT_S) == 0
        assert speak(other_interview, "undisturbed") == cluster.words


def test_a_refusal_keeps_its_status_while_the_caller_is_still_sending(start_cluster):
    """HAProxy drops a reply that the stream's reset follows at once, and the caller then sees CANCELLED."""
    cluster = start_cluster(linger_s=5)
    for _ in range(50):
        with pytest.raises(vivad.InvalidRequestError), cluster.client.interview(language="none such"):
            pass
    with pytest.raises(vivad.InvalidRequestError):
        cluster.client.transcribe(bytes(65 << 20))


def test_a_killed_replica_breaks_only_its_own_streams_and_the_client_says_so(start_cluster):
    cluster = start_cluster(linger_s=5)
    pairs = cluster.interview_on_each()
    cluster.interview()
    # The next call goes to the replica with one interview, not two.
    (victim, its_interview), (_, other_interview) = sorted(pairs, key=lambda p: total(p[0], "vivad_open_interviews"))
    its_interview.send_audio(SPEECH)
    its_generation = cluster.client.generate_stream("Hello", regex="[a-z]{60000}", max_tokens=4000)
    assert next(its_generation).text
    victim.process.kill()
    victim.process.wait()

    for stream in (its_interview, its_generation):
        with pytest.raises(vivad.StreamBrokenError):
            list(stream)
    with pytest.raises(vivad.StreamBrokenError):
        its_interview.send_audio(SPEECH)

    # These begin before the proxy's checks have noticed.
    for _ in range(10):
        cluster.call_each_way()
    assert speak(other_interview, "undisturbed") == cluster.words
    assert speak(cluster.interview(), "reopened") == cluster.words


def test_a_client_with_retries_takes_its_interview_to_the_other_replica(start_cluster):
    cluster = start_cluster(linger_s=5)
    with vivad.Client(cluster.grpc) as client, client.interview() as interview:
        interview.send_audio(SPEECH[:8000])
        cluster.replicas[cluster.open_interviews().index(1)].close()
        interview.send_audio(SPEECH[8000:])
        interview.end_answer("resumed")
        answer = next_answer(interview)
    assert (answer.answer_index, answer.id, answer.transcript.text) == (0, "resumed", cluster.words)
