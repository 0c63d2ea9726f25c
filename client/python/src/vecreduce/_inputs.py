"""Whatever callers hold, as an array of the API's types with the labels of its rows and columns.

Arrays are taken as they are, and columns are read through Arrow. A missing number becomes NaN.
Nothing is left out or rounded: what would have to be is refused.
"""

from __future__ import annotations

import dataclasses
import numbers
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from vecreduce._arrays import (
    BFLOAT16,
    DTYPE_NUMBERS,
    FLOAT64,
    Array,
    convert,
    rounded_integers,
    supported,
    widen,
)
from vecreduce._errors import listed

Labels: TypeAlias = tuple[str, ...] | Any
"""The names of columns, or a pandas index."""

Columns: TypeAlias = list[tuple[str, Any]]

_EXACT_INTEGERS = 2**53


@dataclasses.dataclass(eq=False, slots=True)
class Local:
    """A tensor that is sent with its call."""

    array: Array
    # For the first axes.
    labels: Sequence[Labels | None] = ()
    # Whether its numbers stand for true, false and missing.
    boolean: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape


def as_array(value: Any, field: str) -> Array:
    return as_local(value, field).array


def as_local(value: Any, field: str) -> Local:
    """`value` with at least one dimension, copied only if it must be."""
    if type(value) is np.ndarray and value.ndim and value.dtype in DTYPE_NUMBERS:
        return Local(value)
    if isinstance(value, list | tuple) and value and is_pandas(value[0], "Series"):
        rows = as_local(sys.modules["pandas"].DataFrame(list(value)), field)
        return Local(rows.array, (None, *rows.labels[1:]), rows.boolean)
    index = index_of(value)
    if is_pandas(value, "DataFrame") and _is_one_block(value):
        return _local(value.to_numpy(), (index, tuple(map(str, value.columns))), field)
    value = through_arrow(value, field)
    columns = columns_of(value)
    if columns is None:
        return _local(_numbers(value, field), (index,), field)
    arrays = [_numbers(column, f"column {name!r} of {field}") for name, column in columns]
    names = tuple(name for name, _ in columns)
    if len(arrays) == 1 and arrays[0].ndim > 1:
        return _local(arrays[0], (index,), field)
    return _local(_side_by_side(names, arrays, field), (index, names), field)


def is_pandas(value: Any, *kinds: str) -> bool:
    pandas = sys.modules.get("pandas")  # whoever holds its objects has imported it
    return pandas is not None and isinstance(value, tuple(getattr(pandas, k) for k in kinds))


def is_pandas_column(value: Any) -> bool:
    return is_pandas(value, "Series", "Index") or hasattr(value, "_from_factorized")


def index_of(value: Any) -> Labels | None:
    return value.index if is_pandas(value, "Series", "DataFrame") else None


def is_arrow(value: Any) -> bool:
    protocols = ("__arrow_c_stream__", "__arrow_c_array__", "to_arrow")
    return any(hasattr(type(value), name) for name in protocols) and index_of(value) is None


def through_arrow(value: Any, field: str) -> Any:
    """Arrow's kin and lists of records as a Table or a ChunkedArray. Others as they are."""
    if is_arrow(value) or (isinstance(value, list) and value and isinstance(value[0], dict)):
        from vecreduce import _arrow

        return _arrow.read(value, field)
    return value


def columns_of(value: Any) -> Columns | None:
    """The named columns of a frame, an Arrow table, a dict or a structured array."""
    if isinstance(value, Mapping) or is_pandas(value, "DataFrame"):
        return [(str(name), column) for name, column in value.items()]
    if is_arrow(value) and hasattr(value, "column_names"):
        return list(zip(value.column_names, value.columns, strict=True))
    if isinstance(value, np.ndarray) and value.dtype.names and value.dtype != BFLOAT16:
        return [(name, value[name]) for name in value.dtype.names]
    return None


def _is_one_block(frame: Any) -> bool:
    dtypes = set(frame.dtypes)
    return len(dtypes) < 2 and all(isinstance(d, np.dtype) and d.kind in "biuf" for d in dtypes)


def _numbers(value: Any, field: str) -> Array:
    """An array of any dtype, masked where it cannot hold NaN for what is missing."""
    if is_pandas_column(value):
        if isinstance(value.dtype, np.dtype | sys.modules["pandas"].SparseDtype):
            return _numbers(np.asarray(value), field)
        return _arrow_numbers(value, field)
    if is_arrow(value):
        return _arrow_numbers(value, field)
    if hasattr(value, "detach") and hasattr(value, "numpy"):  # PyTorch, without importing it
        if str(value.dtype) == "torch.bfloat16":
            return convert(value.detach().float().numpy(), BFLOAT16, field)
        return np.asarray(value.detach().numpy())
    if hasattr(value, "toarray"):
        raise TypeError(f"{field} is sparse; pass {field}.toarray()")
    if isinstance(value, list | tuple):
        return _from_objects(value, field)
    array = value if isinstance(value, np.ma.MaskedArray) else np.asarray(value)
    if array.dtype == object:
        if not array.ndim and not isinstance(value, numbers.Number):
            raise TypeError(
                f"{field} is a {type(value).__name__}; pass an array, a list or a frame"
            )
        return _from_objects(np.atleast_1d(array).tolist(), field)
    return array


def _from_objects(items: Sequence[Any], field: str) -> Array:
    if items and (isinstance(items[0], np.ma.MaskedArray) or is_arrow(items[0])):
        rows = [_filled(_numbers(item, field), field) for item in items]
        return _from_objects(rows, field)
    try:
        array = np.asarray(items)
    except ValueError:  # a row is missing, or of another length
        return _arrow_numbers(items, field)
    if array.dtype == object:
        return _arrow_numbers(items, field)
    if array.dtype == FLOAT64 and (large := np.abs(array) >= _EXACT_INTEGERS).any():
        for item in np.array(items, object)[large]:
            if isinstance(item, numbers.Integral) and int(item) != float(item):
                _refuse_rounding(field, item)
    return array


def _arrow_numbers(value: Any, field: str) -> Array:
    from vecreduce import _arrow

    column = _arrow.read(value, field)
    if columns_of(column) is not None:
        raise TypeError(f"{field} must hold real numbers, but has records")
    return _arrow.to_numbers(column, field)


def _side_by_side(names: Sequence[str], arrays: Sequence[Array], field: str) -> Array:
    if not arrays:
        raise ValueError(f"{field} has no columns")
    if vectors := [name for name, array in zip(names, arrays, strict=True) if array.ndim > 1]:
        raise ValueError(
            f"{field} has vectors in column {vectors[0]!r}, beside the columns "
            f"{listed(name for name in names if name != vectors[0])}; pass only what is the vector"
        )
    if all(array.dtype == bool for array in arrays):
        return np.ma.column_stack(arrays)
    fields = [f"column {name!r} of {field}" for name in names]
    arrays = [widen(_filled(*column)) for column in zip(arrays, fields, strict=True)]
    if any(array.dtype.kind == "f" for array in arrays):
        for column in zip(arrays, fields, strict=True):
            _check_exact_as_floats(*column)
    return np.column_stack(arrays)


def _local(array: Array, labels: Sequence[Labels | None], field: str) -> Local:
    return Local(np.atleast_1d(_filled(array, field)), labels, array.dtype == bool)


def _filled(array: Array, field: str) -> Array:
    """`array` in a type of the API, with NaN where it is masked."""
    if not np.ma.is_masked(array):
        return supported(np.asarray(array), field)
    missing = np.ma.getmaskarray(array)
    present = widen(supported(np.ma.filled(array, 0), field))
    _check_exact_as_floats(present, field)
    return np.where(missing, np.nan, present if present.dtype.kind == "f" else present * 1.0)


def _check_exact_as_floats(array: Array, field: str) -> None:
    if array.dtype == np.int64 and len(lost := rounded_integers(array, FLOAT64)):
        _refuse_rounding(field, lost[0])


def _refuse_rounding(field: str, integer: Any) -> NoReturn:
    raise ValueError(
        f"{field} has {integer}, which would be rounded to float64 beside floats or missing "
        "values; pass the integers alone, or convert them to floats yourself"
    )
