"""--where: JSON, or conditions as people type them, such as tenant=acme and year>=2020."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from vecreduce import TableInfo
from vecreduce._conditions import set_where
from vecreduce.cli.cells import CellError
from vecreduce.cli.column_types import read_as, read_ids
from vecreduce.cli.console import UsageError, listed, quoted
from vecreduce.cli.frame import ReadOptions
from vecreduce.cli.roles import fold
from vecreduce.v1 import table_pb2

_OPERATORS = {
    "==": "$eq",
    "!=": "$ne",
    "<>": "$ne",
    "<=": "$lte",
    ">=": "$gte",
    "=": "$eq",
    "<": "$lt",
    ">": "$gt",
    "not in": "$nin",
    "in": "$in",
    "contains": "$contains",
}
_EXISTS = {"exists": True, "is not null": True, "is null": False, "is missing": False}
# An apostrophe within a word opens no quote.
_QUOTED = r"""(?<!\w)'[^']*'|(?<!\w)"[^"]*\""""
_WORDS = "|".join(word for word in (*_OPERATORS, *_EXISTS) if word[0].isalpha())
_TERM = re.compile(
    rf"""\s*(?P<column>{_QUOTED}|[^<>=!]+?)\s*"""
    rf"(?P<operator>[=!<>]=|<>|[=<>]|(?<=\s)({_WORDS})(?![^\s([]))"
    rf"(?P<value>({_QUOTED}|.)*?)(?P<join>\sand\s|\sor\s|$)",
    re.IGNORECASE | re.DOTALL,
)
_SLIPS = {
    r"\s(and|or)$": "with no condition after it",
    "^['\"`\u2018\u201c\u201e]": "whose quotes are not a pair of plain ones",
    r"^\([^)]*$|^\[[^]]*$": "whose bracket is not closed",
    r"^[^(]*\)|^[^[]*\]|^[^{]*\}|^\{": "with a stray bracket",
    ";$": "with a semicolon at its end",
    ",": "but several values need `in` or `not in`",
}
_ADVICE = "write conditions like tenant=acme or 'year>=2020', with text in quotes if need be"


def parse_where(given: Sequence[str] | None, table: TableInfo) -> dict[str, Any] | None:
    """All of `given` must hold."""
    if not given:
        return None
    parts = [_from_json(t) if t.lstrip().startswith("{") else _typed(t, table) for t in given]
    where = parts[0] if len(parts) == 1 else {"$and": parts}
    try:
        set_where(table_pb2.CountRowsRequest(), where)
    except TypeError as error:
        raise UsageError(str(error)) from None
    return where


def find_column(name: str, table: TableInfo) -> str:
    """The table's own spelling of the name."""
    alike = [name] if name in table.columns else [n for n in table.columns if fold(n) == fold(name)]
    if len(alike) != 1:
        known = listed(list(table.columns))
        raise UsageError(f"the table {table.name} has no column {quoted(name)}; there are {known}")
    return alike[0]


def find_columns(given: Sequence[str] | None, table: TableInfo) -> list[str]:
    items = (item for text in given or () for item in text.split(","))
    return list(dict.fromkeys(find_column(item, table) for item in items))


def read_values(texts: Sequence[str], column: str, table: TableInfo) -> list[Any]:
    """Typed as the column is."""
    kind, cells = table.columns[column].type, pa.array(texts, pa.large_string())
    if kind in ("text", "text_list") or not texts:
        return list(texts)
    if kind == "vector":
        raise UsageError(f"{quoted(column)} holds vectors, which cannot be compared")
    try:
        if column == "id":
            return list(read_ids(cells, kind).to_pylist())
        # One by one, so that no integer is rounded beside a fraction.
        options = ReadOptions(decimal=".")
        values = [read_as(cells[i : i + 1], kind, options, "", str)[0] for i in range(len(cells))]
    except CellError as error:
        cause = str(error).partition(";")[0]
        raise UsageError(f"{quoted(column)} has type {kind}, and {cause}") from None
    if missing := [text for text, value in zip(texts, values, strict=True) if not value.is_valid]:
        raise UsageError(f"{quoted(missing[0])} is no value; write '{column} is missing'")
    return [value.as_py() for value in values]


def _from_json(text: str) -> dict[str, Any]:
    def once(pairs: list[tuple[str, Any]]) -> Mapping[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            raise UsageError("--where has a name twice in one object; join the two with $and")
        return members

    try:
        return dict(json.loads(text, object_pairs_hook=once))
    except json.JSONDecodeError as error:
        raise UsageError(f"--where is not valid JSON: {error}; put it in single quotes") from None
    except RecursionError:
        raise UsageError("--where is nested too deeply") from None


def _typed(text: str, table: TableInfo) -> dict[str, Any]:
    """`and` binds more tightly than `or`."""
    choices: list[list[dict[str, Any]]] = [[]]
    start, join = 0, "and"
    while join:
        if not (term := _TERM.match(text, start)):
            raise UsageError(f"--where cannot read {quoted(text[start:])}; {_ADVICE}")
        column = _unquoted(term["column"])
        if column not in table.columns and re.match(r"\(|not\s", column, re.IGNORECASE):
            raise UsageError("--where groups and negates conditions only as JSON: $and, $or, $not")
        column = find_column(column, table)
        tests = _tests(column, term["operator"].lower(), term["value"].strip(), table)
        choices[-1].append({column: tests})
        start, join = term.end(), term["join"].strip().lower()
        if join == "or":
            choices.append([])
    return {"$or": [{"$and": terms} for terms in choices]}


def _tests(column: str, operator: str, value: str, table: TableInfo) -> dict[str, Any]:
    bare = re.sub(_QUOTED, "", value)
    # An unset shell variable gives no value, and an operator in one is a second condition.
    if (operator in _EXISTS) == bool(value) or re.search(r"[<>=]|&&|\|\|", bare):
        raise UsageError(f"--where cannot read {quoted(f'{column} {operator} {value}')}; {_ADVICE}")
    if operator in _EXISTS:
        return {"$exists": _EXISTS[operator]}
    name = _OPERATORS[operator]
    items = [value]
    if several := name in ("$in", "$nin"):
        inner = re.sub(r"^\((.*)\)$|^\[(.*)\]$", r"\1\2", value)
        items = re.findall(rf"(?:{_QUOTED}|[^,])+", inner)
        if not items or not all(map(str.strip, items)):  # as from an unset shell variable
            raise UsageError(f"--where lacks a value in {quoted(f'{column} {operator} {value}')}")
    if table.columns[column].type in ("text", "text_list"):
        for item in items:
            _check_text(item.strip(), column)
    values = read_values([_unquoted(item) for item in items], column, table)
    if table.columns[column].type == "text_list" and name in ("$eq", "$ne"):
        return {"$contains": values[0]} if name == "$eq" else {"$not": {"$contains": values[0]}}
    return {name: values if several else values[0]}


def _check_text(text: str, column: str) -> None:
    """Taken as it stands, such a slip would make != match, and so delete, every row."""
    if re.fullmatch(_QUOTED, text):
        return
    if text.lower() == "null":
        raise UsageError(f"write '{column} is missing', or put the text {text} in quotes")
    for pattern, slip in _SLIPS.items():
        if re.search(pattern, text, re.IGNORECASE):
            raise UsageError(f"--where has {quoted(text)}, {slip}; if it is one text, quote it")


def _unquoted(text: str) -> str:
    text = text.strip()
    return text[1:-1] if re.fullmatch(_QUOTED, text) else text
