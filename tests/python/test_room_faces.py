"""The room's camera, which here shows a photograph as many times as a test says."""

import base64
import re

import pytest
import vivad
from conftest import VIT, WHISPER_TINY, until
from playwright.sync_api import expect
from test_room_rig import PHONE, TIMEOUT_S, Relay, begin, first_answer, hear, room_module

pytest_plugins = ["test_room_rig"]
MODELS = f"{WHISPER_TINY}window = 'fitted'\n{VIT}"
WHOLE, SQUARE = (640, 360), (224, 224)
# The middle square, from 280 to 1,000, holds neither face.
CAMERA = """
window.faces = 1;
const devices = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = async (wanted) => {
  if (!wanted.video) return devices(wanted);
  const photo = await createImageBitmap(new Blob([Uint8Array.from(atob(PHOTO), (byte) => byte.charCodeAt(0))]));
  const canvas = Object.assign(document.createElement("canvas"), { width: 1280, height: 720 });
  const context = canvas.getContext("2d");
  const draw = () => {
    for (let stripe = 0; stripe < 8; stripe++) {
      context.fillStyle = stripe % 2 ? "tan" : "teal";
      context.fillRect(160 * stripe, 0, 160, 720);
    }
    for (const left of [0, 1000].slice(0, faces)) context.drawImage(photo, 100, 0, 250, 300, left, 200, 280, 336);
  };
  draw();
  setInterval(draw, 100);
  return canvas.captureStream();
};
window.sizes = [];
const send = WebSocket.prototype.send;
WebSocket.prototype.send = function (message) {
  send.call(this, message);
  // Only a frame has an image after its header.
  if (!(message instanceof Blob)) return;
  createImageBitmap(message.slice(9)).then(({ width, height }) => sizes.push([width, height]), () => {});
};
"""


@pytest.fixture(scope="module")
def face_server(data, serve_for_module):
    return serve_for_module(f"{MODELS}[faces]\nmodel = '{data}/models'\n")


class Camera:
    """Begins an interview, and keeps the size of each JPEG that the page sends."""

    def __init__(self, site, data):
        photo = base64.b64encode((data / "images/face_astronaut.png").read_bytes()).decode()
        script = f"const PHOTO = '{photo}';{CAMERA}"
        self.recruiter, self.applicant = site.room(questions=1, script=script, viewport=PHONE)
        self.applicant["#use-camera"].check()
        begin(self.applicant)

    @property
    def sizes(self):
        return [tuple(size) for size in self.applicant.page.evaluate("sizes")]

    def show(self, faces, frames):
        self.applicant.page.evaluate(f"faces = {faces}")
        wanted = len(self.sizes) + frames
        until(lambda: len(self.sizes) >= wanted, TIMEOUT_S)

    def preview_shape(self):
        box = self.applicant["#preview"].bounding_box()
        return box["width"] / box["height"]

    def finish(self):
        hear(self.applicant, "payment system")
        self.applicant["#end"].click()
        return first_answer(self.recruiter)


def test_whole_frames_with_no_face_or_two_are_counted_and_left_out(own_site, face_server, data):
    camera = Camera(own_site([face_server]), data)
    camera.show(faces=0, frames=4)
    camera.show(faces=2, frames=3)
    camera.show(faces=1, frames=4)
    assert camera.preview_shape() == pytest.approx(16 / 9, abs=0.05) and camera.applicant.fits()
    turn = camera.finish()

    assert set(camera.sizes) == {WHOLE}
    total, counts = turn["left_out"]["of"], turn["left_out"]["counts"]
    # A busy server drops frames, and one may be taken just as the picture changes.
    assert 1 <= counts["no_face"] <= 5 and 1 <= counts["several"] <= 4 and counts["blank"] == 0
    assert turn["expression"]["frames"] + counts["no_face"] + counts["several"] == total <= len(camera.sizes)
    expect(camera.recruiter[".left-out"]).to_contain_text(
        f"(of {total}): {counts['no_face']} with no face found, {counts['several']} with several faces."
    )


def test_a_replica_with_no_detector_gets_squares_and_the_answer_goes_on(own_site, face_server, room_server, data):
    with Relay() as wire:
        wire.lead_to(face_server)
        camera = Camera(own_site([wire]), data)
        camera.show(faces=0, frames=2)
        assert set(camera.sizes) == {WHOLE}
        wire.cut()
        wire.lead_to(room_server)
        camera.applicant.wait_for(lambda view: not view["whole_frames"])
        camera.show(faces=0, frames=4)
        assert camera.sizes[-3:] == [SQUARE] * 3 and camera.preview_shape() == 1
        turn = camera.finish()
    # No whole frame had a face, so only squares can have given figures.
    assert 1 <= turn["expression"]["frames"] <= camera.sizes.count(SQUARE)
    assert not turn["gaps"] and {view["take"] for view in camera.applicant.views()} == {0, 1}


def test_a_server_with_no_detector_gets_only_squares(site, data):
    camera = Camera(site, data)
    camera.show(faces=2, frames=3)
    turn = camera.finish()
    assert set(camera.sizes) == {SQUARE} and turn["expression"]["frames"] and turn["left_out"] is None


@pytest.mark.parametrize(
    ("language", "told"),
    [
        ("en", r"\(of 7\): 5 with no face found, 2 blank\. .* says nothing about the applicant"),
        ("ko", "7개 중 .*: 얼굴을 찾지 못한 프레임 5개, 빈 프레임 2개.*판단이 아닙니다"),
    ],
)
def test_an_answer_with_no_face_at_all_has_counts_and_no_figures(site, language, told):
    transcript = vivad.Transcript("One.", "en", (), 1, None, None)
    features = vivad.FeatureSummary((), (), (), 0, blank_count=2, no_face_count=5)
    answer = vivad.Answer(0, "", transcript, features, 0, "end_answer", 1)
    recruiter = site.showing(room_module("state").Turn("First?", answer=answer), language=language)
    expect(recruiter[".left-out"]).to_contain_text(re.compile(told))
    assert recruiter[".turn"].locator("details, .doubt, .problem").count() == 0
