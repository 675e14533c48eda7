"""What a call can raise. No message quotes a prompt, an output or a key."""

import grpc


class VivadError(Exception):
    """The base of the others. `code` is the name of the gRPC status, or None if the server had no complaint."""

    code: str | None = None


class InvalidRequestError(VivadError):
    """Unreadable input, a schema that cannot be enforced, or a limit."""


class NotFoundError(VivadError):
    """An unknown adapter."""


class PreconditionError(VivadError):
    """A role that is not configured, another adapter digest than expected, or a failed reload."""


class AuthError(VivadError):
    """A missing or wrong key, or an ordinary key on an admin call."""


class BusyError(VivadError):
    """A full queue, or no room for another interview. `retry_after_s` is the delay that the server asks for."""

    retry_after_s: float | None = None


class UnavailableError(VivadError):
    """The server cannot be reached, is still loading, or is stopping."""


class DeadlineError(VivadError):
    """The client's `timeout_s` has passed."""


class StreamBrokenError(VivadError):
    """A streamed reply ended early, or an interview did and was not resumed. What it had delivered stands."""


class InvalidReplyError(VivadError):
    """The model's reply cannot be used. `text` holds it."""

    text: str = ""


class CutOffError(InvalidReplyError):
    """`max_tokens` or the context cut off a reply that had to meet a constraint or call a tool."""


_BY_CODE: dict[str, type[VivadError]] = {
    "INVALID_ARGUMENT": InvalidRequestError,
    "OUT_OF_RANGE": InvalidRequestError,
    "NOT_FOUND": NotFoundError,
    "FAILED_PRECONDITION": PreconditionError,
    "UNAUTHENTICATED": AuthError,
    "PERMISSION_DENIED": AuthError,
    "RESOURCE_EXHAUSTED": BusyError,
    "UNAVAILABLE": UnavailableError,
    "DEADLINE_EXCEEDED": DeadlineError,
}
_CODE_NAMES = {code.value[0]: code.name for code in grpc.StatusCode}


def _error(code: str, details: str | None) -> VivadError:
    error = _BY_CODE.get(code, VivadError)(f"{code}: {details}")
    error.code = code
    return error


def failed(code: int, details: str) -> VivadError:
    """The error for a status that came inside a message."""
    return _error(_CODE_NAMES.get(code, "UNKNOWN"), details)


def refused(failure: grpc.RpcError) -> VivadError:
    error = _error(failure.code().name, failure.details())
    if isinstance(error, BusyError):
        for entry in failure.trailing_metadata() or ():
            if entry.key == "grpc-retry-pushback-ms" and entry.value.isdigit():
                error.retry_after_s = int(entry.value) / 1000
    return error


def broken(failure: grpc.RpcError, outcome: str = "was not sent again") -> StreamBrokenError:
    code = failure.code().name
    error = StreamBrokenError(f"the stream broke ({code}: {failure.details()}), and {outcome}")
    error.code = code
    return error
