"""A document's metadata as a table's columns, and conditions on it as conditions on those.

A key may have values of several types and a column has one, so each type gets a column: "year" may
lie in "year.integer" and "year.text". What is handed back comes from `dump`, not from these.
"""

import base64
import datetime
import decimal
import hashlib
import json
import numbers
import pathlib
import re
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from vecreduce._values import is_missing

# Keys that begin with $ are never metadata's, so these can stand for the document's own fields.
ID, TEXT = "$id", "$text"

_KINDS = ("text", "integer", "number", "boolean", "time", "json")
_MAX_KEY_BYTES = 120  # a column's name has at most 128
_RANGES = ("$gt", "$gte", "$lt", "$lte")
# Python would also read a name such as 2024-01-15-10-05, as ten o'clock in the zone -05.
_INSTANT = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d.*)?")

# The types that JSON lacks, by their tags: the type, the way to JSON and the way back.
_TAGGED: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "$datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "$date": (datetime.date, lambda t: t.isoformat(), datetime.date.fromisoformat),
    "$time": (datetime.time, lambda t: t.isoformat(), datetime.time.fromisoformat),
    "$timedelta": (
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        lambda parts: datetime.timedelta(*parts),
    ),
    "$bytes": (bytes, lambda data: base64.b64encode(data).decode(), base64.b64decode),
    "$decimal": (decimal.Decimal, str, decimal.Decimal),
    "$uuid": (uuid.UUID, str, uuid.UUID),
    "$path": (pathlib.PurePath, str, pathlib.Path),
    "$tuple": (tuple, list, tuple),
    "$set": (set, lambda items: sorted(items, key=repr), set),
    "$dict": (Mapping, lambda pairs: [list(pair) for pair in pairs.items()], dict),
}


def dump(value: Any, *, sort_keys: bool = False) -> str:
    return json.dumps(_plain(value), separators=(",", ":"), sort_keys=sort_keys)


def load(text: str) -> Any:
    def untag(pairs: dict[str, Any]) -> Any:
        tag = next(iter(pairs), "")
        return _TAGGED[tag][2](pairs[tag]) if tag in _TAGGED else pairs

    return json.loads(text, object_hook=untag)


def _plain(value: Any) -> Any:
    value = _native(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(k, str) and k not in _TAGGED for k in value):
        return {key: _plain(item) for key, item in value.items()}
    for tag, (kind, to_json, _) in _TAGGED.items():
        if isinstance(value, kind):
            return {tag: _plain(to_json(value))}
    raise TypeError(f"metadata cannot hold a {type(value).__name__}; convert it to text or a dict")


def _native(value: Any) -> Any:
    """As Python's own types. Pandas' NA and NaT are None, and NaN stays a number."""
    if not isinstance(value, np.generic | np.ndarray):
        return None if is_missing(value) and not isinstance(value, numbers.Number) else value
    times = value.dtype.kind in "mM"  # as nanoseconds they would become integers
    return (value.astype(value.dtype.kind + "8[us]") if times else value).tolist()


def as_time(value: Any) -> datetime.date | None:
    """A date or a time, or the one that ISO 8601 text names."""
    if isinstance(value, str) and _INSTANT.fullmatch(value):
        try:
            time = datetime.datetime.fromisoformat(value.replace("Z", "+00:00"))
            return time.astimezone(datetime.timezone.utc) if time.tzinfo else time
        except (ValueError, OverflowError):
            return None
    return value if isinstance(value, datetime.date) else None


def _typed(value: Any) -> tuple[str, Any]:
    """The kind of column in which a value is sought, and its form there."""
    value = _native(value)
    if (time := as_time(value)) is not None:
        return "time", time
    if isinstance(value, str | bool):
        return "text" if isinstance(value, str) else "boolean", value
    if isinstance(value, uuid.UUID | pathlib.PurePath):
        return "text", str(value)
    if isinstance(value, int) and -(2**63) <= value < 2**63:
        return "integer", value
    if isinstance(value, float | decimal.Decimal):
        return "number", float(value)
    return "json", dump(value, sort_keys=True)


def _column(key: str, kind: str) -> str:
    if key in (ID, TEXT) and kind == "text":
        return key[1:]
    if not key.isprintable() or len(key.encode()) > _MAX_KEY_BYTES:
        key = "#" + hashlib.sha256(ascii(key).encode()).hexdigest()
    return f"{key}.{kind}"


def cells(
    metadata: Mapping[Any, Any], filterable: Collection[str] | None, prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Columns and their values. Within a dict, a key is written as "outer.inner"."""
    for name, given in metadata.items():
        key, value = f"{prefix}{name}", _native(given)
        if isinstance(value, Mapping):
            yield from cells(value, filterable, key + ".")
        wanted = filterable is None or key in filterable
        if value is None or key.startswith("$") or not wanted:
            continue
        kind, stored = _typed(value)
        yield _column(key, kind), stored
        if kind == "time" and isinstance(value, str):
            yield _column(key, "text"), value
        if isinstance(value, list | tuple | set):
            yield _column(key, "items"), [dump(item, sort_keys=True) for item in value]


class Translator:
    """Turns conditions on metadata into conditions on the `columns` that a table has now."""

    def __init__(self, columns: Collection[str], filterable: Collection[str] | None) -> None:
        self._columns = columns
        self._filterable = filterable

    def where(self, condition: Any) -> dict[str, Any]:
        if not isinstance(condition, Mapping):
            raise TypeError(f'a filter is a dict, such as {{"year": 2020}}, not {condition!r:.60}')
        parts: list[dict[str, Any]] = []
        for key, tests in condition.items():
            if key in ("$and", "$or"):
                parts.append({key: [self.where(member) for member in tests]})
            elif key == "$not":
                parts.append({key: self.where(tests)})
            else:
                parts.append(self._about(str(key), tests))
        return _joined("$and", parts)

    def _about(self, key: str, tests: Any) -> dict[str, Any]:
        if key.startswith("$") and key not in (ID, TEXT):
            raise ValueError(f"the filter has {key!r:.60} in place of a key, $and, $or or $not")
        if self._filterable is not None and key not in (*self._filterable, ID, TEXT):
            raise ValueError(f"the filter names {key!r:.60}, which is not in filterable")
        if not isinstance(tests, Mapping):
            tests = {"$eq": tests}
        if not tests:
            raise ValueError(f"the filter has no operator for {key!r:.60}")
        return _joined("$and", [self._test(key, *test) for test in tests.items()])

    def _test(self, key: str, operator: str, operand: Any) -> dict[str, Any]:
        if operator in ("$eq", "$ne"):
            return self._test(key, "$in" if operator == "$eq" else "$nin", [operand])
        if operator in ("$not", "$nin"):
            return {"$not": self._about(key, operand if operator == "$not" else {"$in": operand})}
        if operator == "$exists" and isinstance(operand, bool):
            anywhere = [self._in(key, kind, "$exists", True) for kind in _KINDS]
            some = _joined("$or", [test for tests in anywhere for test in tests])
            return some if operand else {"$not": some}
        if operator == "$contains":
            return _joined("$or", self._in(key, "items", operator, dump(operand, sort_keys=True)))
        if operator == "$in" and isinstance(operand, list | tuple | set | np.ndarray):
            return self._one_of(key, operand)
        if operator in _RANGES and operand is not None:
            kind, stored = self._sought(key, operand)
            if kind not in ("json", "boolean") and stored == stored:
                return _joined("$or", self._in(key, kind, operator, stored))
        raise ValueError(
            f"the filter cannot test {key!r:.60} with {operator} and {operand!r:.60}; the "
            "operators are $eq $ne $gt $gte $lt $lte $in $nin $contains $exists, and a key within "
            'a dict is written as "outer.inner"'
        )

    def _one_of(self, key: str, values: Any) -> dict[str, Any]:
        by_kind: dict[str, list[Any]] = {}
        tests = []
        for value in values:
            if value is None:
                tests.append(self._test(key, "$exists", False))
            else:
                kind, stored = self._sought(key, value)
                by_kind.setdefault(kind, []).append(stored)
        for kind, items in by_kind.items():
            tests += self._in(key, kind, "$in", items)
        return _joined("$or", tests)

    def _sought(self, key: str, value: Any) -> tuple[str, Any]:
        own_text = key in (ID, TEXT) and isinstance(value, str)
        return ("text", value) if own_text else _typed(value)

    def _in(self, key: str, kind: str, operator: str, operand: Any) -> list[dict[str, Any]]:
        """The test in each column that could hold such a value."""
        numeric = kind in ("integer", "number") and operator != "$exists"
        names = [_column(key, each) for each in (("integer", "number") if numeric else (kind,))]
        return [{name: {operator: operand}} for name in names if name in self._columns]


def _joined(operator: str, parts: list[dict[str, Any]]) -> dict[str, Any]:
    return parts[0] if len(parts) == 1 else {operator: parts}
