"""Each command: loads its input, calls the server, and lays the result out as a sheet."""

import contextlib
import functools
import math
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from vecreduce import (
    Client,
    NotFoundError,
    ReduceByKeyResult,
    ReduceResult,
    Resident,
    SimilarityResult,
)
from vecreduce._arrays import Array
from vecreduce._calls import Metric
from vecreduce.cli import plot
from vecreduce.cli.cells import EXACT_LIMIT
from vecreduce.cli.console import UsageError, listed, note
from vecreduce.cli.inputs import (
    Input,
    load,
    load_keys,
    load_labels,
    match_columns,
    pick,
    read_options,
)
from vecreduce.cli.keys import number_keys
from vecreduce.cli.table import Table, Text
from vecreduce.cli.write import Column, Sheet, stack

_Reduced = TypeVar("_Reduced", ReduceResult, ReduceByKeyResult)


def normalize(client: Client, args: Namespace) -> Sheet:
    source = _load(client, args)
    axis = _axis(args, source)
    field = "norms" if args.norms else "normalized"
    store = {field: args.store} if args.store else None
    rows: Any = source.tensor
    if store and not isinstance(rows, Resident) and (names := _names_to_keep(source)):
        rows = dict(zip(names, rows.T, strict=True))  # so that the result has them too
    result = client.normalize(rows, args.norm, axis=axis, norms_only=args.norms, store=store)
    if store:
        return _describe([getattr(result, field)])
    if args.norms:
        return _one_for_each_vector(source, axis, {"norm": result.norms})
    return _matrix(source.table.labels, source.names, result.normalized, source.has_header)


def reduce(client: Client, args: Namespace) -> Sheet:
    source = _load(client, args)
    axis = _axis(args, source)
    call = functools.partial(client.reduce, axis=axis, **_operators(args))
    return _one_for_each_vector(source, axis, _aggregates(_exactly(call, source, args), args))


def reduce_by_key(client: Client, args: Namespace) -> Sheet:
    source = _load(client, args)
    if args.group_size is not None and args.runs:
        raise UsageError("--runs needs keys, not --group-size")
    codes, keys = None, list[Text]()
    if args.group_size is None:
        codes, keys = number_keys(_keys(source, args))
    call = functools.partial(
        client.reduce_by_key,
        keys=None if args.runs else codes,
        run_keys=codes if args.runs else None,
        group_size=args.group_size,
        weights=source.table.weights,
        **_operators(args),
    )
    result = _exactly(call, source, args)
    results = _aggregates(result, args)
    columns: list[Column] = [(name, pick(cells, result.keys)) for name, cells in keys]
    for op, values in results.items():
        names = source.names if len(results) == 1 else [f"{name}_{op}" for name in source.names]
        columns += _columns(names, values)
    if args.counts:
        per_column = result.counts.ndim == 2
        names = [f"count_{name}" for name in source.names] if per_column else ["count"]
        return Sheet(columns + _columns(names, result.counts), source.has_header)
    return Sheet(columns, source.has_header, values if len(results) == 1 else None)


def argmax(client: Client, args: Namespace) -> Sheet:
    source = _load(client, args)
    axis = _axis(args, source)
    k = 1 if args.k is None else args.k
    result = client.argmax(
        source.tensor, k, axis=axis, smallest=args.smallest, skip_nan=args.skip_nan
    )
    indices = result.indices.reshape(-1)
    vectors, ranks = np.divmod(np.arange(len(indices)), k)
    rows, columns = (vectors, indices) if axis == 1 else (indices, vectors)
    if axis is None:
        rows, columns = np.where(indices < 0, -1, np.divmod(indices, len(source.names)))
    row_labels = source.labels_at(rows)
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


def similarity(client: Client, args: Namespace) -> Sheet:
    selects = args.top_k is not None or args.threshold is not None
    if args.plot and (selects or args.pairs != "all"):
        raise UsageError("--plot draws all scores, so it takes no --top-k, --threshold or --pairs")
    queries, corpus = _queries_and_corpus(client, args)
    if args.metric is None and corpus.shape[1] == 1:
        raise UsageError("the cosine of single numbers is only their sign; pass --metric euclidean")
    metric: Metric = args.metric or "cosine"
    result = client.similarity(
        queries.tensor,
        None if args.corpus is None else corpus.tensor,
        metric,
        top_k=args.top_k,
        threshold=args.threshold,
        pairs=args.pairs,
    )
    header = queries.has_header or corpus.has_header
    if selects or args.pairs != "all":
        return Sheet(_matches(result, queries, corpus, args.pairs), header)
    if args.plot:
        plot.heat_map(args.plot, result.scores, queries.row_names(), corpus.row_names(), metric)
    header = header or bool(corpus.table.labels)
    return _matrix(queries.table.labels, corpus.row_names(), result.scores, header)


def cluster(client: Client, args: Namespace) -> Sheet:
    source = _load(client, args)
    lone = len(source.names) == 1  # the cosine of single numbers is only their sign
    metric: Metric = args.metric or ("euclidean" if lone or args.linkage == "ward" else "cosine")
    result = client.cluster(
        source.tensor.reshape(-1, 1) if len(source.shape) == 1 else source.tensor,
        args.linkage,
        metric,
        num_clusters=args.clusters,
        max_distance=args.max_distance,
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


def put(client: Client, args: Namespace) -> Sheet:
    [source] = load(client, [args.input], read_options(args))
    if source.table.labels:
        note("the server keeps no labels; similarity --corpus-labels FILE brings them back")
    names, dtype = _names_to_keep(source), args.dtype
    if args.append or args.at_rows is not None:
        with contextlib.suppress(NotFoundError):
            target = client.tensor(args.name)
            if not args.by_position:
                match_columns(client, source, target.columns, f"the input and {args.name}")
                if source.columns and not target.columns:
                    note(f"{args.name} has no column names, so the input's are not checked")
            if args.round and not isinstance(source.tensor, Resident):
                dtype = dtype or target.dtype
            # The server checks these, in case the tensor has been replaced since.
            names = target.columns if source.columns else None
    stored = client.put(
        args.name,
        source.tensor,
        columns=None if isinstance(source.tensor, Resident) else names,
        dtype=dtype,
        append=args.append,
        at_rows=args.at_rows,
        if_rows=args.if_rows,
        persist=args.persist,
        ttl=args.ttl,
    )
    return _describe([stored])


def get(client: Client, args: Namespace) -> Sheet:
    tensor = client.tensor(args.name)
    array = client.get(tensor, take=args.take)
    if args.format == "npy":
        return Sheet([], False, array)
    if array.ndim > 2:
        note(f"{args.name} has shape {array.shape}: each row is flattened, which .npy would avoid")
    names = tensor.columns or [f"column_{i + 1}" for i in range(math.prod(array.shape[1:]))]
    return _matrix([], names, array, args.header)


def list_tensors(client: Client, args: Namespace) -> Sheet:
    return _describe(client.list())


def delete(client: Client, args: Namespace) -> None:
    present = {tensor.name for tensor in client.list()}
    for name in args.names:
        client.delete(name)
    if absent := [name for name in args.names if name not in present]:
        note(f"the server had no {listed(absent)}")


def info(client: Client, args: Namespace) -> Sheet:
    reply = client.get_info()
    facts = {"version": reply.version, "backend": reply.backend, "device": reply.device}
    facts |= {name: str(limit) for name, limit in reply.limits.items()}
    return Sheet([("name", list(facts)), ("value", list(facts.values()))], True)


def _load(client: Client, args: Namespace) -> Input:
    by_column = args.command == "reduce-by-key" or getattr(args, "axis", None) == "columns"
    [source] = load(client, [args.input], read_options(args), rows_are_vectors=not by_column)
    _check_dimensions(args.input, source)
    return source


def _check_dimensions(path: str, source: Input) -> None:
    if len(source.shape) > 2:
        raise UsageError(f"{path} has shape {source.shape}; this command takes 1 or 2 dimensions")


def _names_to_keep(source: Input) -> Sequence[str] | None:
    """Those of the columns, if they tell them apart."""
    names = source.columns
    return names if names and all(names) and len(set(names)) == len(names) else None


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
    for op, values in (result.aggregates or {asked["op"]: result.values}).items():
        if op == "quantile":
            for i, q in enumerate(asked["quantiles"]):
                named[f"quantile_{q}"] = np.atleast_1d(values[..., i])
        else:
            named[op] = values
    return named


def _exactly(
    call: Callable[[Array | Resident], _Reduced], source: Input, args: Namespace
) -> _Reduced:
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


def _columns(names: Sequence[str], array: Array) -> list[Column]:
    return list(zip(names, array.reshape(len(array), len(names)).T, strict=True))


def _matrix(labels: list[Text], names: Sequence[str], array: Array, header: bool) -> Sheet:
    return Sheet([*labels, *_columns(names, array)], header, array)


def _one_for_each_vector(source: Input, axis: int | None, results: Mapping[str, Array]) -> Sheet:
    """A column for each of the named results, or a row where the vectors are columns."""
    if axis != 0:
        labels = source.table.labels if axis == 1 else []
        return Sheet([*labels, *results.items()], source.has_header)
    rows = stack([values.reshape(-1) for values in results.values()])
    if len(rows) == 1:
        return Sheet(_columns(source.names, rows), source.has_header, rows[0])
    return _matrix([Text("op", list(results))], source.names, rows, source.has_header)


def _describe(tensors: list[Resident]) -> Sheet:
    columns: list[Column] = [
        ("name", [tensor.name for tensor in tensors]),
        ("dtype", [str(tensor.dtype) for tensor in tensors]),
        ("shape", ["x".join(map(str, tensor.shape or ())) for tensor in tensors]),
        ("size_bytes", np.array([tensor.size_bytes for tensor in tensors], np.int64)),
        ("persistent", [str(tensor.persistent).lower() for tensor in tensors]),
        ("version", np.array([tensor.version or 0 for tensor in tensors], np.int64)),
        ("ttl_seconds", ["" if t.ttl is None else f"{t.ttl:.15g}" for t in tensors]),
    ]
    return Sheet(columns, True)


def _keys(source: Input, args: Namespace) -> list[Text]:
    if args.keys_from:
        return [load_keys(path, source.shape[0], read_options(args)) for path in args.keys_from]
    if not source.table.keys and len(source.table.labels) != 1:
        raise UsageError("say how to group the rows: --key COLUMN, --keys-from or --group-size")
    return source.table.keys or source.table.labels


def _queries_and_corpus(client: Client, args: Namespace) -> tuple[Input, Input]:
    if args.input == args.corpus == "-":
        raise UsageError("standard input can be the queries or the corpus, but not both")
    paths = [args.input] if args.corpus is None else [args.input, args.corpus]
    sides = load(client, paths, read_options(args))
    for path, side in zip(paths, sides, strict=True):
        _check_dimensions(path, side)
    queries, corpus = sides[0], sides[-1]
    if args.corpus_labels is not None:
        load_labels(args.corpus_labels, corpus, read_options(args))
    if queries.shape[1:] == (1,) and corpus.shape[1:] == queries.shape[:1] != (1,):
        queries = Input(queries.tensor.reshape(-1), Table(np.empty(0)))  # a lone column
    if not args.by_position:
        match_columns(client, queries, corpus.columns, "the queries and the corpus")
    for side in (queries, corpus):
        if len(side.shape) == 1:
            side.tensor = side.tensor.reshape(1, -1)
    return queries, corpus


def _matches(result: SimilarityResult, queries: Input, corpus: Input, pairs: str) -> list[Column]:
    """A line for each pair of a query and a row."""
    scores, count = result.scores.reshape(-1), queries.shape[0]
    rank: list[Column] = []
    if pairs == "condensed":
        asked, found = np.triu_indices(count, 1)
    elif pairs == "row_by_row":
        asked = found = np.arange(count)
    else:
        offsets = result.offsets
        if offsets is None:
            offsets = np.arange(count + 1) * result.indices.shape[1]
        asked, found = np.repeat(np.arange(count), np.diff(offsets)), result.indices.reshape(-1)
        ranks, real = np.arange(len(found)) - offsets[asked] + 1, found >= 0
        asked, found, scores, rank = asked[real], found[real], scores[real], [("rank", ranks[real])]
    query = [("query", asked), *queries.labels_at(asked, "query")]
    match = [("match", found), *corpus.labels_at(found, "match")]
    return query + rank + match + [("score", scores)]
