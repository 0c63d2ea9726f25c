"""Columns of Arrow, Polars, pandas and Python objects, read through PyArrow.

Importing PyArrow takes a while, so this module is imported only when such a column turns up.
"""

import contextlib
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vecreduce._arrays import Array


def read(value: Any, field: str, *, keep_index: bool = False) -> Any:
    """`value` as a Table if it has named columns, and else as a ChunkedArray."""
    try:
        if hasattr(value, "to_arrow"):  # Polars, which then avoids Arrow's newest types
            value = value.to_arrow()
        if isinstance(value, pa.RecordBatchReader):
            value = value.read_all()
        if isinstance(value, pa.Table | pa.RecordBatch):
            return pa.table(value) if keep_index else _without_pandas_index(pa.table(value))
        if not isinstance(value, pa.ChunkedArray | pa.Array):
            value = pa.array(value, from_pandas=True) if _is_objects(value) else _imported(value)
    except OverflowError:
        raise ValueError(f"{field} has an integer that int64 cannot hold") from None
    except pa.ArrowException as error:
        raise TypeError(f"{field} must hold real numbers of one kind: {error}") from None
    column = pa.chunked_array([value]) if isinstance(value, pa.Array) else value
    if pa.types.is_struct(column.type):
        return pa.table(column.flatten(), [child.name for child in column.type])
    return column


def _is_objects(value: Any) -> bool:
    return isinstance(value, list | tuple) or hasattr(value, "isna")


def _imported(value: Any) -> Any:
    return pa.chunked_array(value) if hasattr(value, "__arrow_c_stream__") else pa.array(value)


def _without_pandas_index(table: Any) -> Any:
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    return table.select([i for i, name in enumerate(table.column_names) if name not in index])


def to_numbers(column: Any, field: str) -> Array:
    """Lists add an axis. Missing numbers are masked."""
    kind = column.type
    if pa.types.is_dictionary(kind):
        return to_numbers(column.cast(kind.value_type), field)
    if isinstance(kind, pa.BaseExtensionType) and _is_list(kind.storage_type):
        storage = pa.chunked_array([chunk.storage for chunk in column.chunks], kind.storage_type)
        rows = to_numbers(storage, field)
        if not isinstance(kind, pa.FixedShapeTensorType):
            return rows
        axes = [axis + 1 for axis in kind.permutation or range(len(kind.shape))]
        return rows.reshape(len(rows), *kind.shape).transpose(0, *axes)
    if _is_list(kind):
        return _to_rows(column, field)
    if pa.types.is_decimal(kind):
        # By way of text, which rounds correctly where Arrow's direct cast does not.
        target = pa.int64() if kind.scale == 0 else pa.float64()
        try:
            return to_numbers(column.cast(pa.string()).cast(target), field)
        except pa.ArrowInvalid:
            raise ValueError(f"{field} has an integer that int64 cannot hold") from None
    if pa.types.is_null(kind):
        return to_numbers(column.cast(pa.float64()), field)
    if not (pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind)):
        raise TypeError(f"{field} must hold real numbers, but has type {kind}")
    if not column.null_count:
        return np.asarray(column)
    filled = column if pa.types.is_floating(kind) else column.fill_null(pa.scalar(0).cast(kind))
    return np.ma.masked_array(np.asarray(filled), np.asarray(column.is_null()))


def to_values(value: Any, field: str) -> Array | list[Any]:
    """A column for a table: an array of numbers, times or vectors, and else Python's objects."""
    column = read(value, field)
    if isinstance(column, pa.Table):
        raise TypeError(f"{field} has records; pass each of their fields as a column")
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if getattr(column.type, "extension_name", "") == "pandas.period":  # NumPy would get ordinals
        raise TypeError(f"{field} has periods; convert them with to_timestamp() or astype(str)")
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return np.asarray(column)
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        return np.asarray(column)
    items = getattr(column.type, "value_type", None)
    if items is None or not pa.types.is_null(items):  # lists that are all empty are of text
        with contextlib.suppress(TypeError, ValueError):  # the objects show which row is at fault
            return to_numbers(column, field)
    return list(column.to_pylist())


def _is_list(kind: Any) -> bool:
    lists = pa.ListType | pa.LargeListType | pa.FixedSizeListType
    return isinstance(kind, lists) and not pa.types.is_map(kind)


_FOR_RAGGED = dict.fromkeys(["input", "values"], "join them into one, and pass offsets") | {
    "candidates": "pad the short ones with -1"
}


def _to_rows(column: Any, field: str) -> Array:
    lengths = pc.unique(pc.list_value_length(column)).drop_null().to_pylist()
    if len(lengths) > 1:
        raise ValueError(
            f"{field} has rows of different lengths, {lengths[0]} and {lengths[1]}; "
            + _FOR_RAGGED.get(field, "give them all one length")
        )
    flat = to_numbers(pc.list_flatten(column), field)  # without the missing rows
    shape = (lengths[0] if lengths else getattr(column.type, "list_size", 0), *flat.shape[1:])
    present = flat.reshape(len(column) - column.null_count, *shape)
    if not column.null_count:
        return present
    rows: Array = np.ma.masked_array(np.zeros((len(column), *shape), flat.dtype), True)
    rows[np.asarray(column.is_valid())] = present
    return rows


def factorize(column: Any, field: str) -> tuple[Array, Array, bool]:
    """Each row's place among some values, those values, and whether they have a set order."""
    if pa.types.is_dictionary(column.type):
        ordered = column.type.ordered
        encoded = column.unify_dictionaries().combine_chunks()
    else:
        try:
            ordered, encoded = False, column.dictionary_encode().combine_chunks()
        except pa.ArrowNotImplementedError:
            raise TypeError(f"{field} has type {column.type}, which cannot be a key") from None
    values, kind = encoded.dictionary, encoded.type.value_type
    codes = np.asarray(encoded.indices.cast(pa.int64()).fill_null(-1))
    if values.null_count or getattr(kind, "tz", None):  # NumPy has no place for either
        return codes, np.fromiter(values.to_pylist(), object), ordered
    return codes, values.to_numpy(zero_copy_only=False), ordered
