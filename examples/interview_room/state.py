"""What is known of one interview. It lives in memory only."""

import asyncio
import secrets
from dataclasses import dataclass, field
from typing import Literal, Self

import vivad
from pydantic import BaseModel

# The page records only while "answering". In a hands-free room that lasts from one answer into the next.
Phase = Literal["waiting", "connecting", "answering", "asking", "paused", "done"]
# The pages have words for each, in each language.
Cause = Literal["unavailable", "full", "misconfigured", "interrupted", "rejected", "absent", "idle", "reloaded"]
Failure = Literal["recited", "noQuestion", "noMarks"]
# Asking again would give the same.
REFUSALS = (
    vivad.InvalidRequestError,
    vivad.InvalidReplyError,
    vivad.NotFoundError,
    vivad.PreconditionError,
    vivad.AuthError,
)
QUOTED_WORDS = 5


def new_key() -> str:
    return secrets.token_urlsafe(24)


class Choices(BaseModel):
    """What the applicant chose. The room holds it, so that it outlasts a reload."""

    camera: bool = False
    voice: Literal["off", "speakers", "headphones"] = "off"


@dataclass(frozen=True)
class Problem:
    kind: Cause | Failure
    detail: str = ""  # vivad's own words, where only an operator can put it right

    @classmethod
    def of(cls, kind: Cause | Failure, error: vivad.VivadError) -> Self:
        # A lost connection's message is gRPC's own, and tells a recruiter nothing.
        return cls(kind, str(error).removeprefix(f"{error.code}: ") if isinstance(error, REFUSALS) else "")


@dataclass(frozen=True)
class Gap:
    """A place in an answer where speech may be missing."""

    cause: Cause | Failure
    after: str


@dataclass(eq=False)
class Turn:
    question: str
    serial: int = 0  # of the offer that put it
    kept: list[vivad.Segment] = field(default_factory=list)  # from before an interruption
    settled: list[vivad.Segment] = field(default_factory=list)
    partial: str = ""
    answer: vivad.Answer | None = None
    is_final: bool = False  # the page has finished it, so no more of its audio follows
    earlier: list[vivad.Transcript] = field(default_factory=list)  # attempts that were empty or interrupted
    gaps: list[Gap] = field(default_factory=list)
    citations: tuple[vivad.Citation, ...] | None = None  # None until the marks are made
    problems: list[Problem] = field(default_factory=list)

    @property
    def text(self) -> str:
        heard = [self.answer.transcript.text] if self.answer else [*(each.text for each in self.settled), self.partial]
        return " ".join(piece.strip() for piece in [*(each.text for each in self.kept), *heard] if piece.strip())

    @property
    def segments(self) -> list[vivad.Segment]:
        return [*self.kept, *(self.answer.transcript.segments if self.answer else self.settled)]

    @property
    def transcripts(self) -> list[vivad.Transcript]:
        return [*self.earlier, self.answer.transcript] if self.answer else self.earlier

    def settle(self, segment: vivad.Segment) -> None:
        # A resumed stream can give a longer segment in place of the last.
        self.settled = [*(each for each in self.settled if each.start_s < segment.start_s), segment]
        self.partial = ""

    def reopen(self) -> None:
        if self.answer:
            self.settled = list(self.answer.transcript.segments)
        self.answer, self.partial = None, ""

    def keep(self) -> None:
        """Keeps the text so far, for another of vivad's answers to go on from."""
        self.kept, self.earlier = self.segments, self.transcripts
        if self.partial and not self.answer:
            self.kept.append(vivad.Segment(self.partial, 0, 0, 0, (), doubtful=True))
        self.settled, self.partial, self.answer, self.is_final = [], "", None, False

    def note_gap(self, cause: Cause | Failure) -> None:
        gap = Gap(cause, " ".join(self.text.split()[-QUOTED_WORDS:]))
        if gap not in self.gaps:
            self.gaps.append(gap)


@dataclass(frozen=True)
class Offer:
    """A question for the page to show. It is put once the page says where in the recording it did so."""

    serial: int
    number: int
    turn: Turn


@dataclass
class Room:
    resume: str
    language: str
    questions: int
    hands_free: bool
    turns: list[Turn]
    expires_at: float  # in seconds since 1970
    phase: Phase = "waiting"
    # Counts the streams to vivad. What the page recorded for an earlier one is late, and belongs to no answer.
    take: int = 0
    draft: str = ""  # the next question, as far as it is written and may be shown
    offer: Offer | None = None
    offers: int = 0
    is_closing: bool = False  # no question is coming, so the page should finish the answer
    is_speaking: bool = False
    heard_nothing: bool = False
    problem: Problem | None = None  # why it is paused
    choices: Choices = field(default_factory=Choices)
    vision_model: str = ""
    finds_faces: bool = False  # vivad has a face detector, so the page sends whole frames
    applicant_key: str = field(default_factory=new_key)
    recruiter_key: str = field(default_factory=new_key)
    cache_salt: str = field(default_factory=new_key)
    watchers: set[asyncio.Event] = field(default_factory=set)
    closed: Literal["deleted", "gone"] | None = None

    @property
    def is_running(self) -> bool:
        return self.phase in ("connecting", "answering", "asking")

    def changed(self) -> None:
        for watcher in self.watchers:
            watcher.set()
