"""Hands-free rooms in a real Chromium, whose microphone is silent until a test plays a clip into it."""

import base64
import re

import pytest
from conftest import ROOT
from playwright.sync_api import expect
from test_room_rig import asked, begin, hear

pytest_plugins = ["test_room_rig"]
MICROPHONE = """
let context, microphone;
navigator.mediaDevices.getUserMedia = async () => {
  context = new AudioContext();
  microphone = context.createMediaStreamDestination();
  const silence = new ConstantSourceNode(context, { offset: 0 });
  silence.connect(microphone);
  silence.start();
  return microphone.stream;
};
window.play = async (clip) => {
  const buffer = await context.decodeAudioData(Uint8Array.from(atob(clip), (byte) => byte.charCodeAt(0)).buffer);
  const source = new AudioBufferSourceNode(context, { buffer });
  source.connect(microphone);
  source.start();
  await new Promise((resolve) => (source.onended = resolve));
};
"""
# It speaks until a test ends the utterance, or the page cancels it.
VOICE = """
window.voices = [
  { name: "online", lang: "en-US", localService: false, default: true },
  { name: "foreign", lang: "de-DE", localService: true },
  { name: "local", lang: "en-GB", localService: true },
  { name: "online", lang: "ko-KR", localService: false },
];
window.utterance = null;
window.SpeechSynthesisUtterance = class {
  constructor(text) {
    this.text = text;
  }
};
Object.assign(speechSynthesis, {
  getVoices: () => voices,
  speak: (given) => (window.utterance = given),
  cancel: () => (window.utterance = null),
});
"""
WORK = ROOT / "crates/cli/samples/answer.opus"


@pytest.fixture
def speech(data):
    """It shares no noun with WORK."""
    return data / "audio/en_jfk.flac"


def say(applicant, clip):
    applicant.page.evaluate("(clip) => play(clip)", base64.b64encode(clip.read_bytes()).decode())


def hands_free_room(site, voice="off"):
    recruiter, applicant = site.room(questions=2, hands_free=True, script=MICROPHONE + VOICE)
    applicant["#voice"].select_option(voice)
    begin(applicant)
    return recruiter, applicant


def topics(recruiter):
    """What each answer of the finished interview is about."""
    turns = recruiter.wait_for(lambda view: view["phase"] == "done")["turns"]
    return [re.findall("payment|americans", turn["text"].lower()) for turn in turns]


def test_an_interview_needs_no_button_and_an_outage_moves_no_word(site, speech):
    recruiter, applicant = hands_free_room(site)
    say(applicant, WORK)
    site.relay.cut()
    # The answer ends on the server, and the applicant, who has seen no new question, goes on.
    applicant.record(8)
    say(applicant, WORK)
    site.relay.down = False
    recruiter.wait_for(lambda view: view["turns"][0]["text"].lower().count("payment") == 2 and len(view["turns"]) == 2)
    expect(applicant["#question"]).to_have_text(asked(applicant, 2)["text"])
    say(applicant, speech)
    assert topics(recruiter) == [["payment", "payment"], ["americans"]]
    expect(applicant["#status"]).to_contain_text("The interview is over")
    recruiter.wait_for(lambda view: all(turn["marks"] for turn in view["turns"]))
    assert not any(view["draft"] for view in applicant.views())


def test_a_question_on_speakers_is_not_heard_and_a_button_interrupts_it(site, speech):
    recruiter, applicant = hands_free_room(site, "speakers")
    expect(applicant["#status"]).to_contain_text("Your microphone is off")
    assert applicant.page.evaluate("[utterance.text, utterance.voice.name]") == [asked(applicant, 1)["text"], "local"]
    say(applicant, speech)  # the voice, as the microphone picks it up
    applicant.page.evaluate("utterance.onend()")
    expect(applicant["#status"]).to_have_text("Recording")
    say(applicant, WORK)

    asked(applicant, 2)
    applicant["#interrupt"].click()
    expect(applicant["#status"]).to_have_text("Recording")
    assert applicant.page.evaluate("utterance") is None
    say(applicant, WORK)
    applicant["#end"].click()
    assert topics(recruiter) == [["payment"], ["payment"]]


def test_speaking_interrupts_a_question_on_headphones_and_finish_still_ends_an_answer(site):
    recruiter, applicant = hands_free_room(site, "headphones")
    expect(applicant["#status"]).to_contain_text("You may answer at any time")
    say(applicant, WORK)
    applicant["#end"].click()
    assert any(view["speaking"] for view in applicant.views())
    asked(applicant, 2)
    applicant["#interrupt"].click()
    expect(applicant["#problem"]).to_contain_text("no words")
    say(applicant, WORK)
    hear(applicant, "payment")
    assert topics(recruiter) == [["payment"], ["payment"]]


def test_no_online_voice_is_offered(site):
    _, applicant = site.room(questions=1, language="ko", hands_free=True, script=VOICE)
    expect(applicant["#voice-label"]).to_contain_text("한국어 음성이 없습니다")
    expect(applicant["#voice"]).to_be_disabled()
