"""Uploads and downloads. They block, and the asyncio client gives each a thread."""

import abc
import dataclasses
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar, cast

import grpc
import numpy as np
from numpy.typing import DTypeLike

from vecreduce import _columns, _wire
from vecreduce._arguments import filled
from vecreduce._arrays import Array, convert, parse_dtype, rounded_integers, widen
from vecreduce._connection import Connection, Metadata
from vecreduce._errors import Error, not_found
from vecreduce._fetching import blocks_of, get_request
from vecreduce._inputs import Local
from vecreduce._labels import Match, align, column_names, find_order, is_numbered, labels_along
from vecreduce._plan import Writes, look_up, settle
from vecreduce._tensors import (
    Column,
    Operand,
    Resident,
    Seconds,
    TensorLike,
    as_of,
    as_operand,
    as_read_for,
    encode,
    encode_duration,
    from_info,
    handles,
    is_unchecked,
    new_write_id,
)
from vecreduce.v1 import table_pb2
from vecreduce.v1 import tensor_pb2 as pb

R = TypeVar("R")

BLOCK_BYTES = 2 << 20

_COLUMNS = Match("rows", 1, "the tensor", 1, spare=False)


class Transfer(abc.ABC, Generic[R]):
    def __init__(self, timeout: float | None, metadata: Metadata) -> None:
        self._timeout = timeout
        self._metadata = metadata
        self._cancelled = threading.Event()
        self._rpc: Any = None

    def run(self, connection: Connection) -> R:
        connection = connection._carrying(self._metadata)
        deadline = connection._deadline(self._timeout)
        self._prepare(connection, deadline)
        attempts = 0
        while not self._cancelled.is_set():
            attempts += 1
            try:
                return self._attempt(connection, deadline)
            except grpc.RpcError as failure:
                if not self._adapt(failure):
                    self._cancelled.wait(connection._retry_delay(failure, attempts, deadline))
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
    def _prepare(self, connection: Connection, deadline: float) -> None: ...

    @abc.abstractmethod
    def _attempt(self, connection: Connection, deadline: float) -> R: ...

    def _adapt(self, failure: grpc.RpcError) -> bool:
        """Whether something was changed so that the next attempt avoids `failure`."""
        return False


class Upload(Transfer[R]):
    """A stream of blocks, which the server applies together when it ends cleanly."""

    def __init__(self, method: str, timeout: float | None, metadata: Metadata) -> None:
        super().__init__(timeout, metadata)
        self._method = method
        self._block_bytes = BLOCK_BYTES
        # Whether this attempt has sent a block of several rows.
        self._divisible = False
        self._failure: Exception | None = None

    @abc.abstractmethod
    def _messages(self, connection: Connection, deadline: float) -> Iterator[bytes]: ...

    @abc.abstractmethod
    def _result(self, reply: Any, connection: Connection) -> R: ...

    def _attempt(self, connection: Connection, deadline: float) -> R:
        def messages() -> Iterator[bytes]:
            try:
                yield from _made_ahead(self._messages(connection, deadline))
            except Exception as failure:
                self._failure = failure
                raise  # gRPC cancels the call, where a clean end would commit the blocks so far

        self._divisible = False
        method = connection._methods[self._method]
        rpc = method.future(messages(), **connection._arguments(deadline))
        try:
            return self._result(self._started(rpc).result(), connection)
        except (grpc.RpcError, grpc.FutureCancelledError):
            if failure := self._failure:
                self._failure = None
                raise failure from None
            raise

    def _adapt(self, failure: grpc.RpcError) -> bool:
        if not self._divisible or "larger than max" not in (failure.details() or ""):
            return False
        self._block_bytes //= 2
        return True


def _made_ahead(messages: Iterator[bytes]) -> Iterator[bytes]:
    """Once they prove large, makes each on another thread while gRPC sends the one before."""
    for first in messages:
        yield first
        if len(first) > BLOCK_BYTES // 2:
            break
    else:
        return
    wanted = queue.SimpleQueue[bool]()
    made = queue.SimpleQueue[bytes | BaseException | None]()

    def make() -> None:
        while wanted.get():
            try:
                made.put(next(messages, None))
            except BaseException as failure:
                made.put(failure)

    threading.Thread(target=make, name="vecreduce-upload", daemon=True).start()
    try:
        wanted.put(True)
        while isinstance(message := made.get(), bytes):
            wanted.put(True)
            yield message
    finally:
        wanted.put(False)
    if message is not None:
        raise message


class _Put(Upload[Resident]):
    def __init__(
        self,
        first: pb.PutRequest,
        target: Resident,
        rows: Operand,
        dtype: np.dtype[Any] | None,
        timeout: float | None,
        metadata: Metadata,
    ) -> None:
        """With `at_rows`, `target` is the view of those rows."""
        super().__init__("Put", timeout, metadata)
        self._first = first
        self._target = target
        self._rows = rows
        self._dtype = dtype
        # That of the tensor, where the server will convert the rows to it.
        self._joined_dtype: np.dtype[Any] | None = None
        # Where `rows` are on another server: the way to it, and the order for their columns.
        self._source: Connection | None = None
        self._order: list[int] | None = None

    def _prepare(self, connection: Connection, deadline: float) -> None:
        rows, target = self._rows, self._target
        if isinstance(rows, Resident):
            if rows._origin and not connection._is_here(rows, deadline):
                self._source = rows._origin.connection
            source = self._source or connection
            source._admit(list(handles([rows])), None, deadline)
            if self._dtype is not None and not self._source:
                raise ValueError("dtype converts rows that are sent, but these are on the server")
            rows = _described(rows, source, deadline, [] if self._source else [target.name])
        elif isinstance(rows, Column):  # the server copies only tensors
            source = (rows._origin and rows._origin.connection) or connection
            source = connection if connection._is_here(rows, deadline) else source
            source._admit([rows], None, deadline)
            values = _columns.of_replies(
                source._send("GetRows", _column_request(rows), deadline), rows.name
            )
            rows = as_operand(values.data, "rows")
        first = self._first
        fleeting = first.HasField("ttl") or (first.HasField("persist") and not first.persist)
        connection._admit(list(handles([target])), Writes(fleeting), deadline)

        names = labels_along(rows, 1)
        amends = self._first.append or target._rows is not None
        floats = isinstance(rows, Local) and rows.array.dtype.kind not in "iu"
        if amends and (names is not None or not floats or is_unchecked(target)):
            present = connection._follow(look_up([target], connection), deadline)
            undescribed = dataclasses.replace(target, dtype=None, columns=None)
            target = self._target = cast(Resident, as_of(undescribed, present))
            if self._source:
                self._order = find_order(names, target.columns, _COLUMNS)
            else:
                rows = align({"rows": rows, _COLUMNS.lead: target}, [_COLUMNS])["rows"]
            if names is not None:
                names = target.columns or names  # the server checks that they are still these
            self._joined_dtype = parse_dtype(target.dtype) if target.dtype else None
        self._first.columns.extend(column_names(names))
        if target._rows is not None:
            encode(target._rows, self._first.at_rows)
        self._rows = rows

    def _result(self, reply: pb.PutResponse, connection: Connection) -> Resident:
        return from_info(reply.info, connection)

    def _messages(self, connection: Connection, deadline: float) -> Iterator[bytes]:
        # Alone, so that `at_rows` does not count against the size of a block.
        yield self._first.SerializeToString()
        for block in self._blocks(connection, deadline):
            message = pb.PutRequest()
            if isinstance(block, Local) and not block.array.flags.fnc:
                yield b"".join(_wire.field(message.ROWS_FIELD_NUMBER, _wire.tensor(block.array)))
            else:
                encode(block, message.rows)
                yield message.SerializeToString()

    def _blocks(self, connection: Connection, deadline: float) -> Iterator[Operand]:
        if isinstance(self._rows, Local):
            arrays = iter([self._rows.array])
        elif self._source and isinstance(self._rows, Resident):
            arrays = _download(self._rows, self._source, deadline, lambda rpc: rpc)
        else:
            yield self._rows
            return
        done = 0
        for array in arrays:
            step = max(self._block_bytes // array[:1].nbytes if array.size else len(array), 1)
            for begin in range(0, max(len(array), 1), step):
                block = array[begin : begin + step]
                self._divisible = self._divisible or (len(block) > 1 and block.size > 0)
                if self._order is not None:
                    block = block[:, self._order]
                yield Local(self._converted(block))
                done += len(block)
                if connection._progress:
                    connection._progress(done, _row_count(self._rows))

    def _converted(self, block: Array) -> Array:
        if self._dtype is not None:
            block = convert(block, self._dtype, "rows")
        joined = self._joined_dtype
        if joined is not None and len(lost := rounded_integers(block, joined)):
            raise ValueError(
                f"rows has {lost[0]}, which would be rounded since {self._target.name!r} is "
                f"{self._target.dtype}; pass dtype={self._target.dtype!r} to allow that"
            )
        return block


class _Download(Transfer[Array]):
    def __init__(self, tensor: Resident, timeout: float | None, metadata: Metadata) -> None:
        super().__init__(timeout, metadata)
        self._tensor = tensor

    def _prepare(self, connection: Connection, deadline: float) -> None:
        connection._admit(list(handles([self._tensor])), None, deadline)
        connection._follow(settle({"tensor": self._tensor}, (), connection), deadline)

    def _attempt(self, connection: Connection, deadline: float) -> Array:
        data, count = bytearray(), 0
        for block in _download(self._tensor, connection, deadline, self._started):
            data += block.ravel().view(np.uint8).data
            count += len(block)
            if connection._progress:
                connection._progress(count, _row_count(self._tensor))
        return widen(np.ndarray((count, *block.shape[1:]), block.dtype, data))


class _ColumnDownload(Transfer[Array]):
    def __init__(self, column: Column, timeout: float | None, metadata: Metadata) -> None:
        super().__init__(timeout, metadata)
        self._column = column

    def _prepare(self, connection: Connection, deadline: float) -> None:
        connection._admit([self._column], None, deadline)

    def _attempt(self, connection: Connection, deadline: float) -> Array:
        request, arguments = _column_request(self._column), connection._arguments(deadline)
        replies = self._started(connection._methods["GetRows"](request, **arguments))
        return _columns.to_array(_columns.of_replies(replies, self._column.name))


def _column_request(column: Column) -> table_pb2.GetRowsRequest:
    present = table_pb2.Condition(column=column.name, exists=True)
    return table_pb2.GetRowsRequest(
        table=column.table, where=present, columns=[column.name], raw=True
    )


def _row_count(operand: Operand) -> int | None:
    return operand.shape[0] if operand.shape else None


def _described(
    tensor: Resident, connection: Connection, deadline: float, written: Sequence[str]
) -> Operand:
    present = connection._follow(look_up([tensor], connection), deadline)
    if tensor.name not in present:
        raise not_found(tensor.name)
    return as_read_for(tensor, present, written)


def _download(
    tensor: Resident, connection: Connection, deadline: float, started: Callable[[Any], Any]
) -> Iterator[Array]:
    """At least one block of rows, in the stored dtype. All are of one version."""
    rpc = connection._methods["Get"](get_request(tensor), **connection._arguments(deadline))
    return blocks_of(tensor, started(rpc))


def put(
    name: Resident | str,
    rows: TensorLike,
    *,
    dtype: DTypeLike | None = None,
    columns: Sequence[str] | None = None,
    append: bool = False,
    at_rows: TensorLike | None = None,
    if_rows: int | None = None,
    persist: bool | None = None,
    ttl: Seconds | None = None,
    timeout: float | None = None,
    metadata: Metadata = None,
) -> Transfer[Resident]:
    """Uploads `rows` of any size, wholly or not at all, and returns a handle on the tensor.

    `rows` may be a handle, from this client or another, whose tensor is then copied.

    Args:
        dtype: Convert on the way, block by block: "float16" or "bfloat16", say. Without it,
            integers are not rounded to join a tensor of floats, but refused.
        columns: Names for the columns of an array. A frame brings its own.
        append: Add to the tensor's end instead of replacing it. Given a name, this creates the
            tensor if need be. Given a handle, it fails if that tensor is gone or was replaced.
        at_rows: Overwrite these rows instead.
        if_rows: Fail unless the tensor has this many rows now.
        persist: Whether the tensor outlives a restart. By default it does, unless it has a `ttl`
            or the server keeps no data folder.
        ttl: Drop the tensor this many seconds after its last use.
    """
    target = Resident(name) if isinstance(name, str) else name
    if not isinstance(target, Resident):
        raise TypeError(f"put writes a tensor, not {target!r:.60}; a table has upsert and update")
    if target._rows is not None or target._reshaped:
        raise ValueError("put cannot write through a view; pass the tensor, with at_rows")
    first = pb.PutRequest(name=target.name, write_id=new_write_id())
    if isinstance(name, Resident) and (append or at_rows is not None):
        first.if_exists = True
        first.if_not_replaced_since = name.version or 0
    filled(first, append=append, if_rows=if_rows, persist=persist)
    if ttl is not None:
        encode_duration(ttl, first.ttl)
    operand = as_operand(rows, "rows")
    if columns is not None:
        operand = _named(operand, columns)
    if at_rows is not None:
        places = as_operand(at_rows, "at_rows")
        if not (isinstance(places, Local) and places.boolean):
            match = Match("at_rows", 0, "rows", 0)
            places = align({"at_rows": places, "rows": operand}, [match])["at_rows"]
        target = target.take(places)  # type: ignore[arg-type]
    parsed = None if dtype is None else parse_dtype(dtype)
    return _Put(first, target, operand, parsed, timeout, metadata)


def _named(rows: Operand, columns: Sequence[str]) -> Local:
    if not isinstance(rows, Local) or not is_numbered(labels_along(rows, 1) or ()):
        raise ValueError("columns names the columns of an array, but rows brings its own")
    if isinstance(columns, str) or rows.shape[1:] != (len(columns),):
        raise ValueError(f"columns must have a name for each column of rows, shaped {rows.shape}")
    return Local(rows.array, (labels_along(rows, 0), tuple(map(str, columns))))


def get(
    tensor: Resident | Column | str,
    *,
    take: TensorLike | None = None,
    timeout: float | None = None,
    metadata: Metadata = None,
) -> Transfer[Array]:
    """Downloads a resident tensor, a view or a table's column, or with `take` only those rows."""
    handle = Resident(tensor) if isinstance(tensor, str) else tensor
    if isinstance(handle, Column):
        if take is not None:
            raise ValueError("take numbers the rows of a tensor; a table's get has ids and where")
        return _ColumnDownload(handle, timeout, metadata)
    return _Download(handle if take is None else handle.take(take), timeout, metadata)
