"""Handles on resident tensors, and the Tensor message in both directions."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NoReturn, TypeAlias

import numpy as np
from google.protobuf.duration_pb2 import Duration
from numpy.typing import ArrayLike

from vecreduce._arrays import DTYPE_NUMBERS, DTYPES, Array, as_array, dtype_name, widen
from vecreduce.v1 import tensor_pb2

# Protobuf's own limit on a message, less room for the other fields.
MAX_MESSAGE_BYTES = 2**31 - 2**16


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
    _rows: Operand | None = dataclasses.field(default=None, repr=False)
    _reshaped: bool = dataclasses.field(default=False, repr=False)
    _column_major: bool = dataclasses.field(default=False, repr=False)

    def take(self, rows: TensorLike) -> Resident:
        """A view of these rows alone: row numbers, a boolean mask, or a resident tensor of them."""
        if self._rows is not None or self._reshaped:
            raise ValueError("take applies to the stored rows: use it once, before T or reshape")
        picked = as_rows(rows, "rows")
        shape = (picked.shape[0], *self.shape[1:]) if self.shape and picked.shape else None
        return dataclasses.replace(self, shape=shape, size_bytes=None, _rows=picked)

    def reshape(self, *shape: int | Sequence[int]) -> Resident:
        """A view of the same elements in another shape. One dimension may be -1."""
        if self._column_major:
            raise ValueError("a transposed view cannot be reshaped; use reshape before T")
        sizes = [int(size) for size in np.ravel(np.array(shape))]
        if -1 in sizes:
            rest = max(-math.prod(sizes), 1)
            sizes[sizes.index(-1)] = math.prod(self._known_shape()) // rest
        return dataclasses.replace(self, shape=tuple(sizes), _reshaped=True)

    @property
    def T(self) -> Resident:  # noqa: N802 (NumPy's name)
        """The transposed view."""
        shape, flipped = self._known_shape()[::-1], not self._column_major
        return dataclasses.replace(self, shape=shape, _reshaped=True, _column_major=flipped)

    def _known_shape(self) -> tuple[int, ...]:
        if self.shape is None:
            raise ValueError(f"this view needs the shape: start from client.tensor({self.name!r})")
        return self.shape

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f"{self.name!r} is on the server; download it with client.get")


TensorLike: TypeAlias = ArrayLike | Resident
"""An array of any order, a list, a pandas object, a CPU tensor, or a handle or its name."""

Operand: TypeAlias = Array | Resident
Seconds: TypeAlias = float | timedelta


def as_operand(value: TensorLike, field: str) -> Operand:
    if isinstance(value, Resident):
        return value
    return Resident(value) if isinstance(value, str) else as_array(value, field)


def as_indices(value: TensorLike, field: str) -> Operand:
    operand = as_operand(value, field)
    if isinstance(operand, np.ndarray) and operand.size == 0:
        return operand.astype(np.int64)  # NumPy makes [] an array of floats
    return operand


def is_mask(value: TensorLike) -> bool:
    return not isinstance(value, Resident) and np.asarray(value).dtype == bool


def as_rows(value: TensorLike, field: str) -> Operand:
    """Row numbers. A boolean mask picks rows as in NumPy, rather than meaning rows 0 and 1."""
    return np.flatnonzero(np.asarray(value)) if is_mask(value) else as_indices(value, field)


def encode(operand: Operand, tensor: tensor_pb2.Tensor) -> None:
    """Fills `tensor` in place, since assigning a message would copy its bytes once more."""
    if isinstance(operand, Resident):
        tensor.name = operand.name
        if operand._reshaped:
            tensor.shape.extend(operand._known_shape())
            tensor.column_major = operand._column_major
        if operand._rows is not None:
            encode(operand._rows, tensor.take)
        return
    tensor.dtype = DTYPE_NUMBERS[operand.dtype]
    tensor.shape.extend(operand.shape)
    if operand.flags.fnc:
        tensor.column_major = True
        operand = operand.T
    tensor.data = operand.tobytes()


def decode(tensor: tensor_pb2.Tensor) -> Operand:
    if tensor.name:
        dtype, shape = DTYPES[tensor.dtype], tuple(tensor.shape)
        size = math.prod(shape) * dtype.itemsize
        return Resident(tensor.name, shape, dtype_name(dtype), size, persistent=False)
    return from_bytes(bytearray(tensor.data), tensor.dtype, tensor.shape)


def from_bytes(data: bytearray, dtype: tensor_pb2.DataType, shape: Sequence[int]) -> Array:
    """A writable array over `data`."""
    return widen(np.ndarray(tuple(shape), DTYPES[dtype], data))


def from_info(info: tensor_pb2.TensorInfo) -> Resident:
    dtype = dtype_name(DTYPES[info.dtype])
    return Resident(info.name, tuple(info.shape), dtype, info.size_bytes, info.persistent)


def encode_duration(seconds: Seconds, duration: Duration) -> None:
    span = seconds if isinstance(seconds, timedelta) else timedelta(seconds=float(seconds))
    duration.FromTimedelta(span)
