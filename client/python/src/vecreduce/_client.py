"""The blocking client."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from vecreduce import _calls, _transfers
from vecreduce._connection import Connection
from vecreduce._methods import documented_as
from vecreduce._multiplexer import Multiplexer
from vecreduce._plan import Call, exchange, settle

if TYPE_CHECKING:
    from typing import Self

P = ParamSpec("P")
R = TypeVar("R")


def _unary(describe: Callable[P, Call[R]]) -> Callable[Concatenate[Client, P], R]:
    def method(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._run(describe(*args, **kwargs))

    return documented_as(describe, method)


def _transfer(describe: Callable[P, _transfers.Transfer[R]]) -> Callable[Concatenate[Client, P], R]:
    def method(self: Client, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return describe(*args, **kwargs).run(self)

    return documented_as(describe, method)


def _streamed(describe: Callable[P, Call[R]]) -> Callable[Concatenate[Stream, P], Future[R]]:
    def method(self: Stream, /, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        return self._submit(describe(*args, **kwargs))

    return documented_as(describe, method)


class Client(Connection):
    """A connection to a server. Thread-safe: share one, and the server batches your calls."""

    normalize = _unary(_calls.normalize)
    reduce = _unary(_calls.reduce)
    reduce_by_key = _unary(_calls.reduce_by_key)
    argmax = arg_max = _unary(_calls.argmax)
    similarity = _unary(_calls.similarity)
    cluster = _unary(_calls.cluster)
    score_features = _unary(_calls.score_features)
    get_info = _unary(_calls.get_info)

    put = _transfer(_transfers.put)
    get = _transfer(_transfers.get)
    list = _unary(_calls.list_tensors)
    tensor = _unary(_calls.tensor)
    delete = _unary(_calls.delete)

    def stream(self, max_in_flight: int = 256) -> Stream:
        """Opens a stream, which carries many small calls at less cost for each."""
        return Stream(self, max_in_flight)

    def close(self) -> None:
        """Cancels the calls under way, and disconnects."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, call: Call[R]) -> R:
        deadline = self._deadline(call.timeout)
        self._admit(call.handles, call.writes, deadline)
        return self._follow(exchange(call, self), deadline)


class Stream:
    """Calls that return a Future at once, or as soon as fewer than `max_in_flight` are waiting.

    A call sees what earlier ones stored, and one that fails leaves the stream open. Calls are
    neither split nor retried. Futures' callbacks run on the thread that reads the replies, so they
    must not block.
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
        client, deadline = self._client, self._client._deadline(None)
        client._admit(call.handles, call.writes, deadline)
        call.tensors = client._follow(
            settle(call.tensors, call.matches, client, call.stored), deadline
        )
        self._room.acquire()
        try:
            future = self._calls.submit(call)
        except BaseException:
            self._room.release()
            raise
        future.add_done_callback(lambda _: self._room.release())
        return future
