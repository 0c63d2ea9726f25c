"""Numbers as people and spreadsheets write them."""

import math
import re
from collections.abc import Iterable

import numpy as np

from vecreduce._arrays import Array
from vecreduce.cli.console import UsageError, note, quoted

_MISSING = {"", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "?"}
_FILLERS = {"nan": math.nan, "zero": 0.0}
_MINUS = "\N{MINUS SIGN}"
_SPACES = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"

# Meant as a number, whether or not it can be read: 1.234,5 and 12% and (3) and $4 and #DIV/0!
_NUMERIC = re.compile(
    rf"[-+({_MINUS}$€£]*[.,]?\d[\d.,{_SPACES}]*(e[-+]?\d+)?[-)%€]?"
    r"|[-+]?(nan|inf|infinity)|#(div/0!|value!|ref!|name\?|num!|null!|##+)",
    re.IGNORECASE,
)
_EITHER_WAY = re.compile(rf"[-+{_MINUS}]?[1-9]\d{{0,2}}[.,]\d{{3}}")
_WRITTEN = {
    mark: re.compile(
        rf"[-+]?(\d*|[1-9]\d{{0,2}}([{other}{_SPACES}]\d{{3}})+)([{mark}]\d*)?(e[-+]?\d+)?",
        re.IGNORECASE,
    )
    for mark, other in (".,", ",.")
}


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def looks_numeric(cell: str) -> bool:
    return _NUMERIC.fullmatch(cell.strip()) is not None


def find_decimal_mark(rows: Iterable[tuple[int, list[str]]], delimiter: str) -> str:
    """The mark of the first cell that can be read only one way. The whole file must agree."""
    doubt = None
    for line, cells in rows:
        joined = "".join(cells)
        if "." not in joined and "," not in joined:
            continue
        for cell in map(str.strip, cells):
            if _EITHER_WAY.fullmatch(cell):
                # Semicolons are what spreadsheets use where 1.234 is a thousand and more.
                if "." in cell and delimiter != ";":
                    return "."
                doubt = doubt or f"line {line}: {quoted(cell)}"
            elif "." in cell or "," in cell:
                for mark, written in _WRITTEN.items():
                    if written.fullmatch(cell.replace(_MINUS, "-")):
                        return mark
    if doubt:
        raise UsageError(f"{doubt} may have decimals or thousands; pass --decimal . or --decimal ,")
    return "."


class NumberReader:
    """Reads one file's rows of numbers, and notes once where a reading deserves a look."""

    def __init__(self, source: str, columns: list[str], mark: str, missing: str | None) -> None:
        self._source = source
        self._columns = columns
        self._mark = mark
        self._other_mark = "," if mark == "." else "."
        self._filler = _FILLERS.get(missing or "")
        self._noted: set[str] = set()

    def read(self, line: int, cells: list[str]) -> Array:
        numbers = self._read_plain(cells)
        if numbers is None:
            numbers = np.array([self._read_cell(line, i, cell) for i, cell in enumerate(cells)])
        return numbers

    def _read_plain(self, cells: list[str]) -> Array | None:
        """The fast way, for rows with nothing to remark on."""
        joined = "".join(cells)
        if self._other_mark in joined or "_" in joined:  # Python reads 1_2 as 12
            return None
        if self._mark == ",":
            cells = [cell.replace(",", ".") for cell in cells]
        try:
            numbers = np.array(cells, np.float64)
        except ValueError:
            return None
        return None if np.fmax.reduce(abs(numbers)) >= 2**53 else numbers

    def _read_cell(self, line: int, column: int, cell: str) -> float:
        cell = cell.strip()
        where = f"line {line}, {self._columns[column]}"
        if is_missing(cell):
            if self._filler is None:
                seen = f"{quoted(cell)} marks a missing value" if cell else "the cell is empty"
                raise UsageError(f"{where}: {seen}; fill it in, or pass --missing nan or zero")
            return self._filler
        text = cell.replace(_MINUS, "-")
        if text.lower().lstrip("+-") in ("nan", "inf", "infinity") and text[1] not in "+-":
            return float(text)
        if not (_WRITTEN[self._mark].fullmatch(text) and re.match(r"[^e]*\d", text.lower())):
            raise UsageError(f"{where}: {quoted(cell)} is not a number{self._advice(text)}")
        plain = re.sub(f"[{self._other_mark}{_SPACES}]", "", text).replace(",", ".")
        number = float(plain)
        if math.isinf(number):
            raise UsageError(f"{where}: {quoted(cell)} is too large for a 64-bit float")
        if self._other_mark in text and _EITHER_WAY.fullmatch(text):
            self._note_once("thousands", f"{where}: read {quoted(cell)} as {plain}")
        if plain.lstrip("+-").isdecimal() and abs(number) >= 2**53 and int(plain) != number:
            self._note_once("rounded", f"{where}: rounded {quoted(cell)} to a 64-bit float")
        return number

    def _advice(self, text: str) -> str:
        if self._other_mark in text and _WRITTEN[self._other_mark].fullmatch(text):
            return f" where the decimal mark is {self._mark!r}; correct it, or set --decimal"
        return "; correct it, or if the column is text, name it in --labels"

    def _note_once(self, kind: str, message: str) -> None:
        if kind not in self._noted:
            self._noted.add(kind)
            note(f"{self._source}: {message}")
