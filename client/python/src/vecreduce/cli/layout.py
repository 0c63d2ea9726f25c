"""Where the table is in a text file: its delimiter, title, header and kinds of column.

All is judged from the file's first rows. What cannot be told is an error that names the option to
settle it, and every line left out is noted.
"""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from vecreduce.cli.cells import is_missing, looks_like_vector, looks_numeric, mostly_numeric
from vecreduce.cli.console import UsageError, note, quoted
from vecreduce.cli.frame import ReadOptions

_SAMPLE_ROWS = 200
_TITLE_ROWS = 20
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


def _rows(
    lines: Iterable[str], first_line: int, delimiter: str, *, quotes: bool, strict: bool
) -> Iterator[Row]:
    if delimiter == " ":
        lines = (line.strip(" \n") + "\n" for line in lines)
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    csv.field_size_limit(2**31 - 1)  # a cell may hold a long vector
    reader = csv.reader(
        lines, delimiter=delimiter, skipinitialspace=True, quoting=quoting, strict=strict
    )
    line = first_line
    try:
        for cells in reader:
            yield Row(line, cells)
            line = first_line + reader.line_num
    except csv.Error:
        raise UsageError(
            f"line {line}: a quote is unclosed or misplaced; if it is text, pass --no-quotes"
        ) from None


@dataclass
class TextFile:
    source: str
    data: bytes
    """UTF-8, with a line feed at each line's end."""
    options: ReadOptions

    def lines(self, skip: int = 0) -> Iterator[str]:
        return map(bytes.decode, itertools.islice(io.BytesIO(self.data), skip, None))

    def sample(self, delimiter: str, skip: int) -> list[Row]:
        quotes = self.options.quotes is not False
        rows = _rows(self.lines(skip), skip + 1, delimiter, quotes=quotes, strict=False)
        return list(itertools.islice((row for row in rows if not row.blank), _SAMPLE_ROWS))


@dataclass
class Layout:
    delimiter: str
    first_line: int  # of the data
    names: list[str]  # one for each column; empty text where it has none
    has_header: bool
    index_columns: int  # the first so many name the rows, whatever they hold
    quotes: bool

    def rows(self, lines: Iterable[str], first_line: int) -> Iterator[Row]:
        return _rows(lines, first_line, self.delimiter, quotes=self.quotes, strict=True)


def find_layout(file: TextFile) -> Layout:
    options = file.options
    if layout := _word_vectors_layout(file):
        return layout
    delimiter, skip = _delimiter_and_skip(file)
    rows = file.sample(delimiter, skip)
    if not rows:
        raise UsageError("there are no rows")
    if options.skip_rows is None and options.header is not False:
        rows = _without_title(file.source, rows, delimiter, options)
    first, *rest = rows
    if rest and first.cells[0] == "#" and len(first.cells) == _usual_length(rest) + 1:
        del first.cells[0]  # as numpy.savetxt starts a header
    if options.header is not False and _lacks_row_name(file, first, rest, delimiter):
        first.cells.insert(0, "")
    width = _usual_length(rows)
    has_header = options.header
    if has_header is None:
        has_header = _is_header(file.source, first, rest, width)
    body = rest if has_header else rows
    if not body:
        raise UsageError(f"there are no rows of data, only line {first.line}")

    # A separator at the end of each line makes no column.
    width = max(row.extent for row in rows if row is first or len(row.cells) == width)
    names = [""] * width
    if has_header:
        _check_header_covers(first, body)
        _check_single_header(first, body[0], _numeric_columns(body, width))
        names = [cell.strip() for cell in first.cells[:width]]
        names += [""] * (width - len(names))
        names[0] = names[0].removeprefix("# ")
    # pandas and R give no name to an index, which may have several levels.
    levels = next((i for i, name in enumerate(names) if name), int(has_header))
    return Layout(delimiter, body[0].line, names, has_header, levels, options.quotes is not False)


def find_record_layout(file: TextFile, id_names: Sequence[str], *, is_list: bool = False) -> Layout:
    """Of a table's rows, which may be all text. Their header is the line that names the ids.

    Without such a line the file is read as vectors are, or with `is_list` as one id on each line.
    """
    options = file.options
    if options.header is not False and not _word_vectors_layout(file):
        delimiter, skip = _delimiter_and_skip(file)
        rows, wanted = file.sample(delimiter, skip), {name.casefold() for name in id_names}
        for count, row in enumerate(rows[: 1 if is_list and delimiter == "\t" else _TITLE_ROWS]):
            names = {cell.strip().removeprefix("# ").casefold() for cell in row.cells}
            if any(above.extent >= row.extent for above in rows[:count]):
                continue  # a title is narrower than its header, so this row is data
            if names & wanted and (len(row.cells) > 1 or _usual_length(rows) == 1):
                if count:
                    _note_title(file.source, rows[:count], delimiter)
                found = replace(options, header=True, delimiter=delimiter, skip_rows=row.line - 1)
                return find_layout(replace(file, options=found))
    if is_list:
        return Layout("\t", 1, [""], has_header=False, index_columns=0, quotes=True)
    return find_layout(file)


def find_list_layout(file: TextFile) -> Layout:
    """Of a file of labels or keys, which need have no numbers to tell its header by.

    It is a table if all its rows have the same few cells, or numbers enough to be vectors.
    Otherwise each line is one cell. A header that cannot be told is left among the rows.
    """
    options, skip = file.options, file.options.skip_rows or 0
    delimiter = options.delimiter or _find_delimiter(file, skip)
    rows = file.sample(delimiter, skip)
    if not rows:
        raise UsageError("there are no rows")
    width = _usual_length(rows)
    numeric = sum(_numeric_columns(rows, width))
    regular = delimiter != " " and all(len(row.cells) == width for row in rows)
    if numeric > 1 or (numeric and regular) or _word_vectors_layout(file):
        return find_layout(file)
    if not regular:
        delimiter, width = "\t", 1
    names = [""] * width
    return Layout(delimiter, rows[0].line, names, False, 0, options.quotes is not False)


def _delimiter_and_skip(file: TextFile) -> tuple[str, int]:
    delimiter, skip = file.options.delimiter, file.options.skip_rows or 0
    if declared := re.fullmatch(r'"?sep=(.)"?[,;\s]*', next(file.lines(), "")):  # as Excel reads
        delimiter, skip = delimiter or declared[1], max(skip, 1)
    return delimiter or _find_delimiter(file, skip), skip


def _word_vectors_layout(file: TextFile) -> Layout | None:
    """A word before each vector, where a quote mark is a word like any other.

    word2vec and fastText start with the count and width of the vectors. GloVe does not, and reads
    as any table does unless it has that word.
    """
    options = file.options
    if options.skip_rows is not None or options.header or options.delimiter not in (None, " "):
        return None
    rows = [line.strip(" \n").split(" ") for line in itertools.islice(file.lines(), _SAMPLE_ROWS)]
    sizes = re.fullmatch(r"(\d{1,18}) (\d{1,9})", " ".join(rows[0]))
    rows = [row for row in rows[bool(sizes) :] if any(row)]
    width = int(sizes[2]) + 1 if sizes else max(map(len, rows), default=0)
    if width < 3 or {len(row) for row in rows} != {width}:
        return None
    if sizes is None:
        found = all(map(looks_numeric, rows[0][1:])) and any(row[0] == '"' for row in rows)
    else:
        has_words = not all(looks_numeric(row[0]) for row in rows)
        found = has_words or int(sizes[1]) == file.data.count(b"\n") - 1
    first_line = 2 if sizes else 1
    layout = Layout(" ", first_line, [""] * width, has_header=False, index_columns=1, quotes=False)
    return layout if found else None


def _lacks_row_name(file: TextFile, first: Row, rest: list[Row], delimiter: str) -> bool:
    """R writes a name before each row, and nothing above those names."""
    if not rest or any(map(looks_numeric, first.cells)):
        return False
    if any(row.extent != len(first.cells) + 1 for row in rest):
        return False
    names = [row.cells[0] for row in rest]
    # With commas, the cell too many could come of a decimal comma.
    counting = delimiter != "," and names == [str(i + 1) for i in range(len(names))]
    is_quoted = next(file.lines(rest[0].line - 1)).startswith('"')
    return counting or is_quoted or not any(map(looks_numeric, names))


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

    lines = [line for line in itertools.islice(file.lines(skip), _SAMPLE_ROWS) if line.strip()]
    if lines and re.fullmatch(r"\[[^\t]*\]\s*", lines[-1]) and looks_like_vector(lines[-1]):
        return "\t"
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
    body = rows[count:]
    guessed_comma = delimiter == "," and not (options.delimiter or options.decimal)
    if guessed_comma and all(_DECIMAL_COMMA.fullmatch(",".join(row.cells)) for row in body):
        # The title may be the header of one column with decimal commas.
        raise UsageError(
            f"line {body[0].line}: {quoted(','.join(body[0].cells))} may be one number or two;"
            " pass --decimal , or --delimiter ,"
        )
    _note_title(source, rows[:count], delimiter)
    return body


def _note_title(source: str, title: list[Row], delimiter: str) -> None:
    first, last = title[0], title[-1]
    lines = f"line {last.line}" if first is last else f"lines {first.line} to {last.line}"
    note(f"{source}: skipped {lines} as a title ({quoted(delimiter.join(first.cells))})")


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
    numeric = []
    for column in range(width):
        cells = [row.cells[column] for row in rows if column < len(row.cells)]
        present = [cell for cell in cells if not is_missing(cell)]
        numeric.append(mostly_numeric(present) if present else column > 0 or width == 1)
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
    has_index = not first.cells[0].strip() and all(row.cells[0].strip() for row in rest)
    if has_index and sorted(integers) == list(range(len(integers))):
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
