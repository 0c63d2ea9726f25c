"""Searches of a table: ids and columns, shared scans beside a writer, and groups."""

import threading

import grpc
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sample_table import WIDTH, Sample, call

import vecreduce
from support import Server
from vecreduce.v1 import reduction_pb2 as pb

ROWS, DIM = 60_000, 64


@pytest.fixture(scope="module")
def served():
    with Server("--in_memory") as server, vecreduce.Client(server.address) as client:
        yield server, client


@pytest.fixture(scope="module")
def large(served):
    """Small whole numbers, so that dot products are exact and many of them tie."""
    rng = np.random.default_rng(11)
    rows = {
        "id": np.arange(ROWS) * 3 + 2**60,
        "vector": rng.integers(-8, 9, (ROWS, DIM)).astype(np.float16),
        "tenant": rng.integers(8, size=ROWS),
        "document": rng.integers(ROWS // 20, size=ROWS),
    }
    table = served[1].table("large")
    table.upsert(rows)
    table.delete(where={"document": {"$lt": 100}})
    return table, {name: values[rows["document"] >= 100] for name, values in rows.items()}


def queries(count, seed=4):
    return np.random.default_rng(seed).integers(-8, 9, (count, DIM)).astype(np.float32)


def ranked(scores, allowed, k, groups=None):
    """The best rows, of which ties go to the first. With `groups`, the first of each alone."""
    rows = np.flatnonzero(allowed)
    rows = rows[np.argsort(-scores[rows], kind="stable")]
    if groups is not None:
        rows = rows[np.sort(np.unique(groups[rows], return_index=True)[1])]
    return rows[:k]


@pytest.mark.parametrize("raw", [True, False])
def test_matches_bring_their_columns(served, raw):
    server, client = served
    sample = Sample(client, f"sample-{raw}", 300)
    ids, vectors = sample.view({"year": 2020}, "vector")
    names = ["text", "integer", "number", "flag", "time", "tags", "vector", "text"]
    request = pb.SimilarityRequest(
        queries={"floats": np.ones(WIDTH)},
        corpus={"table": sample.table.name, "column": "vector"},
        metric="METRIC_DOT",
        top_k=len(ids) + 2,
        columns=names,
        where={"column": "year", "eq": {"integer": 2020}},
        output={"raw": raw},
    )
    reply = call(server, request)
    best = list(ids[np.argsort(-vectors.sum(1))])
    assert not reply.HasField("indices")
    assert list(reply.ids.texts) == [*best, "", ""]
    assert list(reply.ids.missing) == [len(ids), len(ids) + 1]
    assert set(reply.columns) == set(names)
    for name, column in reply.columns.items():
        expected = [sample.rows[each][name] for each in best] + [None, None]
        assert list(column.missing) == [i for i, value in enumerate(expected) if value is None]
        if elements := column.tensor.data:
            dtype = {"integer": "i8", "number": "f8", "flag": "?", "time": "M8[us]", "vector": "f4"}
            values = np.frombuffer(elements, dtype[name]).reshape(column.tensor.shape).tolist()
        else:
            values = {
                "text": column.texts,
                "integer": column.integers,
                "number": column.numbers,
                "flag": column.booleans,
                "time": [time.ToDatetime() for time in column.timestamps],
                "tags": [list(tags.texts) for tags in column.text_lists],
                "vector": np.reshape(column.tensor.floats, (-1, WIDTH)),
            }[name]
        for value, wanted in zip(values, expected, strict=True):
            assert wanted is None or np.array_equal(value, wanted), name


def test_callers_with_different_conditions_share_a_pruned_scan(served, large):
    server, client = served
    table, rows = large
    asked = queries(96)
    wheres = [{"tenant": {"$ne": i % 8}, "document": {"$gte": 20 * i}} for i in range(96)]
    wheres[::12] = [None] * 8
    for i in range(5, 96, 4):  # so few rows that a CPU reads them apart from the scan
        wheres[i]["document"]["$lt"] = 20 * i + 30
    before = server.metric("vecreduce_batch_requests_count", operation="Similarity")
    pruned = server.metric("vecreduce_search_queries_total", path="pruned")
    with client.stream() as stream:
        searches = [
            stream.similarity(query, table["vector"], "dot", top_k=10, where=where)
            for query, where in zip(asked, wheres, strict=True)
        ]
    if client.get_info().backend == "cpu":  # a GPU keeps up with one Python caller
        assert server.metric("vecreduce_batch_requests_count", operation="Similarity") < before + 96
        assert server.metric("vecreduce_search_queries_total", path="pruned") > pruned
    scores = asked @ rows["vector"].astype(np.float32).T
    for i, search in enumerate(searches):
        allowed = (rows["tenant"] != i % 8) & (rows["document"] >= 20 * i) | (wheres[i] is None)
        allowed &= (rows["document"] < 20 * i + 30) | (i not in range(5, 96, 4))
        best = ranked(scores[i], allowed, 10)
        assert_array_equal(search.result().ids, rows["id"][best])
        assert_array_equal(search.result().scores, scores[i, best])


def test_versions_share_a_scan_and_each_sees_its_own_rows():
    rng = np.random.default_rng(8)
    vectors, query = rng.standard_normal((ROWS, DIM), np.float32), queries(40)
    flags = ["--in_memory", "--max_batch_delay=400ms"]
    with Server(*flags) as server, vecreduce.Client(server.address) as client:
        table = client.table("docs")
        versions = [table.upsert({"id": np.arange(ROWS), "vector": vectors}).version]
        states = [(np.arange(ROWS), vectors)]
        client.similarity(query, table["vector"], top_k=5)  # makes the sketch
        for step in range(3):  # each replaces a row, and adds ones that are closer than any before
            ids = np.array([step, *range(ROWS + 40 * step, ROWS + 40 * step + 40)])
            added = np.vstack([query[:1], query + rng.standard_normal(query.shape) * (4 - step)])
            versions.append(table.upsert({"id": ids, "vector": added.astype("f4")}).version)
            old_ids, old = states[-1]
            kept = old_ids != step
            states.append(
                (np.append(old_ids[kept], ids), np.vstack([old[kept], added.astype("f4")]))
            )

        requests = [
            pb.SimilarityRequest(
                queries={"floats": query[:30].ravel(), "shape": [30, DIM]},
                corpus={"table": "docs", "column": "vector", "version": version},
                top_k=5,
            )
            for version in versions
        ]
        before = server.metric("vecreduce_batch_requests_count", operation="Similarity")
        with grpc.insecure_channel(server.address) as channel:
            search = channel.unary_unary("/vecreduce.v1.ReductionService/Similarity")
            futures = [search.future(each.SerializeToString(), timeout=60) for each in requests]
            replies = [pb.SimilarityResponse.FromString(future.result()) for future in futures]
        assert server.metric("vecreduce_batch_requests_count", operation="Similarity") == before + 1
        for reply, (ids, rows) in zip(replies, states, strict=True):
            alone = client.similarity(query[:30], rows, top_k=5)
            assert_array_equal(reply.ids.integers, ids[alone.indices].ravel())
            assert_array_equal(np.float32(reply.scores.floats), alone.scores.ravel())


def test_searches_beside_a_writer_see_whole_writes(served):
    _, client = served
    table, count = client.table("moving"), 500
    vectors = np.random.default_rng(6).standard_normal((count, DIM), np.float32)

    def write(step):
        rows = {"id": np.arange(count), "vector": np.roll(vectors, step, 0), "step": [step] * count}
        table.upsert(rows)

    write(0)
    writer = threading.Thread(target=lambda: [write(step) for step in range(1, 30)])
    writer.start()
    steps = set()
    while writer.is_alive() or not steps:
        found = client.similarity(vectors[:4], table["vector"], top_k=1, columns=["step"])
        (step,) = set(found.columns["step"].ravel())
        assert list(found.ids.ravel()) == [step + i for i in range(4)]
        total = client.reduce(table["step"], ["count", "min", "max"], where={"id": {"$gte": 100}})
        assert total.aggregates["count"] == count - 100
        assert total.aggregates["min"] == total.aggregates["max"]
        steps.add(step)
    writer.join()


@pytest.mark.parametrize(("column", "k"), [("document", 10), ("document", 300), ("tenant", 10)])
def test_groups_are_exact(served, large, column, k):
    table, rows = large
    asked = queries(20)
    where = {"tenant": {"$ne": 3}}
    found = served[1].similarity(
        asked, table["vector"], "dot", top_k=k, group_by=column, where=where, columns=[column]
    )
    for i, scores in enumerate(asked @ rows["vector"].astype(np.float32).T):
        best = ranked(scores, rows["tenant"] != 3, k, rows[column])
        padding = [None] * (k - len(best))
        assert list(found.ids[i]) == [*rows["id"][best], *padding]
        assert list(found.columns[column][i]) == [*rows[column][best], *padding]
        assert_array_equal(found.scores[i], [*scores[best], *[np.nan] * len(padding)])


def test_a_group_that_holds_all_near_rows_costs_one_more_search(served):
    server, client = served
    rng = np.random.default_rng(9)
    vectors = rng.standard_normal((20_000, 16), np.float32)
    groups = np.array([f"g{i}" for i in range(20_000)], object)
    vectors[5_000:], groups[5_000:] = vectors[5_000:] / 100 + 3, "huge"
    table = client.table("lopsided")
    table.upsert({"id": np.arange(20_000), "vector": vectors, "group": groups})
    query = np.full(16, 3, np.float32)
    before = server.metric("vecreduce_search_queries_total")
    found = client.similarity(query, table["vector"], "euclidean", top_k=10, group_by="group")
    assert server.metric("vecreduce_search_queries_total") == before + 2
    distances = np.linalg.norm(vectors.astype(float) - query, axis=1)
    best = ranked(-distances, np.ones(20_000), 10, groups)
    assert_array_equal(found.ids, best)
    assert_allclose(found.scores, distances[best], rtol=1e-5)


@pytest.mark.parametrize("column", ["text", "integer", "flag", "time", "id"])
def test_groups_leave_out_rows_without_one_and_heed_a_threshold(served, column):
    _, client = served
    sample = Sample(client, f"grouped-{column}", 300)
    ids, vectors, groups = sample.view(None, "vector", column)
    asked = np.random.default_rng(1).standard_normal((300, WIDTH), np.float32)
    found = client.similarity(
        asked, sample.table["vector"], "dot", top_k=6, threshold=7, group_by=column
    )
    best = [ranked(scores, scores >= 7, 6, groups) for scores in asked @ vectors.astype(float).T]
    assert_array_equal(np.diff(found.offsets), [len(rows) for rows in best])
    assert_array_equal(found.ids, ids[np.concatenate(best)])


def test_long_texts_count_against_the_limit_on_replies():
    flags = ["--in_memory", "--max_message_bytes=64KiB"]
    with Server(*flags) as server, vecreduce.Client(server.address) as client:
        table, vectors = client.table("docs"), np.eye(8, dtype=np.float32)
        texts = [letter * 10_000 for letter in "abcdefgh"]
        table.upsert({"id": range(8), "vector": vectors, "text": texts})
        found = client.similarity(vectors, table["vector"], top_k=1, columns=["text"])
        assert list(found.columns["text"].ravel()) == texts  # the client split the call
        with pytest.raises(vecreduce.ResourceExhaustedError, match="max_message_bytes"):
            client.similarity(
                vectors[0], table["vector"], top_k=8, columns=["text"], store={"scores": "kept"}
            )
        assert client.list() == []


def test_a_read_token_may_search_and_group(tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text("writer-0123456789abcdef write\nreader-0123456789abcdef read\n")
    with Server("--in_memory", f"--token_file={tokens}") as server:
        with vecreduce.Client(server.address, token="writer-0123456789abcdef") as writer:
            rows = {"id": [1, 2, 3], "vector": [[3.0], [2.0], [1.0]], "group": ["a", "a", "b"]}
            writer.table("docs").upsert(rows)
        with vecreduce.Client(server.address, token="reader-0123456789abcdef") as reader:
            corpus = reader.table("docs")["vector"]
            found = reader.similarity([1.0], corpus, "dot", top_k=2, group_by="group")
            assert list(found.ids) == [1, 3]
