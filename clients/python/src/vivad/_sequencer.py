"""Turns the responses of an interview's successive streams into one sequence of events, each of them once."""

from collections import defaultdict
from collections.abc import Callable

import grpc

from . import _proto as pb
from . import _replies as replies
from ._answers import Frames, Segments
from ._journal import Journal
from ._pending import PendingReply
from ._results import Event, ReplyRestarted

Response = pb.StreamInterviewResponse
_UNAVAILABLE = grpc.StatusCode.UNAVAILABLE.value[0]


def _answered_s(responses: list[Response]) -> float:
    return max((r.answer.transcript.duration_s for r in responses if r.HasField("answer")), default=-1)


class Sequencer:
    """It has no thread and no clock. Its owner makes one call at a time."""

    def __init__(
        self, journal: Journal, emit: Callable[[Event], None], detach: Callable[[PendingReply], None], *, resume: bool
    ) -> None:
        self.pending: list[PendingReply] = []  # in the order of their requests
        self.settling: list[Response] = []  # segments that may yet prove to be the tail of a cut-off answer
        self.can_resume = resume
        self.has_progressed = False
        self.has_last_answer = False
        self.is_half_closed = False  # this stream has been told that no more requests follow
        self._journal = journal
        self._emit = emit
        self._detach = detach
        self._speech = replies.provenance(pb.Provenance())
        self._open = 0  # the first answer that the caller does not have
        self._last_transcript = pb.Transcript()
        self._segments = Segments()
        self._frames: defaultdict[int, Frames] = defaultdict(Frames)
        self._early: list[Response] = []  # events of replies, which wait for an answer
        self._cut_off: list[Response] = []  # an answer that this stream's end cut off, and what followed it
        self._fallback: list[Response] = []  # what earlier streams held back, in case resuming fails

    def receive(self, response: Response) -> None:
        kind = response.WhichOneof("event")
        if kind == "started":
            self._speech = replies.provenance(response.started.speech)
        elif kind == "reply":
            self._reply(response)
        elif kind == "frame":
            self._journal.forget_frame(response.frame.timestamp_s)
            self._frames[response.answer_index].add(response.frame.features)
            self._deliver(response)
        elif response.answer_index < self._open:
            pass  # See `Journal.rewind`.
        elif kind == "answer":
            self._frames[response.answer_index].complete(response.answer.features)
            if self.can_resume and self._is_cut_off(response.answer):
                self._cut_off += [*self.settling, response]
                self.settling = []
            else:
                self._answer(response)
        elif kind == "segment":
            self.settling.append(response)
            if not self.can_resume:
                self.settle()
        elif kind == "partial":
            self.settle()
            if not self._segments.is_behind(response.partial.channel):
                self._deliver(response)

    def settle(self) -> None:
        for response in self.settling:
            if self._segments.admit(response.segment):
                self.has_progressed = True
                self._deliver(response)
        self.settling = []

    def rewind(self) -> None:
        """The stream has ended. The next one, if any, begins with the open answer."""
        held = [*self.settling, *self._early, *self._cut_off]
        if _answered_s(held) >= _answered_s(self._fallback):
            self._fallback = held
        self.settling = []
        self._early = []
        self._cut_off = []
        self.has_progressed = self.is_half_closed = False
        self._segments.rewind()
        for frames in self._frames.values():
            frames.rewind()

    def flush(self) -> None:
        """No stream follows, so what was held back is all that there will be."""
        self.can_resume = False
        for response in self._fallback:
            if response.HasField("answer"):
                self._answer(response)
            else:
                self.receive(response)
        for response in self._early:
            self._route(response)

    def restart(self, reply: PendingReply) -> None:
        if reply.has_deltas and reply.index is not None:
            reply.has_deltas = False
            self._emit(ReplyRestarted(reply.index))

    def deliver_reply(self, reply: PendingReply, index: int, piece: Response.Reply) -> None:
        if event := replies.reply_event(index, piece, reply.read):
            self._emit(event)
        if piece.WhichOneof("event") in ("done", "failed", "skipped"):
            self.end_reply(reply)
        else:
            reply.has_deltas = True

    def end_reply(self, reply: PendingReply) -> None:
        self.pending.remove(reply)
        self._journal.forget(reply.entry)

    def _deliver(self, response: Response) -> None:
        if event := replies.event(response, self._speech):
            self._emit(event)

    def _is_cut_off(self, answer: Response.Answer) -> bool:
        # A proxy that loses the client may close the request stream for it.
        if answer.end_reason == answer.END_REASON_STREAM_CLOSED:
            return not (self.is_half_closed and answer.resume.answer_index == self._open + 1)
        return answer.end_reason in (answer.END_REASON_SERVER_STOPPING, answer.END_REASON_MODEL_FAILED)

    def _answer(self, response: Response) -> None:
        answer = response.answer
        self.settle()
        self._deliver(response)
        self._open = response.answer_index + 1
        self._segments = Segments()
        self._frames.pop(response.answer_index, None)
        self._fallback = []
        self.has_progressed = True
        self.has_last_answer = answer.end_reason == answer.END_REASON_STREAM_CLOSED
        entries = self._journal.end_answer(answer)
        for reply in self.pending:
            if reply.entry in entries:
                reply.index = response.answer_index
                reply.transcript = answer.transcript
        self._last_transcript = answer.transcript
        early, self._early = self._early, []
        for event in early:
            self._reply(event)

    def _reply(self, response: Response) -> None:
        index = response.answer_index
        if index < self._open:
            self._route(response)
        elif self._cut_off:
            self._cut_off.append(response)
        elif index > self._open or any(r.answer_index == index for r in self._early) or self._may_pass(response):
            # A reply's events never overtake the answers before it.
            self._early.append(response)
        else:
            self._route(response)

    def _may_pass(self, response: Response) -> bool:
        """Whether the open answer's reply may have ended only because the stream is ending."""
        piece = response.reply
        if not self.can_resume:
            return False
        if piece.skipped == piece.SKIPPED_CANCELLED:
            reply = self._find(piece)
            return reply is None or not reply.is_cancelled(response.answer_index)
        return piece.skipped == piece.SKIPPED_EMPTY_ANSWER or piece.failed.code == _UNAVAILABLE

    def _find(self, piece: Response.Reply) -> PendingReply | None:
        attached = (reply for reply in self.pending if not reply.is_detached)
        return next((reply for reply in attached if reply.entry.request.reply.id == piece.id), None)

    def _route(self, response: Response) -> None:
        index = response.answer_index
        reply = self._find(response.reply)
        if reply is None:
            return
        # A request sent just as silence ended an answer may have been placed on the wrong side.
        if reply.index != index and index < self._open:
            reply.index = index
            reply.transcript = self._last_transcript
            self._journal.forget(reply.entry)
        if self.can_resume and index < self._open and response.reply.failed.code == _UNAVAILABLE:
            self._detach(reply)
        else:
            self.deliver_reply(reply, index, response.reply)
