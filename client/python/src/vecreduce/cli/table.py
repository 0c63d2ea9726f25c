"""A file's contents, and which of its columns are numbers, labels and keys."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from vecreduce._arrays import Array
from vecreduce.cli.console import UsageError, listed, note, quoted


class Text(NamedTuple):
    name: str
    cells: Sequence[str]


@dataclass
class Table:
    values: Array
    """[rows, columns], except that a .npy file keeps its own shape."""
    names: list[str] | None = None
    """Of the columns of `values`, if the file has a header."""
    labels: list[Text] = field(default_factory=list)
    keys: list[Text] = field(default_factory=list)
    weights: Array | None = None


@dataclass(frozen=True)
class ReadOptions:
    """Each is the command's option of the same name."""

    columns: Sequence[str] = ()
    labels: Sequence[str] = ()
    key: Sequence[str] = ()
    weights: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    skip_footer: int | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"
    missing: str | None = None


class Roles(NamedTuple):
    """Positions of columns."""

    values: list[int]
    labels: list[int]
    keys: list[int]
    weights: list[int]


# Numbers that name a row: an id, or the index that pandas writes.
_IDENTIFIER = re.compile(r"id|.*[ _]id|index|unnamed: 0|__index_level_\d+__", re.IGNORECASE)


def find_columns(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    """Positions for the likes of "x,y", "2" or "first:last". Numbers count from 1."""
    found: list[int] = []
    for given in wanted:
        for item in [given] if given in names else given.split(","):
            if ":" in item and item not in names:
                first, last = item.split(":", 1)
                begin = _find_column(first, names) if first else 0
                end = _find_column(last, names) if last else len(names) - 1
                if begin > end:
                    raise UsageError(f"the columns {quoted(item)} run backwards")
                found += range(begin, end + 1)
            else:
                found.append(_find_column(item, names))
    return found


def fold(text: str) -> str:
    """The same for spellings that a reader would take for one."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


def _find_column(item: str, names: Sequence[str]) -> int:
    matches = [i for i, name in enumerate(names) if name == item]
    matches = matches or [i for i, name in enumerate(names) if name and fold(name) == fold(item)]
    if len(matches) > 1:
        raise UsageError(f"{len(matches)} columns are named {quoted(item)}; give a number instead")
    if matches:
        return matches[0]
    if item.strip().isdecimal() and 1 <= int(item) <= len(names):
        return int(item) - 1
    known = f"there are {listed(list(names))}" if any(names) else f"use 1 to {len(names)}"
    raise UsageError(f"no column is named {quoted(item)}; {known}")


def assign_roles(
    source: str, names: Sequence[str], numeric: Sequence[bool], options: ReadOptions
) -> Roles:
    """Follows the options. Of the other columns, numbers are values and text is labels."""
    keys = find_columns(options.key, names)
    labels = find_columns(options.labels, names)
    weights = [_find_column(options.weights, names)] if options.weights else []
    values = find_columns(options.columns, names)
    taken = {*keys, *labels, *weights, *values}
    free = [i for i in range(len(names)) if i not in taken]
    guessed = {i for i in free if not numeric[i] or _IDENTIFIER.fullmatch(names[i])}
    if not options.columns:
        values = [i for i in free if i not in guessed]
        # Text in the first column is plainly a label. Anywhere else it might be damaged numbers.
        if values and (
            doubtful := sorted(i for i in guessed if i > 0 or (numeric[i] and names[i]))
        ):
            shown = listed([names[i] or f"column {i + 1}" for i in doubtful])
            note(f"{source}: took {shown} for labels, not values; --columns chooses the values")
    if not values:
        raise UsageError("no column holds numbers; check --delimiter, or name them in --columns")
    return Roles(values, sorted({*labels, *guessed}), keys, weights)
