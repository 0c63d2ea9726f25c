"""The labels of a reduction's result, and its form in pandas."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vecreduce._arrays import Array
from vecreduce._inputs import Labels


class Level(NamedTuple):
    """A column of keys, as its caller named and typed it."""

    name: Hashable = None
    pandas_dtype: Any = None


@dataclasses.dataclass(frozen=True)
class Layout:
    ops: tuple[str, ...]
    # Whether the caller gave a list of operators, even of one.
    listed: bool
    # Where the results of "quantile" have a last axis: what lies along it.
    quantiles: tuple[float, ...] | None
    name: Hashable = None
    # Either may be None.
    index: Labels = None
    columns: Labels = None
    levels: Sequence[Level] = ()

    def to_pandas(self, values: Any, aggregates: Mapping[str, Any] | None, keys: Any = None) -> Any:
        import pandas as pd

        arrays = self._by_heading(aggregates or {self.ops[0]: values})
        first = next(iter(arrays.values()))
        if first.ndim > 2:
            raise ValueError(f"the result has shape {first.shape}, and pandas holds two dimensions")
        index = _fitting(self.index, len(first)) if keys is None else self._key_index(keys)
        alone = not self.listed and self.quantiles is None
        if first.ndim == 1:
            return pd.Series(first, index, name=self.name) if alone else pd.DataFrame(arrays, index)
        columns = _fitting(self.columns, first.shape[1])
        if alone:
            return pd.DataFrame(first, index, columns)
        each = [array[:, place] for place in range(len(columns)) for array in arrays.values()]
        frame = pd.DataFrame(dict(enumerate(each)), index)
        return frame.set_axis(pd.MultiIndex.from_product([columns, list(arrays)]), axis=1)

    def _by_heading(self, aggregates: Mapping[str, Any]) -> dict[str, Array]:
        arrays = {}
        for op, result in aggregates.items():
            array = np.asarray(result)
            if op == "quantile" and self.quantiles is not None:
                for place, quantile in enumerate(self.quantiles):
                    arrays[f"{quantile * 100:.12g}%"] = np.atleast_1d(array[..., place])
            else:
                arrays[op] = array
        return arrays

    def _key_index(self, keys: Any) -> Any:
        import pandas as pd

        keys = np.asarray(keys)
        columns = [keys[name] for name in keys.dtype.names] if keys.dtype.names else [keys]
        indexes = []
        for column, (name, dtype) in zip(columns, self.levels, strict=True):
            if column.dtype == object:
                column = np.where(pd.isna(column), np.nan, column)  # as groupby spells it
            indexes.append(pd.Index(column, dtype, name=name, tupleize_cols=False))
        return pd.MultiIndex.from_arrays(indexes) if len(indexes) > 1 else indexes[0]


def _fitting(labels: Labels, length: int) -> Any:
    """Numbers in place of labels from a handle whose tensor has changed since."""
    if labels is None or len(labels) != length:
        return range(length)
    return list(labels) if isinstance(labels, tuple) else labels
