"""The blocking client."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from vecreduce import _calls, _table_calls, _transfers
from vecreduce._connection import Connection, Metadata
from vecreduce._methods import documented_as
from vecreduce._multiplexer import Multiplexer
from vecreduce._plan import Call, exchange, ready_for_stream
from vecreduce._table import Table
from vecreduce._transfers import Transfer

if TYPE_CHECKING:
    from typing import Self

P = ParamSpec("P")
R = TypeVar("R")


def _blocking(describe: Callable[P, Call[R] | Transfer[R]]) -> Callable[Concatenate[Client, P], R]:
    def method(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._run(describe(*args, **kwargs))

    return documented_as(describe, method)


def _streamed(describe: Callable[P, Call[R]]) -> Callable[Concatenate[Stream, P], Future[R]]:
    def method(self: Stream, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        return self._submit(describe(*args, **kwargs))

    return documented_as(describe, method)


class Client(Connection):
    """A connection to a server. Thread-safe: share one, and the server batches your calls."""

    normalize = _blocking(_calls.normalize)
    reduce = _blocking(_calls.reduce)
    reduce_by_key = _blocking(_calls.reduce_by_key)
    argmax = arg_max = _blocking(_calls.argmax)
    similarity = _blocking(_calls.similarity)
    cluster = _blocking(_calls.cluster)
    score_features = _blocking(_calls.score_features)
    get_info = _blocking(_calls.get_info)

    put = _blocking(_transfers.put)
    get = _blocking(_transfers.get)
    list = _blocking(_calls.list_tensors)
    tensor = _blocking(_calls.tensor)
    delete = _blocking(_calls.delete)

    tables = _blocking(_table_calls.tables)

    def table(self, name: str) -> Table:
        """A handle on the table of this name, which its first upsert makes."""
        return Table(self, name)

    def stream(self, max_in_flight: int = 256, *, metadata: Metadata = None) -> Stream:
        """Opens a stream, which carries many small calls at less cost for each."""
        return Stream(self._carrying(metadata), max_in_flight)

    def close(self) -> None:
        """Cancels the calls under way, and disconnects."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, call: Call[R] | Transfer[R]) -> R:
        if isinstance(call, Transfer):
            return call.run(self)
        client, deadline = self._carrying(call.metadata), self._deadline(call.timeout)
        client._admit(call.handles, call.effect, deadline)
        return client._follow(exchange(call, self), deadline)


class Stream:
    """Calls that return a Future at once, or as soon as fewer than `max_in_flight` are waiting.

    A call sees what earlier ones stored, and one that fails leaves the stream open. Calls are
    neither split nor retried. Futures' callbacks run on the thread that reads the replies, so they
    must not block. A stream's headers are fixed when it opens, so a call with `metadata` of its own
    travels as an RPC of its own, in its turn.
    """

    normalize = _streamed(_calls.normalize)
    reduce = _streamed(_calls.reduce)
    reduce_by_key = _streamed(_calls.reduce_by_key)
    argmax = arg_max = _streamed(_calls.argmax)
    similarity = _streamed(_calls.similarity)

    def __init__(self, client: Client, max_in_flight: int) -> None:
        self._client = client
        self._calls = Multiplexer(client, max_in_flight)
        self._room = threading.Semaphore(max_in_flight)

    def close(self) -> None:
        """Waits for the replies to all calls made."""
        self._calls.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failed: type[BaseException] | None, *rest: object) -> None:
        if failed:
            self._calls.cancel()
        self.close()

    def _submit(self, call: Call[R]) -> Future[R]:
        client, deadline = self._client._carrying(call.metadata), self._client._deadline(None)
        client._admit(call.handles, call.effect, deadline)
        call = client._follow(ready_for_stream(call, client), deadline)
        if earlier := self._calls.must_precede(call):
            wait(earlier)
        self._room.acquire()
        try:
            future = self._calls.submit(call)
        except BaseException:
            self._room.release()
            raise
        future.add_done_callback(lambda _: self._room.release())
        return future


def check_client(client: object) -> None:
    """For the adapters, which are often handed an address or an AsyncClient."""
    if not isinstance(client, Client):
        raise TypeError(
            f"client is of type {type(client).__name__}; "
            'pass vecreduce.Client("HOST:PORT") or vecreduce.local()'
        )
