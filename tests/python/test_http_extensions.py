"""vivad's own fields over HTTP: citations, transcripts as sources, passages, priority and the adapter's digest."""

import json
import textwrap

import httpx
import pytest
from conftest import ROOT, TINY_LLM, WHISPER_TINY

NEGATED = "Rust와 Go는 실무에서 사용해 본 적이 없습니다."
SENTENCES = ["👩‍💻 결제 서버를 3년 동안 만들었습니다.", NEGATED, "Kafka 운영"]
SOURCE = f"{textwrap.fill(' '.join(SENTENCES[:2]), 18)}\n- {SENTENCES[2]}"
MESSAGES = [{"role": "user", "content": "Quote."}]
ROUTES = {
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 1},
    "/v1/responses": {"input": "Quote.", "max_output_tokens": 1},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 1},
    "/api/chat": {"messages": MESSAGES, "stream": False, "options": {"num_predict": 1}},
}


def post(server, path, body):
    return httpx.post(server.http + path, json={"model": "base"} | body, timeout=120)


def quote(server, source, seed=0, **keywords):
    schema = {"type": "string", "x-quote-from": "s"} | keywords
    body = {"prompt": "Quote.", "format": schema, "sources": {"s": source}, "stream": False}
    return post(server, "/api/generate", body | {"options": {"seed": seed, "temperature": 2}}).json()


def in_javascript(text, start, end):
    return text.encode("utf-16-le")[2 * start : 2 * end].decode("utf-16-le")


def test_a_quote_that_reverses_its_sentence_comes_with_that_sentence(tiny):
    (cited,) = quote(tiny, SOURCE, const="Rust와 Go는 실무에서 사용")["citations"]
    assert SOURCE[cited["sentence_start"] : cited["sentence_end"]].split() == NEGATED.split()
    for prefix in ["", "sentence_"]:
        start, end, start_utf16, end_utf16 = (
            cited[prefix + name] for name in ["start", "end", "start_utf16", "end_utf16"]
        )
        assert start_utf16 == start + 2 and in_javascript(SOURCE, start_utf16, end_utf16) == SOURCE[start:end]


def test_the_unit_sentence_allows_each_whole_sentence_and_nothing_less(tiny):
    unit = {"x-quote-unit": "sentence"}
    replies = [quote(tiny, SOURCE, seed, maxLength=len(NEGATED), **unit) for seed in range(24)]
    assert {json.loads(reply["response"]) for reply in replies} == set(SENTENCES)
    for (cited,) in (reply["citations"] for reply in replies):
        assert (cited["start"], cited["end"]) == (cited["sentence_start"], cited["sentence_end"])
    for keywords, words in [
        (unit | {"const": "Rust와 Go는 실무에서 사용"}, "offers no such sentence"),
        (unit | {"maxLength": 5}, "offers no such sentence"),
        ({"x-quote-unit": "line"}, "it takes `word` or `sentence`"),
        ({"x-quote-units": "sentence"}, "did you mean"),
    ]:
        assert words in quote(tiny, SOURCE, **keywords)["error"]


def test_a_transcription_is_a_source_whose_citations_have_times(serve, data):
    server = serve(WHISPER_TINY + TINY_LLM)
    files = {"file": (ROOT / "crates/cli/samples/answer.opus").read_bytes()}
    form = {"response_format": "verbose_json", "timestamp_granularities[]": "word"}
    said = httpx.post(f"{server.http}/v1/audio/transcriptions", files=files, data=form, timeout=60).json()
    (word,) = [word for word in said["words"] if word["word"] == "payment"]
    (cited,) = quote(server, said, const="payment")["citations"]
    assert cited["time"] == {"start_s": word["start"], "end_s": word["end"]} and cited["doubtful"] is False
    assert said["text"][cited["start"] : cited["end"]] == "payment"
    (cited,) = quote(server, said | {"words": None}, const="payment")["citations"]
    assert cited["time"] == {"start_s": said["segments"][0]["start"], "end_s": said["segments"][0]["end"]}
    words = [{"word": text, "start": at, "end": at + 1} for at, text in enumerate(["Well", "I", "used", "Go"])]
    openais = {"segments": [{"text": " Well, I used Go.", "start": 0, "end": 9}], "words": words}
    assert quote(server, openais, const="used Go")["citations"][0]["time"] == {"start_s": 2, "end_s": 4}
    assert "not a whole transcript" in quote(server, {"text": said["text"]})["error"]
    assert "`sources.s` must be" in quote(server, ["text"])["error"]


@pytest.mark.parametrize("path", ROUTES)
def test_a_chain_of_calls_cannot_straddle_a_switch_of_adapters(tiny, path):
    digest = post(tiny, path, ROUTES[path] | {"model": "chat"}).json()["provenance"]["adapter_digest"]
    body = ROUTES[path] | {"expected_adapter_digest": digest}
    assert post(tiny, path, body | {"model": "chat"}).status_code == 200
    refusal = post(tiny, path, body | {"model": "other"})
    assert refusal.status_code == 412 and "`expected_adapter_digest` does not match" in refusal.text


@pytest.mark.parametrize("path", ROUTES)
def test_flex_is_background_work_which_stays_out_of_the_latency_histograms(tiny, path):
    def counted(tier):
        assert post(tiny, path, ROUTES[path] | {"service_tier": tier}).status_code == 200
        return sum(value for name, value in tiny.metrics().items() if "time_to_first_token_seconds_count" in name)

    first = counted("auto")
    assert [counted("flex"), counted("default")] == [first, first + 1]
    assert "`service_tier` must be" in post(tiny, path, ROUTES[path] | {"service_tier": "flexible"}).text


def test_embeddings_give_the_passages_that_grpc_does(tiny):
    text = "😀 " + "결제 시스템을 만들었습니다. " * 40
    expected = tiny.call("embed", text, "--overflow=split")["embeddings"][0]["passages"]
    body = {"input": text, "passages": True, "service_tier": "flex"}
    found = post(tiny, "/v1/embeddings", body).json()["data"][0]["passages"]
    for one, other in zip(found, expected, strict=True):
        assert one.pop("embedding") == pytest.approx(other.pop("values"), abs=1e-5) and one == other
    assert found[1]["start_utf16"] == found[1]["start"] + 1
    assert "passages" not in post(tiny, "/v1/embeddings", {"input": text}).json()["data"][0]
