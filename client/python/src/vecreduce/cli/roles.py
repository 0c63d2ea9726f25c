"""Which of a file's columns are values, labels, keys and weights."""

import enum
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vecreduce._arrays import Array
from vecreduce.cli.cells import is_missing, looks_like_vector, mostly_numeric, without_missing
from vecreduce.cli.console import UsageError, listed, note, quoted
from vecreduce.cli.frame import Field, Frame, ReadOptions, is_list, is_number, is_string

_SAMPLE_CELLS = 200
_FEW_ROWS = 8
_COORDINATES = ("x", "y", "z")

# These match a name's words, in lower case with a space between them.
_IDENTIFIER = re.compile(
    r"(.* )?(id|uid|uuid|guid)|idx|index|unnamed \d+( \d+)?|(index )?level 0"
    r"|(row|line|record|serial) ?(id|index|names?|no|nr|num|number)"
)
_DATE = re.compile(r"(.* )?(?<!to )date(time)?( .*)?")
_EMBEDDING = re.compile(r"(.* )?(embeddings?|emb|vectors?|vec)( .*)?")
# Whole numbers under these may as well describe a row as measure it.
_DESCRIPTION = re.compile(
    r"id .*|(.* )?((?!(pa|b|m|ac|gr|val)id$)\w*id|idx|index|row|no|nr|num|number|pk|key|\w*code|zip"
    r"|sku|isbn|label|class|category|cluster|group|target|year|yr|month|week|day|time|timestamp|ts"
    r"|epoch|at|created|updated)( [mun]?s)?"
)
_UNIX_TIMES = 1e9  # and up, since 2001


class Kind(enum.Enum):
    NUMBERS = enum.auto()
    VECTORS = enum.auto()
    TEXT = enum.auto()
    EMPTY = enum.auto()


class Roles(NamedTuple):
    """Positions of columns."""

    values: list[int]
    labels: list[int]
    keys: list[int]
    weights: list[int]


def fold(text: str) -> str:
    """The same for spellings that a reader would take for one."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


def _words(name: str) -> str:
    """userID, User-Id and user_id all give "user id"."""
    parted = re.sub(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=I[Dd]$)", " ", name)
    return " ".join(re.findall(r"[^\W_]+", fold(parted)))


def split_items(wanted: Sequence[str], names: Sequence[str]) -> list[str]:
    """A comma parts two columns, unless it is in a column's name."""
    return [item for given in wanted for item in ([given] if given in names else given.split(","))]


def find_columns(wanted: Sequence[str], names: Sequence[str]) -> list[int]:
    """Positions for the likes of "x,y", "2" or "first:last". Numbers count from 1."""
    found: list[int] = []
    for item in split_items(wanted, names):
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


def kind_of(field: Field) -> Kind:
    cells, element = field.cells, getattr(field.cells.type, "storage_type", field.cells.type)
    is_vectors = is_list(element)
    if len(cells) and cells.null_count == len(cells):
        return Kind.EMPTY
    if not is_string(element):
        while is_list(element):
            element = element.value_type
        if is_string(element):
            sample = pc.list_flatten(cells[:9]).drop_null().to_pylist()
            return Kind.VECTORS if mostly_numeric([*map(str, sample)]) else Kind.TEXT
        if not is_number(element):
            return Kind.TEXT
        return Kind.VECTORS if is_vectors else Kind.NUMBERS
    sample = [cell for cell in cells[:_SAMPLE_CELLS].to_pylist() if cell and not is_missing(cell)]
    sample = sample or without_missing(cells).drop_null()[:_SAMPLE_CELLS].to_pylist()
    if not sample:
        return Kind.NUMBERS if pc.any(pc.not_equal(cells, "")).as_py() else Kind.EMPTY
    if sum(map(looks_like_vector, sample[:9])) * 2 > len(sample[:9]):
        return Kind.VECTORS
    return Kind.NUMBERS if not field.typed and mostly_numeric(sample) else Kind.TEXT


def names_rows(field: Field, kind: Kind) -> bool:
    return field.is_index or kind is Kind.TEXT or bool(_IDENTIFIER.fullmatch(_words(field.name)))


def assign_roles(
    frame: Frame, kinds: list[Kind], options: ReadOptions, *, rows_are_vectors: bool
) -> Roles:
    """Follows the options. Of the other columns, numbers are values and text is labels."""
    names = frame.names
    keys = find_columns(options.key, names)
    labels = find_columns(options.labels, names)
    weights = [_find_column(options.weights, names)] if options.weights else []
    values = find_columns(options.columns, names)
    taken = {*keys, *labels, *weights, *values}
    free = [i for i in range(len(names)) if i not in taken]
    guessed = {i for i in free if names_rows(frame.fields[i], kinds[i])}
    rest = [i for i in free if i not in guessed]
    dates = {i for i in rest if kinds[i] is Kind.NUMBERS and _DATE.fullmatch(_words(names[i]))}
    if options.columns or len(dates) < len(rest):
        guessed |= dates
    if not options.columns:
        values = _choose_values(frame, kinds, [i for i in rest if i not in guessed], options)
        if rows_are_vectors:
            values = _choose_vectors(frame, kinds, values)
        # Text in the first column is plainly a label. Anywhere else it might be damaged numbers.
        doubtful = [i for i in sorted(guessed) if i > 0 or (kinds[i] is not Kind.TEXT and names[i])]
        if doubtful:
            shown = _listed(frame, doubtful)
            note(
                f"{frame.source}: took {shown} for labels, not values; --columns chooses the values"
            )
    return Roles(values, sorted({*labels, *guessed}), keys, weights)


def _choose_values(
    frame: Frame, kinds: list[Kind], candidates: list[int], options: ReadOptions
) -> list[int]:
    def is_gap(i: int) -> bool:
        """Whether an empty column stands for missing numbers, and not for an unused field."""
        if is_number(frame.fields[i].cells.type):
            return options.missing is not None
        return frame.is_text and i > 0 and (options.missing is not None or not frame.has_header)

    empty = [i for i in candidates if kinds[i] is Kind.EMPTY and not is_gap(i)]
    values = [i for i in candidates if i not in empty]
    if not values:
        raise UsageError("no column holds numbers; check --delimiter, or name them in --columns")
    if empty:
        note(f"{frame.source}: left out {_listed(frame, empty)}, where every cell is empty")
    return values


def _choose_vectors(frame: Frame, kinds: list[Kind], values: list[int]) -> list[int]:
    """A column of vectors is never joined to other columns unasked."""
    vectors = [i for i in values if kinds[i] is Kind.VECTORS]
    if not vectors or len(values) == 1:
        return values
    if len(vectors) > 1 or not _EMBEDDING.fullmatch(_words(frame.names[vectors[0]])):
        raise UsageError(
            f"cannot tell which of {_listed(frame, values)} are the vectors;"
            f" choose with --columns, as in --columns {_as_argument(frame, vectors[:1])}"
        )
    others = _listed(frame, [i for i in values if i not in vectors])
    note(f"{frame.source}: the vectors are {frame.title(vectors[0])}, without {others}")
    return vectors


def check_dimensions(frame: Frame, columns: list[int], blocks: list[Array]) -> None:
    """Refuses columns that were taken for dimensions, but may only describe the rows."""
    if len(columns) == 1:
        return
    numbers = {i: block[np.isfinite(block)] for i, block in zip(columns, blocks, strict=True)}
    series = _series(frame, columns)
    if series:
        doubtful = [i for i in columns if i not in series]
    else:
        unlike = _unlike_the_rest(frame, numbers)
        doubtful = [
            i
            for i in columns
            if i in unlike or _may_describe_rows(frame.fields[i], numbers[i], is_first=i == 0)
        ]
    if doubtful:
        raise UsageError(
            f"cannot tell whether the vectors include {_listed(frame, doubtful)};"
            f" pass --labels {_as_argument(frame, doubtful)} if not,"
            f" or --columns {_as_argument(frame, columns)} if so"
        )


def _series(frame: Frame, columns: list[int]) -> set[int]:
    """The columns named like v0, v1 and v2, if most are."""
    stems = {i: re.sub(r"\d+$", "#", fold(frame.fields[i].name)) for i in columns}
    [(stem, count)] = Counter(stems.values()).most_common(1)
    is_most = count == len(columns) or (count >= 3 and 2 * count > len(columns))
    return {i for i in columns if stems[i] == stem} if stem.endswith("#") and is_most else set()


def _unlike_the_rest(frame: Frame, numbers: dict[int, Array]) -> set[int]:
    """Columns of whole numbers that stand out as an id does, whatever its name or language."""
    sizes = {i: abs(column.astype(np.float64)) for i, column in numbers.items() if len(column)}
    if not sizes or (len(frame) == 1 and not frame.has_header):
        return set()
    fractional = [i for i, column in sizes.items() if np.any(column % 1)]
    least = min(column.max() for column in sizes.values())
    # Where two columns or more follow from here on, those before may be an index.
    start = fractional[0] if fractional and fractional[0] < max(sizes) else 0

    def stands_out(i: int) -> bool:
        if not fractional:
            return bool(sizes[i].min() >= max(1000, 100 * least))
        # In a few rows, small measurements are often whole by chance.
        return bool(len(frame) >= _FEW_ROWS or sizes[i].min() >= 100 or i < start)

    # Zeros and ones are how sparse features and indicators look.
    whole = {i for i, column in sizes.items() if column.max() > 1}.difference(fractional)
    return {i for i in whole if fold(frame.fields[i].name) not in _COORDINATES and stands_out(i)}


def _may_describe_rows(field: Field, present: Array, *, is_first: bool) -> bool:
    """Numbers that are named or written as codes and times are, or that count the rows."""
    if len(present) == 0 or (np.any(present % 1) and float(present.min()) < _UNIX_TIMES):
        return False
    words = _words(field.name)
    if _DESCRIPTION.fullmatch(words) or (field.name and not words):  # such as #
        return True
    if is_first and len(present) >= _FEW_ROWS and np.all(np.diff(present) == 1):
        return True
    if field.cells.type == pa.large_string():
        padded_or_date = r"^0\d+$|^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])$"
        found = pc.match_substring_regex(field.cells[:_SAMPLE_CELLS], padded_or_date)
        return bool(pc.mean(found).as_py() > 0.5)
    return False


def _listed(frame: Frame, columns: list[int]) -> str:
    return listed([frame.fields[i].name or f"column {i + 1}" for i in columns])


def _as_argument(frame: Frame, columns: list[int]) -> str:
    """These columns as an option would name them, in words that a shell leaves alone."""
    names = frame.names

    def word(i: int) -> str:
        plain = re.fullmatch(r"\w[\w.]*", names[i]) and names.count(names[i]) == 1
        return names[i] if plain else str(i + 1)

    parts: list[str] = []
    for _, pairs in itertools.groupby(enumerate(columns), lambda pair: pair[1] - pair[0]):
        run = [column for _, column in pairs]
        parts += [f"{word(run[0])}:{word(run[-1])}"] if len(run) > 3 else map(word, run)
    return ",".join(parts)
