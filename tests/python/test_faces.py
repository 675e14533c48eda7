"""Finding the face in whole frames, beside OpenCV's FaceDetectorYN."""

import base64
import subprocess

import cv2
import httpx
import numpy as np
import pytest
import vivad
from conftest import FIXTURES, TINY_VIT, VIT, VIVAD, WHISPER_TINY

FILE = "face_detection_yunet_2023mar.onnx"
# The middle of the astronaut's face, and the side of the box that the data's notes draw round it.
CENTRE, SIDE = (225, 120), 140


@pytest.fixture(scope="module")
def server(serve_for_module, data):
    return serve_for_module(f"{WHISPER_TINY}{VIT}[faces]\nmodel = '{data}/models'\n")


@pytest.fixture
def client(server):
    with vivad.Client(server.grpc) as client:
        yield client


@pytest.fixture(scope="module")
def photo(data):
    return cv2.imread(str(data / "images/face_astronaut.png"))


def scene(photo, *people, size=(640, 480)):
    """A room with a head and shoulders at each (x, y, scale, degrees). The room is the photo's part with no face."""
    frame = cv2.resize(photo[:280, 330:], size)
    mask = np.zeros(photo.shape[:2], np.uint8)
    mask[:260, 130:320] = 1
    for x, y, scale, degrees in people:
        move = cv2.getRotationMatrix2D(CENTRE, degrees, scale)
        move[:, 2] += (x - CENTRE[0], y - CENTRE[1])
        inside = cv2.warpAffine(mask, move, size) > 0
        frame[inside] = cv2.warpAffine(photo, move, size)[inside]
    return frame


def png(frame):
    return cv2.imencode(".png", frame)[1].tobytes()


def dark(frame, gain):
    noisy = frame * gain + np.random.default_rng(0).normal(0, 1.5, frame.shape)
    return cv2.imdecode(cv2.imencode(".jpg", np.clip(noisy, 0, 255).astype(np.uint8))[1], cv2.IMREAD_COLOR)


def opencv(data, frame):
    """Its boxes, clipped to the frame, the largest first."""
    height, width = frame.shape[:2]
    _, faces = cv2.FaceDetectorYN.create(str(data / "models" / FILE), "", (width, height), 0.7, 0.3).detect(frame)
    faces = sorted([] if faces is None else faces, key=lambda face: -face[2] * face[3])
    return [np.clip([x, y, x + w, y + h], 0, [width, height] * 2) for x, y, w, h, *_ in faces]


def corners(box):
    x, y, width, height = box
    return np.array([x, y, x + width, y + height])


def cosine(a, b):
    return float(a @ b / np.linalg.norm(a) / np.linalg.norm(b))


def test_counts_are_right_and_boxes_are_opencvs(client, data, photo):
    middle = (320, 220, 1.4, 0)
    cases = [
        (photo, 1),
        (cv2.imread(str(data / "images/face_camera_gray.png")), 1),
        (scene(photo, (90, 330, 1, 0)), 1),
        (scene(photo, (620, 40, 1, 0)), 1),
        (scene(photo, (320, 220, 1.4, 30)), 1),
        (scene(photo, (320, 240, 3.5, 0)), 1),
        (scene(photo, (100, 150, 1, 0), size=(301, 333)), 1),
        (dark(scene(photo, middle), 0.1), 1),
        (scene(photo), 0),
        (dark(scene(photo), 0.1), 0),
        (np.zeros((1, 1, 3), np.uint8), 0),
        (scene(photo, (160, 220, 1.2, 0), (480, 220, 1.1, 0)), 2),
        (scene(photo, middle, (560, 80, 0.5, 0)), 2),
    ]
    found = client.features([png(frame) for frame, _ in cases], find_face=True)
    assert found.face_count == tuple(count for _, count in cases)
    for (frame, count), box in zip(cases, found.box, strict=True):
        expected = opencv(data, frame)
        assert len(expected) == count and (box is None) == (count == 0)
        assert box is None or np.abs(corners(box) - expected[0]).max() <= 0.51
    assert [index for index, is_ambiguous in enumerate(found.ambiguous) if is_ambiguous] == [11]
    summary = found.summary
    assert (summary.count, summary.no_face_count, summary.ambiguous_count, summary.blank_count) == (9, 3, 1, 0)
    assert np.allclose(summary.mean, found.probabilities[[*range(8), 12]].mean(axis=0), atol=1e-6)


@pytest.mark.parametrize(
    ("size", "x", "y", "scale", "degrees", "gain"),
    [
        ((640, 480), 320, 220, 1, 0, 1),
        ((640, 480), 110, 350, 1.3, 0, 1),
        ((640, 480), 400, 200, 1.5, 20, 1),
        ((640, 480), 400, 200, 1.5, 0, 0.2),
        ((1920, 1080), 1500, 400, 2.5, 0, 1),
        ((720, 1280), 300, 700, 2, -15, 1),
    ],
)
def test_the_found_crop_is_like_a_box_drawn_round_the_face(client, photo, size, x, y, scale, degrees, gain):
    frame = png(dark(scene(photo, (x, y, scale, degrees), size=size), gain))
    side = round(SIDE * scale)
    drawn = client.features(frame, boxes=[(x - side // 2, y - side // 2, side, side)]).embeddings[0]
    found, whole = (client.features(frame, find_face=find_face).embeddings[0] for find_face in [True, False])
    print(f"cosine {cosine(drawn, found):.3f}, and {cosine(drawn, whole):.3f} for the whole frame")
    assert cosine(drawn, found) >= 0.9 > cosine(drawn, whole)


def test_a_box_says_where_to_look_and_the_face_is_placed_in_the_whole_image(client, photo):
    frame = png(scene(photo, (160, 220, 1.2, 0), (480, 220, 1.1, 0)))
    found = client.features(frame, boxes=[(320, 64, 320, 400)], find_face=True)
    x, y, width, height = found.box[0]
    assert found.face_count == (1,) and abs(x + width / 2 - 480) < 10 and abs(y + height / 2 - 220) < 10


def test_an_empty_chair_stays_out_of_an_answer(client, photo):
    frames = [scene(photo, (200, 200, 1, 0)), scene(photo), scene(photo, (160, 220, 1, 0), (480, 220, 1, 0))]
    with client.interview(sample_rate=16_000, find_face=True) as live:
        for frame in frames:
            live.send_frame(png(frame))
        live.end_answer()
        live.finish()
        (answer,) = [event for event in live if isinstance(event, vivad.Answer)]
    summary = answer.features
    assert (summary.count, summary.no_face_count, summary.ambiguous_count) == (1, 1, 1)
    assert np.allclose(summary.mean, client.features(png(frames[0]), find_face=True).probabilities[0], atol=1e-4)


def test_http_gives_what_the_command_does(server, data):
    path = data / "images/face_astronaut.png"
    expected = server.call("features", path, "--find-face")
    wrapped = base64.encodebytes(path.read_bytes()).decode()
    box = {"x": 0, "y": 0, "width": 9, "height": 9}
    crops = [{"image": f"data:image/png;base64,{wrapped}"}, {"image": wrapped, "box": box}, {"image": "AAAA"}]
    reply = httpx.post(f"{server.http}/v1/features", json={"crops": crops, "find_face": True}, timeout=60).json()
    face, empty, broken = reply["features"]
    assert face == expected["features"][0] and face["face_count"] == 1
    assert (empty["face_count"], empty["embedding"]) == (0, []) and "not JPEG" in broken["error"]
    assert reply["summary"] == expected["summary"] | {"no_face_count": 1}
    assert reply["faces"]["model"] == server.call("status")["faces"]["model"] == f"{data}/models"
    for body, words in [
        ({}, "`crops` is missing"),
        ({"crops": [{"image": "https://example.invalid/a.jpg"}]}, "`crops[0].image` must be base64"),
        ({"crops": [{"image": "", "box": {"x": 1}}]}, "`crops[0].box.y` is missing"),
        ({"crops": [{"image": ""}] * 257}, "`limits.crops` is 256"),
    ]:
        refusal = httpx.post(f"{server.http}/v1/features", json=body)
        assert refusal.status_code == 400 and words in refusal.json()["error"]["message"]


def test_a_config_that_cannot_find_faces_says_why(tmp_path, data):
    (tmp_path / "cut").mkdir()
    (tmp_path / "cut" / FILE).write_bytes((data / "models" / FILE).read_bytes()[:100_000])
    for config, words in [
        (f"{WHISPER_TINY}[faces]\nmodel = '{data}/models'", "[vision], which is missing"),
        (f"{TINY_VIT}[faces]\nmodel = '.'", f"has no {FILE}"),
        (f"{TINY_VIT}[faces]\nmodel = 'cut'", "not a whole ONNX file"),
        (f"{TINY_VIT}[faces]\nmodel = '{FIXTURES.parents[1]}/crates/checks/samples/vit.onnx'", "is not the YuNet"),
    ]:
        (tmp_path / "models.toml").write_text(config)
        result = subprocess.run([VIVAD, "pull"], cwd=tmp_path, capture_output=True, text=True, check=False)
        assert result.returncode == 1 and words in result.stderr, result.stderr
