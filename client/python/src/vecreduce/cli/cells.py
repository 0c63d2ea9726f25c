"""Numbers and vectors as people, spreadsheets and programs write them."""

import re
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vecreduce.cli.console import note, quoted
from vecreduce.cli.frame import Cells, first_true

EXACT_LIMIT = 2**53  # FLOAT64 holds every whole number up to here

_MISSING = ["", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "?"]
_MINUS = "\N{MINUS SIGN}"
_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_NOT_FINITE = r"[-+]?(nan|inf|infinity)"

# Meant as a number, whether or not it can be read: 1.234,5 and 12% and (3) and $4 and #DIV/0!
_NUMERIC = re.compile(
    rf"[-+(\[{{{_MINUS}$€£]*[.,]?\d[\d.,{_SPACES}]*(e[-+]?\d+)?([-)\]}}]+|\s?[%€])?"
    rf"|{_NOT_FINITE}|#(div/0!|value!|ref!|name\?|num!|null!|##+)",
    re.IGNORECASE,
)
# The one spelling of a date that the above would take in: 31.01.2024, with or without an hour.
_DOTTED_DATE = re.compile(r"(\d{1,2}|\d{4})\. ?\d{1,2}\. ?\d{1,4}\.?( [\d.]+)?")
_WRITTEN = {
    mark: rf"(?i)^[-+]?((\d+|[1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+)([{mark}]\d*)?|[{mark}]\d+)"
    rf"(e[-+]?\d+)?$|^{_NOT_FINITE}$"
    for mark, other in (".,", ",.")
}

# What Python, NumPy, PyTorch and PostgreSQL print around a vector and its elements.
_WRAPPING = r"(np\.\w+|array|tensor)\(|,\s*dtype=[\w.]+|[][(){}]"
_BRACKETED = re.compile(r"\[.*\]|\{.*\}|(array|tensor)?\(.*,.*\)", re.DOTALL)
_ELEMENTS = re.compile(r"([-+.,\d\s]|(?<=[\d.])e|nan|inf|null|none)+", re.IGNORECASE)
_FRACTIONS = re.compile(r"-?\d*\.\d+(e[-+]?\d+)?([,\s]+-?\d*\.\d+(e[-+]?\d+)?)+", re.IGNORECASE)


class CellError(Exception):
    """What is wrong with one of some cells. The caller knows where that is in the file."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(problem)
        self.index = index


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def looks_like_vector(cell: str) -> bool:
    """Numbers in brackets, or several fractions: [3, 4] or 0.3 0.4."""
    cell = cell.strip()
    if _BRACKETED.fullmatch(cell):
        return _ELEMENTS.fullmatch(re.sub(_WRAPPING, "", cell)) is not None
    return _FRACTIONS.fullmatch(cell) is not None


def looks_numeric(cell: str) -> bool:
    cell = cell.strip()
    return not _DOTTED_DATE.fullmatch(cell) if _NUMERIC.fullmatch(cell) else looks_like_vector(cell)


def mostly_numeric(cells: list[str]) -> bool:
    """Text needs a large majority, so that a few bad cells are reported and not taken for it."""
    found = (count for count, _ in enumerate(filter(looks_numeric, cells), 1))
    return any(count * 5 >= len(cells) for count in found)


def without_missing(cells: Cells) -> Cells:
    """With a null for each cell that is empty or says NA."""
    missing = pc.is_in(pc.utf8_lower(cells), pa.array(_MISSING, cells.type))
    return pc.if_else(missing, None, cells)


def find_decimal_mark(cells: Cells, delimiter: str, place: Callable[[int], str]) -> str:
    """The mark of the first cell that can be read only one way. The whole file must agree."""
    # Semicolons are what spreadsheets use where 1.234 is a thousand and more.
    marks = ".," if delimiter == ";" else ","
    if marks == "," and not pc.any(pc.match_substring(cells, ",")).as_py():
        return "."
    either_way = pc.match_substring_regex(cells, rf"^[-+{_MINUS}]?[1-9]\d{{0,2}}[{marks}]\d{{3}}$")
    telling = pc.and_not(pc.match_substring_regex(cells, "[.,]"), either_way)
    texts = (cell.as_py().replace(_MINUS, "-") for cell in cells.filter(telling))
    mark = next((m for text in texts for m in _WRITTEN if re.match(_WRITTEN[m], text)), None)
    doubtful = (
        either_way if mark is None else pc.and_not(either_way, pc.match_substring(cells, mark))
    )
    if (index := first_true(doubtful)) is not None:
        cell = cells[index].as_py()
        if mark is None:
            raise CellError(
                index,
                f"{quoted(cell)} may have decimals or thousands; pass --decimal . or --decimal ,",
            )
        note(f"{place(index)}: read {quoted(cell)} as {re.sub('[.,]', '', cell)}")
    return mark or "."


def split_vectors(cells: Cells) -> Cells:
    """A list of its elements, still as text, for each cell."""
    if (row := first_true(pc.match_substring(cells, "..."))) is not None:
        raise CellError(row, "the vector was cut short (...) when it was saved; save it as a list")
    bare = pc.replace_substring_regex(without_missing(cells), _WRAPPING, "")
    return pc.ascii_split_whitespace(pc.ascii_trim_whitespace(pc.replace_substring(bare, ",", " ")))


def read_numbers(cells: Cells, mark: str, *, round: bool) -> Cells:
    """INT64 where all are written as whole numbers, else FLOAT64. Missing ones are null."""
    plain = cells if mark == "." else _plain(cells, mark)
    try:
        numbers = plain.cast(pa.float64())
    except pa.ArrowInvalid:  # only now is it worth matching each cell
        plain = _plain(cells, mark)
        numbers = plain.cast(pa.float64())
    values = numbers.fill_null(0).to_numpy()
    for row in np.flatnonzero(np.isinf(values)).tolist():
        if "inf" not in (cell := cells[row].as_py()).lower():
            raise CellError(row, f"{quoted(cell)} is too large for a 64-bit float")
    if round:
        return numbers
    if np.all(np.trunc(values) == values) and not np.signbit(values[values == 0]).any():
        digits = pc.replace_substring_regex(plain, r"^\+|\.0*$", "")
        if pc.all(pc.match_substring_regex(digits, r"^-?\d+$")).as_py():
            try:
                return digits.cast(pa.int64())
            except pa.ArrowInvalid:
                pass  # past INT64, where FLOAT64 holds some numbers
    for row in np.flatnonzero(abs(values) >= EXACT_LIMIT).tolist():
        text = plain[row].as_py()
        if text.lstrip("+-").isdecimal() and int(text) != int(values[row]):
            raise CellError(row, would_round(text))
    return numbers


def would_round(number: object) -> str:
    return (
        f"{number} would be rounded to a 64-bit float; pass --round to allow that,"
        " or leave the column out with --columns or --labels"
    )


def _plain(cells: Cells, mark: str) -> Cells:
    """Spelled as Arrow reads numbers."""
    other = "," if mark == "." else "."
    text = pc.replace_substring(without_missing(cells), _MINUS, "-")
    if (row := first_true(pc.invert(pc.match_substring_regex(text, _WRITTEN[mark])))) is not None:
        cell = cells[row].as_py()
        if other in cell and re.match(_WRITTEN[other], text[row].as_py()):
            advice = f" where the decimal mark is {mark!r}; correct it, or set --decimal"
        elif set(cell) & set("[]{}"):
            advice = "; put quotes around a vector in brackets, so that it is one cell"
        else:
            advice = "; correct it, or if the column is text, name it in --labels"
        raise CellError(row, f"{quoted(cell)} is not a number{advice}")
    bare = pc.replace_substring_regex(text, rf"^\+|[{other}{_SPACES}]", "")
    return pc.replace_substring(bare, ",", ".")
