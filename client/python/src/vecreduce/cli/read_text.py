"""Reads CSV, TSV and the like, a row at a time, so that every message can name its line."""

import collections
import re
from collections.abc import Iterator

import numpy as np

from vecreduce.cli.cells import NumberReader, find_decimal_mark
from vecreduce.cli.console import UsageError, note, progress_bar, quoted
from vecreduce.cli.layout import Layout, Row, TextFile, find_layout
from vecreduce.cli.table import Table, Text, assign_roles

_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe|gesamt", re.IGNORECASE)


def read_text(file: TextFile) -> Table:
    try:
        return _read(file, find_layout(file))
    except UnicodeError:
        raise UsageError(
            f"this is not {file.options.encoding.removesuffix('-sig')} text; save it as CSV UTF-8,"
            " or pass its --encoding, such as cp1252 or utf-16"
        ) from None


def _read(file: TextFile, layout: Layout) -> Table:
    options, names = file.options, layout.names
    roles = assign_roles(file.source, names, layout.numeric, options)
    wanted = roles.values + roles.weights

    def numeric_cells() -> Iterator[tuple[int, list[str]]]:
        return ((row.line, [row.cells[i] for i in wanted]) for row in _data_rows(file, layout, []))

    mark = options.decimal or find_decimal_mark(numeric_cells(), layout.delimiter)
    titles = [f"column {quoted(names[i]) if names[i] else i + 1}" for i in wanted]
    reader = NumberReader(file.source, titles, mark, options.missing)

    numbers = bytearray()
    texts: dict[int, list[str]] = {i: [] for i in roles.labels + roles.keys}
    blank_lines: list[int] = []
    row = None
    with progress_bar(f"reading {file.source}") as progress:
        for count, row in enumerate(_data_rows(file, layout, blank_lines)):
            numbers += reader.read(row.line, [row.cells[i] for i in wanted]).tobytes()
            for i, cells in texts.items():
                cells.append(row.cells[i].strip())
            progress(count, None)
    if row is None:
        raise UsageError("--skip-footer leaves no rows")
    if within := [line for line in blank_lines if line < row.line]:
        more = f" and {len(within) - 1} more" if len(within) > 1 else ""
        note(f"{file.source}: skipped empty line {within[0]}{more}")

    matrix = np.frombuffer(numbers).reshape(-1, len(wanted))
    table = Table(
        values=matrix[:, : len(roles.values)],
        names=[names[i] for i in roles.values] if layout.has_header else None,
        labels=[Text(names[i], texts[i]) for i in roles.labels],
        keys=[Text(names[i], texts[i]) for i in roles.keys],
        weights=matrix[:, -1] if roles.weights else None,
    )
    if options.skip_footer is None:
        _check_for_total(file.source, table, row.line)
    return table


def _data_rows(file: TextFile, layout: Layout, blank_lines: list[int]) -> Iterator[Row]:
    width = len(layout.names)
    held: collections.deque[Row] = collections.deque()  # they may turn out to be the footer
    for row in file.rows(layout.delimiter, layout.first_line - 1):
        if row.blank:
            blank_lines.append(row.line)
            continue
        held.append(row)
        if len(held) <= (file.options.skip_footer or 0):
            continue
        line, cells = due = held.popleft()
        if len(cells) < width or any(map(str.strip, cells[width:])):
            raise UsageError(
                f"line {line} ({quoted(layout.delimiter.join(cells))}) has {len(cells)} cell"
                f"{'s' * (len(cells) != 1)}, not {width}; check its delimiters and decimal commas,"
                " or for lines that are not data pass --skip-rows or --skip-footer"
            )
        yield due


def _check_for_total(source: str, table: Table, line: int) -> None:
    values, last = table.values, table.values[-1]
    if len(values) < 2:
        return
    for text in table.labels + table.keys:
        if _TOTAL.fullmatch(text.cells[-1]) and text.cells[-1] not in text.cells[:-1]:
            raise UsageError(
                f"line {line} ({quoted(text.cells[-1])}) looks like a row of totals;"
                " pass --skip-footer 1 to leave it out, or --skip-footer 0 to keep it"
            )
    with np.errstate(all="ignore"):
        if len(values) > 3 and last.any() and np.allclose(values[:-1].sum(0), last, atol=0):
            note(f"{source}: line {line} is the sum of those above; --skip-footer 1 leaves it out")
