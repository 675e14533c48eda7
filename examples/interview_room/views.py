"""All that each page is told. A page gets its whole view at each change, so a reload needs nothing more."""

from dataclasses import asdict
from typing import Any

import vivad
from state import Offer, Room, Turn

Json = dict[str, Any]
# An expression model has 7 or 8 labels. The small profile's has ImageNet's 1,000.
MAX_LABELS = 8
MAX_TITLE = 60
MARK_FIELDS = ("source", "start", "end", "sentence_start", "sentence_end")


def for_applicant(room: Room) -> Json:
    """No prompt, résumé, mark, measurement or error text belongs here."""
    turn = room.turns[-1]
    return {
        "phase": room.phase,
        "take": room.take,
        "language": room.language,
        "hands_free": room.hands_free,
        "whole_frames": room.finds_faces,
        "questions": room.questions,
        "asked": question(Offer(turn.serial, len(room.turns), turn)) if turn.serial else None,
        # While the answer can go on, half a question would only cut in.
        "draft": room.draft if room.phase == "asking" else "",
        "offer": question(room.offer) if room.offer else None,
        "closing": room.is_closing,
        "speaking": room.is_speaking,
        "heard_nothing": room.heard_nothing,
        "cause": room.problem.kind if room.problem else None,
        "choices": room.choices.model_dump(),
        "expires_at": room.expires_at,
    }


def question(offer: Offer) -> Json:
    return {"serial": offer.serial, "number": offer.number, "text": offer.turn.question, "captions": offer.turn.text}


def for_lobby(room: Room) -> Json:
    return {
        "recruiter_key": room.recruiter_key,
        "title": room.resume.partition("\n")[0][:MAX_TITLE],
        "phase": room.phase,
        "running": room.is_running,
        "expires_at": room.expires_at,
    }


def for_recruiter(room: Room) -> Json:
    return {
        "phase": room.phase,
        "running": room.is_running,
        "expires_at": room.expires_at,
        "language": room.language,
        "questions": room.questions,
        "problem": asdict(room.problem) if room.problem else None,
        "applicant_key": room.applicant_key,
        "resume": room.resume,
        "vision_model": room.vision_model,
        "turns": [describe(turn) for turn in room.turns],
    }


def describe(turn: Turn) -> Json:
    marks = [{name: getattr(cited, name) for name in MARK_FIELDS} for cited in turn.citations or ()]
    return {
        "question": turn.question,
        "text": turn.text,
        "problems": [asdict(problem) for problem in turn.problems],
        "gaps": [asdict(gap) for gap in turn.gaps],
        "doubtful": [segment.text for segment in turn.segments if segment.doubtful],
        "background": [segment.text for heard in turn.transcripts for segment in heard.background],
        "rejected_s": sum(sound.end_s - sound.start_s for heard in turn.transcripts for sound in heard.rejected),
        "marks": None if turn.citations is None else marks,
        "pace": pace(turn.answer.transcript) if turn.answer else None,
        "expression": expression(turn.answer.features) if turn.answer else None,
        "left_out": left_out(turn.answer.features) if turn.answer else None,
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


def left_out(summary: vivad.FeatureSummary) -> Json | None:
    """The frames that are not in the expression figures. These are counts of pictures, and tell nothing of a person."""
    counts = {"no_face": summary.no_face_count, "several": summary.ambiguous_count, "blank": summary.blank_count}
    return {"of": summary.count + sum(counts.values()), "counts": counts} if any(counts.values()) else None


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
