"""An interview's streams: one thread follows the current stream, and opens another when it breaks."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import grpc

from . import _calls as calls
from . import _proto as pb
from . import _replies as replies
from ._connection import Connection
from ._errors import VivadError, broken
from ._journal import Journal
from ._results import Answer, Generation, Reopened, ReplyRestarted
from ._retries import LOST, Attempts
from ._stream import Inbox, promise

# A stream that lasted this long has worked, even if nobody spoke.
_STEADY_S = 60


class Session(Inbox):
    """Its first item is the server's `Started`, and the others are events."""

    def __init__(self, connection: Connection, plan: calls.Live) -> None:
        super().__init__()
        self._connection = connection
        self._start = plan.request
        self._start.start.resumable = plan.resume
        self._journal = Journal(plan.resume_limit_bytes if plan.resume else 0)
        self._speech = replies.provenance(pb.Provenance())
        self._readers: dict[int, Callable[[pb.GenerateResponse], Generation[Any]]] = {}  # by the reply's id
        self._begun_replies: dict[int, int] = {}  # the answer index of each reply that has had deltas
        self._reopenable: int | None = None  # the index of the latest answer, if it can reopen
        self._ended_replies: set[int] = set()  # that answer's, whose readers are kept in case it does
        self._cut_off: list[pb.StreamInterviewResponse] = []  # held back, in case resuming fails
        self._has_progressed = False
        # Guards everything here, and the journal.
        self._changed = threading.Condition()
        self._rpc: Any = None
        self._connected: object = None  # the attempt whose stream has started, and takes requests
        self._attempt: object = None
        self._has_started = self._finished = self._closed = False
        self._error: Exception | None = None
        self._reply_ids = itertools.count(1)
        threading.Thread(target=self._run, name="vivad-interview", daemon=True).start()

    def send(
        self, request: pb.StreamInterviewRequest, read: Callable[[pb.GenerateResponse], Generation[Any]] | None = None
    ) -> Future[None]:
        """The future is done once gRPC takes the request, so waiting on it passes the server's back-pressure on.

        Between streams it is done at once, as far as the limit allows. `read` reads the result of a `reply`.
        """
        taken = promise()
        with self._changed:
            if self._error:
                raise self._error
            if self._finished:
                raise ValueError("the interview is finished")
            if read:
                request.reply.id = next(self._reply_ids)
                self._readers[request.reply.id] = read
            entry = self._journal.add(request, taken)
            if self._connected is None and not self._journal.is_full():
                entry.release()
            self._changed.notify_all()
        return taken

    def finish(self) -> None:
        with self._changed:
            self._finished = True
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._finished = self._closed = True
            if self._rpc is not None:
                self._rpc.cancel()
            self._changed.notify_all()

    def _run(self) -> None:
        error = None
        try:
            self._follow()
        except Exception as raised:  # noqa: BLE001 - the reader raises it
            error = raised
        with self._changed:
            self._finished = True
            self._error = error
            for entry in self._journal.unsent:
                entry.release(error)
            for response in [] if self._closed else self._cut_off:
                self._deliver(response)
            self._end(error)

    def _follow(self) -> None:
        attempts = self._connection._attempts()
        lost = None
        while True:
            opened = time.monotonic()
            failure, has_begun = self._stream(attempts)
            with self._changed:
                if failure is None or self._closed:
                    return
                if has_begun:
                    lost = failure
                    attempts.restart_clock()
                    is_steady = time.monotonic() - opened > _STEADY_S and failure.code().name != "INTERNAL"
                    if self._has_progressed or is_steady:
                        attempts.restore_retries()
                    self._rewind(failure)
                try:
                    delay_s = attempts.delay_s(failure, resuming=lost is not None)
                except VivadError as error:
                    raise (error if lost is None else broken(lost, f"resuming failed ({error})")) from None
                if not self._journal.is_full():
                    for entry in self._journal.unsent:
                        entry.release()
                self._changed.wait_for(lambda: self._closed, delay_s)

    def _rewind(self, failure: grpc.RpcError) -> None:
        if not self._start.start.resumable or failure.code().name not in LOST:
            raise broken(failure)
        if not self._journal.rewind():
            raise broken(failure, "the open answer had outgrown `resume_limit_bytes`")
        self._start = pb.StreamInterviewRequest(start=self._start.start)
        self._start.start.checkpoint.CopyFrom(self._journal.checkpoint or pb.Checkpoint())
        self._has_progressed = False

    def _stream(self, attempts: Attempts) -> tuple[grpc.RpcError | None, bool]:
        """Follows one stream to its end. Gives its failure, if any, and whether it had started."""
        with self._changed:
            if self._closed:
                return None, False
            self._attempt = attempt = object()
            self._rpc = self._connection._interview(self._requests(attempt, self._start), attempts)
        cut_off = []
        try:
            for response in self._rpc:
                if response.cut_off:
                    cut_off.append(response)
                    continue
                with self._changed:
                    self._receive(attempt, response)
            return None, self._connected is attempt
        except grpc.RpcError as failure:
            return failure, self._connected is attempt
        finally:
            with self._changed:
                self._rpc.cancel()
                self._cut_off = cut_off or self._cut_off
                self._attempt = self._connected = None
                self._changed.notify_all()

    def _requests(self, attempt: object, start: pb.StreamInterviewRequest) -> Iterator[pb.StreamInterviewRequest]:
        def is_ready() -> bool:
            has_news = self._finished or bool(self._journal.unsent)
            return self._attempt is not attempt or (self._connected is attempt and has_news)

        yield start
        while True:
            with self._changed:
                self._changed.wait_for(is_ready)
                if self._attempt is not attempt or not self._journal.unsent:
                    return
                request = self._journal.take()
            yield request

    def _receive(self, attempt: object, response: pb.StreamInterviewResponse) -> None:
        if response.HasField("checkpoint"):
            self._journal.move_to(response.checkpoint)
        kind = response.WhichOneof("event")
        if kind == "started":
            self._begin(attempt, response.started)
        elif kind in ("segment", "answer"):
            self._has_progressed = True
            # What an earlier stream was cut off in has now come again.
            self._cut_off = [held for held in self._cut_off if kind == "segment" and not held.HasField("segment")]
        self._deliver(response)

    def _begin(self, attempt: object, started: pb.StreamInterviewResponse.Started) -> None:
        self._speech = replies.provenance(started.speech)
        if not self._has_started:
            self._has_started = True
            self._put(started)
        for answer_index in self._begun_replies.values():
            self._put(ReplyRestarted(answer_index))
        self._begun_replies.clear()
        self._connected = attempt
        self._changed.notify_all()

    def _deliver(self, response: pb.StreamInterviewResponse) -> None:
        piece, index = response.reply, response.answer_index
        if not response.HasField("reply"):
            event = replies.event(response, self._speech)
        elif piece.id not in self._readers:
            return
        elif piece.WhichOneof("event") in ("done", "failed", "skipped"):
            self._begun_replies.pop(piece.id, None)
            event = replies.reply_event(index, piece, self._readers[piece.id])
            if index == self._reopenable:
                self._ended_replies.add(piece.id)
            else:
                del self._readers[piece.id]
        else:
            self._begun_replies[piece.id] = index
            event = replies.reply_event(index, piece, self._readers[piece.id])
        if isinstance(event, Answer):
            self._move_to(event)
        elif isinstance(event, Reopened):
            self._begun_replies = {id: begun for id, begun in self._begun_replies.items() if begun != index}
        if event:
            self._put(event)

    def _move_to(self, answer: Answer) -> None:
        """The same answer again has its reply written again. After a later one, that reply has ended for good."""
        if answer.answer_index != self._reopenable:
            for id in self._ended_replies:
                del self._readers[id]
        self._ended_replies.clear()
        self._reopenable = answer.answer_index if answer.can_reopen else None
