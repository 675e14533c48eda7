"""Writes tiny seeded language models and adapters, with their logits by transformers, peft and llama.cpp."""

import copy
import io
import json
from pathlib import Path
from typing import Any

import gguf
import gguf_files
import sentencepiece
import torch
from common import FIXTURES, rounded, save
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3Config

VOCABULARY = 400
MARKUP = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
TEMPLATE = (
    "{% for tool in tools %}{{ tool | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n{% if not enable_thinking %}<think>\n\n</think>\n\n{% endif %}"
)
CORPUS = [
    "The applicant worked on a payment system for three years, and then led a small team of engineers.",
    "지원자는 결제 시스템을 3년 동안 개발했고, 그 뒤에 작은 팀을 이끌었습니다.",
    '{"name": "search", "arguments": {"query": "backend", "limit": 10, "remote": true}}',
]
TEXTS = ["The team worked  for 12 years.\n", "지원자는 똠얌꿍을 😀"]
PROMPT = [(7 + index * 37) % VOCABULARY for index in range(45)]
ALL = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ADAPTERS: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "all": (torch.bfloat16, {"r": 16, "lora_alpha": 32, "target_modules": ALL}),
    "patterned": (
        torch.float16,
        {
            "r": 4,
            "lora_alpha": 8,
            "use_rslora": True,
            "target_modules": ["k_proj", "v_proj", "down_proj"],
            "rank_pattern": {"layers.1.mlp.down_proj": 7},
            "alpha_pattern": {"[kq]_proj": 3},
        },
    ),
    "one_layer": (torch.float32, {"r": 1, "lora_alpha": 4, "target_modules": ["q_proj"], "layers_to_transform": [0]}),
}
REFUSED: dict[str, dict[str, Any]] = {
    "dora": {"use_dora": True, "target_modules": ["k_proj"]},
    "saved_module": {"modules_to_save": ["norm"], "target_modules": ["k_proj"]},
    "embedding": {"target_modules": ["embed_tokens"]},
}


def byte_level_tokenizer() -> Tokenizer:
    words = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    steps = [pre_tokenizers.Split(Regex(words), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=MARKUP, initial_alphabet=alphabet)
    tokenizer.train_from_iterator(CORPUS, trainer)
    assert tokenizer.get_vocab_size() == VOCABULARY
    return tokenizer


def add_byte_level(writer: gguf.GGUFWriter) -> None:
    model = json.loads(byte_level_tokenizer().to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in MARKUP else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_chat_template(TEMPLATE)


def add_sentence_piece(writer: gguf.GGUFWriter) -> None:
    trained = io.BytesIO()
    options = {"model_type": "bpe", "byte_fallback": True, "control_symbols": MARKUP[:2], "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=trained, vocab_size=VOCABULARY, **options
    )
    pieces, ids = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue()), range(VOCABULARY)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([pieces.id_to_piece(i) for i in ids])
    writer.add_token_scores([pieces.get_score(i) for i in ids])
    writer.add_token_types([1 + pieces.is_unknown(i) + 2 * pieces.is_control(i) + 5 * pieces.is_byte(i) for i in ids])
    writer.add_eos_token_id(pieces.piece_to_id("<|im_end|>"))
    writer.add_chat_template(TEMPLATE)


def logits(model: Any, adapter: Path | None = None, count: int = VOCABULARY) -> Any:
    if adapter:
        model = PeftModel.from_pretrained(copy.deepcopy(model), adapter)
    return rounded(model(torch.tensor([PROMPT])).logits[0, -1, :count])


def write_adapter(model: Any, folder: Path, dtype: torch.dtype, options: dict[str, Any]) -> Path:
    adapted = get_peft_model(copy.deepcopy(model), LoraConfig(task_type="CAUSAL_LM", **options))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            parameter.normal_(std=0.03)
    adapted.to(dtype).save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    return folder


def write_model(name: str, config: Any, quantisation: str, add_tokenizer: Any) -> Any:
    folder, model = FIXTURES / name, AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        mean, deviation = (1, 0.2) if parameter.dim() == 1 else (0, parameter.shape[1] ** -0.5)
        parameter.copy_(parameter.normal_(mean, deviation).bfloat16())
    copy.deepcopy(model).bfloat16().save_pretrained(folder)
    byte_level_tokenizer().save(str(folder / "tokenizer.json"), pretty=False)
    save(f"{name}/tokenizer_config.json", {"eos_token": "<|im_end|>", "chat_template": TEMPLATE})
    file, quantised = folder / "model.gguf", copy.deepcopy(model)
    gguf_files.write(model, file, quantisation, add_tokenizer)
    gguf_files.load_rounded(quantised, file)

    adapters: dict[str, Path | None] = {"": None}
    for adapter, (dtype, options) in ADAPTERS.items():
        adapters[adapter] = write_adapter(model, folder / adapter, dtype, options)
    expected = {
        "prompt": PROMPT,
        "dense": {adapter: logits(model, path) for adapter, path in adapters.items()},
        "gguf": {adapter: logits(quantised, path) for adapter, path in adapters.items()},
        "gguf_files": gguf_files.next_token_logprobs(file, PROMPT),
        "tokens": {text: gguf_files.tokenize(file, text) for text in TEXTS},
    }
    save(f"expected/{name}.json", expected)
    return model


def main() -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    shared = {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    shared |= {"max_position_embeddings": 4096, "bos_token_id": 0, "eos_token_id": 1}
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": 1e6}
    qwen3 = Qwen3Config(hidden_size=256, intermediate_size=256, head_dim=64, rope_parameters=rope, **shared)
    model = write_model("qwen3", qwen3, "Q4_K_M", add_byte_level)
    for name, options in REFUSED.items():
        write_adapter(model, FIXTURES / "qwen3" / name, torch.float16, {"r": 1, **options})

    rope = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 64}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32, "tie_word_embeddings": True}
    write_model("llama", LlamaConfig(rope_parameters=rope, **sizes, **shared), "Q8_0", add_sentence_piece)

    model = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    options = {"r": 4, "lora_alpha": 96, "target_modules": ALL, "layers_to_transform": [0, 15, 29]}
    adapter = write_adapter(model, FIXTURES / "smollm2/all", torch.bfloat16, options)
    save("expected/smollm2.json", {"prompt": PROMPT, "dense": {"": logits(model), "all": logits(model, adapter)}})


if __name__ == "__main__":
    main()
