"""The similarity command."""

from argparse import Namespace

import numpy as np

from vecreduce import (
    Client,
    SimilarityResult,
)
from vecreduce._calls import Metric
from vecreduce.cli import plot
from vecreduce.cli.console import UsageError
from vecreduce.cli.inputs import (
    Input,
    check_dimensions,
    load,
    load_labels,
    match_columns,
    read_options,
    where_for,
)
from vecreduce.cli.table import Table, Text
from vecreduce.cli.table_inputs import TableColumn
from vecreduce.cli.where import find_column, find_columns
from vecreduce.cli.write import Column, Sheet, from_table, matrix


def similarity(client: Client, args: Namespace) -> Sheet:
    selects = args.top_k is not None or args.threshold is not None
    if args.plot and (selects or args.pairs != "all"):
        raise UsageError("--plot draws all scores, so it takes no --top-k, --threshold or --pairs")
    queries, corpus = _queries_and_corpus(client, args)
    if args.metric is None and corpus.shape[1] == 1:
        raise UsageError("the cosine of single numbers is only their sign; pass --metric euclidean")
    metric: Metric = args.metric or "cosine"
    where, columns, group_by = where_for(corpus, args), [], None
    if isinstance(table := corpus.data, TableColumn):
        columns = find_columns(args.show, table.info)
        group_by = args.group_by and find_column(args.group_by, table.info)
    elif args.show or args.group_by:
        raise UsageError(
            "--show and --group-by need a table as the corpus, such as @docs:embedding"
        )
    result = client.similarity(
        queries.tensor,
        None if args.corpus is None else corpus.tensor,
        metric,
        top_k=args.top_k,
        threshold=args.threshold,
        pairs=args.pairs,
        where=where,
        columns=columns,
        group_by=group_by,
    )
    if result.query_ids is not None:
        queries.table.labels = [Text("id", result.query_ids)]
    if result.ids is not None and not selects:
        corpus.table.labels = [Text("id", result.ids)]
    header = queries.has_header or corpus.has_header
    if selects or args.pairs != "all":
        return Sheet(_matches(result, queries, corpus, args.pairs), header)
    if args.plot:
        plot.heat_map(args.plot, result.scores, queries.row_names(), corpus.row_names(), metric)
    header = header or bool(corpus.table.labels)
    return matrix(queries.table.labels, corpus.row_names(), result.scores, header)


def _queries_and_corpus(client: Client, args: Namespace) -> tuple[Input, Input]:
    if args.input == args.corpus == "-":
        raise UsageError("standard input can be the queries or the corpus, but not both")
    paths = [args.input] if args.corpus is None else [args.input, args.corpus]
    sides = load(client, paths, read_options(args))
    for path, side in zip(paths, sides, strict=True):
        check_dimensions(path, side)
    queries, corpus = sides[0], sides[-1]
    if args.corpus_labels is not None:
        if isinstance(corpus.data, TableColumn):
            raise UsageError("a table has its own labels: choose them with --show")
        load_labels(args.corpus_labels, corpus, read_options(args))
    is_lone_column = queries.shape[1:] == (1,) and corpus.shape[1:] == queries.shape[:1] != (1,)
    if is_lone_column and not isinstance(queries.data, TableColumn):
        queries = Input(queries.data.reshape(-1), Table(np.empty(0)))
    if not args.by_position:
        match_columns(client, queries, corpus.columns, "the queries and the corpus")
    for side in (queries, corpus):
        if len(side.shape) == 1:
            if isinstance(side.data, TableColumn):
                raise UsageError(f"the column {side.data.column.name!r} holds no vectors")
            side.data = side.data.reshape(1, -1)
    return queries, corpus


def _matches(result: SimilarityResult, queries: Input, corpus: Input, pairs: str) -> list[Column]:
    """A line for each pair of a query and a row."""
    scores = result.scores.reshape(-1)
    count = queries.shape[0] if result.query_ids is None else len(result.query_ids)
    if pairs != "all":
        asked, found = np.triu_indices(count, 1) if pairs == "condensed" else [np.arange(count)] * 2
        match = [("match", found), *corpus.labels_at(found, "match")]
        return [("query", asked), *queries.labels_at(asked, "query"), *match, ("score", scores)]
    offsets = result.offsets
    if offsets is None:
        offsets = np.arange(count + 1) * result.scores.shape[1]
    asked = np.repeat(np.arange(count), np.diff(offsets))
    ranks = np.arange(len(scores)) - offsets[asked] + 1
    if result.ids is None:
        real = result.indices.reshape(-1) >= 0
        found = result.indices.reshape(-1)[real]
        match, shown = [("match", found), *corpus.labels_at(found, "match")], []
    else:
        real = np.array([id is not None for id in result.ids.flat], bool)
        match, shown = (
            [("id", result.ids.reshape(-1)[real])],
            [
                from_table(name, cells.reshape(len(real), *cells.shape[result.ids.ndim :])[real])
                for name, cells in (result.columns or {}).items()
            ],
        )
    query = [("query", asked[real]), *queries.labels_at(asked[real], "query")]
    return [*query, ("rank", ranks[real]), *match, ("score", scores[real]), *shown]
