"""The two clients. They differ only in how they wait."""

import asyncio
import inspect
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager, closing, contextmanager
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

import grpc

from . import _calls as calls
from . import _proto as pb
from ._calls import Call
from ._connection import Connection
from ._interview import AsyncInterview, Interview
from ._results import Delta
from ._session import Session
from ._stream import promise

P = ParamSpec("P")
R = TypeVar("R")
Method = Callable[Concatenate[Connection, P], R]


def _like(plan: Callable[..., object]) -> Callable[[R], R]:
    """Gives a method the parameters and the docstring of its plan, for `help` and for mocks."""

    def describe(method: Any) -> Any:
        receiver = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
        method.__signature__ = inspect.Signature([receiver, *inspect.signature(plan).parameters.values()])
        method.__name__, method.__doc__ = plan.__name__, plan.__doc__
        return method

    return describe


def _unary(plan: Callable[P, Call[R]]) -> Method[P, R]:
    @_like(plan)
    def method(self: Connection, /, *args: P.args, **kwargs: P.kwargs) -> R:
        call, attempts = plan(*args, **kwargs), self._attempts()
        while True:
            rpc = self._attempt(call, attempts)
            try:
                return call.read(rpc.result())
            except grpc.RpcError as failure:
                time.sleep(attempts.delay_s(failure))
            finally:
                rpc.cancel()

    return method


def _async_unary(plan: Callable[P, Call[R]]) -> Method[P, Coroutine[Any, Any, R]]:
    @_like(plan)
    async def method(self: Connection, /, *args: P.args, **kwargs: P.kwargs) -> R:
        call, attempts = plan(*args, **kwargs), self._attempts()
        while True:
            rpc, done = self._attempt(call, attempts), promise()
            rpc.add_done_callback(done.set_result)
            try:
                await asyncio.wrap_future(done)
                return call.read(rpc.result())
            except grpc.RpcError as failure:
                await asyncio.sleep(attempts.delay_s(failure))
            finally:
                rpc.cancel()

    return method


def _piece(call: Call[R], reply: pb.GenerateStreamResponse) -> Delta | R:
    return call.read(reply.done) if reply.HasField("done") else Delta(reply.text, reply.reasoning)


def _streamed(plan: Callable[P, Call[R]]) -> Method[P, Generator[Delta | R, None, None]]:
    @_like(plan)
    def method(self: Connection, /, *args: P.args, **kwargs: P.kwargs) -> Generator[Delta | R, None, None]:
        call = plan(*args, **kwargs)
        with closing(self._pieces(call.request)) as stream:
            while reply := stream.receive():
                yield _piece(call, reply)

    return method


def _async_streamed(plan: Callable[P, Call[R]]) -> Method[P, AsyncGenerator[Delta | R, None]]:
    @_like(plan)
    async def method(self: Connection, /, *args: P.args, **kwargs: P.kwargs) -> AsyncGenerator[Delta | R, None]:
        call = plan(*args, **kwargs)
        with closing(self._pieces(call.request)) as stream:
            while reply := await stream.receive_async():
                yield _piece(call, reply)

    return method


def _live(plan: Callable[P, calls.Live]) -> Method[P, AbstractContextManager[Interview]]:
    @_like(plan)
    @contextmanager
    def method(self: Connection, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[Interview]:
        with closing(Session(self, live := plan(*args, **kwargs))) as session:
            yield Interview(session, session.receive(), live.request.start.options)

    return method


def _async_live(plan: Callable[P, calls.Live]) -> Method[P, AbstractAsyncContextManager[AsyncInterview]]:
    @_like(plan)
    @asynccontextmanager
    async def method(self: Connection, /, *args: P.args, **kwargs: P.kwargs) -> AsyncIterator[AsyncInterview]:
        with closing(Session(self, live := plan(*args, **kwargs))) as session:
            yield AsyncInterview(session, await session.receive_async(), live.request.start.options)

    return method


class Client(Connection):
    """A connection to a vivad server. Threads may share it."""

    transcribe = _unary(calls.transcribe)
    interview = _live(calls.interview)
    features = _unary(calls.features)
    embed = _unary(calls.embed)
    rank = _unary(calls.rank)
    generate = _unary(calls.generate)
    generate_stream = _streamed(calls.generate)
    status = _unary(calls.status)
    reload = _unary(calls.reload)

    def close(self) -> None:
        self._replicas.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AsyncClient(Connection):
    """`Client` for asyncio. It belongs to no one event loop, and cancelling a task cancels its call."""

    transcribe = _async_unary(calls.transcribe)
    interview = _async_live(calls.interview)
    features = _async_unary(calls.features)
    embed = _async_unary(calls.embed)
    rank = _async_unary(calls.rank)
    generate = _async_unary(calls.generate)
    generate_stream = _async_streamed(calls.generate)
    status = _async_unary(calls.status)
    reload = _async_unary(calls.reload)

    async def close(self) -> None:
        await asyncio.to_thread(self._replicas.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
