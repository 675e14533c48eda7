"""Model files with seeded weights, for peers that need a file."""

from pathlib import Path

import gguf
import numpy as np
import torch
import transformers as hf
from gguf import GGMLQuantizationType as Type
from tokenizers import Tokenizer, models, pre_tokenizers, processors

QWEN3_8B = (4096, 12_288, 36, 32, 8, 151_936)
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def embedder(folder: Path) -> Path:
    """ko-sroberta's shapes. Its words are w0, w1 and so on."""
    torch.manual_seed(1)
    hf.RobertaModel(hf.RobertaConfig(vocab_size=32_000, max_position_embeddings=514)).save_pretrained(folder)
    words = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *(f"w{number}" for number in range(1000))]
    tokenizer = Tokenizer(models.WordPiece({word: index for index, word in enumerate(words)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]", model_max_length=128).save_pretrained(
        folder
    )
    return folder


def qwen3(path: Path, shape: tuple[int, ...] = QWEN3_8B) -> Path:
    """Q4_K_M's mixture of types. Each byte of a prompt is a token."""
    if path.exists():
        return path
    width, inner, layers, heads, kv_heads, vocabulary = shape
    writer, random = gguf.GGUFWriter(path, "qwen3", use_temp_file=True), np.random.default_rng(1)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_context_length(40_960)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(128)
    writer.add_value_length(128)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    add_vocabulary(writer, vocabulary)

    def matrix(name: str, rows: int, columns: int, six_bits: bool = False) -> None:
        kind = Type.Q6_K if six_bits else Type.Q4_K
        blocks = random.integers(0, 256, (rows, columns // 256, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
        # Random bytes would make a block's scales infinite.
        if six_bits:
            blocks[..., -2:] = np.array([1e-5], np.float16).view(np.uint8)
        else:
            blocks[..., :4] = np.array([5e-5, 3.75e-4], np.float16).view(np.uint8)
        writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)

    matrix("token_embd", vocabulary, width)
    matrix("output", vocabulary, width, six_bits=True)
    writer.add_tensor("output_norm.weight", np.ones(width, np.float32))
    for layer in range(layers):
        more = not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2
        for name, size in [("attn", width), ("ffn", width), ("attn_q", 128), ("attn_k", 128)]:
            writer.add_tensor(f"blk.{layer}.{name}_norm.weight", np.ones(size, np.float32))
        for name, rows, columns in [
            ("attn_q", 128 * heads, width),
            ("attn_k", 128 * kv_heads, width),
            ("attn_v", 128 * kv_heads, width),
            ("attn_output", width, 128 * heads),
            ("ffn_gate", inner, width),
            ("ffn_up", inner, width),
            ("ffn_down", width, inner),
        ]:
            matrix(f"blk.{layer}.{name}", rows, columns, more and name in ["attn_v", "ffn_down"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    markup, alphabet = ["<|im_start|>", "<|im_end|>"], sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [f"Ġ{np.base_repr(number, 36).lower()}" for number in range(size - len(alphabet) - len(markup))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(alphabet + words + markup)
    writer.add_token_types([1] * (size - len(markup)) + [3] * len(markup))
    writer.add_token_merges(["Ġ z"])
    writer.add_eos_token_id(size - 1)
    writer.add_chat_template(TEMPLATE)
