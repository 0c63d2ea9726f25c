"""Reads JSON and JSON Lines: a list of records or of vectors, or one of them on each line.

Arrow's own reader takes only lines of records, rounds integers past INT64, and respells text that
looks like a date. So Python parses the text, and Arrow makes the columns.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from vecreduce.cli.console import UsageError, listed
from vecreduce.cli.frame import Field, Frame, whole

_SPACE = re.compile(r"\s*")


def read_json(source: str, text: str, *, is_lines: bool) -> Frame:
    rows = list(_values(text))
    if len(rows) == 1 and not (is_lines and _is_row(rows[0])):
        rows = _rows_of_document(rows[0])
    if not rows:
        raise UsageError("there are no rows")
    if not all(isinstance(row, dict) for row in rows):
        return Frame(source, [_field("", rows)], has_header=False, is_text=True)
    records = [dict(_members(row)) for row in rows]
    names = dict.fromkeys(name for record in records for name in record)
    fields = [_field(name, [record.get(name) for record in records]) for name in names]
    for field in fields:
        field.has_gaps = any(field.name not in record for record in records)
    return Frame(source, fields, has_header=True, is_text=True)


def _values(text: str) -> Iterator[Any]:
    decoder, end = json.JSONDecoder(), 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UsageError(f"line {error.lineno} is not valid JSON: {error.msg}") from None
        except RecursionError:
            raise UsageError("this JSON is nested too deeply") from None
        yield value


def _is_row(value: Any) -> bool:
    return not (isinstance(value, list) and any(isinstance(item, dict) for item in value))


def _rows_of_document(document: Any) -> list[Any]:
    if isinstance(document, list):
        return document
    if isinstance(document, dict):
        # Lists side by side could be rows or columns, and deeper ones could be anything.
        nested = [name for name, value in document.items() if isinstance(value, list | dict)]
        deep = any(
            isinstance(value, dict) or any(isinstance(item, list | dict) for item in value)
            for value in map(document.__getitem__, nested)
        )
        if deep or 1 < len(nested) == len(document):
            raise UsageError(
                f"cannot tell where the rows are in this JSON object, among {listed(nested)};"
                " save a list of records or of vectors, or JSON Lines"
            )
    return [document]


def _members(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict):
            yield from _members(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _field(name: str, values: list[Any]) -> Field:
    try:
        return Field(name, whole(pa.chunked_array([pa.array(values)])))
    except (pa.ArrowException, OverflowError):  # of several types, and so as a CSV file has them
        cells = [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
        return Field(name, pa.array(cells, pa.large_string()), typed=False)
