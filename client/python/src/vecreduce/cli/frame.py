"""What every reader makes of a file: Arrow columns, not yet told apart or converted."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from vecreduce._arrays import Array
from vecreduce.cli.console import UsageError, listed, quoted

Cells: TypeAlias = Any  # a pyarrow.Array, which has no type annotations

# The metadata of a Parquet file that holds a table's rows.
OF_TABLE = {b"vecreduce": b"table"}


@dataclass(frozen=True)
class ReadOptions:
    """Each is the command's option of the same name."""

    columns: Sequence[str] = ()
    labels: Sequence[str] = ()
    key: Sequence[str] = ()
    weights: str | None = None
    array: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    skip_footer: int | None = None
    delimiter: str | None = None
    decimal: str | None = None
    dates: str | None = None
    quotes: bool | None = None
    encoding: str = "utf-8-sig"
    missing: str | None = None
    round: bool = False
    by_position: bool = False


@dataclass
class Field:
    name: str
    """Empty where the file gives it none."""
    cells: Cells
    typed: bool = True
    """Whether text is known to be text. If not, it may spell numbers."""
    is_index: bool = False
    """Whether the file says that it names the rows."""
    has_gaps: bool = False
    """Whether some records do not mention it, which is not the same as giving it no value."""


@dataclass
class Frame:
    source: str
    fields: list[Field]
    has_header: bool
    is_text: bool = False
    """Whether numbers were written out, and so have no type of their own."""
    lines: Array | None = None
    """The line on which each row starts."""
    empty_lines: Sequence[int] = ()
    """Those between the rows."""
    delimiter: str = ""
    of_table: bool = False
    """Whether `get` wrote it, so that its columns and their types are meant as they are."""

    @property
    def names(self) -> list[str]:
        return [field.name for field in self.fields]

    def __len__(self) -> int:
        return len(self.fields[0].cells) if self.fields else 0

    def title(self, column: int) -> str:
        name = self.fields[column].name
        return f"column {quoted(name) if name else column + 1}"

    def place(self, row: int) -> str:
        return f"row {row + 1}" if self.lines is None else f"line {self.lines[row]}"


def from_arrow(source: str, table: Any) -> Frame:
    index = (table.schema.pandas_metadata or {}).get("index_columns", [])
    of_table = OF_TABLE.items() <= (table.schema.metadata or {}).items()
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    fields = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        shown = "" if name.startswith("__index_level_") else name
        fields.append(Field(shown, whole(column), is_index=name in index))
    return Frame(source, fields, has_header=True, of_table=of_table)


def from_array(source: str, array: Array) -> Frame:
    """The columns of a matrix, or the fields of an array of records."""
    if array.ndim > (1 if array.dtype.names else 2):
        raise UsageError(f"the array has shape {array.shape}, so it has no columns to choose")
    if array.dtype.names:
        columns = [(name, array[name]) for name in array.dtype.names]
    else:
        columns = [("", column) for column in np.atleast_2d(array.T)]
    fields = [Field(name, _from_numpy(column)) for name, column in columns]
    return Frame(source, fields, has_header=bool(array.dtype.names))


def from_arrays(source: str, arrays: Mapping[str, Array]) -> Frame:
    """Each array is a column."""
    if len({len(array) for array in arrays.values()}) > 1:
        raise UsageError(f"the arrays {listed(list(arrays))} differ in length; choose with --array")
    return Frame(source, [Field(n, _from_numpy(a)) for n, a in arrays.items()], has_header=True)


def _from_numpy(column: Array) -> Cells:
    if column.dtype.kind == "S":
        return pa.array(column.tolist(), pa.string())  # Arrow would keep the padding
    if column.dtype.kind in "cV":
        raise UsageError(f"the array has dtype {column.dtype}, but real numbers are needed")
    cells = pa.array(column.astype(column.dtype.newbyteorder("=")).reshape(-1))
    return cells if column.ndim == 1 else pa.FixedSizeListArray.from_arrays(cells, column[0].size)


def whole(column: Any) -> Cells:
    """One array for a chunked column, with a dictionary undone and one type for all text."""
    if pa.types.is_dictionary(column.type):
        kind = column.type.value_type
        kind = pa.large_string() if is_string(kind) else kind  # Arrow cannot decode string views
        column = column.cast(pa.dictionary(column.type.index_type, kind)).cast(kind)
    # With 32-bit offsets, an array could hold no more than 2 GiB.
    if is_string(getattr(column.type, "storage_type", column.type)):
        column = column.cast(pa.large_string())
    elif type(column.type) is pa.ListType:
        column = column.cast(pa.large_list(column.type.value_type))
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_string(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def is_number(kind: Any) -> bool:
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    )


def first_true(mask: Cells) -> int | None:
    rows = np.flatnonzero(np.asarray(mask.fill_null(False)))
    return int(rows[0]) if len(rows) else None
