"""Runs the CPU peers beside vivad on real weights, and prints the table. Name parts to run only those."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import faster_whisper
import gguf_files
import numpy as np
import onnxruntime
from common import clips, data, samples
from ctranslate2.converters import TransformersConverter
from export_onnx import export
from llama_peer import tokens_a_second
from serving import Server, serve
from table import CACHE, THREADS, bench, head, in_turns, row, timed
from transformers import AutoTokenizer

VIT = "google/vit-base-patch16-224"
MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def compute_ms(server: Server, *arguments: str | Path) -> float:
    return float(server.call(*arguments)["timing"]["compute_ms"])


def whisper(name: str, every: int, target: float) -> None:
    """From a clip to its text, in a window of 30 s, with no prompt and no times."""
    folder = CACHE / name
    if not folder.exists():
        TransformersConverter(name, copy_files=["tokenizer.json", "preprocessor_config.json"]).convert(
            str(folder), quantization="int8"
        )
    peer = faster_whisper.WhisperModel(str(folder), "cpu", compute_type="int8", cpu_threads=THREADS)

    def transcribe(audio: Any) -> None:
        list(peer.transcribe(audio, "ko", beam_size=1, temperature=0, without_timestamps=True)[0])

    paths = [data() / "audio" / clip for clip, language, _ in clips() if language == "ko"][::every]
    with serve(f"device.kind = 'cpu'\n[speech]\nmodel = '{name}'\nlanguage = 'ko'\nprecision = 'int8'") as server:
        sides = [(partial(server.milliseconds, "transcribe", p), timed(partial(transcribe, samples(p)))) for p in paths]
        in_turns(1, *sides[0])
        ours, theirs = np.mean([in_turns(1, *pair) for pair in sides], axis=0)
    row(f"{name.split('/')[1]}, int8, mean of {len(paths)} Korean clips", ours, "faster-whisper", theirs, target)


def session(name: str) -> Any:
    path = CACHE / name / "model.onnx"
    if not path.exists():
        export(name, path.parent)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def vit() -> None:
    """From pixels to logits."""
    peer, photo = session(VIT), data() / "images/face_astronaut.png"
    with serve(f"device.kind = 'cpu'\nvision.model = '{VIT}'") as server:
        for batch in [1, 8]:
            pixels = np.random.default_rng(1).uniform(-1, 1, (batch, 3, 224, 224)).astype(np.float32)
            ours, theirs = in_turns(
                16 if batch == 1 else 4,
                partial(compute_ms, server, "features", *[photo] * batch),
                timed(partial(peer.run, None, {"pixel_values": pixels})),
            )
            row(f"ViT-B/16, batch of {batch}", ours, "ONNX Runtime", theirs)


def sentences() -> None:
    """From text to vectors. The peer gets them sorted by length, in whichever size of batch suits it best."""
    peer, tokenizer = session(MINILM), AutoTokenizer.from_pretrained(MINILM)
    lines = (data() / "text/korsts-test.tsv").read_text().splitlines()[1:]
    texts = [line.split("\t")[-1] for line in lines[:: len(lines) // 64][:64]]

    def embed(batch: int) -> None:
        for first in range(0, len(texts), batch):
            tokens = tokenizer(sorted(texts, key=len)[first : first + batch], padding=True, return_tensors="np")
            (states,) = peer.run(None, {given.name: tokens[given.name] for given in peer.get_inputs()})
            np.average(states, 1, np.broadcast_to(tokens["attention_mask"][..., None], states.shape))

    with serve(f"device.kind = 'cpu'\nembedding.model = '{MINILM}'") as server:
        peers = [timed(partial(embed, batch)) for batch in [4, 8, 32]]
        ours, *theirs = in_turns(6, partial(server.milliseconds, "embed", "--", *texts), *peers)
    row("MiniLM, 64 KorSTS sentences", ours, "ONNX Runtime", min(theirs))


def smollm2() -> None:
    """Both read the same file."""
    path, config = CACHE / "smollm2-q8_0.gguf", CACHE / "smollm2.toml"
    if not path.exists():
        gguf_files.convert(SMOLLM2, path, "Q8_0", "smollm")
    config.write_text(f"llm.model = '{path}'")
    ours = bench("--config", config, "--device=cpu")
    for work, sequences in [("prefill of 512", 0), ("decode of 1 at 512", 1), ("decode of 8 at 512", 8)]:
        theirs = tokens_a_second(path, sequences, 512)
        row(f"SmolLM2 Q8_0, {work}", ours[f"llm: {work}"], "llama.cpp", theirs, unit="tokens/s")


PARTS = {
    "small": partial(whisper, "openai/whisper-small", 1, 1.3),
    "turbo": partial(whisper, "openai/whisper-large-v3-turbo", 3, 1.0),
    "vit": partial(vit),
    "sentences": partial(sentences),
    "smollm2": partial(smollm2),
}

if __name__ == "__main__":
    CACHE.mkdir(parents=True, exist_ok=True)
    head()
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
