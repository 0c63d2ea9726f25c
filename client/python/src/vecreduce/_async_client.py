"""The asyncio client.

It waits on grpcio's futures rather than using grpc.aio, whose channels belong to one event loop.
So a client can be made at import time, and shares its transfers and streams with the blocking one.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

import grpc

from vecreduce import _calls, _table_calls, _transfers
from vecreduce._connection import Connection, Metadata
from vecreduce._errors import Error
from vecreduce._methods import documented_as
from vecreduce._multiplexer import Multiplexer
from vecreduce._plan import Call, Steps, exchange, ready_for_stream
from vecreduce._table import AsyncTable
from vecreduce._transfers import Transfer

if TYPE_CHECKING:
    from typing import Self

P = ParamSpec("P")
R = TypeVar("R")


def _awaited(
    describe: Callable[P, Call[R]],
) -> Callable[Concatenate[AsyncClient | AsyncStream, P], Coroutine[Any, Any, R]]:
    async def method(self: AsyncClient | AsyncStream, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await self._run(describe(*args, **kwargs))

    return documented_as(describe, method)


def _transfer(
    describe: Callable[P, Transfer[R]],
) -> Callable[Concatenate[AsyncClient, P], Coroutine[Any, Any, R]]:
    async def method(self: AsyncClient, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await self._run(describe(*args, **kwargs))

    return documented_as(describe, method)


class AsyncClient(Connection):
    """`Client` with coroutines. Cancelling one cancels its call on the server."""

    normalize = _awaited(_calls.normalize)
    reduce = _awaited(_calls.reduce)
    reduce_by_key = _awaited(_calls.reduce_by_key)
    argmax = arg_max = _awaited(_calls.argmax)
    similarity = _awaited(_calls.similarity)
    cluster = _awaited(_calls.cluster)
    score_features = _awaited(_calls.score_features)
    get_info = _awaited(_calls.get_info)

    put = _transfer(_transfers.put)
    get = _transfer(_transfers.get)
    list = _awaited(_calls.list_tensors)
    tensor = _awaited(_calls.tensor)
    delete = _awaited(_calls.delete)

    tables = _awaited(_table_calls.tables)

    def table(self, name: str) -> AsyncTable:
        """A handle on the table of this name, which its first upsert makes."""
        return AsyncTable(self, name)

    def stream(self, max_in_flight: int = 256, *, metadata: Metadata = None) -> AsyncStream:
        """Opens a stream, which carries many small calls at less cost for each."""
        return AsyncStream(self._carrying(metadata), max_in_flight)

    async def close(self) -> None:
        """Cancels the calls under way, and disconnects."""
        await asyncio.to_thread(self._close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _run(self, call: Call[R] | Transfer[R]) -> R:
        if isinstance(call, Call):
            return await self._carrying(call.metadata)._await_steps(call, exchange(call, self))
        try:
            return await asyncio.to_thread(call.run, self)
        finally:
            call.cancel()

    async def _await_steps(self, call: Call[Any], steps: Steps[R]) -> R:
        deadline = self._deadline(call.timeout)
        if self._must_admit(handles := call.handles, call.effect):
            await asyncio.to_thread(self._admit, handles, call.effect, deadline)
        try:
            step = next(steps)
            while True:
                try:
                    reply = await self._await_reply(*step, deadline)
                except Error as error:
                    step = steps.throw(error)
                else:
                    del step  # its memory can then hold the result
                    step = steps.send(reply)
        except StopIteration as finished:
            result: R = finished.value
            return result

    async def _await_reply(self, method: str, request: Any, deadline: float) -> Any:
        attempts = 0
        while True:
            attempts += 1
            try:
                start, arguments = self._methods[method], self._arguments(deadline)
                if isinstance(start, grpc.UnaryStreamMultiCallable):
                    return await _replies_of(start(request, **arguments))
                return await _reply_of(start.future(request, **arguments))
            except grpc.RpcError as failure:
                delay = self._retry_delay(failure, attempts, deadline)
            await asyncio.sleep(delay)


async def _reply_of(rpc: grpc.Future[Any]) -> Any:
    loop = asyncio.get_running_loop()
    ended = asyncio.Event()

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody waits
            loop.call_soon_threadsafe(ended.set)

    rpc.add_done_callback(wake)
    try:
        await ended.wait()
    except asyncio.CancelledError:
        rpc.cancel()
        raise
    return rpc.result()


async def _replies_of(rpc: Any) -> list[Any]:
    try:
        return await asyncio.to_thread(lambda: list(rpc))
    finally:
        rpc.cancel()


class AsyncStream:
    """`Stream` with coroutines. Run many at once, as with `asyncio.gather`."""

    normalize = _awaited(_calls.normalize)
    reduce = _awaited(_calls.reduce)
    reduce_by_key = _awaited(_calls.reduce_by_key)
    argmax = arg_max = _awaited(_calls.argmax)
    similarity = _awaited(_calls.similarity)

    def __init__(self, client: AsyncClient, max_in_flight: int) -> None:
        self._client = client
        self._turn = asyncio.Lock()  # keeps calls in order while one waits for a look-up
        self._calls = Multiplexer(client, max_in_flight)
        self._room = asyncio.Semaphore(max_in_flight)

    async def close(self) -> None:
        """Waits for the replies to all calls sent."""
        await asyncio.to_thread(self._calls.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, failed: type[BaseException] | None, *rest: object) -> None:
        if failed:
            self._calls.cancel()
        await self.close()

    async def _run(self, call: Call[R]) -> R:
        async with self._room:
            async with self._turn:
                client = self._client._carrying(call.metadata)
                call = await client._await_steps(call, ready_for_stream(call, client))
                if earlier := self._calls.must_precede(call):
                    await asyncio.to_thread(concurrent.futures.wait, earlier)
                future = self._calls.submit(call)
            return await asyncio.wrap_future(future)
