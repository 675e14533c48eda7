"""What is known of one interview. It lives in memory only."""

import asyncio
import secrets
from dataclasses import dataclass, field
from typing import Literal

import vivad

Phase = Literal["waiting", "connecting", "answering", "asking", "paused", "done"]


def new_key() -> str:
    return secrets.token_urlsafe(24)


@dataclass
class Turn:
    question: str = ""
    settled: list[str] = field(default_factory=list)
    partial: str = ""
    rejected_s: float = 0  # sound that gave no text, in every attempt at this question
    answer: vivad.Answer | None = None
    citations: tuple[vivad.Citation, ...] | None = None  # None until the marks are made
    problem: str = ""  # for the recruiter

    @property
    def text(self) -> str:
        if self.answer:
            return self.answer.transcript.text
        return " ".join(piece.strip() for piece in [*self.settled, self.partial] if piece)


@dataclass
class Room:
    resume: str
    language: str
    questions: int
    turns: list[Turn]
    phase: Phase = "waiting"
    # Counts the times that recording has begun. Audio of an earlier take is late, and belongs to no answer.
    take: int = 0
    heard_nothing: bool = False
    problem: str = ""  # for the recruiter
    vision_model: str = ""
    applicant_key: str = field(default_factory=new_key)
    recruiter_key: str = field(default_factory=new_key)
    cache_salt: str = field(default_factory=new_key)
    watchers: set[asyncio.Event] = field(default_factory=set)
    deleted: bool = False

    def changed(self) -> None:
        for watcher in self.watchers:
            watcher.set()
