"""A call made in pieces gives the bits of the same call made whole."""

import asyncio
import math

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import vecreduce
from support import Relay

RNG = np.random.default_rng(3)
X = RNG.standard_normal((701, 60), np.float32)
CORPUS = RNG.standard_normal((90, 60), np.float32)
CUBE = X.reshape(701, 6, 10)

CALLS = {
    "rows": lambda c: c.normalize(X),
    "columns": lambda c: c.normalize(X, axis=0, weights=X[:, 0]),
    "fortran": lambda c: c.normalize(np.asfortranarray(X), weights=X),
    "middle axis": lambda c: c.normalize(CUBE, axis=1),
    "first of three": lambda c: c.argmax(CUBE, 2, axis=-3),
    "reply alone too large": lambda c: c.normalize((X > 0).astype(np.uint8)),
    "reduce": lambda c: c.reduce(X, "variance", weights=X[0] ** 2),
    "operators": lambda c: c.reduce(X, ["sum", "argmax", "quantile"], quantiles=[0.1, 0.5]),
    "weights up to the axis": lambda c: c.reduce(CUBE, axis=1, weights=CUBE[:, :, 0]),
    "weights of one row": lambda c: c.reduce(X, weights=X[:1]),
    "weights of one column": lambda c: c.reduce(X, axis=0, weights=X[:, :1]),
    "weights across the axis": lambda c: c.reduce(X, axis=0, weights=X[0]),
    "all pairs": lambda c: c.similarity(X, CORPUS),
    "top k": lambda c: c.similarity(X, CORPUS, top_k=3, mask=CORPUS[:, 0] > 0),
    "threshold": lambda c: c.similarity(X, CORPUS, threshold=0.2),
    "candidates": lambda c: c.similarity(X, CORPUS, candidates=np.arange(1402).reshape(-1, 2) % 90),
    "row by row": lambda c: c.similarity(X, X[::-1], pairs="row_by_row"),
}


def arrays_of(result):
    fields = {field: value for field, value in vars(result).items() if field != "_layout"}
    return (fields.pop("aggregates", None) or fields.pop("columns", None) or {}) | fields


def assert_same(result, expected):
    assert list(arrays_of(result)) == list(arrays_of(expected))
    for field, array in arrays_of(expected).items():
        assert_array_equal(arrays_of(result)[field], array, field, strict=True)


@pytest.mark.parametrize("name", CALLS)
def test_pieces_fit_a_small_server(client, small_server, name):
    seen = []
    with vecreduce.Client(small_server.address) as small:
        result = CALLS[name](small.with_options(progress=lambda *rows: seen.append(rows)))
    assert len(seen) > 1
    assert_same(result, CALLS[name](client))


# With many exact copies, a row need not be among its own best matches.
ROWS = RNG.standard_normal((150, 8), np.float32)[RNG.integers(0, 150, 700) ** 2 // 150]
PICKED = RNG.permutation(700)[:600]
GRAPHS = {
    "alone": lambda c, x: c.similarity(x, top_k=20),
    "by dot product": lambda c, x: c.similarity(x, metric="dot", top_k=20),
    "masked": lambda c, x: c.similarity(x, top_k=20, mask=ROWS[:, 0] > 0),
    "padded": lambda c, x: c.similarity(x, top_k=20, mask=np.arange(700) < 9),
    "threshold": lambda c, x: c.similarity(x, threshold=0.6),
    "threshold and k": lambda c, x: c.similarity(x, threshold=0.6, top_k=20),
    "candidates": lambda c, x: c.similarity(x, top_k=20, candidates=np.arange(0, 700, 3)),
    "all pairs": lambda c, x: c.similarity(x),
    "with a corpus": lambda c, x: c.similarity(x, x, top_k=20),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_of_neighbours_may_pass_the_message_limit(client, small, name):
    expected = GRAPHS[name](client, ROWS)
    for rows in (small.put("rows", ROWS), "rows", ROWS):
        seen = {}
        assert_same(GRAPHS[name](small.with_options(progress=seen.__setitem__), rows), expected)
        assert len(seen) > 1


def test_views_and_other_resident_inputs_are_split(client, small):
    rows, picked = small.put("rows", ROWS), small.put("picked", PICKED)
    for view in (rows.take(PICKED), rows.take(picked)):
        assert_same(small.similarity(view, top_k=20), client.similarity(ROWS[PICKED], top_k=20))
    candidates = RNG.integers(0, 700, (700, 40))
    assert_same(
        small.similarity(rows, rows, candidates=small.put("candidates", candidates)),
        client.similarity(ROWS, ROWS, candidates=candidates),
    )
    assert_same(small.normalize(small.put("x", X)), client.normalize(X))


# Of such mixed sizes that a sum of rounded partial sums would be wrong.
WILD = (RNG.standard_normal((9000, 2)) * 2.0 ** RNG.integers(-30, 30, (9000, 2))).astype("f4")
KEYS = np.where(RNG.random(9000) < 0.2, 77, RNG.integers(0, 3000, 9000))
GROUPS = {
    "keys": {"keys": KEYS},
    "wide keys": {"keys": (KEYS - 1500) * 2**52},
    "text": {"keys": KEYS.astype(str)},
    "columns": {"keys": {"a": KEYS % 7, "b": KEYS.astype(str)}},
    "numbered": {"keys": KEYS + 5000, "num_groups": 12000},
    "runs": {"run_keys": np.sort(KEYS) % 3},
    "offsets": {"offsets": np.searchsorted(np.sort(KEYS), np.arange(3001))},
    "size": {"group_size": 7},
    "weights of rows": {"keys": KEYS, "weights": np.float32(KEYS % 3)},
    "weights of columns": {"group_size": 2, "weights": np.float32([2, 0.5])},
}


@pytest.mark.parametrize("op", ["argmin", ["sum", "mean", "argmax", "variance"]], ids=str)
@pytest.mark.parametrize("name", GROUPS)
def test_groups_stay_whole(client, small, name, op):
    seen = {}
    result = small.with_options(progress=seen.__setitem__).reduce_by_key(
        WILD, op=op, **GROUPS[name]
    )
    assert len(seen) > 1
    assert_same(result, client.reduce_by_key(WILD, op=op, **GROUPS[name]))


def test_split_sums_are_correctly_rounded(small):
    groups = pd.DataFrame(WILD).groupby(KEYS)
    exact = groups.agg(lambda column: math.fsum(column.tolist())).to_numpy(np.float32)
    for values in (WILD, small.put("wild", WILD)):
        assert_array_equal(small.reduce_by_key(values, KEYS).values, exact, strict=True)


def test_pieces_see_one_version(client, small):
    versions = [-CORPUS]

    def replace_once(done, total):
        if versions:
            small.put("corpus", versions.pop())

    corpus = small.put("corpus", CORPUS)
    result = small.with_options(progress=replace_once).similarity(X, corpus)
    assert_same(result, client.similarity(X, -CORPUS))

    busy = small.with_options(progress=lambda *_: small.put("corpus", X[:1], at_rows=[0]))
    with pytest.raises(vecreduce.AbortedError, match="changed under it"):
        busy.similarity(X, corpus)


def test_the_asyncio_client_splits_too(client, small_server):
    async def call():
        async with vecreduce.AsyncClient(small_server.address) as small:
            return await CALLS["threshold"](small)

    assert_same(asyncio.run(call()), CALLS["threshold"](client))


def test_a_large_call_is_split_before_any_refusal(server, client):
    x = np.ones((5000, 1000), np.float32)
    before = server.calls("Normalize")
    assert client.normalize(x, "max").normalized.sum(dtype=np.int64) == x.size
    assert server.calls("Normalize") - before == 2


@pytest.mark.parametrize(
    "call",
    [
        lambda c: c.normalize(X, store={"normalized": "unit"}),
        lambda c: c.reduce(X, axis=None),
        lambda c: c.reduce_by_key(X, np.arange(701) % 350 == 0),
        lambda c: c.similarity(X, top_k=1),
        lambda c: c.similarity(CORPUS, X),
    ],
)
def test_what_cannot_be_split_points_to_put(small_server, call):
    with (
        vecreduce.Client(small_server.address) as small,
        pytest.raises(vecreduce.ResourceExhaustedError, match=r"max_message_bytes.*with put"),
    ):
        call(small)


def test_a_call_past_protobufs_limit_is_refused_without_a_copy(client):
    with pytest.raises(vecreduce.ResourceExhaustedError, match="2 GiB"):
        client.reduce(np.broadcast_to(1.0, 2**40))


@pytest.mark.parametrize("view", [lambda t: t.reshape(-1, 8), lambda t: t.reshape(8, -1).T])
def test_the_neighbours_of_a_reshaped_view(client, small, connect, view):
    whole = client.similarity(view(client.put("flat", ROWS.ravel())), top_k=20)
    tensor = view(small.put("flat", ROWS.ravel()))
    assert_same(connect(small.address).similarity(tensor, top_k=20), whole)


TABLE = {
    "id": [f"row {i}" for i in range(700)],
    "v": ROWS,
    "wide": [None if i % 7 == 0 else row for i, row in enumerate(X[:700])],
    "other": [None if i % 5 == 0 else row for i, row in enumerate(ROWS[::-1])],
    "n": np.arange(700) % 10,
}
SOME = {"n": {"$gt": 1}}
ON_A_TABLE = {
    "many queries": lambda c, t: c.similarity(X, t["wide"], top_k=5, where=SOME, columns=["n"]),
    "groups": lambda c, t: c.similarity(X, t["wide"], top_k=12, group_by="n"),
    "all pairs": lambda c, t: c.similarity(X, t["wide"], where=SOME),
    "graph": lambda c, t: c.similarity(t["v"], top_k=20, where=SOME, columns=["n", "other"]),
    "near": lambda c, t: c.similarity(t["v"], threshold=0.7),
    "two columns": lambda c, t: c.similarity(t["other"], t["v"], top_k=20, where=SOME),
    "as queries": lambda c, t: c.similarity(t["wide"], CORPUS, where=SOME),
    "normalize": lambda c, t: c.normalize(t["wide"], where=SOME),
}


@pytest.mark.parametrize("name", ON_A_TABLE)
def test_pieces_of_a_table_see_one_version_while_it_is_written(client, small, name):
    client.table("t").upsert(TABLE)
    (table := small.table("t")).upsert(TABLE)
    deleted = []

    def write(done, total):
        deleted.append(table.delete(TABLE["id"][len(deleted) :: 50]))

    split = vecreduce.Client(small.address).with_options(progress=write)
    result = ON_A_TABLE[name](split, table)
    assert len(deleted) > 1
    assert_same(result, ON_A_TABLE[name](client, client.table("t")))


def test_the_corpus_has_the_version_from_after_the_queries_were_downloaded(small):
    for name in "queries", "corpus":
        small.table(name).upsert(TABLE)
    with Relay(small.address) as relay, vecreduce.Client(relay.address) as client:
        relay.after_next("GetRows", lambda: small.table("corpus").delete(TABLE["id"][::2]))
        found = client.similarity(
            client.table("queries")["v"], client.table("corpus")["v"], top_k=20
        )
    assert_same(
        found, small.similarity(small.table("queries")["v"], small.table("corpus")["v"], top_k=20)
    )
