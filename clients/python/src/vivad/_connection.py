"""The address, the key and TLS, which both clients share."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import grpc

from . import _proto as pb
from ._calls import INFERENCE, Call
from ._retries import Attempts, Replicas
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
        address: str | Sequence[str] = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        timeout_s: float | None = None,
        retries: int = 5,
    ) -> None:
        """`address` is `host:port`, or `https://host:port` for TLS, where `ca_file` replaces the public roots.

        A list names replicas. Calls go to the first until it fails or is busy, and then to the next.
        `api_key` is VIVAD_API_KEY by default. `timeout_s` bounds each call with its retries, but no open interview.
        """
        key = (os.environ.get("VIVAD_API_KEY", "") if api_key is None else api_key).strip()
        if not (key.isascii() and key.isprintable()):
            # gRPC's own complaint would quote the key.
            raise ValueError("the API key must be printable ASCII")
        self._metadata = (("authorization", f"Bearer {key}"),) if key else ()
        self._retries, self._timeout_s = retries, timeout_s
        addresses = [address] if isinstance(address, str) else list(address)
        if not addresses:
            raise ValueError("the list of addresses is empty")
        self._replicas = Replicas([_channel(one, ca_file) for one in addresses])

    def _attempts(self) -> Attempts:
        return Attempts(self._replicas, self._retries, self._timeout_s)

    def _attempt(self, call: Call[Any], attempts: Attempts) -> Any:
        """Starts one attempt at a unary call, and returns gRPC's future."""
        rpc = attempts.channel().unary_unary(call.method, type(call.request).SerializeToString, call.reply.FromString)
        return rpc.future(call.request, attempts.left_s(), self._metadata)

    def _pieces(self, request: Any) -> Stream:
        attempts = self._attempts()

        def start() -> Any:
            codec = type(request).SerializeToString, pb.GenerateStreamResponse.FromString
            rpc = attempts.channel().unary_stream(INFERENCE + "GenerateStream", *codec)
            return rpc(request, attempts.left_s(), self._metadata)

        return Stream(start, attempts)

    def _interview(self, requests: Iterator[pb.StreamInterviewRequest], attempts: Attempts) -> Any:
        """Starts one stream of an interview, which has no deadline."""
        codec = pb.StreamInterviewRequest.SerializeToString, pb.StreamInterviewResponse.FromString
        return attempts.channel().stream_stream(INFERENCE + "StreamInterview", *codec)(requests, None, self._metadata)
