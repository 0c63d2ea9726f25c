"""Where the table is in a text file: its delimiter, title, header and kinds of column.

All is judged from the file's first rows. What cannot be told is an error that names the option to
settle it, and every line left out is noted.
"""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from vecreduce.cli.cells import is_missing, looks_numeric
from vecreduce.cli.console import UsageError, note, quoted
from vecreduce.cli.table import ReadOptions

_SAMPLE_ROWS = 200
# In order of preference: a file with semicolons may well have commas in its numbers.
_DELIMITERS = "\t;,|"
_DECIMAL_COMMA = re.compile(r"-?\d+(\.\d{3})*(,\d+)?")
_THOUSANDS = re.compile(r"-?\d{1,3}( \d{3})+([.,]\d+)?")


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def blank(self) -> bool:
        return not any(map(str.strip, self.cells))

    @property
    def extent(self) -> int:
        """The number of cells, less the empty ones at the end."""
        return max((i + 1 for i, cell in enumerate(self.cells) if cell.strip()), default=0)


@dataclass
class TextFile:
    source: str
    data: bytes
    options: ReadOptions

    def lines(self) -> Iterator[str]:
        return io.TextIOWrapper(io.BytesIO(self.data), self.options.encoding, newline="")

    def rows(self, delimiter: str, after_line: int, *, strict: bool = True) -> Iterator[Row]:
        lines: Iterator[str] = itertools.islice(self.lines(), after_line, None)
        if delimiter == " ":
            lines = map(str.strip, lines)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
        line = after_line + 1
        try:
            for cells in reader:
                yield Row(line, cells)
                line = after_line + reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise UsageError(
                    f"line {line}: a quote is unclosed or misplaced ({error})"
                ) from None

    def sample(self, delimiter: str, after_line: int) -> list[Row]:
        rows = (row for row in self.rows(delimiter, after_line, strict=False) if not row.blank)
        return list(itertools.islice(rows, _SAMPLE_ROWS))


@dataclass
class Layout:
    delimiter: str
    first_line: int  # of the data
    names: list[str]  # one for each column; empty text where it has none
    has_header: bool
    numeric: list[bool]


def find_layout(file: TextFile) -> Layout:
    options = file.options
    skip = options.skip_rows or 0
    delimiter = options.delimiter
    if declared := re.fullmatch(r'"?sep=(.)"?[,;\s]*', next(file.lines(), "")):  # as Excel reads
        delimiter, skip = delimiter or declared[1], max(skip, 1)
    delimiter = delimiter or _find_delimiter(file, skip)
    rows = file.sample(delimiter, skip)
    if not rows:
        raise UsageError("there are no rows")
    if options.skip_rows is None and options.header is not False:
        rows = _without_title(file.source, rows, delimiter, options)
    width = _usual_length(rows)
    first, *rest = rows
    has_header = options.header
    if has_header is None:
        has_header = _is_header(file.source, first, rest, width)
    body = rest if has_header else rows
    if not body:
        raise UsageError(f"there are no rows of numbers, only line {first.line}")

    # A separator at the end of each line makes no column.
    width = max(row.extent for row in rows if row is first or len(row.cells) == width)
    numeric = _numeric_columns(body, width)
    names = [""] * width
    if has_header:
        _check_header_covers(first, body)
        _check_single_header(first, body[0], numeric)
        names = [cell.strip() for cell in first.cells[:width]]
        names += [""] * (width - len(names))
        names[0] = names[0].removeprefix("# ")  # as numpy.savetxt writes
        numeric[0] = numeric[0] and bool(names[0])  # pandas gives its index no name
    return Layout(delimiter, body[0].line, names, has_header, numeric)


def _usual_length(rows: list[Row]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda length: (counts[length], length))


def _find_delimiter(file: TextFile, skip: int) -> str:
    """The one that cuts the most rows into the same number of cells."""

    def regularity(delimiter: str) -> int:
        rows = file.sample(delimiter, skip)
        if not rows or (usual := _usual_length(rows)) == 1:
            return 0
        # Beside decimal commas, a comma can separate only numbers that are quoted.
        if delimiter == file.options.decimal and b'"' not in file.data:
            return 0
        if delimiter == " " and all(_THOUSANDS.fullmatch(" ".join(r.cells)) for r in rows[-5:]):
            raise UsageError(
                f"line {rows[-1].line}: a space may separate columns or thousands;"
                " pass --delimiter space, or for one column --delimiter tab"
            )
        return sum(len(row.cells) == usual for row in rows)

    scores = {delimiter: regularity(delimiter) for delimiter in _DELIMITERS}
    best = max(scores, key=scores.__getitem__)
    # With one column, any delimiter that the file lacks will do.
    return best if scores[best] else " " if regularity(" ") else "\t"


def _without_title(source: str, rows: list[Row], delimiter: str, options: ReadOptions) -> list[Row]:
    width = _usual_length(rows)
    count = 0
    while count < len(rows) - 1 and _is_title(rows[count], rows[count + 1], width, delimiter):
        count += 1
    if count == 0:
        return rows
    last, body = rows[count - 1], rows[count:]
    guessed_comma = delimiter == "," and not (options.delimiter or options.decimal)
    if guessed_comma and all(_DECIMAL_COMMA.fullmatch(",".join(row.cells)) for row in body):
        # The title may be the header of one column with decimal commas.
        raise UsageError(
            f"line {body[0].line}: {quoted(','.join(body[0].cells))} may be one number or two;"
            " pass --decimal , or --delimiter ,"
        )
    lines = f"line {last.line}" if count == 1 else f"lines {rows[0].line} to {last.line}"
    note(f"{source}: skipped {lines} as a title ({quoted(delimiter.join(rows[0].cells))})")
    return body


def _is_title(row: Row, below: Row, width: int, delimiter: str) -> bool:
    if looks_numeric(row.cells[0]) or is_missing(row.cells[0]):
        return False
    header_follows = not any(map(looks_numeric, below.cells)) and not is_missing(below.cells[-1])
    if width == 1:
        return header_follows
    if delimiter == " ":
        return header_follows and len(row.cells) != width
    if row.extent == 1 or row.cells[0].endswith(":"):
        return row.extent < width
    # Directly above numbers, a short line is a header or a row that lost cells, which is an error.
    return row.extent < width and not any(map(looks_numeric, below.cells))


def _numeric_columns(rows: list[Row], width: int) -> list[bool]:
    """Text needs a large majority, so that a few bad cells are reported and not taken for it."""
    numeric = []
    for column in range(width):
        cells = [row.cells[column] for row in rows if column < len(row.cells)]
        present = [cell for cell in cells if not is_missing(cell)]
        if present:
            numeric.append(sum(map(looks_numeric, present)) * 5 >= len(present))
        else:
            numeric.append(column > 0 or width == 1)
    return numeric


def _is_header(source: str, first: Row, rest: list[Row], width: int) -> bool:
    if not rest:
        return not any(map(looks_numeric, first.cells))
    numeric = _numeric_columns(rest, width)
    above = {i: cell.strip() for i, cell in enumerate(first.cells[:width]) if numeric[i]}
    numbers = [cell for cell in above.values() if looks_numeric(cell)]
    words = [i for i, cell in above.items() if not looks_numeric(cell) and not is_missing(cell)]
    if words and numbers:
        raise UsageError(
            f"line {first.line}, column {words[0] + 1}: {quoted(above[words[0]])} is not a number,"
            " though others in the line are; correct it, or pass --header or --skip-rows"
        )
    return bool(words) or _is_header_of_numbers(source, first, rest, numbers, numeric)


def _is_header_of_numbers(
    source: str, first: Row, rest: list[Row], numbers: list[str], numeric: list[bool]
) -> bool:
    """pandas names columns 0, 1, 2, and people name them for years or wavelengths."""
    if not numbers or not all(cell.isdecimal() and len(cell) < 10 for cell in numbers):
        return False
    integers = list(map(int, numbers))
    counting = integers == list(range(len(integers)))
    if counting and not first.cells[0].strip() and all(row.cells[0].strip() for row in rest):
        return True
    if any(a >= b for a, b in itertools.pairwise(integers)):
        return False
    below = (cell for row in rest for cell, kept in zip(row.cells, numeric, strict=False) if kept)
    fractions = any("." in cell or "," in cell for cell in below)
    several = len(integers) > 1
    if (counting and fractions and several) or (
        several and 1900 <= integers[0] < integers[-1] < 2100
    ):
        raise UsageError(
            f"line {first.line} may be a header or a row of numbers; pass --header or --no-header"
        )
    if counting or (several and (fractions or not all(numeric))):
        note(f"{source}: read line {first.line} as data; if it is a header, pass --header")
    return False


def _check_header_covers(header: Row, body: list[Row]) -> None:
    longer = [row for row in body if row.extent > len(header.cells)]
    if longer:
        raise UsageError(
            f"line {longer[0].line} has {longer[0].extent} cells, but the header in line"
            f" {header.line} has {len(header.cells)}; check the delimiter, decimal commas and"
            " quotes, or pass --skip-rows for lines above the header"
        )


def _check_single_header(header: Row, below: Row, numeric: list[bool]) -> None:
    cells = [cell for cell, kept in zip(below.cells, numeric, strict=False) if kept]
    if len(cells) > 1 and not any(map(looks_numeric, cells)) and not all(map(is_missing, cells)):
        word = next(cell for cell in cells if not is_missing(cell))
        raise UsageError(
            f"line {below.line} has {quoted(word)} and no numbers, like a second header or a row of"
            f" units; remove it, or if it is the header pass --skip-rows {header.line}"
        )
