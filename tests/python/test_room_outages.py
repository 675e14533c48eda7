"""When the network, the page, the backend or vivad fails, the room keeps what was said or tells what was lost."""

import json
import re
import signal

import pytest
from conftest import TINY_EMBEDDER, WHISPER_TINY, until
from playwright.sync_api import expect
from test_room_rig import MODELS, TIMEOUT_S, Relay, asked, begin, check_that_vivad_heard_exactly, first_answer, hear

pytest_plugins = ["test_room_rig"]


@pytest.fixture
def wire():
    """Stands between the backend and vivad, so that another server can take a dead one's address."""
    with Relay() as relay:
        yield relay


def test_a_dropped_socket_loses_no_audio_and_repeats_none(site, room_server):
    recruiter, applicant = site.room(questions=1)
    begin(applicant)
    # First the backend has pieces that the page still keeps, and then it lacks pieces that the page has sent.
    for direction in ("downward", "upward"):
        applicant.record(2)
        site.relay.losing = direction
        applicant.record(3)
        site.relay.cut()
        expect(applicant["#status"]).to_contain_text("still recording")
        applicant.record(2)
        site.relay.down = False
        expect(applicant["#status"]).to_have_text("Recording")
    hear(applicant, "payment system")
    site.relay.cut()
    applicant.record(2)
    applicant["#end"].click()
    site.relay.down = False
    turn = first_answer(recruiter)
    check_that_vivad_heard_exactly(applicant.recording(0), turn, room_server)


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


def test_a_killed_replica_costs_nothing_and_losing_both_pauses_the_room(own_site, serve, room_server):
    replicas = [serve(MODELS), serve(MODELS)]
    recruiter, applicant = own_site(replicas).room(questions=2)
    begin(applicant)
    hear(applicant, "developer")
    survivor, victim = sorted(replicas, key=lambda replica: replica.metrics()["vivad_open_interviews"])
    assert victim.metrics()["vivad_open_interviews"] == 1
    victim.close()
    applicant.record(8)
    hear(applicant, "payment system")
    applicant["#end"].click()

    asked(applicant, 2)
    assert {view["phase"] for view in applicant.views()} <= {"waiting", "connecting", "answering", "asking"}
    turn, following = recruiter.wait_for(lambda view: view["turns"][0]["marks"] is not None)["turns"]
    assert turn["marks"] and following["problems"] in ([], [{"kind": "recited", "detail": ""}])

    survivor.close()
    check_that_vivad_heard_exactly(applicant.recording(0), turn, room_server)
    expect(applicant["#problem"]).to_contain_text("interrupted")
    expect(applicant["#join"]).to_be_enabled()
    expect(recruiter["#problem"]).to_contain_text("vivad stopped")
    assert "UNAVAILABLE" not in "".join(applicant.messages + recruiter.messages)


@pytest.mark.parametrize("death", [signal.SIGTERM, signal.SIGKILL])
def test_the_text_outlives_vivad_and_the_answer_goes_on_from_it(own_site, serve, wire, room_server, death):
    victim = serve(WHISPER_TINY + "window = 'fitted'\n")
    wire.lead_to(victim)
    recruiter, applicant = own_site([wire]).room(questions=2)
    begin(applicant)
    hear(applicant, "payment system")
    victim.process.send_signal(death)
    expect(applicant["#problem"]).to_contain_text(re.compile("was interrupted. The text below is kept"))
    expect(recruiter["#problem"]).to_contain_text("vivad stopped, or the connection to it was lost")
    expect(recruiter[".doubt"].first).to_contain_text(re.compile("vivad was interrupted after “.+”"))
    kept = recruiter[".answer"].text_content()
    assert "payment system" in kept.lower() and applicant["#captions"].text_content() == kept

    wire.lead_to(room_server)
    begin(applicant)
    hear(applicant, re.compile(re.escape(kept) + r" \w"))
    applicant["#end"].click()
    asked(applicant, 2)
    turn = first_answer(recruiter)
    assert turn["text"].startswith(f"{kept} ") and [gap["cause"] for gap in turn["gaps"]] == ["interrupted"]
    assert "UNAVAILABLE" not in "".join(applicant.messages + recruiter.messages)


def test_marks_are_made_once_vivad_is_back(own_site, wire, room_server):
    wire.lead_to(room_server)
    recruiter, applicant = own_site([wire]).room(questions=2)
    begin(applicant)
    hear(applicant, "payment system")
    applicant["#end"].click()
    first_answer(recruiter)
    wire.cut()
    expect(applicant["#problem"]).to_contain_text("interrupted")
    # The client has given up on the marks by the time that it gives up on this start.
    applicant["#join"].click()
    expect(applicant["#problem"]).to_contain_text("cannot be reached")
    wire.lead_to(room_server)
    turn = recruiter.wait_for(lambda view: view["turns"][0]["marks"] is not None)["turns"][0]
    assert turn["marks"] and not turn["problems"]
    applicant["#join"].click()
    asked(applicant, 2)


def test_a_start_that_fails_gives_its_true_cause(own_site, serve, wire):
    wire.down = True
    site = own_site([wire])
    recruiter, applicant = site.room(questions=1)

    def start(told, recruiter_told):
        applicant["#join"].click()
        expect(applicant["#problem"]).to_contain_text(told)
        expect(recruiter["#problem"]).to_contain_text(recruiter_told)
        assert applicant["#join"].text_content() == "Start" and "Continue" not in applicant["main"].inner_text()

    start("cannot be reached", "vivad cannot be reached")
    wire.lead_to(serve(TINY_EMBEDDER))
    start("not set up correctly", re.compile("vivad refused the interview. .*speech"))
    wire.cut()
    wire.lead_to(serve(f"[server]\nmax_interviews = 1\n{WHISPER_TINY}"))
    begin(site.room(questions=1)[1])
    start("is full", "vivad is full")


def test_a_recording_that_vivad_cannot_read_is_not_called_an_outage(site):
    garble = """
    MediaRecorder.prototype.start = function () {
      setInterval(() => this.ondataavailable({ data: new Blob(["no audio ".repeat(10_000)]) }), 250);
    };
    """
    recruiter, applicant = site.room(questions=1, script=garble)
    applicant["#join"].click()
    expect(applicant["#problem"]).to_contain_text("could not take the recording")
    expect(recruiter["#problem"]).to_contain_text("vivad refused what the room sent")


def test_an_outage_that_outlasts_the_stream_keeps_the_text_and_tells_what_was_lost(own_site, room_server):
    site = own_site([room_server], "--absence-seconds=4")
    recruiter, applicant = site.room(questions=1)
    begin(applicant)
    hear(applicant, "payment system")
    streams = room_server.metrics()["vivad_open_interviews"]
    site.relay.cut()
    expect(applicant["#status"]).to_contain_text("what you say now will be lost")
    until(lambda: room_server.metrics()["vivad_open_interviews"] < streams, TIMEOUT_S)
    site.relay.down = False
    expect(applicant["#problem"]).to_contain_text(re.compile("down for too long.*after it is lost"))
    expect(recruiter[".doubt"].first).to_contain_text("The applicant was offline after")
    begin(applicant)
    applicant["#end"].click()
    assert "payment system" in recruiter.wait_for(lambda view: view["phase"] == "done")["turns"][0]["text"].lower()


def test_a_tab_that_is_replaced_during_an_outage_tells_what_it_never_sent(site):
    recruiter, first = site.room(questions=1)
    begin(first)
    hear(first, "developer")
    first.page.context.set_offline(True)
    site.relay.cut()
    first.record(8)
    site.relay.down = False
    second = site.open(first.page.url)
    expect(second["#problem"]).to_contain_text("anything that you said after it is lost")
    first.page.context.set_offline(False)
    expect(first["#problem"]).to_contain_text(re.compile(r"another tab.*The last [1-9]\d* s .* were not received"))
    expect(recruiter[".doubt"].first).to_contain_text("opened again after")


def test_a_restarted_backend_is_told_to_both_and_the_record_can_still_be_saved(own_site, room_server):
    site = own_site([room_server])
    recruiter, applicant = site.room(questions=1)
    begin(applicant)
    expect(recruiter[".answer"]).to_contain_text(re.compile(r"\w"))
    site.stop()
    site.start()
    expect(applicant["#problem"]).to_contain_text("together with your answers")
    expect(recruiter["#problem"]).to_contain_text("This page has the only copy")
    with recruiter.page.expect_download() as download:
        recruiter["#save"].click()
    saved = download.value.path().read_text(encoding="utf-8")
    assert json.loads(saved)["turns"][0]["text"] == recruiter[".answer"].text_content()
    assert not any(tab.page.url.partition("#")[2] in saved for tab in (recruiter, applicant))


def test_a_page_whose_view_does_not_change_still_gets_heartbeats(site):
    recruiter, applicant = site.room(questions=1)
    begin(applicant)
    applicant.page.evaluate("recorded.getAudioTracks()[0].enabled = false")
    count = len(recruiter.messages)
    until(lambda: recruiter.page.wait_for_timeout(100) or recruiter.messages[count:].count("null") >= 4, TIMEOUT_S)
    assert recruiter.sockets == 1
