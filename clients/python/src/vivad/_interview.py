"""An open interview."""

import asyncio
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Self, Unpack

from . import _calls as calls
from . import _proto as pb
from . import _replies as replies
from ._calls import Box, File, GenerateOptions, TurnDetection
from ._results import Event, Message
from ._session import Session


class _Open:
    def __init__(self, session: Session, started: pb.StreamInterviewResponse.Started, options: pb.SpeechOptions):
        self._session = session
        self._options, self._changing = options, threading.Lock()
        self.vision = replies.provenance(started.vision) if started.HasField("vision") else None
        """The provenance of the frames' features, or None if the server has no vision model."""
        self.faces = replies.detector(started)
        """The provenance of the face detector, or None if the server cannot find faces."""
        self.labels = tuple(started.labels)
        """The order of each frame's probabilities."""

    def finish(self) -> None:
        """Says that nothing more will be sent. It ends the last answer, and the events end after that."""
        self._session.finish()

    def _reply(self, messages: str | Sequence[Message], after: str, options: GenerateOptions) -> Future[None]:
        call = calls.generate(messages, **options)
        return self._session.send(calls.reply(call, after), call.read)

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
            return self._session.send(request)


class Interview(_Open):
    """Send to it, and iterate over its events. One thread may send while another reads.

    A broken stream is resumed. If that fails, sending raises `StreamBrokenError`, and iterating gives the events that
    had come and then raises.
    """

    def send_audio(self, audio: File) -> None:
        """Sends the next piece, cut anywhere. It waits while the server is behind."""
        self._session.send(calls.audio_piece(audio)).result()

    def send_frame(self, image: File, *, time_s: float = 0, box: Box | None = None, find_face: bool = False) -> None:
        """Sends a face crop. `time_s` is your own clock, and comes back with every digit in the `Frame`.

        The box is rounded, and clipped to the image. One with nothing left, or with NaN, gives the `Frame` an error.
        With `find_face`, here or on the interview, it is a whole frame, and the server crops the largest face in it.
        """
        self._session.send(calls.frame(image, time_s, box, find_face)).result()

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
        """Brings one `Answer` with this id, empty if nobody spoke. An `Answer` that can reopen is only made final."""
        self._session.send(calls.end_answer(id)).result()

    def put_question(self, id: str = "", *, aloud: bool = False, turn_detection: TurnDetection | None = None) -> None:
        """Says that the person now has the question, so words that begin from here on answer it, under this id.

        It is void if `Reopened` follows. With `aloud`, a lone "네" or "음" is no answer until `end_question`.
        `turn_detection` sets the waits for this question only.
        """
        self._session.send(calls.put_question(id, aloud, turn_detection)).result()

    def end_question(self) -> None:
        """Says that a question that was put `aloud` is no longer being spoken."""
        self._session.send(calls.end_question()).result()

    def reply(self, messages: str | Sequence[Message], after: str = "", **options: Unpack[GenerateOptions]) -> None:
        """Asks for a reply to the answer in progress, with the options of `generate`. It replaces an earlier one.

        The transcript and then `after` are appended to the last message, which must be a user's. The transcript is
        also the source "answer". Each call brings one `ReplyDone`, `ReplyFailed` or `ReplySkipped`, and is written
        again if its answer reopens. Once an `Answer` has been delivered, a new reply is for the next answer.
        """
        self._reply(messages, after, options).result()

    def cancel_reply(self, answer_index: int | None = None) -> None:
        """Stops the reply to that answer, or every reply that has not ended."""
        self._session.send(calls.cancel_reply(answer_index)).result()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        event: Event | None = self._session.receive()
        if event is None:
            raise StopIteration
        return event


class AsyncInterview(_Open):
    """`Interview` for asyncio. One task may send while another reads."""

    async def send_audio(self, audio: File) -> None:
        await asyncio.wrap_future(self._session.send(calls.audio_piece(audio)))

    async def send_frame(
        self, image: File, *, time_s: float = 0, box: Box | None = None, find_face: bool = False
    ) -> None:
        await asyncio.wrap_future(self._session.send(calls.frame(image, time_s, box, find_face)))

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
        await asyncio.wrap_future(self._session.send(calls.end_answer(id)))

    async def put_question(
        self, id: str = "", *, aloud: bool = False, turn_detection: TurnDetection | None = None
    ) -> None:
        await asyncio.wrap_future(self._session.send(calls.put_question(id, aloud, turn_detection)))

    async def end_question(self) -> None:
        await asyncio.wrap_future(self._session.send(calls.end_question()))

    async def reply(
        self, messages: str | Sequence[Message], after: str = "", **options: Unpack[GenerateOptions]
    ) -> None:
        await asyncio.wrap_future(self._reply(messages, after, options))

    async def cancel_reply(self, answer_index: int | None = None) -> None:
        await asyncio.wrap_future(self._session.send(calls.cancel_reply(answer_index)))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        event: Event | None = await self._session.receive_async()
        if event is None:
            raise StopAsyncIteration
        return event
