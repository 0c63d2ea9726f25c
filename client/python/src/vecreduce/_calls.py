"""One function for each unary RPC, from Python arguments to a Call.

The clients and streams turn these into their methods, with the same parameters and documentation.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, TypeVar

import grpc
import numpy as np

from vecreduce import _results as results
from vecreduce._arrays import Array
from vecreduce._errors import NotFoundError
from vecreduce._plan import Call, Split
from vecreduce._tensors import (
    Operand,
    Resident,
    Seconds,
    TensorLike,
    as_indices,
    as_operand,
    decode,
    encode_duration,
    from_info,
    is_mask,
)
from vecreduce.v1 import reduction_pb2 as pb
from vecreduce.v1 import tensor_pb2

R = TypeVar("R")

Norm: TypeAlias = Literal["l2", "l1", "max"]
Op: TypeAlias = Literal["sum", "mean", "min", "max", "product", "count_nonzero", "variance"]
Metric: TypeAlias = Literal["cosine", "dot", "euclidean", "squared_euclidean"]
Pairs: TypeAlias = Literal["all", "row_by_row", "condensed"]
Linkage: TypeAlias = Literal["average", "single", "complete", "ward"]
Store: TypeAlias = Mapping[str, str] | None

_ENUMS = {
    field: {name.split("_", 1)[1].lower(): number for name, number in enum.items() if number}
    for field, enum in dict[str, Any](
        norm=pb.Norm, op=pb.Op, metric=pb.Metric, pairs=pb.Pairs, linkage=pb.Linkage
    ).items()
}
_INDICES = {"along.offsets", "offsets", "keys", "run_keys", "candidates", "high", "low"}


def normalize(
    input: TensorLike,
    norm: Norm = "l2",
    *,
    axis: int | None = -1,
    offsets: TensorLike | None = None,
    weights: TensorLike | None = None,
    norms_only: bool = False,
    store: Store = None,
    ttl: Seconds | None = None,
    timeout: float | None = None,
) -> Call[results.NormalizeResult]:
    """Scales vectors to unit length, and gives their norms. A zero vector stays zero.

    Vectors lie along `axis` (None: the whole input), or between `offsets` of a flat input.
    `weights` are multiplied in first. `store={"normalized": "docs"}` keeps that field on the
    server until `ttl` seconds after its last use, and returns a handle in its place.
    """
    request = pb.NormalizeRequest(norm=_enum("norm", norm), norms_only=norms_only)
    tensors = _operands({"input": input, "weights": weights, "along.offsets": offsets})
    split = _set_along(request, tensors, axis)
    return _call(results.NormalizeResult, request, tensors, split, store, ttl, timeout)


def reduce(
    input: TensorLike,
    op: Op = "sum",
    *,
    axis: int | None = -1,
    offsets: TensorLike | None = None,
    weights: TensorLike | None = None,
    skip_nan: bool = False,
    ddof: int = 0,
    store: Store = None,
    ttl: Seconds | None = None,
    timeout: float | None = None,
) -> Call[results.ReduceResult]:
    """Reduces each vector to one value. Vectors and `store` are as in `normalize`.

    With `weights`, mean and variance are the weighted statistics, and the other operators act on
    weight times value. The variance divides by the count less `ddof`.
    """
    request = pb.ReduceRequest(op=_enum("op", op), skip_nan=skip_nan, ddof=ddof)
    tensors = _operands({"input": input, "weights": weights, "along.offsets": offsets})
    split = _set_along(request, tensors, axis)
    return _call(results.ReduceResult, request, tensors, split, store, ttl, timeout)


def reduce_by_key(
    values: TensorLike,
    keys: TensorLike | None = None,
    op: Op = "sum",
    *,
    run_keys: TensorLike | None = None,
    offsets: TensorLike | None = None,
    group_size: int | None = None,
    num_groups: int = 0,
    weights: TensorLike | None = None,
    skip_nan: bool = False,
    ddof: int = 0,
    store: Store = None,
    ttl: Seconds | None = None,
    timeout: float | None = None,
) -> Call[results.ReduceByKeyResult]:
    """Reduces the rows of `values`, [n] or [n, d], group by group.

    Give one of `keys` (in any order; groups come back by ascending key), `run_keys` (each run of
    equal neighbours is a group), `offsets` and `group_size`. Keys are integers or text. With
    `num_groups`, keys lie in [0, num_groups) and empty groups come back too.
    """
    if sum(given is not None for given in (keys, run_keys, offsets, group_size)) != 1:
        raise ValueError("give exactly one of keys, run_keys, offsets and group_size")
    request = pb.ReduceByKeyRequest(
        op=_enum("op", op),
        group_size=group_size,
        num_groups=num_groups,
        skip_nan=skip_nan,
        ddof=ddof,
    )
    codes, texts = _number_text(run_keys if keys is None else keys)
    if texts is not None and (num_groups or "keys" in (store or {})):
        raise ValueError("num_groups and storing `keys` need integer keys, but these are text")
    field = "run_keys" if keys is None else "keys"
    tensors = _operands({"values": values, field: codes, "offsets": offsets, "weights": weights})
    call = _call(results.ReduceByKeyResult, request, tensors, None, store, ttl, timeout)
    if texts is None:
        return call

    def read(reply: pb.ReduceByKeyResponse) -> results.ReduceByKeyResult:
        result = call.read(reply)
        return dataclasses.replace(result, keys=texts[result.keys])

    return dataclasses.replace(call, read=read)


def argmax(
    input: TensorLike,
    k: int | None = None,
    *,
    axis: int | None = -1,
    offsets: TensorLike | None = None,
    smallest: bool = False,
    skip_nan: bool = False,
    weights: TensorLike | None = None,
    store: Store = None,
    ttl: Seconds | None = None,
    timeout: float | None = None,
) -> Call[results.ArgMaxResult]:
    """Finds each vector's largest element, or its `k` largest along a new last axis.

    Ties go to the lowest index, and NaN wins unless `skip_nan`. Vectors, `weights` and `store` are
    as in `normalize`.
    """
    if k == 0:  # the message could not tell it from None
        raise ValueError("k is 0; it must be at least 1")
    request = pb.ArgMaxRequest(k=k, smallest=smallest, skip_nan=skip_nan)
    tensors = _operands({"input": input, "weights": weights, "along.offsets": offsets})
    split = _set_along(request, tensors, axis)
    return _call(results.ArgMaxResult, request, tensors, split, store, ttl, timeout)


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
    store: Store = None,
    ttl: Seconds | None = None,
    timeout: float | None = None,
) -> Call[results.SimilarityResult]:
    """Scores `queries`, [m, d] or [d], against the rows of `corpus`, or else against each other.

    `top_k` and `threshold` keep the closest rows, exactly. Rows where `mask` is false never match.
    `candidates`, [c] or [m, c], are the only rows to score.
    """
    if candidates is not None and is_mask(candidates):
        raise TypeError("candidates are row numbers; pass booleans as mask")
    request = pb.SimilarityRequest(
        metric=_enum("metric", metric),
        pairs=_enum("pairs", pairs),
        top_k=top_k,
        threshold=threshold,
    )
    given = {"queries": queries, "corpus": corpus, "mask": mask, "candidates": candidates}
    tensors = _operands(given)
    split = _split_queries(tensors, request.pairs)
    return _call(results.SimilarityResult, request, tensors, split, store, ttl, timeout)


def cluster(
    input: TensorLike,
    linkage: Linkage = "average",
    metric: Metric | None = None,
    *,
    num_clusters: int | None = None,
    max_distance: float | None = None,
    store: Store = None,
    ttl: Seconds | None = None,
    timeout: float | None = None,
) -> Call[results.ClusterResult]:
    """Clusters the rows of `input` hierarchically, by cosine distance (Ward: Euclidean).

    `num_clusters` or `max_distance` cuts the tree, and adds `labels` to the result.
    """
    if num_clusters is not None and max_distance is not None:
        raise ValueError("give num_clusters or max_distance, not both")
    request = pb.ClusterRequest(
        linkage=_enum("linkage", linkage),
        metric=None if metric is None else _enum("metric", metric),
        num_clusters=num_clusters,
        max_distance=max_distance,
    )
    tensors = _operands({"input": input})
    return _call(results.ClusterResult, request, tensors, None, store, ttl, timeout)


def score_features(
    samples: TensorLike,
    high: TensorLike,
    low: TensorLike,
    *,
    labels: TensorLike | None = None,
    weights: TensorLike | None = None,
    store: Store = None,
    ttl: Seconds | None = None,
    timeout: float | None = None,
) -> Call[results.ScoreFeaturesResult]:
    """Sums, for each comparison feature, the weights of the samples that it gets wrong.

    Feature i fires where the least of columns `high[i]` exceeds the greatest of columns `low[i]`,
    and should fire where `labels` is positive.
    """
    given = {"samples": samples, "high": high, "low": low, "labels": labels, "weights": weights}
    request = pb.ScoreFeaturesRequest()
    return _call(results.ScoreFeaturesResult, request, _operands(given), None, store, ttl, timeout)


def get_info(*, timeout: float | None = None) -> Call[results.Info]:
    """The server's version, backend, device and limits."""

    def read(reply: pb.GetInfoResponse) -> results.Info:
        limits = dict(sorted(reply.limits.items()))
        return results.Info(reply.version, reply.backend, reply.device, limits)

    return Call("GetInfo", pb.GetInfoRequest(), read, timeout=timeout)


def list_tensors(*, timeout: float | None = None) -> Call[list[Resident]]:
    """A handle on each of the server's tensors."""

    def read(reply: tensor_pb2.ListResponse) -> list[Resident]:
        return [from_info(info) for info in reply.tensors]

    return Call("List", tensor_pb2.ListRequest(), read, timeout=timeout)


def tensor(name: str, *, timeout: float | None = None) -> Call[Resident]:
    """A handle on the tensor of this name, with its present shape and dtype."""

    def read(reply: tensor_pb2.ListResponse) -> Resident:
        for info in reply.tensors:
            if info.name == name:
                return from_info(info)
        raise NotFoundError(grpc.StatusCode.NOT_FOUND, f"the server has no tensor named {name!r}")

    return Call("List", tensor_pb2.ListRequest(), read, timeout=timeout)


def delete(tensor: Resident | str, *, timeout: float | None = None) -> Call[None]:
    """Drops a resident tensor, if there is one of that name."""
    if isinstance(tensor, Resident) and tensor._rows is not None:
        raise ValueError(f"this view is only some rows of {tensor.name!r}; delete drops all")
    name = tensor if isinstance(tensor, str) else tensor.name
    return Call("Delete", tensor_pb2.DeleteRequest(name=name), lambda _: None, timeout=timeout)


def _enum(field: str, name: str) -> Any:
    if (number := _ENUMS[field].get(str(name).lower())) is None:
        raise ValueError(f"{field} is {name!r:.60}; choose one of {', '.join(_ENUMS[field])}")
    return number


def _operands(given: Mapping[str, TensorLike | None]) -> dict[str, Operand]:
    return {
        field: as_indices(value, field) if field in _INDICES else as_operand(value, field)
        for field, value in given.items()
        if value is not None
    }


def _number_text(keys: TensorLike | None) -> tuple[TensorLike | None, Array | None]:
    """Text keys as numbers in sorted order, and the text of each number. Others as they are."""
    if keys is None or isinstance(keys, Resident | str):
        return keys, None
    array = np.asarray(keys)
    if array.dtype.kind not in "OSTU":
        return keys, None
    if array.dtype == object:
        if not any(isinstance(key, str) for key in array.flat):
            return keys, None
        for row, key in enumerate(array.flat):
            if not isinstance(key, str):
                raise TypeError(f"keys[{row}] is {key!r} among text keys; fill it in or drop it")
    texts, codes = np.unique(array, return_inverse=True)
    return codes.reshape(array.shape), texts


def _set_along(request: Any, tensors: Mapping[str, Operand], axis: int | None) -> Split | None:
    """Sets `request.along`, and says how the call splits between its vectors."""
    if "along.offsets" in tensors:
        if axis not in (-1, 0):
            raise ValueError(f"axis is {axis}, but offsets already say where the vectors are")
        return None
    if axis is None:
        request.along.all = True
        return None
    if axis != -1:
        request.along.axis = axis
    input, weights = tensors["input"], tensors.get("weights")
    if isinstance(input, Resident) or input.ndim < 2 or input.size == 0:
        return None
    across = 1 if axis % input.ndim == 0 else 0
    inputs = {"input": across}
    if isinstance(weights, np.ndarray) and weights.shape == input.shape:
        inputs["weights"] = across
    elif weights is not None and len(weights.shape or ()) != 1:
        return None
    return Split(input.shape[across], inputs, {"normalized": across})


def _split_queries(tensors: Mapping[str, Operand], pairs: int) -> Split | None:
    queries, candidates = tensors["queries"], tensors.get("candidates")
    if isinstance(queries, Resident) or queries.ndim != 2 or "corpus" not in tensors:
        return None
    fields = ["queries"]
    if pairs == pb.PAIRS_ROW_BY_ROW:
        fields.append("corpus")
    if candidates is not None and len(candidates.shape or ()) != 1:
        fields.append("candidates")
    parts = [tensors[field] for field in fields]
    if not all(isinstance(part, np.ndarray) and len(part) == len(queries) > 0 for part in parts):
        return None
    return Split(len(queries), dict.fromkeys(fields, 0))


def _call(
    result: type[R],
    request: Any,
    tensors: Mapping[str, Operand],
    split: Split | None,
    store: Store,
    ttl: Seconds | None,
    timeout: float | None,
) -> Call[R]:
    request.output.raw = True
    if store:
        if not isinstance(store, Mapping):
            example = {next(iter(result.__annotations__)): store}
            raise TypeError(f"store maps fields of the result to names, as in {example}")
        request.output.store.update(store)
        split = None  # each piece would replace the last
    if ttl is not None:
        encode_duration(ttl, request.output.ttl)

    def read(reply: Any) -> R:
        fields = result.__annotations__
        return result(*[decode(getattr(reply, f)) if reply.HasField(f) else None for f in fields])

    method = result.__name__.removesuffix("Result")
    return Call(method, request, read, tensors, split, repeatable=not store, timeout=timeout)
