"""Writes the tiny ONNX and ggml models that `vivad doctor` runs, and what transformers gives for the same inputs."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import export_ggml
import export_onnx
import numpy as np
import torch
import transformers
from common import ROOT, rounded

SAMPLES = ROOT / "crates/checks/samples"
STACK = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def chirp(length: int) -> Any:
    return np.sin(np.arange(length) ** 2 / 20_000).astype(np.float32)


def tokens(seed: int, count: int) -> Any:
    return torch.tensor([[2 + (seed * 101 + index * 37) % 251 for index in range(count)]])


def to_onnx(model: Any, name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(f"{folder}/saved")
        export_onnx.export(f"{folder}/saved", Path(folder, "exported"), with_hidden_state=True)
        shutil.copy(f"{folder}/exported/model.onnx", SAMPLES / name)


def vit() -> dict[str, Any]:
    config = transformers.ViTConfig(**STACK, image_size=16, patch_size=8, num_labels=7, initializer_range=0.3)
    model = transformers.ViTForImageClassification(config).eval()
    to_onnx(model, "vit.onnx")
    pixels = torch.from_numpy(chirp(2 * 3 * 16 * 16)).reshape(2, 3, 16, 16)
    rows = torch.cat([model.vit(pixels).last_hidden_state[:, 0], model(pixels).logits.softmax(-1)], 1)
    return {"vit_config": config.to_diff_dict(), "vit": rounded(rows)}


def bert() -> dict[str, Any]:
    config = transformers.BertConfig(**STACK, vocab_size=256, max_position_embeddings=32, initializer_range=0.3)
    model = transformers.BertModel(config).eval()
    to_onnx(model, "bert.onnx")
    return {"bert": [rounded(model(tokens(*text))[0][0].mean(0)) for text in enumerate([20, 3, 7])]}


def whisper() -> dict[str, Any]:
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 64}
    halves = {f"{half}_{key}": value for half in ["encoder", "decoder"] for key, value in sizes.items()}
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    config = transformers.WhisperConfig(
        d_model=16, vocab_size=256, max_target_positions=32, init_std=0.3, **halves, **ids
    )
    model = transformers.WhisperForConditionalGeneration(config).eval().half().float()
    export_ggml.write(model, [bytes([byte]) for byte in range(256)], SAMPLES / "whisper.ggml", "f16")
    mel = transformers.WhisperFeatureExtractor()(chirp(16_000), sampling_rate=16_000, return_tensors="pt")
    return {"whisper": rounded(model(**mel, decoder_input_ids=tokens(0, 3)).logits[0])}


if __name__ == "__main__":
    torch.manual_seed(0)
    SAMPLES.mkdir(exist_ok=True)
    with torch.no_grad():
        (SAMPLES / "expected.json").write_text(json.dumps(vit() | bert() | whisper(), separators=(",", ":")) + "\n")
