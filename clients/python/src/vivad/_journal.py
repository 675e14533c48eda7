"""An interview's requests: those still to send, and those that the latest checkpoint says a new stream would need."""

from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass

from . import _proto as pb

# What a kept request costs beside its own bytes.
_OVERHEAD_BYTES = 512


@dataclass(eq=False)
class Entry:
    request: pb.StreamInterviewRequest
    place: int  # for audio, the offset of its first byte; for another request, its number
    taken: Future[None] | None = None  # what its sender waits on

    def __post_init__(self) -> None:
        self.is_audio = self.request.HasField("audio")
        self.end = self.place + len(self.request.audio)
        self.cost = self.request.ByteSize() + _OVERHEAD_BYTES

    def release(self, error: Exception | None = None) -> None:
        if self.taken and error:
            self.taken.set_exception(error)
        elif self.taken:
            self.taken.set_result(None)
        self.taken = None


class Journal:
    def __init__(self, limit_bytes: int) -> None:
        self.unsent: deque[Entry] = deque()
        self.checkpoint: pb.Checkpoint | None = None
        self._sent: deque[Entry] = deque()
        self._limit_bytes = limit_bytes
        self._bytes = self._unsent_bytes = self._audio_offset = self._requests = 0
        self._lost_audio = self._lost_requests = 0  # how far the limit has eaten into each

    def is_full(self) -> bool:
        return self._bytes > self._limit_bytes

    def add(self, request: pb.StreamInterviewRequest, taken: Future[None]) -> Entry:
        entry = Entry(request, self._audio_offset if request.HasField("audio") else self._requests, taken)
        if entry.is_audio:
            self._audio_offset = entry.end
        else:
            self._requests += 1
        self.unsent.append(entry)
        self._bytes += entry.cost
        self._unsent_bytes += entry.cost
        return entry

    def take(self) -> pb.StreamInterviewRequest:
        """The next request to send."""
        entry = self.unsent.popleft()
        self._sent.append(entry)
        self._unsent_bytes -= entry.cost
        self._shed()
        entry.release()
        return entry.request

    def _shed(self) -> None:
        """Gets back under the limit. The oldest audio goes first, since the next answer may begin in the newer."""
        while self._bytes - self._unsent_bytes > self._limit_bytes:
            oldest = next((entry for entry in self._sent if entry.is_audio), self._sent[0])
            self._sent.remove(oldest)
            self._bytes -= oldest.cost
            if oldest.is_audio:
                self._lost_audio = oldest.end
            else:
                self._lost_requests = oldest.place + 1

    def move_to(self, checkpoint: pb.Checkpoint) -> None:
        self.checkpoint = checkpoint
        pending = set(checkpoint.pending_requests)

        def is_needed(entry: Entry) -> bool:
            if entry.is_audio:
                return entry.end > checkpoint.audio_offset
            return entry.place >= checkpoint.requests_read or entry.place in pending

        self._sent = deque(filter(is_needed, self._sent))
        self._bytes = self._unsent_bytes + sum(entry.cost for entry in self._sent)

    def rewind(self) -> bool:
        """Queues what was sent for a new stream. False if some of it has not been kept."""
        point = self.checkpoint
        if point is None or point.audio_offset < self._lost_audio:
            return False
        if min([point.requests_read, *point.pending_requests]) < self._lost_requests:
            return False
        for entry in reversed(self._sent):
            if entry.is_audio and entry.place < point.audio_offset:
                rest = entry.request.audio[point.audio_offset - entry.place :]
                self.unsent.appendleft(Entry(pb.StreamInterviewRequest(audio=rest), point.audio_offset))
            else:
                self.unsent.appendleft(entry)
        self._sent.clear()
        self._bytes = self._unsent_bytes = sum(entry.cost for entry in self.unsent)
        return True
