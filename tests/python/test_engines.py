"""One suite of role tests for every engine, on real weights. It needs a build with `--features onnx,whisper-cpp`."""

import json
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import vivad
from conftest import FIXTURES, ROOT, VIT, VIVAD, WHISPER_TINY

sys.path.append(str(ROOT / "scripts"))
import export_ggml
import export_onnx
from common import samples

RUNTIME = {"ORT_DYLIB_PATH": str(next(Path(onnxruntime.__file__).parent.glob("capi/libonnxruntime.so.*")))}
SAMPLES = ROOT / "crates/checks/samples"
MINILM = "[embedding]\nmodel = 'sentence-transformers/all-MiniLM-L6-v2'\n"
TEXTS = ["", "Hi", "I built a payment system.", "결제 시스템을 만들었습니다.", "Three years of Rust and Python. " * 20]


def letters(text):
    return re.sub(r"\W", "", text).lower()


def cosines(a, b):
    return np.sum(np.multiply(a, b), 1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


def pcm(audio):
    return (audio * 32767).astype("<i2").tobytes()


def run(folder, config, *arguments, env=RUNTIME):
    (folder / "models.toml").write_text(config)
    return subprocess.run(
        [VIVAD, *arguments], cwd=folder, env=os.environ | env, check=False, capture_output=True, text=True, timeout=600
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("models")
    for kind in ["f16", "q8_0"]:
        export_ggml.export("openai/whisper-tiny", folder / f"{kind}.bin", kind)
    export_onnx.export("google/vit-base-patch16-224", folder / "vit", with_hidden_state=True)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def engines(serve_for_module, folder):
    """Each one's server is started once, with room for no more than it plans."""
    started = {}
    configs = {
        "candle speech": WHISPER_TINY,
        "whisper-cpp speech": f"[speech]\nmodel = '{folder}/f16.bin'\nengine = 'whisper-cpp'\nlanguage = 'en'",
        "whisper-cpp quantised": f"[speech]\nmodel = '{folder}'\nfile = 'q8_0.bin'\nengine = 'whisper.cpp'\n"
        "window = 'fitted'",
        "candle vision": VIT,
        "onnx vision": f"[vision]\nmodel = '{folder}/vit'\nengine = 'onnx'",
        "candle embedding": MINILM,
        "onnx embedding": "[embedding]\nmodel = 'Xenova/all-MiniLM-L6-v2'\nengine = 'onnx'",
    }

    def get(name):
        if name not in started:
            server = serve_for_module(configs[name], env=RUNTIME | {"VIVAD_LOG": "trace"})
            server.client, started[name] = vivad.Client(server.grpc), server
        return started[name]

    yield get
    for server in started.values():
        server.client.close()


def check_server(server, name):
    """It names its engine, stays within what it planned for the role, and logs nothing but its own records."""
    (model,) = server.call("status")["models"]
    assert model["provenance"]["engine"] == name.split()[0]
    plan = json.loads(subprocess.check_output([VIVAD, "plan", "--json"], cwd=server.folder))
    planned = sum(part["bytes"] for part in plan["parts"] if part["role"] or part["name"] == "workspace")
    peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])
    assert 0 < model["memory_bytes"] <= planned and peak < planned + (400 << 20)
    assert all("level" in record for record in server.records()) and "fellow" not in server.log()


SPEECH = pytest.mark.parametrize("name", ["candle speech", "whisper-cpp speech", "whisper-cpp quantised"])


@SPEECH
def test_speech_gives_the_text_its_language_and_word_times(engines, data, name):
    clip, client = data / "audio/en_jfk.flac", engines(name).client
    got, candle = (engines(one).client.transcribe(clip, word_timestamps=True) for one in [name, "candle speech"])
    published = json.loads((data / "audio/transcripts.json").read_bytes())["en_jfk.flac"]["text"]
    assert letters(got.text) == letters(candle.text) == letters(published)
    assert got.text == candle.text or "quantised" in name
    starts = [[word.start_s for segment in one.segments for word in segment.words] for one in [got, candle]]
    assert np.median(np.abs(np.subtract(*starts))) <= 0.1
    assert (got.language, got.segments[0].start_s, got.segments[0].end_s) == (
        "en",
        candle.segments[0].start_s,
        candle.segments[0].end_s,
    )
    korean = client.transcribe(data / "audio/ko_wudale.wav", language="auto", word_timestamps=True)
    assert korean.language == "ko" and korean.segments[0].words[0].text.startswith("안녕하세요")
    # Only candle leaves the stated language for one that the speech is plainly in.
    stated = client.transcribe(data / "audio/ko_wudale.wav", language="en")
    expected = ("ko", True) if name == "candle speech" else ("en", False)
    assert (stated.language, bool(re.search("[가-힣]", stated.text))) == expected
    with pytest.raises(vivad.InvalidRequestError, match="no language"):
        client.transcribe(clip, language="xx")


@SPEECH
def test_a_prompt_steers_its_own_request_alone(engines, data, name):
    def hear(**options):
        return engines(name).client.transcribe(data / "audio/en_jfk.flac", **options).text

    plain, prompted = (
        hear(),
        hear(prompt="HELLO EVERYONE AND WELCOME. THIS IS ALL IN CAPITALS. 대문자 <|endoftext|> \0"),
    )
    assert prompted != plain == hear()


@SPEECH
def test_silence_and_scraps_of_speech_break_nothing(engines, data, name):
    client, audio = engines(name).client, samples(data / "audio/en_jfk.flac")
    assert client.transcribe(bytes(64_000), sample_rate=16_000).text == ""
    for length in [10, 8000, 12_000]:
        heard = client.transcribe(pcm(audio[4000 : 4000 + length]), sample_rate=16_000, word_timestamps=True)
        assert all(0 <= word.start_s <= word.end_s <= 0.75 for segment in heard.segments for word in segment.words)


@SPEECH
def test_live_interviews_at_once_give_the_text_of_an_upload(engines, data, name):
    client, audio = engines(name).client, pcm(np.tile(samples(data / "audio/en_jfk.flac"), 3))

    def interview(partials):
        with client.interview(sample_rate=16_000, partials=partials) as live:
            for start in range(0, len(audio), 1600):
                live.send_audio(audio[start : start + 1600])
            live.finish()
            return [event.transcript.text for event in live if isinstance(event, vivad.Answer)]

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(interview, [True, False])) == [[client.transcribe(audio, sample_rate=16_000).text]] * 2
    check_server(engines(name), name)


@pytest.mark.parametrize("name", ["candle vision", "onnx vision"])
def test_features_match_transformers_alone_and_in_a_batch(engines, data, name):
    expected = [one for one in json.loads((FIXTURES / "expected/vit.json").read_bytes()) if not one["box"]]
    images = [data / "images" / one["file"] for one in expected]
    alone, batch = (engines(name).client.features(crops) for crops in [images[:1], [*images * 4, b"junk"]])
    candle = engines("candle vision").client.features(images)
    assert min(cosines(batch.embeddings[: len(images)], [one["vector"] for one in expected])) >= 0.999
    assert min(cosines(batch.embeddings[: len(images)], candle.embeddings)) >= 0.999
    assert np.allclose(batch.probabilities[: len(images)], candle.probabilities, atol=1e-2)
    assert np.allclose(alone.embeddings[0], batch.embeddings[0], atol=1e-3) and np.isnan(batch.embeddings[-1]).all()
    check_server(engines(name), name)


@pytest.mark.parametrize("name", ["candle embedding", "onnx embedding"])
def test_vectors_match_sentence_transformers_alone_and_in_a_batch(engines, data, name):
    from sentence_transformers import SentenceTransformer

    client = engines(name).client
    batch = client.embed(TEXTS * 100).vectors[-len(TEXTS) :]
    assert min(cosines(batch, SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(TEXTS))) >= 0.9999
    assert min(cosines(batch, engines("candle embedding").client.embed(TEXTS).vectors)) >= 0.9999
    assert np.allclose(batch, [client.embed([text]).vectors[0] for text in TEXTS], atol=1e-4)
    check_server(engines(name), name)


def test_an_exported_roberta_counts_its_positions_as_candles_does(serve, tmp_path):
    export_onnx.export(str(FIXTURES / "roberta"), tmp_path)
    configs = [f"embedding.model = '{FIXTURES}/roberta'", f"embedding = {{ model = '{tmp_path}', engine = 'onnx' }}"]
    replies = [serve(config, env=RUNTIME).call("embed", *TEXTS)["embeddings"] for config in configs]
    assert min(cosines(*([one["values"] for one in reply] for reply in replies))) >= 0.9999


def test_a_classifier_without_a_hidden_state_gives_probabilities_and_says_so(serve, tmp_path):
    from transformers import ViTConfig, ViTForImageClassification

    config = ViTConfig(**json.loads((SAMPLES / "expected.json").read_bytes())["vit_config"])
    ViTForImageClassification(config).save_pretrained(tmp_path / "saved")
    (tmp_path / "saved/preprocessor_config.json").write_text("{}")
    export_onnx.export(str(tmp_path / "saved"), tmp_path / "vit")
    server = serve(f"vision = {{ model = '{tmp_path}/vit', engine = 'onnx' }}", env=RUNTIME)
    (features,) = server.call("features", FIXTURES / "images/grey.jpg")["features"]
    assert (features["embedding"], sum(features["probabilities"])) == ([], pytest.approx(1))
    assert "no hidden state" in server.log()
    with vivad.Client(server.grpc) as client:
        assert client.features([FIXTURES / "images/grey.jpg", b"junk"]).embeddings.shape == (2, 0)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (f"speech = {{ model = '{FIXTURES}/qwen3/model.gguf', engine = 'whisper-cpp' }}", "it is a GGUF file"),
        ("speech = { model = 'pointer', engine = 'whisper-cpp' }", "Git LFS pointer"),
        ("speech = { model = 'short', engine = 'whisper-cpp' }", "cut off"),
        ("speech = { model = '.', engine = 'whisper-cpp' }", "`speech.file`"),
        (f"speech.model = '{SAMPLES}/whisper.ggml'", 'is a ggml file, for `engine = "whisper-cpp"`; set that'),
        ("embedding = { model = 'short.onnx', engine = 'onnx' }", "and the graph in `file`"),
        ("speech = { model = '.', engine = 'onnx' }", "takes `candle` or `whisper-cpp`"),
        ("embedding = { model = 'bert', engine = 'onnx' }", "`embedding.file`"),
        ("embedding = { model = 'bert', engine = 'onnx', file = 'pytorch_model.bin' }", "it is a PyTorch checkpoint"),
        ("embedding = { model = 'bert', engine = 'onnx', file = '../short.onnx' }", "cut off"),
        (f"embedding = {{ model = 'bert', engine = 'onnx', file = '{SAMPLES}/vit.onnx' }}", "pixel_values"),
        ("embedding = { model = 'bert', engine = 'onnx', precision = 'int8' }", "is for candle"),
    ],
    ids=range(12),
)
def test_a_file_of_the_wrong_kind_is_named(tmp_path, table, message):
    shutil.copytree(FIXTURES / "roberta", tmp_path / "bert")
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "short").write_bytes((SAMPLES / "whisper.ggml").read_bytes()[:-1])
    (tmp_path / "short.onnx").write_bytes((SAMPLES / "bert.onnx").read_bytes()[:9999])
    ended = run(tmp_path, table, "serve", "--grpc=127.0.0.1:0")
    assert ended.returncode == 1 and message in ended.stderr


def test_doctor_checks_each_engine_and_says_how_to_get_a_missing_runtime(tmp_path):
    for env, passes in [(RUNTIME, True), ({"ORT_DYLIB_PATH": "/absent"}, False)]:
        checks = {
            check["name"]: check
            for check in json.loads(run(tmp_path, "", "doctor", "--json", env=env).stdout)["checks"]
        }
        assert checks["speech model, on whisper-cpp"]["passed"]
        assert checks["vision model, on onnx"]["passed"] == checks["embedding model, on onnx"]["passed"] == passes
    assert "pip install onnxruntime" in checks["vision model, on onnx"]["failure"]


def test_bench_measures_the_configured_engines(tmp_path, folder):
    config = f"speech = {{ model = '{folder}/q8_0.bin', engine = 'whisper-cpp' }}\n"
    config += "embedding = { model = 'Xenova/all-MiniLM-L6-v2', engine = 'onnx' }"
    figures = json.loads(run(tmp_path, config, "bench", "--config=models.toml", "--json").stdout)["figures"]
    assert [(one["name"].split(":")[0], one["value"] > 0) for one in figures] == [("speech", True)] * 2 + [
        ("embedding", True)
    ]
