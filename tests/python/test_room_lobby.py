"""How interview rooms are opened, listed and deleted, and how they expire."""

import re
from urllib.error import HTTPError

import pytest
from playwright.sync_api import expect
from test_room_rig import MARKUP, begin, hear

pytest_plugins = ["test_room_rig"]


def test_a_double_click_opens_one_room_and_a_full_backend_lists_rooms_to_delete(own_site, room_server):
    site = own_site([room_server])
    key = site.lobby_key
    lobby = site.open(site.lobby)
    lobby["#resume"].fill(MARKUP)
    lobby["#create"].evaluate("(button) => { button.click(); button.click(); }")
    expect(lobby["#link"]).to_have_value(re.compile("#"))
    [room] = site.call("GET", "/rooms", key)
    applicant_key = lobby["#link"].input_value().partition("#")[2]
    for method, path, wrong in [("GET", "/rooms", room["recruiter_key"]), ("DELETE", "/room", applicant_key)]:
        with pytest.raises(HTTPError, match="403|404"):
            site.call(method, path, wrong)

    for _ in range(63):
        site.call("POST", "/rooms", key, {"resume": "B", "language": "en", "questions": 1})
    lobby.page.go_back()
    expect(lobby["#resume"]).to_have_value(re.compile("Applicant A"))
    lobby["#create"].click()
    expect(lobby["#problem"]).to_contain_text("Delete one below")
    expect(lobby[".listed a"]).to_have_text([MARKUP, *["B"] * 63])
    lobby.page.on("dialog", lambda dialog: dialog.accept())
    lobby[".listed button"].first.click()
    expect(lobby[".listed a"]).to_have_text(["B"] * 63)
    lobby["#create"].click()
    expect(lobby["#link"]).to_have_value(re.compile("#"))


def test_a_delete_during_an_outage_is_refused_in_words(site):
    recruiter, applicant = site.room(questions=1)
    recruiter.page.on("dialog", lambda dialog: dialog.accept())
    site.relay.cut()
    recruiter["#delete"].click()
    expect(recruiter["#refusal"]).to_contain_text("may still be there")
    site.relay.down = False
    recruiter["#delete"].click()
    for tab in (recruiter, applicant):
        expect(tab["#problem"]).to_contain_text("its room is closed")
    assert recruiter["#room"].count() == 0


def test_the_expiry_is_shown_and_spares_a_running_interview(own_site, room_server):
    site = own_site([room_server], f"--room-hours={15 / 3600}")
    recruiter, applicant = site.room(questions=1)
    expect(recruiter["#expiry"]).to_contain_text(re.compile(r"will be deleted on .*\d\d:\d\d"))
    expect(applicant["#expiry"]).to_contain_text("Start before")
    begin(applicant)
    key = site.call("POST", "/rooms", site.lobby_key, {"resume": "B", "language": "en", "questions": 1})
    younger = site.open(f"{site.url}/recruiter#{key['recruiter_key']}")
    expect(younger["#problem"]).to_contain_text("has expired")

    expect(recruiter["#expiry"]).to_contain_text("longer if the interview is still running")
    hear(applicant, "payment system")
    applicant["#end"].click()
    expect(recruiter["#status"]).to_have_text("Finished")
    assert recruiter.views()[-1]["expires_at"] > younger.views()[-1]["expires_at"]
    expect(recruiter["#problem"]).to_contain_text("has expired")
    expect(recruiter[".answer"]).to_contain_text("payment system", ignore_case=True)
    expect(recruiter["#save"]).to_be_visible()
