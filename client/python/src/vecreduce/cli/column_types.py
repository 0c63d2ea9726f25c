"""The type that a file's column has in a table, and its cells read as that type."""

import ast
import contextlib
import json
import re
from collections.abc import Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from vecreduce.cli.cells import (
    CellError,
    find_decimal_mark,
    is_missing,
    looks_like_vector,
    looks_numeric,
    read_numbers,
    without_missing,
)
from vecreduce.cli.console import quoted
from vecreduce.cli.frame import Cells, ReadOptions, first_true, is_list, is_number, is_string
from vecreduce.cli.table import as_lists
from vecreduce.cli.times import looks_like_time, read_times

TYPES = ("text", "integer", "number", "boolean", "timestamp", "text_list", "vector")

_SAMPLE_CELLS = 1000
_TRUE, _FALSE = ("true", "t", "yes", "y", "1"), ("false", "f", "no", "n", "0")
_PLAIN_INTEGER = r"^(0|-?[1-9]\d*)$"
# Digits whose spelling matters: 007, a telephone number, or more of them than INT64 holds.
_CODE = r"^(0\d+|\+\d{8,}|\d{20,})$"
# As JSON, Python and NumPy print one.
_LIST = re.compile(r"""\[\s*(["'].*["']\s*)?\]""", re.DOTALL)
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)

# Where most cells look like one of these, the column is that, and any other cell is an error.
_LOOKS: dict[str, Callable[[str], Any]] = {
    "boolean": lambda cell: cell.lower() in ("true", "false"),
    "text_list": _LIST.fullmatch,
    "vector": looks_like_vector,
    "timestamp": looks_like_time,
    "number": looks_numeric,
}


def guess_type(cells: Cells, *, spelled: bool) -> str | None:
    """For a column of text. Unless it is `spelled`, as in CSV, the format has its own numbers.

    "number" may yet prove to be integers, and None means that no cell has a value.
    """
    present = without_missing(cells).drop_null()
    if not len(present):
        return "text" if pc.any(pc.not_equal(cells, "")).as_py() and not spelled else None
    sample = present[:: max(len(present) // _SAMPLE_CELLS, 1)].to_pylist()
    for kind in _LOOKS if spelled else ("vector", "timestamp"):
        if 2 * sum(bool(_LOOKS[kind](cell)) for cell in sample) > len(sample):
            is_code = kind == "number" and pc.any(pc.match_substring_regex(present, _CODE)).as_py()
            return "text" if is_code else kind
    return "text"


def read_ids(cells: Cells, kind: str | None) -> Cells:
    """Spelled ids are integers only where that changes the spelling of none."""
    if (row := first_true(pc.equal(cells.fill_null(""), ""))) is not None:
        raise CellError(row, "the id is missing")
    if kind == "text":
        return cells
    odd = first_true(pc.invert(pc.match_substring_regex(cells, _PLAIN_INTEGER)))
    if odd is None:
        with contextlib.suppress(pa.ArrowInvalid):
            return cells.cast(pa.int64())
        odd = next(i for i, cell in enumerate(cells.to_pylist()) if not _fits(cell))
    if kind is None:
        return cells
    raise CellError(odd, f"{quoted(cells[odd].as_py())} is text, but the table's ids are integers")


def read_as(
    cells: Cells, kind: str, options: ReadOptions, delimiter: str, place: Callable[[int], str]
) -> Cells:
    """A column of text as `kind`."""
    if kind == "text":
        return cells
    if kind == "vector":
        return read_vectors(cells, options)
    if kind == "text_list":
        return _read_lists(cells)
    present = without_missing(cells)
    if kind == "timestamp":
        return read_times(present, options.dates)
    if kind == "boolean":
        return _read_booleans(present)
    mark = options.decimal or find_decimal_mark(cells, delimiter, place)
    numbers = read_numbers(cells, mark, round=options.round and kind != "integer")
    if kind == "number" and pc.any(pc.match_substring(cells, mark)).as_py():
        with contextlib.suppress(pa.ArrowInvalid):  # 2.0 is a number, if that rounds no other
            return numbers.cast(pa.float64())
    return numbers


def holds_vectors(cells: Cells, kind: str | None) -> bool:
    """Whether these are lists of numbers. In quotes, only fractions tell those from tags."""
    if not is_list(cells.type) or kind not in (None, "vector"):
        return False
    if not is_string(cells.type.value_type):
        return is_number(cells.type.value_type)
    first: list[Any] = next(filter(None, cells[:_SAMPLE_CELLS].to_pylist()), [])
    return kind == "vector" or looks_like_vector(" ".join(map(str, first)))


def read_vectors(cells: Cells, options: ReadOptions) -> Cells:
    """From lists or their spellings: FLOAT64, unless they are integers that it would round."""
    vectors = as_lists(cells, options)
    if (index := first_true(vectors.flatten().is_null())) is not None:
        row = pc.list_parent_indices(vectors)[index].as_py()
        raise CellError(row, "the vector lacks one of its numbers")
    try:
        return vectors.cast(pa.large_list(pa.float64()))
    except pa.ArrowInvalid:
        return vectors


def convert(cells: Cells, kind: str) -> Cells:
    """A column that has a type of its own, as another."""
    targets = {"text": pa.large_string(), "integer": pa.int64(), "number": pa.float64()}
    if kind == "text_list" and not is_string(cells.type):
        targets[kind] = pa.large_list(pa.large_string())
    if kind == "boolean":
        return _read_booleans(cells.cast(pa.string()))
    if kind == "timestamp" and not pa.types.is_temporal(cells.type) and cells.drop_null():
        raise CellError(0, "a number may count seconds or milliseconds; write dates instead")
    try:
        return cells.cast(targets[kind]) if kind in targets else cells
    except pa.ArrowException as error:
        raise CellError(0, f"the column cannot be read as {kind}: {error}") from None


def _fits(digits: str) -> bool:
    return len(digits) <= 20 and -(2**63) <= int(digits) < 2**63


def _read_booleans(cells: Cells) -> Cells:
    words = pc.utf8_lower(cells)
    known = pc.is_in(words, pa.array([*_TRUE, *_FALSE, None], words.type))
    if (row := first_true(pc.invert(known))) is not None:
        raise CellError(row, f"{quoted(cells[row].as_py())} is neither true nor false")
    return pc.if_else(cells.is_valid(), pc.is_in(words, pa.array(_TRUE, words.type)), None)


def _read_lists(cells: Cells) -> Cells:
    lists: list[list[str] | None] = []
    for row, cell in enumerate(cells.to_pylist()):
        try:
            lists.append(None if cell is None or is_missing(cell) else _read_list(cell))
        except (ValueError, SyntaxError):
            raise CellError(row, f'{quoted(cell)} is not a list such as ["a", "b"]') from None
    return pa.array(lists, pa.large_list(pa.large_string()))


def _read_list(cell: str) -> list[str]:
    """A list in brackets, or else words with commas, semicolons or bars between them."""
    if not _LIST.fullmatch(cell):
        if re.search(r"""[][{}"]""", cell):
            raise ValueError(cell)
        return [item.strip() for item in re.split(r"[,;|]", cell) if item.strip()]
    if _QUOTED.sub("", cell[1:-1]).strip(", \t\n"):
        raise ValueError(cell)
    items = _QUOTED.findall(cell)
    return [json.loads(item) if item[0] == '"' else ast.literal_eval(item) for item in items]
