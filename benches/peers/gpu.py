"""Times the t4 profile's encoders beside their GPU peers, for benches/card/run.py, and prints a line of JSON for each.

Usage: gpu.py FOLDER, where the seeded checkpoints go. If SLICE_LIBRARY names slice.so, both sides run on a slice.
"""

import ctypes
import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import seeded
import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from serving import serve
from table import bench, in_turns, timed

RUNS = 4


def take_slice() -> None:
    """Moves PyTorch to a stream of its own, on the slice if there is one, and confines each vivad that starts later."""
    # PyTorch must make its context before the slice is cut from it.
    torch.zeros(1, device="cuda")
    stream = torch.cuda.Stream()
    if path := os.environ.get("SLICE_LIBRARY"):
        library = ctypes.CDLL(path)
        library.slice_stream.restype = ctypes.c_void_p
        stream = torch.cuda.ExternalStream(library.slice_stream())
        os.environ["LD_PRELOAD"] = path
    torch.cuda.set_stream(stream)


def best_ms(work: Callable[[], object], runs: int = RUNS) -> float:
    def finished() -> None:
        work()
        torch.cuda.current_stream().synchronize()

    return min(timed(finished)() for _ in range(runs))


def graph_ms(work: Callable[[], object]) -> float:
    best_ms(work, runs=1)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        work()
    return best_ms(graph.replay)


def noise(*shape: int) -> Any:
    return torch.randn(*shape, device="cuda", dtype=torch.float16)


def show(name: str, ours: float, peer: str, theirs: float, target: float) -> None:
    figure = {"name": name, "value": ours, "unit": "ms", "against": peer, "baseline": theirs, "target": target}
    print(json.dumps(figure), flush=True)


def speech_and_vision(folder: Path) -> None:
    """The peer's inputs are on the card already, while vivad's times include their upload."""
    whisper = seeded.whisper(folder / "whisper")
    vit = seeded.vit(folder / "vit")
    config = folder / "encoders.toml"
    config.write_text("speech.model = './whisper'\nvision.model = './vit'")
    ours = bench("--config", config, "--device=cuda")
    config.write_text(config.read_text() + "\nspeech.precision = 'int8'\nvision.precision = 'int8'")
    in_w8a8 = bench("--config", config, "--device=cuda")

    def beside_graph(name: str, work: Callable[[], object]) -> None:
        theirs = graph_ms(work)
        show(name, ours[name], "PyTorch as a graph", theirs, 1.1)
        show(f"{name}, W8A8", in_w8a8[name], "PyTorch in f16 as a graph", theirs, 1.6)

    for count in [1, 8]:
        mel = noise(count, 128, 3000)
        beside_graph(f"speech: encoder, {count} windows", partial(whisper.model.encoder, mel))
        generate = partial(
            hf.GenerationMixin.generate,
            whisper,
            input_features=mel,
            decoder_input_ids=torch.ones(count, 4, dtype=torch.long, device="cuda"),
            min_new_tokens=32,
            max_new_tokens=32,
        )
        name = f"speech: {count} windows and 32 tokens"
        show(name, ours[name], "transformers", best_ms(generate), 4.0)
    for count in [1, 8, 32]:
        beside_graph(f"vision: {count} crops", partial(vit, noise(count, 3, 224, 224)))


def sentences(folder: Path) -> None:
    model = seeded.embedder(folder / "roberta")
    peer = SentenceTransformer(str(model), device="cuda").half()
    texts = [" ".join(f"w{(7 * index + word) % 999}" for word in range(6 + index * 7 % 41)) for index in range(64)]
    with serve(f"device.kind = 'cuda'\nembedding.model = '{model}'") as server:
        ours, theirs = in_turns(
            RUNS, partial(server.milliseconds, "embed", *texts), timed(partial(peer.encode, texts, batch_size=64))
        )
    show("embedding: 64 sentences, text to vectors", ours, "sentence-transformers", theirs, 2.0)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    take_slice()
    # A T4 has neither flash attention nor cuDNN's. PyTorch takes the first of these that fits.
    backends = [torch.nn.attention.SDPBackend.EFFICIENT_ATTENTION, torch.nn.attention.SDPBackend.MATH]
    with torch.nn.attention.sdpa_kernel(backends):
        speech_and_vision(Path(sys.argv[1]))
        sentences(Path(sys.argv[1]))
