"""Runs the GPU peers beside vivad on the t4 profile's shapes, with seeded weights, and prints the table.

It needs no network. Name parts to run only those.
"""

import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers as hf
from seeded import embedder, qwen3
from sentence_transformers import SentenceTransformer
from serving import VIVAD, serve
from table import CACHE, bench, head, in_turns, row, timed


def best_ms(work: Callable[[], object]) -> float:
    def finished() -> None:
        work()
        torch.cuda.synchronize()

    return min(timed(finished)() for _ in range(10))


def graph_ms(work: Callable[[], object]) -> float:
    best_ms(work)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return best_ms(graph.replay)


def noise(*shape: int) -> Any:
    return torch.randn(*shape, device="cuda", dtype=torch.float16)


def encoders() -> None:
    """The peer's inputs are on the card already, while vivad's times include their upload."""
    ours = bench("--profile=t4", "--synthetic", "--device=cuda")
    sizes = {
        f"{half}_{key}": n for half in ["encoder", "decoder"] for key, n in [("attention_heads", 20), ("ffn_dim", 5120)]
    }
    turbo = hf.WhisperConfig(
        vocab_size=51866, num_mel_bins=128, d_model=1280, encoder_layers=32, decoder_layers=4, **sizes
    )
    with torch.device("cuda"):
        whisper = hf.WhisperForConditionalGeneration(turbo).half().eval()
        vit = hf.ViTForImageClassification(hf.ViTConfig(num_labels=7)).half().eval()
    for count in [1, 8]:
        mel, opening = noise(count, 128, 3000), torch.ones(count, 4, dtype=torch.long, device="cuda")
        name = f"speech: encoder, {count} windows"
        row(name, ours[name], "PyTorch as a graph", graph_ms(partial(whisper.model.encoder, mel)), 1.1)
        length = {"min_new_tokens": 32, "max_new_tokens": 32}
        generate = partial(
            hf.GenerationMixin.generate, whisper, input_features=mel, decoder_input_ids=opening, **length
        )
        name = f"speech: {count} windows and 32 tokens"
        row(name, ours[name], "transformers", best_ms(generate), 4.0)
    for count in [1, 8, 32]:
        name = f"vision: {count} crops"
        row(name, ours[name], "PyTorch as a graph", graph_ms(partial(vit, noise(count, 3, 224, 224))), 1.1)


def sentences() -> None:
    folder = embedder(CACHE / "roberta")
    peer = SentenceTransformer(str(folder), device="cuda").half()
    texts = [" ".join(f"w{(7 * index + word) % 999}" for word in range(6 + index * 7 % 41)) for index in range(64)]
    with serve(f"device.kind = 'cuda'\nembedding.model = '{folder}'") as server:
        ours, theirs = in_turns(
            10, partial(server.milliseconds, "embed", *texts), timed(partial(peer.encode, texts, batch_size=64))
        )
    row("64 sentences, text to vectors", ours, "sentence-transformers", theirs, 2.0)


def llm() -> None:
    from llama_peer import tokens_a_second

    path, config = qwen3(CACHE / "qwen3-q4_k_m.gguf"), CACHE / "qwen3.toml"
    config.write_text(f"llm.model = '{path}'")
    ours = bench("--config", config, "--device=cuda")
    row("prefill of 512", ours["llm: prefill of 512"], "llama.cpp", tokens_a_second(path, 0, 512), unit="tokens/s")
    for past in [512, 6000]:
        for count, target in [(1, 1.0), (8, 1.2)]:
            name = f"llm: decode of {count} at {past}"
            row(name, ours[name], "llama.cpp", tokens_a_second(path, count, past), target, "tokens/s")


def bound_replies() -> None:
    from replies import llama_server_ms, vivad_ms

    path = qwen3(CACHE / "qwen3-q4_k_m.gguf")
    row("8 replies with quotes, to one prefix", vivad_ms(path), "llama-server", llama_server_ms(path), 2.0)


def start() -> None:
    """Seeded weights are made while they load, so this is not the time to read files."""
    command = [VIVAD, "bench", "--json", "--profile=t4", "--synthetic", "--device=cuda", "--only=prefix"]
    row("start to all four ready", json.loads(subprocess.check_output(command))["start_s"], "the users", 78, 7.8, "s")


if __name__ == "__main__":
    CACHE.mkdir(parents=True, exist_ok=True)
    head()
    torch.set_grad_enabled(False)
    parts = {part.__name__: part for part in [encoders, sentences, llm, bound_replies, start]}
    for name in sys.argv[1:] or parts:
        parts[name]()
