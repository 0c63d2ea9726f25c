"""The rows of a write to a table, from a dict, a frame, an Arrow table or records."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from vecreduce._errors import listed
from vecreduce._inputs import columns_of, index_of, is_arrow, is_pandas
from vecreduce._labels import Match, find_order
from vecreduce._values import INTEGER, TEXT, VECTOR, Place, Values, as_values, is_scalar, type_name


def as_ids(ids: Any, field: str = "ids") -> Values:
    """A bare id is a list of one."""
    values = as_values([ids] if is_scalar(ids) else ids, Place(field))
    if values.missing.any():
        raise ValueError(f"{field} has no value at position {values.missing.argmax()}")
    if len(values) and values.type == VECTOR:
        raise TypeError(f"{field} must be a flat list, but has shape {values.data.shape}")
    if len(values) and values.type not in (TEXT, INTEGER):
        raise TypeError(f"{field} must be text or integers, but has type {type_name(values.type)}")
    return values


def as_columns(rows: Any, *, partial: bool) -> dict[str, Values]:
    """Equally long columns, "id" first. With `partial`, a column left out keeps its value."""
    named = _named_columns(rows, partial)
    given = dict(named)
    if len(given) < len(named):
        names = [name for name, _ in named]
        raise ValueError(f"rows has two columns named {max(names, key=names.count)!r}")
    if "id" not in given:
        hint = '; to use the index, pass rows.rename_axis("id")' * is_pandas(rows, "DataFrame")
        raise ValueError(f'rows needs a column "id", and has {listed(given) or "none"}{hint}')
    sets = [name for name, column in named if isinstance(column, set | frozenset)]
    if sets and len(named) > 1:
        raise TypeError(f"column {sets[0]!r} is a set, which has no order to match the others by")
    lead = next((name for name in ("id", *given) if index_of(given[name]) is not None), "id")
    index, ids = index_of(given[lead]), as_ids(given.pop("id"), "column 'id'")

    def of_row(row: int) -> str:
        if row >= len(ids):
            return ""
        return f"for id {(int if ids.type == INTEGER else str)(ids.data[row])!r:.60}"

    columns = {"id": ids}
    for name, column in given.items():
        place = Place(f"column {name!r}", of_row)
        if is_scalar(column):
            columns[name] = as_values([column], place).take(np.zeros(len(ids), int))
            continue
        match = Match(place.field, 0, f"column {lead!r}", 0)
        if (order := find_order(index_of(column), index, match)) is not None:
            column = column.iloc[order]
        columns[name] = as_values(column, place)
        if (count := len(columns[name])) != len(ids):
            raise ValueError(f"{place.field} has {count} values, but there are {len(ids)} ids")
    return columns


def _named_columns(rows: Any, partial: bool) -> list[tuple[str, Any]]:
    if is_pandas(rows, "DataFrame"):
        return _with_index(rows) if any(rows.shape) else [("id", [])]  # DataFrame([]) has no names
    if is_arrow(rows):
        from vecreduce import _arrow

        rows = _arrow.read(rows, "rows", keep_index=True)
        if (columns := columns_of(rows)) is not None:
            return [each for each in columns if not re.fullmatch(r"__index_level_\d+__", each[0])]
    elif isinstance(rows, Mapping) and "id" in rows and is_scalar(rows["id"]):
        return _from_records([rows], partial)
    elif (columns := columns_of(rows)) is not None:
        return columns
    elif isinstance(rows, Iterable) and not isinstance(rows, str):
        records = list(rows)
        if all(isinstance(record, Mapping) for record in records):
            return _from_records(records, partial)
    raise TypeError(
        f"rows is a {type(rows).__name__}; pass a dict of columns, a DataFrame, an Arrow table "
        "or a list of dicts"
    )


def _with_index(frame: Any) -> list[tuple[str, Any]]:
    """Named levels of the index are columns too. Unnamed numbers may be mere positions."""
    columns = [(str(name), column) for name, column in frame.items()]
    for level, name in enumerate(frame.index.names):
        if name is None and frame.index.nlevels == 1 and frame.index.inferred_type == "string":
            name = "id"
        if name is not None and str(name) not in dict(columns):
            columns.insert(level, (str(name), frame.index.get_level_values(level)))
    return columns


def _from_records(records: Sequence[Mapping[Any, Any]], partial: bool) -> list[tuple[str, Any]]:
    names = dict.fromkeys(name for record in records for name in record) or {"id": None}
    for record in records if partial else ():
        if lacking := [name for name in names if name not in record]:
            raise ValueError(
                f"the row with id {record.get('id')!r:.60} lacks {listed(lacking)}; "
                "all rows of one update must name the same columns"
            )
    return [(str(name), [record.get(name) for record in records]) for name in names]
