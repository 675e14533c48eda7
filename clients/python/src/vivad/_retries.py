"""When to try a call again, and on which replica."""

import random
import time
from collections.abc import Sequence
from dataclasses import dataclass

import grpc

from ._errors import BusyError, DeadlineError, UnavailableError, refused

# How a stream ends when its server or its connection is lost. A proxy's reset gives any of them.
LOST = {"UNAVAILABLE", "CANCELLED", "INTERNAL", "UNKNOWN"}


@dataclass
class Replicas:
    channels: Sequence[grpc.Channel]
    preferred: int = 0  # calls begin here, until it fails one
    is_closed: bool = False

    def close(self) -> None:
        self.is_closed = True
        for channel in self.channels:
            channel.close()


class Attempts:
    """The retries and the time that one call has left. A retry is spent once every replica has failed."""

    def __init__(self, replicas: Replicas, retries: int, timeout_s: float | None) -> None:
        self._replicas = replicas
        self._replica = replicas.preferred
        self._retries = retries
        self._timeout_s = timeout_s
        self.restore_retries()
        self.restart_clock()

    def restore_retries(self) -> None:
        self._retries_left = self._retries
        self._untried = len(self._replicas.channels) - 1
        self._backoff_s = 0.25

    def restart_clock(self) -> None:
        self._deadline = None if self._timeout_s is None else time.monotonic() + self._timeout_s

    def channel(self) -> grpc.Channel:
        return self._replicas.channels[self._replica]

    def left_s(self) -> float | None:
        return None if self._deadline is None else self._deadline - time.monotonic()

    def delay_s(self, failure: grpc.RpcError, *, resuming: bool = False) -> float:
        """How long to wait before the next attempt. It raises the failure's error if there is to be none."""
        error, left_s = refused(failure), self.left_s()
        if error.code == "CANCELLED" and left_s is not None and left_s <= 0:
            # A server or a proxy that notices the deadline first may just cancel the call.
            error = DeadlineError("DEADLINE_EXCEEDED: `timeout_s` has passed")
            error.code = "DEADLINE_EXCEEDED"
        asked_s = error.retry_after_s if isinstance(error, BusyError) else None
        passing = asked_s is not None or isinstance(error, UnavailableError) or (resuming and error.code in LOST)
        if not passing or self._replicas.is_closed:
            raise error from None
        self._replica = self._replicas.preferred = (self._replica + 1) % len(self._replicas.channels)
        if self._untried > 0 and (left_s is None or left_s > 0):
            self._untried -= 1
            return 0
        # Jitter keeps clients that were refused together from coming back together.
        delay_s = (self._backoff_s if asked_s is None else asked_s) * random.uniform(1, 1.25)
        if self._retries_left <= 0 or (left_s is not None and delay_s >= left_s):
            raise error from None
        self._retries_left -= 1
        self._untried = len(self._replicas.channels) - 1
        self._backoff_s = min(2 * self._backoff_s, 4)
        return delay_s
