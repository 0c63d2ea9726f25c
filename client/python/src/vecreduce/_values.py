"""One column of a table, from whatever callers hold. Nothing is rounded but times, to 1 µs."""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import itertools
import numbers
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from vecreduce._arrays import BFLOAT16, FLOAT64, Array, rounded_integers, supported, widen
from vecreduce._inputs import as_array, is_arrow, is_pandas_column
from vecreduce.v1 import table_pb2 as pb

VECTOR, INTEGER, NUMBER = pb.COLUMN_TYPE_VECTOR, pb.COLUMN_TYPE_INTEGER, pb.COLUMN_TYPE_NUMBER
BOOLEAN, TIMESTAMP = pb.COLUMN_TYPE_BOOLEAN, pb.COLUMN_TYPE_TIMESTAMP
TEXT, TEXT_LIST = pb.COLUMN_TYPE_TEXT, pb.COLUMN_TYPE_TEXT_LIST
UNKNOWN = pb.COLUMN_TYPE_UNSPECIFIED

Type: TypeAlias = pb.ColumnType

_DTYPES = {INTEGER: np.int64, NUMBER: np.float64, BOOLEAN: np.uint8, TIMESTAMP: np.int64}
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.timezone.utc)
_MICROSECOND = datetime.timedelta(microseconds=1)


@dataclasses.dataclass(frozen=True, eq=False)
class Values:
    # UNKNOWN where no row has a value to tell it by.
    type: Type
    # A list for text and lists of it, and else an array. Each missing value takes a place.
    data: Any
    missing: Array

    def __len__(self) -> int:
        return len(self.missing)

    def __getitem__(self, rows: slice) -> Values:
        return Values(self.type, self.data[rows], self.missing[rows])

    def take(self, rows: Sequence[int] | Array) -> Values:
        listed = isinstance(self.data, list)
        data = [self.data[row] for row in rows] if listed else self.data[rows]
        return Values(self.type, data, self.missing[rows])


@dataclasses.dataclass(frozen=True)
class Place:
    """Where values come from, for messages."""

    field: str
    row: Callable[[int], str] = "at position {}".format

    def refuse(self, row: int, item: Any, cause: str, kind: type = ValueError) -> NoReturn:
        raise kind(f"{self.field} has {item!r:.60} {self.row(row)}, {cause}")


def type_name(kind: Type) -> str:
    return str(pb.ColumnType.Name(kind)).removeprefix("COLUMN_TYPE_").lower()


def is_scalar(value: Any) -> bool:
    """Whether this is one value, and not a collection of them."""
    if isinstance(value, str | bytes) or getattr(value, "ndim", None) == 0:
        return True
    return hasattr(value, "as_py") or not (isinstance(value, Iterable) or is_arrow(value))


def as_scalar(item: Any) -> tuple[Type, Any]:
    """One value's type and its stored form. The type is UNKNOWN if the value is missing."""
    if isinstance(item, str):
        return TEXT, item
    if isinstance(item, bool | np.bool_):
        return BOOLEAN, bool(item)
    if is_missing(item):
        return UNKNOWN, None
    if isinstance(item, np.timedelta64):  # which counts as an integer
        raise TypeError("which is a duration; pass it as a number of seconds")
    if isinstance(item, numbers.Integral) or _is_whole_decimal(item):
        if not -(2**63) <= int(item) < 2**63:
            raise ValueError("which int64 cannot hold; pass such numbers as text")
        return INTEGER, int(item)
    if isinstance(item, numbers.Real | decimal.Decimal):
        return NUMBER, float(item)
    if isinstance(item, uuid.UUID):
        return TEXT, str(item)
    if isinstance(item, np.datetime64):
        return TIMESTAMP, int(_microseconds(np.asarray(item)))
    if isinstance(item, datetime.date):
        if not isinstance(item, datetime.datetime):
            item = datetime.datetime(item.year, item.month, item.day)
        aware = item if item.utcoffset() is not None else item.replace(tzinfo=_EPOCH.tzinfo)
        return TIMESTAMP, (aware - _EPOCH) // _MICROSECOND
    if hasattr(item, "as_py"):
        return as_scalar(item.as_py())
    if isinstance(item, np.ndarray) and not item.ndim:
        return as_scalar(item[()])
    if hasattr(item, "detach") and not item.ndim:  # PyTorch
        return as_scalar(item.item())
    raise TypeError(f"but a table cannot hold a {type(item).__name__}; convert it to text first")


def as_values(value: Any, place: Place) -> Values:
    if is_pandas_column(value):
        if value.dtype == "category":  # of any objects, and NumPy would make floats of integers
            value = value.astype(object)
        if isinstance(value.dtype, np.dtype | sys.modules["pandas"].SparseDtype):
            value = np.asarray(value)
    if is_arrow(value) or is_pandas_column(value):
        from vecreduce import _arrow

        value = _arrow.to_values(value, place.field)
    elif isinstance(value, Mapping):
        raise TypeError(f"{place.field} is a dict; pass one value for each row")
    elif hasattr(value, "detach") or hasattr(value, "toarray"):
        boolean = str(value.dtype) == "torch.bool"
        value = (
            as_array(value, place.field).astype(bool) if boolean else as_array(value, place.field)
        )
    elif hasattr(value, "__array__"):
        value = np.asanyarray(value)
    if not isinstance(value, np.ndarray):
        return _from_objects(list(value), place)
    if value.dtype.kind == "m":  # tolist would make integers of nanoseconds
        return _from_objects(list(value), place)
    if value.dtype.kind in "OUTS":
        return _from_objects(value.tolist(), place)
    return _from_matrix(value, place) if value.ndim > 1 else _from_array(value, place)


def is_missing(item: Any) -> bool:
    if item is None or item is np.ma.masked:
        return True
    if isinstance(item, float | np.floating | decimal.Decimal | np.datetime64):
        return bool(item != item)
    pandas = sys.modules.get("pandas")
    return pandas is not None and (item is pandas.NA or item is pandas.NaT)


def _is_whole_decimal(item: Any) -> bool:
    return isinstance(item, decimal.Decimal) and item.as_tuple().exponent == 0


def _microseconds(times: Array) -> Array:
    exact = times.astype("M8[us]")
    coarse = np.can_cast(times.dtype, exact.dtype)
    if coarse and ((exact.astype(times.dtype) != times) & ~np.isnat(times)).any():
        raise ValueError("which is too far from today for a timestamp")
    return exact.view(np.int64)


def _from_array(array: Array, place: Place) -> Values:
    missing, array = np.ma.getmaskarray(array), np.asarray(array)
    if array.dtype.kind == "M":
        try:
            return Values(TIMESTAMP, _microseconds(array), missing | np.isnat(array))
        except ValueError:
            return _from_objects(list(array), place)
    if array.dtype == bool:
        return Values(BOOLEAN, array.view(np.uint8), missing)
    if array.dtype == np.uint64 and (array > np.iinfo(np.int64).max).any():
        return _from_objects(np.ma.masked_array(array, missing).tolist(), place)
    array = widen(supported(array, place.field))
    if array.dtype.kind != "f":
        return Values(INTEGER, array.astype(np.int64, copy=False), missing)
    missing = missing | np.isnan(array)
    # pandas makes floats of a column that has no values, whatever it was meant for.
    return Values(UNKNOWN if missing.all() else NUMBER, array.astype(FLOAT64, copy=False), missing)


def _from_matrix(array: Array, place: Place) -> Values:
    """A row that is all masked or all NaN is missing, since that is how such rows are returned."""
    if array.ndim > 2 or not array.shape[1]:
        raise ValueError(f"{place.field} has shape {array.shape}; vectors must be [rows, width]")
    missing: Any = np.zeros(len(array), bool)
    if np.ma.is_masked(array):
        mask = np.ma.getmaskarray(array)
        missing = mask.all(axis=1)
        array = np.ma.masked_array(np.asarray(array), mask & ~missing[:, np.newaxis])
    array = as_array(array, place.field)
    if array.dtype.kind == "f" or array.dtype == BFLOAT16:
        suspects = np.flatnonzero(np.isnan(widen(array[:, 0])))
        missing[suspects] |= np.isnan(widen(array[suspects])).all(axis=1)
    return Values(VECTOR, array, missing)


def _from_plain(items: list[Any], place: Place) -> Values | None:
    """The commonest lists, without a step of Python for each item."""
    types = set(map(type, items))
    if types == {str}:
        return Values(TEXT, items, np.zeros(len(items), bool))
    if types == {list} and type(next(iter(items[0]), "")) is str:
        is_text = set(map(type, itertools.chain.from_iterable(items))) <= {str}
        return Values(TEXT_LIST, items, np.zeros(len(items), bool)) if is_text else None
    if types == {int} and -(2**63) <= min(items) <= max(items) < 2**63:
        return _from_array(np.array(items, np.int64), place)
    return _from_array(np.array(items), place) if types in ({float}, {bool}) else None


def _from_objects(items: list[Any], place: Place) -> Values:
    if (plain := _from_plain(items, place)) is not None:
        return plain
    kinds, data = [], []
    for row, item in enumerate(items):
        try:
            kind, stored = _as_cell(item)
        except (TypeError, ValueError) as error:
            place.refuse(row, item, str(error), type(error))
        kinds.append(kind)
        data.append(stored)
    missing = np.array(kinds, int) == UNKNOWN
    kind = _common_type(kinds, items, place)
    if kind == VECTOR:
        return _from_vectors(data, missing, place)
    blank: Any = {TEXT: "", TEXT_LIST: []}.get(kind, 0)
    data = [blank if stored is None else stored for stored in data]
    return Values(kind, np.array(data, _DTYPES[kind]) if kind in _DTYPES else data, missing)


def _as_cell(item: Any) -> tuple[Type, Any]:
    if type(item) is np.ndarray and item.ndim == 1 and item.size and item.dtype.kind in "iuf":
        return VECTOR, item
    if is_scalar(item) or isinstance(item, Mapping):
        return as_scalar(item)
    items = sorted(item, key=str) if isinstance(item, set | frozenset) else item
    if isinstance(items, Iterator):
        items = list(items)
    first = next(iter(items), "")
    if not isinstance(first, str | uuid.UUID) and not (first is None and _has_text(items)):
        return VECTOR, items
    texts = [as_scalar(one) for one in items]
    if any(kind != TEXT for kind, _ in texts):
        raise TypeError("but a list must be all text, or all numbers")
    return TEXT_LIST, [text for _, text in texts]


def _has_text(items: Iterable[Any]) -> bool:
    return any(isinstance(item, str) for item in items)


def _common_type(kinds: Sequence[Type], items: Sequence[Any], place: Place) -> Type:
    found = [kind for kind in dict.fromkeys(kinds) if kind != UNKNOWN]
    if set(found) == {INTEGER, NUMBER}:
        for row, (kind, item) in enumerate(zip(kinds, items, strict=True)):
            if kind == INTEGER and int(item) != float(item):
                place.refuse(row, item, "which would be rounded to float64 beside the floats")
        return NUMBER
    if len(found) > 1:
        others = (kind for kind in found[1:] if {kind, found[0]} != {INTEGER, NUMBER})
        row = kinds.index(next(others))
        place.refuse(row, items[row], f"but its first value is {type_name(found[0])}", TypeError)
    return found[0] if found else UNKNOWN


def _from_vectors(rows: list[Any], missing: Array, place: Place) -> Values:
    present = [row for row in rows if row is not None]
    width = len(present[0])
    for number, row in enumerate(rows):
        if row is not None and len(row) != width:
            raise ValueError(
                f"{place.field} has a vector of width {len(row)} {place.row(number)}, "
                f"but its first has width {width}"
            )
    if hasattr(present[0], "detach"):
        present = [as_array(row, place.field) for row in present]
    matrix = as_array(present, place.field)
    # Python writes 1 for 1.0, so only an array's own dtype asks for integers.
    untyped = isinstance(present[0], list | tuple) and matrix.dtype == np.int64
    if untyped and not len(rounded_integers(matrix, FLOAT64)):
        matrix = matrix.astype(FLOAT64)
    vectors = _from_matrix(matrix, place)
    if not missing.any():
        return vectors
    data = np.zeros((len(rows), width), vectors.data.dtype)
    data[~missing] = vectors.data
    missing[~missing] = vectors.missing
    return Values(VECTOR, data, missing)
