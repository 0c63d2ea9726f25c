"""Reads a file or standard input, in the format that its first bytes show."""

import io
import sys
from pathlib import Path
from typing import Any

import numpy as np

from vecreduce._arrays import Array
from vecreduce.cli.console import UsageError, quoted, require
from vecreduce.cli.layout import TextFile
from vecreduce.cli.read_text import read_text
from vecreduce.cli.table import ReadOptions, Table, Text, assign_roles

_UNREADABLE = {
    b"PK\x03\x04": "this is a workbook, .npz or zip file; save the table as CSV or .npy",
    b"\xd0\xcf\x11\xe0": "this is an Excel workbook; save the table as CSV",
    b"\x1f\x8b": "this is compressed; pipe it through zcat",
}


def read_table(path: str, options: ReadOptions) -> Table:
    source = "standard input" if path == "-" else path
    try:
        return _read(source, _open(path), options)
    except UsageError as error:
        raise UsageError(f"{source}: {error}") from None


def _open(path: str) -> Path | bytes:
    """A regular file stays on disk. A pipe can be read only once."""
    if path != "-":
        return Path(path) if Path(path).is_file() else Path(path).read_bytes()
    if sys.stdin.isatty():
        raise UsageError("nothing is piped in; name a file")
    return sys.stdin.buffer.read()


def _read(source: str, content: Path | bytes, options: ReadOptions) -> Table:
    with io.BytesIO(content) if isinstance(content, bytes) else content.open("rb") as file:
        start = file.read(6)
    if start == b"\x93NUMPY":
        return _read_npy(source, content, options)
    if start.startswith(b"PAR1\x15"):
        return _read_parquet(source, content, options)
    for magic, advice in _UNREADABLE.items():
        if start.startswith(magic):
            raise UsageError(advice)
    data = content if isinstance(content, bytes) else content.read_bytes()
    return read_text(TextFile(source, data, options))


def _read_npy(source: str, content: Path | bytes, options: ReadOptions) -> Table:
    try:
        array = (
            np.load(io.BytesIO(content)) if isinstance(content, bytes) else np.load(content, "r")
        )
    except (ValueError, EOFError) as error:
        raise UsageError(f"this .npy file is damaged, or holds Python objects: {error}") from None
    if array.dtype.kind not in "biuf":
        raise UsageError(f"the array has dtype {array.dtype}, but real numbers are needed")
    array = np.atleast_1d(array)
    if not (options.columns or options.labels or options.key or options.weights):
        return Table(array)
    if array.ndim != 2:
        raise UsageError(f"the array has shape {array.shape}, so it has no columns to choose")
    width = array.shape[1]
    roles = assign_roles(source, [""] * width, [True] * width, options)

    def text(column: int) -> Text:
        return Text("", [str(cell).removesuffix(".0") for cell in array[:, column]])

    weights = array[:, roles.weights[0]] if roles.weights else None
    labels, keys = [*map(text, roles.labels)], [*map(text, roles.keys)]
    return Table(array[:, roles.values], None, labels, keys, weights)


def _read_parquet(source: str, content: Path | bytes, options: ReadOptions) -> Table:
    require("Parquet", "pyarrow")
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table = pq.ParquetFile(
            pa.BufferReader(content) if isinstance(content, bytes) else content
        ).read()
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"this Parquet file is damaged: {error}") from None
    names = table.column_names
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    numeric = [_holds_numbers(field.type) and field.name not in index for field in table.schema]
    roles = assign_roles(source, names, numeric, options)

    def numbers(column: int) -> Array:
        return _parquet_numbers(names[column], table.column(column), options.missing)

    def text(column: int) -> Text:
        cells = ["" if cell is None else str(cell) for cell in table.column(column).to_pylist()]
        return Text("" if names[column].startswith("__index_level_") else names[column], cells)

    blocks = [numbers(column) for column in roles.values]
    expanded = []
    for column, block in zip(roles.values, blocks, strict=True):
        name = names[column]
        expanded += [name] if block.ndim == 1 else [f"{name}_{i}" for i in range(block.shape[1])]
    weights = numbers(roles.weights[0]) if roles.weights else None
    labels, keys = [*map(text, roles.labels)], [*map(text, roles.keys)]
    return Table(np.column_stack(blocks), expanded, labels, keys, weights)


def _is_list(kind: Any) -> bool:
    from pyarrow import types

    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _holds_numbers(kind: Any) -> bool:
    from pyarrow import types

    kind = kind.value_type if _is_list(kind) else kind
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_decimal(kind))


def _parquet_numbers(name: str, column: Any, missing: str | None) -> Array:
    """[rows], or [rows, length] for a column of lists, as embeddings are usually kept."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if not (_holds_numbers(column.type) or pa.types.is_boolean(column.type)):
        raise UsageError(f"column {quoted(name)} holds {column.type}, not numbers")
    shape = [len(column)]
    if _is_list(column.type):
        lengths = pc.list_value_length(column).fill_null(0).to_numpy()
        shape.append(int(lengths.max(initial=0)))
        if short := np.flatnonzero(lengths != shape[1])[:1].tolist():
            where = f"row {short[0] + 1}, column {quoted(name)}"
            raise UsageError(f"{where} has {lengths[short[0]]} numbers, but others have {shape[1]}")
        column = pc.list_flatten(column)
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    array: Array = column.to_numpy().reshape(shape)
    if column.null_count == 0:
        return array
    absent = column.is_null().to_numpy().reshape(shape)
    if missing is None:
        where = f"row {np.argwhere(absent)[0, 0] + 1}, column {quoted(name)}"
        raise UsageError(f"{where}: the value is missing; pass --missing nan or zero")
    filled = np.where(absent, np.nan if missing == "nan" else 0.0, array)
    return filled if filled.dtype.kind == "f" else filled.astype(np.float64)
