"""Each call's arguments and request. Both clients make their methods from these functions."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Generic, Literal, SupportsFloat, TypedDict, TypeVar

from google.protobuf.message import Message as Request

from . import _proto as pb
from . import _replies as replies
from ._results import Adapter, Embeddings, Features, Generation, Message, Parsed, Ranking, Status, Transcript
from ._schemas import Schema, Tool, as_json

Result = TypeVar("Result")
File = str | PathLike[str] | bytes | bytearray | memoryview
Box = Iterable[SupportsFloat]  # x, y, width, height

INFERENCE, ADMIN = "/vivad.v1.InferenceService/", "/vivad.v1.AdminService/"


@dataclass(frozen=True)
class Call(Generic[Result]):
    method: str
    request: Request
    reply: type[Request]
    read: Callable[[Any], Result]


@dataclass(frozen=True)
class Live:
    request: pb.StreamInterviewRequest
    resume: bool
    resume_limit_bytes: int


@dataclass(frozen=True)
class TurnDetection:
    """The waits of a hands-free interview. None is the server's default, or for one question the interview's value."""

    finished_ms: int | None = None  # after a finished sentence: 1,000
    unfinished_ms: int | None = None  # after an unfinished one or a filler: 4,000
    no_speech_ms: int | None = None  # until `NoSpeech`: 10,000, and 0 is never

    def __post_init__(self) -> None:
        for name, wait_ms in asdict(self).items():
            if not (wait_ms is None or (isinstance(wait_ms, int) and 0 <= wait_ms < 2**32)):
                raise ValueError(f"`{name}` must be a whole number of milliseconds, from 0")


def _waits(turn_detection: bool | TurnDetection | None) -> pb.TurnDetection | None:
    if not turn_detection:
        return None
    if not isinstance(turn_detection, bool | TurnDetection):
        raise TypeError("`turn_detection` must be True or a `vivad.TurnDetection`")
    return pb.TurnDetection() if turn_detection is True else pb.TurnDetection(**asdict(turn_detection))


def _contents(file: File) -> bytes:
    return bytes(file) if isinstance(file, bytes | bytearray | memoryview) else Path(file).read_bytes()


def _format(sample_rate: int | None, channels: int) -> pb.AudioFormat | None:
    if sample_rate is None:
        return None
    return pb.AudioFormat(encoding="ENCODING_PCM_S16LE", sample_rate=sample_rate, channels=channels)


def _enum(prefix: str, name: str, default: str) -> str | None:
    return None if name == default else prefix + name.upper()


def _pixels(box: Box) -> dict[str, int]:
    """Rounds a box and clips it at the top and left. The server clips the rest. An empty one fails only its image."""
    numbers = [float(number) for number in box]
    if len(numbers) != 4:
        raise ValueError(f"a box is (x, y, width, height), not {len(numbers)} numbers")
    x, y, width, height = map(round, numbers) if all(map(math.isfinite, numbers)) else (0, 0, 0, 0)
    sides = {"x": x, "y": y, "width": width + min(x, 0), "height": height + min(y, 0)}
    return {name: min(max(side, 0), 2**32 - 1) for name, side in sides.items()}


def _crop(image: File, box: Box | None, find_face: bool) -> pb.Crop:
    return pb.Crop(image=_contents(image), box=None if box is None else _pixels(box), find_face=find_face)


def _options(
    language: str, prompt: str, keywords: str | Iterable[str], word_timestamps: bool, separate_channels: bool
) -> pb.SpeechOptions:
    return pb.SpeechOptions(
        language=language,
        prompt=prompt,
        keywords=[keywords] if isinstance(keywords, str) else keywords,
        word_timestamps=word_timestamps,
        separate_channels=separate_channels,
    )


def transcribe(
    audio: File,
    *,
    sample_rate: int | None = None,
    channels: int = 1,
    language: str = "",
    prompt: str = "",
    keywords: str | Iterable[str] = (),
    word_timestamps: bool = False,
    separate_channels: bool = False,
) -> Call[Transcript]:
    """Transcribes a recording, given as a path or as bytes. With `sample_rate`, it is raw 16-bit PCM."""
    options = _options(language, prompt, keywords, word_timestamps, separate_channels)
    request = pb.TranscribeRequest(audio=_contents(audio), format=_format(sample_rate, channels), options=options)
    return Call(INFERENCE + "Transcribe", request, pb.TranscribeResponse, replies.transcript)


def interview(
    *,
    sample_rate: int | None = None,
    channels: int = 1,
    language: str = "",
    prompt: str = "",
    keywords: str | Iterable[str] = (),
    word_timestamps: bool = False,
    separate_channels: bool = False,
    end_silence_ms: int | None = None,
    turn_detection: bool | TurnDetection | None = None,
    partials: bool = False,
    frame_embeddings: bool = False,
    find_face: bool = False,
    without_replies: bool = False,
    resume: bool = True,
    resume_limit_bytes: int = 64 << 20,
) -> Live:
    """Opens a live interview, as a context manager. Leaving it cancels whatever is still open.

    With `sample_rate`, the audio is raw 16-bit PCM. Without, it is the pieces of a file, as a browser records them.
    Only `end_answer` ends an answer, unless `turn_detection` ends it by its sentence or `end_silence_ms` by a timer.
    `find_face` takes every image as a whole frame. `without_replies` lets the server admit more.
    With `resume`, a broken stream goes on in a new one, if the open answer is within `resume_limit_bytes`.
    """
    start = {
        "format": _format(sample_rate, channels),
        "options": _options(language, prompt, keywords, word_timestamps, separate_channels),
        "end_silence_ms": end_silence_ms,
        "turn_detection": _waits(turn_detection),
        "partials": partials,
        "frame_embeddings": frame_embeddings,
        "find_face": find_face,
        "without_replies": without_replies,
    }
    return Live(pb.StreamInterviewRequest(start=start), resume, resume_limit_bytes)


def audio_piece(audio: File) -> pb.StreamInterviewRequest:
    return pb.StreamInterviewRequest(audio=_contents(audio))


def frame(image: File, time_s: float, box: Box | None, find_face: bool) -> pb.StreamInterviewRequest:
    crop = _crop(image, box, find_face)
    return pb.StreamInterviewRequest(frame={"crop": crop, "time_s": time_s, "timestamp_s": time_s})


def changed_options(
    old: pb.SpeechOptions,
    language: str | None,
    prompt: str | None,
    keywords: str | Iterable[str] | None,
    word_timestamps: bool | None,
) -> pb.StreamInterviewRequest:
    """The event replaces every option, so it repeats those that stay."""
    options = _options(
        old.language if language is None else language,
        old.prompt if prompt is None else prompt,
        old.keywords if keywords is None else keywords,
        old.word_timestamps if word_timestamps is None else word_timestamps,
        old.separate_channels,
    )
    return pb.StreamInterviewRequest(options=options)


def end_answer(id: str) -> pb.StreamInterviewRequest:
    return pb.StreamInterviewRequest(end_answer={"id": id})


def put_question(id: str, aloud: bool, turn_detection: TurnDetection | None) -> pb.StreamInterviewRequest:
    if not isinstance(id, str):
        raise TypeError("a question's `id` must be a string")
    return pb.StreamInterviewRequest(put_question={"id": id, "aloud": aloud, "turn_detection": _waits(turn_detection)})


def end_question() -> pb.StreamInterviewRequest:
    return pb.StreamInterviewRequest(end_question={})


def features(
    images: File | Iterable[File], *, boxes: Iterable[Box | None] | None = None, find_face: bool = False
) -> Call[Features]:
    """Turns face crops into one row each. A box is the face's (x, y, width, height) within its image.

    A box is rounded, and clipped to the image. One with nothing left, or with NaN, gives its image an error.
    With `find_face`, each image, or its box, is a whole frame, and the server crops the largest face in it.
    """
    files = [images] if isinstance(images, str | PathLike | bytes | bytearray | memoryview) else list(images)
    faces = [None] * len(files) if boxes is None else list(boxes)
    if len(faces) != len(files):
        raise ValueError(f"{len(files)} images need as many `boxes`, not {len(faces)}")
    request = pb.ExtractFeaturesRequest(
        crops=[_crop(file, box, find_face) for file, box in zip(files, faces, strict=True)]
    )
    return Call(INFERENCE + "ExtractFeatures", request, pb.ExtractFeaturesResponse, replies.features)


def embed(
    texts: str | Iterable[str],
    *,
    normalize: bool = True,
    overflow: Literal["average", "split", "reject", "truncate"] = "average",
    background: bool = False,
) -> Call[Embeddings]:
    """Turns texts into one row each. `overflow` decides what happens past the model's window.

    By default the windows' vectors are averaged. "split" also returns each, and "truncate" keeps only the first.
    """
    request = pb.EmbedRequest(
        texts=[texts] if isinstance(texts, str) else texts,
        normalize=normalize,
        overflow=_enum("OVERFLOW_", overflow, "average"),
        priority="PRIORITY_BACKGROUND" if background else None,
    )
    return Call(INFERENCE + "Embed", request, pb.EmbedResponse, replies.embeddings)


def rank(
    query: str,
    documents: str | Iterable[str],
    *,
    passages: bool = False,
    top_n: int | None = None,
    background: bool = False,
) -> Call[Ranking]:
    """Orders documents by how much their words and meaning bear on the query. A string is one document.

    Each result holds its document's best passage. With `passages`, every passage is a result of its own.
    """
    texts = [documents] if isinstance(documents, str) else list(documents)
    if isinstance(documents, Mapping) or not all(isinstance(text, str) for text in [query, *texts]):
        raise TypeError("`rank` takes a query and then a list of documents, all of them strings")
    request = pb.RankRequest(
        query=query,
        documents=texts,
        passages=passages,
        top_n=top_n,
        priority="PRIORITY_BACKGROUND" if background else None,
    )
    return Call(INFERENCE + "Rank", request, pb.RankResponse, replies.ranking)


def _spoken(transcript: Transcript) -> pb.Transcript:
    """With `text`, the server refuses a transcript whose citations would not index it."""
    return pb.Transcript(text=transcript.text, segments=map(asdict, transcript.segments))


def _turn(message: Message) -> pb.ChatMessage:
    calls = [
        pb.ToolCall(id=call.id, name=call.name, arguments_json=json.dumps(call.arguments, ensure_ascii=False))
        for call in message.get("tool_calls", ())
    ]
    # protobuf refuses a key that it does not know.
    turn: dict[str, Any] = {**message, "tool_calls": calls}
    return pb.ChatMessage(**turn)


def generate(
    messages: str | Sequence[Message],
    *,
    schema: type[Parsed] | Mapping[str, Any] | None = None,
    regex: str | None = None,
    lark_grammar: str | None = None,
    sources: Mapping[str, str | Transcript] | None = None,
    tools: Iterable[Tool] = (),
    tool_choice: Literal["auto", "required", "none"] = "auto",
    tool_name: str = "",
    max_tool_calls: int | None = None,
    adapter: str | None = None,
    expected_adapter_digest: str = "",
    max_tokens: int | None = None,
    stop: str | Iterable[str] = (),
    think: bool = False,
    max_reasoning_tokens: int | None = None,
    temperature: float | None = None,
    top_p: float | None = None,
    top_k: int | None = None,
    presence_penalty: float | None = None,
    frequency_penalty: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    cache_salt: str = "",
    continue_final_message: bool = False,
    logprobs: bool = False,
    background: bool = False,
) -> Call[Generation[Parsed]]:
    """Continues a chat; a string is one user message. `generate_stream` yields each `Delta`, and then the result.

    With a `schema`, the result's `parsed` holds the reply. Neither it nor `sources` is added to the prompt.
    A source is a text or a `Transcript`, whose citations have times.
    An `adapter` of None is the configured default, and "" is the base model.
    Only calls with the same `cache_salt` share cached prompts. With `continue_final_message`, the last message is an
    assistant's unfinished text, and the reply is what follows it.
    """
    constraints = sum(constraint is not None for constraint in (schema, regex, lark_grammar))
    if constraints > 1:
        raise ValueError("give only one of `schema`, `regex` and `lark_grammar`")
    named = (sources or {}).items()
    request = pb.GenerateRequest(
        messages=map(_turn, [Message(role="user", content=messages)] if isinstance(messages, str) else messages),
        json_schema=None if schema is None else as_json(schema),
        regex=regex,
        lark_grammar=lark_grammar,
        sources={name: source for name, source in named if not isinstance(source, Transcript)},
        transcript_sources={name: _spoken(source) for name, source in named if isinstance(source, Transcript)},
        tools=[pb.Tool(name=t.name, description=t.description, parameters_json=as_json(t.parameters)) for t in tools],
        tool_choice=_enum("TOOL_CHOICE_", tool_choice, "auto"),
        tool_name=tool_name,
        max_tool_calls=max_tool_calls,
        adapter=adapter,
        expected_adapter_digest=expected_adapter_digest,
        max_tokens=max_tokens,
        stop=[stop] if isinstance(stop, str) else stop,
        think=think,
        logprobs=logprobs,
        max_reasoning_tokens=max_reasoning_tokens,
        sampling=pb.Sampling(
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            repetition_penalty=repetition_penalty,
            seed=seed,
        ),
        cache_salt=cache_salt,
        continue_final_message=continue_final_message,
        priority="PRIORITY_BACKGROUND" if background else None,
    )
    must_finish = bool(constraints or tool_name or tool_choice == "required")
    return Call(
        INFERENCE + "Generate", request, pb.GenerateResponse, lambda r: replies.generation(r, schema, must_finish)
    )


class GenerateOptions(TypedDict, total=False):
    """The keyword arguments of `generate`."""

    schema: Schema | None
    regex: str | None
    lark_grammar: str | None
    sources: Mapping[str, str | Transcript] | None
    tools: Iterable[Tool]
    tool_choice: Literal["auto", "required", "none"]
    tool_name: str
    max_tool_calls: int | None
    adapter: str | None
    expected_adapter_digest: str
    max_tokens: int | None
    stop: str | Iterable[str]
    think: bool
    max_reasoning_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    seed: int | None
    cache_salt: str
    continue_final_message: bool
    logprobs: bool
    background: bool


def reply(call: Call[Generation[Any]], after: str) -> pb.StreamInterviewRequest:
    return pb.StreamInterviewRequest(reply={"request": call.request, "after": after})


def cancel_reply(answer_index: int | None) -> pb.StreamInterviewRequest:
    return pb.StreamInterviewRequest(cancel_reply={"answer_index": answer_index})


def status() -> Call[Status]:
    """The server's models, adapters and load. Where keys are set, it needs an admin key."""
    return Call(ADMIN + "GetStatus", pb.GetStatusRequest(), pb.GetStatusResponse, replies.status)


def reload() -> Call[tuple[Adapter, ...]]:
    """Applies the config's adapters, all or nothing, and returns them. Where keys are set, it needs an admin key."""
    return Call(ADMIN + "ReloadAdapters", pb.ReloadAdaptersRequest(), pb.ReloadAdaptersResponse, replies.adapters)
