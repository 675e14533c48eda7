"""Writes a GGUF file of Qwen3-8B's shapes, in Q4_K_M's mixture of types, with seeded weights. Usage: weights.py FILE"""

import random
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import vocabulary

HEAD_DIM = 128
ALIGNMENT = 32
# A prime above the vocabulary's size, so no two rows of a matrix start at the same block of the pool.
POOL_BLOCKS = 262_139


@dataclass(frozen=True)
class Shape:
    hidden_size: int
    intermediate_size: int
    layers: int
    heads: int
    kv_heads: int
    vocabulary: int


QWEN3_8B = Shape(hidden_size=4096, intermediate_size=12_288, layers=36, heads=32, kv_heads=8, vocabulary=151_936)
TINY = Shape(hidden_size=256, intermediate_size=512, layers=2, heads=4, kv_heads=1, vocabulary=8192)


@dataclass(frozen=True)
class Type:
    """A ggml type. Each block holds `fixed` at `fixed_at`, because random bytes there could be an infinite scale."""

    code: int
    block_values: int
    block_bytes: int
    fixed: bytes
    fixed_at: int


F32_ONES = Type(code=0, block_values=1, block_bytes=4, fixed=struct.pack("<f", 1), fixed_at=0)
Q4_K = Type(code=12, block_values=256, block_bytes=144, fixed=struct.pack("<ee", 5e-5, 3.75e-4), fixed_at=0)
Q6_K = Type(code=14, block_values=256, block_bytes=210, fixed=struct.pack("<e", 1e-5), fixed_at=208)


@dataclass(frozen=True)
class Tensor:
    name: str
    type: Type
    columns: int
    rows: int = 1

    @property
    def size(self) -> int:
        return self.rows * self.columns // self.type.block_values * self.type.block_bytes


class Pool:
    """Seeded blocks of one type, handed out in a cycle."""

    def __init__(self, kind: Type) -> None:
        blocks = bytearray(random.Random(kind.code).randbytes(POOL_BLOCKS * kind.block_bytes))
        for offset, byte in enumerate(kind.fixed, kind.fixed_at):
            blocks[offset :: kind.block_bytes] = bytes([byte]) * POOL_BLOCKS
        self.blocks = memoryview(blocks)
        self.position = 0

    def take(self, size: int) -> Iterator[memoryview]:
        while size:
            piece = self.blocks[self.position : self.position + size]
            self.position = (self.position + len(piece)) % len(self.blocks)
            size -= len(piece)
            yield piece


def tensors(shape: Shape) -> Iterator[Tensor]:
    yield Tensor("token_embd", Q4_K, shape.hidden_size, shape.vocabulary)
    yield Tensor("output", Q6_K, shape.hidden_size, shape.vocabulary)
    yield Tensor("output_norm", F32_ONES, shape.hidden_size)
    eighth = shape.layers // 8
    for layer in range(shape.layers):
        # Q4_K_M gives two matrices six bits in the first and last eighth of the layers, and in every third between.
        mixed = Q6_K if not eighth <= layer < 7 * shape.layers // 8 or (layer - eighth) % 3 == 2 else Q4_K
        yield Tensor(f"blk.{layer}.attn_norm", F32_ONES, shape.hidden_size)
        yield Tensor(f"blk.{layer}.attn_q_norm", F32_ONES, HEAD_DIM)
        yield Tensor(f"blk.{layer}.attn_k_norm", F32_ONES, HEAD_DIM)
        yield Tensor(f"blk.{layer}.attn_q", Q4_K, shape.hidden_size, HEAD_DIM * shape.heads)
        yield Tensor(f"blk.{layer}.attn_k", Q4_K, shape.hidden_size, HEAD_DIM * shape.kv_heads)
        yield Tensor(f"blk.{layer}.attn_v", mixed, shape.hidden_size, HEAD_DIM * shape.kv_heads)
        yield Tensor(f"blk.{layer}.attn_output", Q4_K, HEAD_DIM * shape.heads, shape.hidden_size)
        yield Tensor(f"blk.{layer}.ffn_norm", F32_ONES, shape.hidden_size)
        yield Tensor(f"blk.{layer}.ffn_gate", Q4_K, shape.hidden_size, shape.intermediate_size)
        yield Tensor(f"blk.{layer}.ffn_up", Q4_K, shape.hidden_size, shape.intermediate_size)
        yield Tensor(f"blk.{layer}.ffn_down", mixed, shape.intermediate_size, shape.hidden_size)


Value = int | float | str | list[int] | list[str]


def metadata(shape: Shape) -> dict[str, Value]:
    merges = vocabulary.merges(shape.vocabulary)
    plain = vocabulary.alphabet() + [merge.replace(" ", "") for merge in merges]
    return {
        "general.architecture": "qwen3",
        "general.file_type": 15,  # Q4_K_M
        "qwen3.context_length": 40_960,
        "qwen3.embedding_length": shape.hidden_size,
        "qwen3.feed_forward_length": shape.intermediate_size,
        "qwen3.block_count": shape.layers,
        "qwen3.attention.head_count": shape.heads,
        "qwen3.attention.head_count_kv": shape.kv_heads,
        "qwen3.attention.key_length": HEAD_DIM,
        "qwen3.attention.value_length": HEAD_DIM,
        "qwen3.attention.layer_norm_rms_epsilon": 1e-6,
        "qwen3.rope.freq_base": 1e6,
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": plain + vocabulary.SPECIAL,
        "tokenizer.ggml.token_type": [1] * len(plain) + [3] * len(vocabulary.SPECIAL),  # normal, control
        "tokenizer.ggml.merges": merges,
        "tokenizer.ggml.eos_token_id": shape.vocabulary - 1,
        "tokenizer.chat_template": vocabulary.TEMPLATE,
    }


def string(text: str) -> bytes:
    encoded = text.encode()
    return struct.pack("<Q", len(encoded)) + encoded


def typed(value: Value) -> bytes:
    """A value after its GGUF type: 4 is u32, 5 is i32, 6 is f32, 8 is a string and 9 is an array."""
    if isinstance(value, int):
        return struct.pack("<II", 4, value)
    if isinstance(value, float):
        return struct.pack("<If", 6, value)
    if isinstance(value, str):
        return struct.pack("<I", 8) + string(value)
    if isinstance(value[0], int):
        return struct.pack(f"<IIQ{len(value)}i", 9, 5, len(value), *value)
    return struct.pack("<IIQ", 9, 8, len(value)) + b"".join(string(str(item)) for item in value)


def header(shape: Shape) -> bytes:
    values = metadata(shape)
    listed = list(tensors(shape))
    pieces = [b"GGUF", struct.pack("<IQQ", 3, len(listed), len(values))]
    pieces += [string(key) + typed(value) for key, value in values.items()]
    offset = 0
    for tensor in listed:
        sizes = [tensor.columns] if tensor.rows == 1 else [tensor.columns, tensor.rows]
        pieces.append(string(f"{tensor.name}.weight"))
        pieces.append(struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, tensor.type.code, offset))
        offset += tensor.size + -tensor.size % ALIGNMENT
    return b"".join(pieces)


def write(path: Path, shape: Shape) -> None:
    pools = {kind: Pool(kind) for kind in [F32_ONES, Q4_K, Q6_K]}
    unfinished = path.with_suffix(".part")
    with unfinished.open("wb") as file:
        file.write(header(shape))
        for tensor in tensors(shape):
            file.write(bytes(-file.tell() % ALIGNMENT))
            file.writelines(pools[tensor.type].take(tensor.size))
    unfinished.replace(path)


if __name__ == "__main__":
    write(Path(sys.argv[1]), QWEN3_8B)
