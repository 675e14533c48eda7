"""The address, the key and TLS, which both clients share."""

import os
from pathlib import Path
from typing import Any

import grpc

from ._calls import Call
from ._retries import Attempts
from ._stream import Stream

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # Pings find a host that vanished without closing its connections.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    # By default, gRPC can take two minutes to notice that a server is back.
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2_000),
    # Otherwise all clients of a process share one connection, and its back-off.
    ("grpc.use_local_subchannel_pool", 1),
]


def _channel(address: str, ca_file: str | os.PathLike[str] | None) -> grpc.Channel:
    scheme, _, target = address.rstrip("/").rpartition("://")
    if scheme == "https":
        roots = None if ca_file is None else Path(ca_file).read_bytes()
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(roots), _OPTIONS)
    if scheme not in ("", "http"):
        raise ValueError("the address must be host:port or https://host:port")
    if ca_file is not None:
        raise ValueError("`ca_file` needs an address that starts with https://")
    return grpc.insecure_channel(target, _OPTIONS)


class Connection:
    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        timeout_s: float | None = None,
        retries: int = 5,
    ) -> None:
        """`address` is `host:port`, or `https://host:port` for TLS, where `ca_file` replaces the public roots.

        `api_key` is VIVAD_API_KEY by default. `timeout_s` bounds each call with its retries, but no open interview.
        """
        key = (os.environ.get("VIVAD_API_KEY", "") if api_key is None else api_key).strip()
        if not (key.isascii() and key.isprintable()):
            # gRPC's own complaint would quote the key.
            raise ValueError("the API key must be printable ASCII")
        self._metadata = (("authorization", f"Bearer {key}"),) if key else ()
        self._retries, self._timeout_s = retries, timeout_s
        self._channel = _channel(address, ca_file)

    def _attempts(self) -> Attempts:
        return Attempts(self._retries, self._timeout_s)

    def _attempt(self, call: Call[Any], attempts: Attempts) -> Any:
        """Starts one attempt at a unary call, and returns gRPC's future."""
        rpc = self._channel.unary_unary(call.method, type(call.request).SerializeToString, call.reply.FromString)
        return rpc.future(call.request, attempts.left_s(), self._metadata)

    def _stream(self, method: str, request: Any, reply: Any, *, live: bool) -> Stream:
        """A live stream takes more requests after the first, and has no deadline."""
        rpc = self._channel.stream_stream(method, type(request).SerializeToString, reply.FromString)
        attempts = self._attempts()

        def start(requests: Any) -> Any:
            return rpc(requests, None if live else attempts.left_s(), self._metadata)

        return Stream(start, request, attempts, live=live)
