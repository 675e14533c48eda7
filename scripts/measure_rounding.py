"""Measures what the 8-bit activations of the plain GPU path do to an LLM's logits, with its arithmetic in PyTorch.

A 4-bit weight is `step * q - offset`, with a step and an offset for each 32. candle's kernels multiply `step * q` by
activations that are rounded to 8 bits, but `offset` by their sum before rounding. vivad rounds them first, so that the
two agree. Weights are quantised here by each block's range, which is simpler than Q4_K and has offsets as large.
"""

import argparse
import csv
from typing import Any

import torch
from common import data
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

BLOCK = 32
TOKENS = 256


class Quantised:
    """The forward pass of one matrix. `activations` is "exact", "candle" or "vivad", for all matrices at once."""

    activations = "exact"

    def __init__(self, weight: Any) -> None:
        blocks = weight.view(len(weight), -1, BLOCK)
        self.offsets = -blocks.amin(-1).clamp(max=0)
        steps = ((blocks.amax(-1) + self.offsets) / 15).clamp(min=1e-12)[..., None]
        blocks.add_(self.offsets[..., None]).div_(steps).round_().mul_(steps).sub_(self.offsets[..., None])
        self.weight = weight

    def __call__(self, x: Any) -> Any:
        if self.activations == "exact":
            return x @ self.weight.T
        blocks = x.unflatten(-1, (-1, BLOCK))
        steps = (blocks.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
        rounded = (blocks / steps).round() * steps
        output = rounded.flatten(-2) @ self.weight.T
        return output - (blocks - rounded).sum(-1) @ self.offsets.T if self.activations == "candle" else output


def measure(name: str, model: Any, tokens: Any) -> None:
    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = Quantised(layer.weight.data)
    logits = {}
    for Quantised.activations in ["exact", "candle", "vivad"]:
        logits[Quantised.activations] = model(tokens).logits[0]
    exact = logits.pop("exact")
    for kind, own in logits.items():
        error = (own - exact).norm(dim=-1) / exact.norm(dim=-1)
        divergence = (exact.softmax(-1) * (exact.log_softmax(-1) - own.log_softmax(-1))).sum(-1).mean()
        same = (own.argmax(-1) == exact.argmax(-1)).float().mean()
        print(
            f"{name}, {kind}'s rounding: rows are off by {error.median():.1%} (median) and {error.max():.1%} (worst); "
            f"KL divergence {divergence:.5f}; {same:.1%} of greedy tokens are the same"
        )


def seeded(repeats_rows: bool) -> Any:
    """Two layers of Qwen3-8B's widths. With `repeats_rows`, a matrix repeats the rows of its first million values."""
    torch.manual_seed(1)
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
    model = Qwen3ForCausalLM(Qwen3Config(vocab_size=4096, num_hidden_layers=2, head_dim=128, **sizes)).eval()
    for weight in (parameter.data for parameter in model.parameters() if parameter.dim() == 2):
        rows, columns = weight.shape
        weight.uniform_(-(columns**-0.5), columns**-0.5)
        if repeats_rows:
            weight.copy_(weight[torch.arange(rows) % (2**20 // columns + 1)])
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    name = parser.parse_args().model
    torch.set_grad_enabled(False)
    for repeats_rows in [True, False]:
        kind = "repeated" if repeats_rows else "distinct"
        measure(f"seeded, with {kind} rows", seeded(repeats_rows), torch.randint(4096, (1, TOKENS)))
    with (data() / "audio/en_more/index.tsv").open(encoding="utf-8") as index:
        text = ". ".join(row["transcript"] for row in csv.DictReader(index, delimiter="\t", quoting=csv.QUOTE_NONE))
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :TOKENS]
    measure(name, AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tokens)


if __name__ == "__main__":
    main()
