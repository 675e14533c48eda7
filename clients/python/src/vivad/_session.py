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
from ._connection import Connection
from ._errors import StreamBrokenError, VivadError, broken
from ._journal import Entry, Journal
from ._pending import PendingReply
from ._results import Generation, ReplyFailed
from ._retries import LOST, Attempts
from ._sequencer import Sequencer
from ._stream import Inbox, promise

Piece = pb.StreamInterviewResponse.Reply

# A stopping server sends the cut-off tail of an answer just before that answer, so a segment waits this long for it.
_SETTLING_S = 0.25
# A stream that lasted this long has worked, even if nobody spoke.
_STEADY_S = 60


class Session(Inbox):
    """Its first item is the server's `Started`, and the others are events."""

    def __init__(self, connection: Connection, plan: calls.Live) -> None:
        super().__init__()
        self._connection = connection
        self._start = plan.request
        self._journal = Journal(plan.request.start, plan.resume_limit_bytes if plan.resume else 0)
        self._sequencer = Sequencer(self._journal, self._put, self._detach, resume=plan.resume)
        # Guards everything here, the journal and the sequencer.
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
        entry = Entry(request, taken := promise())
        with self._changed:
            if self._error:
                raise self._error
            if self._finished:
                raise ValueError("the interview is finished")
            if read:
                request.reply.id = next(self._reply_ids)
                self._sequencer.pending.append(PendingReply(entry, read))
            if entry.kind == "cancel_reply":
                self._cancel(request.cancel_reply)
            self._journal.add(entry)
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
            for reply in self._sequencer.pending:
                if reply.call:
                    reply.call.close()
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
            if not self._closed:
                self._sequencer.flush()
            self._changed.wait_for(lambda: not any(reply.is_detached for reply in self._sequencer.pending))
            self._end(error)

    def _follow(self) -> None:
        attempts = self._connection._attempts()
        lost = None
        while True:
            opened = time.monotonic()
            failure, has_begun = self._stream(attempts)
            with self._changed:
                has_progressed = self._sequencer.has_progressed
                if has_begun:
                    self._sequencer.rewind()
                if failure is None or self._closed:
                    return
                if has_begun:
                    lost = failure
                    attempts.restart_clock()
                    if has_progressed or (time.monotonic() - opened > _STEADY_S and failure.code().name != "INTERNAL"):
                        attempts.restore_retries()
                    self._rewind(failure)
                try:
                    delay_s = attempts.delay_s(failure, resuming=lost is not None)
                except VivadError as error:
                    raise (error if lost is None else broken(lost, f"resuming failed ({error})")) from None
                for reply in list(self._sequencer.pending):
                    if reply.index is not None and not reply.is_detached:
                        self._detach(reply)
                if self._sequencer.has_last_answer:
                    return
                if not self._journal.is_full():
                    for entry in self._journal.unsent:
                        entry.release()
                self._changed.wait_for(lambda: self._closed, delay_s)

    def _rewind(self, failure: grpc.RpcError) -> None:
        if not self._sequencer.can_resume or failure.code().name not in LOST:
            raise broken(failure)
        start = self._journal.rewind()
        if start is None and not self._sequencer.has_last_answer:
            raise broken(failure, "the open answer had outgrown `resume_limit_bytes`")
        self._start = start or self._start

    def _stream(self, attempts: Attempts) -> tuple[grpc.RpcError | None, bool]:
        """Follows one stream to its end. Gives its failure, if any, and whether it had started."""
        with self._changed:
            if self._closed:
                return None, False
            self._attempt = attempt = object()
            self._rpc = self._connection._interview(self._requests(attempt, self._start), attempts)
        try:
            for response in self._rpc:
                with self._changed:
                    self._receive(attempt, response)
            return None, self._connected is attempt
        except grpc.RpcError as failure:
            return failure, self._connected is attempt
        finally:
            with self._changed:
                self._rpc.cancel()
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
                if self._attempt is not attempt:
                    return
                if not self._journal.unsent:
                    self._sequencer.is_half_closed = True
                    return
                request = self._journal.take()
            yield request

    def _receive(self, attempt: object, response: pb.StreamInterviewResponse) -> None:
        if self._connected is None:
            self._connected = attempt
            self._changed.notify_all()
        if not self._has_started:
            self._has_started = True
            self._put(response.started)
        self._sequencer.receive(response)
        if self._sequencer.settling and self._sequencer.settling[-1] is response:
            timer = threading.Timer(_SETTLING_S, self._settle, [response])
            timer.daemon = True
            timer.start()

    def _settle(self, last: pb.StreamInterviewResponse) -> None:
        with self._changed:
            if not self._closed and self._sequencer.settling and self._sequencer.settling[-1] is last:
                self._sequencer.settle()

    def _cancel(self, cancel: pb.StreamInterviewRequest.CancelReply) -> None:
        for reply in self._sequencer.pending:
            reply.cancels.add(cancel.answer_index if cancel.HasField("answer_index") else None)
            if reply.call and reply.is_cancelled(reply.index):
                reply.call.close()

    def _detach(self, reply: PendingReply) -> None:
        """Writes the reply to a delivered answer from that very transcript, which a replay might not repeat."""
        assert reply.index is not None
        later = self._sequencer.pending[self._sequencer.pending.index(reply) + 1 :]
        if any(other.index == reply.index for other in later):
            self._sequencer.deliver_reply(reply, reply.index, Piece(skipped=Piece.SKIPPED_REPLACED))
        elif not reply.transcript.text and not reply.is_cancelled(reply.index):
            is_unheard = reply.transcript.rejected or reply.transcript.unread_s
            reason = Piece.SKIPPED_UNHEARD_ANSWER if is_unheard else Piece.SKIPPED_EMPTY_ANSWER
            self._sequencer.deliver_reply(reply, reply.index, Piece(skipped=reason))
        else:
            reply.is_detached = True
            threading.Thread(target=self._write, args=(reply, reply.index), name="vivad-reply", daemon=True).start()

    def _write(self, reply: PendingReply, index: int) -> None:
        try:
            for retries in reversed(range(self._connection._retries + 1)):
                try:
                    return self._generate(reply, index)
                except StreamBrokenError as error:
                    if retries == 0 or error.code not in LOST:
                        raise
        except Exception as raised:  # noqa: BLE001 - the reply has to end
            with self._changed:
                self._put(ReplyFailed(index, raised if isinstance(raised, VivadError) else VivadError(repr(raised))))
                self._sequencer.end_reply(reply)
        finally:
            with self._changed:
                self._changed.notify_all()

    def _generate(self, reply: PendingReply, index: int) -> None:
        with self._changed:
            if not self._closed and not reply.is_cancelled(index):
                self._sequencer.restart(reply)
                reply.call = self._connection._pieces(reply.request())
        while reply.call and not reply.is_cancelled(index) and (piece := reply.call.receive()):
            with self._changed:
                if piece.HasField("done"):
                    reply.add_times(piece.done)
                    return self._sequencer.deliver_reply(reply, index, Piece(done=piece.done))
                delta = Piece(text=piece.text) if piece.text else Piece(reasoning=piece.reasoning)
                self._sequencer.deliver_reply(reply, index, delta)
        with self._changed:
            self._sequencer.deliver_reply(reply, index, Piece(skipped=Piece.SKIPPED_CANCELLED))
