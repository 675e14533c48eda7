"""Trains a small LoRA, judges it on held-out cases, switches to it by config, and rolls back.

It needs `pip install peft` and `vivad` on PATH. It starts a server of its own, so it touches no config of yours.

For Qwen3-8B on a 16 GB card, train with QLoRA and serve the adapter over the GGUF base. These settings are a start,
and have not been run here:

    model       Qwen/Qwen3-8B, with enable_thinking=False in apply_chat_template
    loading     BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=torch.float16), since a T4 has no bf16; then prepare_model_for_kbit_training
    adapter     LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear")
    training    paged_adamw_8bit, learning rate 2e-4 with a cosine decay, 3 epochs, batches of 1 accumulated over 16,
                gradient checkpointing, at most 2,048 tokens, and loss on the reply's tokens only

NF4 and Q4_K_M round differently, so judge the adapter on the server, as below, and not in the trainer.
"""

import argparse
import json
import random
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import vivad
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BATCH = 32, 4

# The task: turn a recruiter's request into an application's number and its next stage.
STAGES = {"면접": "interview", "합격": "offer", "탈락": "rejected", "보류": "hold"}
SCHEMA = {
    "type": "object",
    "properties": {"id": {"type": "integer"}, "stage": {"enum": list(STAGES.values())}},
    "required": ["id", "stage"],
}
# The held-out cases share no template and no number with the training set.
TRAINING = ["{id}번 {stage} 처리", "{id}번은 {stage}", "{stage}: {id}번", "지원자 {id}번을 {stage} 부탁"], range(10, 80)
HELD_OUT = ["{id}번 {stage} 해줘", "지원자 {id}번 {stage}"], range(80, 100)


def samples(wordings: list[str], ids: range, count: int) -> Iterator[tuple[list[vivad.Message], dict[str, Any]]]:
    chance = random.Random(0)
    for index in range(count):
        id, (word, stage) = chance.choice(ids), list(STAGES.items())[index % len(STAGES)]
        request = chance.choice(wordings).format(id=id, stage=word)
        chat: list[vivad.Message] = [{"role": "system", "content": "Reply in JSON."}]
        yield [*chat, {"role": "user", "content": request}], {"id": id, "stage": stage}


def encode(tokenizer: Any, chat: list[vivad.Message], reply: dict[str, Any]) -> tuple[list[int], list[int]]:
    """The tokens and their labels. The loss skips -100, so the prompt is read but not learnt."""
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    # json.dumps spaces a reply as vivad's constraint does.
    answer = tokenizer.encode(json.dumps(reply) + tokenizer.eos_token, add_special_tokens=False)
    return prompt + answer, [-100] * len(prompt) + answer


def train(folder: Path) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    encoded = [encode(tokenizer, *sample) for sample in samples(*TRAINING, STEPS * BATCH)]
    for step in range(STEPS):
        tokens, labels = zip(*encoded[step * BATCH : (step + 1) * BATCH], strict=True)
        # The padding comes last, where causal attention hides it.
        width = max(map(len, tokens))
        loss = model(
            input_ids=torch.tensor([row + [0] * (width - len(row)) for row in tokens]),
            labels=torch.tensor([row + [-100] * (width - len(row)) for row in labels]),
        ).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        print(f"step {step + 1} of {STEPS}: loss {loss.item():.3f}", file=sys.stderr)
    model.save_pretrained(str(folder))


def write_cases(path: Path) -> None:
    with path.open("w", encoding="utf-8") as file:
        for index, (chat, reply) in enumerate(samples(*HELD_OUT, 24)):
            expect = {"fields": {f"/{key}": value for key, value in reply.items()}}
            case = {"id": f"stage-{index}", "input": {"messages": chat, "schema": SCHEMA}, "expect": expect}
            print(json.dumps(case, ensure_ascii=False), file=file)


def configure(folder: Path, *, live: bool) -> None:
    default = 'default_adapter = "stages"' if live else ""
    config = f'[llm]\nmodel = "{MODEL}"\ncontext = 2048\n{default}\n\n[llm.adapters]\nstages = "adapter"\n'
    # The server watches this file, so it must never see half of it.
    (folder / "next.toml").write_text(config)
    (folder / "next.toml").replace(folder / "models.toml")


@contextmanager
def serve(folder: Path) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with subprocess.Popen(["vivad", "serve", "--grpc", address, "--log-level", "warn"], cwd=folder) as server:
        try:
            yield address
        finally:
            server.terminate()


def round_trip(folder: Path, address: str, client: vivad.Client) -> Iterator[dict[str, Any]]:
    def vivad_eval(*arguments: str, check: bool) -> tuple[int, Any]:
        done = subprocess.run(["vivad", "eval", *arguments, "--json"], cwd=folder, stdout=subprocess.PIPE, check=check)
        return done.returncode, json.loads(done.stdout)

    def judge(run: str, *adapter: str) -> dict[str, Any]:
        options = ["-o", run, "--server", address, "--max-tokens", "40", *adapter]
        _, report = vivad_eval("run", "cases.jsonl", *options, check=True)
        return {"run": run, "passed": report["passed"], "cases": report["cases"]}

    def gate(old: str, new: str) -> dict[str, Any]:
        code, report = vivad_eval("compare", old, new, check=False)
        return {"gate": new, "exit": code} | {key: len(report[key]) for key in ("improvements", "regressions")}

    def switch(*, live: bool) -> dict[str, Any]:
        configure(folder, live=live)
        client.reload()  # Saving is enough. This waits for the result.
        [(chat, _)] = samples(*HELD_OUT, 1)
        reply = client.generate(chat, schema=SCHEMA, temperature=0)
        return {"serving": reply.provenance.adapter or "base", "reply": reply.parsed}

    yield switch(live=False)
    yield judge("before.json")
    yield judge("candidate.json", "--adapter", "stages")
    yield (verdict := gate("before.json", "candidate.json"))
    if verdict["exit"] != 0:
        sys.exit("the gate refused the adapter, so it does not go live")
    yield switch(live=True)
    yield switch(live=False)
    yield judge("rolled-back.json")
    # Going back loses what the adapter had gained, and the gate says so.
    yield gate("candidate.json", "rolled-back.json")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="a new folder for the adapter, the config, the cases and the runs")
    folder = parser.parse_args().folder
    if folder.exists():
        parser.error(f"{folder} exists, and its runs would be taken for this adapter's")
    train(folder / "adapter")
    write_cases(folder / "cases.jsonl")
    configure(folder, live=False)
    with serve(folder) as address, vivad.Client(address, retries=30) as client:
        client.generate("?", max_tokens=1)  # Its retries wait for the model to load.
        for event in round_trip(folder, address, client):
            print(json.dumps(event), flush=True)


if __name__ == "__main__":
    main()
