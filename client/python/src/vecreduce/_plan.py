"""A call as data: which requests to send, and how their replies make the result.

Nothing here does I/O, so the blocking client, the asyncio client and streams share all of it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, NoReturn, TypeAlias, TypeVar

import grpc
import numpy as np

from vecreduce._errors import AbortedError, Error, ResourceExhaustedError, is_too_large
from vecreduce._fetching import split_fetched, with_tables_pinned
from vecreduce._labels import Match, align, depends_on_server
from vecreduce._splitting import PIECE_BYTES, Split, sent_bytes
from vecreduce._tensors import (
    MAX_MESSAGE_BYTES,
    Column,
    Handle,
    Operand,
    Resident,
    as_of,
    as_read_for,
    encode,
    from_info,
    handles,
    is_unchecked,
)
from vecreduce.v1 import table_pb2, tensor_pb2

if TYPE_CHECKING:
    from vecreduce._connection import Connection, Metadata

R = TypeVar("R")

Progress: TypeAlias = Callable[[int, int | None], object]
"""Called with the rows done so far, and the rows in all where that is known."""

Steps: TypeAlias = Generator[tuple[str, Any], Any, R]
"""Yields each method and request, and is sent the reply or thrown the Error. Returns a result.

A reply that is a stream comes as a list.
"""

# How often a call in pieces starts, if a tensor changes under it each time.
_STARTS = 3
_USE_PUT = "; upload the large input with put, and pass its name"


class Writes(NamedTuple):
    """What tells whether a write reaches all servers that share a database, or only one."""

    # Whether it asks not to be durable.
    fleeting: bool = False
    # Names of results, each of which is durable only if it replaces a tensor that is.
    stored: Sequence[str] = ()


@dataclasses.dataclass
class Call(Generic[R]):
    method: str
    request: Any  # without its tensors
    read: Callable[[Any, Connection], R]
    # By their path in the request, such as "along.offsets" or "key_columns.0".
    tensors: Mapping[str, Operand] = dataclasses.field(default_factory=dict)
    matches: Sequence[Match] = ()
    split: Callable[[Any, Mapping[str, Operand]], Split | None] | None = None
    # What to make of the result if its values are a column of timestamps, and so microseconds.
    as_times: Callable[[R], R] | None = None
    # What it is about, where that is none of `tensors`.
    subject: Handle | None = None
    writes: bool = False
    timeout: float | None = None
    metadata: Metadata = None

    @property
    def stored(self) -> list[str]:
        """The names under which it stores results."""
        return list(self.request.output.store.values()) if self.writes and self.tensors else []

    @property
    def effect(self) -> Writes | None:
        if not self.writes:
            return None
        return Writes(bool(self.stored) and self.request.output.HasField("ttl"), self.stored)

    @property
    def handles(self) -> list[Handle]:
        operands = [self.subject, *self.tensors.values()]
        return [*handles(operands), *(each for each in operands if isinstance(each, Column))]


def build(message: Any, request: Any, tensors: Mapping[str, Operand]) -> Any:
    """Fills `message` with `request` and its tensors."""
    if (size := sent_bytes(tensors)) > MAX_MESSAGE_BYTES:
        raise ResourceExhaustedError(
            grpc.StatusCode.RESOURCE_EXHAUSTED,
            f"the call has {size} bytes, and a message holds 2 GiB at most{_USE_PUT}",
        )
    message.CopyFrom(request)
    for path, operand in tensors.items():
        tensor = message
        for field in path.split("."):
            tensor = tensor.add() if field.isdecimal() else getattr(tensor, field)
        encode(operand, tensor)
    return message


def look_up(operands: Iterable[Operand], connection: Connection) -> Steps[dict[str, Resident]]:
    """The resident tensors behind `operands` as they are now, leaving out any that are gone."""
    if not (names := {handle.name for handle in handles(operands)}):
        return {}
    reply = yield "List", tensor_pb2.ListRequest(names=names)
    return {info.name: from_info(info, connection) for info in reply.tensors}


def settle(
    tensors: Mapping[str, Operand],
    matches: Sequence[Match],
    connection: Connection,
    written: Sequence[str] = (),
) -> Steps[Mapping[str, Operand]]:
    """`tensors` checked and aligned. The server is asked only about masks and column names."""
    if any(map(is_unchecked, handles(tensors.values()))) or depends_on_server(tensors, matches):
        present = yield from look_up(tensors.values(), connection)
        tensors = {field: as_read_for(t, present, written) for field, t in tensors.items()}
    return align(tensors, matches)


def reading_times(call: Call[R], connection: Connection) -> Steps[Call[R]]:
    """The call, giving times for times. Only the table's description tells them from integers."""
    values, as_times = call.tensors.get("input", call.tensors.get("values")), call.as_times
    if not (as_times and isinstance(values, Column)):
        return call
    reply = yield "ListTables", table_pb2.ListTablesRequest(names=[values.table])
    types = {column.name: column.type for table in reply.tables for column in table.columns}
    if types.get(values.name) != table_pb2.COLUMN_TYPE_TIMESTAMP:
        return call
    return dataclasses.replace(call, read=lambda *reply: as_times(call.read(*reply)))


def ready_for_stream(call: Call[R], connection: Connection) -> Steps[Call[R]]:
    call.tensors = yield from settle(call.tensors, call.matches, connection, call.stored)
    return (yield from reading_times(call, connection))


def exchange(call: Call[R], connection: Connection) -> Steps[R]:
    """The call whole if it fits, and else in pieces that see one version of each tensor."""
    call = yield from reading_times(call, connection)
    tensors = call.tensors
    if len(tensors) > 1 or call.handles:
        tensors = yield from settle(tensors, call.matches, connection, call.stored)
    # Groups are split only when they must be, since that takes a sort here.
    large = call.method != "ReduceByKey" and sent_bytes(tensors) > PIECE_BYTES
    split = call.split(call.request, tensors) if call.split and large else None
    refusal = None
    if not split or split.step >= split.total_cost:
        try:
            result = call.read((yield _step(call, call.request, tensors)), connection)
        except ResourceExhaustedError as error:
            if not (call.split and is_too_large(error)):
                _give_up(error)
            refusal = error
        else:
            stores = bool(call.stored)
            return (yield from _with_stored_described(result, connection)) if stores else result
    for _ in range(_STARTS):
        try:
            return (yield from _in_pieces(call, refusal, connection))
        except AbortedError as error:
            cause = error
    raise AbortedError(
        cause.code,
        f"{cause}; this call is made in pieces, and what it reads changed under it {_STARTS} "
        "times. Ask for less at a time, or use a copy",
    )


def _with_stored_described(result: Any, connection: Connection) -> Steps[Any]:
    """`result` with the lifetime and column names of what it stored, which its reply lacks."""
    aggregates = getattr(result, "aggregates", None) or {}
    try:
        present = yield from look_up([*vars(result).values(), *aggregates.values()], connection)
    except Error:  # the write has been applied, so the call must not seem to have failed
        return result

    def described(value: Any) -> Any:
        if isinstance(value, dict):
            return {op: described(aggregate) for op, aggregate in value.items()}
        now = present.get(value.name) if isinstance(value, Resident) else None
        if not now or now.version != value.version:
            return value
        return dataclasses.replace(
            value, persistent=now.persistent, ttl=now.ttl, columns=now.columns
        )

    return dataclasses.replace(result, **{f: described(v) for f, v in vars(result).items()})


def _in_pieces(call: Call[R], refusal: Error | None, connection: Connection) -> Steps[R]:
    """A piece that the server finds too large is halved.

    That covers any server's limits, and replies whose size only the server knows.
    """
    present = yield from look_up(call.tensors.values(), connection)
    pinned = {field: as_of(operand, present, pin=True) for field, operand in call.tensors.items()}
    tensors = align((yield from with_tables_pinned(pinned)), call.matches)
    split = call.split and call.split(call.request, tensors)
    if call.split and refusal and not split:
        split = yield from split_fetched(call.split, call.request, tensors)
    if not split:
        if refusal:
            _give_up(refusal)
        return call.read((yield _step(call, call.request, tensors)), connection)
    step = min(split.step, (split.total_cost + 1) // 2) if refusal else split.step
    pieces: list[R] = []
    done = 0
    while done < split.count:
        rows = split.after(done, step)
        size, cost = rows.stop - rows.start, split.cost(rows)
        try:
            reply = yield _step(call, *split.piece(rows))
        except ResourceExhaustedError as error:
            # Once the shared inputs dwarf the piece, they are what does not fit.
            dwarfed = split.cut_bytes * cost * 16 < split.shared_bytes * split.total_cost
            if not is_too_large(error) or size == 1 or (dwarfed and _is_oversized(error)):
                _give_up(error)
            step = (cost + 1) // 2
            continue
        if not pieces and "offsets" not in {field.name for field, _ in reply.ListFields()}:
            # A result that no memory could hold raises MemoryError now, and not hours later.
            np.empty(reply.ByteSize() * split.count // size, np.uint8)
        pieces.append(split.mend(call.read(reply, connection), rows))
        done = rows.stop
        if connection._progress:
            connection._progress(done, split.count)
    whole: R = split.join(pieces)
    return whole


def _step(call: Call[R], request: Any, tensors: Mapping[str, Operand]) -> tuple[str, Any]:
    return call.method, build(type(request)(), request, tensors)


def _is_oversized(error: Error) -> bool:
    return "larger than max" in error.message


def _give_up(error: Error) -> NoReturn:
    if _is_oversized(error):
        hint = f"{error}: past the server's --max_message_bytes{_USE_PUT}"
        raise ResourceExhaustedError(error.code, hint) from None
    raise error
