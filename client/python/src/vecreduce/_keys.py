"""Keys of any type, as the integers that the server groups by."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vecreduce._arrays import Array
from vecreduce._inputs import (
    Local,
    as_local,
    columns_of,
    index_of,
    is_arrow,
    is_pandas_column,
    through_arrow,
)
from vecreduce._layout import Level
from vecreduce._tensors import Column, Operand, Resident, as_operand


class KeyColumn(NamedTuple):
    integers: Operand
    # The key that each integer stands for, unless they are the keys themselves.
    distinct: Array | None
    level: Level

    def keys(self, integers: Array) -> Array:
        return integers if self.distinct is None else self.distinct[integers]


def as_key_columns(keys: Any, field: str, *, numbered: bool) -> list[KeyColumn]:
    """With `numbered`, the server's integers must be the keys themselves."""
    columns = []
    for name, column in _named_columns(through_arrow(keys, field), field):
        dtype = column.dtype if is_pandas_column(column) else None
        if isinstance(column, Resident | Column | str):
            columns.append(KeyColumn(as_operand(column, field), None, Level(name)))
        else:
            level = Level(name, None if numbered else dtype)
            columns.append(KeyColumn(*_as_integers(column, field, numbered), level))
    if not columns:
        raise ValueError(f"{field} has no columns")
    return columns


def read_keys(replied: Sequence[Array], columns: list[KeyColumn]) -> Array:
    """The keys of a reply, column by column, as one array: for several, a structured one."""
    if len(columns) == 1:
        return columns[0].keys(replied[0])
    names = [
        f"key{i}" if c.level.name is None else str(c.level.name) for i, c in enumerate(columns)
    ]
    if len(set(names)) < len(names):
        names = [f"key{i}" for i in range(len(names))]
    arrays = [column.keys(array) for array, column in zip(replied, columns, strict=True)]
    keys = np.empty(len(arrays[0]), [(n, a.dtype) for n, a in zip(names, arrays, strict=True)])
    for name, array in zip(keys.dtype.names or (), arrays, strict=True):
        keys[name] = array
    return keys


def _named_columns(keys: Any, field: str) -> list[tuple[Any, Any]]:
    if (columns := columns_of(keys)) is not None:
        return columns
    given = [keys]
    if isinstance(keys, np.ndarray) and keys.ndim == 2:
        given = list(keys.T)
    elif isinstance(keys, list | tuple) and keys:
        if isinstance(keys[0], list) and len(keys[0]) > 1:
            raise ValueError(
                f"{field} is a list of lists, which could be rows or columns; "
                "pass a dict of columns, or a tuple for each row"
            )
        if _is_column(keys[0]):
            given = list(keys)
    return [(getattr(column, "name", None), column) for column in given]


def _is_column(item: Any) -> bool:
    return isinstance(item, Resident | Column) or is_arrow(item) or getattr(item, "ndim", 0) > 0


def _as_integers(keys: Any, field: str, numbered: bool) -> tuple[Local, Array | None]:
    labels = (index_of(keys),)
    keys = through_arrow(keys, field)
    if (integers := _integers(keys, field)) is not None:
        return Local(integers, labels), None
    codes, distinct = factorize(keys, field)
    if not numbered:
        return Local(codes, labels), distinct
    for key in distinct:
        if not isinstance(key, numbers.Integral | np.bool_):
            seen = "a missing key" if _is_missing(key) else f"{key!r:.60}"
            raise ValueError(f"num_groups and storing `keys` need integer keys; {field} has {seen}")
    return Local(as_local(distinct, field).array.astype(np.int64)[codes], labels), None


def _integers(keys: Any, field: str) -> Array | None:
    """The keys, if all are integers that int64 holds."""
    if isinstance(keys, list | tuple):
        if not keys:
            return np.empty(0, np.int64)
        if not isinstance(keys[0], int | np.integer | list):
            return None
    elif "int" not in str(keys.type if is_arrow(keys) else getattr(keys, "dtype", int)).lower():
        return None
    try:
        local = as_local(keys, field)
    except (TypeError, ValueError):
        return None
    return local.array if local.array.dtype.kind in "iu" and not local.boolean else None


def factorize(keys: Any, field: str) -> tuple[Array, Array]:
    """Each row's place among the distinct keys, and those: ascending, with the missing key last.

    Categories keep their own order. Keys that cannot be compared are ordered type by type.
    """
    if is_pandas_column(keys):
        ordered = keys.dtype == "category"
        codes, uniques = keys.factorize(sort=True) if ordered else keys.factorize()
        values = np.asarray(uniques)
    elif is_arrow(keys):
        from vecreduce import _arrow

        codes, values, ordered = _arrow.factorize(_arrow.read(keys, field), field)
    else:
        codes, values = _factorize_array(_as_column(keys, field), field)
        ordered = True
    if not ordered:
        places, values = _factorize_array(values, field)
        codes = np.append(places, -1)[codes]
    if not (missing := codes < 0).any():
        return codes, values
    if values.dtype.kind not in "fmM":  # these make NaN or NaT of None
        values = values.astype(object)
    return np.where(missing, len(values), codes), np.append(values, np.array([None], values.dtype))


def _as_column(keys: Any, field: str) -> Array:
    # NumPy would make text of ["fig", 7, nan].
    array = np.fromiter(keys, object) if isinstance(keys, list | tuple) else np.asanyarray(keys)
    if array.ndim > 1 and array.shape[1:] != (1,):
        raise ValueError(f"{field} has shape {array.shape}; it must have one key for each row")
    return array.reshape(-1)


def _factorize_array(keys: Array, field: str) -> tuple[Array, Array]:
    """As `factorize`, but a missing key has the place -1."""
    codes = np.full(len(keys), -1, np.int64)
    present = ~np.ma.getmaskarray(keys)
    keys = np.asarray(keys)
    if keys.dtype.kind in "OT":
        codes[present], distinct = _factorize_objects(keys[present].tolist(), field)
    else:
        present &= keys == keys  # not NaN or NaT
        distinct, codes[present] = np.unique(keys[present], return_inverse=True)
    return codes, distinct


def _factorize_objects(keys: list[Any], field: str) -> tuple[list[int], Array]:
    try:
        spellings = {key: _canonical(key) for key in dict.fromkeys(keys)}
    except TypeError as error:
        raise TypeError(f"{field} has an element that cannot be a key: {error}") from None
    distinct = _sorted([key for key in dict.fromkeys(spellings.values()) if key is not None])
    ranks = {key: rank for rank, key in enumerate(distinct)}
    places = {key: ranks.get(canonical, -1) for key, canonical in spellings.items()}
    plain = set(map(type, distinct)) in ({float}, {bool})
    values = np.array(distinct) if plain else np.fromiter(distinct, object)
    return [places[key] for key in keys], values


def _canonical(key: Any) -> Any:
    """None for all that is missing, within tuples too, where two NaNs would differ."""
    if type(key) is tuple:
        return tuple(map(_canonical, key))
    return None if _is_missing(key) else key


def _is_missing(key: Any) -> bool:
    equal = key == key  # false for NaN and NaT, and no boolean for pandas' NA
    return key is None or not isinstance(equal, bool | np.bool_) or not equal


def _sorted(keys: list[Any]) -> list[Any]:
    for order in (None, _by_kind_and_value):
        try:
            return sorted(keys, key=order)
        except TypeError:
            continue
    return sorted(keys, key=_by_kind)


def _by_kind(key: Any) -> tuple[bool, bool, str]:
    """Numbers first, and text and then what is missing last, as in pandas."""
    name = "" if isinstance(key, numbers.Number) else type(key).__name__
    return key is None, isinstance(key, str), name


def _by_kind_and_value(key: Any) -> tuple[Any, ...]:
    return _by_kind(key), tuple(map(_by_kind_and_value, key)) if type(key) is tuple else key
