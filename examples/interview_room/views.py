"""All that each page is told. A page gets its whole view at each change, so a reload needs nothing more."""

from typing import Any

import vivad
from state import Room, Turn

Json = dict[str, Any]
# An expression model has 7 or 8 labels. The small profile's has ImageNet's 1,000.
MAX_LABELS = 8


def for_applicant(room: Room) -> Json:
    """No prompt, résumé, mark, measurement or error text belongs here."""
    turn = room.turns[-1]
    return {
        "phase": room.phase,
        "take": room.take,
        "language": room.language,
        "number": len(room.turns),
        "questions": room.questions,
        "question": turn.question if room.take else "",
        "captions": turn.text,
        "heard_nothing": room.heard_nothing,
    }


def for_recruiter(room: Room) -> Json:
    return {
        "phase": room.phase,
        "language": room.language,
        "questions": room.questions,
        "problem": room.problem,
        "applicant_key": room.applicant_key,
        "resume": room.resume,
        "vision_model": room.vision_model,
        "turns": [describe(turn) for turn in room.turns],
    }


def describe(turn: Turn) -> Json:
    marks = [{"source": cited.source, "start": cited.start, "end": cited.end} for cited in turn.citations or ()]
    segments = turn.answer.transcript.segments if turn.answer else ()
    return {
        "question": turn.question,
        "text": turn.text,
        "problem": turn.problem,
        "doubtful": [segment.text for segment in segments if segment.doubtful],
        "rejected_s": turn.rejected_s,
        "marks": None if turn.citations is None else marks,
        "pace": pace(turn.answer.transcript) if turn.answer else None,
        "expression": expression(turn.answer.features) if turn.answer else None,
    }


def pace(transcript: vivad.Transcript) -> Json | None:
    if not transcript.speakers:
        return None
    speaker = transcript.speakers[0]
    return {
        "duration_s": transcript.duration_s,
        "unread_s": transcript.unread_s,
        "words_per_minute": speaker.words_per_minute,
        "syllables_per_minute": speaker.syllables_per_minute,
        "pauses": len(speaker.pauses),
    }


def expression(summary: vivad.FeatureSummary) -> Json | None:
    """The labels keep the model's order, so that none reads as the result."""
    if not summary.count:
        return None
    shown = sorted(summary.mean.argsort()[-MAX_LABELS:])
    return {
        "frames": summary.count,
        "label_count": len(summary.labels),
        "figures": [{"label": summary.labels[index], "mean": float(summary.mean[index])} for index in shown],
    }
