"""The Column message in both directions."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vecreduce import _wire
from vecreduce._arrays import DTYPES, Array, widen
from vecreduce._values import (
    BOOLEAN,
    INTEGER,
    TEXT,
    TEXT_LIST,
    TIMESTAMP,
    UNKNOWN,
    VECTOR,
    Values,
)
from vecreduce.v1 import table_pb2 as pb


def serialize(values: Values) -> _wire.Parts:
    column = pb.Column(type=values.type, missing=np.flatnonzero(values.missing).tolist())
    if values.type == TEXT:
        column.texts.extend(values.data)
    elif values.type == TEXT_LIST:
        for texts in values.data:
            column.text_lists.add(texts=texts)
    elif values.type != UNKNOWN:
        elements = _wire.field(column.TENSOR_FIELD_NUMBER, _wire.tensor(values.data))
        return [column.SerializeToString(), *elements]
    return [column.SerializeToString()]


def encode(values: Values, column: pb.Column) -> None:
    column.SetInParent()  # an empty list is not the same as none
    column.MergeFromString(b"".join(serialize(values)))


def row_bytes(values: Values) -> Array | int:
    """About what each row adds to a message."""
    if values.type == TEXT:
        return np.fromiter(map(len, values.data), np.int64, len(values)) + 4
    if values.type == TEXT_LIST:
        sizes = (sum(map(len, texts)) + 4 * len(texts) + 4 for texts in values.data)
        return np.fromiter(sizes, np.int64, len(values))
    return 4 if values.type == UNKNOWN else int(values.data[:1].nbytes)


def decode(column: pb.Column) -> Values:
    """A column of a raw reply."""
    data: Any
    if column.type == TEXT:
        data = list(column.texts)
    elif column.type == TEXT_LIST:
        data = [list(texts.texts) for texts in column.text_lists]
    elif column.HasField("tensor"):
        data = np.ndarray(
            tuple(column.tensor.shape), DTYPES[column.tensor.dtype], column.tensor.data
        )
    else:
        data = np.zeros(len(column.missing), np.int64)
    missing = np.zeros(len(data), bool)
    missing[list(column.missing)] = True
    return Values(column.type, data, missing)


def joined(blocks: Sequence[Values]) -> Values:
    """Its array is a copy, and so can be written."""
    blocks = [block for block in blocks if len(block)] or blocks[:1]
    missing = np.concatenate([block.missing for block in blocks])
    if isinstance(blocks[0].data, list):
        return Values(blocks[0].type, [item for b in blocks for item in b.data], missing)
    return Values(blocks[0].type, np.concatenate([block.data for block in blocks]), missing)


def of_replies(replies: Iterable[pb.GetRowsResponse], name: str) -> Values:
    return joined([decode(reply.columns[name]) for reply in replies])


def to_array(values: Values) -> Array:
    """A missing value is NaN or NaT where the dtype has one, and else None. Takes `values` over.

    Missing vectors of integers are masked.
    """
    data, missing = values.data, values.missing
    array: Array = np.fromiter(data, object, len(data)) if isinstance(data, list) else widen(data)
    if values.type == BOOLEAN:
        array = array.astype(bool)
    elif values.type == INTEGER:
        array = array.astype(np.int64, copy=False)
    elif values.type == TIMESTAMP:
        array = array.view("M8[us]")
    if not missing.any():
        return array
    if array.dtype.kind in "biu":
        if values.type == VECTOR:
            return np.ma.masked_array(array, np.repeat(missing, array.shape[1]))
        array = array.astype(object)
    array[missing] = None
    return array


def read(column: pb.Column, shape: Sequence[int] | None = None) -> Array:
    array = to_array(joined([decode(column)]))
    return array if shape is None else array.reshape(*shape, *array.shape[1:])
