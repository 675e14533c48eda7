"""The official openai package against vivad. Results are held to what gRPC gives, which the Rust tests check."""

import json
import re
import subprocess
from typing import Literal

import numpy as np
import openai
import pytest
import vivad
from chats import CITATION, HELLO, TOO_LONG, TOOLS, called, client
from conftest import FIXTURES, WHISPER_TINY, salt
from pydantic import BaseModel


@pytest.fixture
def chat(tiny):
    defaults = {"model": "qwen3:8b", "messages": HELLO, "temperature": 0, "max_completion_tokens": 24}
    return lambda **options: client(tiny).chat.completions.create(**defaults | options)


@pytest.mark.parametrize(
    ("model", "adapter"), [("qwen3:8b", "chat"), (f"{FIXTURES}/qwen3", "chat"), ("other", "other"), ("base", "")]
)
def test_a_model_name_selects_its_adapter_and_gives_what_grpc_gives(tiny, chat, model, adapter):
    expected = tiny.call("generate", "안녕하세요", "--temperature=0", "--max-tokens=24", f"--adapter={adapter}")
    reply = chat(model=model)
    assert (reply.choices[0].message.content, reply.model) == (expected["text"], model)
    assert reply.provenance == expected["provenance"]
    assert reply.usage.total_tokens == expected["usage"]["prompt_tokens"] + expected["usage"]["completion_tokens"]


def test_a_stream_adds_up_to_the_whole_reply_and_ends_with_usage(chat):
    whole, chunks = chat(), list(chat(stream=True, stream_options={"include_usage": True}))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == whole.choices[0].message.content
    assert chunks[-2].choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    assert (chunks[-1].choices, chunks[-1].usage.completion_tokens) == ([], 24)


def test_a_scores_log_probability_is_transformers_own_among_the_allowed_scores(tiny):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(FIXTURES / "qwen3")
    model = transformers.AutoModelForCausalLM.from_pretrained(FIXTURES / "qwen3", dtype="float32")
    prompt = tokenizer.apply_chat_template(
        HELLO, tools=[], add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
    )
    scores = model(**prompt).logits[0, -1, tokenizer.convert_tokens_to_ids(list("12345"))].log_softmax(0).tolist()
    with vivad.Client(tiny.grpc) as own:
        options = {"regex": "[1-5]", "adapter": "", "logprobs": True, "temperature": 50, "top_k": 0, "top_p": 1}
        replies = [own.generate(HELLO, seed=seed, **options) for seed in range(8)]
        assert own.generate(HELLO, max_tokens=3).logprobs == ()
    assert len({reply.text for reply in replies}) > 1
    for reply in replies:
        [token] = reply.logprobs
        assert (token.token, token.logprob) == (reply.text, pytest.approx(scores[int(reply.text) - 1], abs=1e-3))


def test_log_probabilities_spell_the_text_whole_or_streamed(chat):
    schema = {"type": "object", "properties": {"점수": {"enum": [1, 2, 3]}}, "required": ["점수"]}
    options = {
        "logprobs": True,
        "response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}},
    }
    [choice] = chat(max_completion_tokens=99, **options).choices
    tokens = choice.logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == choice.message.content
    assert min(token.logprob for token in tokens) < 0 == max(token.logprob for token in tokens)
    streamed = list(chat(max_completion_tokens=99, stream=True, **options))[-1].choices[0].logprobs.content
    assert [token.logprob for token in streamed] == pytest.approx([token.logprob for token in tokens], abs=1e-4)
    assert chat().choices[0].logprobs is None


def test_parts_and_the_developer_role_read_like_plain_messages(chat):
    parts = [
        {"role": "developer", "content": "짧게"},
        {"role": "user", "content": [{"type": "text", "text": "안녕하세요"}]},
    ]
    assert chat(messages=parts).choices == chat(messages=[{"role": "system", "content": "짧게"}, *HELLO]).choices


def test_seed_and_stop_apply(chat):
    texts = [chat(temperature=1.5, seed=seed).choices[0].message.content for seed in [1, 1, 2]]
    assert texts[0] == texts[1] != texts[2]
    stop = re.search("[a-z]", texts[0][1:])[0]
    assert chat(temperature=1.5, seed=1, stop=stop).choices[0].message.content == texts[0].split(stop)[0]


def test_a_pydantic_model_is_the_response_format(tiny):
    class Stage(BaseModel):
        name: Literal["서류", "면접"]

    class Result(BaseModel):
        stage: Stage
        passed: bool

    reply = client(tiny).chat.completions.parse(model="base", messages=HELLO, response_format=Result)
    assert isinstance(reply.choices[0].message.parsed, Result)


def test_json_mode_and_bound_values(chat):
    assert chat(response_format={"type": "json_object"}).choices[0].message.content.startswith("{")
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer", "x-number-from": "cv"}}}
    reply = chat(response_format=schema, extra_body={"sources": {"cv": "경력 13년"}})
    assert reply.choices[0].message.content == "13"
    assert reply.citations == [CITATION]


def test_reasoning_comes_apart(chat):
    message = chat(reasoning_effort="low").choices[0].message
    assert message.reasoning_content and "</think>" not in message.content


def test_thinking_is_switched_as_vllm_switches_it(chat):
    def template(on):
        return chat(extra_body={"chat_template_kwargs": {"enable_thinking": on}}).choices

    assert template(True) == chat(reasoning_effort="xhigh").choices == chat(reasoning_effort="low").choices
    assert template(False) == chat().choices != template(True)


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_a_penalty_applies_to_the_replys_own_tokens(tiny, chat, penalty):
    with vivad.Client(tiny.grpc) as grpc:
        expected = grpc.generate(HELLO, temperature=0, max_tokens=60, **{penalty: 2}).text
    penalised, plain = (chat(max_completion_tokens=60, extra_body=body) for body in [{penalty: 2}, {}])
    assert penalised.choices[0].message.content == expected != plain.choices[0].message.content
    # The first token has nothing to repeat, though the prompt holds all that the model likes to say.
    first = {"messages": [{"role": "user", "content": plain.choices[0].message.content}], "max_completion_tokens": 1}
    assert chat(extra_body={penalty: 2}, **first).choices == chat(**first).choices


def test_a_prompt_is_cached_for_its_salt_alone(chat):
    first, second = salt(), salt()
    usages = [chat(extra_body={"cache_salt": one}).usage for one in [first, first, second]]
    assert [usage.prompt_tokens_details.cached_tokens > 0 for usage in usages] == [False, True, False]


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_over_the_context_has_its_code(chat, stream):
    with pytest.raises(openai.BadRequestError, match="prompt is too long") as refused:
        chat(messages=[{"role": "user", "content": TOO_LONG}], stream=stream)
    assert refused.value.code == "context_length_exceeded"


def test_a_tool_without_parameters_gets_no_arguments(chat):
    tools = [{"type": "function", "function": {"name": "now", "parameters": {"type": "object", "properties": {}}}}]
    reply = chat(tools=tools, tool_choice="required", parallel_tool_calls=False, max_completion_tokens=200)
    assert [call.function.arguments for call in reply.choices[0].message.tool_calls] == ["{}"]


def test_a_named_tool_makes_a_round_trip_whole_and_streamed(tiny, chat):
    options = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "move"}}}
    options |= {"model": "base", "messages": HELLO, "temperature": 0, "max_completion_tokens": 200}
    first = chat(**options)
    with client(tiny).chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion()
    for choice in [first.choices[0], streamed.choices[0]]:
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name, json.loads(call.function.arguments)["id"]) == (
            "tool_calls",
            "move",
            12,
        )
        history = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "옮겼습니다"}]
        second = chat(messages=history, tools=TOOLS, tool_choice="none")
        assert second.usage.prompt_tokens > first.usage.prompt_tokens + first.usage.completion_tokens / 2
        assert not second.choices[0].message.tool_calls


def test_tool_results_are_paired_with_their_calls_by_id(chat):
    turn, first, second = called(("look", {"id": 1}, "점수 95"), ("look", {"id": 2}, "the score is 40"))

    def reply(*results):
        return chat(messages=[*HELLO, turn, *results], tools=TOOLS, extra_body={"cache_salt": own})

    own = salt()
    usage = reply(first, second).usage
    assert reply(second, first).usage.prompt_tokens_details.cached_tokens >= usage.prompt_tokens - 16
    with pytest.raises(openai.BadRequestError, match="has no result"):
        reply(second)


def test_one_call_is_required_without_parallel_calls(chat):
    reply = chat(tools=TOOLS, tool_choice="required", parallel_tool_calls=False, max_completion_tokens=200)
    assert len(reply.choices[0].message.tool_calls) == 1


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"n": 2}, "n"),
        ({"extra_body": {"min_p": 0.1}}, "min_p"),
        ({"logprobs": True, "top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"extra_body": {"temprature": 1}}, "temprature"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "user", "contnet": "안녕"}]}, "messages[0].contnet"),
        ({"tools": [{"function": {"name": "f", "paramters": {"type": "object"}}}]}, "tools[0].function.paramters"),
        ({"stream_options": {"include_usgae": True}}, "stream_options.include_usgae"),
    ],
)
def test_an_option_that_is_not_supported_is_refused_by_name(chat, options, field):
    with pytest.raises(openai.BadRequestError) as refused:
        chat(**options)
    assert refused.value.param == field


def test_options_that_change_nothing_pass(chat):
    assert (
        chat(n=1, frequency_penalty=0.0, logprobs=False, logit_bias={}, user="u", stop=None).choices == chat().choices
    )


def test_a_hint_for_length_and_a_special_token_as_a_stop_pass(chat):
    json_mode = {"response_format": {"type": "json_object"}}
    assert chat(verbosity="low", stop=["<|im_end|>"], **json_mode).choices == chat(**json_mode).choices


def test_vllms_options_pass_at_their_neutral_values(chat):
    neutral = {
        "add_generation_prompt": True,
        "best_of": 1,
        "chat_template_kwargs": {},
        "continue_final_message": False,
        "echo": False,
        "ignore_eos": False,
        "include_stop_str_in_output": False,
        "length_penalty": 1.0,
        "min_p": 0.0,
        "min_tokens": 0,
        "repetition_penalty": 1.0,
        "skip_special_tokens": True,
        "spaces_between_special_tokens": True,
        "stop_token_ids": [],
        "top_k": -1,
        "use_beam_search": False,
    }
    assert chat(extra_body=neutral).choices == chat().choices


def test_models_are_listed_and_an_unknown_one_is_not_found(tiny, chat):
    names = {model.id for model in client(tiny).models.list()}
    assert names == {"chat", "other", "base", "qwen3:8b", f"{FIXTURES}/qwen3", f"{FIXTURES}/roberta"}
    assert client(tiny).models.retrieve(f"{FIXTURES}/qwen3").id == f"{FIXTURES}/qwen3"
    with pytest.raises(openai.NotFoundError, match="qwen3:8b"):
        chat(model="gpt-4o")
    with pytest.raises(openai.NotFoundError, match="no speech model"):
        client(tiny).audio.transcriptions.create(model="whisper-1", file=b"")


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}])
def test_embeddings_count_a_long_text_whole(tiny, options):
    texts = ["결제 시스템", "긴 문장입니다. " * 200]
    reply = client(tiny).embeddings.create(model="text-embedding-3-small", input=texts, **options)
    expected = tiny.call("embed", *texts, "--overflow=average")["embeddings"]
    assert np.array_equal(
        np.float32([one.embedding for one in reply.data]), np.float32([one["values"] for one in expected])
    )
    assert (reply.model, reply.usage.prompt_tokens) == (f"{FIXTURES}/roberta", sum(one["tokens"] for one in expected))


@pytest.mark.parametrize("options", [{"input": [[1, 2]]}, {"dimensions": 3}])
def test_tokens_and_other_dimensions_are_refused(tiny, options):
    with pytest.raises(openai.BadRequestError) as refused:
        client(tiny).embeddings.create(**{"model": "any", "input": "가"} | options)
    assert [refused.value.param] == list(options)
    assert ("check_embedding_ctx_length=False" in refused.value.message) == ("input" in options)


@pytest.fixture(scope="module")
def whisper(serve_for_module, data):
    return serve_for_module(WHISPER_TINY)


def test_a_streamed_transcription_adds_up_to_the_whole(whisper, data):
    thrice = ["ffmpeg", "-v", "error", "-stream_loop", "2", "-i", data / "audio/en_jfk.flac", "-f", "wav", "-"]
    options = {"model": "whisper-1", "file": ("thrice.wav", subprocess.check_output(thrice))}
    *deltas, done = client(whisper).audio.transcriptions.create(stream=True, **options)
    assert len(deltas) > 1 and {delta.type for delta in deltas} == {"transcript.text.delta"}
    assert (done.type, done.text) == ("transcript.text.done", "".join(delta.delta for delta in deltas))
    assert done.text == client(whisper).audio.transcriptions.create(**options).text
    with pytest.raises(openai.BadRequestError):
        client(whisper).audio.transcriptions.create(model="whisper-1", file=b"not audio", stream=True)


def test_a_transcription_comes_in_every_format(whisper, data):
    server, clip = whisper, data / "audio/en_jfk.flac"
    expected = server.call("transcribe", clip, "--words")["transcript"]
    (segment,) = expected["segments"]

    def transcribe(file=clip, **options):
        return client(server).audio.transcriptions.create(model="whisper-1", file=file, **options)

    plain = transcribe(language="en", temperature=0)
    assert "fellow Americans" in plain.text
    assert (plain.text, plain.model) == (expected["text"], "openai/whisper-tiny")
    assert transcribe(response_format="text") == expected["text"] + "\n"
    verbose = transcribe(response_format="verbose_json", timestamp_granularities=["word", "segment"])
    assert (verbose.language, verbose.duration, verbose.segments[0].text) == ("english", 11, expected["text"])
    assert [(one.word, one.start) for one in verbose.words] == [
        (one["text"], pytest.approx(one["start_s"], abs=1e-3)) for one in segment["words"]
    ]
    title, *cues = [cue.splitlines() for cue in transcribe(response_format="vtt").strip().split("\n\n")]
    assert title == ["WEBVTT"]
    assert " ".join(line for cue in cues for line in cue[1:]) == expected["text"]
    for times, *lines in cues:
        start, end = (float(time.removeprefix("00:00:")) for time in times.split(" --> "))
        assert 0 < end - start <= 7
        assert len(lines) <= 2
        assert max(map(len, lines)) <= 42
    numbered = [[str(number), times.replace(".", ","), *lines] for number, (times, *lines) in enumerate(cues, 1)]
    assert transcribe(response_format="srt") == "".join("\n".join(cue) + "\n\n" for cue in numbered)
    korean = ("korean.flac", (data / "audio/ko/104_003_0019.flac").read_bytes())
    assert "홍익대" not in transcribe(korean, language="ko").text
    assert "홍익대" in transcribe(korean, language="ko", extra_body={"keywords": ["Kafka", "홍익대"]}).text
    right = ["ffmpeg", "-v", "error", "-i", clip, "-af", "pan=stereo|c0=0*c0|c1=c0", "-f", "wav", "-"]
    diarized = transcribe(("right.wav", subprocess.check_output(right)), response_format="diarized_json")
    assert [(one.speaker, "fellow Americans" in one.text) for one in diarized.segments] == [("B", True)]
    browser = FIXTURES / "audio/live.webm"
    assert (
        transcribe(("blob.wav", browser.read_bytes())).text == server.call("transcribe", browser)["transcript"]["text"]
    )
    for options in [
        {"temperature": 1.4},
        {"file": b"not audio"},
        {"language": "xx"},
        {"extra_body": {"keywords": ["Kafka"] * 201}},
    ]:
        with pytest.raises(openai.BadRequestError):
            transcribe(**options)


def test_options_of_openais_transcription_that_vivad_has_no_use_for_pass(whisper, data):
    def text(**options):
        clip = data / "audio/en_jfk.flac"
        return client(whisper).audio.transcriptions.create(model="whisper-1", file=clip, **options).text

    chunking = {"type": "server_vad", "silence_duration_ms": 200}
    assert text(temperature=0.7, chunking_strategy=chunking, extra_body={"languages": ["en", "ko"]}) == text()


def test_every_format_tells_of_sound_that_gave_no_text(whisper, data):
    sound = data / "audio/no_speech/cough_1.ogg"
    expected = sum(one["end_s"] - one["start_s"] for one in whisper.call("transcribe", sound)["transcript"]["rejected"])
    assert expected > 0
    options = {"model": "whisper-1", "file": sound}
    transcriptions = client(whisper).audio.transcriptions
    for kind in ["json", "text", "srt", "vtt", "verbose_json", "diarized_json"]:
        headers = transcriptions.with_raw_response.create(response_format=kind, **options).headers
        assert float(headers["x-vivad-rejected-seconds"]) == pytest.approx(expected, abs=0.01)
        assert headers["x-vivad-doubtful-seconds"] == "0"
    for reply in [transcriptions.create(**options), list(transcriptions.create(stream=True, **options))[-1]]:
        assert reply.rejected_seconds == pytest.approx(expected, abs=0.01) and reply.rejected and not reply.doubtful
    assert transcriptions.create(response_format="diarized_json", **options).voices_told_apart is False
