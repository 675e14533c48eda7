"""Turns the server's messages into results."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any, TypeVar, get_args

import numpy as np
from pydantic import ValidationError

from . import _proto as pb
from . import _results as results
from ._errors import CutOffError, InvalidReplyError, failed
from ._schemas import Schema

Result = TypeVar("Result", bound=Any)

_FINISH_REASONS: dict[int, results.FinishReason] = {1: "stop", 2: "length", 3: "tool_calls"}
_END_REASONS: dict[int, results.EndReason] = dict(enumerate(get_args(results.EndReason), 1))
_SKIP_REASONS: dict[int, results.SkipReason] = dict(enumerate(get_args(results.SkipReason), 1))


def _copy(kind: type[Result], message: object, /, **given: object) -> Result:
    """Each field that is not given comes from the message's field of the same name."""
    result: Result = kind(**{f.name: getattr(message, f.name) for f in fields(kind) if f.name not in given}, **given)
    return result


def provenance(message: pb.Provenance) -> results.Provenance:
    return _copy(results.Provenance, message)


def detector(
    message: pb.ExtractFeaturesResponse | pb.StreamInterviewResponse.Started | pb.GetStatusResponse,
) -> results.Provenance | None:
    return provenance(message.faces) if message.HasField("faces") else None


def _origin(reply: Any) -> dict[str, Any]:
    return {"provenance": provenance(reply.provenance), "timing": _copy(results.Timing, reply.timing)}


def _vector(values: Sequence[float]) -> results.Floats:
    return np.array(values, np.float32)


def _matrix(rows: Sequence[Sequence[float]], width: int = 0) -> results.Floats:
    """An empty row becomes NaN, so that rows keep the places of their inputs."""
    matrix = np.full((len(rows), max([width, *map(len, rows)])), np.nan, np.float32)
    for index, row in enumerate(rows):
        matrix[index, : len(row)] = row
    return matrix


def _segment(message: pb.Transcript.Segment) -> results.Segment:
    return _copy(results.Segment, message, words=tuple(_copy(results.Word, word) for word in message.words))


def _speaker(message: pb.Transcript.Speaker) -> results.Speaker:
    speech = tuple(_copy(results.Interval, interval) for interval in message.speech)
    pauses = tuple(_copy(results.Interval, interval) for interval in message.pauses)
    return _copy(results.Speaker, message, speech=speech, pauses=pauses)


def _transcript(message: pb.Transcript, **origin: object) -> results.Transcript:
    segments, speakers = tuple(map(_segment, message.segments)), tuple(map(_speaker, message.speakers))
    rejected = tuple(_copy(results.Rejected, sound) for sound in message.rejected)
    background = tuple(map(_segment, message.background))
    parts = {"segments": segments, "speakers": speakers, "rejected": rejected, "background": background}
    return _copy(results.Transcript, message, **parts, **origin)


def transcript(reply: pb.TranscribeResponse) -> results.Transcript:
    return _transcript(reply.transcript, **_origin(reply))


def _summary(message: pb.FeatureSummary) -> results.FeatureSummary:
    mean, std = _vector(message.mean), _vector(message.std)
    return _copy(results.FeatureSummary, message, labels=tuple(message.labels), mean=mean, std=std)


def _face_count(crop: pb.Features) -> int | None:
    return crop.face_count if crop.HasField("face_count") else None


def _box(crop: pb.Features) -> results.FaceBox | None:
    return (crop.box.x, crop.box.y, crop.box.width, crop.box.height) if crop.HasField("box") else None


def features(reply: pb.ExtractFeaturesResponse) -> results.Features:
    return results.Features(
        embeddings=_matrix([crop.embedding for crop in reply.features]),
        probabilities=_matrix([crop.probabilities for crop in reply.features], len(reply.summary.labels)),
        errors=tuple(crop.error or None for crop in reply.features),
        blank=tuple(crop.blank for crop in reply.features),
        face_count=tuple(map(_face_count, reply.features)),
        box=tuple(map(_box, reply.features)),
        ambiguous=tuple(crop.ambiguous for crop in reply.features),
        faces=detector(reply),
        summary=_summary(reply.summary),
        **_origin(reply),
    )


def _frame(index: int, message: pb.StreamInterviewResponse.FrameFeatures) -> results.Frame:
    crop = message.features
    return results.Frame(
        answer_index=index,
        time_s=message.timestamp_s,
        embedding=_vector(crop.embedding),
        probabilities=_vector(crop.probabilities),
        error=crop.error or None,
        blank=crop.blank,
        timestamp_s=message.timestamp_s,
        face_count=_face_count(crop),
        box=_box(crop),
        ambiguous=crop.ambiguous,
    )


def _passage(message: pb.EmbedResponse.Passage) -> results.Passage:
    return _copy(results.Passage, message, vector=_vector(message.values))


def embeddings(reply: pb.EmbedResponse) -> results.Embeddings:
    texts = reply.embeddings
    return results.Embeddings(
        vectors=_matrix([text.values for text in texts]),
        tokens=tuple(text.tokens for text in texts),
        truncated=tuple(text.truncated for text in texts),
        passages=tuple(tuple(map(_passage, text.passages)) for text in texts),
        **_origin(reply),
    )


def ranking(reply: pb.RankResponse) -> results.Ranking:
    return results.Ranking(tuple(_copy(results.Ranked, result) for result in reply.results), **_origin(reply))


def _unusable(error: InvalidReplyError, text: str) -> InvalidReplyError:
    error.text = text
    return error


def _parse(text: str, schema: Schema) -> object:
    if not isinstance(schema, type):
        return json.loads(text)
    try:
        return schema.model_validate_json(text)
    except ValidationError as error:
        # Pydantic's messages, and even the keys in its locations, can quote the reply.
        kinds = ", ".join(sorted({problem["type"] for problem in error.errors()}))
    message = f"the reply fails a rule of {schema.__name__} that its JSON Schema does not state ({kinds})"
    raise _unusable(InvalidReplyError(message), text)


def _citation(message: pb.Citation) -> results.Citation:
    time_s = (message.time.start_s, message.time.end_s) if message.HasField("time") else None
    return _copy(results.Citation, message, time_s=time_s)


def generation(reply: pb.GenerateResponse, schema: Schema | None, must_finish: bool) -> results.Generation[Any]:
    finish_reason = _FINISH_REASONS[reply.finish_reason]
    if must_finish and finish_reason == "length":
        message = f"the reply was cut off after {reply.usage.completion_tokens} tokens; raise `max_tokens`"
        raise _unusable(CutOffError(f"{message}, or bound the lengths of its strings and lists"), reply.text)
    return _copy(
        results.Generation,
        reply,
        tool_calls=tuple(results.ToolCall(c.id, c.name, json.loads(c.arguments_json)) for c in reply.tool_calls),
        citations=tuple(map(_citation, reply.citations)),
        logprobs=tuple(_copy(results.TokenLogprob, token) for token in reply.logprobs),
        finish_reason=finish_reason,
        usage=_copy(results.Usage, reply.usage),
        _parsed=() if schema is None or reply.tool_calls else (_parse(reply.text, schema),),
        **_origin(reply),
    )


def reply_event(
    index: int, reply: pb.StreamInterviewResponse.Reply, read: Callable[[pb.GenerateResponse], results.Generation[Any]]
) -> results.Event | None:
    """None is an event that a later server has added."""
    match reply.WhichOneof("event"):
        case "text" | "reasoning":
            return results.ReplyDelta(index, reply.text, reply.reasoning)
        case "done":
            try:
                return results.ReplyDone(index, read(reply.done))
            except InvalidReplyError as error:
                return results.ReplyFailed(index, error)
            except Exception as error:  # noqa: BLE001 - a validator's own fault must not end the interview
                unread = InvalidReplyError(f"reading the reply raised {type(error).__name__}")
                return results.ReplyFailed(index, _unusable(unread, reply.done.text))
        case "failed":
            return results.ReplyFailed(index, failed(reply.failed.code, reply.failed.message))
        case "skipped":
            return results.ReplySkipped(index, _SKIP_REASONS.get(reply.skipped, "cancelled"))
    return None


def event(reply: pb.StreamInterviewResponse, speech: results.Provenance) -> results.Event | None:
    """None is an event that a later server has added."""
    index = reply.answer_index
    match reply.WhichOneof("event"):
        case "partial":
            return results.Partial(index, reply.partial.text, reply.partial.channel)
        case "segment":
            return results.Settled(index, _segment(reply.segment))
        case "frame":
            return _frame(index, reply.frame)
        case "answer":
            return _copy(
                results.Answer,
                reply.answer,
                answer_index=index,
                transcript=_transcript(reply.answer.transcript, provenance=speech, timing=None),
                features=_summary(reply.answer.features),
                end_reason=_END_REASONS[reply.answer.end_reason],
            )
        case "speech_started":
            return results.SpeechStarted(index, reply.speech_started.time_s)
        case "speech_stopped":
            return results.SpeechStopped(index, reply.speech_stopped.time_s)
        case "reopened":
            return results.Reopened(index, reply.reopened.time_s)
        case "no_speech":
            return results.NoSpeech(index, reply.no_speech.time_s)
    return None


def adapters(reply: pb.ReloadAdaptersResponse | pb.GetStatusResponse) -> tuple[results.Adapter, ...]:
    return tuple(_copy(results.Adapter, adapter) for adapter in reply.adapters)


def status(reply: pb.GetStatusResponse) -> results.Status:
    models = {m.role: _copy(results.ModelStatus, m, provenance=provenance(m.provenance)) for m in reply.models}
    parts = {"models": models, "adapters": adapters(reply), "warnings": tuple(reply.warnings), "faces": detector(reply)}
    return _copy(results.Status, reply, **parts)
