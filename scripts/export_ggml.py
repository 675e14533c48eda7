"""Writes a transformers Whisper checkpoint as a ggml file for whisper.cpp: MODEL FILE [f16|q8_0|q5_0|q4_0]."""

import re
import struct
import sys
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration, WhisperTokenizer

# The header's number for each type. Quantised types add their layout's version in the thousands.
FILE_TYPES = {"f16": 1, "q4_0": 2002, "q8_0": 2007, "q5_0": 2008}
# Applied in order, from transformers' names to OpenAI's.
RENAMES = [
    (r"\.layers\.", ".blocks."),
    (r"encoder_attn", "cross_attn"),
    (r"self_attn", "attn"),
    (r"attn_layer_norm", "attn_ln"),
    (r"final_layer_norm", "mlp_ln"),
    (r"^encoder\.layer_norm", "encoder.ln_post"),
    (r"^decoder\.layer_norm", "decoder.ln"),
    (r"embed_positions\.weight", "positional_embedding"),
    (r"embed_tokens", "token_embedding"),
    (r"q_proj", "query"),
    (r"k_proj", "key"),
    (r"v_proj", "value"),
    (r"out_proj", "out"),
    (r"fc1", "mlp.0"),
    (r"fc2", "mlp.2"),
]


def numbers(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)


def tensor(name: str, values: Any, matrices: str) -> bytes:
    for old, new in RENAMES:
        name = re.sub(old, new, name)
    stored = "f32" if values.ndim == 1 or "positional" in name else "f16" if values.ndim == 3 else matrices
    if "conv" in name and values.ndim == 1:
        values = values[:, None]
    kind = gguf.GGMLQuantizationType[stored.upper()]
    data: bytes = gguf.quantize(values, kind).tobytes()
    return numbers(values.ndim, len(name), kind, *reversed(values.shape)) + name.encode() + data


def write(model: Any, pieces: list[bytes], path: Path, matrices: str) -> None:
    config = model.config
    filters = WhisperFeatureExtractor(feature_size=config.num_mel_bins).mel_filters.T.astype(np.float32)
    audio = config.max_source_positions, config.d_model, config.encoder_attention_heads, config.encoder_layers
    text = config.max_target_positions, config.d_model, config.decoder_attention_heads, config.decoder_layers
    with path.open("wb") as file:
        file.write(b"lmgg" + numbers(config.vocab_size, *audio, *text, config.num_mel_bins, FILE_TYPES[matrices]))
        file.write(numbers(*filters.shape) + filters.tobytes() + numbers(len(pieces)))
        file.writelines(numbers(len(piece)) + piece for piece in pieces)
        file.writelines(tensor(key, value.float().numpy(), matrices) for key, value in model.model.state_dict().items())


def export(name: str, path: Path, matrices: str = "f16") -> None:
    tokenizer = WhisperTokenizer.from_pretrained(name)
    byte_of = {character: byte for byte, character in gguf.vocab.bytes_to_unicode().items()}
    tokens = tokenizer.convert_ids_to_tokens(range(tokenizer.convert_tokens_to_ids("<|endoftext|>")))
    pieces = [bytes(byte_of[character] for character in token) for token in tokens]
    write(WhisperForConditionalGeneration.from_pretrained(name), pieces, path, matrices)


if __name__ == "__main__":
    export(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
