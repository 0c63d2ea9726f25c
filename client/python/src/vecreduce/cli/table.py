"""Makes a matrix with its labels of a file's columns, whatever the format."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vecreduce import _arrow
from vecreduce._arrays import Array
from vecreduce.cli.cells import (
    EXACT_LIMIT,
    CellError,
    find_decimal_mark,
    read_numbers,
    split_vectors,
    would_round,
)
from vecreduce.cli.console import UsageError, note, quoted
from vecreduce.cli.frame import (
    Cells,
    Field,
    Frame,
    ReadOptions,
    first_true,
    is_list,
    is_string,
    whole,
)
from vecreduce.cli.roles import Kind, assign_roles, check_dimensions, kind_of

_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe|gesamt", re.IGNORECASE)


class Text(NamedTuple):
    name: str
    cells: Sequence[str] | Array
    """An array for the ids of a table's rows, which may be integers."""


@dataclass
class Table:
    values: Array
    """[rows, columns], except that an array's file keeps its own shape."""
    names: list[str] | None = None
    """Of the columns of `values`, if the file has a header."""
    labels: list[Text] = field(default_factory=list)
    keys: list[Text] = field(default_factory=list)
    weights: Array | None = None
    are_integers: bool = False
    """Whether the file has only integers, even if `values` holds them as floats."""
    positional: bool = False
    """Whether `names` were made up, for the elements of one column of vectors."""


def to_table(frame: Frame, options: ReadOptions, *, rows_are_vectors: bool) -> Table:
    """Without `rows_are_vectors` each column gets its own result, so an extra one does no harm."""
    kinds = [kind_of(field) for field in frame.fields]
    roles = assign_roles(frame, kinds, options, rows_are_vectors=rows_are_vectors)
    spelled = [
        i
        for i in roles.values + roles.weights
        if kinds[i] is not Kind.VECTORS and is_string(frame.fields[i].cells.type)
    ]
    parsed = _parse(frame, spelled, options) if spelled else {}

    are_integers = not options.round

    def numbers(column: int) -> Array:
        nonlocal are_integers
        cells = frame.fields[column].cells
        with locating(frame, [column]):
            is_vectors = kinds[column] is Kind.VECTORS
            array = _to_array(as_lists(cells, options) if is_vectors else parsed.get(column, cells))
            are_integers &= array.dtype.kind in "iu"
            return _filled(array, cells, options)

    blocks = [numbers(column) for column in roles.values]
    names = []
    for column, block in zip(roles.values, blocks, strict=True):
        name = frame.fields[column].name
        names += [name] if block.ndim == 1 else [f"{name}_{i}" for i in range(block.shape[1])]
    table = Table(
        values=_side_by_side(frame, roles.values, blocks, options),
        names=names if frame.has_header else None,
        labels=[to_text(frame.fields[i]) for i in roles.labels],
        keys=[to_text(frame.fields[i]) for i in roles.keys],
        positional=len(blocks) == 1 and blocks[0].ndim == 2,
    )
    for column in roles.weights:
        table.weights = numbers(column)
    table.are_integers = are_integers
    if frame.delimiter and options.skip_footer is None:
        _check_for_total(frame, table)
    if rows_are_vectors and not options.columns:
        check_dimensions(frame, roles.values, blocks)
    return table


def to_text(field: Field) -> Text:
    """Different values of any type give different text, and a missing one gives none."""
    cells = field.cells
    if pa.types.is_floating(cells.type):
        numbers = cells.to_numpy(zero_copy_only=False) + 0  # -0 becomes 0
        return Text(field.name, ["" if x != x else str(x).removesuffix(".0") for x in numbers])
    if pa.types.is_timestamp(cells.type):  # Python's own type has no nanoseconds
        cells = pc.replace_substring_regex(cells.cast(pa.string()), r"\.0+(Z|[-+]|$)", r"\1")
    return Text(field.name, ["" if cell is None else str(cell) for cell in cells.to_pylist()])


@contextlib.contextmanager
def locating(frame: Frame, columns: list[int]) -> Iterator[Callable[[int], str]]:
    """Turns an index into these columns, laid end to end, into its place in the file."""

    def place(index: int) -> str:
        column, row = divmod(index, max(len(frame), 1))
        return f"{frame.place(row)}, {frame.title(columns[column])}"

    try:
        yield place
    except CellError as error:
        raise UsageError(f"{place(error.index)}: {error}") from None


def _parse(frame: Frame, columns: list[int], options: ReadOptions) -> dict[int, Cells]:
    """Reads columns of text together, as they share a decimal mark and may be very many."""
    cells, rows = pa.chunked_array([frame.fields[i].cells for i in columns]), len(frame)
    with locating(frame, columns) as place:
        mark = options.decimal or find_decimal_mark(
            cells, frame.delimiter, lambda index: f"{frame.source}: {place(index)}"
        )
        numbers = read_numbers(cells, mark, round=options.round)
    numbers = whole(numbers)
    return {column: numbers.slice(i * rows, rows) for i, column in enumerate(columns)}


def as_lists(vectors: Cells, options: ReadOptions) -> Cells:
    """Lists of numbers, all of one length, for a column of lists or of their spellings."""
    lists = split_vectors(vectors) if is_string(vectors.type) else vectors
    if not is_list(lists.type):
        return lists
    lengths = pc.list_value_length(lists)
    usual = pc.mode(lengths)[0]["mode"] if len(lists) else 0
    if (row := first_true(pc.not_equal(lengths, usual))) is not None:
        raise CellError(row, f"the vector has {lengths[row]} numbers, but others have {usual}")
    if not is_string(lists.type.value_type):
        return lists
    try:
        numbers = read_numbers(lists.flatten(), ".", round=options.round)
    except CellError as error:
        raise CellError(pc.list_parent_indices(lists)[error.index].as_py(), str(error)) from None
    offsets = np.append(0, lengths.fill_null(0).to_numpy().cumsum())
    return pa.LargeListArray.from_arrays(offsets, numbers, mask=lists.is_null())


def _to_array(numbers: Cells) -> Array:
    """[rows], or [rows, width] for vectors. Missing numbers are masked."""
    try:
        array = _arrow.to_numbers(pa.chunked_array([numbers]), "it")
    except (TypeError, ValueError) as error:
        raise CellError(0, str(error)) from None
    return array.reshape(len(array), math.prod(array.shape[1:])) if array.ndim > 2 else array


def _filled(array: Array, cells: Cells, options: ReadOptions) -> Array:
    """Gives missing numbers their meaning. `cells` are the numbers as the file has them."""
    if not np.ma.is_masked(array):
        return np.asarray(array, np.uint8 if array.dtype == bool else None)
    absent, zeroed = np.ma.getmaskarray(array), np.ma.filled(array, 0)
    if options.missing is None:
        row = np.argwhere(absent)[0, 0]
        seen = "a value is missing"
        if array.ndim == 1 and isinstance(cell := cells[row].as_py(), str):
            seen = f"{quoted(cell)} marks a missing value" if cell else "the cell is empty"
        raise CellError(row, f"{seen}; fill it in, or pass --missing nan or zero")
    if options.missing == "zero":
        return zeroed
    _check_exact(zeroed, options)
    return np.where(absent, np.nan, zeroed)


def _check_exact(block: Array, options: ReadOptions) -> None:
    """That FLOAT64 holds these numbers, unless they may be rounded."""
    if block.dtype.kind in "iu" and not options.round:
        for index in np.argwhere(abs(block.astype(np.float64)) >= EXACT_LIMIT):
            if float(number := int(block[tuple(index)])) != number:
                raise CellError(index[0], would_round(number))


def _side_by_side(
    frame: Frame, columns: list[int], blocks: list[Array], options: ReadOptions
) -> Array:
    dtype = np.result_type(*{block.dtype for block in blocks})
    if frame.is_text and dtype.kind != "f":
        # Text is FLOAT64, but for whole numbers so large that it might round them or their sum.
        total = sum(abs(block.astype(np.float64)).sum() for block in blocks)
        dtype = dtype if total >= EXACT_LIMIT and not options.round else np.dtype(np.float64)
    if dtype.kind == "f":
        for column, block in zip(columns, blocks, strict=True):
            with locating(frame, [column]):
                _check_exact(block, options)
    matrices = [block if block.ndim == 2 else block[:, None] for block in blocks]
    if len(matrices) == 1:
        return matrices[0].astype(dtype, copy=False)
    return np.concatenate(matrices, axis=1, dtype=dtype)


def check_last_label(frame: Frame, label: str) -> None:
    if _TOTAL.fullmatch(label):
        raise UsageError(
            f"{frame.place(len(frame) - 1)} ({quoted(label)}) looks like a row of totals;"
            " pass --skip-footer 1 to leave it out, or --skip-footer 0 to keep it"
        )


def _check_for_total(frame: Frame, table: Table) -> None:
    values, last, place = table.values, table.values[-1], frame.place(len(frame) - 1)
    if len(values) < 2:
        return
    for text in table.labels + table.keys:
        if text.cells[-1] not in text.cells[:-1]:
            check_last_label(frame, text.cells[-1])
    with np.errstate(all="ignore"):
        if len(values) > 3 and last.any() and np.allclose(values[:-1].sum(0), last, atol=0):
            note(
                f"{frame.source}: {place} is the sum of those above; --skip-footer 1 leaves it out"
            )
