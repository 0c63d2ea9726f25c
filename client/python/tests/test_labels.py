"""Inputs line up by their column names and their index, or are refused."""

import asyncio

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vecreduce

XYZ = pd.DataFrame({"x": [1.0, 2, 3], "y": [10.0, 20, 30], "z": [7.0, 5, 0]}, index=[*"abc"])
YZX = XYZ[["y", "z", "x"]]
DOTS = (XYZ @ XYZ.T).to_numpy()
FRAMES = {
    "pandas": lambda frame: frame,
    "arrow": pa.Table.from_pandas,
    "polars": lambda frame: pl.DataFrame(frame.to_dict("list")),
}


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_queries_meet_a_corpus_by_column_name(client, connect, frame):
    client = connect(client.address)
    stale = client.put("docs", YZX)
    docs = client.put("docs", frame(XYZ))
    assert docs.columns == client.list()[0].columns == ("x", "y", "z")
    for corpus in (frame(XYZ), docs, docs.take([0, 1, 2]), "docs", stale):
        assert_array_equal(client.similarity(frame(YZX), corpus, "dot").scores, DOTS)
        assert_array_equal(client.similarity(corpus, frame(YZX), "dot").scores, DOTS)
        assert_array_equal(client.similarity(YZX.iloc[0], corpus, "dot").scores, DOTS[0])


def test_streams_match_columns_too(client):
    client.put("docs", XYZ)
    with client.stream() as stream:
        assert_array_equal(stream.similarity(YZX, "docs", "dot").result().scores, DOTS)

    async def work():
        async with vecreduce.AsyncClient(client.address) as other, other.stream() as stream:
            first = stream.similarity(YZX, "docs", "dot", store={"scores": "dots"})
            return await asyncio.gather(first, stream.reduce("dots"))

    assert_array_equal(asyncio.run(work())[1].values, DOTS.sum(1))


def test_unnamed_columns_go_by_position(client):
    for queries in (XYZ.to_numpy(), pd.DataFrame(XYZ.to_numpy())):
        for corpus in (XYZ, client.put("docs", XYZ)):
            assert_array_equal(client.similarity(queries, corpus, "dot").scores, DOTS)
    assert client.put("docs", XYZ.to_numpy()).columns is None


def test_default_labels_line_up_too(client):
    frame = pd.DataFrame(XYZ.to_numpy())
    turned, docs = frame[[1, 2, 0]], client.put("docs", frame)
    for corpus in (frame, docs, "docs"):
        for queries in (turned, XYZ):
            assert_array_equal(client.similarity(queries, corpus, "dot").scores, DOTS)
    client.put(docs, turned, append=True)
    client.put(docs, turned[:1], at_rows=[0])
    client.put(docs, XYZ, append=True)
    assert_array_equal(client.get(docs), np.tile(XYZ, (3, 1)))
    with pytest.raises(ValueError, match="lacks '0'"):
        client.put(docs, frame.rename(columns={0: 3}), append=True)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("xyw", "lacks 'z'"),
        ("uvw", "lacks 'x', 'y', 'z'"),
        ("xyzw", "lacks 'w'"),
        ("xyzz", "repeat"),
    ],
)
def test_other_names_are_refused(client, names, cause):
    rows = pd.DataFrame(np.ones((1, len(names))), columns=[*names])
    docs = client.put("docs", XYZ)
    for misuse in (
        lambda: client.similarity(rows, XYZ),
        lambda: client.similarity(rows, docs),
        lambda: client.put("docs", rows, append=True),
    ):
        with pytest.raises(ValueError, match=f"column names: .*{cause}"):
            misuse()
    assert_array_equal(client.get(docs), XYZ)


def test_resident_columns_in_two_orders_are_refused(client):
    docs, other = client.put("docs", XYZ), client.put("other", YZX)
    for misuse in (
        lambda: client.similarity(other, docs),
        lambda: client.similarity("other", "docs"),
        lambda: client.put(docs, other, append=True),
    ):
        with pytest.raises(ValueError, match="different orders"):
            misuse()


def test_writes_follow_the_tensors_columns(client):
    client.put("docs", XYZ.to_numpy(), columns=["x", "y", "z"])
    client.put("docs", YZX, append=True)
    client.put("docs", YZX.iloc[[2, 0]], at_rows=pd.Series([1, 0], index=["a", "c"]))
    client.put("docs", YZX.to_numpy()[:1], columns=["y", "z", "x"], append=True)
    assert_array_equal(client.get("docs"), XYZ.iloc[[2, 0, 2, 0, 1, 2, 0]])
    assert client.put("copy", client.tensor("docs").take([0])).columns == ("x", "y", "z")


def test_stored_results_have_the_names_of_their_input(client):
    cosines = client.similarity(XYZ, XYZ).scores
    for rows in (YZX, client.put("source", YZX)):
        client.put("unit", XYZ)
        client.normalize(rows, store={"normalized": "unit"})
        assert_allclose(client.similarity(XYZ, "unit").scores, cosines)
    client.reduce_by_key(YZX, [0, 1, 2], store={"values": "sums"})
    assert_array_equal(client.similarity(XYZ, "sums", "dot").scores, DOTS)


def test_rows_line_up_by_index(client, rng):
    frame = pd.DataFrame({"key": rng.choice([*"pqr"], 40), "id": rng.integers(0, 3, 40)})
    frame[["x", "w"]] = rng.random((40, 2))
    some = frame.sample(25, random_state=1)
    for key in ("key", "id"):
        groups = client.reduce_by_key(some["x"], frame[key], weights=frame["w"][::-1])
        assert_allclose(groups.values, (some["x"] * some["w"]).groupby(some[key]).sum())
    assert_allclose(client.reduce(some["x"], weights=frame["w"]).values, some["x"] @ some["w"])


def test_weights_masks_labels_and_pairs_line_up(client):
    by_column, by_row = pd.Series({"z": 1, "x": 2, "y": 3}), pd.Series({"c": 1, "a": 0, "b": 0})
    assert_array_equal(client.reduce(XYZ, weights=by_column).values, XYZ @ by_column)
    resident = client.put("docs", XYZ)
    assert_array_equal(client.reduce(resident, weights=by_column).values, XYZ @ by_column)
    assert_array_equal(client.reduce(XYZ, axis=0, weights=by_row).values, XYZ.loc["c"])
    for values in (XYZ, resident, "docs"):
        weighed = (XYZ * by_column)[[*"xyz"]].sum()
        assert_array_equal(client.reduce(values, axis=0, weights=by_column).values, weighed)
        sums = client.reduce_by_key(values, [0, 0, 0], weights=by_column).values
        assert_array_equal(sums, [weighed])
    sums = client.reduce_by_key(XYZ, [0, 0, 0], weights=by_row.to_frame("w")).values
    assert_array_equal(sums, XYZ.loc[["c"]])
    assert_array_equal(client.reduce(XYZ, weights=YZX[::-1]).values, DOTS.diagonal())
    pairs = client.similarity(XYZ, YZX[::-1], "dot", pairs="row_by_row")
    assert_array_equal(pairs.scores, DOTS.diagonal())
    assert client.similarity([1, 1, 1], XYZ, top_k=1, mask=by_row > 0).indices == [2]
    labels = (XYZ["x"] > XYZ["z"])[::-1]
    assert client.score_features(XYZ, [[0]], [[2]], labels=labels).errors == [0]


@pytest.mark.parametrize(("index", "cause"), [([0, 1, 2], "lacks 5"), ([0, 2, 5, 5], "repeated")])
def test_an_index_that_does_not_fit_is_refused(client, index, cause):
    with pytest.raises(ValueError, match=f"index labels: .*{cause}"):
        client.reduce_by_key(pd.Series([1, 2, 3], index=[0, 2, 5]), pd.Series(0, index=index))


def test_equal_indexes_may_repeat(client):
    frame = pd.DataFrame({"key": [1, 2], "x": [3, 4]}, index=[0, 0])
    assert client.reduce_by_key(frame["x"], frame["key"]).values.tolist() == [3, 4]
