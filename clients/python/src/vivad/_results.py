"""What calls return. vivad.proto documents the fields. Results that hold arrays compare by identity."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NotRequired, TypedDict, overload

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
from typing_extensions import TypeVar

from ._errors import VivadError

Floats = NDArray[np.float32]
FaceBox = tuple[int, int, int, int]  # x, y, width, height
Parsed = TypeVar("Parsed", bound=BaseModel, default=Any)
FinishReason = Literal["stop", "length", "tool_calls"]
EndReason = Literal["silence", "end_answer", "stream_closed", "server_stopping", "model_failed", "audio_stopped"]
SkipReason = Literal["empty_answer", "cancelled", "replaced", "unheard_answer"]


@dataclass(frozen=True)
class Provenance:
    """Which weights produced a result. Store it beside the result."""

    model: str
    revision: str
    adapter: str
    adapter_digest: str
    precision: str
    engine: str
    kv_cache: str = ""  # of the LLM


@dataclass(frozen=True)
class Timing:
    queue_ms: float
    compute_ms: float


@dataclass(frozen=True)
class Word:
    text: str
    start_s: float
    end_s: float
    probability: float = 0
    channel: int = 0


@dataclass(frozen=True)
class Segment:
    text: str
    start_s: float
    end_s: float
    avg_logprob: float
    words: tuple[Word, ...]
    channel: int = 0
    doubtful: bool = False  # have a person listen before relying on it
    language: str = ""


@dataclass(frozen=True)
class Interval:
    start_s: float
    end_s: float


@dataclass(frozen=True)
class Rejected:
    """Sound that was taken for speech, but gave no text to believe."""

    start_s: float
    end_s: float
    channel: int


@dataclass(frozen=True)
class Speaker:
    """Measurements of one channel's speech, not a judgement of a person. Rates are per minute of `speech`."""

    channel: int
    speech: tuple[Interval, ...]
    pauses: tuple[Interval, ...]
    syllables_per_minute: float
    words_per_minute: float


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str
    segments: tuple[Segment, ...]
    duration_s: float
    provenance: Provenance
    timing: Timing | None  # None in an interview
    speakers: tuple[Speaker, ...] = ()
    unread_s: float = 0  # damaged audio, which is missing from the text
    prompt_truncated: bool = False
    rejected: tuple[Rejected, ...] = ()
    background: tuple[Segment, ...] = ()  # not in `text`: far quieter than the speaker, or a "네" under a question


@dataclass(frozen=True, eq=False)
class FeatureSummary:
    """The mean and deviation of each label's probability, over `count` images that are readable and not blank.

    With `find_face`, those with no face, or with two of a like size, are left out too.
    """

    labels: tuple[str, ...]
    mean: Floats
    std: Floats
    count: int
    blank_count: int = 0
    no_face_count: int = 0
    ambiguous_count: int = 0


@dataclass(frozen=True, eq=False)
class Features:
    """Inputs for your own analysis, not a judgement of a person. An unreadable image has an error and rows of NaN.

    One in which `find_face` found no face has rows of NaN too, but no error. Each tuple has an entry for each image.
    """

    embeddings: Floats  # [images, width]
    probabilities: Floats  # [images, labels]
    errors: tuple[str | None, ...]
    summary: FeatureSummary
    provenance: Provenance
    timing: Timing
    blank: tuple[bool, ...] = ()  # as from a covered camera
    face_count: tuple[int | None, ...] = ()  # None without `find_face`
    box: tuple[FaceBox | None, ...] = ()  # the largest face that was found
    ambiguous: tuple[bool, ...] = ()  # another face is of a like size, so the row may be somebody else's
    faces: Provenance | None = None  # the face detector, if the server has one


@dataclass(frozen=True, eq=False)
class Passage:
    """The vector of `text[start:end]`."""

    vector: Floats
    start: int
    end: int
    start_utf16: int = 0  # as JavaScript counts
    end_utf16: int = 0


@dataclass(frozen=True, eq=False)
class Embeddings:
    vectors: Floats  # [texts, width]
    tokens: tuple[int, ...]
    truncated: tuple[bool, ...]
    passages: tuple[tuple[Passage, ...], ...]  # each text's, with overflow="split"
    provenance: Provenance
    timing: Timing


@dataclass(frozen=True)
class Ranked:
    """`text` is `documents[index][start:end]`: a passage, or the document's best one."""

    index: int
    score: float  # from 0 to 1; it compares the results of one call, and is no verdict on a person
    text: str
    start: int
    end: int
    start_utf16: int = 0  # as JavaScript counts
    end_utf16: int = 0


@dataclass(frozen=True)
class Ranking(Sequence[Ranked]):
    """A sequence of its `results`, the best first."""

    results: tuple[Ranked, ...]
    provenance: Provenance
    timing: Timing

    @overload
    def __getitem__(self, place: int) -> Ranked: ...
    @overload
    def __getitem__(self, place: slice) -> tuple[Ranked, ...]: ...
    def __getitem__(self, place: int | slice) -> Ranked | tuple[Ranked, ...]:
        return self.results[place]

    def __len__(self) -> int:
        return len(self.results)


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


class Message(TypedDict):
    """One turn of a chat, as a plain dict."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    tool_calls: NotRequired[Sequence[ToolCall]]
    tool_call_id: NotRequired[str]


@dataclass(frozen=True)
class Citation:
    """The value at the JSON Pointer `pointer` stands at `sources[source][start:end]`, or in a transcript's `text`.

    Show `[sentence_start:sentence_end]`, the whole sentences that it lies in, since their rest can reverse a quote.
    """

    pointer: str
    source: str
    start: int
    end: int
    time_s: tuple[float, float] | None = None  # when it was said, for a transcript or a live reply's "answer"
    doubtful: bool = False  # there too: the words come from a doubtful segment
    sentence_start: int = 0
    sentence_end: int = 0
    # Both spans in UTF-16 code units, which JavaScript's `slice` counts.
    start_utf16: int = 0
    end_utf16: int = 0
    sentence_start_utf16: int = 0
    sentence_end_utf16: int = 0


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


@dataclass(frozen=True)
class TokenLogprob:
    """A token's log-probability among those that the constraint allows. `utf8` may be a part of a character."""

    token: str
    utf8: bytes
    logprob: float


@dataclass(frozen=True)
class Generation(Generic[Parsed]):
    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    citations: tuple[Citation, ...]
    finish_reason: FinishReason
    usage: Usage
    provenance: Provenance
    timing: Timing
    logprobs: tuple[TokenLogprob, ...] = ()
    # Empty or one value, since None is itself a JSON value.
    _parsed: tuple[Parsed, ...] = field(default=(), repr=False)

    @property
    def parsed(self) -> Parsed:
        """The reply as an instance of the Pydantic model, or as plain data if the schema was a dict."""
        if not self._parsed:
            raise ValueError("nothing was parsed: the call had no `schema`, or the model called tools instead")
        return self._parsed[0]

    @property
    def message(self) -> Message:
        """This reply as the next turn of the chat."""
        return {"role": "assistant", "content": self.text, "tool_calls": self.tool_calls}


@dataclass(frozen=True)
class Delta:
    """The next piece of a streamed reply. One of the two fields is empty."""

    text: str
    reasoning: str


@dataclass(frozen=True)
class Partial:
    """Provisional text after the last settled segment. It replaces the channel's previous partial."""

    answer_index: int
    text: str
    channel: int = 0


@dataclass(frozen=True)
class Settled:
    """A segment that will appear unchanged in its answer."""

    answer_index: int
    segment: Segment


@dataclass(frozen=True, eq=False)
class Frame:
    """The features of one frame. With an error, or a `face_count` of 0, both arrays are empty."""

    answer_index: int
    time_s: float
    embedding: Floats  # empty without `frame_embeddings`
    probabilities: Floats  # in the order of the interview's `labels`
    error: str | None
    blank: bool = False
    timestamp_s: float = 0  # the same as `time_s`
    face_count: int | None = None  # None without `find_face`
    box: FaceBox | None = None  # the largest face that was found
    ambiguous: bool = False  # another face is of a like size, so the arrays may be somebody else's


@dataclass(frozen=True, eq=False)
class Answer:
    answer_index: int
    id: str
    transcript: Transcript
    features: FeatureSummary
    frames_dropped: int
    end_reason: EndReason
    speech_s: float
    can_reopen: bool = False  # new words continue it, until `put_question` or `end_answer`
    end_s: float = 0  # in the stream's time


@dataclass(frozen=True)
class SpeechStarted:
    """The person has begun to speak, so stop talking."""

    answer_index: int
    time_s: float


@dataclass(frozen=True)
class SpeechStopped:
    answer_index: int
    time_s: float


@dataclass(frozen=True)
class Reopened:
    """The answer goes on. Discard its `Answer` and its reply: both come again, for the whole text."""

    answer_index: int
    time_s: float


@dataclass(frozen=True)
class NoSpeech:
    """The question has had no word for `no_speech_ms`. The answer stays open."""

    answer_index: int
    time_s: float


@dataclass(frozen=True)
class ReplyDelta:
    """The next piece of the reply to an answer. One of `text` and `reasoning` is empty."""

    answer_index: int
    text: str
    reasoning: str


@dataclass(frozen=True)
class ReplyDone:
    """The whole reply, as `generate` returns it."""

    answer_index: int
    result: Generation[Any]


@dataclass(frozen=True)
class ReplyFailed:
    """What `generate` would have raised. The interview goes on."""

    answer_index: int
    error: VivadError


@dataclass(frozen=True)
class ReplySkipped:
    answer_index: int
    reason: SkipReason


@dataclass(frozen=True)
class ReplyRestarted:
    """The stream broke, and the reply is being written again. Discard its deltas so far."""

    answer_index: int


TurnEvent = SpeechStarted | SpeechStopped | Reopened | NoSpeech
ReplyEvent = ReplyDelta | ReplyDone | ReplyFailed | ReplySkipped | ReplyRestarted
Event = Partial | Settled | Frame | Answer | TurnEvent | ReplyEvent


@dataclass(frozen=True)
class Adapter:
    name: str
    digest: str
    is_default: bool
    base_model: str = ""  # what it was trained on


@dataclass(frozen=True)
class ModelStatus:
    provenance: Provenance
    ready: bool
    memory_bytes: int
    queued: int
    batches: int
    items: int
    failing: bool = False  # its recent calls have all failed
    kernels: str = ""  # on a GPU; for people to read


@dataclass(frozen=True)
class Status:
    version: str
    device: str
    memory_budget_bytes: int
    memory_used_bytes: int
    models: dict[str, ModelStatus]  # by role
    adapters: tuple[Adapter, ...]
    open_interviews: int
    kv_tokens_used: int
    kv_tokens_total: int
    reload_error: str = ""  # why the config file's adapters are not the ones being served
    warnings: tuple[str, ...] = ()  # slower kernels, and changed keys that need a restart
    build: str = ""  # tells two builds of one version apart
    faces: Provenance | None = None  # the face detector, once it is ready
