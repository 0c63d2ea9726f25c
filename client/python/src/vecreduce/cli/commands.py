"""Each computing command: loads its input, calls the server, and lays the result out as a sheet."""

import functools
from argparse import Namespace
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from vecreduce import (
    Client,
    ReduceByKeyResult,
    ReduceResult,
)
from vecreduce._arrays import Array
from vecreduce._calls import Metric
from vecreduce.cli import plot
from vecreduce.cli.cells import EXACT_LIMIT
from vecreduce.cli.console import UsageError
from vecreduce.cli.inputs import (
    Input,
    check_dimensions,
    label_with_ids,
    load,
    load_keys,
    names_to_keep,
    pick,
    read_options,
    where_for,
)
from vecreduce.cli.keys import number_keys
from vecreduce.cli.table import Text
from vecreduce.cli.table_inputs import TableColumn
from vecreduce.cli.tensor_commands import describe
from vecreduce.cli.where import find_columns
from vecreduce.cli.write import Column, Sheet, matrix, named_columns, stack

_Reduced = TypeVar("_Reduced", ReduceResult, ReduceByKeyResult)


def normalize(client: Client, args: Namespace) -> Sheet:
    source = _load(client, args)
    axis, where = _axis(args, source), where_for(source, args)
    if not args.store and (axis == 1 or not args.norms):
        label_with_ids(client, source, where)
    field = "norms" if args.norms else "normalized"
    store = {field: args.store} if args.store else None
    rows: Any = source.tensor
    if store and isinstance(rows, np.ndarray) and (names := names_to_keep(source)):
        rows = dict(zip(names, rows.T, strict=True))  # so that the result has them too
    result = client.normalize(
        rows, args.norm, axis=axis, norms_only=args.norms, where=where, store=store
    )
    if store:
        return describe([getattr(result, field)])
    if args.norms:
        return _one_for_each_vector(source, axis, {"norm": result.norms})
    return matrix(source.table.labels, source.names, result.normalized, source.has_header)


def reduce(client: Client, args: Namespace) -> Sheet:
    source = _load(client, args)
    axis, where = _axis(args, source), where_for(source, args)
    if axis == 1:
        label_with_ids(client, source, where)
    call = functools.partial(client.reduce, axis=axis, where=where, **_operators(args))
    return _one_for_each_vector(source, axis, _aggregates(_exactly(call, source, args), args))


def reduce_by_key(client: Client, args: Namespace) -> Sheet:
    source = _load(client, args)
    if args.group_size is not None and args.runs:
        raise UsageError("--runs needs keys, not --group-size")
    codes: Any = None
    weights: Any = source.table.weights
    keys = list[Text]()
    if isinstance(table := source.data, TableColumn):
        if not (args.key or args.group_size):
            raise UsageError("say how to group the rows: --key COLUMN or --group-size")
        codes = [table.beside(name) for name in find_columns(args.key, table.info)] or None
        weights = args.weights and table.beside(args.weights)
    elif args.group_size is None:
        codes, keys = number_keys(_keys(source, args))
    call = functools.partial(
        client.reduce_by_key,
        keys=None if args.runs else codes,
        run_keys=codes if args.runs else None,
        group_size=args.group_size,
        weights=weights,
        where=where_for(source, args),
        **_operators(args),
    )
    result = _exactly(call, source, args)
    results = _aggregates(result, args)
    columns: list[Column] = [(name, pick(cells, result.keys)) for name, cells in keys]
    if isinstance(codes, list):
        found = [result.keys[n] for n in result.keys.dtype.names or ()] or [result.keys]
        columns = [(key.name, cells) for key, cells in zip(codes, found, strict=True)]
    for op, values in results.items():
        names = source.names if len(results) == 1 else [f"{name}_{op}" for name in source.names]
        columns += named_columns(names, values)
    if args.counts:
        per_column = result.counts.ndim == 2
        names = [f"count_{name}" for name in source.names] if per_column else ["count"]
        return Sheet(columns + named_columns(names, result.counts), source.has_header)
    return Sheet(columns, source.has_header, values if len(results) == 1 else None)


def argmax(client: Client, args: Namespace) -> Sheet:
    source = _load(client, args)
    axis, where = _axis(args, source), where_for(source, args)
    if axis != 0:
        label_with_ids(client, source, where)
    k = 1 if args.k is None else args.k
    result = client.argmax(
        source.tensor, k, axis=axis, smallest=args.smallest, skip_nan=args.skip_nan, where=where
    )
    indices = result.indices.reshape(-1)
    vectors, ranks = np.divmod(np.arange(len(indices)), k)
    rows, columns = (vectors, indices) if axis == 1 else (indices, vectors)
    if axis is None:
        rows, columns = np.where(indices < 0, -1, np.divmod(indices, len(source.names)))
    row_labels = source.labels_at(rows)
    if axis == 0 and result.ids is not None:
        row_labels = [("id", result.ids.reshape(-1))]
    names: list[Column] = [("column", pick(source.names, columns))] if source.has_header else []
    # First what the vector is called, and after the index what the element found is called.
    before, after = {
        1: (row_labels, names),
        0: (names, row_labels),
        None: ([], row_labels + names),
    }[axis]
    rank: list[Column] = [] if args.k is None else [("rank", ranks + 1)]
    found = [("index", indices), *after, ("value", result.values.reshape(-1))]
    return Sheet(before + rank + found, source.has_header)


def cluster(client: Client, args: Namespace) -> Sheet:
    source = _load(client, args)
    label_with_ids(client, source, where := where_for(source, args))
    rows: Any = source.tensor
    if len(source.shape) == 1 and not isinstance(source.data, TableColumn):
        rows = rows.reshape(-1, 1)
    lone = len(source.names) == 1  # the cosine of single numbers is only their sign
    metric: Metric = args.metric or ("euclidean" if lone or args.linkage == "ward" else "cosine")
    result = client.cluster(
        rows,
        args.linkage,
        metric,
        num_clusters=args.clusters,
        max_distance=args.max_distance,
        where=where,
    )
    if args.plot:
        count = 1 if result.labels is None else int(result.labels.max()) + 1
        title = f"{args.linkage.capitalize()} linkage, {metric.replace('_', ' ')} distance"
        plot.dendrogram(args.plot, result.merges, source.row_names(), count, title)
    if result.labels is not None:
        return Sheet([*source.table.labels, ("cluster", result.labels)], source.has_header)
    left, right, _, size = result.merges.astype(np.int64).T
    merges = [("left", left), ("right", right), ("distance", result.merges[:, 2]), ("size", size)]
    leaves = source.labels_at(left, "left") + source.labels_at(right, "right")
    return Sheet(merges + leaves, source.has_header, result.merges)


def info(client: Client, args: Namespace) -> Sheet:
    reply = client.get_info()
    facts = {"version": reply.version, "backend": reply.backend, "device": reply.device}
    facts |= {name: str(limit) for name, limit in reply.limits.items()}
    return Sheet([("name", list(facts)), ("value", list(facts.values()))], True)


def _load(client: Client, args: Namespace) -> Input:
    by_column = args.command == "reduce-by-key" or getattr(args, "axis", None) == "columns"
    [source] = load(client, [args.input], read_options(args), rows_are_vectors=not by_column)
    check_dimensions(args.input, source)
    return source


def _operators(args: Namespace) -> dict[str, Any]:
    """The arguments that say what to compute. --quantiles implies its operator."""
    quantiles = list(dict.fromkeys(args.quantiles or []))
    ops = list(dict.fromkeys((args.op or []) + ["quantile"] * bool(quantiles))) or ["sum"]
    if "quantile" in ops and not quantiles:
        raise UsageError("--op quantile needs --quantiles, such as 0.1,0.9")
    op = ops if len(ops) > 1 else ops[0]
    return {"op": op, "quantiles": quantiles or None, "ddof": args.ddof, "skip_nan": args.skip_nan}


def _aggregates(result: ReduceResult | ReduceByKeyResult, args: Namespace) -> dict[str, Array]:
    """By the name that each has in the output. Each quantile is one."""
    asked = _operators(args)
    named: dict[str, Array] = {}
    found = result.aggregates or {asked["op"]: result.values}
    if result.ids is not None:  # they say more than the positions do
        found = found | (result.ids if result.aggregates else {asked["op"]: result.ids})
    for op, values in found.items():
        if op == "quantile":
            for i, q in enumerate(asked["quantiles"]):
                named[f"quantile_{q}"] = np.atleast_1d(values[..., i])
        else:
            named[op] = values
    return named


def _exactly(call: Callable[[Any], _Reduced], source: Input, args: Namespace) -> _Reduced:
    """A file's integers are reduced as floats, and again as INT64 if that may round a result."""
    result, table = call(source.tensor), source.table
    if not table.are_integers or not any(
        op in ("sum", "product", "min", "max")
        and v.dtype.kind == "f"
        and (abs(v) >= EXACT_LIMIT).any()
        for op, v in _aggregates(result, args).items()
    ):
        return result
    if any(np.isnan(part).any() for part in (table.values, table.weights) if part is not None):
        raise UsageError(
            "beside missing values, a result past 2^53 would be rounded; pass --round to allow that"
        )
    return call(table.values.astype(np.int64))


def _axis(args: Namespace, source: Input) -> int | None:
    """1 where each row is a vector, 0 where each column is, and None for the whole."""
    if args.axis is None:  # a lone column is a list of numbers, not many vectors of one
        return 0 if len(source.shape) == 1 or source.shape[1] == 1 else 1
    axis = {"rows": 1, "columns": 0, "all": None}[args.axis]
    return 0 if axis == 1 and len(source.shape) == 1 else axis


def _one_for_each_vector(source: Input, axis: int | None, results: Mapping[str, Array]) -> Sheet:
    """A column for each of the named results, or a row where the vectors are columns."""
    if axis != 0:
        labels = source.table.labels if axis == 1 else []
        return Sheet([*labels, *results.items()], source.has_header)
    rows = stack([values.reshape(-1) for values in results.values()])
    if len(rows) == 1:
        return Sheet(named_columns(source.names, rows), source.has_header, rows[0])
    return matrix([Text("op", list(results))], source.names, rows, source.has_header)


def _keys(source: Input, args: Namespace) -> list[Text]:
    if args.keys_from:
        return [load_keys(path, source.shape[0], read_options(args)) for path in args.keys_from]
    if not source.table.keys and len(source.table.labels) != 1:
        raise UsageError("say how to group the rows: --key COLUMN, --keys-from or --group-size")
    return source.table.keys or source.table.labels
