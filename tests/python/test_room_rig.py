"""What the interview room's tests share: its backend, and a real Chromium whose microphone loops a recording."""

import importlib
import json
import os
import re
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from urllib.request import Request, urlopen

import pytest
import vivad
from conftest import ROOT, SMOLLM2, VIT, WHISPER_TINY, until
from playwright.sync_api import expect, sync_playwright

ROOM = ROOT / "examples/interview_room"
MODELS = f"{WHISPER_TINY}window = 'fitted'\n{SMOLLM2}"
TIMEOUT_S = 120
PHONE = {"width": 320, "height": 640}
MARKUP = "<img src=x onerror=alert(1)><b>Applicant A</b>"
# Every line begins with characters that are two UTF-16 units each.
RESUME = f"🙂🙂 {MARKUP}\n🙂 Built a payment system as a backend developer for 3 years.\n🙂 {'x' * 90}"
NO_FRAMES = vivad.FeatureSummary((), (), (), 0)
# Keeps what each MediaRecorder gives, to compare it with what vivad heard.
KEEP_RECORDINGS = """
window.recordings = [];
window.MediaRecorder = class extends MediaRecorder {
  constructor(...given) {
    super(...given);
    window.recorded = this.stream;
    const pieces = [];
    recordings.push(pieces);
    this.addEventListener("dataavailable", ({ data }) => pieces.push(data));
  }
};
"""

expect.set_options(timeout=TIMEOUT_S * 1000)


def room_module(name):
    """One of the backend's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOM)
        return importlib.import_module(name)


class Relay(socketserver.ThreadingTCPServer):
    """The network in front of the backend or of vivad. It can lose what goes one way, and cut its connections."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.backend_port = None
        self.losing = None
        self.down = False
        self.connections = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,)).start()
        return self

    def __exit__(self, *raised):
        self.shutdown()
        self.cut()
        self.server_close()

    @property
    def grpc(self):
        return f"127.0.0.1:{self.server_address[1]}"

    def lead_to(self, server):
        self.backend_port, self.down = int(server.grpc.rpartition(":")[2]), False

    def finish_request(self, browser, address):
        if self.down:
            return
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.backend_port)) as backend:
            self.connections += [browser, backend]
            threading.Thread(target=self.pump, args=(backend, browser, "downward"), daemon=True).start()
            self.pump(browser, backend, "upward")

    def pump(self, source, sink, direction):
        with suppress(OSError):
            while data := source.recv(65536):
                if self.losing != direction:
                    sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def cut(self):
        self.down = True
        while self.connections:
            with suppress(OSError):
                self.connections.pop().shutdown(socket.SHUT_RDWR)
        self.losing = None


class Tab:
    """A page, with all that came over its sockets."""

    def __init__(self, context, url):
        self.page = context.new_page()
        self.messages, self.errors, self.requests = [], [], []
        self.sockets = 0
        self.page.on("websocket", self.follow)
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.goto(url)

    def follow(self, opened):
        self.sockets += 1
        opened.on("framereceived", lambda text: self.messages.append(text))

    def __getitem__(self, selector):
        return self.page.locator(selector)

    def views(self):
        return [view for view in map(json.loads, self.messages) if view]

    def wait_for(self, wanted):
        # Playwright delivers events only while it is being called.
        until(lambda: self.page.wait_for_timeout(30) or (self.views() and wanted(self.views()[-1])), TIMEOUT_S)
        return self.views()[-1]

    def record(self, pieces):
        """Waits until the microphone has given so many more pieces."""
        count = self.page.evaluate("recordings.at(-1).length")
        until(lambda: self.page.evaluate("recordings.at(-1).length") >= count + pieces, TIMEOUT_S)

    def recording(self, index):
        return bytes(self.page.evaluate(f"new Blob(recordings[{index}]).bytes().then((bytes) => [...bytes])"))

    def fits(self):
        return self.page.evaluate("document.documentElement.scrollWidth <= document.documentElement.clientWidth")


class Site:
    """The backend, started as a user starts it, behind a relay."""

    def __init__(self, stack, browser, folder, servers, options):
        self.stack, self.browser, self.folder, self.tabs = stack, browser, folder, []
        self.relay = stack.enter_context(Relay())
        self.url = f"http://127.0.0.1:{self.relay.server_address[1]}"
        self.options = [f"--public-url={self.url}", *options, *(f"--server={server.grpc}" for server in servers)]
        self.start()

    def start(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.relay.backend_port = free.getsockname()[1]
        self.process = subprocess.Popen(
            [sys.executable, ROOM, f"--port={self.relay.backend_port}", *self.options],
            cwd=self.folder,
            env=os.environ | {"TMPDIR": str(self.folder)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.stack.callback(self.process.wait)
        self.stack.callback(self.process.kill)
        self.lobby = re.fullmatch(r"The recruiter opens (\S+)\n", self.process.stdout.readline())[1]
        self.lobby_key = self.lobby.partition("#")[2]

    def call(self, method, path, key, body=None):
        data = body and json.dumps(body).encode()
        with urlopen(Request(self.url + path, data, {"Authorization": f"Bearer {key}"}, method=method)) as reply:
            return json.loads(reply.read() or "null")

    def stop(self):
        self.process.terminate()
        assert self.process.communicate()[0] == "" and not list(self.folder.iterdir()), "the backend left a trace"

    def open(self, url, permissions=("microphone", "camera"), script="", **options):
        context = self.browser.new_context(permissions=permissions, **options)
        context.set_default_timeout(TIMEOUT_S * 1000)
        context.add_init_script(KEEP_RECORDINGS + script)
        self.tabs.append(Tab(context, url))
        return self.tabs[-1]

    def room(self, questions, resume=None, language="en", hands_free=False, **options):
        """The recruiter's tab and the applicant's."""
        recruiter = self.open(self.lobby)
        expect(recruiter["#resume"]).to_have_value(re.compile("Applicant A"))
        recruiter["#language"].select_option(language)
        expect(recruiter["#resume"]).to_have_value(re.compile({"en": "Applicant A", "ko": "지원자 A"}[language]))
        if resume:
            recruiter["#resume"].fill(resume)
        recruiter["#questions"].fill(str(questions))
        if not hands_free:
            recruiter["#hands-free"].uncheck()
        recruiter["#create"].click()
        expect(recruiter["#link"]).to_have_value(re.compile("#"))
        return recruiter, self.open(recruiter["#link"].input_value(), **options)

    def showing(self, turn, **options):
        """A recruiter's tab that is given this turn in place of its room's own."""
        recruiter, _ = self.room(questions=1, **options)
        view = recruiter.wait_for(lambda view: view["turns"]) | {"turns": [room_module("views").describe(turn)]}
        recruiter.page.route_web_socket(re.compile(""), lambda opened: opened.send(json.dumps(view)))
        recruiter.page.reload()
        expect(recruiter[".answer"]).to_have_text(turn.text)
        return recruiter

    def close_tabs(self):
        tabs, self.tabs = self.tabs, []
        for tab in tabs:
            tab.page.context.close()
        for tab in tabs:
            assert not tab.errors and all(url.removeprefix("blob:").startswith(f"{self.url}/") for url in tab.requests)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium = shutil.which("chromium")
    assert chromium, "these tests need chromium"
    speech = tmp_path_factory.mktemp("microphone") / "answer.wav"
    convert = [
        "ffmpeg",
        "-v",
        "error",
        "-i",
        ROOT / "crates/cli/samples/answer.opus",
        "-af",
        "adelay=700,apad=pad_dur=1",
    ]
    subprocess.run([*convert, speech], check=True)
    flags = [
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={speech}",
        "--deny-permission-prompts",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--no-proxy-server",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-quic",
        "--disable-gpu",
    ]
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=flags) as browser:
        yield browser


@pytest.fixture(scope="module")
def room_server(data, serve_for_module):
    return serve_for_module(MODELS + VIT)


@contextmanager
def running_site(browser, folder, servers, *options):
    with ExitStack() as stack:
        site = Site(stack, browser, folder, servers, options)
        yield site
        site.close_tabs()
        site.stop()


@pytest.fixture(scope="module")
def shared_site(browser, room_server, tmp_path_factory):
    with running_site(browser, tmp_path_factory.mktemp("backend"), [room_server]) as site:
        yield site


@pytest.fixture
def site(shared_site):
    yield shared_site
    shared_site.relay.down, shared_site.relay.losing = False, None
    shared_site.close_tabs()
    # An abandoned interview would hold its place in vivad, and a busy CPU has few.
    for room in shared_site.call("GET", "/rooms", shared_site.lobby_key):
        shared_site.call("DELETE", "/room", room["recruiter_key"])


@pytest.fixture
def own_site(browser, tmp_path):
    """Starts a backend for one test, from its servers and options."""
    with ExitStack() as stack:
        yield lambda *given: stack.enter_context(running_site(browser, tmp_path, *given))


def begin(applicant):
    applicant["#join"].click()
    expect(applicant["#end"]).to_be_enabled()


def hear(applicant, words):
    expect(applicant["#captions"]).to_contain_text(words, ignore_case=True)


def asked(applicant, number):
    """Waits until that question has been put."""
    return applicant.wait_for(lambda view: view["phase"] == "answering" and view["asked"]["number"] == number)["asked"]


def first_answer(recruiter):
    return recruiter.wait_for(lambda view: view["turns"][0]["pace"])["turns"][0]


def check_that_vivad_heard_exactly(recording, turn, server):
    """A piece that is lost or repeated changes the duration, or counts as damage."""
    with vivad.Client(server.grpc) as client:
        whole = client.transcribe(recording, language="en")
    assert turn["pace"]["duration_s"] == pytest.approx(whole.duration_s, abs=0.02)
    assert turn["pace"]["unread_s"] == 0
    assert turn["text"] == whole.text and "payment system" in whole.text
