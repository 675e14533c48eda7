"""What a caller sends reaches no log, metric, error message or file."""

import base64
import copy
import re
from pathlib import Path

import grpc
import httpx
from conftest import FIXTURES, ROOT, TINY_EMBEDDER, TINY_LLM, VIT, WHISPER_TINY
from routes import INFERENCE, METHODS, http_calls, rpc

MARK = "zq7mark"
TEXT = f"{MARK} 비밀표지"
# What the sample says.
SPOKEN = "payment"
# These tell the caller, and nobody else, which name or schema keyword was wrong.
NAMING = re.compile("there is no adapter `|has no language `|`tool_name` is `|`(type|required|x-quote-from)` at /")


def spoilt(value):
    """Copies of a request, each with one value swapped for the mark: alone, in a list and in an object."""
    yield from [TEXT, [TEXT], {"type": TEXT}, [[TEXT]]]
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []:
        for other in spoilt(value[key]):
            changed = copy.copy(value)
            changed[key] = other
            yield changed


def over_http(server, audio):
    with httpx.Client(base_url=server.http, headers={"authorization": "Bearer key"}, timeout=600) as client:
        calls = http_calls(TEXT, audio)
        replies = [client.request(method, f"{path}?q={MARK}", **options) for method, path, options in calls]
        assert {reply.status_code for reply in replies} == {200}
        assert SPOKEN in replies[0].text and MARK in replies[1].text
        for method, path, options in calls:
            replies += [client.request(method, path, json=body) for body in spoilt(options.get("json"))]
            for content in [TEXT, f'{{"model": "{TEXT}', TEXT * 100_000]:
                replies.append(client.request(method, path, content=content))
            replies.append(client.request(method, path, headers={"authorization": f"Bearer {MARK}"}, **options))
            replies += [client.request(method, f"{path}/{TEXT}"), client.request(MARK, path)]
        for field in ["response_format", "temperature", "timestamp_granularities[]", "language"]:
            replies.append(client.post(calls[0][1], files={"file": audio}, data={field: TEXT}))
        replies.append(client.post(calls[0][1], files={"file": (TEXT, TEXT * 100)}))
    assert {reply.status_code for reply in replies} == {200, 400, 401, 404, 405, 413}
    return [reply.text for reply in replies if reply.status_code != 200]


def over_grpc(server, audio):
    sound, junk = (base64.b64encode(data).decode() for data in [audio, TEXT.encode() * 100])
    image = base64.b64encode((FIXTURES / "images/grey.jpg").read_bytes() + TEXT.encode()).decode()
    history = [{"role": "user", "content": TEXT}, {"role": "assistant", "toolCalls": [{"argumentsJson": f'"{TEXT}"'}]}]
    chat = {"messages": history, "maxTokens": 8, "sources": {"cv": TEXT}}
    live = [{"start": {"options": {"prompt": TEXT}, "partials": True}}, {"audio": sound}]
    live += [{"frame": {"crop": {"image": one}}} for one in [image, junk]] + [{"endAnswer": {"id": TEXT}}]
    good = [
        ("Transcribe", {"audio": sound, "options": {"prompt": TEXT}}),
        ("StreamInterview", *live),
        ("ExtractFeatures", {"crops": [{"image": image}, {"image": junk}]}),
        ("Embed", {"texts": [TEXT]}),
        ("Rank", {"query": TEXT, "documents": [TEXT]}),
        *[
            (method, chat | {"jsonSchema": '{"type": "string", "x-quote-from": "cv"}'})
            for method in ["Generate", "GenerateStream"]
        ],
    ]
    bad_chats = [
        {"messages": [{"role": TEXT}]},
        {"messages": [{"role": "user", "content": TEXT * 1000}]},
        {"messages": [{"role": "assistant", "toolCalls": [{"argumentsJson": TEXT}]}]},
        {"jsonSchema": TEXT},
        {"jsonSchema": '{"type": "integer", "x-number-from": "cv"}', "sources": {"cv": "비밀표지"}},
        {"tools": [{"name": "note", "parametersJson": TEXT}]},
        {"regex": f"({TEXT}"},
        {"larkGrammar": f"start: {TEXT}"},
        {"stop": [TEXT] * 100},
        {"adapter": TEXT},
        {"toolName": TEXT, "tools": [{"name": "note"}]},
        {"expectedAdapterDigest": TEXT},
        {"transcriptSources": {"said": {"text": TEXT, "segments": [{"text": MARK}]}}},
    ]
    bad = [
        ("Transcribe", {"audio": junk}),
        ("StreamInterview", {"audio": sound}),
        ("StreamInterview", {"start": {}}, {"audio": junk}),
        ("Embed", {"texts": [TEXT * 1000], "overflow": "OVERFLOW_REJECT"}),
        ("Embed", {"texts": [TEXT * 100_000]}),
        ("Rank", {"query": f"{TEXT}.\n\n" * 300, "documents": [TEXT]}),
        (MARK, b""),
        *[("Generate", chat | change) for change in bad_chats],
    ]
    with grpc.insecure_channel(server.grpc) as channel:
        assert {rpc(channel, INFERENCE + method, *messages, key="key") for method, *messages in good} == {("OK", "")}
        refusals = [rpc(channel, INFERENCE + method, *messages, key="key") for method, *messages in bad]
        refusals += [rpc(channel, path, b"\xff" + TEXT.encode(), key=key) for path in METHODS for key in ["key", MARK]]
    assert "OK" not in dict(refusals)
    return [message for _, message in refusals]


def test_a_mark_sent_through_every_route_and_error_path_is_found_nowhere(serve, data, tmp_path):
    config = f"limits.request_size = '1MiB'\n{WHISPER_TINY}{VIT}{TINY_EMBEDDER}{TINY_LLM}"
    server = serve(
        config, env={"VIVAD_LOG": "trace", "RUST_LOG": "trace", "VIVAD_API_KEYS": "key", "TMPDIR": str(tmp_path)}
    )
    audio = (ROOT / "crates/cli/samples/answer.opus").read_bytes()

    def written():
        """Bytes that the process has sent towards any disk, in files that it has deleted too."""
        return int(Path(f"/proc/{server.process.pid}/io").read_text().split("\nwrite_bytes:")[1].split()[0])

    before = written()
    messages = over_http(server, audio) + over_grpc(server, audio)
    metrics = httpx.get(f"{server.http}/metrics", headers={"authorization": "Bearer key"}).text
    assert len(server.records()) > len(messages) > 200 and "vivad_requests_total" in metrics
    messages = [message for message in messages if not NAMING.search(message)]
    leaks = [
        line
        for line in [*messages, *(server.log() + metrics).splitlines()]
        if any(mark in line for mark in [MARK, "비밀", SPOKEN])
    ]
    assert not sorted(set(leaks))
    assert {path.name for path in [*server.folder.iterdir(), *tmp_path.iterdir()]} == {"log", "models.toml"}
    assert written() - before < len(server.log()) + 256 * 1024
