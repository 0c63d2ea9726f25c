"""A file's rows as the named columns of a table."""

import dataclasses
import itertools
import re
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vecreduce import ColumnInfo
from vecreduce._arrays import Array
from vecreduce.cli import column_types
from vecreduce.cli.cells import CellError
from vecreduce.cli.console import UsageError, listed, note, quoted
from vecreduce.cli.frame import Cells, Field, Frame, ReadOptions, from_array, is_string
from vecreduce.cli.inputs import read_options
from vecreduce.cli.layout import find_record_layout
from vecreduce.cli.read import read_file, reading, source_name
from vecreduce.cli.roles import Kind, find_columns, fold, kind_of
from vecreduce.cli.table import check_last_label, locating, to_table
from vecreduce.cli.write import needs_guard

Schema = Mapping[str, ColumnInfo]

_ID_NAMES = ("id", "ids")
# Columns that count up are one vector if they are named so, or if there are this many.
_VECTOR_STEM = re.compile(r"((v|x|e|d|f|dim|emb|embeddings?|vec|vector|feature)[_. ]?)?")
_MANY_COLUMNS = 16


def read_rows(args: Namespace, schema: Schema) -> dict[str, Any]:
    """What `upsert` or `update` writes. `schema` is the table's, or empty for a new one."""
    options = dataclasses.replace(read_options(args), columns=(), round=args.round)
    id_names = [args.id] if args.id else _ID_NAMES
    with reading(args.input):
        content = read_file(
            args.input,
            options,
            lambda file: find_record_layout(file, id_names),
            all_arrays=True,
        )
        if not isinstance(content, Frame) and (content.dtype.names or args.id or args.vector):
            content = from_array(source_name(args.input), content)
        if isinstance(content, Frame):
            rows = _from_frame(content, args, options, schema)
        else:
            rows = {_vector_name(schema, ()): _as_vectors(content)}
    if args.ids_from is not None:
        rows["id"] = read_id_list(args.ids_from, _id_type(args, schema), len(content))
    elif args.first_id is not None:
        ids = pa.array(np.arange(len(content)) + args.first_id)
        rows["id"] = ids.cast(pa.string()) if _id_type(args, schema) == "text" else ids
    elif "id" not in rows:
        raise UsageError(
            f"{source_name(args.input)} has no ids; name their column with --id, "
            "or pass --ids-from FILE or --first-id 0"
        )
    _note_repeats(rows["id"], source_name(args.input))
    return rows


def read_id_list(path: str, kind: str | None, count: int | None = None) -> Cells:
    """From a file with one id on each line, or with a column of them."""
    with reading(path):
        frame = read_file(
            path, ReadOptions(), lambda file: find_record_layout(file, _ID_NAMES, is_list=True)
        )
        if not isinstance(frame, Frame):
            frame = from_array(source_name(path), frame)
        column = 0 if len(frame.fields) == 1 else _find_ids(frame, None)
        if column is None:
            raise UsageError(f"none of the columns {listed(frame.names)} is named id")
        if count not in (None, len(frame)):
            raise UsageError(f"the file has {len(frame)} ids, but there are {count} rows")
        return _read_ids(frame, column, kind, forced=False)


def _from_frame(
    frame: Frame, args: Namespace, options: ReadOptions, schema: Schema
) -> dict[str, Any]:
    if frame.delimiter:
        fields = [dataclasses.replace(each, name=_bare(each.name)) for each in frame.fields]
        frame = dataclasses.replace(frame, fields=fields)
    elsewhere = args.ids_from is not None or args.first_id is not None
    ids = None if elsewhere else _find_ids(frame, args.id)
    chosen = find_columns(args.columns, frame.names) if args.columns else range(len(frame.fields))
    rest = [i for i in dict.fromkeys(chosen) if i != ids]
    if unnamed := [i for i in rest if frame.fields[i].is_index and not frame.names[i]]:
        note(f"{frame.source}: left out {frame.title(unnamed[0])}, an index without a name")
    rest = [i for i in rest if i not in unnamed]

    rows: dict[str, Any] = {}

    def add(name: str, cells: Any) -> None:
        # A header in other letters must not add a column beside the table's own, and blank that.
        name = name if name in schema else next((n for n in schema if fold(n) == fold(name)), name)
        if fold(name) in map(fold, rows) or (name == "id" and elsewhere):
            raise UsageError(f"two columns would be named {quoted(name)}; choose with --columns")
        rows[name] = cells

    if ids is not None:
        if frame.delimiter and options.skip_footer is None:
            check_last_label(frame, frame.fields[ids].cells[-1].as_py())
        forced = any(fold(name) == "id" for name, _ in args.type or ())
        add("id", _read_ids(frame, ids, _id_type(args, schema), forced=forced))
    forced_types = {
        column: kind
        for name, kind in args.type or ()
        if fold(name) != "id"
        for column in find_columns([name], frame.names)
    }
    known = {fold(name): column.type for name, column in schema.items() if not column.provisional}
    untyped = [i for i in rest if i not in forced_types and fold(frame.names[i]) not in known]
    for name, columns in _named_vectors(frame, rest, args.vector or ()) or _evident_vector(
        frame, rest, untyped, schema
    ):
        add(name, _joined(frame, columns, options))
        rest = [i for i in rest if i not in columns]
    for i in rest:
        field = frame.fields[i]
        if not field.name and kind_of(field) is Kind.EMPTY:
            continue
        if not field.name:
            raise UsageError(f"{frame.title(i)} has no name; give it a header, or use --columns")
        if field.has_gaps and args.command == "update":
            raise UsageError(f"some records lack {quoted(field.name)}; update needs it in each")
        add(field.name, _read_column(frame, i, forced_types.get(i), known, options))
    return rows


def _id_type(args: Namespace, schema: Schema) -> str | None:
    forced: list[str] = [kind for name, kind in args.type or () if fold(name) == "id"]
    settled = schema and not schema["id"].provisional
    return forced[0] if forced else schema["id"].type if settled else None


def _find_ids(frame: Frame, wanted: str | None) -> int | None:
    """An index without a name counts only if it is words, since numbers may be positions."""
    if wanted is not None:
        if len(found := find_columns([wanted], frame.names)) != 1:
            raise UsageError("--id takes one column")
        return found[0]
    for name in _ID_NAMES:
        if name in map(fold, frame.names):
            return find_columns([name], frame.names)[0]
    for i, field in enumerate(frame.fields):
        leads = field.is_index or (i == 0 and not frame.has_header)
        if leads and not field.name and kind_of(field) is Kind.TEXT:
            return i
    return None


def _bare(text: str) -> str:
    return text[1:] if text.startswith("'") and needs_guard(text) else text


def _unguarded(frame: Frame, column: int) -> Field:
    """Without the ' that `get` puts before text that a spreadsheet would run as a formula."""
    field = frame.fields[column]
    if not (frame.delimiter and is_string(field.cells.type)):
        return field
    marked = pc.starts_with(field.cells, "'").fill_null(False)
    texts = field.cells.filter(marked).to_pylist()
    if not any(map(needs_guard, texts)):
        return field
    note(f"{frame.source}: removed the ' that keeps cells of {frame.title(column)} from running")
    bare = pa.array(list(map(_bare, texts)), field.cells.type)
    return dataclasses.replace(field, cells=pc.replace_with_mask(field.cells, marked, bare))


def _read_ids(frame: Frame, column: int, kind: str | None, *, forced: bool) -> Cells:
    field = _unguarded(frame, column)
    with locating(frame, [column]):
        if is_string(field.cells.type) and (not field.typed or (forced and kind == "integer")):
            return column_types.read_ids(field.cells, kind)
        if field.cells.null_count:
            raise CellError(pc.index(field.cells.is_null(), True).as_py(), "the id is missing")
        # JSON spells 7 and "7" apart only as its writer happened to.
        if kind and (forced or (frame.is_text and kind == "text")):
            return column_types.convert(field.cells, kind)
    return field.cells


def _read_column(
    frame: Frame, column: int, forced: str | None, known: Mapping[str, str], options: ReadOptions
) -> Cells:
    field = _unguarded(frame, column)
    cells, kind = field.cells, forced or known.get(fold(field.name))
    with locating(frame, [column]) as place:
        if not is_string(cells.type):
            if frame.is_text and column_types.holds_vectors(cells, kind):
                return column_types.read_vectors(cells, options)
            return column_types.convert(cells, forced) if forced else cells
        if frame.delimiter:
            cells = pc.if_else(pc.equal(cells, ""), None, cells)
        if kind is None and frame.of_table:
            return cells
        if kind is None:
            kind = column_types.guess_type(cells, spelled=not field.typed)
            if kind == "timestamp" and not frame.is_text:  # the format has times of its own
                kind = "text"
        if kind is None:
            if words := cells.drop_null():
                note(
                    f"{frame.source}: took {quoted(words[0].as_py())} in {frame.title(column)} for "
                    f"no value; if it is text, pass --type {quoted(field.name + '=text')}"
                )
            return pa.nulls(len(cells))
        try:
            cells = column_types.read_as(
                cells, kind, options, frame.delimiter, lambda i: f"{frame.source}: {place(i)}"
            )
        except CellError as error:
            cause = re.sub(
                r"(, or if the column is text|, or leave the column out).*", "", str(error)
            )
            if not forced and fold(field.name) not in known:
                cause += f"; if the column is text, pass --type {quoted(field.name + '=text')}"
            raise CellError(error.index, cause) from None
        return column_types.convert(cells, forced) if forced in ("integer", "number") else cells


def _named_vectors(
    frame: Frame, columns: Sequence[int], asked: Sequence[str]
) -> list[tuple[str, list[int]]]:
    """Those of --vector, with the columns that each is made of."""
    unnamed = [] if frame.has_header else list(columns)
    groups = []
    for name, _, members in (item.partition("=") for item in asked):
        found = find_columns([members], frame.names) if members else unnamed
        groups.append((name, found or _find_series(frame, columns)))
        if not groups[-1][1]:
            raise UsageError(f"say which columns make the vector, as in --vector {name}=x,y,z")
    return groups


def _evident_vector(
    frame: Frame, columns: Sequence[int], untyped: Sequence[int], schema: Schema
) -> list[tuple[str, list[int]]]:
    """Numbers without a header, or a series among the columns to which nothing gives a type."""
    if frame.has_header:
        series = [] if frame.of_table else _find_series(frame, untyped)
        if series and any(kind_of(frame.fields[i]) is Kind.VECTORS for i in columns):
            series = []
    elif any(kind_of(frame.fields[i]) is Kind.TEXT for i in columns):
        raise UsageError('the columns have no names; start with a header that has "id"')
    else:
        series = list(columns)
    if not series:
        return []
    name = _vector_name(schema, frame.names)
    if frame.has_header:
        ends = " to ".join(quoted(frame.names[i]) for i in (series[0], series[-1]))
        note(f"{frame.source}: joined the columns {ends} into the vector {quoted(name)}")
    return [(name, series)]


def _find_series(frame: Frame, columns: Sequence[int]) -> list[int]:
    """Columns named like v0, v1 and v2, in that order."""
    numbered = sorted(
        (match[1], int(match[2]), i)
        for i in columns
        if (match := re.fullmatch(r"(.*?)(\d{1,9})", fold(frame.names[i])))
    )
    found = []
    for stem, group in itertools.groupby(numbered, lambda entry: entry[0]):
        _, numbers, members = zip(*group, strict=True)
        counts = numbers[0] < 2 and numbers == tuple(range(numbers[0], numbers[0] + len(numbers)))
        enough = len(members) >= (2 if _VECTOR_STEM.fullmatch(stem) else _MANY_COLUMNS)
        if counts and enough and _are_numbers([frame.fields[i] for i in members]):
            found.append(list(members))
    if len(found) > 1:
        raise UsageError("several runs of columns may be vectors; name each with --vector NAME=A:Z")
    return found[0] if found else []


def _are_numbers(fields: Sequence[Field]) -> bool:
    return set(map(kind_of, fields)) - {Kind.EMPTY} == {Kind.NUMBERS}


def _vector_name(schema: Schema, taken: Sequence[str]) -> str:
    names = [n for n, column in schema.items() if column.type == "vector" and n not in taken]
    if len(names) > 1:
        raise UsageError(f"the vectors could be {listed(names)}; choose with --vector NAME")
    return names[0] if names else "embedding"


def _joined(frame: Frame, columns: list[int], options: ReadOptions) -> Array:
    """A row with no numbers at all has no vector."""
    numbers = dataclasses.replace(frame, fields=[frame.fields[i] for i in columns])
    whole = dataclasses.replace(options, columns=[":"], missing="nan", round=True, skip_footer=0)
    vectors = to_table(numbers, whole, rows_are_vectors=False).values
    if vectors.dtype.kind == "f":
        gaps = np.isnan(vectors)
        if len(rows := np.flatnonzero(gaps.any(axis=1) & ~gaps.all(axis=1))):
            raise UsageError(f"{frame.place(rows[0])}: the vector lacks one of its numbers")
    return vectors


def _as_vectors(array: Array) -> Array:
    if array.ndim != 2:
        raise UsageError(f"the array has shape {array.shape}; vectors must be [rows, width]")
    return array


def _note_repeats(ids: Cells, source: str) -> None:
    if is_string(ids.type) or pa.types.is_integer(ids.type):
        counts = pc.value_counts(ids)
        if repeated := counts.filter(pc.greater(counts.field("counts"), 1)).field("values"):
            shown = listed([str(value) for value in repeated[:9].to_pylist()])
            note(f"{source}: ids come more than once, and the last row of each counts: {shown}")
