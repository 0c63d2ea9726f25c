"""Writes a result as CSV, TSV, .npy or Parquet."""

import contextlib
import csv
import io
import json
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vecreduce._arrays import Array
from vecreduce.cli.console import UsageError, note, progress_bar
from vecreduce.cli.frame import OF_TABLE

FORMATS = ("csv", "tsv", "npy", "parquet")

Column: TypeAlias = tuple[str, Array | Sequence[str]]
"""Text, numbers, or an array of any type that a table's column has."""


@dataclass
class Sheet:
    columns: list[Column]
    header: bool
    array: Array | None = None
    """What a .npy file gets, where that is not the numeric columns side by side."""
    of_table: bool = False


def named_columns(names: Sequence[str], array: Array) -> list[Column]:
    return list(zip(names, array.reshape(len(array), len(names)).T, strict=True))


def matrix(labels: Sequence[Column], names: Sequence[str], array: Array, header: bool) -> Sheet:
    return Sheet([*labels, *named_columns(names, array)], header, array)


def from_table(name: str, cells: Array) -> Column:
    """A table's column, in which NaN is no result but a value that is missing."""
    is_numbers = cells.ndim == 1 and cells.dtype.kind == "f"
    return name, np.ma.masked_array(cells, np.isnan(cells)) if is_numbers else cells


def stack(results: Sequence[Array]) -> Array:
    """A row for each result, all of one type, which must not round an integer."""
    if not all(map(_is_numeric, results)):
        return np.array([_format(result) for result in results], object)
    rows = np.stack(results)
    for row, result in zip(rows, results, strict=True):
        if result.dtype.kind != rows.dtype.kind == "f" and row.tolist() != result.tolist():
            raise UsageError("beside fractions these integers would be rounded; ask for each alone")
    return rows


def choose_format(path: str | None, chosen: str | None) -> str:
    """Also finds what would stop the writing, before any work is done."""
    if path is None or path == "-":
        chosen = chosen or "csv"
        if chosen in ("npy", "parquet") and sys.stdout.isatty():
            raise UsageError(f"{chosen} is not for a terminal; pass -o FILE")
    else:
        check_folder(path)
        suffix = Path(path).suffix.lower()[1:]
        chosen = chosen or {"txt": "csv", "pq": "parquet"}.get(suffix, suffix)
        if chosen not in FORMATS:
            raise UsageError(
                f"{path}: end the name in .csv, .tsv, .npy or .parquet, or set --format"
            )
    return chosen


def check_folder(path: str) -> None:
    if not Path(path).parent.is_dir():
        raise UsageError(f"{path}: there is no folder {Path(path).parent}")


def write_sheet(sheet: Sheet, path: str | None, format: str) -> None:
    with _destination(path) as file:
        if format == "npy":
            _write_npy(sheet, file)
        elif format == "parquet":
            _write_parquet(sheet, file)
        else:
            _write_text(sheet, file, "\t" if format == "tsv" else ",")


@contextlib.contextmanager
def _destination(path: str | None) -> Iterator[BinaryIO]:
    """A file is replaced only by a whole result: it may be the input."""
    if path is None or path == "-":
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
    elif Path(path).exists() and not Path(path).is_file():
        with Path(path).open("wb") as file:
            yield file
    else:
        target = Path(path).resolve()
        partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
        try:
            with partial.open("xb") as file:
                if target.exists():
                    partial.chmod(target.stat().st_mode)
                yield file
            partial.replace(target)
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror or error}") from None
        finally:
            partial.unlink(missing_ok=True)


def needs_guard(text: str) -> bool:
    """Whether a spreadsheet would run it as a formula, or it looks as if guarded from that."""
    bare = text.lstrip("'")
    risky = bare.lstrip(" \n").startswith(("=", "+", "-", "@", "\t", "\r"))
    return risky and not re.fullmatch(r"[-+]?[\d.]*(e[-+]?\d+)?", bare)


def _as_text(text: str) -> str:
    return f"'{text}" if needs_guard(text) else text


def _format(cells: Array | Sequence[str]) -> list[str]:
    if not isinstance(cells, np.ndarray):
        return [_as_text(cell) for cell in cells]
    if cells.ndim == 2:
        absent = _absent(cells)
        return ["" if absent[i] else f"[{','.join(_format(row))}]" for i, row in enumerate(cells)]
    if cells.dtype.kind == "M":
        times = np.datetime_as_string(cells, "us", "UTC").tolist()
        return ["" if time == "NaT" else time.replace(".000000Z", "Z") for time in times]
    if not _is_numeric(cells):
        return [_spelled(cell) for cell in cells.tolist()]
    if isinstance(cells, np.ma.MaskedArray):
        pairs = zip(_format(np.asarray(cells)), np.ma.getmaskarray(cells), strict=True)
        return ["" if absent else text for text, absent in pairs]
    # The fewest digits that read back as the same number of that width.
    texts = map(repr, cells.tolist()) if cells.dtype == np.float64 else map(str, cells)
    return [text.removesuffix(".0") for text in texts]


def _is_numeric(cells: Array | Sequence[str]) -> bool:
    return isinstance(cells, np.ndarray) and cells.dtype.kind in "iuf"


def _absent(vectors: Array) -> Array:
    absent: Array = (np.ma.getmaskarray(vectors) | np.isnan(np.asarray(vectors))).all(axis=1)
    return absent


def _spelled(cell: Any) -> str:
    if isinstance(cell, str):
        return _as_text(cell)
    return "" if cell is None else json.dumps(cell, ensure_ascii=False)


def _write_text(sheet: Sheet, file: BinaryIO, delimiter: str) -> None:
    def write(rows: Iterator[Sequence[str]]) -> None:
        text = io.StringIO()
        plain = csv.writer(text, delimiter=delimiter, lineterminator="\n")
        # Before Python 3.13 a lone carriage return is left unquoted, and so starts a new row.
        quoting = csv.writer(text, delimiter=delimiter, lineterminator="\n", quoting=csv.QUOTE_ALL)
        for row in rows:
            (quoting if "\r" in "".join(row) else plain).writerow(row)
        file.write(text.getvalue().encode())

    if sheet.header:
        write(iter([[_as_text(name) for name, _ in sheet.columns]]))
    count = len(sheet.columns[0][1]) if sheet.columns else 0
    width = sum(np.size(cells[:1]) for _, cells in sheet.columns)
    step = max(16, 200_000 // max(width, 1))
    with progress_bar("writing") as progress:
        for begin in range(0, count, step):
            block = [_format(cells[begin : begin + step]) for _, cells in sheet.columns]
            write(zip(*block, strict=True))
            if not file.isatty():
                progress(begin, count)


def _write_npy(sheet: Sheet, file: BinaryIO) -> None:
    numeric = [np.asarray(cells) for _, cells in sheet.columns if _is_numeric(cells)]
    if len(numeric) < len(sheet.columns):
        note(".npy holds no labels or keys; CSV and Parquet do")
    array = sheet.array
    if not (numeric if array is None else _is_numeric(array)):
        raise UsageError(".npy holds only numbers; write CSV or Parquet")
    if array is None:
        array = numeric[0] if len(numeric) == 1 else stack(numeric).T
    header = np.lib.format.header_data_from_array_1_0(array := np.ascontiguousarray(array))
    np.lib.format.write_array_header_1_0(file, header)  # numpy.save cannot write to a pipe
    file.write(array.reshape(-1).view(np.uint8).data)


def _write_parquet(sheet: Sheet, file: BinaryIO) -> None:
    columns = {}
    for number, (name, cells) in enumerate(sheet.columns, 1):
        name = name or f"column_{number}"
        while name in columns:
            name += f"_{number}"
        columns[name] = _to_arrow(cells)
    pq.write_table(pa.table(columns, metadata=OF_TABLE if sheet.of_table else None), file)


def _to_arrow(cells: Array | Sequence[str]) -> Any:
    if not isinstance(cells, np.ndarray):
        return pa.array(cells, pa.string())
    if cells.ndim == 2:
        absent = _absent(cells)
        offsets = np.append(0, np.cumsum(~absent)) * cells.shape[1]
        elements = np.asarray(cells)[~absent] if absent.any() else np.asarray(cells)
        return pa.LargeListArray.from_arrays(offsets, elements.ravel(), mask=pa.array(absent))
    return pa.array(cells, pa.timestamp("us", "UTC") if cells.dtype.kind == "M" else None)
