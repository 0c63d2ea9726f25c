"""A command's input, from a file or on the server, with the names of its rows and columns."""

import dataclasses
import itertools
import math
import unicodedata
from argparse import Namespace
from collections.abc import Iterable, Sequence

import numpy as np

from vecreduce import Client, Resident
from vecreduce._arrays import Array
from vecreduce.cli.console import UsageError, listed, note, quoted
from vecreduce.cli.read import read_table
from vecreduce.cli.table import ReadOptions, Table, Text, fold
from vecreduce.cli.write import Column


@dataclasses.dataclass
class Input:
    tensor: Array | Resident
    table: Table

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape or ()

    @property
    def has_header(self) -> bool:
        return self.table.names is not None

    @property
    def names(self) -> list[str]:
        return self.table.names or [str(i) for i in range(math.prod(self.shape[1:]))]

    def row_names(self) -> list[str]:
        if not self.table.labels:
            return [str(row) for row in range(self.shape[0])]
        return [" ".join(row) for row in zip(*(t.cells for t in self.table.labels), strict=True)]

    def labels_at(self, rows: Array, prefix: str = "") -> list[Column]:
        """The labels of these rows. One that is no row's number, such as -1, has none."""
        return [
            (f"{prefix}_{name or 'label'}" if prefix else name, pick(cells, rows))
            for name, cells in self.table.labels
        ]


def pick(cells: Sequence[str], rows: Iterable[int]) -> list[str]:
    return [cells[row] if 0 <= row < len(cells) else "" for row in rows]


def read_options(args: Namespace) -> ReadOptions:
    given = {f.name: getattr(args, f.name, None) for f in dataclasses.fields(ReadOptions)}
    if getattr(args, "skip_nan", False):
        given["missing"] = given["missing"] or "nan"
    return ReadOptions(**{name: value for name, value in given.items() if value is not None})


def load(client: Client, path: str, options: ReadOptions) -> Input:
    """`path` is a file, "-" or @NAME, with one or two dimensions."""
    if path.startswith("@"):
        loaded = Input(client.tensor(path[1:]), Table(np.empty(0)))
    else:
        table = read_table(path, options)
        loaded = Input(table.values, table)
    if len(loaded.shape) > 2:
        raise UsageError(f"{path} has shape {loaded.shape}; this command takes 1 or 2 dimensions")
    return loaded


def load_input(client: Client, args: Namespace) -> Input:
    options = read_options(args)
    if args.input.startswith("@") and (
        options.columns or options.labels or options.key or options.weights
    ):
        raise UsageError(f"{args.input} is on the server, where columns cannot be chosen")
    return load(client, args.input, options)


def align_columns(queries: Input, corpus: Input) -> None:
    """Where both have names, columns are matched by them and not by position."""
    if not (queries.has_header and corpus.has_header):
        return
    ours, theirs = [*map(fold, queries.names)], [*map(fold, corpus.names)]
    if ours == theirs:
        return
    if sorted(ours) == sorted(set(theirs)):
        position = {name: i for i, name in enumerate(ours)}
        queries.tensor = queries.table.values[:, [position[name] for name in theirs]]
    elif set(ours) & set(theirs):
        odd = listed(sorted(set(ours) ^ set(theirs)) or ours)
        raise UsageError(f"the queries and the corpus differ in the columns {odd}; pass --columns")
    else:
        note("the queries and the corpus name their columns differently; matched them in order")


def number_keys(keys: list[Text]) -> tuple[Array, list[Text]]:
    """Each row's group, with groups in ascending order of key, and the keys of each group."""
    columns = [[unicodedata.normalize("NFC", cell) for cell in key.cells] for key in keys]
    ranks = [{cell: rank for rank, cell in enumerate(_in_order(column))} for column in columns]
    rows = list(zip(*columns, strict=True))
    groups = sorted(set(rows), key=lambda row: [*map(dict.__getitem__, ranks, row)])
    numbers = {group: number for number, group in enumerate(groups)}
    named = [Text(key.name, [group[i] for group in groups]) for i, key in enumerate(keys)]
    return np.array([numbers[row] for row in rows], np.int64), named


def _in_order(cells: Sequence[str]) -> list[str]:
    """The distinct keys: numbers by value, then text. Notes two that may be meant as one."""

    def meaning(cell: str) -> tuple[float, str]:
        try:
            value = int(cell) if cell.isdecimal() else float(cell)
        except ValueError:
            value = math.nan
        return (value, "") if value < math.inf else (math.inf, fold(cell).rstrip("."))

    ordered = sorted((meaning(cell), cell) for cell in set(cells))
    for (meant, one), (also_meant, other) in itertools.pairwise(ordered):
        if meant == also_meant:
            note(f"the keys {quoted(one)} and {quoted(other)} differ, so they are two groups")
            break
    return [cell for _, cell in ordered]
