"""Ranking, over gRPC and as Cohere's and Jina's clients call it."""

import textwrap
import unicodedata

import cohere
import httpx
import pytest
import vivad
from conftest import MINILM

SECTIONS = [
    "😀 안녕하세요. 백엔드 개발자입니다.",
    "경력\n\n가온페이 (2019 ~ 2022)\n결제 서버를 Kotlin으로 개발했습니다.",
    "누리물류 (2022 ~ 현재)\n\n- 배송 경로 최적화\n- Kafka 클러스터 운영",
    "기술\n\nPython\nGo",
    "Rust는 실무에서 써 본 적은\n\n없습니다.",
    "학력\n컴퓨터공학 학사",
    "[취미]\n주말마다 산에 오릅니다.",
]
RESUME = "\n\n".join(SECTIONS[:-1]) + "\n" + SECTIONS[-1]


@pytest.fixture(scope="module")
def server(serve_for_module, data):
    return serve_for_module(MINILM)


@pytest.fixture
def client(server):
    with vivad.Client(server.grpc) as client:
        yield client


def passages(client, document):
    return sorted(client.rank("경력", document, passages=True), key=lambda result: result.start)


@pytest.mark.parametrize(
    "save", [str, lambda text: text.replace("\n", "\r\n"), lambda text: unicodedata.normalize("NFD", text)]
)
def test_passages_are_cut_at_blank_lines_and_keep_their_headings(client, save):
    document = save(RESUME)
    found = passages(client, document)
    assert [one.text for one in found] == [save(section) for section in SECTIONS]
    for one in found:
        units = document.encode("utf-16-le")[2 * one.start_utf16 : 2 * one.end_utf16]
        assert document[one.start : one.end] == units.decode("utf-16-le") == one.text


def test_a_long_wrapped_paragraph_is_cut_between_its_sentences(client):
    sentences = [f"{number}번째 과제에서는 정산 배치의 처리 시간을 절반으로 줄였습니다." for number in range(40)]
    found = passages(client, "프로젝트\n" + textwrap.fill(" ".join(sentences), 35))
    assert len(found) > 3 and all(one.text.endswith("줄였습니다.") for one in found)
    assert " ".join(one.text for one in found).split() == ["프로젝트", *" ".join(sentences).split()]


def test_both_a_rare_word_and_a_meaning_with_no_shared_word_are_found(client):
    for query, section in [("Kafka를 써 보셨나요?", 2), ("I hike in the mountains.", 6), ("코틀린 결제", 1)]:
        assert client.rank(query, RESUME, passages=True)[0].text == SECTIONS[section]


def test_a_passage_in_a_long_document_is_found_by_a_short_query_and_a_long_one(client, data):
    rows = [line.split("\t") for line in (data / "text/klue-nli-dev.tsv").read_text().splitlines()[1:301]]
    documents = [" ".join(row[0] for row in rows[first::10]) for first in range(10)]
    best = [client.rank(rows[number][1], documents, top_n=1)[0] for number in range(30)]
    assert sum(one.index == number % 10 and rows[number][0] in one.text for number, one in enumerate(best)) >= 28
    for first in range(10):
        claims = [row[1] for row in rows[first::10][:3] + rows[(first + 1) % 10 :: 10][:1]]
        posting = "\n\n".join(["저희와 함께 성장할 동료를 찾습니다. 많은 지원 바랍니다."] * 10 + claims)
        assert client.rank(posting, documents)[0].index == first


def test_a_postings_benefits_and_steps_do_not_outweigh_its_job(client):
    steps = "서류 전형, 1차 면접, 2차 면접, 처우 협의"
    benefits = "유연근무제, 재택근무, 건강검진, 식대 및 도서 구입비"
    posting = f"[주요 업무]\n- 결제 서버 개발\n\n[복리후생]\n{benefits}\n\n[전형 절차]\n{steps}"
    recruiter = f"경력\n인사팀에서 {steps}를 맡았고 {benefits}를 관리했습니다."
    assert [one.index for one in client.rank(posting, [recruiter, RESUME])] == [1, 0]
    with pytest.raises(TypeError, match="a list of documents"):
        client.rank(posting, {"first": RESUME})


def test_coheres_and_jinas_forms_give_the_same_order_as_grpc(server, client):
    documents, query = [SECTIONS[6], "", RESUME, SECTIONS[0]], "결제 서버 개발"
    expected = [(one.index, pytest.approx(one.score)) for one in client.rank(query, documents)]
    assert [expected[0][0], expected[-1]] == [2, (1, 0)]
    old = cohere.Client("key", base_url=server.http).rerank(
        query=query, documents=[{"text": text} for text in documents], return_documents=True
    )
    assert [(one.index, one.relevance_score) for one in old.results] == expected
    assert old.results[0].document.text == RESUME
    new = cohere.ClientV2("key", base_url=server.http).rerank(model="any", query=query, documents=documents, top_n=2)
    assert [(one.index, one.relevance_score) for one in new.results] == expected[:2]
    body = {"model": "jina-reranker", "query": query, "documents": documents, "return_documents": False}
    jina = httpx.post(f"{server.http}/v1/rerank", json=body).json()
    assert jina["results"][0]["passage"]["text"] == SECTIONS[1] and jina["usage"]["total_tokens"] > 0


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"query": " \n"}, "the query is empty"),
        ({"query": "가나다.\n\n" * 257}, "more than 256 passages"),
        ({"documents": ["가"] * 2049}, "`limits.texts` is 2048"),
        ({"documents": ["가나다.\n\n" * 16_385]}, "`limits.passages` is 16384"),
        ({"documents": ["가" * 6_000_000]}, "`limits.passages` is 16384"),
        ({"documents": [{"title": "가"}]}, "`documents[0]` must be"),
        ({"rank_fields": ["title"]}, "`rank_fields` is not supported"),
        ({"top_n": 0}, "`top_n` must be"),
    ],
)
def test_bad_input_is_refused_by_name(tiny, change, words):
    reply = httpx.post(f"{tiny.http}/v1/rerank", json={"query": "가", "documents": ["나"]} | change, timeout=60)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_a_resume_is_embedded_once_for_each_key(serve, data):
    server = serve(MINILM, env={"VIVAD_API_KEYS": "one,two", "VIVAD_ADMIN_KEYS": "admin"})

    def embedded(key, query):
        with vivad.Client(server.grpc, api_key=key) as client:
            client.rank(query, RESUME)
        with vivad.Client(server.grpc, api_key="admin") as admin:
            return admin.status().models["embedding"].items

    first = embedded("one", "결제")
    assert [embedded("one", "배송") - first, embedded("two", "배송") - first] == [1, 2 + len(SECTIONS)]
