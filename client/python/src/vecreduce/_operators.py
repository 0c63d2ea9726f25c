"""The operators of Reduce and ReduceByKey: one or a list, in the request and in the result."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from vecreduce._arguments import enum_number
from vecreduce._arrays import Array
from vecreduce._layout import Layout
from vecreduce._results import ArgMaxResult, ReduceByKeyResult, ReduceResult

R = TypeVar("R", ReduceResult, ReduceByKeyResult)

Quantiles: TypeAlias = float | Sequence[float] | None

# Those that give a time for a column of times.
_TIMELY = {"min", "max", "mean", "median", "quantile"}


def set_operators(request: Any, op: str | Sequence[str], quantiles: Quantiles) -> Layout:
    listed = not isinstance(op, str) and np.iterable(op)
    ops = tuple(str(one).lower() for one in (op if listed else [op]))
    numbers = [enum_number("op", one) for one in ops]
    if not ops or len(set(ops)) < len(ops):
        raise ValueError(f"op is {list(ops)!r:.80}; name at least one operator, and each once")
    if listed:
        request.ops.extend(numbers)
    else:
        request.op = numbers[0]
    if ("quantile" in ops) != (quantiles is not None):
        raise ValueError("op 'quantile' and quantiles go together, as in quantiles=[0.25, 0.75]")
    if quantiles is not None:
        request.quantiles.extend(np.atleast_1d(quantiles).tolist())
    several = quantiles is not None and np.ndim(quantiles) > 0
    return Layout(ops, listed, tuple(request.quantiles) if several else None)


def laid_out(result: R, layout: Layout) -> R:
    """`result` with its aggregates in the order asked for. A lone quantile adds no axis."""
    found = result.aggregates or {layout.ops[0]: result.values}
    found = {op: found[op] for op in layout.ops}
    if "quantile" in found and layout.quantiles is None:
        found["quantile"] = found["quantile"].reshape(found["quantile"].shape[:-1] or (1,))
    flat: Any = result.ids
    ids = flat and {op: array.reshape(found[op].shape) for op, array in flat.items()}
    if layout.listed:
        return dataclasses.replace(result, aggregates=found, ids=ids, _layout=layout)
    op = layout.ops[0]
    return dataclasses.replace(result, values=found[op], ids=ids and ids[op], _layout=layout)


def aggregates_as_times(layout: Layout) -> Callable[[R], R] | None:
    def as_times(result: R) -> R:
        if not layout.listed:
            return dataclasses.replace(result, values=_as_times(result.values))
        found = {op: _as_times(a) if op in _TIMELY else a for op, a in result.aggregates.items()}
        return dataclasses.replace(result, aggregates=found)

    return as_times if _TIMELY.intersection(layout.ops) else None


def extremes_as_times(result: ArgMaxResult) -> ArgMaxResult:
    values = _as_times(result.values)
    if isinstance(values, np.ndarray) and isinstance(result.indices, np.ndarray):
        values[result.indices < 0] = None
    return dataclasses.replace(result, values=values)


def _as_times(microseconds: Array | Any) -> Array | Any:
    if not isinstance(microseconds, np.ndarray):  # it was stored
        return microseconds
    whole = np.rint(microseconds) if microseconds.dtype.kind == "f" else microseconds
    # An extreme of no rows is the end of the type's range.
    known = np.abs(whole.astype(np.float64)) < 2.0**63
    return np.where(known, whole, np.iinfo(np.int64).min).astype("M8[us]")
