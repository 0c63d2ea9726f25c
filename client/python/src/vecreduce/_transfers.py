"""Uploads and downloads. They block, and the asyncio client gives each a thread."""

import abc
import itertools
import threading
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

import grpc
import numpy as np
from numpy.typing import DTypeLike

from vecreduce._arrays import Array, convert, parse_dtype
from vecreduce._connection import Connection
from vecreduce._errors import Error
from vecreduce._tensors import (
    Operand,
    Resident,
    Seconds,
    TensorLike,
    as_operand,
    as_rows,
    encode,
    encode_duration,
    from_bytes,
    from_info,
)
from vecreduce.v1 import tensor_pb2 as pb

R = TypeVar("R")

BLOCK_BYTES = 2 << 20


class Transfer(abc.ABC, Generic[R]):
    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._cancelled = threading.Event()
        self._rpc: Any = None
        self._repeatable = True

    def run(self, connection: Connection) -> R:
        deadline = connection._deadline(self._timeout)
        attempts = 0
        while not self._cancelled.is_set():
            attempts += 1
            try:
                return self._attempt(connection, deadline)
            except grpc.RpcError as failure:
                if not self._adapt(failure):
                    self._cancelled.wait(
                        connection._retry_delay(
                            failure, attempts, deadline, repeatable=self._repeatable
                        )
                    )
            finally:
                # After Ctrl-C, gRPC's own thread would carry an upload on to its commit.
                if self._rpc:
                    self._rpc.cancel()
        raise Error(grpc.StatusCode.CANCELLED, "the transfer was cancelled")

    def cancel(self) -> None:
        """Ends `run` from another thread."""
        self._cancelled.set()
        if self._rpc:
            self._rpc.cancel()

    def _started(self, rpc: Any) -> Any:
        self._rpc = rpc
        if self._cancelled.is_set():
            rpc.cancel()
        return rpc

    @abc.abstractmethod
    def _attempt(self, connection: Connection, deadline: float) -> R: ...

    def _adapt(self, failure: grpc.RpcError) -> bool:
        """Whether something was changed so that the next attempt avoids `failure`."""
        return False


class _Upload(Transfer[Resident]):
    def __init__(
        self,
        first: pb.PutRequest,
        rows: Operand,
        dtype: np.dtype[Any] | None,
        timeout: float | None,
    ) -> None:
        super().__init__(timeout)
        self._first = first
        self._rows = rows
        self._dtype = dtype
        self._block_rows = 1
        if isinstance(rows, np.ndarray):
            self._block_rows = min(len(rows), BLOCK_BYTES // max(rows[:1].nbytes, 1)) or 1
        self._failure: Exception | None = None

    def _attempt(self, connection: Connection, deadline: float) -> Resident:
        self._repeatable = True  # an upload that never reached its end changed nothing
        put = connection._methods["Put"]
        rpc = put.future(self._messages(connection), **connection._arguments(deadline))
        try:
            return from_info(self._started(rpc).result().info)
        except grpc.RpcError:
            if self._failure:
                raise self._failure from None
            raise

    def _adapt(self, failure: grpc.RpcError) -> bool:
        if self._block_rows == 1 or "larger than max" not in (failure.details() or ""):
            return False
        self._block_rows //= 2
        return True

    def _messages(self, connection: Connection) -> Iterator[pb.PutRequest]:
        try:
            # Alone, so that `at_rows` does not count against the size of a block.
            yield self._first
            for block in self._blocks(connection):
                message = pb.PutRequest()
                encode(block, message.rows)
                yield message
        except Exception as failure:
            self._failure = failure
            raise  # gRPC cancels the call, where a clean end would commit the blocks so far
        self._repeatable = not self._first.append or self._first.HasField("if_rows")

    def _blocks(self, connection: Connection) -> Iterator[Operand]:
        rows, step = self._rows, self._block_rows
        if isinstance(rows, Resident):
            yield rows
            return
        for begin in range(0, max(len(rows), 1), step):
            block = rows[begin : begin + step]
            yield block if self._dtype is None else convert(block, self._dtype, "rows")
            if connection._progress:
                connection._progress(begin + len(block), len(rows))


class _Download(Transfer[Array]):
    def __init__(self, tensor: Resident, timeout: float | None) -> None:
        super().__init__(timeout)
        self._tensor = tensor

    def _attempt(self, connection: Connection, deadline: float) -> Array:
        tensor = self._tensor
        request = pb.GetRequest(name=tensor.name, raw=True)
        if tensor._rows is not None:
            encode(tensor._rows, request.take)
        expected = tensor.shape[0] if tensor.shape and not tensor._reshaped else None
        get = connection._methods["Get"]
        replies = self._started(get(request, **connection._arguments(deadline)))
        first = next(replies)
        data, count = bytearray(), 0
        for reply in itertools.chain([first], replies):
            data += reply.rows.data
            count += reply.rows.shape[0]
            if connection._progress:
                connection._progress(count, expected)
        array = from_bytes(data, first.rows.dtype, [count, *first.rows.shape[1:]])
        if not tensor._reshaped:
            return array
        return array.ravel().reshape(tensor.shape, order="F" if tensor._column_major else "C")


def put(
    name: Resident | str,
    rows: TensorLike,
    *,
    dtype: DTypeLike | None = None,
    append: bool = False,
    at_rows: TensorLike | None = None,
    if_rows: int | None = None,
    persist: bool = False,
    ttl: Seconds | None = None,
    timeout: float | None = None,
) -> Transfer[Resident]:
    """Uploads `rows` of any size, wholly or not at all, and returns a handle on the tensor.

    Args:
        dtype: Convert on the way, block by block: "float16" or "bfloat16", say.
        append: Add to the tensor's end instead of replacing it.
        at_rows: Overwrite these rows instead.
        if_rows: Fail unless the tensor has this many rows now. It makes an append safe to retry.
        persist: Return only once the tensor is on the server's disk.
        ttl: Drop the tensor this many seconds after its last use.
    """
    if isinstance(name, Resident):
        if name._rows is not None or name._reshaped:
            raise ValueError("put cannot write through a view; pass the tensor, with at_rows")
        name = name.name
    first = pb.PutRequest(name=name, append=append, if_rows=if_rows, persist=persist)
    if at_rows is not None:
        encode(as_rows(at_rows, "at_rows"), first.at_rows)
    if ttl is not None:
        encode_duration(ttl, first.ttl)
    operand = as_operand(rows, "rows")
    if dtype is not None and isinstance(operand, Resident):
        raise ValueError("dtype converts rows that are sent, but these are on the server")
    return _Upload(first, operand, None if dtype is None else parse_dtype(dtype), timeout)


def get(
    tensor: Resident | str, *, take: TensorLike | None = None, timeout: float | None = None
) -> Transfer[Array]:
    """Downloads a resident tensor or a view of one, or with `take` only those rows."""
    handle = Resident(tensor) if isinstance(tensor, str) else tensor
    return _Download(handle if take is None else handle.take(take), timeout)
