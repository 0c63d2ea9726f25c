"""`where` dicts, as Condition messages."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from google.protobuf.message import DecodeError

from vecreduce import _columns
from vecreduce._values import (
    BOOLEAN,
    INTEGER,
    NUMBER,
    TEXT,
    TIMESTAMP,
    UNKNOWN,
    Place,
    Type,
    Values,
    as_scalar,
    as_values,
    is_scalar,
)
from vecreduce.v1 import table_pb2 as pb

Where: TypeAlias = Mapping[str, Any] | None
"""Such as {"tenant": "acme", "year": {"$gte": 2020}}."""

_COMPARISONS = ("$eq", "$ne", "$gt", "$gte", "$lt", "$lte", "$contains")
_OPERATORS = (*_COMPARISONS, "$in", "$nin", "$exists", "$not")
_KINDS = {TEXT: "text", INTEGER: "integer", NUMBER: "number", BOOLEAN: "boolean"}
# Past the server's own limit. Protobuf could not even parse much more, and would not say why.
_MAX_DEPTH = 40
_TOO_DEEP = "where is nested too deeply; join many conditions in one $and or $or"
_NOTHING = pb.Condition(column="id", is_in=pb.Column())


def set_where(request: Any, where: Where) -> None:
    deletes = isinstance(request, pb.DeleteRowsRequest)
    try:
        if where is not None and (condition := _condition(where, 0, deletes)).ByteSize():
            request.where.CopyFrom(condition)
    except DecodeError:  # one dict may make several levels
        raise ValueError(_TOO_DEEP) from None


def _condition(where: Any, depth: int, deletes: bool) -> pb.Condition:
    if not isinstance(where, Mapping):
        raise TypeError(f'a condition is a dict, such as {{"year": 2020}}, not {where!r:.60}')
    _check_depth(depth)
    parts = []
    for key, value in where.items():
        if not isinstance(key, str) or not key:
            raise TypeError(f"where has the key {key!r:.60}; it must be the name of a column")
        if key in ("$and", "$or"):
            if is_scalar(value) or isinstance(value, Mapping):
                raise TypeError(f"{key} takes a list of conditions, not {value!r:.60}")
            given = list(value)
            members = [_condition(member, depth + 1, deletes) for member in given]
            unconditional = [w for w, c in zip(given, members, strict=True) if not c.ByteSize()]
            if deletes and key == "$or" and any(map(is_blank, unconditional)):
                raise ValueError("an empty member of $or would delete all rows; drop does that")
            parts.append(_joined("all" if key == "$and" else "any", members))
        elif key == "$not":
            parts.append(_joined("none", [_condition(value, depth + 1, deletes)]))
        elif key.startswith("$"):
            raise ValueError(f"where has {key!r:.60} in place of a column, $and, $or or $not")
        else:
            parts.append(_about(key, value, depth))
    return _joined("all", parts)


def is_blank(where: Mapping[str, Any]) -> bool:
    """Whether it matches all rows by saying nothing, which a negation does not."""
    return where.keys() <= {"$and"} and all(map(is_blank, where.get("$and", ())))


def _joined(how: str, members: list[pb.Condition]) -> pb.Condition:
    """The server takes no empty list or member, so those are worked out here."""
    tests = [member for member in members if member.ByteSize()]
    always = len(tests) < len(members)
    if how == "none" and (always or members == [_NOTHING]):
        return _NOTHING if always else pb.Condition()
    if not tests:
        return _NOTHING if how == "any" and not always else pb.Condition()
    if how == "any" and always:  # the others stay, so that their names are checked
        tests.append(pb.Condition(column="id", exists=True))
    if len(tests) == 1 and how != "none":
        return tests[0]
    condition = pb.Condition()
    getattr(condition, how).of.extend(tests)
    return condition


def _check_depth(depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise ValueError(_TOO_DEEP)


def _about(column: str, tests: Any, depth: int) -> pb.Condition:
    _check_depth(depth)
    if not isinstance(tests, Mapping):
        tests = {"$eq": tests}
    if not tests:
        raise ValueError(f"where has no operator for {column!r}")
    condition, others = pb.Condition(), []
    for operator, operand in tests.items():
        if operator in _COMPARISONS:
            kind, stored = _one(column, operator, operand)
            value = getattr(condition, operator[1:])
            if kind == TIMESTAMP:
                value.timestamp.FromMicroseconds(stored)
            else:
                setattr(value, _KINDS[kind], stored)
        elif operator == "$exists":
            if not isinstance(operand, bool | np.bool_):
                raise TypeError(f"$exists takes True or False, not {operand!r:.60}")
            condition.exists = bool(operand)
        elif operator in ("$in", "$nin"):
            others.append(_membership(column, operator, operand))
        elif operator == "$not":
            others.append(_joined("none", [_about(column, operand, depth + 1)]))
        else:
            raise ValueError(
                f"where has the unknown operator {operator!r:.60} for {column!r}; "
                f"choose one of {', '.join(_OPERATORS)}"
            )
    if condition.ByteSize():
        condition.column = column
        others.insert(0, condition)
    return _joined("all", others)


def _one(column: str, operator: str, operand: Any) -> tuple[Type, Any]:
    found = f"where compares {column!r} with {operand!r:.60}"
    if not is_scalar(operand):
        raise TypeError(f"{found}, but {operator} takes one value; use $in or $or for several")
    try:
        kind, stored = as_scalar(operand)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{found}, {error}") from None
    if kind == UNKNOWN:  # most often a variable that was never set, so no guess is safe
        raise ValueError(f'{found}; for rows that have no value, use {{"$exists": False}}')
    return kind, stored


def _membership(column: str, operator: str, operand: Any) -> pb.Condition:
    """One list for each type among the values, so that no integer is rounded to join floats."""
    is_table = hasattr(operand, "columns")  # iterating one may give the names of its columns
    if is_scalar(operand) or isinstance(operand, Mapping) or is_table:
        raise TypeError(f"{operator} for {column!r} takes a list, not {operand!r:.60}")
    by_type: dict[Type, list[Any]] = {}
    for item in operand:
        kind, stored = _one(column, "each item of " + operator, item)
        by_type.setdefault(kind, []).append(stored)
    members = []
    for kind, items in by_type.items() or [(UNKNOWN, [])]:
        # In order, so that the server sees equal sets as one condition.
        values = as_values(sorted(set(items)), Place(operator))
        members.append(member := pb.Condition(column=column))
        target = member.is_in if operator == "$in" else member.not_in
        _columns.encode(Values(kind, values.data, values.missing), target)
    return _joined("any" if operator == "$in" else "all", members)
