"""Writes what the real models give under transformers, for the data in VIVAD_TEST_DATA."""

import json
from typing import Any

import gguf_files
import torch
from common import clips, data, rounded, samples, save
from PIL import Image
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from transformers import (
    AutoImageProcessor,
    AutoModelForCausalLM,
    AutoTokenizer,
    ViTForImageClassification,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def whisper(name: str, with_times: bool) -> dict[str, Any]:
    processor = WhisperProcessor.from_pretrained(name)
    model = WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    results = {}
    for clip, language, _ in clips():
        inputs = processor(
            samples(data() / "audio" / clip), sampling_rate=16000, return_tensors="pt", return_attention_mask=True
        )
        options = {"return_token_timestamps": with_times, "return_dict_in_generate": True, "num_beams": 1}
        output = model.generate(**inputs, language=language, task="transcribe", **options)
        tokens = output["sequences"][0].tolist()
        results[clip] = {"language": language, "text": processor.decode(tokens, skip_special_tokens=True).strip()}
        if with_times:
            # A token's time is its end, which is where the next one starts.
            pieces, ends = processor.tokenizer.convert_ids_to_tokens(tokens), output["token_timestamps"][0]
            starts = [ends[i - 1] for i, piece in enumerate(pieces) if piece.startswith("Ġ")]
            results[clip]["word_starts"] = rounded(starts)
    return results


def vit() -> list[dict[str, Any]]:
    name = "google/vit-base-patch16-224"
    processor, model = AutoImageProcessor.from_pretrained(name), ViTForImageClassification.from_pretrained(name)
    results = []
    crops = [("face_astronaut.png", None), ("face_astronaut.png", (155, 50, 140, 140)), ("face_camera_gray.png", None)]
    for file, box in crops:
        image = Image.open(data() / "images" / file).convert("RGB")
        if box:
            image = image.crop((box[0], box[1], box[0] + box[2], box[1] + box[3]))
        vector = model.vit(**processor(image, return_tensors="pt")).last_hidden_state[0, 0]
        probabilities = model.classifier(vector).softmax(0)
        results.append({"file": file, "box": box, "vector": rounded(vector), "probabilities": rounded(probabilities)})
    return results


def sentences() -> dict[str, Any]:
    model = SentenceTransformer("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
    rows = [line.split("\t") for line in (data() / "text/korsts-test.tsv").read_text().splitlines()[1:]]
    first, second = (model.encode([row[column] for row in rows], normalize_embeddings=True) for column in (5, 6))
    correlation = spearmanr((first * second).sum(1), [float(row[4]) for row in rows]).statistic
    return {"spearman": float(correlation), "vectors": {row: rounded(first[row]) for row in range(0, len(rows), 100)}}


def smollm2() -> list[dict[str, Any]]:
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    results = []
    for prompt in ["How should I prepare for a job interview?", "Explain in detail what 12 + 30 is. 안녕하세요!"]:
        inputs = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
        )
        length = inputs["input_ids"].shape[1]
        tokens = model.generate(**inputs, max_new_tokens=32, do_sample=False)[0, length:]
        text = tokenizer.decode(tokens, skip_special_tokens=True)
        results.append({"prompt": prompt, "prompt_tokens": length, "tokens": len(tokens), "text": text})
    return results


def qwen_prompt() -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"이름": {"type": "string"}, "n": {"type": "number", "maximum": 1.5}}}
    tool = {"name": "search", "description": "지원자 <검색> & 'x'", "parameters": parameters}
    call = {"name": "search", "arguments": {"이름": "가", "n": 1}}
    messages: list[dict[str, Any]] = [
        {"role": "system", "content": "채용 도우미입니다."},
        {"role": "system", "content": "The user is a recruiter. {{ x }}"},
        {"role": "user", "content": "찾아 줘"},
        {"role": "assistant", "content": "네.", "tool_calls": [{"type": "function", "function": call}] * 2},
        {"role": "tool", "content": json.dumps({"found": 0})},
        {"role": "tool", "content": "없음"},
    ]
    text = AutoTokenizer.from_pretrained(SMOLLM2).apply_chat_template(
        messages,
        tools=[{"type": "function", "function": tool}],
        chat_template=(data() / "qwen/qwen3_chat_template.jinja").read_text(),
        add_generation_prompt=True,
        enable_thinking=False,
        tokenize=False,
    )
    return {
        "messages": messages,
        "tool": tool,
        "tokens": gguf_files.tokenize(data() / "qwen/ggml-vocab-qwen2.gguf", text),
    }


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    save("expected/qwen_prompt.json", qwen_prompt())
    save("expected/smollm2_text.json", smollm2())
    save("expected/vit.json", vit())
    save("expected/sentences.json", sentences())
    save("expected/whisper-small.json", whisper("openai/whisper-small", with_times=True))
    save("expected/whisper-large-v3-turbo.json", whisper("openai/whisper-large-v3-turbo", with_times=False))
