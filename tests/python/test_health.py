"""The probes and metrics that an operator alerts on change when the fault that they name happens."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import vivad
from conftest import FIXTURES, ROOT, TINY_EMBEDDER, TINY_LLM, WHISPER_TINY, long_chat, until
from huggingface_hub import snapshot_download


def generate(server, prompt, tokens):
    body = long_chat(tokens, prompt=prompt, stream=False)
    return httpx.post(f"{server.http}/api/generate", json=body, timeout=600)


def spoil(path, name, first_row):
    """Makes the rows of a table NaN, from this one on."""
    file = bytearray(path.read_bytes())
    data = 8 + int.from_bytes(file[:8], "little")
    table = json.loads(file[8:data])[name]
    start, end = (data + offset for offset in table["data_offsets"])
    start += first_row * (end - start) // table["shape"][0]
    file[start:end] = b"\xff" * (end - start)
    path.write_bytes(file)


def test_a_role_that_keeps_failing_turns_readiness_off(serve, tmp_path):
    model = shutil.copytree(FIXTURES / "qwen3", tmp_path / "model")
    # The check at start-up uses only the first token.
    spoil(model / "model.safetensors", "model.embed_tokens.weight", 1)
    server = serve(f"[llm]\nmodel = '{model}'\n{TINY_EMBEDDER}")

    def health():
        roles = [server.metrics()[f'vivad_healthy{{role="{role}"}}'] for role in ["llm", "embedding"]]
        return [*roles, *(httpx.get(f"{server.http}/{probe}").status_code for probe in ["readyz", "healthz"])]

    until(lambda: health() == [1, 1, 200, 200], patience_s=60)
    assert [generate(server, "Go on.", 5).status_code for _ in range(3)] == [500] * 3
    until(lambda: health() == [0, 1, 503, 200], patience_s=60)


@pytest.mark.usefixtures("data")
def test_an_answer_that_the_speech_model_fails_in_says_so_and_its_reply_fails(serve, tmp_path):
    model = snapshot_download("openai/whisper-tiny", allow_patterns=["*.json", "*.safetensors"])
    model = shutil.copytree(model, tmp_path / "model")
    # Only a long prompt reaches these positions.
    spoil(model / "model.safetensors", "model.decoder.embed_positions.weight", 140)
    server = serve(f"[speech]\nmodel = '{model}'\nlanguage = 'en'\n{TINY_LLM}")
    speech = ROOT / "crates/cli/samples/answer.opus"
    pcm = subprocess.check_output(["ffmpeg", "-v", "error", "-i", speech, "-ar", "16000", "-f", "s16le", "-"])
    events = []
    with vivad.Client(server.grpc) as client, client.interview(sample_rate=16_000, resume=False) as live:
        live.reply("They said: ", max_tokens=5)
        live.send_audio(pcm)
        live.set_options(prompt="word " * 200)
        live.send_audio(pcm)
        live.finish()
        with pytest.raises(vivad.StreamBrokenError, match="NaN"):
            events.extend(live)
    answer, reply = events[-2:]
    assert answer.end_reason == "model_failed" and "payment" in answer.transcript.text
    assert isinstance(reply, vivad.ReplyFailed) and reply.error.code == "INTERNAL"


def test_a_failed_reload_shows_until_one_succeeds(serve):
    server = serve(TINY_LLM)
    assert server.metrics()["vivad_last_reload_successful"] == 1
    for adapter, expected in [(server.folder, 0), (FIXTURES / "qwen3/all", 1)]:
        (server.folder / "models.toml").write_text(f"{TINY_LLM}adapters.chat = '{adapter}'\n")
        until(lambda expected=expected: server.metrics()["vivad_last_reload_successful"] == expected, patience_s=60)


def test_preemptions_are_counted(serve):
    server = serve(f"{TINY_LLM}context = 128\n")
    assert generate(server, "alone", 80).is_success and server.metrics()["vivad_preemptions_total"] == 0
    with ThreadPoolExecutor(40) as pool:
        assert all(pool.map(lambda index: generate(server, str(index), 80).is_success, range(40)))
    assert server.metrics()["vivad_preemptions_total"] > 0


@pytest.mark.usefixtures("data")
def test_unread_audio_is_counted(serve, tmp_path):
    server = serve(WHISPER_TINY)
    whole = (FIXTURES / "audio/live.webm").read_bytes()
    third = len(whole) // 3
    (tmp_path / "damaged.webm").write_bytes(whole[:third] + whole[third + 700 :])
    unread_s = server.call("transcribe", tmp_path / "damaged.webm")["transcript"]["unread_s"]
    assert unread_s > 0 and server.metrics()["vivad_unread_audio_seconds_total"] == pytest.approx(unread_s)
