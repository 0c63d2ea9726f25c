"""What calls return. Fields have the names of the reply's."""

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from vecreduce._arrays import Array
from vecreduce._layout import Layout

# An array. It is a Resident where `store` kept the field on the server, and None where the reply
# lacks it. The caller's own arguments decide which, so a type checker should not ask for a test.
Value: TypeAlias = Array | Any

_UNLABELLED = Layout(("values",), listed=False, quantiles=None)


@dataclass(frozen=True, eq=False)
class NormalizeResult:
    normalized: Value
    """Shaped like the input. None with `norms_only`."""
    norms: Value


@dataclass(frozen=True, eq=False)
class ReduceResult:
    values: Value
    """With one operator."""
    aggregates: dict[str, Value] | Any = None
    """With a list of operators: the result of each."""
    ids: Value = None
    """With a table's column: the ids of the rows that "argmax" or "argmin" found.

    With a list of operators, a dict like `aggregates`.
    """
    _layout: Layout = field(default=_UNLABELLED, repr=False)

    def to_pandas(self) -> Any:
        """A Series with the input's labels, or a DataFrame with a column for each operator."""
        return self._layout.to_pandas(self.values, self.aggregates)


@dataclass(frozen=True, eq=False)
class ReduceByKeyResult:
    values: Value
    """With one operator."""
    keys: Value
    """With `keys` or `run_keys`: each group's key. The missing key comes last.

    With several columns of keys, a structured array that has a field for each.
    """
    counts: Value
    aggregates: dict[str, Value] | Any = None
    """With a list of operators: the result of each."""
    ids: Value = None
    """With a table's column: the ids of the rows that "argmax" or "argmin" found.

    With a list of operators, a dict like `aggregates`.
    """
    _layout: Layout = field(default=_UNLABELLED, repr=False)

    def to_pandas(self) -> Any:
        """A Series or a DataFrame indexed by the keys, laid out as by `groupby(keys).agg(op)`."""
        return self._layout.to_pandas(self.values, self.aggregates, self.keys)


@dataclass(frozen=True, eq=False)
class ArgMaxResult:
    indices: Value
    """Positions within each vector; -1 where it has too few elements."""
    values: Value
    ids: Value = None
    """Along the rows of a table's column: the id behind each of `indices`, and None for -1."""


@dataclass(frozen=True, eq=False)
class SimilarityResult:
    scores: Value
    indices: Value
    """With `top_k` or `threshold`: rows of the corpus, closest first."""
    offsets: Value
    """With `threshold`: query i's matches are offsets[i] up to offsets[i + 1]."""
    ids: Value = None
    """In place of `indices` if the corpus is a table's column; None where matches run out.

    Where all pairs are scored: the id of each row of the corpus.
    """
    columns: dict[str, Value] | Any = None
    """The `columns` asked for, laid out like `ids`."""
    query_ids: Value = None
    """If the queries are a table's column: the id of each."""


@dataclass(frozen=True, eq=False)
class ClusterResult:
    merges: Value
    """SciPy's linkage matrix."""
    labels: Value
    """With `num_clusters` or `max_distance`: each row's cluster."""
    ids: Value = None
    """With a table's column: the id of each row."""


@dataclass(frozen=True, eq=False)
class ScoreFeaturesResult:
    errors: Value


class Rows(dict[str, Array]):
    """Rows of a table: an array for each column, "id" first."""

    def __init__(self, *, version: int, next_page_token: str | None) -> None:
        self.version = version
        self.next_page_token = next_page_token
        """None unless `limit` left rows out."""

    def to_pandas(self) -> Any:
        """A DataFrame, with an array in each cell of a column of vectors."""
        import pandas as pd

        return pd.DataFrame({name: list(a) if a.ndim > 1 else a for name, a in self.items()})


@dataclass(frozen=True)
class ColumnInfo:
    type: str
    """One of "vector", "integer", "number", "boolean", "timestamp", "text" and "text_list"."""
    dtype: str | None = None
    width: int | None = None
    provisional: bool = False
    """It has never had a value, so its first one may still give it another type."""


@dataclass(frozen=True)
class TableInfo:
    name: str
    rows: int
    columns: dict[str, ColumnInfo]
    """By name, with "id" first."""
    size_bytes: int
    persistent: bool
    version: int
    """Every write gives the table a greater one."""


@dataclass(frozen=True)
class Info:
    version: str
    backend: str
    device: str
    limits: dict[str, int]
    """By the name of the server's flag that sets each."""
    store_id: str
    """Equal on servers that hold the same tensors, and on no others."""
