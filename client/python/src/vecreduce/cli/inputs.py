"""A command's input, from a file or on the server, with the names of its rows and columns."""

import contextlib
import dataclasses
import math
import re
from argparse import Namespace
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from vecreduce import Client, NotFoundError, Resident
from vecreduce import Column as Handle
from vecreduce._arrays import Array
from vecreduce.cli.console import UsageError, listed, note, quoted
from vecreduce.cli.frame import Frame, ReadOptions, from_array
from vecreduce.cli.layout import find_list_layout
from vecreduce.cli.read import read_file, reading, source_name
from vecreduce.cli.roles import Kind, find_columns, fold, kind_of, names_rows, split_items
from vecreduce.cli.table import Table, Text, to_table, to_text
from vecreduce.cli.table_inputs import TableColumn, find_table_column
from vecreduce.cli.where import parse_where
from vecreduce.cli.write import Column


@dataclasses.dataclass
class Input:
    data: Array | Resident | TableColumn
    table: Table

    @property
    def tensor(self) -> Array | Resident | Handle:
        return self.data.column if isinstance(self.data, TableColumn) else self.data

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape or ()

    @property
    def has_header(self) -> bool:
        return self.table.names is not None

    @property
    def names(self) -> list[str]:
        return self.table.names or [str(i) for i in range(math.prod(self.shape[1:]))]

    @property
    def columns(self) -> Sequence[str] | None:
        """The names to match columns by, which a resident tensor has without a header."""
        if isinstance(self.data, Resident):
            return self.data.columns
        return None if self.table.positional else self.table.names

    def row_names(self) -> list[str]:
        if not self.table.labels:
            return [str(row) for row in range(self.shape[0])]
        rows = zip(*(text.cells for text in self.table.labels), strict=True)
        return [" ".join(map(str, row)) for row in rows]

    def labels_at(self, rows: Array, prefix: str = "") -> list[Column]:
        """The labels of these rows. One that is no row's number, such as -1, has none."""
        return [
            (f"{prefix}_{name or 'label'}" if prefix else name, pick(cells, rows))
            for name, cells in self.table.labels
        ]


def pick(cells: Sequence[str] | Array, rows: Iterable[int]) -> list[str] | Array:
    if isinstance(cells, np.ndarray):  # ids
        return np.fromiter((cells.item(r) if 0 <= r < len(cells) else None for r in rows), object)
    return [cells[row] if 0 <= row < len(cells) else "" for row in rows]


def read_options(args: Namespace) -> ReadOptions:
    given = {f.name: getattr(args, f.name, None) for f in dataclasses.fields(ReadOptions)}
    if getattr(args, "skip_nan", False):
        given["missing"] = given["missing"] or "nan"
    if "float" in (getattr(args, "dtype", None) or ""):
        given["round"] = True
    return ReadOptions(**{name: value for name, value in given.items() if value is not None})


def load(
    client: Client, paths: Sequence[str], options: ReadOptions, *, rows_are_vectors: bool = True
) -> list[Input]:
    """Each path is a file, "-" or @NAME. An option may name columns that only one of them has."""
    # Beside a file, --columns is about that.
    chosen = split_items(options.columns, ()) if all(path[:1] == "@" for path in paths) else []
    contents = [_content(client, path, options, chosen) for path in paths]
    frames = [content for content in contents if isinstance(content, Frame)]
    if _chooses_columns(options) and all(isinstance(content, Resident) for content in contents):
        raise UsageError(f"{paths[0]} is on the server, where columns cannot be chosen")
    inputs = []
    for path, content in zip(paths, contents, strict=True):
        if isinstance(content, Resident):
            if options.by_position:  # a view has no names for its columns
                content = content.reshape(content.shape or ())
            inputs.append(Input(content, Table(np.empty(0))))
            continue
        if isinstance(content, TableColumn):
            inputs.append(_column_input(content))
            continue
        own = _without_others_columns(options, content, frames)
        with reading(path):
            if isinstance(content, Frame):
                table = to_table(content, own, rows_are_vectors=rows_are_vectors)
            elif content.dtype.names or _chooses_columns(own):
                frame = from_array(source_name(path), content)
                table = to_table(frame, own, rows_are_vectors=bool(content.dtype.names))
            elif content.dtype.kind in "biuf":
                table = Table(content)
            else:
                raise UsageError(
                    f"the array has dtype {content.dtype}, but real numbers are needed"
                )
        inputs.append(Input(table.values, table))
    return inputs


def _column_input(source: TableColumn) -> Input:
    name, (_, *width) = source.column.name, source.shape
    names = [f"{name}_{i}" for i in range(width[0])] if width else [name]
    return Input(source, Table(np.empty(0), names, positional=True))


def _content(
    client: Client, path: str, options: ReadOptions, chosen: list[str]
) -> Frame | Array | Resident | TableColumn:
    if path.startswith("@"):
        if ":" not in path:
            with contextlib.suppress(NotFoundError):
                return client.tensor(path[1:])
        return find_table_column(client, path[1:], chosen)
    with reading(path):
        return read_file(path, options)


def _chooses_columns(options: ReadOptions) -> bool:
    return bool(options.columns or options.labels or options.key or options.weights)


def _without_others_columns(
    options: ReadOptions, content: Frame | Array, frames: list[Frame]
) -> ReadOptions:
    names = content.names if isinstance(content, Frame) else [""] * math.prod(content.shape[1:])

    def own(wanted: Sequence[str]) -> list[str]:
        return [
            item
            for item in split_items(wanted, names)
            if _found(item, names) or not any(_found(item, frame.names) for frame in frames)
        ]

    columns = options.columns if any(names) else own(options.columns)
    return dataclasses.replace(options, columns=columns, labels=own(options.labels))


def _found(item: str, names: Sequence[str]) -> list[int]:
    try:
        return find_columns([item], names)
    except UsageError:
        return []


def load_keys(path: str, rows: int, options: ReadOptions) -> Text:
    """One key for each of `rows` rows, as the file spells it."""
    with reading(path):
        frame = _read_list(path, rows, ReadOptions(encoding=options.encoding), "the input")
        fields = [field for field in frame.fields if not field.is_index] or frame.fields
        if len(fields) != 1:
            raise UsageError(f"there are {len(fields)} columns, but a file of keys must have one")
        return Text("key", to_text(fields[0]).cells)


def load_labels(path: str, corpus: Input, options: ReadOptions) -> None:
    """Names the rows of `corpus`, from a list of labels or from the file that it was made of."""
    with reading(path):
        frame = _read_list(path, corpus.shape[0], options, "the corpus")
        kinds = [kind_of(field) for field in frame.fields]
        named = {
            i
            for item in split_items(options.labels, frame.names)
            for i in _found(item, frame.names)
        }
        named |= {i for i, field in enumerate(frame.fields) if names_rows(field, kinds[i])}
        if len(kinds) == 1 and kinds[0] is not Kind.VECTORS:
            named = {0}
    corpus.table.labels = [to_text(frame.fields[i]) for i in sorted(named)]
    values = [name for i, name in enumerate(frame.names) if i not in named]
    if frame.has_header and not corpus.has_header:
        width = math.prod(corpus.shape[1:])
        corpus.table.names = values if len(values) == width else [str(i) for i in range(width)]


def _read_list(path: str, rows: int, options: ReadOptions, owner: str) -> Frame:
    """Where nothing else tells a header from the rows below it, their number does."""
    frame = read_file(path, options, find_list_layout)
    if not isinstance(frame, Frame):
        frame = from_array(source_name(path), frame)
    if frame.lines is not None and not frame.has_header and options.header is not False:
        if len(frame) == rows + 1:
            for field in frame.fields:
                field.name, field.cells = field.cells[0].as_py(), field.cells[1:]
            frame.has_header = True
            note(f"{frame.source}: took {frame.place(0)} ({quoted(frame.names[0])}) for a header")
        elif len(frame) == rows and frame.empty_lines:
            raise UsageError(
                f"line {frame.empty_lines[0]} is empty, so the first may be a header or a row;"
                " fill the line in, or remove it"
            )
    if len(frame) != rows:
        raise UsageError(f"the file has {len(frame)} rows, but {owner} has {rows}")
    return frame


def match_columns(client: Client, source: Input, names: Sequence[str] | None, both: str) -> None:
    """Puts the columns of `source` in the order of `names`, if it has names too."""
    if not source.columns:
        return
    # Columns without names are known by their numbers, which pandas gives them as names.
    ours, numbers = list(source.columns), [str(i) for i in range(len(source.columns))]
    if not names and sorted(ours) != sorted(numbers):
        return
    theirs = list(names or numbers)
    if sorted(ours) != sorted(theirs):
        ours, theirs = [*map(fold, ours)], [*map(fold, theirs)]
    if ours == theirs:
        return
    if sorted(ours) == sorted(set(theirs)):
        position = {name: i for i, name in enumerate(ours)}
        rows: Any = client.get(source.data) if isinstance(source.data, Resident) else source.data
        source.data = rows[:, [position[name] for name in theirs]]
    elif set(ours) & set(theirs) or not (
        numbers in (ours, theirs) or (_merely_count(ours) and _merely_count(theirs))
    ):
        odd = listed(sorted(set(ours) ^ set(theirs)) or ours)
        raise UsageError(
            f"{both} differ in the columns {odd}; choose with --columns, or pass --by-position"
        )


def _merely_count(names: list[str]) -> bool:
    """As 0, 1, 2 and v1, v2, v3 do."""
    first = re.fullmatch(r"(.*?)([01])", names[0])
    return bool(first and names == [f"{first[1]}{int(first[2]) + i}" for i in range(len(names))])


def check_dimensions(path: str, source: Input) -> None:
    if len(source.shape) > 2:
        raise UsageError(f"{path} has shape {source.shape}; this command takes 1 or 2 dimensions")


def names_to_keep(source: Input) -> Sequence[str] | None:
    """Those of the columns, if they tell them apart."""
    names = source.columns
    return names if names and all(names) and len(set(names)) == len(names) else None


def where_for(source: Input, args: Namespace) -> dict[str, Any] | None:
    if isinstance(source.data, TableColumn):
        return parse_where(args.where, source.data.info)
    if args.where:
        raise UsageError("--where picks rows of a table, so it needs an input such as @docs:year")
    return None


def label_with_ids(client: Client, source: Input, where: dict[str, Any] | None) -> None:
    if isinstance(source.data, TableColumn):
        source.table.labels = [Text("id", source.data.fetch_ids(client, where))]
