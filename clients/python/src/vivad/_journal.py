"""An interview's requests: those still to send, and those that a new stream would need again."""

import math
import re
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from . import _proto as pb
from . import _webm as webm

# What a kept request costs beside its own bytes.
_OVERHEAD_BYTES = 512
# The server looks at this many bytes after an `end_answer` for the start of a file.
_SIGNATURE_BYTES = 8
_FILE_START = re.compile(rb"\x1a\x45\xdf\xa3|RIFF|OggS\x00\x02|fLaC|ID3|....ftyp", re.DOTALL)


@dataclass(eq=False)
class Entry:
    request: pb.StreamInterviewRequest
    taken: Future[None] | None = None  # what its sender waits on
    offset: int | None = None  # the audio bytes before it on this stream; None until it is sent

    def __post_init__(self) -> None:
        self.kind = self.request.WhichOneof("event")
        self.audio_bytes = len(self.request.audio)
        self.cost = self.request.ByteSize() + _OVERHEAD_BYTES

    def release(self, error: Exception | None = None) -> None:
        if self.taken and error:
            self.taken.set_exception(error)
        elif self.taken:
            self.taken.set_result(None)
        self.taken = None


def _audio(piece: bytes, offset: int | None = None) -> Entry:
    return Entry(pb.StreamInterviewRequest(audio=piece), offset=offset)


class Journal:
    """Offsets count the audio bytes of the current stream, as the server's resume points do."""

    def __init__(self, start: pb.StreamInterviewRequest.Start, limit_bytes: int) -> None:
        self.unsent: deque[Entry] = deque()
        self._kept: list[Entry] = []
        self._unsent_bytes = self._kept_bytes = 0
        self._limit_bytes = limit_bytes
        self._start = start
        self._options = start.options  # in force before the first kept request
        self._is_pcm = start.HasField("format")
        self._rate = start.format.sample_rate or 16_000
        self._sample_bytes = 2 * (start.format.channels or 1)
        self._point = pb.ResumePoint()  # where the open answer begins
        self._last_end: Entry | None = None  # the `end_answer` that ended the answer before it
        self._sent = 0
        self._first_kept = 0
        self._header = b""  # of the point's file, once its first clusters are gone
        self._dropped_s = 0.0  # the audio in those clusters; infinite if the rest cannot be played without them

    def is_full(self) -> bool:
        return self._kept_bytes + self._unsent_bytes > self._limit_bytes

    def add(self, entry: Entry) -> None:
        self.unsent.append(entry)
        self._unsent_bytes += entry.cost

    def take(self) -> pb.StreamInterviewRequest:
        """The next request to send."""
        entry = self.unsent.popleft()
        entry.offset = self._sent
        self._sent += entry.audio_bytes
        self._unsent_bytes -= entry.cost
        self._kept_bytes += entry.cost
        self._kept.append(entry)
        if self._kept_bytes > self._limit_bytes:
            self._shed()
        entry.release()
        return entry.request

    def forget(self, entry: Entry) -> None:
        """The request has had its effect, and is not to be sent again."""
        # It is usually among the last.
        for place in reversed(range(len(self._kept))):
            if self._kept[place] is entry:
                self._kept_bytes -= self._kept.pop(place).cost
                return
        if entry in self.unsent:
            self.unsent.remove(entry)
            self._unsent_bytes -= entry.cost
            entry.release()

    def forget_frame(self, timestamp_s: float) -> None:
        frames = (entry for entry in self._kept if entry.kind == "frame")
        # By repr, NaN equals itself.
        if entry := next((e for e in frames if repr(e.request.frame.timestamp_s) == repr(timestamp_s)), None):
            self.forget(entry)

    def end_answer(self, answer: pb.StreamInterviewResponse.Answer) -> list[Entry]:
        """Moves on to the next answer, and gives the `reply` requests that came within this one."""
        if self._last_end:
            self.forget(self._last_end)
        ends = [entry for entry in self._kept if entry.kind == "end_answer"]
        self._last_end = ends[0] if ends and answer.end_reason == answer.END_REASON_END_ANSWER else None
        within = self._kept[: self._kept.index(ends[0])] if ends else self._kept
        within = [entry for entry in within if entry.kind in ("reply", "frame")]
        reached = self._move_to(answer.resume) if answer.HasField("resume") else None
        if answer.end_reason == answer.END_REASON_SILENCE and reached is not None:
            within = [entry for entry in within if (entry.offset or 0) < reached]
        elif answer.end_reason == answer.END_REASON_SILENCE:
            # The format does not tell which byte ended the answer. An answer has one reply that was not replaced.
            later = [entry for entry in within if entry.kind == "reply"][1:]
            within = [entry for entry in within if entry not in later]
        self._remove(set(within).__contains__)
        return [entry for entry in within if entry.kind == "reply"]

    def rewind(self) -> pb.StreamInterviewRequest | None:
        """Queues what is kept for a new stream, and gives that stream's `start`. None if the open answer is not whole.

        An answered `end_answer` may be queued again, since a file of any format can follow only that. The `start`
        then names the answer before the open one, and that answer comes again, empty.
        """
        entries = [*self._kept, *self.unsent]
        skip_s = self._point.skip_s - self._dropped_s
        header = [_audio(self._header)] if self._header else []
        if self._last_end and self._starts_a_file(entries[entries.index(self._last_end) :]):
            end = entries.index(self._last_end)
            entries = [entry for entry in entries[:end] if entry.kind != "audio"] + entries[end + 1 :]
            self._last_end = None
            header = []
            skip_s = 0
        elif self._is_pcm:
            skip_s = 0 if self._pcm_offset() == self._first_kept else -math.inf
        if skip_s < 0:
            return None
        if self._is_pcm and self._last_end:
            entries.remove(self._last_end)
            self._last_end = None

        self.unsent = deque(header + entries)
        for entry in self.unsent:
            entry.offset = None
        self._kept = []
        self._unsent_bytes = sum(entry.cost for entry in self.unsent)
        self._kept_bytes = self._sent = self._first_kept = 0
        self._header = b""
        self._dropped_s = 0
        self._point = pb.ResumePoint(answer_index=self._point.answer_index, start_s=self._point.start_s, skip_s=skip_s)

        request = pb.StreamInterviewRequest(start=self._start)
        request.start.options.CopyFrom(self._options)
        request.start.resume.CopyFrom(self._point)
        if self._last_end:
            request.start.resume.answer_index -= 1
        return request

    def _starts_a_file(self, entries: list[Entry]) -> bool:
        first = b""
        for entry in entries:
            first += entry.request.audio[:_SIGNATURE_BYTES]
            if len(first) >= _SIGNATURE_BYTES:
                return not self._is_pcm and _FILE_START.match(first) is not None
        return False

    def _pcm_offset(self) -> int:
        return min(round(self._point.skip_s * self._rate), self._sent // self._sample_bytes) * self._sample_bytes

    def _move_to(self, point: pb.ResumePoint) -> int | None:
        """Drops the audio that is not needed from `point` on. Gives the offset of that point, if the format tells."""
        is_new_file = point.file_offset != self._point.file_offset
        self._point = point
        if self._is_pcm:
            self._drop_before(self._pcm_offset())
            return self._pcm_offset()
        if is_new_file:
            self._header = b""
            self._dropped_s = 0 if point.file_offset >= self._first_kept else math.inf
            self._drop_before(point.file_offset)
        skip_s = point.skip_s - self._dropped_s
        return self._drop_clusters(skip_s, self._sent) if skip_s >= 0 else None

    def _drop_clusters(self, time_s: float, end: int) -> int | None:
        """Cuts a WebM file at the last cluster before both `time_s` and the offset `end`. Gives that time's offset."""
        shift = self._first_kept - len(self._header)
        data = b"".join([self._header, *(entry.request.audio for entry in self._kept)])
        cut = webm.cut(data[: max(end - shift, 0)], time_s)
        if cut is None:
            return None
        self._header = data[: cut.header_end]
        self._dropped_s += cut.cluster_s
        self._drop_before(cut.cluster + shift)
        return None if cut.reached is None else cut.reached + shift

    def _shed(self) -> None:
        """Gets back under the limit. The newer audio stays if it can, since the next answer may begin in it."""
        self._remove(lambda entry: entry.kind == "frame")
        if self._kept_bytes <= self._limit_bytes:
            return
        older = max(self._sent - self._limit_bytes // 2, (self._first_kept + self._sent) // 2)
        if self._is_pcm:
            self._drop_before(older)
        elif self._dropped_s < math.inf:
            self._drop_clusters(math.inf, older)
        if self._kept_bytes > self._limit_bytes:
            self._drop_all()

    def _drop_all(self) -> None:
        self._drop_before(self._sent)
        self._header = b""
        self._dropped_s = math.inf

    def _drop_before(self, offset: int) -> None:
        self._first_kept = max(self._first_kept, min(offset, self._sent))
        for place, entry in enumerate(self._kept):
            extra = self._first_kept - (entry.offset or 0)
            if 0 < extra < entry.audio_bytes:
                self._kept[place] = _audio(entry.request.audio[extra:], self._first_kept)
        self._remove(lambda entry: entry.kind == "audio" and (entry.offset or 0) < self._first_kept)

    def _remove(self, is_unneeded: Callable[[Entry], bool]) -> None:
        kept = deque(entry for entry in self._kept if not is_unneeded(entry))
        # Options at the front go into `start`, and a cancel there has nothing left to cancel.
        while kept and kept[0].kind in ("options", "cancel_reply"):
            if (first := kept.popleft()).kind == "options":
                self._options = first.request.options
        self._kept = list(kept)
        self._kept_bytes = sum(entry.cost for entry in kept)
