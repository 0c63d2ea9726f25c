"""One function for each unary RPC, from Python arguments to a Call.

The clients and streams turn these into their methods, with the same parameters and documentation.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypeAlias

from vecreduce import _columns
from vecreduce import _results as results
from vecreduce._arguments import enum_number, filled
from vecreduce._computing import Store, computing_call
from vecreduce._conditions import Where
from vecreduce._connection import Connection, Metadata
from vecreduce._errors import not_found
from vecreduce._inputs import Labels, Local, is_pandas
from vecreduce._keys import as_key_columns, read_keys
from vecreduce._labels import Match, column_names, labels_along
from vecreduce._operators import (
    Quantiles,
    aggregates_as_times,
    extremes_as_times,
    laid_out,
    set_operators,
)
from vecreduce._plan import Call
from vecreduce._table_calls import column_list, column_name
from vecreduce._tensors import (
    Column,
    Operand,
    Resident,
    Seconds,
    TensorLike,
    as_complete,
    as_integers,
    as_mask,
    as_operand,
    as_row_numbers,
    from_info,
    new_write_id,
)
from vecreduce.v1 import reduction_pb2 as pb
from vecreduce.v1 import tensor_pb2

Norm: TypeAlias = Literal["l2", "l1", "max"]
Op: TypeAlias = Literal[
    "sum",
    "mean",
    "min",
    "max",
    "product",
    "count_nonzero",
    "variance",
    "std",
    "count",
    "argmax",
    "argmin",
    "median",
    "quantile",
]
Metric: TypeAlias = Literal["cosine", "dot", "euclidean", "squared_euclidean"]
Pairs: TypeAlias = Literal["all", "row_by_row", "condensed"]
Linkage: TypeAlias = Literal["average", "single", "complete", "ward"]

_CONVERSIONS = dict.fromkeys(["along.offsets", "offsets", "high", "low"], as_integers) | {
    "candidates": as_row_numbers,
    "labels": as_complete,
    "mask": as_mask,
}


def normalize(
    input: TensorLike,
    norm: Norm = "l2",
    *,
    axis: int | None = -1,
    offsets: TensorLike | None = None,
    weights: TensorLike | None = None,
    norms_only: bool = False,
    where: Where = None,
    store: Store = None,
    ttl: Seconds | None = None,
    timeout: float | None = None,
    metadata: Metadata = None,
) -> Call[results.NormalizeResult]:
    """Scales vectors to unit length, and gives their norms. A zero vector stays zero.

    Vectors lie along `axis` (None: the whole input), or between `offsets` of a flat input.
    `weights` are multiplied in first. They broadcast as in NumPy, but end at `axis` if they fit
    there, as [batch, tokens] do on axis 1 of [batch, tokens, width].

    With columns of a table as inputs, `where` picks the rows, as in {"year": {"$gte": 2020}}.

    `store={"normalized": "docs"}` keeps that field on the server, and returns a handle in its
    place. It lasts until `ttl` seconds after its last use: by default as long as the tensor that
    it replaces, or else ten minutes. Storing onto an input raises AbortedError, and changes
    nothing, if someone else wrote that tensor meanwhile.
    """
    request = filled(pb.NormalizeRequest(norm=enum_number("norm", norm)), norms_only=norms_only)
    tensors = _operands({"input": input, "weights": weights, "along.offsets": offsets})
    matches = _set_along(request, tensors, axis)
    call = computing_call(
        results.NormalizeResult, request, tensors, matches, where, store, ttl, timeout, metadata
    )
    _name_columns(request, ["normalized"], tensors["input"])
    return call


def reduce(
    input: TensorLike,
    op: Op | Sequence[Op] = "sum",
    *,
    axis: int | None = -1,
    offsets: TensorLike | None = None,
    weights: TensorLike | None = None,
    skip_nan: bool = False,
    ddof: int = 0,
    quantiles: Quantiles = None,
    where: Where = None,
    store: Store = None,
    ttl: Seconds | None = None,
    timeout: float | None = None,
    metadata: Metadata = None,
) -> Call[results.ReduceResult]:
    """Reduces each vector to one value. Vectors, `weights`, `where` and `store`: see `normalize`.

    One operator answers in `values`, and a list of them in `aggregates`. With `weights`, mean,
    variance and std are the weighted statistics, median and quantile are refused, and the others
    act on weight times value. Variance and std divide by the count less `ddof`. `quantiles`, from
    0 to 1, go with "quantile"; a list of them adds a last axis.
    """
    request = filled(pb.ReduceRequest(), skip_nan=skip_nan, ddof=ddof)
    layout = set_operators(request, op, quantiles)
    tensors = _operands({"input": input, "weights": weights, "along.offsets": offsets})
    matches = _set_along(request, tensors, axis)
    if axis is not None and _is_matrix(tensors["input"]):
        layout = dataclasses.replace(layout, index=_labels(input, tensors["input"], 1 - axis % 2))
    call = computing_call(
        results.ReduceResult, request, tensors, matches, where, store, ttl, timeout, metadata
    )
    call.as_times = aggregates_as_times(layout)
    return dataclasses.replace(call, read=lambda *reply: laid_out(call.read(*reply), layout))


def reduce_by_key(
    values: TensorLike,
    keys: TensorLike | Sequence[TensorLike] | None = None,
    op: Op | Sequence[Op] = "sum",
    *,
    run_keys: TensorLike | None = None,
    offsets: TensorLike | None = None,
    group_size: int | None = None,
    num_groups: int = 0,
    weights: TensorLike | None = None,
    skip_nan: bool = False,
    ddof: int = 0,
    quantiles: Quantiles = None,
    where: Where = None,
    store: Store = None,
    ttl: Seconds | None = None,
    timeout: float | None = None,
    metadata: Metadata = None,
) -> Call[results.ReduceByKeyResult]:
    """Reduces the rows of `values`, [n] or [n, d], group by group. Operators are as in `reduce`.

    Give one of `keys` (in any order; groups come back by ascending key), `run_keys` (each run of
    equal neighbours is a group), `offsets` and `group_size`. Keys may be of any type, and rows
    whose key is missing make a last group. `keys` may be several columns: a frame, a dict, or a
    list of columns or handles. With `num_groups`, keys lie in [0, num_groups) and empty groups
    come back too. "argmax" and "argmin" give rows of `values`, and for a table's column `ids` too.
    """
    if sum(given is not None for given in (keys, run_keys, offsets, group_size)) != 1:
        raise ValueError("give exactly one of keys, run_keys, offsets and group_size")
    request = filled(
        pb.ReduceByKeyRequest(),
        group_size=group_size,
        num_groups=num_groups,
        skip_nan=skip_nan,
        ddof=ddof,
    )
    field, given = ("run_keys", run_keys) if keys is None else ("keys", keys)
    numbered = bool(num_groups) or "keys" in (store or {})
    columns = [] if given is None else as_key_columns(given, field, numbered=numbered)
    if len(columns) > 1 and (keys is None or num_groups):
        raise ValueError(f"{field} has {len(columns)} columns; run_keys and num_groups take one")
    paths = [f"key_columns.{i}" if len(columns) > 1 else field for i in range(len(columns))]
    tensors = _operands({"values": values, "offsets": offsets, "weights": weights})
    tensors |= {path: column.integers for path, column in zip(paths, columns, strict=True)}
    matches = [Match(path, 0, "values", 0) for path in paths] + _weighing(tensors, "values", 0)
    layout = dataclasses.replace(
        set_operators(request, op, quantiles),
        name=getattr(values, "name", None),
        columns=_labels(values, tensors["values"], 1),
        levels=[column.level for column in columns],
    )
    call = computing_call(
        results.ReduceByKeyResult, request, tensors, matches, where, store, ttl, timeout, metadata
    )
    matrices = [op if layout.listed else "values" for op in layout.ops if op != "quantile"]
    _name_columns(request, matrices, tensors["values"])

    def read(reply: pb.ReduceByKeyResponse, connection: Connection) -> results.ReduceByKeyResult:
        result = laid_out(call.read(reply, connection), layout)
        if reply.key_values:
            replied = [_columns.read(column) for column in reply.key_values]
        elif result.keys is None or isinstance(result.keys, Resident):
            return result
        else:
            replied = list(result.keys.T) if len(columns) > 1 else [result.keys]
        return dataclasses.replace(result, keys=read_keys(replied, columns))

    return dataclasses.replace(call, read=read, as_times=aggregates_as_times(layout))


def argmax(
    input: TensorLike,
    k: int | None = None,
    *,
    axis: int | None = -1,
    offsets: TensorLike | None = None,
    smallest: bool = False,
    skip_nan: bool = False,
    weights: TensorLike | None = None,
    where: Where = None,
    store: Store = None,
    ttl: Seconds | None = None,
    timeout: float | None = None,
    metadata: Metadata = None,
) -> Call[results.ArgMaxResult]:
    """Finds each vector's largest element, or its `k` largest along a new last axis.

    Ties go to the lowest index, and NaN wins unless `skip_nan`. Vectors, `weights`, `where` and
    `store` are as in `normalize`.
    """
    if k == 0:  # the message could not tell it from None
        raise ValueError("k is 0; it must be at least 1")
    request = filled(pb.ArgMaxRequest(), k=k, smallest=smallest, skip_nan=skip_nan)
    tensors = _operands({"input": input, "weights": weights, "along.offsets": offsets})
    matches = _set_along(request, tensors, axis)
    call = computing_call(
        results.ArgMaxResult, request, tensors, matches, where, store, ttl, timeout, metadata
    )
    return dataclasses.replace(call, as_times=extremes_as_times)


def similarity(
    queries: TensorLike,
    corpus: TensorLike | None = None,
    metric: Metric = "cosine",
    *,
    top_k: int | None = None,
    threshold: float | None = None,
    pairs: Pairs = "all",
    mask: TensorLike | None = None,
    candidates: TensorLike | None = None,
    columns: Sequence[str] | str | None = None,
    group_by: str | None = None,
    where: Where = None,
    store: Store = None,
    ttl: Seconds | None = None,
    timeout: float | None = None,
    metadata: Metadata = None,
) -> Call[results.SimilarityResult]:
    """Scores `queries`, [m, d] or [d], against the rows of `corpus`, or else against each other.

    `top_k` and `threshold` keep the closest rows, exactly. Rows where `mask` is false never match.
    `candidates`, [c] or [m, c], are the only rows to score.

    With a table's column as the corpus, only rows that match `where` count, and the result has
    their `ids` and their values in `columns`. `group_by` names a column, and keeps the best row of
    each of the `top_k` best groups of rows that agree in it.
    """
    request = pb.SimilarityRequest(
        metric=enum_number("metric", metric),
        pairs=enum_number("pairs", pairs),
        columns=() if columns is None else column_list(columns),
        group_by=None if group_by is None else column_name(group_by, "group_by"),
    )
    filled(request, top_k=top_k, threshold=threshold)
    given = {"queries": queries, "corpus": corpus, "mask": mask, "candidates": candidates}
    tensors = _operands(given)
    if (request.columns or group_by) and not isinstance(
        tensors.get("corpus", tensors["queries"]), Column
    ):
        raise ValueError('columns and group_by need a corpus such as table["embedding"]')
    matches = [
        Match("queries", -1, "corpus", -1, spare=False),
        Match("mask", 0, "queries" if corpus is None else "corpus", 0),
    ]
    if _is_matrix(tensors["queries"]):
        if _is_matrix(tensors.get("candidates")):
            matches.append(Match("candidates", 0, "queries", 0))
        if request.pairs == pb.PAIRS_ROW_BY_ROW:
            matches.append(Match("corpus", 0, "queries", 0, spare=False))
    return computing_call(
        results.SimilarityResult, request, tensors, matches, where, store, ttl, timeout, metadata
    )


def cluster(
    input: TensorLike,
    linkage: Linkage = "average",
    metric: Metric | None = None,
    *,
    num_clusters: int | None = None,
    max_distance: float | None = None,
    where: Where = None,
    store: Store = None,
    ttl: Seconds | None = None,
    timeout: float | None = None,
    metadata: Metadata = None,
) -> Call[results.ClusterResult]:
    """Clusters the rows of `input` hierarchically, by cosine distance (Ward: Euclidean).

    `num_clusters` or `max_distance` cuts the tree, and adds `labels` to the result.
    """
    if num_clusters is not None and max_distance is not None:
        raise ValueError("give num_clusters or max_distance, not both")
    request = pb.ClusterRequest(
        linkage=enum_number("linkage", linkage),
        metric=None if metric is None else enum_number("metric", metric),
    )
    filled(request, num_clusters=num_clusters, max_distance=max_distance)
    tensors = _operands({"input": input})
    return computing_call(
        results.ClusterResult, request, tensors, (), where, store, ttl, timeout, metadata
    )


def score_features(
    samples: TensorLike,
    high: TensorLike,
    low: TensorLike,
    *,
    labels: TensorLike | None = None,
    weights: TensorLike | None = None,
    where: Where = None,
    store: Store = None,
    ttl: Seconds | None = None,
    timeout: float | None = None,
    metadata: Metadata = None,
) -> Call[results.ScoreFeaturesResult]:
    """Sums, for each comparison feature, the weights of the samples that it gets wrong.

    Feature i fires where the least of columns `high[i]` exceeds the greatest of columns `low[i]`,
    and should fire where `labels` is positive.
    """
    given = {"samples": samples, "high": high, "low": low, "labels": labels, "weights": weights}
    request, tensors = pb.ScoreFeaturesRequest(), _operands(given)
    matches = [Match(field, 0, "samples", 0) for field in ("labels", "weights")]
    matches.append(Match("low", 0, "high", 0, spare=False))
    return computing_call(
        results.ScoreFeaturesResult, request, tensors, matches, where, store, ttl, timeout, metadata
    )


def get_info(*, timeout: float | None = None, metadata: Metadata = None) -> Call[results.Info]:
    """The server's version, backend, device and limits."""

    def read(reply: pb.GetInfoResponse, connection: Connection) -> results.Info:
        limits = dict(sorted(reply.limits.items()))
        return results.Info(reply.version, reply.backend, reply.device, limits, reply.store_id)

    return Call("GetInfo", pb.GetInfoRequest(), read, timeout=timeout, metadata=metadata)


def list_tensors(
    *, timeout: float | None = None, metadata: Metadata = None
) -> Call[list[Resident]]:
    """A handle on each of the server's tensors, with its shape, version, ttl and columns."""

    def read(reply: tensor_pb2.ListResponse, connection: Connection) -> list[Resident]:
        return [from_info(info, connection) for info in reply.tensors]

    return Call("List", tensor_pb2.ListRequest(), read, timeout=timeout, metadata=metadata)


def tensor(name: str, *, timeout: float | None = None, metadata: Metadata = None) -> Call[Resident]:
    """A handle on the tensor of this name, with its present shape and dtype."""

    def read(reply: tensor_pb2.ListResponse, connection: Connection) -> Resident:
        for info in reply.tensors:
            if info.name == name:
                return from_info(info, connection)
        raise not_found(name)

    request = tensor_pb2.ListRequest(names=[name])
    return Call("List", request, read, subject=Resident(name), timeout=timeout, metadata=metadata)


def delete(
    tensor: Resident | str, *, timeout: float | None = None, metadata: Metadata = None
) -> Call[None]:
    """Drops a resident tensor, if there is one of that name."""
    handle = Resident(tensor) if isinstance(tensor, str) else tensor
    if not isinstance(handle, Resident):
        raise TypeError(f"delete takes a tensor, not {handle!r:.60}; a table has delete and drop")
    if handle._rows is not None:
        raise ValueError(f"this view is only some rows of {handle.name!r}; delete drops all")
    request = tensor_pb2.DeleteRequest(name=handle.name, write_id=new_write_id())
    return Call(
        "Delete",
        request,
        lambda *_: None,
        subject=handle,
        writes=True,
        timeout=timeout,
        metadata=metadata,
    )


def _operands(given: Mapping[str, Any]) -> dict[str, Operand]:
    """The first is required, and the others may be None."""
    return {
        field: _CONVERSIONS.get(field, as_operand)(value, field)
        for place, (field, value) in enumerate(given.items())
        if value is not None or place == 0
    }


def _is_matrix(operand: Operand | None) -> bool:
    return operand is not None and len(operand.shape or ()) == 2


def _labels(given: Any, operand: Operand, axis: int) -> Labels:
    """A frame's own, which need not be text."""
    return given.axes[axis] if is_pandas(given, "DataFrame") else labels_along(operand, axis)


def _name_columns(request: Any, fields: Iterable[str], source: Operand) -> None:
    """Gives those of `fields` that are stored the column names of a frame that is sent."""
    stored = [field for field in fields if field in request.output.store]
    if stored and isinstance(source, Local) and (names := column_names(labels_along(source, 1))):
        for field in stored:
            request.output.columns[field].names.extend(names)


def _weighing(tensors: Mapping[str, Operand], lead: str, axis: int | None) -> list[Match]:
    """How the weights, if any, lie along `lead`."""
    shape = (tensors["weights"].shape or ()) if "weights" in tensors else None
    if shape is None:
        return []
    if len(shape) == 1:
        along = -1 if axis is None else axis
        return [Match("weights", 0, lead, along, turns=along in (0, -2))]
    return [Match("weights", i, lead, i) for i in (0, 1) if shape[i : i + 1] != (1,)]


def _set_along(request: Any, tensors: Mapping[str, Operand], axis: int | None) -> list[Match]:
    """Sets `request.along`, and says how the weights lie along the input."""
    if "along.offsets" in tensors:
        if axis not in (-1, 0):
            raise ValueError(f"axis is {axis}, but offsets already say where the vectors are")
    elif axis is None:
        request.along.all = True
    elif axis != -1:
        filled(request.along, axis=axis)
    return _weighing(tensors, "input", axis)
