"""The interview room in a real Chromium: what each page is shown, and who may see it."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pytest
import vivad
from conftest import until
from playwright.sync_api import expect
from test_room_rig import (
    MARKUP,
    NO_FRAMES,
    PHONE,
    RESUME,
    TIMEOUT_S,
    asked,
    begin,
    hear,
    room_module,
)

pytest_plugins = ["test_room_rig"]
APPLICANT_FIELDS = {"phase", "take", "language", "hands_free", "questions", "asked", "draft", "offer", "closing"}
APPLICANT_FIELDS |= {"speaking", "heard_nothing", "cause", "choices", "expires_at", "received", "absence_s"}
APPLICANT_FIELDS |= {"whole_frames"}
BROKEN_WORDS = """() => {
  const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  const broken = [];
  while (texts.nextNode()) {
    for (const word of texts.currentNode.data.matchAll(/[가-힣]+/g)) {
      const range = new Range();
      range.setStart(texts.currentNode, word.index);
      range.setEnd(texts.currentNode, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map(({ top }) => top)).size > 1) broken.push(word[0]);
    }
  }
  return broken;
}"""
WORD_KEYS = """async (path) => {
  const keys = (words) => Object.entries(words).map(([key, value]) => [key, typeof value === "object" && keys(value)]);
  return Object.values((await import(path)).WORDS).map(keys);
}"""


def test_the_recruiter_sees_marks_and_figures_and_the_applicant_never_does(site):
    recruiter, applicant = site.room(questions=2, resume=RESUME, viewport=PHONE)
    applicant["#use-camera"].check()
    assert applicant.fits()
    begin(applicant)
    hear(applicant, "payment system")
    applicant["#end"].click()

    question = asked(applicant, 2)["text"]
    expect(applicant["#question"]).to_have_text(question)
    turn, following = recruiter.wait_for(lambda view: view["turns"][0]["marks"] is not None)["turns"]
    assert turn["problems"] == [] and following["problems"] in ([], [{"kind": "recited", "detail": ""}])
    streamed = {view["draft"] for view in applicant.views()}
    # The question is sampled. A fixed one that stands in for it, or one of a few words, has no pieces to show.
    is_fixed = question == room_module("prompts").SCRIPTS["en"].spare_question
    assert len(streamed - {""}) > 1 or is_fixed or len(question.split()) < 5, question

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

    assert all(view.keys() == APPLICANT_FIELDS for view in applicant.views())
    told = json.dumps(applicant.views(), ensure_ascii=False)
    script = room_module("prompts").SCRIPTS["en"]
    assert not room_module("recital").recites(script, told)
    for secret in [script.ask_marks.strip(), recruiter.page.url.partition("#")[2], turn["expression"]["figures"][0]]:
        assert json.dumps(secret, ensure_ascii=False).strip('"') not in told


def test_the_recruiter_is_shown_doubtful_text_background_speech_and_sound_that_gave_none(site):
    segments = [SimpleNamespace(text=text, doubtful=doubtful) for text, doubtful in [("Sure.", False), (MARKUP, True)]]
    transcript = SimpleNamespace(text=f"Sure. {MARKUP}", segments=segments, speakers=(), background=segments[1:])
    transcript.rejected = [SimpleNamespace(start_s=1, end_s=3.5)]
    answer = SimpleNamespace(transcript=transcript, features=NO_FRAMES)
    turn = room_module("state").Turn(MARKUP, answer=answer)
    turn.note_gap("interrupted")
    recruiter = site.showing(turn)
    expect(recruiter[".doubt"]).to_contain_text(
        ["may be missing", MARKUP, "not counted", "2.5 s of sound gave no text"]
    )
    assert recruiter["img, b"].count() == 0


def marked_turn(server, answer, resume):
    """A turn with the marks that the room's own `Marker` gets from vivad."""
    state = room_module("state")
    turn = state.Turn("First?", kept=[vivad.Segment(answer, 0, 1, 0, ())])

    async def mark():
        async with vivad.AsyncClient(server.grpc) as client:
            await room_module("marks").Marker(client, state.Room(resume, "en", 1, True, [turn], 0)).make(turn)

    # Playwright runs a loop in this thread.
    with ThreadPoolExecutor() as pool:
        pool.submit(asyncio.run, mark()).result()
    assert turn.problems == []
    return turn


def joined(tab, place):
    return "".join(tab[place].all_text_contents())


def test_a_quote_is_a_whole_sentence_and_is_marked_to_its_end(site, room_server):
    # Each text is one sentence, so there is only one quote to give.
    answer = f"I built 🙂🙂 a payment system {MARKUP} " + "and then a ledger " * 5 + "but never ran it."
    resume = "Built 🙂🙂 a payment system, but never ran it."
    turn = marked_turn(room_server, answer, resume)
    recruiter = site.showing(turn, resume=resume)
    for place, text in [(".answer", answer), ("#resume", resume)]:
        assert joined(recruiter, f"{place} mark") == joined(recruiter, f"{place} .sentence") == text
    assert recruiter["img, b"].count() == 0


def test_an_answer_and_a_resume_with_no_short_sentence_are_not_refused(room_server):
    answer = "I built a payment system " + "and then I built one more " * 16
    turn = marked_turn(room_server, answer, "Built " + "a payment system and " * 20 + "a ledger")
    assert {(cited.source, cited.start, cited.end) for cited in turn.citations} == {("answer", 0, len(answer) - 1)}


def test_part_of_a_sentence_is_shown_in_the_whole_of_it_after_an_emoji(site, room_server):
    quote, sentence = "Go는 실무에서 사용", "Rust🦀와 Go는 실무에서 사용해 본 적이 없습니다."
    texts = {"answer": f"네 🙂🙂 맞습니다. {sentence} 배우고 싶습니다.", "resume": f"🙂 {MARKUP}\n\n{sentence}\n\n끝."}
    quotes = {source: {"type": "string", "x-quote-from": source, "enum": [quote]} for source in texts}
    with vivad.Client(room_server.grpc) as client:
        schema = {"type": "object", "properties": quotes, "required": list(texts), "additionalProperties": False}
        citations = client.generate("Quote.", schema=schema, sources=texts).citations
    turn = room_module("state").Turn("First?", kept=[vivad.Segment(texts["answer"], 0, 1, 0, ())], citations=citations)
    recruiter = site.showing(turn, resume=texts["resume"])
    for source, place in [("answer", ".answer"), ("resume", "#resume")]:
        shown = [joined(recruiter, f"{place} {part}") for part in ("mark", ".sentence", "")]
        assert shown == [quote, sentence, texts[source]]
    assert recruiter["img, b"].count() == 0


def test_a_refused_microphone_is_explained_and_can_be_allowed_later(site):
    recruiter, applicant = site.room(questions=1, language="ko", permissions=(), viewport=PHONE)
    applicant["#use-camera"].check()
    applicant["#join"].click()
    expect(applicant["#problem"]).to_contain_text("마이크가 차단")
    assert applicant.fits() and recruiter.views()[-1]["phase"] == "waiting"
    applicant.page.context.grant_permissions(["microphone"])
    begin(applicant)
    expect(applicant["#problem"]).to_contain_text("카메라 없이")


def test_a_korean_room_is_korean_throughout_and_breaks_between_words(site):
    recruiter, applicant = site.room(
        questions=1, language="ko", resume="지원자 가\n" + "자동화했습니다 " * 30, viewport=PHONE
    )
    lobby = site.open(site.lobby)
    lobby["#language"].select_option("ko")
    expect(lobby["#rooms"]).to_contain_text("지원자를 기다리는 중")
    expect(applicant["#join"]).to_be_enabled()
    for tab, place in [(recruiter, "main"), (applicant, "main"), (lobby, "header, button, label > span, .note")]:
        tab.page.set_viewport_size(PHONE)
        shown = tab.page.title() + "".join(tab[place].all_inner_texts())
        assert tab.page.title() and not re.search("[A-Za-z]{3}", shown)
        assert tab["html"].get_attribute("lang") == "ko" and tab.fits() and tab.page.evaluate(BROKEN_WORDS) == []
    for module in ("words", "recruiter-words"):
        english, korean = lobby.page.evaluate(WORD_KEYS, f"/static/{module}.js")
        assert english == korean


def test_finish_stays_on_a_small_screen_and_a_reload_keeps_the_camera(site):
    _, applicant = site.room(questions=1, viewport={"width": 360, "height": 640})
    applicant["#use-camera"].check()
    begin(applicant)
    applicant.page.reload()
    expect(applicant["#use-camera"]).to_be_checked()
    begin(applicant)
    expect(applicant["#preview"]).to_be_visible()

    view = applicant.views()[-1] | {"received": 0}
    view["asked"] |= {"text": "Why? " * 100, "captions": "And so on. " * 300}
    applicant.page.route_web_socket(re.compile(""), lambda opened: opened.send(json.dumps(view)))
    applicant.page.reload()
    begin(applicant)
    applicant.page.evaluate("scrollTo(0, 0)")
    expect(applicant["#end"]).to_be_in_viewport(ratio=1)
    assert applicant["#captions"].evaluate("(box) => box.scrollHeight - box.scrollTop - box.clientHeight") < 2


def test_a_second_tab_takes_over_and_deleting_the_room_ends_its_stream(site, room_server):
    recruiter, first = site.room(questions=1)
    begin(first)
    streams = room_server.metrics()["vivad_open_interviews"]
    second = site.open(first.page.url)
    expect(first["#problem"]).to_contain_text("another tab")
    begin(second)
    recruiter.page.on("dialog", lambda dialog: dialog.accept())
    recruiter["#delete"].click()
    for tab in (recruiter, second):
        expect(tab["#problem"]).to_contain_text("its room is closed")
    until(lambda: room_server.metrics()["vivad_open_interviews"] < streams, TIMEOUT_S)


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
