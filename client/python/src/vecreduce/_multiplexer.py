"""The Stream RPC: many calls on one stream, matched to their replies by id."""

import contextlib
import itertools
import queue
import threading
from concurrent.futures import Future, InvalidStateError, wait
from typing import Any, TypeVar

import grpc

from vecreduce._connection import Connection
from vecreduce._errors import Error, make_error
from vecreduce._plan import Call, build
from vecreduce._tensors import MAX_MESSAGE_BYTES
from vecreduce.v1 import reduction_pb2 as pb

R = TypeVar("R")

_FIELDS = {
    "Normalize": "normalize",
    "Reduce": "reduce",
    "ReduceByKey": "reduce_by_key",
    "ArgMax": "arg_max",
    "Similarity": "similarity",
}
_CODES = {code.value[0]: code for code in grpc.StatusCode}


class Multiplexer:
    """Thread-safe. Every future that `submit` returns is completed, however the stream ends."""

    def __init__(self, connection: Connection, max_in_flight: int) -> None:
        if max_in_flight < 1:
            raise ValueError(f"max_in_flight is {max_in_flight}; it must be at least 1")
        self._connection = connection
        self._ids = itertools.count(1)
        self._outgoing: queue.SimpleQueue[pb.StreamRequest | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._waiting: dict[int, tuple[Call[Any], Future[Any]]] = {}
        # The calls under way that have headers of their own, and so an RPC each.
        self._apart: dict[Future[Any], tuple[Call[Any], Any]] = {}
        self._ended: Error | None = None
        # The client's timeout is for one call, so it does not bound a stream.
        arguments = connection._arguments(float("inf"))
        self._rpc = connection._methods["Stream"](iter(self._outgoing.get, None), **arguments)
        self._reader = threading.Thread(target=self._read, name="vecreduce-stream", daemon=True)
        self._reader.start()

    def must_precede(self, call: Call[Any]) -> list[Future[Any]]:
        """What to wait for before `submit`, since the server orders only the calls on one RPC."""
        with self._lock:
            others = [(other, future) for future, (other, _) in self._apart.items()]
            if call.metadata:
                others += self._waiting.values()
        return [future for other, future in others if other.writes or call.writes]

    def submit(self, call: Call[R]) -> Future[R]:
        if call.timeout is not None:
            raise ValueError("a call on a stream has no timeout; set one where you wait for it")
        if call.metadata:
            return self._submit_apart(call)
        request = pb.StreamRequest(id=next(self._ids), max_reply_bytes=MAX_MESSAGE_BYTES)
        build(getattr(request, _FIELDS[call.method]), call.request, call.tensors)
        future: Future[R] = Future()
        with self._lock:
            if self._ended:
                raise make_error(self._ended.code, self._ended.message)
            self._waiting[request.id] = (call, future)
            self._outgoing.put(request)
        return future

    def close(self) -> None:
        """Takes no more calls, and waits for the replies to those made."""
        self._end(Error(grpc.StatusCode.CANCELLED, "the stream is closed"))
        self._reader.join()
        wait(self._apart.copy())

    def cancel(self) -> None:
        self._rpc.cancel()
        for _, rpc in self._apart.copy().values():
            rpc.cancel()

    def _submit_apart(self, call: Call[R]) -> Future[R]:
        connection = self._connection._carrying(call.metadata)
        request = build(type(call.request)(), call.request, call.tensors)
        future: Future[R] = Future()
        future.set_running_or_notify_cancel()

        def finish(rpc: Any) -> None:
            with self._lock:
                del self._apart[future]
            try:
                future.set_result(call.read(rpc.result(), self._connection))
            except grpc.RpcError as failure:
                future.set_exception(connection._error(failure))
            except grpc.FutureCancelledError:
                future.set_exception(Error(grpc.StatusCode.CANCELLED, "the stream was cancelled"))

        with self._lock:
            if self._ended:
                raise make_error(self._ended.code, self._ended.message)
            method = connection._methods[call.method]
            rpc = method.future(request, **connection._arguments(float("inf")))
            self._apart[future] = (call, rpc)
        rpc.add_done_callback(finish)
        return future

    def _end(self, reason: Error) -> None:
        with self._lock:
            self._ended = self._ended or reason
            self._outgoing.put(None)

    def _read(self) -> None:
        reason = make_error(grpc.StatusCode.UNAVAILABLE, "the server ended the stream")
        try:
            for reply in self._rpc:
                self._deliver(reply)
        except grpc.RpcError as failure:
            reason = self._connection._error(failure)
        finally:
            self._end(reason)
            with self._lock:
                waiting, self._waiting = self._waiting, {}
            for _, future in waiting.values():
                with contextlib.suppress(InvalidStateError):  # its caller cancelled it
                    future.set_exception(make_error(reason.code, reason.message))

    def _deliver(self, reply: pb.StreamResponse) -> None:
        with self._lock:
            call, future = self._waiting.pop(reply.id)
        if not future.set_running_or_notify_cancel():
            return
        if reply.HasField("error"):
            future.set_exception(make_error(_CODES[reply.error.code], reply.error.message))
        else:
            future.set_result(call.read(getattr(reply, _FIELDS[call.method]), self._connection))
