"""Exports a ViT classifier or a sentence encoder to a folder, with the files and names that Optimum gives."""

import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModel, AutoModelForImageClassification


def export(name: str, folder: Path, with_hidden_state: bool = False) -> None:
    """Optimum's classifiers give only logits. `with_hidden_state` adds the state after the last norm."""
    source = name if Path(name).is_dir() else snapshot_download(name, allow_patterns=["*.json", "model.safetensors"])
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", "*.bin"), dirs_exist_ok=True)
    config = AutoConfig.from_pretrained(source)
    is_vit = config.model_type == "vit"
    model = (AutoModelForImageClassification if is_vit else AutoModel).from_pretrained(
        source, attn_implementation="eager"
    )

    def classify(pixels: Any) -> Any:
        states = model.vit(pixels).last_hidden_state
        return (model.classifier(states[:, 0]), states)[: len(outputs)]

    def encode(ids: Any, mask: Any) -> Any:
        states, bias = model.embeddings(ids), (1.0 - mask[:, None, None, :]) * torch.finfo(torch.float32).min
        return model.encoder(states, bias)[0]

    if is_vit:
        inputs = {"pixel_values": torch.zeros(2, 3, config.image_size, config.image_size)}
        outputs, axes = ["logits", "last_hidden_state"][: 1 + with_hidden_state], {0: "batch_size"}
    else:
        inputs = {key: torch.ones(2, 5, dtype=torch.int64) for key in ["input_ids", "attention_mask"]}
        outputs, axes = ["last_hidden_state"], {0: "batch_size", 1: "sequence_length"}
    traced = torch.nn.Module()
    traced.model, traced.forward = model, classify if is_vit else encode
    torch.onnx.export(
        traced.eval(),
        tuple(inputs.values()),
        folder / "model.onnx",
        input_names=list(inputs),
        output_names=outputs,
        dynamic_axes=dict.fromkeys([*inputs, *outputs], axes),
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]), "--with-hidden-state" in sys.argv)
