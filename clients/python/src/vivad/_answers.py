"""What the caller has been told about an answer, so that a replay of it adds only what is new."""

import numpy as np

from . import _proto as pb

# A replay can move a time by a few packets.
_SLACK_S = 0.15


class Segments:
    """The open answer's settled segments."""

    def __init__(self) -> None:
        self._delivered: list[pb.Transcript.Segment] = []
        self._replayed: list[pb.Transcript.Segment] = []  # delivered, and not yet passed by this stream

    def rewind(self) -> None:
        self._replayed = list(self._delivered)

    def is_behind(self, channel: int) -> bool:
        return any(segment.channel == channel for segment in self._replayed)

    def admit(self, segment: pb.Transcript.Segment) -> bool:
        """False if the caller already has this speech."""
        earlier = [old for old in self._replayed if old.channel == segment.channel]
        same = [old for old in earlier if old.text == segment.text and old.end_s > segment.start_s + _SLACK_S][:1]
        passed = [old for old in earlier if old.end_s <= segment.end_s + _SLACK_S]
        self._replayed = [old for old in self._replayed if old not in passed + same]
        if same or any(segment.end_s <= old.end_s + _SLACK_S for old in earlier):
            return False
        self._delivered.append(segment)
        return True


class Frames:
    """An answer's frames. One that has had its event is not sent again, so a new stream's summary lacks it."""

    def __init__(self) -> None:
        self._this_stream = _Sums()
        self._earlier = _Sums()

    def add(self, features: pb.Features) -> None:
        if features.blank:
            self._this_stream.blank_count += 1
        elif not features.error:
            probabilities = np.array(features.probabilities)
            self._this_stream.add(1, probabilities, probabilities**2)

    def rewind(self) -> None:
        self._earlier.merge(self._this_stream)
        self._this_stream = _Sums()

    def complete(self, summary: pb.FeatureSummary) -> None:
        """Adds the frames of earlier streams to this stream's summary."""
        summary.blank_count += self._earlier.blank_count
        if self._earlier.count == 0:
            return
        sums = _Sums()
        sums.merge(self._earlier)
        mean = np.array(summary.mean)
        sums.add(summary.count, summary.count * mean, summary.count * (np.array(summary.std) ** 2 + mean**2))
        mean = sums.values / sums.count
        summary.count = sums.count
        summary.mean[:] = mean
        summary.std[:] = np.sqrt(np.maximum(sums.squares / sums.count - mean**2, 0))


class _Sums:
    def __init__(self) -> None:
        self.count = self.blank_count = 0
        self.values = self.squares = np.zeros(1)

    def add(self, count: int, values: np.ndarray, squares: np.ndarray) -> None:
        if count == 0:
            return
        # A replica with another vision model has other labels, which cannot be summed with these.
        if self.count == 0 or len(values) != len(self.values):
            self.count, self.values, self.squares = count, values, squares
        else:
            self.count += count
            self.values = self.values + values
            self.squares = self.squares + squares

    def merge(self, other: "_Sums") -> None:
        self.blank_count += other.blank_count
        self.add(other.count, other.values, other.squares)
