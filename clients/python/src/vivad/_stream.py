"""A streaming call whose every wait is a future, so that threads and coroutines can both use it.

grpc.aio is no help here: a write that meets the end of a stream replaces the server's status with INTERNAL.
"""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from queue import Empty, SimpleQueue
from typing import Any

import grpc

from ._errors import broken
from ._retries import Attempts

# Each request comes with the future that its sender waits on. None ends the requests.
Outbox = SimpleQueue[tuple[object, Future[None]] | None]


def promise() -> Future[Any]:
    """A future that a waiter's own cancellation leaves intact."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


class Stream:
    """A thread opens the call, retries it only until its first reply, and reads replies as they come.

    So a caller that is busy sending holds nothing up, and what came before a break can still be read after it.
    """

    def __init__(self, start: Callable[[Iterator[object]], Any], first: object, attempts: Attempts, *, live: bool):
        self._start, self._first, self._attempts, self._live = start, first, attempts, live
        # A linked list: each future gives a reply and the next future. The last gives None, or the error.
        self._unread = self._unwritten = promise()
        self._lock = threading.Lock()
        self._cancelled = threading.Event()
        self._rpc: Any = None
        self._outbox = Outbox()
        self._finished = False
        self._error: Exception | None = None
        threading.Thread(target=self._run, name="vivad-stream", daemon=True).start()

    def send(self, request: object) -> Future[None]:
        """The future is done once gRPC takes the request, so waiting on it passes the server's back-pressure on."""
        with self._lock:
            if self._error:
                raise self._error
            if self._finished:
                raise ValueError("the interview is finished")
            self._outbox.put((request, taken := promise()))
        return taken

    def finish(self) -> None:
        with self._lock:
            self._finished = True
            self._outbox.put(None)

    def close(self) -> None:
        with self._lock:
            self._cancelled.set()
            self._finished = True
            if self._rpc is not None:
                self._rpc.cancel()

    def receive(self) -> Any:
        """The next reply, or None after the last."""
        reply, self._unread = self._unread.result() or (None, self._unread)
        return reply

    async def receive_async(self) -> Any:
        await asyncio.wrap_future(self._unread)
        return self.receive()

    def _requests(self, outbox: Outbox) -> Iterator[object]:
        yield self._first
        while self._live and (waiting := outbox.get()):
            request, taken = waiting
            taken.set_result(None)
            yield request

    def _follow(self) -> None:
        begun = False
        while True:
            with self._lock:
                if self._cancelled.is_set():
                    return
                # gRPC's sender for the last attempt may still wait on the old outbox.
                self._outbox.put(None)
                self._outbox = Outbox()
                self._rpc = self._start(self._requests(self._outbox))
            try:
                for reply in self._rpc:
                    begun = True
                    written, self._unwritten = self._unwritten, promise()
                    written.set_result((reply, self._unwritten))
                return
            except grpc.RpcError as failure:
                if self._cancelled.is_set():
                    return
                if begun:
                    raise broken(failure) from None
                self._cancelled.wait(self._attempts.delay_s(failure))

    def _run(self) -> None:
        error = None
        try:
            self._follow()
        except Exception as raised:  # noqa: BLE001 - the reader raises it
            error = raised
        with self._lock:
            self._finished, self._error = True, error
        for future in [self._unwritten, *self._abandon_requests()]:
            if error:
                future.set_exception(error)
            else:
                future.set_result(None)

    def _abandon_requests(self) -> Iterator[Future[None]]:
        try:
            while True:
                if waiting := self._outbox.get_nowait():
                    yield waiting[1]
        except Empty:
            self._outbox.put(None)
