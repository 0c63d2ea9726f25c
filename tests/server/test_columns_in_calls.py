"""A column of a table goes wherever a tensor does, and brings its ids along."""

from functools import partial

import grpc
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sample_table import WIDTH, Sample, call

import vecreduce
from support import Server
from vecreduce.v1 import reduction_pb2 as pb

RECENT = {"year": {"$gte": 2022}}
NOTHING = {"year": 1900}
QUERIES = np.random.default_rng(5).standard_normal((3, WIDTH), np.float32)


@pytest.fixture(scope="module")
def served():
    with Server("--in_memory") as server, vecreduce.Client(server.address) as client:
        other = {"id": [7, 8, 9], "vector": QUERIES, "year": [1, 2, 3]}
        client.table("other").upsert(other)
        yield server, client, Sample(client, "sample", 700)


def column(name, table="sample", **more):
    return {"table": table, "column": name, **more}


def cosines(queries, rows):
    a, b = (m / np.linalg.norm(m.astype(float), axis=-1, keepdims=True) for m in (queries, rows))
    return a @ b.T


@pytest.mark.parametrize("where", [None, RECENT])
def test_normalize_reduce_and_score_features(served, where):
    _, client, sample = served
    table = sample.table
    _, vectors = sample.view(where, "vector")
    normalized = client.normalize(table["vector"], where=where).normalized
    assert_allclose(normalized, vectors / np.linalg.norm(vectors, axis=1, keepdims=True), atol=1e-6)
    assert_array_equal(normalized, client.normalize(vectors).normalized)

    _, vectors, prices, flags = sample.view(where, "vector", "price", "flag")
    errors = client.score_features(
        table["vector"], [[0]], [[1]], labels=table["flag"], weights=table["price"], where=where
    ).errors
    assert_allclose(errors, [prices[(vectors[:, 0] > vectors[:, 1]) != flags].sum()], rtol=1e-5)

    _, vectors, prices = sample.view(where, "vector", "price")
    mean = client.reduce(table["vector"], "mean", axis=0, weights=table["price"], where=where)
    assert_allclose(mean.values, np.average(vectors, 0, prices), atol=1e-6)

    _, prices = sample.view(where, "price")
    sent = np.arange(len(prices), dtype=float)
    assert_allclose(client.reduce(table["price"], weights=sent, where=where).values, prices @ sent)


def test_extremes_come_with_ids(served):
    _, client, sample = served
    table = sample.table
    ids, vectors = sample.view(RECENT, "vector")
    best = client.argmax(table["vector"], 2, axis=0, where=RECENT)
    assert_array_equal(best.indices, np.argsort(-vectors, 0, kind="stable")[:2].T)
    assert_array_equal(best.ids, ids[best.indices])
    assert client.argmax(table["vector"], where=RECENT).ids is None

    ids, years = sample.view(RECENT, "year")
    found = client.reduce(table["year"], ["argmax", "argmin", "sum"], where=RECENT)
    assert list(found.ids["argmax"]) == [ids[years.argmax()]]
    assert list(found.ids["argmin"]) == [ids[years.argmin()]]

    one = {"id": ids[3]}
    assert list(client.argmax(table["year"], 3, where=one).ids) == [ids[3], None, None]


@pytest.mark.parametrize(
    "keys", [["text"], ["integer"], ["flag"], ["time"], ["id"], ["text", "flag", "time"]]
)
def test_groups_are_those_of_pandas(served, keys):
    _, client, sample = served
    table = sample.table
    ids, *_ = sample.view(RECENT, "price", *keys)
    frame = pd.DataFrame({name: [sample.rows[i][name] for i in ids] for name in ["price", *keys]})
    groups = frame.groupby(keys)["price"]
    by = [table[name] for name in keys] if len(keys) > 1 else table[keys[0]]
    found = client.reduce_by_key(table["price"], by, ["sum", "median", "argmax"], where=RECENT)
    assert found.keys.tolist() == list(groups.sum().index)
    assert_array_equal(found.counts, groups.size())
    assert_allclose(found.aggregates["sum"], groups.sum())
    assert_allclose(found.aggregates["median"], groups.median())
    assert_array_equal(found.ids["argmax"], ids[groups.idxmax()])


def test_text_keys_stay_in_order_as_texts_are_added(served):
    _, client, _ = served
    table, rng, words = client.table("words"), np.random.default_rng(2), []
    for size in (3, 1500, 1, 40):
        added = [f"{number:x}" for number in rng.integers(5000, size=size)]
        table.upsert({"id": np.arange(size) + len(words), "word": added})
        words += added
        found = client.reduce_by_key(table["word"], table["word"], "count")
        distinct, counts = np.unique(words, return_counts=True)
        assert list(found.keys) == list(distinct)
        assert_array_equal(found.values, counts)


def test_vectors_by_group_beside_sent_keys(served):
    _, client, sample = served
    table = sample.table
    _, vectors, flags = sample.view(RECENT, "vector", "flag")
    thirds = np.arange(len(flags)) % 3
    found = client.reduce_by_key(table["vector"], [table["flag"], thirds], "mean", where=RECENT)
    pairs = [(flag, third) for flag in (False, True) for third in range(3)]
    assert found.keys.tolist() == pairs
    means = [vectors[(flags == flag) & (thirds == third)].mean(0) for flag, third in pairs]
    assert_allclose(found.values, means, atol=1e-6)


def test_what_text_booleans_and_times_reduce_to(served):
    server, client, sample = served
    table = sample.table
    for name in ("text", "tags", "id"):
        values = [row[name] for row in sample.rows.values()]
        assert client.reduce(table[name], "count").values == len(values) - values.count(None)
    assert client.reduce(table["flag"]).values == sample.view(None, "flag")[1].sum()
    times = sample.view(None, "time")[1].astype("M8[us]").astype(np.int64)
    found = call(server, pb.ReduceRequest(input=column("time"), ops=["OP_MIN", "OP_MAX"]))
    assert [found.aggregates[op].ints[0] for op in ("min", "max")] == [times.min(), times.max()]


def test_cluster_names_its_rows(served):
    _, client, sample = served
    ids, vectors = sample.view({"year": 2020}, "vector")
    found = client.cluster(sample.table["vector"], num_clusters=3, where={"year": 2020})
    assert_array_equal(found.ids, ids)
    assert_array_equal(found.merges, client.cluster(vectors).merges)


def test_similarity_among_the_matching_rows(served):
    _, client, sample = served
    corpus = sample.table["vector"]
    ids, vectors = sample.view(RECENT, "vector")
    scores = cosines(QUERIES, vectors)

    every = client.similarity(QUERIES, corpus, where=RECENT)
    assert_allclose(every.scores, scores, atol=1e-6)
    assert_array_equal(every.ids, ids)

    mask = np.arange(len(ids)) % 3 == 0
    masked = client.similarity(QUERIES, corpus, top_k=4, mask=mask, where=RECENT, columns=["id"])
    assert_array_equal(masked.ids, ids[mask][np.argsort(-scores[:, mask])[:, :4]])
    assert_array_equal(masked.columns["id"], masked.ids)
    listed = client.similarity(QUERIES, corpus, top_k=3, candidates=[5, 9], where=RECENT)
    assert_array_equal(listed.ids[:, :2], ids[[5, 9]][np.argsort(-scores[:, [5, 9]])])
    assert list(listed.ids[:, 2]) == [None] * 3

    among = cosines(vectors, vectors) - 3 * np.eye(len(ids))
    graph = client.similarity(corpus, top_k=2, where=RECENT)
    assert_array_equal(graph.query_ids, ids)
    assert_array_equal(graph.ids, ids[np.argsort(-among)[:, :2]])

    across = client.similarity(client.table("other")["vector"], corpus, top_k=2, where=RECENT)
    assert list(across.query_ids) == [7, 8, 9]
    assert_array_equal(across.ids, ids[np.argsort(-scores)[:, :2]])


@pytest.mark.parametrize("name", ["flag", "number", "integer"])
def test_a_column_is_a_mask(served, name):
    _, client, sample = served
    ids, _, flags = sample.view(RECENT, "vector", name)
    table = sample.table
    found = client.similarity(
        QUERIES[0], table["vector"], threshold=-2, mask=table[name], where=RECENT
    )
    assert sorted(found.ids) == sorted(ids[flags != 0])


def test_no_matching_row_is_an_empty_input(served):
    _, client, sample = served
    table = sample.table
    assert client.normalize(table["vector"], where=NOTHING).normalized.shape == (0, WIDTH)
    assert client.reduce(table["price"], where=NOTHING).values == 0
    assert list(client.argmax(table["price"], 1, where=NOTHING).ids) == [None]
    groups = client.reduce_by_key(table["price"], table["text"], "argmax", where=NOTHING)
    assert len(groups.keys) == len(groups.ids) == 0
    assert client.similarity(QUERIES, table["vector"], where=NOTHING).scores.shape == (3, 0)
    none = client.similarity(QUERIES, table["vector"], threshold=0, where=NOTHING, columns=["tags"])
    assert len(none.ids) == len(none.columns["tags"]) == 0


def test_numeric_results_can_be_stored(served):
    _, client, sample = served
    table = sample.table
    ids, prices, years = sample.view(RECENT, "price", "year")
    store = {"values": "places", "keys": "years"}
    found = client.reduce_by_key(table["price"], table["year"], "argmax", where=RECENT, store=store)
    places = pd.Series(prices).groupby(years).idxmax()
    assert_array_equal(client.get("years"), places.index)
    assert_array_equal(client.get("places"), places)
    assert_array_equal(found.ids, ids[places])


def test_a_stream_carries_calls_on_columns(served):
    _, client, sample = served
    table = sample.table
    with client.stream() as stream:
        years = range(2015, 2027)
        sums = [stream.reduce(table["price"], where={"year": year}) for year in years]
        wrong = stream.reduce(table["prize"])
        best = [stream.argmax(table["price"], 1, where={"year": year}) for year in years]
    assert isinstance(wrong.exception(), vecreduce.InvalidArgumentError)
    for year, total, top in zip(years, sums, best, strict=True):
        ids, prices = sample.view({"year": year}, "price")
        assert_allclose(total.result().values, prices.sum())
        assert list(top.result().ids) == [ids[prices.argmax()]]


def test_a_version_is_read_as_it_was(served):
    server, client, _ = served
    table = client.table("changing")
    before = table.upsert({"id": [1, 2], "x": [10, 20]}).version
    table.upsert({"id": [2, 3], "x": [5, 6]})
    for version, total in [(before, 30), (0, 21)]:
        request = pb.ReduceRequest(input=column("x", "changing", version=version))
        assert list(call(server, request).values.ints) == [total]


SEARCH = {"queries": {"floats": QUERIES[0]}, "corpus": column("vector"), "top_k": 2}
WHERE = {"column": "year", "gt": {"integer": 0}}


@pytest.mark.parametrize(
    ("request_", "words"),
    [
        (pb.ReduceRequest(input=column("text")), "holds text and so has no sum"),
        (pb.ReduceRequest(input=column("time"), op="OP_STD"), "timestamps and so has no std"),
        (pb.ReduceByKeyRequest(values=column("tags"), group_size=2, op="OP_MAX"), "has no max"),
        (pb.NormalizeRequest(input=column("time")), '"time", which holds timestamps'),
        (pb.ArgMaxRequest(input=column("id")), '"id", which holds text'),
        (pb.ReduceRequest(input=column("year"), weights=column("text")), "weights is the column"),
        (pb.ReduceByKeyRequest(values=column("year"), keys=column("price")), "groups need"),
        (
            pb.ReduceByKeyRequest(values=column("year"), keys=column("text"), num_groups=3),
            "integers",
        ),
        (pb.ReduceRequest(input=column("yaer")), 'input names the column "yaer"'),
        (
            pb.ReduceRequest(input=column("year"), weights=column("x")),
            'weights names the column "x"',
        ),
        (pb.ReduceRequest(input={"table": "sample"}), "needs both"),
        (pb.ReduceRequest(input=column("year", ints=[1])), "takes no elements"),
        (pb.ReduceRequest(input=column("year", take={"ints": [1]})), "takes no take"),
        (pb.ReduceRequest(input={"ints": [1]}, where=WHERE), "no input is a column"),
        (
            pb.ReduceRequest(input=column("year"), weights=column("year", "other"), where=WHERE),
            "several tables",
        ),
        (
            pb.ReduceByKeyRequest(
                values=column("year"), keys=column("text"), output={"store": {"keys": "k"}}
            ),
            "only numbers can be stored",
        ),
        (pb.SimilarityRequest(**SEARCH, output={"store": {"indices": "i"}}), "this reply lacks"),
        (pb.SimilarityRequest(**SEARCH, columns=["yaer"]), 'columns names the column "yaer"'),
        (pb.SimilarityRequest(**SEARCH, group_by="yaer"), 'group_by names the column "yaer"'),
        (pb.SimilarityRequest(**SEARCH, group_by="tags"), "groups need"),
        (pb.SimilarityRequest(**SEARCH, group_by="year", candidates={"ints": [0]}), "beside"),
        (pb.SimilarityRequest(**SEARCH | {"top_k": None}, group_by="year"), "needs top_k"),
        (pb.SimilarityRequest(**SEARCH | {"top_k": None}, columns=["year"]), "needs top_k"),
    ],
)
def test_nonsense_is_refused_by_name(served, request_, words):
    with pytest.raises(grpc.RpcError) as refusal:
        call(served[0], request_)
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert words in refusal.value.details()


def test_a_misspelt_table_is_not_found(served):
    with pytest.raises(vecreduce.NotFoundError, match="sampel"):
        served[1].similarity(QUERIES, served[1].table("sampel")["vector"], top_k=1)


@pytest.mark.parametrize("count", [2, 3, 4])
def test_the_number_of_matches_does_not_decide_what_weights_mean(served, count):
    _, client, _ = served
    table, where = client.table("weighted"), {"id": {"$lt": count}}
    table.upsert({"id": range(4), "v": np.ones((4, 3)), "w": [1, 10, 100, 1000], "k": [0] * 4})
    v, k, elements = table["v"], table["k"], [1, 2, 4]
    try:
        sums = client.reduce(v, weights=table["w"], where=where).values
        assert sums.tolist() == [3, 30, 300, 3000][:count]
        for weigh in partial(client.reduce, v, axis=0), partial(client.reduce_by_key, v, k):
            sums = weigh(weights=[elements], where=where).values
            assert sums.ravel().tolist() == [count, 2 * count, 4 * count]
            if count != 3:
                with pytest.raises(vecreduce.InvalidArgumentError, match="weights has"):
                    weigh(weights=elements, where=where)
    finally:
        table.drop()
