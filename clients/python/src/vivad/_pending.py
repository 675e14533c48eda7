"""A `reply` that has not ended."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from . import _proto as pb
from ._journal import Entry
from ._results import Generation
from ._stream import Stream

SOURCE = "answer"


@dataclass(eq=False)
class PendingReply:
    entry: Entry
    read: Callable[[pb.GenerateResponse], Generation[Any]]
    index: int | None = None  # known once its answer has come
    transcript: pb.Transcript = field(default_factory=pb.Transcript)
    cancels: set[int | None] = field(default_factory=set)  # the `cancel_reply` calls since, by their argument
    has_deltas: bool = False
    is_detached: bool = False  # its answer outlived its stream, so it is a call of its own
    call: Stream | None = None

    def is_cancelled(self, index: int | None) -> bool:
        return None in self.cancels or index in self.cancels

    def request(self) -> pb.GenerateRequest:
        """The request that the server makes of a `reply` and its answer."""
        reply = self.entry.request.reply
        request = pb.GenerateRequest()
        request.CopyFrom(reply.request)
        if request.messages:
            request.messages[-1].content += self.transcript.text + reply.after
        request.sources[SOURCE] = self.transcript.text
        return request

    def add_times(self, done: pb.GenerateResponse) -> None:
        """Says when each citation of the answer was said: by its words if they have times, or else by its segments."""
        spans: list[tuple[int, int, pb.Transcript.Word | pb.Transcript.Segment, bool]] = []
        start = 0
        for segment in self.transcript.segments:
            at = 0
            for word in segment.words:
                if (found := segment.text.find(text := word.text.strip(), at)) >= 0:
                    at = found + len(text)
                    spans.append((start + found, start + at, word, segment.doubtful))
            if at == 0:
                spans.append((start, start + len(segment.text), segment, segment.doubtful))
            start += len(segment.text) + 1
        for citation in done.citations:
            cited = [span[2:] for span in spans if span[0] < citation.end and citation.start < span[1]]
            if citation.source == SOURCE and cited:
                citation.time.start_s = min(said.start_s for said, _ in cited)
                citation.time.end_s = max(said.end_s for said, _ in cited)
                citation.doubtful = any(doubtful for _, doubtful in cited)
