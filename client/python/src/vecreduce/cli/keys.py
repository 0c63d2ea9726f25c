"""Groups of rows, by keys that keep their spelling: 007 and 7 are two."""

import itertools
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal, InvalidOperation

import numpy as np

from vecreduce._arrays import Array
from vecreduce.cli.console import note, quoted
from vecreduce.cli.roles import fold
from vecreduce.cli.table import Text


def number_keys(keys: list[Text]) -> tuple[Array, list[Text]]:
    """Each row's group, with groups in ascending order of key, and the keys of each group."""
    groups = np.zeros(len(keys[0].cells), np.int64)
    ranked = [_rank(key.cells) for key in keys]
    for ranks, distinct in ranked:
        _, rows, groups = np.unique(
            groups * len(distinct) + ranks, return_index=True, return_inverse=True
        )
    return groups, [
        Text(key.name, [distinct[rank] for rank in ranks[rows]])
        for key, (ranks, distinct) in zip(keys, ranked, strict=True)
    ]


def _rank(cells: Sequence[str] | Array) -> tuple[Array, list[str]]:
    """Each cell's place among the distinct keys, and those."""
    composed = {cell: unicodedata.normalize("NFC", cell) for cell in set(cells)}
    distinct = _in_order(composed.values())
    places = {key: place for place, key in enumerate(distinct)}
    return np.array([places[composed[cell]] for cell in cells], np.int64), distinct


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
