"""llama.cpp from its Python package, on the work that `vivad bench --only shapes` measures."""

import time
from pathlib import Path

import llama_cpp as llama
from table import THREADS

STEPS = 16


class Context:
    def __init__(self, model: object, sequences: int, tokens: int, flash_attention: bool) -> None:
        options = llama.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.flash_attn_type = (
            sequences * (tokens + 256),
            sequences,
            flash_attention,
        )
        options.n_threads = options.n_threads_batch = THREADS
        self.context, self.batch = llama.llama_init_from_model(model, options), llama.llama_batch_init(512, 0, 1)
        self.memory = llama.llama_get_memory(self.context)

    def step(self, places: list[tuple[int, int]], logits: int) -> float:
        """Seconds for a token at each sequence and position, with the logits of the last ones."""
        batch = self.batch
        batch.n_tokens = len(places)
        for index, (sequence, position) in enumerate(places):
            batch.token[index], batch.pos[index] = 2 + position * 37 % 251, position
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, sequence
            batch.logits[index] = index >= len(places) - logits
        start = time.perf_counter()
        if llama.llama_decode(self.context, batch):
            raise RuntimeError("llama.cpp could not decode")
        llama.llama_get_logits_ith(self.context, -1)
        return time.perf_counter() - start

    def prefill(self, tokens: int) -> float:
        llama.llama_memory_clear(self.memory, False)
        chunks = (range(first, min(first + 512, tokens)) for first in range(0, tokens, 512))
        return sum(self.step([(0, position) for position in chunk], 1) for chunk in chunks)

    def decode(self, sequences: int, past: int) -> float:
        llama.llama_memory_seq_rm(self.memory, -1, past, -1)
        return sum(self.step([(one, past + step) for one in range(sequences)], sequences) for step in range(STEPS))


def tokens_a_second(path: Path, sequences: int, past: int) -> float:
    """The best of some runs, with and without flash attention. No sequences means a prefill of `past` tokens."""
    options = llama.llama_model_default_params()
    options.n_gpu_layers = 999
    model, best = llama.llama_model_load_from_file(bytes(path), options), 0.0
    for flash_attention in [False, True]:
        context = Context(model, max(sequences, 1), past, flash_attention)
        context.prefill(past)
        for other in range(1, sequences):
            llama.llama_memory_seq_cp(context.memory, 0, other, -1, -1)
        for _ in range(4):
            rate = sequences * STEPS / context.decode(sequences, past) if sequences else past / context.prefill(past)
            best = max(best, rate)
        llama.llama_free(context.context)
    llama.llama_model_free(model)
    return best
