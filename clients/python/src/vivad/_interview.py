"""An open interview."""

import asyncio
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Self

from . import _calls as calls
from . import _proto as pb
from . import _replies as replies
from ._calls import Box, File
from ._results import Event
from ._stream import Stream


class _Open:
    def __init__(self, stream: Stream, first: pb.StreamInterviewResponse, options: pb.SpeechOptions) -> None:
        self._stream = stream
        self._options, self._changing = options, threading.Lock()
        self._speech = replies.provenance(first.started.speech)
        self.vision = replies.provenance(first.started.vision) if first.started.HasField("vision") else None
        """The provenance of the frames' features, or None if the server has no vision model."""
        self.labels = tuple(first.started.labels)
        """The order of each frame's probabilities."""

    def finish(self) -> None:
        """Says that nothing more will be sent. It ends the last answer, and the events end after that."""
        self._stream.finish()

    def _change(
        self,
        language: str | None,
        prompt: str | None,
        keywords: str | Iterable[str] | None,
        word_timestamps: bool | None,
    ) -> Future[None]:
        with self._changing:
            request = calls.changed_options(self._options, language, prompt, keywords, word_timestamps)
            self._options = request.options
            return self._stream.send(request)


class Interview(_Open):
    """Send to it, and iterate over its events. One thread may send while another reads.

    If the stream breaks, sending raises `StreamBrokenError`. Iterating gives the events that had come, and then raises.
    """

    def send_audio(self, audio: File) -> None:
        """Sends the next piece, cut anywhere. It waits while the server is behind."""
        self._stream.send(calls.audio_piece(audio)).result()

    def send_frame(self, image: File, *, time_s: float = 0, box: Box | None = None) -> None:
        """Sends a face crop. `time_s` is your own clock, and comes back whole as the `Frame`'s `timestamp_s`.

        The box is rounded, and clipped to the image. One with nothing left, or with NaN, gives the `Frame` an error.
        """
        self._stream.send(calls.frame(image, time_s, box)).result()

    def set_options(
        self,
        *,
        language: str | None = None,
        prompt: str | None = None,
        keywords: str | Iterable[str] | None = None,
        word_timestamps: bool | None = None,
    ) -> None:
        """Changes the options for the audio that is sent from here on. What is not named keeps its value.

        An empty `prompt` or `keywords` clears it. A change settles the speech so far, so make it between answers.
        """
        self._change(language, prompt, keywords, word_timestamps).result()

    def end_answer(self, id: str = "") -> None:
        """Always brings one `Answer` with this id, empty if nobody spoke."""
        self._stream.send(calls.end_answer(id)).result()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        while reply := self._stream.receive():
            if event := replies.event(reply, self._speech):
                return event
        raise StopIteration


class AsyncInterview(_Open):
    """`Interview` for asyncio. One task may send while another reads."""

    async def send_audio(self, audio: File) -> None:
        await asyncio.wrap_future(self._stream.send(calls.audio_piece(audio)))

    async def send_frame(self, image: File, *, time_s: float = 0, box: Box | None = None) -> None:
        await asyncio.wrap_future(self._stream.send(calls.frame(image, time_s, box)))

    async def set_options(
        self,
        *,
        language: str | None = None,
        prompt: str | None = None,
        keywords: str | Iterable[str] | None = None,
        word_timestamps: bool | None = None,
    ) -> None:
        await asyncio.wrap_future(self._change(language, prompt, keywords, word_timestamps))

    async def end_answer(self, id: str = "") -> None:
        await asyncio.wrap_future(self._stream.send(calls.end_answer(id)))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while reply := await self._stream.receive_async():
            if event := replies.event(reply, self._speech):
                return event
        raise StopAsyncIteration
