"""When to try a call again."""

import random
import time

import grpc

from ._errors import BusyError, DeadlineError, UnavailableError, refused


class Attempts:
    """The retries and the time that one call has left."""

    def __init__(self, retries: int, timeout_s: float | None) -> None:
        self._retries = retries
        self._deadline = None if timeout_s is None else time.monotonic() + timeout_s
        self._backoff_s = 0.25

    def left_s(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def delay_s(self, failure: grpc.RpcError) -> float:
        """How long to wait before the next attempt. It raises the failure's error if there is to be none."""
        error, left_s = refused(failure), self.left_s()
        if error.code == "CANCELLED" and left_s is not None and left_s <= 0:
            # A server or a proxy that notices the deadline first may just cancel the call.
            error = DeadlineError("DEADLINE_EXCEEDED: `timeout_s` has passed")
            error.code = "DEADLINE_EXCEEDED"
        asked_s = error.retry_after_s if isinstance(error, BusyError) else None
        # Jitter keeps clients that were refused together from coming back together.
        delay_s = (self._backoff_s if asked_s is None else asked_s) * random.uniform(1, 1.25)
        passing = asked_s is not None or isinstance(error, UnavailableError)
        if not passing or self._retries <= 0 or (left_s is not None and delay_s >= left_s):
            raise error from None
        self._retries -= 1
        self._backoff_s = min(2 * self._backoff_s, 4)
        return delay_s
