"""Groups of rows, by keys that keep their spelling: 007 and 7 are two."""

import itertools
import unicodedata
from collections.abc import Iterable
from decimal import Decimal, InvalidOperation

import numpy as np

from vecreduce._arrays import Array
from vecreduce.cli.console import note, quoted
from vecreduce.cli.roles import fold
from vecreduce.cli.table import Text


def number_keys(keys: list[Text]) -> tuple[Array, list[Text]]:
    """Each row's group, with groups in ascending order of key, and the keys of each group."""
    columns = [[unicodedata.normalize("NFC", cell) for cell in key.cells] for key in keys]
    ranks = [{cell: rank for rank, cell in enumerate(_in_order(column))} for column in columns]
    rows = list(zip(*columns, strict=True))
    groups = sorted(set(rows), key=lambda row: [*map(dict.__getitem__, ranks, row)])
    numbers = {group: number for number, group in enumerate(groups)}
    named = [Text(key.name, [group[i] for group in groups]) for i, key in enumerate(keys)]
    return np.array([numbers[row] for row in rows], np.int64), named


def _in_order(cells: Iterable[str]) -> list[str]:
    """The distinct keys: numbers by value, then text. Notes two that may be meant as one."""
    ordered = sorted((_meaning(cell), cell) for cell in set(cells))
    for (meant, one), (also_meant, other) in itertools.pairwise(ordered):
        if meant == also_meant:
            note(f"the keys {quoted(one)} and {quoted(other)} differ, so they are two groups")
            break
    return [cell for _, cell in ordered]


def _meaning(cell: str) -> tuple[Decimal, str]:
    last = Decimal("Infinity")
    try:
        if (value := Decimal(cell)) < last:
            return value, ""
    except InvalidOperation:  # text, or NaN
        pass
    return last, fold(cell).rstrip(".")
