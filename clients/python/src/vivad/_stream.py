"""Streams whose every wait is a future, so that threads and coroutines can both use them.

grpc.aio is no help here: a write that meets the end of a stream replaces the server's status with INTERNAL.
"""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import grpc

from ._errors import broken
from ._retries import Attempts


def promise() -> Future[Any]:
    """A future that a waiter's own cancellation leaves intact."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


class Inbox:
    """Keeps what has come until it is read, so what came before a break can still be read after it."""

    def __init__(self) -> None:
        # A linked list: each future gives an item and the next future. The last gives None, or the error.
        self._unread = self._unwritten = promise()

    def receive(self) -> Any:
        """The next item, or None after the last."""
        item, self._unread = self._unread.result() or (None, self._unread)
        return item

    async def receive_async(self) -> Any:
        await asyncio.wrap_future(self._unread)
        return self.receive()

    def _put(self, item: object) -> None:
        written, self._unwritten = self._unwritten, promise()
        written.set_result((item, self._unwritten))

    def _end(self, error: Exception | None) -> None:
        if error:
            self._unwritten.set_exception(error)
        else:
            self._unwritten.set_result(None)


class Stream(Inbox):
    """A streamed reply. A thread opens the call, retries it only until its first piece, and reads as pieces come."""

    def __init__(self, start: Callable[[], Any], attempts: Attempts) -> None:
        super().__init__()
        self._start = start
        self._attempts = attempts
        self._lock = threading.Lock()
        self._cancelled = threading.Event()
        self._rpc: Any = None
        threading.Thread(target=self._run, name="vivad-stream", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._cancelled.set()
            if self._rpc is not None:
                self._rpc.cancel()

    def _follow(self) -> None:
        begun = False
        while True:
            with self._lock:
                if self._cancelled.is_set():
                    return
                self._rpc = self._start()
            try:
                for piece in self._rpc:
                    begun = True
                    self._put(piece)
                return
            except grpc.RpcError as failure:
                if self._cancelled.is_set():
                    return
                if begun:
                    raise broken(failure) from None
                self._cancelled.wait(self._attempts.delay_s(failure))

    def _run(self) -> None:
        try:
            self._follow()
        except Exception as error:  # noqa: BLE001 - the reader raises it
            self._end(error)
        else:
            self._end(None)
