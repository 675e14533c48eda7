"""Ranking, whole frames and citations, through both Python clients."""

import dataclasses
import subprocess
from collections.abc import Sequence
from typing import Annotated

import numpy as np
import pytest
import vivad
from conftest import MINILM, TINY_EMBEDDER, TINY_LLM, TINY_VIT, WHISPER_TINY, salt
from pydantic import BaseModel
from test_client import PCM, PHRASE, connect  # noqa: F401 - a fixture

FORM = "🙂 입사 지원서입니다. " + "개인정보의 수집과 이용에 동의합니다. " * 8 + "\n\n"
CAREERS = ["간호사로 환자를 돌보았습니다.", "결제 서버를 개발했습니다.", "화장품 광고를 기획했습니다."]
RESUMES = [FORM + career for career in CAREERS]
FACE_BOX, NO_FACE_BOX = (178, 62, 90, 114), (0, 300, 200, 200)


@pytest.fixture(scope="module")
def text_server(serve_for_module):
    return serve_for_module("[limits]\ntexts = 4\n" + MINILM + TINY_LLM)


@pytest.fixture(scope="module")
def face_server(data, serve_for_module):
    return serve_for_module(f"faces = {{ model = '{data}/models' }}\n{WHISPER_TINY}window = 'fitted'\n{TINY_VIT}")


@pytest.fixture(scope="module")
def plain_server(data, serve_for_module):
    """It has no face detector."""
    return serve_for_module(f"{WHISPER_TINY}window = 'fitted'\n{TINY_VIT}{TINY_EMBEDDER}{TINY_LLM}")


@pytest.fixture
def text(connect, text_server):  # noqa: F811
    return connect(text_server.grpc)


@pytest.fixture
def faces(connect, face_server):  # noqa: F811
    return connect(face_server.grpc)


@pytest.fixture
def plain(connect, plain_server):  # noqa: F811
    return connect(plain_server.grpc)


def js_slice(text, start, end):
    return text.encode("utf-16-le")[2 * start : 2 * end].decode("utf-16-le")


# ---- Ranking ----


def test_documents_come_back_best_first_with_their_best_passage(text):
    ranking = text.rank("결제 서버 개발", iter(RESUMES))
    assert isinstance(ranking, Sequence) and sorted(result.index for result in ranking) == [0, 1, 2]
    best, second, last = ranking
    assert (best.index, best.text) == (1, CAREERS[1]) and 1 >= best.score > second.score >= last.score >= 0
    assert RESUMES[1][best.start : best.end] == js_slice(RESUMES[1], best.start_utf16, best.end_utf16) == best.text
    assert "MiniLM" in ranking.provenance.model
    assert text.rank(salt(), RESUMES).timing.compute_ms > 0  # a query whose vector the server has not kept
    assert (ranking[-1], ranking[1:], len(ranking)) == (last, (second, last), 3)
    first_two = text.rank("결제 서버 개발", RESUMES, top_n=2, background=True)
    assert [result.index for result in first_two] == [best.index, second.index]


def test_a_string_is_one_document_whose_passages_can_be_ranked(text):
    [whole] = text.rank("환자 간호", RESUMES[0])
    passages = text.rank("환자 간호", RESUMES[0], passages=True)
    assert len(passages) > 1 and {passage.index for passage in passages} == {0}
    assert passages[0].text == whole.text == CAREERS[0]
    assert all(RESUMES[0][passage.start : passage.end] == passage.text for passage in passages)


def test_no_documents_give_no_results_and_bad_input_is_refused(text):
    assert list(text.rank("결제", [])) == []
    with pytest.raises(vivad.InvalidRequestError, match="query"):
        text.rank("", RESUMES)
    with pytest.raises(vivad.InvalidRequestError, match="limits.texts"):
        text.rank("결제", ["서버"] * 5)


def test_an_embedded_passage_has_offsets_for_a_browser(text):
    resume = FORM * 4
    *_, last = text.embed(resume, overflow="split").passages[0]
    assert last.start < last.start_utf16
    assert js_slice(resume, last.start_utf16, last.end_utf16) == resume[last.start : last.end]


# ---- Whole frames ----


@pytest.fixture(scope="module")
def one_face(data):
    return data / "images/face_astronaut.png"


@pytest.fixture(scope="module")
def two_faces(one_face, tmp_path_factory):
    path = tmp_path_factory.mktemp("frames") / "two.png"
    inputs = ["-i", one_face, "-i", one_face]
    subprocess.run(["ffmpeg", "-v", "error", *inputs, "-filter_complex", "hstack", path], check=True)
    return path


def test_only_frames_with_one_clear_face_count_in_the_summary(faces, data, one_face, two_faces):
    images, boxes = [one_face, one_face, two_faces, b"no image"], [None, NO_FACE_BOX, None, None]
    features = faces.features(images, boxes=boxes, find_face=True)
    assert (features.face_count[:3], features.ambiguous) == ((1, 0, 2), (False, False, True, False))
    assert features.box[0] == pytest.approx(FACE_BOX, abs=10) and features.box[1] is features.box[3] is None
    assert [error is None for error in features.errors] == [True, True, True, False]
    assert np.isnan(features.embeddings).all(axis=1).tolist() == [False, True, False, True]
    summary = features.summary
    assert (summary.count, summary.no_face_count, summary.ambiguous_count) == (1, 1, 1)
    np.testing.assert_allclose(summary.mean, features.probabilities[0], atol=1e-6)
    assert features.faces.model == f"{data}/models" and features.faces == faces.status().faces


def test_no_face_is_looked_for_unless_asked(faces, one_face):
    features = faces.features(one_face)
    assert (features.face_count, features.box, features.ambiguous) == ((None,), (None,), (False,))
    assert not np.allclose(features.embeddings, faces.features(one_face, find_face=True).embeddings, atol=0.01)


def test_an_interview_finds_the_face_in_every_frame(faces, one_face, two_faces):
    with faces.interview(sample_rate=16000, find_face=True) as live:
        frames = []
        for image, box in [(one_face, None), (one_face, NO_FACE_BOX), (two_faces, None)]:
            live.send_frame(image, box=box)
            frames.append(next(live))
        live.end_answer()
        answer = next(live)
    assert [(frame.face_count, frame.ambiguous) for frame in frames] == [(1, False), (0, False), (2, True)]
    found, empty, _ = frames
    assert found.box == pytest.approx(FACE_BOX, abs=10) and found.probabilities.shape == (len(live.labels),)
    assert (empty.box, empty.error, empty.probabilities.size) == (None, None, 0)
    assert (answer.features.count, answer.features.no_face_count, answer.features.ambiguous_count) == (1, 1, 1)
    assert live.faces is not None and live.faces == faces.status().faces
    assert isinstance(found, vivad.Event) and isinstance(answer, vivad.Event)


def test_one_frame_can_ask_for_its_face(faces, one_face):
    with faces.interview(sample_rate=16000) as live:
        live.send_frame(one_face, find_face=True)
        assert next(live).face_count == 1
        live.send_frame(one_face)
        assert next(live).face_count is None


def test_a_server_without_a_detector_says_so(plain, one_face):
    assert plain.status().faces is None and plain.features(one_face).faces is None
    with pytest.raises(vivad.PreconditionError, match="faces"):
        plain.features(one_face, find_face=True)
    with pytest.raises(vivad.PreconditionError, match="faces"), plain.interview(find_face=True):
        pass
    with plain.interview(sample_rate=16000) as live:
        assert live.faces is None
        live.send_frame(one_face, find_face=True)
        assert "faces" in next(live).error
        live.send_frame(one_face)
        assert next(live).error is None


# ---- Citations ----


class Years(BaseModel):
    years: Annotated[int, vivad.Number("resume")]


class Sentence(BaseModel):
    quote: Annotated[str | None, vivad.Quote("resume", unit="sentence")]


class Both(BaseModel):
    said: Annotated[str, vivad.Quote("earlier", unit="sentence")]
    written: Annotated[str, vivad.Quote("resume")]


def test_a_citation_gives_its_whole_sentence_to_python_and_to_a_browser(text):
    sentence = "🦀 Rust는 3년 동안 사용해 본 적이 없습니다."
    resume = f"🙂 반갑습니다. {sentence} 배우고 싶습니다."
    [cited] = text.generate("?", schema=Years, sources={"resume": resume}).citations
    assert resume[cited.start : cited.end] == js_slice(resume, cited.start_utf16, cited.end_utf16) == "3"
    assert resume[cited.sentence_start : cited.sentence_end] == sentence
    assert js_slice(resume, cited.sentence_start_utf16, cited.sentence_end_utf16) == sentence


def test_a_quote_by_the_sentence_cannot_drop_a_negation(text):
    first, second = "Rust와 Go는 실무에서 사용해 본 적이 없습니다.", "결제 서버는 세 해 동안 만들었습니다."
    sources = {"resume": f"{first} {second}"}
    replies = [text.generate("?", schema=Sentence, sources=sources, temperature=2, seed=seed) for seed in range(12)]
    quotes = {reply.parsed.quote for reply in replies} - {None}
    assert quotes and quotes <= {first, second, sources["resume"]}


def test_an_unknown_unit_is_refused(text):
    class Paragraph(BaseModel):
        quote: Annotated[str, vivad.Quote("resume", unit="paragraph")]

    with pytest.raises(vivad.InvalidRequestError, match="x-quote-unit"):
        text.generate("?", schema=Paragraph, sources={"resume": "결제"})


def cite(client, transcript):
    reply = client.generate("?", schema=Both, sources={"earlier": transcript, "resume": "결제"})
    return sorted(reply.citations, key=lambda citation: citation.pointer)


def test_a_transcript_as_a_source_gives_times_and_doubts(plain):
    transcript = plain.transcribe(bytes(32000) + PCM, sample_rate=16000, word_timestamps=True)
    [segment] = transcript.segments
    said, written = cite(plain, transcript)
    assert (said.source, transcript.text[said.start : said.end], said.doubtful) == ("earlier", transcript.text, False)
    assert said.time_s == (segment.words[0].start_s, segment.words[-1].end_s) and written.time_s is None

    wider = dataclasses.replace(segment, start_s=0, end_s=9, doubtful=True)
    by_word, _ = cite(plain, dataclasses.replace(transcript, segments=(wider,)))
    assert (by_word.time_s, by_word.doubtful) == (said.time_s, True)
    by_segment, _ = cite(plain, dataclasses.replace(transcript, segments=(dataclasses.replace(wider, words=()),)))
    assert by_segment.time_s == (0, 9)


def test_a_transcript_whose_text_was_edited_is_refused(plain):
    with pytest.raises(vivad.InvalidRequestError, match="text"):
        cite(plain, dataclasses.replace(plain.transcribe(PHRASE), text="Good evening."))


def test_a_live_reply_can_cite_an_earlier_answer(plain):
    with plain.interview(sample_rate=16000) as live:
        live.send_audio(PCM)
        live.end_answer()
        earlier = next(event.transcript for event in live if isinstance(event, vivad.Answer))
        live.reply("?", schema=Both, sources={"earlier": earlier, "resume": "결제"})
        live.send_audio(PCM)
        live.finish()
        [done] = [event for event in live if isinstance(event, vivad.ReplyDone)]
    times = {citation.source: citation.time_s for citation in done.result.citations}
    assert times == {"earlier": (earlier.segments[0].start_s, earlier.segments[-1].end_s), "resume": None}
