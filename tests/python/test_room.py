"""The interview room in a real Chromium, whose microphone plays a recording in a loop."""

import json
import os
import re
import runpy
import shutil
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
import vivad
from conftest import ROOT, SMOLLM2, VIT, WHISPER_TINY, until
from playwright.sync_api import expect, sync_playwright

ROOM = ROOT / "examples/interview_room"
PROMPTS = runpy.run_path(str(ROOM / "prompts.py"))
MODELS = f"{WHISPER_TINY}window = 'fitted'\n{SMOLLM2}"
TIMEOUT_S = 120
PHONE = {"width": 320, "height": 640}
MARKUP = "<img src=x onerror=alert(1)><b>Applicant A</b>"
# Every line begins with characters that are two UTF-16 units each.
RESUME = f"🙂🙂 {MARKUP}\n🙂 Built a payment system as a backend developer for 3 years.\n🙂 {'x' * 90}"
APPLICANT_FIELDS = {"phase", "take", "language", "number", "questions", "question", "captions", "heard_nothing"}
# Keeps what each MediaRecorder gives, to compare it with what vivad heard.
KEEP_RECORDINGS = """
window.recordings = [];
window.MediaRecorder = class extends MediaRecorder {
  constructor(...given) {
    super(...given);
    const pieces = [];
    recordings.push(pieces);
    this.addEventListener("dataavailable", ({ data }) => pieces.push(data));
  }
};
"""

expect.set_options(timeout=TIMEOUT_S * 1000)


class Relay(socketserver.ThreadingTCPServer):
    """The network between the browser and the backend. It can lose what goes one way, and cut its connections."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), None)
        self.backend_port = None
        self.losing = None
        self.down = False
        self.connections = []

    def finish_request(self, browser, address):
        if self.down:
            return
        with socket.create_connection(("127.0.0.1", self.backend_port)) as backend:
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
        self.page.on("websocket", lambda opened: opened.on("framereceived", lambda text: self.messages.append(text)))
        self.page.on("pageerror", lambda error: self.errors.append(error))
        self.page.on("request", lambda request: self.requests.append(request.url))
        self.page.goto(url)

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

    def __init__(self, stack, browser, folder, servers):
        self.browser, self.tabs = browser, []
        self.relay = stack.enter_context(Relay())
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.relay.backend_port = free.getsockname()[1]
        threading.Thread(target=self.relay.serve_forever, args=(0.05,)).start()
        stack.callback(self.relay.shutdown)
        self.url = f"http://127.0.0.1:{self.relay.server_address[1]}"
        command = [sys.executable, ROOM, f"--port={self.relay.backend_port}", f"--public-url={self.url}"]
        self.process = subprocess.Popen(
            command + [f"--server={server.grpc}" for server in servers],
            cwd=folder,
            env=os.environ | {"TMPDIR": str(folder)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        stack.callback(self.process.wait)
        stack.callback(self.process.kill)
        self.lobby = re.fullmatch(r"The recruiter opens (\S+)\n", self.process.stdout.readline())[1]

    def open(self, url, permissions=("microphone", "camera"), **options):
        context = self.browser.new_context(permissions=permissions, **options)
        context.set_default_timeout(TIMEOUT_S * 1000)
        context.add_init_script(KEEP_RECORDINGS)
        self.tabs.append(Tab(context, url))
        return self.tabs[-1]

    def room(self, questions, resume=None, language="en", **options):
        """The recruiter's tab and the applicant's."""
        recruiter = self.open(self.lobby)
        expect(recruiter["#resume"]).to_have_value(re.compile("Applicant A"))
        recruiter["#language"].select_option(language)
        expect(recruiter["#resume"]).to_have_value(re.compile({"en": "Applicant A", "ko": "지원자 A"}[language]))
        if resume:
            recruiter["#resume"].fill(resume)
        recruiter["#questions"].fill(str(questions))
        recruiter["#create"].click()
        expect(recruiter["#link"]).to_have_value(re.compile("#"))
        return recruiter, self.open(recruiter["#link"].input_value(), **options)

    def close_tabs(self):
        tabs, self.tabs = self.tabs, []
        for tab in tabs:
            tab.page.context.close()
        for tab in tabs:
            assert not tab.errors and all(url.startswith(f"{self.url}/") for url in tab.requests)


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
def server(data, serve_for_module):
    return serve_for_module(MODELS + VIT)


@contextmanager
def running_site(browser, folder, servers):
    with ExitStack() as stack:
        site = Site(stack, browser, folder, servers)
        yield site
        site.close_tabs()
        site.process.terminate()
        assert site.process.communicate()[0] == "" and not list(folder.iterdir()), "the backend left a trace"


@pytest.fixture(scope="module")
def shared_site(browser, server, tmp_path_factory):
    with running_site(browser, tmp_path_factory.mktemp("backend"), [server]) as site:
        yield site


@pytest.fixture
def site(shared_site):
    yield shared_site
    shared_site.relay.down, shared_site.relay.losing = False, None
    shared_site.close_tabs()


@pytest.fixture
def replicas(data, serve):
    return [serve(MODELS), serve(MODELS)]


@pytest.fixture
def replicated_site(browser, replicas, tmp_path):
    with running_site(browser, tmp_path, replicas) as site:
        yield site


def begin(applicant):
    applicant["#join"].click()
    expect(applicant["#end"]).to_be_enabled()


def hear(applicant, words):
    expect(applicant["#captions"]).to_contain_text(words, ignore_case=True)


def first_answer(recruiter):
    return recruiter.wait_for(lambda view: view["turns"][0]["pace"])["turns"][0]


def check_that_vivad_heard_exactly(recording, turn, server):
    """A piece that is lost or repeated changes the duration, or counts as damage."""
    with vivad.Client(server.grpc) as client:
        whole = client.transcribe(recording, language="en")
    assert turn["pace"]["duration_s"] == pytest.approx(whole.duration_s, abs=0.02)
    assert turn["pace"]["unread_s"] == 0
    assert turn["text"] == whole.text and "payment system" in whole.text


def test_the_recruiter_sees_marks_and_figures_and_the_applicant_never_does(site):
    recruiter, applicant = site.room(questions=2, resume=RESUME, viewport=PHONE)
    applicant["#use-camera"].check()
    assert applicant.fits()
    begin(applicant)
    hear(applicant, "payment system")
    applicant["#end"].click()

    question = applicant.wait_for(lambda view: view["take"] == 2)["question"]
    expect(applicant["#question"]).to_have_text(question)
    turn, following = recruiter.wait_for(lambda view: view["turns"][0]["marks"] is not None)["turns"]
    assert turn["problem"] == "" and following["problem"] in ("", "the model recited its instructions")
    streamed = {view["question"] for view in applicant.views() if view["phase"] == "asking" and view["number"] == 2}
    assert len(streamed - {""}) > 1

    for source, text, place in [("resume", RESUME, "#resume"), ("answer", turn["text"], ".answer >> nth=0")]:
        spans = [range(mark["start"], mark["end"]) for mark in turn["marks"] if mark["source"] == source]
        quoted = "".join(text[index] for index in sorted(set().union(*spans)))
        assert quoted and "".join(recruiter[f"{place} >> mark"].all_text_contents()) == quoted
        assert recruiter[place].text_content() == text
    assert recruiter["img, b"].count() == 0
    expect(recruiter[".pace"]).to_contain_text(re.compile(r"[1-9]\d+ words a minute"))
    recruiter["summary"].click()
    expect(recruiter["details"]).to_contain_text(re.compile("reference only.*largest of 1000 labels"))
    assert recruiter[".figures li"].count() == 8
    recruiter.page.set_viewport_size(PHONE)
    assert recruiter.fits() and applicant.fits()

    hear(applicant, re.compile(r"\w"))
    applicant["#end"].click()
    expect(applicant["#status"]).to_contain_text("The interview is over")
    recruiter.page.reload()
    expect(recruiter[".pace"]).to_have_count(2)

    assert all(view.keys() == APPLICANT_FIELDS | {"received"} for view in applicant.views())
    told = json.dumps(applicant.views(), ensure_ascii=False)
    script = PROMPTS["SCRIPTS"]["en"]
    assert not PROMPTS["recites"](script, told)
    for secret in [script.ask_marks.strip(), recruiter.page.url.partition("#")[2], turn["expression"]["figures"][0]]:
        assert json.dumps(secret, ensure_ascii=False).strip('"') not in told


def test_the_recruiter_is_shown_doubtful_text_and_sound_that_gave_none(site, monkeypatch):
    monkeypatch.syspath_prepend(ROOM)
    from state import Turn
    from views import describe

    segments = [SimpleNamespace(text=text, doubtful=doubtful) for text, doubtful in [("Sure.", False), (MARKUP, True)]]
    transcript = SimpleNamespace(text=f"Sure. {MARKUP}", segments=segments, speakers=())
    turn = Turn(rejected_s=2.5, answer=SimpleNamespace(transcript=transcript, features=SimpleNamespace(count=0)))
    recruiter, _ = site.room(questions=1)
    view = recruiter.wait_for(lambda view: view["turns"]) | {"turns": [describe(turn)]}
    recruiter.page.route_web_socket(re.compile(""), lambda opened: opened.send(json.dumps(view)))
    recruiter.page.reload()
    expect(recruiter[".doubt"]).to_contain_text([MARKUP, "2.5 s of sound gave no text"])


def test_a_dropped_socket_loses_no_audio_and_repeats_none(site, server):
    recruiter, applicant = site.room(questions=1)
    begin(applicant)
    # First the backend has pieces that the page still keeps, and then it lacks pieces that the page has sent.
    for direction in ("downward", "upward"):
        applicant.record(2)
        site.relay.losing = direction
        applicant.record(3)
        site.relay.cut()
        expect(applicant["#status"]).to_contain_text("nothing you say is lost")
        applicant.record(2)
        site.relay.down = False
        expect(applicant["#status"]).to_have_text("Recording")
    hear(applicant, "payment system")
    site.relay.cut()
    applicant.record(2)
    applicant["#end"].click()
    site.relay.down = False
    turn = first_answer(recruiter)
    check_that_vivad_heard_exactly(applicant.recording(0), turn, server)


def test_a_reload_goes_on_with_the_same_answer(site):
    recruiter, applicant = site.room(questions=1)
    begin(applicant)
    hear(applicant, "developer")
    question = applicant["#question"].text_content()
    applicant.page.reload()
    hear(applicant, "developer")
    expect(applicant["#question"]).to_have_text(question)
    expect(applicant["#join"]).to_have_text("Continue")
    begin(applicant)
    hear(applicant, re.compile("developer.*developer"))
    applicant["#end"].click()
    turn = first_answer(recruiter)
    # whisper-tiny hears the synthesised voice's first words more steadily than "developer".
    assert turn["text"].lower().count("i work") >= 2 and turn["expression"] is None
    assert {view["take"] for view in applicant.views()} == {0, 1}


def test_a_killed_replica_costs_nothing_and_losing_both_pauses_the_room(replicated_site, replicas, server):
    recruiter, applicant = replicated_site.room(questions=2)
    begin(applicant)
    hear(applicant, "developer")
    survivor, victim = sorted(replicas, key=lambda replica: replica.metrics()["vivad_open_interviews"])
    assert victim.metrics()["vivad_open_interviews"] == 1
    victim.close()
    applicant.record(8)
    hear(applicant, "payment system")
    applicant["#end"].click()

    applicant.wait_for(lambda view: view["take"] == 2)
    assert {view["phase"] for view in applicant.views()} <= {"waiting", "connecting", "answering", "asking"}
    turn, following = recruiter.wait_for(lambda view: view["turns"][0]["marks"] is not None)["turns"]
    assert turn["marks"] and following["problem"] in ("", "the model recited its instructions")

    survivor.close()
    check_that_vivad_heard_exactly(applicant.recording(0), turn, server)
    expect(applicant["#problem"]).to_contain_text("interrupted")
    expect(applicant["#join"]).to_be_enabled()
    expect(recruiter["#problem"]).to_contain_text("UNAVAILABLE")
    assert "UNAVAILABLE" not in "".join(applicant.messages)


def test_a_refused_microphone_is_explained_and_can_be_allowed_later(site):
    recruiter, applicant = site.room(questions=1, language="ko", permissions=(), viewport=PHONE)
    applicant["#use-camera"].check()
    applicant["#join"].click()
    expect(applicant["#problem"]).to_contain_text("마이크가 차단")
    assert applicant.fits() and recruiter.views()[-1]["phase"] == "waiting"
    applicant.page.context.grant_permissions(["microphone"])
    begin(applicant)
    expect(applicant["#problem"]).to_contain_text("카메라 없이")


def test_a_second_tab_takes_over_and_deleting_the_room_ends_its_stream(site, server):
    recruiter, first = site.room(questions=1)
    begin(first)
    streams = server.metrics()["vivad_open_interviews"]
    second = site.open(first.page.url)
    expect(first["#problem"]).to_contain_text("another tab")
    begin(second)
    recruiter.page.on("dialog", lambda dialog: dialog.accept())
    recruiter["#delete"].click()
    for tab in (recruiter, second):
        expect(tab["#problem"]).to_contain_text("its room is closed")
    until(lambda: server.metrics()["vivad_open_interviews"] < streams, TIMEOUT_S)


def test_each_view_needs_its_own_key_and_the_rooms_own_origin(site):
    _, applicant = site.room(questions=1)
    key = applicant.page.url.partition("#")[2]
    wrong = site.open(f"{site.url}/recruiter#{key}")
    expect(wrong["#problem"]).to_contain_text("This link is wrong")
    assert not wrong.messages

    def refusal(key, **changes):
        body = json.dumps({"resume": "A", "language": "en", "questions": 1} | changes).encode()
        with pytest.raises(HTTPError) as refused:
            urlopen(Request(f"{site.url}/rooms", body, {"Authorization": f"Bearer {key}"}))
        return refused.value.code

    assert refusal(key) == refusal("é") == 403
    for changes in [{"resume": " "}, {"resume": "\ud800"}, {"resume": "x" * 10_001}, {"questions": 0}]:
        assert refusal(site.lobby.partition("#")[2], **changes) == 400

    def handshake(origin):
        headers = {"Upgrade": "websocket", "Connection": "Upgrade", "Sec-WebSocket-Version": "13"}
        headers |= {"Sec-WebSocket-Key": "A" * 22 + "=="} | ({"Origin": origin} if origin else {})
        with closing(HTTPConnection(*site.relay.server_address)) as connection:
            connection.request("GET", "/applicant/socket", headers=headers)
            return connection.getresponse().status

    assert [handshake(origin) for origin in (site.url, "http://other.test", "null", None)] == [101, 403, 403, 403]
    assert handshake(site.url.replace("127.0.0.1", "localhost")) == 101


def test_a_question_that_recites_the_instructions_is_recognised():
    for script in PROMPTS["SCRIPTS"].values():
        assert PROMPTS["recites"](script, f"Sure: {script.instructions[10:42]}")
        assert not PROMPTS["recites"](script, script.first_question + script.spare_question)
