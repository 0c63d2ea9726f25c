"""Cuts CSV, TSV and the like into columns of text, and keeps each row's line for messages."""

import io
import itertools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from vecreduce._arrays import Array
from vecreduce.cli.console import UsageError, note, quoted
from vecreduce.cli.frame import Cells, Field, Frame, whole
from vecreduce.cli.layout import Layout, Row, TextFile

_BLOCK_BYTES = 64 << 20  # also the longest row


def read_text(file: TextFile, layout: Layout) -> Frame:
    columns, lines, misfits = _split(file, layout)
    filled = np.zeros(len(lines), bool)
    for cells in columns:
        filled |= pc.binary_length(cells).to_numpy() > 0
    filled[list(misfits)] = True
    rows = np.flatnonzero(filled)
    rows = rows[: max(len(rows) - (file.options.skip_footer or 0), 0)]
    if len(rows) == 0:
        raise UsageError("--skip-footer leaves no rows")
    for row, cells in misfits.items():
        if row <= rows[-1]:
            raise UsageError(
                f"line {lines[row]} ({quoted(layout.delimiter.join(cells))}) has {len(cells)} cell"
                f"{'s' * (len(cells) != 1)}, not {len(columns)}; check its delimiters, quotes and"
                " decimal commas, or for lines that are not data pass --skip-rows or --skip-footer"
            )
    if blank := lines[: rows[-1]][~filled[: rows[-1]]].tolist():
        more = f" and {len(blank) - 1} more" if len(blank) > 1 else ""
        note(f"{file.source}: skipped empty line {blank[0]}{more}")
        columns = [cells.take(rows) for cells in columns]
    fields = [
        Field(name, cells[: len(rows)], typed=False)
        for name, cells in zip(layout.names, columns, strict=True)
    ]
    for field in fields[: layout.index_columns]:
        field.is_index = True
    return Frame(
        file.source,
        fields,
        layout.has_header,
        is_text=True,
        lines=lines[rows],
        empty_lines=blank,
        delimiter=layout.delimiter,
    )


def _split(file: TextFile, layout: Layout) -> tuple[list[Cells], Array, dict[int, list[str]]]:
    """The columns, the line of each row, and the cells of the rows that have another length."""
    width = len(layout.names)
    table, others = _read_csv(file, layout)
    regular = np.ones(len(table) + len(others), bool)
    regular[list(others)] = False
    heights = np.ones(len(regular), np.int64)
    heights[~regular] += np.array([text.count("\n") for text in others.values()], np.int64)
    columns = [whole(column) for column in table.columns]
    del table
    has_quotes = layout.quotes and b'"' in file.data
    for cells in columns if has_quotes else ():
        heights[regular] += pc.count_substring(cells, "\n").to_numpy()
    lines = layout.first_line + np.cumsum(heights) - heights
    _check_quotes(file, layout, lines[heights > 1], heights[heights > 1])

    # Arrow knows nothing of padding: spaces before a quote, runs of them, or spare separators.
    if has_quotes and layout.delimiter.encode() + b" " in file.data:
        columns = [_unquoted(cells) for cells in columns]
    misfits, padded = {}, []
    for row, text in others.items():
        cells = next(layout.rows(io.StringIO(text), lines[row]), Row(0, [])).cells
        if any(map(str.strip, cells[width:] if len(cells) >= width else cells)):
            misfits[row] = cells
        padded.append((cells + [""] * width)[:width])
    if padded:
        order = np.argsort(np.argsort(~regular, kind="stable"))
        columns = [
            pa.concat_arrays([cells, pa.array(more, cells.type)]).take(order)
            for cells, more in zip(columns, zip(*padded, strict=True), strict=True)
        ]
    for i, cells in enumerate(columns):  # in place, so that the file is not held twice
        columns[i] = pc.utf8_trim_whitespace(cells)
    return columns, lines, misfits


def _read_csv(file: TextFile, layout: Layout) -> tuple[Any, dict[int, str]]:
    """The rows that have one cell for each column, and by their numbers the text of the others."""
    others = {}

    def set_aside(row: Any) -> str:
        others[row.number - 1] = row.text
        return "skip"

    names = [str(i) for i in range(len(layout.names))]
    start = sum(map(len, itertools.islice(io.BytesIO(file.data), layout.first_line - 1)))
    body = pa.py_buffer(file.data)[start:]
    if layout.delimiter == " ":  # word2vec ends each line with one
        body = body.to_pybytes().replace(b" \n", b"\n")
    table = pyarrow.csv.read_csv(
        pa.BufferReader(body),
        # With threads, the rows that are set aside would have no numbers.
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_BLOCK_BYTES),
        pyarrow.csv.ParseOptions(
            delimiter=layout.delimiter,
            quote_char='"' if layout.quotes else False,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    )
    return table, others


def _unquoted(cells: Cells) -> Cells:
    inner = pc.replace_substring_regex(cells, r'^ +"(.*)" *$', r"\1")
    return pc.if_else(pc.equal(inner, cells), cells, pc.replace_substring(inner, '""', '"'))


def _check_quotes(file: TextFile, layout: Layout, starts: Array, heights: Array) -> None:
    """A row of several lines may be several rows, which stray quote marks have joined."""
    lines = list(file.lines()) if len(starts) else []
    for start, height in zip(starts, heights, strict=True):
        joined = lines[start - 1 : start - 1 + height]
        cells = next(layout.rows(joined, start)).cells
        counts = {line.count(layout.delimiter) + 1 for line in joined}
        if file.options.quotes is None and len(cells) > 1 and counts == {len(cells)}:
            raise UsageError(
                f"lines {start} to {start + height - 1} may be one row with a quoted cell, or"
                " several with quote marks in their text; pass --quotes or --no-quotes"
            )
