"""Writes GGUF files, and asks llama.cpp about them. Its programs must be on the PATH."""

import json
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def write(model: Any, path: Path, quantisation: str, add_tokenizer: Callable[[gguf.GGUFWriter], None]) -> None:
    config = model.config
    with tempfile.TemporaryDirectory() as folder:
        writer = gguf.GGUFWriter(Path(folder) / "f32.gguf", config.model_type)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
        add_tokenizer(writer)
        if config.rope_parameters["rope_type"] == "llama3":
            plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
            writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())
        for name, tensor in model.named_parameters():
            if is_interleaved(model, name):
                tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            writer.add_tensor(gguf_name(model, name), tensor.detach().numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        subprocess.run(["llama-quantize", f"{folder}/f32.gguf", path, quantisation], check=True, capture_output=True)


def convert(name: str, path: Path, quantisation: str, pre_tokenizer: str) -> None:
    """A model on the hub, whose tokenizer is byte-level BPE."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]

    def add_tokenizer(writer: gguf.GGUFWriter) -> None:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre_tokenizer)
        writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
        writer.add_token_types([3 if token in tokenizer.added_tokens_decoder else 1 for token in range(len(tokenizer))])
        writer.add_token_merges([" ".join(pair) for pair in merges])
        writer.add_eos_token_id(tokenizer.eos_token_id)
        writer.add_chat_template(tokenizer.chat_template)

    write(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), path, quantisation, add_tokenizer)


def load_rounded(model: Any, path: Path) -> None:
    """Gives the model the weights that the file holds."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    for name, parameter in model.named_parameters():
        tensor = stored[gguf_name(model, name)]
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type)).reshape(parameter.shape)
        if is_interleaved(model, name):
            values = values.unflatten(0, (-1, model.config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        parameter.data = values


def gguf_name(model: Any, name: str) -> str:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, model.config.num_hidden_layers)
    return str(names.get_name(name, try_suffixes=[".weight"]))


def is_interleaved(model: Any, name: str) -> bool:
    return model.config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight"))


def tokenize(path: Path, text: str) -> list[int]:
    command = ["llama-tokenize", "-m", str(path), "--ids", "--no-bos", "--no-escape", "--log-disable", "--stdin"]
    return list(json.loads(subprocess.check_output(command, input=text.encode())))


def next_token_logprobs(path: Path, tokens: list[int]) -> dict[int, float]:
    """Those of the 20 likeliest tokens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    body = json.dumps({"prompt": tokens, "n_predict": 1, "n_probs": 20, "temperature": 0, "grammar": 'root ::= "a"'})
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(["llama-server", "-m", path, "--port", str(port)], stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(100):
                try:
                    reply = json.load(opener.open(f"http://127.0.0.1:{port}/completion", body.encode()))
                    return {top["id"]: top["logprob"] for top in reply["completion_probabilities"][0]["top_logprobs"]}
                except OSError:
                    time.sleep(0.2)
        finally:
            server.terminate()
    raise RuntimeError("llama-server did not answer")
