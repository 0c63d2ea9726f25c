"""Tables in the Python client: what goes in, what comes back, and conditions."""

import asyncio
import datetime as dt
import decimal
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

import vecreduce
from support import Relay

NOON = dt.datetime(2024, 1, 31, 12)
PARIS = dt.timezone(dt.timedelta(hours=1))
BIG = 2**62 + 1
UUID = uuid.UUID(int=7)

DOCS = {
    "id": ["a", "b", "c", "d"],
    "v": np.array([[1, 0], [0, 1], [3, 4], [4, 3]], np.float32),
    "tenant": ["acme", "acme", "globex", None],
    "year": [2019, 2021, None, 2022],
    "tags": [["x"], ["x", "y"], [], None],
    "seen": [NOON, NOON + dt.timedelta(1), None, NOON - dt.timedelta(1)],
}


@pytest.fixture
def docs(client):
    table = client.table("docs")
    table.upsert(DOCS)
    return table


def plain(rows):
    return {name: cells.tolist() for name, cells in rows.items()}


def objects(*items):
    return np.fromiter(items, object)


@pytest.mark.parametrize(
    ("given", "kind", "expected"),
    [
        ([BIG, None], "integer", [BIG, None]),
        ([np.int8(1), float("nan")], "integer", [1, None]),
        (objects(BIG, pd.NA), "integer", [BIG, None]),
        (pd.array([BIG, None], "Int64"), "integer", [BIG, None]),
        (pd.Categorical([BIG, None]), "integer", [BIG, None]),
        (pl.Series([BIG, None]), "integer", [BIG, None]),
        (np.ma.masked_array([1, 2], [False, True]), "integer", [1, None]),
        (np.array([1, BIG], np.uint64), "integer", [1, BIG]),
        (range(2), "integer", [0, 1]),
        ([1, 2.5], "number", [1, 2.5]),
        ([decimal.Decimal("0.1"), np.float32(2)], "number", [0.1, 2]),
        (pd.array([True, None], "boolean"), "boolean", [True, None]),
        ([np.True_, False], "boolean", [True, False]),
        (["", None], "text", ["", None]),
        ("both", "text", ["both", "both"]),
        (np.array(["é", "007"]), "text", ["é", "007"]),
        (pd.Series(["a", None], dtype="string"), "text", ["a", None]),
        (pd.Categorical(["a", None]), "text", ["a", None]),
        (pl.Series(["a", None], dtype=pl.Categorical), "text", ["a", None]),
        ([UUID, None], "text", [str(UUID), None]),
        (pa.array([UUID.bytes, None], pa.uuid()), "text", [str(UUID), None]),
        ([{"b", "a"}, ()], "text_list", [["a", "b"], []]),
        ([map(str.strip, ["a", " b"]), iter([])], "text_list", [["a", "b"], []]),
        (pd.Series([np.array(["a"]), np.nan]), "text_list", [["a"], None]),
        (pa.array([["a"], None]), "text_list", [["a"], None]),
        (pa.array([[], []]), "text_list", [[], []]),
        (pa.array([[], []], pa.list_(pa.string())), "text_list", [[], []]),
        ([NOON.replace(hour=13, tzinfo=PARIS), pd.NaT], "timestamp", [NOON, None]),
        ([NOON.date(), pd.Timestamp(NOON)], "timestamp", [NOON.replace(hour=0), NOON]),
        (np.array([NOON, "NaT"], "M8[ns]"), "timestamp", [NOON, None]),
        (pd.Series([NOON.replace(hour=13, tzinfo=PARIS), None]), "timestamp", [NOON, None]),
        (pl.Series([NOON.date(), None]), "timestamp", [NOON.replace(hour=0), None]),
    ],
)
def test_what_a_column_may_be(client, given, kind, expected):
    table = client.table("t")
    assert table.upsert({"id": [1, 2], "x": given}).columns["x"].type == kind
    assert table.get()["x"].tolist() == expected


class Tensor:
    """What the client asks of PyTorch's."""

    def __init__(self, array):
        self._array = np.asarray(array, np.float32)
        self.dtype, self.ndim = "torch.float32", self._array.ndim

    def detach(self):
        return self

    def numpy(self):
        return self._array

    def item(self):
        return self._array.item()

    def __len__(self):
        return len(self._array)

    def __iter__(self):
        return map(Tensor, self._array)


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        ([[1, 2], None], "float64"),
        ([np.array([1, 2], np.float16), np.nan], "float16"),
        (np.array([[1, 2], [np.nan, np.nan]], np.float32, order="F"), "float32"),
        (np.ma.masked_array([[1, 2], [0, 0]], [[0, 0], [1, 1]], np.int8), "int8"),
        (pd.Series([np.array([1.0, 2.0]), None]), "float64"),
        (pa.array([[1, 2], None], pa.list_(pa.float32())), "float32"),
        (pl.Series([[1, 2], None], dtype=pl.Array(pl.Float32, 2)), "float32"),
        (Tensor([[1, 2], [np.nan, np.nan]]), "float32"),
        ([Tensor([1, 2]), None], "float32"),
    ],
)
def test_vectors_and_missing_ones(client, given, dtype):
    table, copy = client.table("t"), client.table("copy")
    table.upsert({"id": [1, 2], "v": given})
    assert copy.upsert(table.get()).columns["v"] == vecreduce.ColumnInfo("vector", dtype, 2)
    assert plain(copy.get(where={"v": {"$exists": True}})) == {"id": [1], "v": [[1, 2]]}


FRAME = pd.DataFrame({"id": ["a", "b"], "v": [[1.0, 2.0], [3.0, 4.0]], "n": [5, 6]})


@pytest.mark.parametrize(
    "rows",
    [
        FRAME,
        FRAME.set_index("id"),
        FRAME.set_index("id").rename_axis(None),
        FRAME.set_index(["n", "id"]),
        FRAME.set_axis([9, 4]),
        FRAME.convert_dtypes(),
        FRAME.to_dict("records"),
        {"id": FRAME["id"], "v": FRAME["v"][::-1], "n": FRAME["n"][::-1]},
        pa.Table.from_pandas(FRAME.set_index("id")),
        pa.Table.from_pandas(FRAME.set_axis([9, 4])).to_reader(1),
        pl.DataFrame(FRAME.to_dict("list")),
    ],
)
def test_what_rows_may_be(client, rows):
    client.table("t").upsert(rows)
    assert plain(client.table("t").get()) == FRAME.to_dict("list")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"year": [1]}, 'needs a column "id"'),
        (pd.DataFrame({"year": [1]}), "rename_axis"),
        ({"id": ["e", None]}, "no value at position 1"),
        ({"id": [1.0]}, "text or integers"),
        ({"id": np.array([2**63], np.uint64)}, "int64 cannot hold"),
        ({"id": ["e", "f"], "year": [1]}, "'year' has 1 values, but there are 2 ids"),
        ({"id": ["e", "f"], "year": [1, "2"]}, "'year' has '2' for id 'f'"),
        ({"id": ["e", "f"], "year": [1, True]}, "'year' has True for id 'f'"),
        ({"id": ["e", "f"], "x": [0.5, BIG]}, "for id 'f', which would be rounded"),
        ({"id": ["e", "f"], "v": pa.array([[1.0, 2.0], [3.0]])}, "width 1 for id 'f'"),
        ({"id": ["e", "f"], "tenant": {"a", "b"}}, "no order"),
        ({"id": [1, 2**63]}, "int64 cannot hold"),
        ({"id": ["e"], "tags": [["a", None]]}, "all text"),
        ({"id": ["e"], "x": [{"a": 1}]}, "cannot hold a dict"),
        ({"id": ["e"], "x": np.array([5], "m8[ns]")}, "duration"),
        ({"id": ["e"], "x": pd.to_timedelta([5], "s")}, "duration"),
        ({"id": ["e"], "year": ["late"]}, "year"),
        (np.eye(2), "pass a dict of columns"),
    ],
)
def test_bad_rows_change_nothing(docs, rows, message):
    before = docs.info()
    with pytest.raises((TypeError, ValueError), match=message):
        docs.upsert(rows)
    assert docs.info() == before


def test_update_and_delete(docs):
    docs.update({"id": "a", "year": 2027, "tags": ["new"]})
    assert plain(docs.get("a", columns=["year", "tags", "tenant"])) == {
        "id": ["a"],
        "year": [2027],
        "tags": [["new"]],
        "tenant": ["acme"],
    }
    with pytest.raises(ValueError, match="'b' lacks 'year'"):
        docs.update([{"id": "a", "year": 1}, {"id": "b"}])
    with pytest.raises(vecreduce.NotFoundError):
        docs.update({"id": ["a", "z"], "year": [1, 2]})
    with pytest.raises(vecreduce.AlreadyExistsError):
        docs.upsert({"id": ["a"]}, only_new=True)
    for where in (None, {}, {"$and": []}, {"$not": {"$or": []}}):
        with pytest.raises(ValueError, match="delete needs ids"):
            docs.delete(where=where)
    for where in ({"$or": [{}]}, {"$or": [{"year": 0}, {}]}, {"$and": [{"$or": [{"$and": []}]}]}):
        with pytest.raises(ValueError, match="would delete all rows"):
            docs.delete(where=where)
    with pytest.raises(ValueError, match="by ids alone"):
        docs.delete(["a"], where={})
    assert [docs.delete([]), docs.delete(where={"$or": []}), docs.delete("abc")] == [0, 0, 0]
    assert [docs.delete({"a", "z"}), docs.delete(where={"tenant": "acme"})] == [1, 1]
    assert docs.get(columns=[])["id"].tolist() == ["c", "d"]
    assert docs.get([])["id"].tolist() == []


def test_listing_paging_and_dropping(client, docs):
    assert [(table.name, table.rows) for table in client.tables()] == [("docs", 4)]
    first = docs.get(limit=3)
    rest = docs.get(limit=3, page_token=first.next_page_token)
    assert (first["id"].tolist(), rest["id"].tolist()) == (["a", "b", "c"], ["d"])
    assert rest.next_page_token is None
    assert first.to_pandas().set_index("id").loc["c", "v"].tolist() == [3, 4]
    docs.drop()
    for call in (docs.info, docs.count, docs.get, docs.drop):
        with pytest.raises(vecreduce.NotFoundError):
            call()


@pytest.mark.parametrize(
    ("where", "ids"),
    [
        ({}, "abcd"),
        ({"tenant": np.str_("acme"), "year": {"$gte": np.int16(2020)}}, "b"),
        ({"tenant": {"$ne": "acme"}}, "cd"),
        ({"year": {"$gt": 2019, "$lt": 2021.5}}, "b"),
        ({"year": {"$in": {2019, 2022.0, 0.5}}}, "ad"),
        ({"year": {"$nin": np.array([2019, 2021])}}, "cd"),
        ({"id": {"$in": pd.Series(["d", "a"])}}, "ad"),
        ({"year": {"$in": []}}, ""),
        ({"year": {"$nin": ()}}, "abcd"),
        ({"year": {"$not": {"$gt": 2020}}}, "ac"),
        ({"tags": {"$contains": "y"}}, "b"),
        ({"tags": {"$exists": False}}, "d"),
        ({"seen": NOON.replace(hour=13, tzinfo=PARIS)}, "a"),
        ({"seen": {"$gte": NOON.date()}}, "ab"),
        ({"seen": {"$in": np.array([NOON], "M8[ns]")}}, "a"),
        ({"$or": [{"year": 2019}, {"$not": {"tenant": {"$exists": True}}}]}, "ad"),
        ({"$or": []}, ""),
        ({"$or": [{}, {"year": 0}]}, "abcd"),
        ({"$and": [], "year": 2019}, "a"),
        ({"$not": {}}, ""),
    ],
)
def test_conditions(docs, where, ids):
    assert "".join(docs.get(where=where)["id"]) == ids


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"tenant": None}, r"\$exists"),
        ({"tenant": {"$ne": pd.NA}}, r"\$exists"),
        ({"year": {"$nin": [1, float("nan")]}}, r"\$exists"),
        ({"tenant": {}}, "no operator"),
        ({"tenant": ["acme"]}, r"use \$in"),
        ({"tenant": {"$in": "acme"}}, "takes a list"),
        ({"id": {"$nin": pd.DataFrame({"id": ["a"]})}}, "takes a list"),
        ({"year": {"$ge": 1}}, r"unknown operator '\$ge'"),
        ({"year": 2**63}, "int64 cannot hold"),
        ({"$nor": []}, "in place of a column"),
        ({"$or": {"year": 1}}, "list of conditions"),
        ("year > 1", "a condition is a dict"),
        ({"tenat": "acme"}, "tenat"),
        ({"$or": [{"year": 1}, {"tenat": {"$in": []}}]}, "tenat"),
    ],
)
def test_bad_conditions_delete_nothing(docs, where, message):
    with pytest.raises((TypeError, ValueError, vecreduce.Error), match=message):
        docs.delete(where=where)
    assert docs.count() == 4


def test_a_search_gives_ids_and_columns(client, docs):
    found = client.similarity(
        [[1, 0], [0, 1]], docs["v"], top_k=3, where={"tenant": "acme"}, columns=["year", "v"]
    )
    assert found.ids.tolist() == [["a", "b", None], ["b", "a", None]]
    assert found.columns["year"].tolist() == [[2019, 2021, None], [2021, 2019, None]]
    assert_array_equal(found.columns["v"][0], [[1, 0], [0, 1], [np.nan, np.nan]])
    best = client.similarity([0, 1], docs["v"], top_k=2, group_by="tenant", columns="tags")
    assert (best.ids.tolist(), best.columns["tags"].tolist()) == (["b", "c"], [["x", "y"], []])
    near = client.similarity([[1, 0], [0, 1]], docs["v"], threshold=0.7)
    assert (near.ids.tolist(), near.offsets.tolist()) == ([*"adbc"], [0, 2, 4])
    graph = client.similarity(docs["v"], top_k=1)
    assert (graph.query_ids.tolist(), graph.ids[:, 0].tolist()) == ([*"abcd"], [*"dcdc"])

    numbered = client.table("numbered")
    numbered.upsert({"id": [BIG], "v": [[1, 0]]})
    assert client.similarity([1, 0], numbered["v"], top_k=1).ids.dtype == np.int64
    assert client.similarity([1, 0], numbered["v"], top_k=2).ids.tolist() == [BIG, None]


def test_columns_go_where_tensors_do(client, docs):
    acme = {"tenant": "acme"}
    groups = client.reduce_by_key(docs["year"], docs["tenant"], ["min", "argmax"])
    assert (groups.keys.tolist(), groups.ids["argmax"].tolist()) == (["acme"], ["b"])
    assert groups.to_pandas().loc["acme", "min"] == 2019
    pairs = client.reduce_by_key(docs["v"], [docs["tenant"], docs["year"]], "argmax")
    assert pairs.keys.tolist() == [("acme", 2019), ("acme", 2021)]
    assert pairs.ids.tolist() == [["a", "a"], ["b", "b"]]
    assert client.argmax(docs["year"], 3, where=acme).ids.tolist() == ["b", "a", None]
    assert client.reduce(docs["v"], axis=0, weights=docs["year"], where=acme).values.tolist() == [
        2019,
        2021,
    ]
    assert client.normalize(docs["v"], where={"id": "c"}).norms.tolist() == [5]
    assert client.cluster(docs["v"], num_clusters=2, where=acme).ids.tolist() == ["a", "b"]
    assert client.score_features(docs["v"], [[0]], [[1]], where=acme).errors.tolist() == [1]
    assert_array_equal(client.get(client.put("copy", docs["v"])), DOCS["v"])
    assert_array_equal(client.get(docs["v"]), DOCS["v"])

    times = client.reduce(docs["seen"], ["mean", "count"]).aggregates
    assert (times["mean"].tolist(), times["count"].tolist()) == ([NOON], [3])
    with client.stream() as stream:
        latest = stream.argmax(docs["seen"], 3, where=acme).result()
    assert latest.values.tolist() == [DOCS["seen"][1], NOON, None]

    with pytest.raises(ValueError, match="where picks rows of a table"):
        client.reduce([1], where=acme)
    with pytest.raises(TypeError, match="a table has delete and drop"):
        client.delete(docs["v"])


def test_a_write_of_many_blocks_is_one_write(small):
    table, vectors = small.table("t"), np.ones((3000, 50), np.float32)
    rows = {"id": range(3000), "v": vectors, "text": [None, "é" * 100] * 1500}
    before = table.upsert(rows, dtype="bfloat16")
    assert plain(table.get()) == rows | {"id": [*range(3000)], "v": vectors.tolist()}
    vectors[-1] = 1e30
    with pytest.raises(ValueError, match="float16 cannot hold"):
        small.table("other").upsert(rows, dtype={"v": "float16"})
    assert small.tables() == [before]


def test_a_write_whose_reply_is_lost_applies_once(client, docs):
    with Relay(client.address) as relay, vecreduce.Client(relay.address) as flaky:
        table = flaky.table("docs")
        relay.lose_next("Upsert", lambda: docs.update({"id": "e", "year": 2}))
        table.upsert({"id": "e", "year": 1})
        relay.lose_next("DeleteRows", lambda: docs.upsert({"id": "a", "year": 3}))
        assert table.delete("a") == 1
        assert relay.lost == 2
    assert docs.get(["e", "a"])["year"].tolist() == [2, 3]


def test_asyncio(client):
    async def main():
        async with vecreduce.AsyncClient(client.address) as awaited:
            table = awaited.table("t")
            await table.upsert(DOCS)
            await table.update({"id": "a", "year": 1})
            assert await table.delete(where={"year": 1}) == 1
            assert (await table.count(), (await table.info()).rows) == (3, 3)
            assert (await table.get("b"))["year"].tolist() == [2021]
            assert (await awaited.similarity([1, 0], table["v"], top_k=1)).ids.tolist() == ["d"]
            await table.drop()
            assert await awaited.tables() == []

    asyncio.run(main())


def test_a_delete_may_negate_what_matches_nothing(docs):
    everything = {"$or": [{"year": 0}, {"$and": [{"$not": {"$or": []}}]}]}
    assert docs.delete(where={"tenant": "acme", **everything}) == 2


def test_an_empty_batch_of_records_changes_nothing(docs):
    assert docs.upsert(pd.DataFrame([])).rows == docs.update(pd.DataFrame([])).rows == 4


@pytest.mark.parametrize("wrap", [pd.DataFrame, lambda rows: pa.table(pd.DataFrame(rows))])
def test_periods_are_not_stored_as_their_ordinals(client, wrap):
    months = pd.period_range("2024-01", periods=2, freq="M")
    with pytest.raises(TypeError, match="'month' has periods"):
        client.table("t").upsert(wrap({"id": [1, 2], "month": months}))


def test_slips_get_errors_in_the_callers_terms(client, docs):
    with pytest.raises(ValueError, match="width 1 for id 8,"):
        client.table("t").upsert({"id": [7, 8], "v": [[1, 2], [3]]})
    with pytest.raises(TypeError, match=r"flat list, but has shape \(2, 1\)"):
        docs.get(np.array([[1], [2]]))
    for option in ("columns", "group_by"):
        with pytest.raises(TypeError, match=f"{option} names a column by text"):
            client.similarity([1, 0], docs["v"], top_k=1, **{option: docs["tenant"]})
    with pytest.raises(vecreduce.InvalidArgumentError, match="tenat"):
        docs.count({"$or": [{}, {"tenat": "acme"}]})
    where = {"year": 1}
    for _ in range(39):
        where = {"$not": where, "year": 1}
    with pytest.raises(ValueError, match="nested too deeply"):
        docs.count(where)


def test_a_search_says_what_is_wrong_with_its_column(client, docs):
    with pytest.raises(vecreduce.InvalidArgumentError, match='"v", whose vectors have the width 2'):
        client.similarity([1, 0, 0], docs["v"], top_k=1)
    table = client.table("t")
    table.upsert({"id": [], "v": []})
    with pytest.raises(vecreduce.InvalidArgumentError, match="never had a value"):
        client.similarity([1, 0], table["v"], top_k=1)
    table.upsert({"id": [], "v": np.empty((0, 2), np.float32)})
    assert client.similarity([1, 0], table["v"], top_k=1).ids.tolist() == [None]
