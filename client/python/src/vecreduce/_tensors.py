"""Handles on resident tensors, and the Tensor message in both directions."""

from __future__ import annotations

import dataclasses
import math
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np
from google.protobuf.duration_pb2 import Duration
from numpy.typing import ArrayLike

from vecreduce._arguments import seconds_in
from vecreduce._arrays import DTYPE_NUMBERS, DTYPES, Array, dtype_name, widen
from vecreduce._errors import not_found
from vecreduce._inputs import Local, as_local
from vecreduce.v1 import tensor_pb2

if TYPE_CHECKING:
    from vecreduce._connection import Connection

# Protobuf's own limit on a message, less room for the other fields.
MAX_MESSAGE_BYTES = 2**31 - 2**16


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a handle came from. It is pickled without its connection."""

    address: str
    route: str | None
    connection: Connection | None = dataclasses.field(default=None, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Origin, (self.address, self.route)

    def __str__(self) -> str:
        return self.address + (f" with route {self.route!r}" if self.route else "")


@dataclasses.dataclass(frozen=True, eq=False)
class Resident:
    """A tensor held by the server. It goes wherever an array does.

    The handle holds a name, so a call sees the tensor as it is then. `shape`, `dtype` and the rest
    describe it when the handle was made, and are None in a bare `Resident("docs")`.
    """

    name: str
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    size_bytes: int | None = None
    persistent: bool | None = None
    version: int | None = None
    """Every write gives the tensor a greater one."""
    ttl: float | None = None
    """It is dropped this many seconds after its last use."""
    columns: tuple[str, ...] | None = None
    """The names of its columns, if it was given any."""
    _origin: Origin | None = dataclasses.field(default=None, repr=False)
    _rows: Operand | None = dataclasses.field(default=None, repr=False)
    # The length of the mask that picked `_rows`.
    _mask_length: int | None = dataclasses.field(default=None, repr=False)
    _reshaped: bool = dataclasses.field(default=False, repr=False)
    _column_major: bool = dataclasses.field(default=False, repr=False)
    # Whether a call must fail unless the tensor is still at `version`.
    _pinned: bool = dataclasses.field(default=False, repr=False)

    def take(self, rows: TensorLike) -> Resident:
        """A view of these rows alone: row numbers, a boolean mask, or a resident tensor of them."""
        if self._rows is not None or self._reshaped:
            raise ValueError("take applies to the stored rows: use it once, before T or reshape")
        picked, length = as_operand(rows, "rows"), None
        if isinstance(picked, Local) and picked.boolean:
            if picked.shape[1:] not in ((), (1,)):
                raise ValueError(f"the mask has shape {picked.shape}; it must have one dimension")
            picked, length = Local(np.flatnonzero(picked.array == 1)), len(picked.array)
        picked = as_row_numbers(picked, "rows")
        shape = (picked.shape[0], *self.shape[1:]) if self.shape and picked.shape else None
        return dataclasses.replace(
            self, shape=shape, size_bytes=None, _rows=picked, _mask_length=length
        )

    def reshape(self, *shape: int | Sequence[int]) -> Resident:
        """A view of the same elements in another shape. One dimension may be -1."""
        if self._column_major:
            raise ValueError("a transposed view cannot be reshaped; use reshape before T")
        sizes = [int(size) for size in np.ravel(np.array(shape))]
        if -1 in sizes:
            rest = max(-math.prod(sizes), 1)
            sizes[sizes.index(-1)] = math.prod(self._known_shape()) // rest
        return dataclasses.replace(self, shape=tuple(sizes), columns=None, _reshaped=True)

    @property
    def T(self) -> Resident:  # noqa: N802 (NumPy's name)
        """The transposed view."""
        shape, flipped = self._known_shape()[::-1], not self._column_major
        return dataclasses.replace(
            self, shape=shape, columns=None, _reshaped=True, _column_major=flipped
        )

    def _known_shape(self) -> tuple[int, ...]:
        if self.shape is None:
            raise ValueError(f"this view needs the shape: start from client.tensor({self.name!r})")
        return self.shape

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self.name!r} is on the server; download it with client.get")


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """A column of a table, as `table["name"]` gives it. It goes wherever an array does.

    It stands for the rows that match the call's `where` and have a value in every column that the
    call computes with, in the order in which they were last written.
    """

    table: str
    name: str
    _origin: Origin | None = dataclasses.field(default=None, repr=False)
    # The version of the table that a call must read, or 0 for the latest.
    _version: int = dataclasses.field(default=0, repr=False)

    @property
    def shape(self) -> None:
        """Only the server knows it, since it depends on the call."""
        return None

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self.name!r} is on the server; download it with its table's get")


TensorLike: TypeAlias = ArrayLike | Mapping[str, Any] | Resident | Column
"""An array, a list, a CPU tensor, a column or a frame, or a handle or its name."""

Handle: TypeAlias = Resident | Column
Operand: TypeAlias = Local | Handle
Seconds: TypeAlias = float | timedelta


def as_operand(value: TensorLike | Local, field: str) -> Operand:
    if isinstance(value, Resident | Column | Local):
        return value
    return Resident(value) if isinstance(value, str) else as_local(value, field)


def as_integers(value: TensorLike | Local, field: str) -> Operand:
    operand = as_complete(value, field)
    if isinstance(operand, Local) and operand.array.size == 0:  # NumPy makes floats of []
        return Local(operand.array.astype(np.int64), operand.labels)
    return operand


def as_row_numbers(value: TensorLike | Local, field: str) -> Operand:
    """Refuses what may be a mask, whose elements would mean rows 0 and 1."""
    operand = as_operand(value, field)
    if isinstance(operand, Local) and operand.boolean:
        raise TypeError(f"{field} are row numbers; pass booleans as mask")
    if isinstance(operand, Resident) and operand.dtype == "uint8":
        raise TypeError(
            f"{field} are row numbers, but {operand.name!r} is uint8, as a resident mask is; "
            "put row numbers as int32 or int64"
        )
    return as_integers(operand, field)


def as_complete(value: TensorLike | Local, field: str) -> Operand:
    """For inputs in which NaN would not show in the result."""
    operand = as_operand(value, field)
    floats = isinstance(operand, Local) and operand.array.dtype.kind == "f"
    if floats and len(missing := np.argwhere(np.isnan(operand.array))):  # type: ignore[union-attr]
        raise ValueError(f"{field}{missing[0].tolist()} is missing; fill it in or drop it")
    return operand


def as_mask(value: TensorLike | Local, field: str) -> Operand:
    """A missing element counts as false, as in pandas and SQL."""
    mask = as_operand(value, field)
    if not isinstance(mask, Local) or mask.array.dtype.kind in "iu":
        return mask
    return Local((np.abs(widen(mask.array)) > 0).view(np.uint8), mask.labels)


def handles(operands: Iterable[Operand | None]) -> Iterator[Resident]:
    """Those that are resident, and the resident tensors that pick their rows."""
    for operand in operands:
        while isinstance(operand, Resident):
            yield operand
            operand = operand._rows


def is_unchecked(handle: Resident) -> bool:
    """Whether the view may be wrong in a way that only `as_of` would find."""
    rows = handle._rows
    return handle._mask_length is not None or (isinstance(rows, Resident) and rows.dtype is None)


def as_of(operand: Operand, present: Mapping[str, Resident], *, pin: bool = False) -> Operand:
    """A view of the tensor as `present` describes it."""
    if not isinstance(operand, Resident):
        return operand
    view = present.get(operand.name, operand)  # on a stream, an earlier call may yet store it
    if operand._mask_length is not None:
        if view is operand:
            raise not_found(operand.name)
        if operand._mask_length != (rows := view._known_shape()[0]):
            sizes = f"{operand._mask_length} elements, but {operand.name!r} has {rows} rows"
            raise ValueError(f"the mask has {sizes}")
    if view is operand:
        return operand
    if operand._rows is not None:
        view = view.take(as_of(operand._rows, present, pin=pin))  # type: ignore[arg-type]
    if operand._reshaped:
        view = dataclasses.replace(operand, version=view.version, _rows=view._rows)
    return dataclasses.replace(view, _pinned=pin)


def as_read_for(
    operand: Operand, present: Mapping[str, Resident], written: Iterable[str]
) -> Operand:
    """`as_of` for a call that writes. Its mask must still fit then, or new rows would be lost."""
    masked = isinstance(operand, Resident) and operand._mask_length is not None
    return as_of(operand, present, pin=masked and operand.name in written)  # type: ignore[union-attr]


def encode(operand: Operand, tensor: tensor_pb2.Tensor) -> None:
    """Fills `tensor` in place, since assigning a message would copy its bytes once more."""
    if isinstance(operand, Column):
        tensor.table, tensor.column, tensor.version = operand.table, operand.name, operand._version
        return
    if isinstance(operand, Resident):
        tensor.name = operand.name
        if operand._pinned:
            tensor.version = operand.version or 0
        if operand._reshaped:
            tensor.shape.extend(operand._known_shape())
            tensor.column_major = operand._column_major
        if operand._rows is not None:
            encode(operand._rows, tensor.take)
        return
    array = operand.array
    tensor.dtype = DTYPE_NUMBERS[array.dtype]
    tensor.shape.extend(array.shape)
    if array.flags.fnc:
        tensor.column_major = True
        array = array.T
    tensor.data = array.tobytes()


def decode(tensor: tensor_pb2.Tensor, connection: Connection) -> Array | Resident:
    dtype, shape = DTYPES[tensor.dtype], tuple(tensor.shape)
    if not tensor.name:
        return widen(np.ndarray(shape, dtype, bytearray(tensor.data)))
    size, origin = math.prod(shape) * dtype.itemsize, connection._origin
    return Resident(
        tensor.name, shape, dtype_name(dtype), size, version=tensor.version, _origin=origin
    )


def from_info(info: tensor_pb2.TensorInfo, connection: Connection) -> Resident:
    return Resident(
        info.name,
        tuple(info.shape),
        dtype_name(DTYPES[info.dtype]),
        info.size_bytes,
        info.persistent,
        info.version,
        info.ttl.ToNanoseconds() / 1e9 if info.HasField("ttl") else None,
        tuple(info.columns) or None,
        connection._origin,
    )


def new_write_id() -> str:
    return uuid.uuid4().hex


def encode_duration(seconds: Seconds, duration: Duration) -> None:
    duration.FromTimedelta(timedelta(seconds=seconds_in("ttl", seconds)))
