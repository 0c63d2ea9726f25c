"""The vector store, by LangChain's own tests, and what those leave out."""

import datetime
import decimal
import pathlib
import uuid

import numpy as np
import pandas as pd
import pytest

pytest.importorskip("langchain_tests")
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_tests.integration_tests.vectorstores import VectorStoreIntegrationTests

from vecreduce.langchain import VecreduceVectorStore

EMBEDDING = DeterministicFakeEmbedding(size=16)
TEXTS = [f"text {number}" for number in range(40)]


@pytest.fixture
def make(client):
    def store(texts=(), metadatas=None, **options):
        ids = list(texts)
        options |= {"client": client, "table": "langchain"}
        return VecreduceVectorStore.from_texts(texts, EMBEDDING, metadatas, ids=ids, **options)

    return store


def ids_of(documents):
    return [document.id for document in documents]


class TestStandard(VectorStoreIntegrationTests):
    @pytest.fixture
    def vectorstore(self, make):
        return make()


async def test_searches_agree_with_langchains_own_store(make):
    metadatas = [{"odd": number % 2 == 1} for number in range(len(TEXTS))]
    ours = make(TEXTS, metadatas)
    theirs = InMemoryVectorStore.from_texts(TEXTS, EMBEDDING, metadatas, ids=TEXTS)
    got, expected = (store.similarity_search_with_score("query", 50) for store in (ours, theirs))
    assert [each[0] for each in got] == [each[0] for each in expected]
    assert [each[1] for each in got] == pytest.approx([each[1] for each in expected], abs=1e-6)

    expected = theirs.max_marginal_relevance_search("query", 5, filter=lambda d: d.metadata["odd"])
    assert expected != ours.similarity_search("query", 5, {"odd": True})
    retriever = ours.as_retriever(
        search_type="mmr", search_kwargs={"k": 5, "filter": {"odd": True}}
    )
    assert retriever.invoke("query") == await retriever.ainvoke("query") == expected


@pytest.mark.parametrize("metric", ["cosine", "dot", "euclidean"])
def test_relevance_falls_from_one_to_no_less_than_zero(make, metric):
    store = make(TEXTS, metric=metric)
    scores = [score for _, score in store.similarity_search_with_relevance_scores("text 3", 40)]
    assert scores == sorted(scores, reverse=True)
    assert scores[0] == pytest.approx(1)
    assert 0 <= scores[-1] < 0.5


def test_metadata_comes_back_whole(make):
    metadata = {
        "id": 2**70,
        "text": "x\0é",
        "embedding": [1, 2.5, None, {"deep": (1, {2})}],
        "none": None,
        "$date": "not a date",
        "k" * 300: float("inf"),
        "\n": {1: "one", (2, 3): b"\xff"},
        "": [],
        "when": datetime.datetime(
            2024, 5, 6, tzinfo=datetime.timezone(datetime.timedelta(hours=2))
        ),
        "day": datetime.date(2024, 5, 6),
        "span": datetime.timedelta(days=-1, microseconds=3),
        "price": decimal.Decimal("0.10"),
        "key": uuid.UUID(int=5),
        "source": pathlib.Path("a/b.pdf"),
    }
    store = make(["a", "b"], [metadata, {"id": "text now", "score": np.float32(0.5)}])
    first, second = store.get_by_ids(["a", "b"])
    assert repr(first.metadata) == repr(metadata)
    assert second.metadata == {"id": "text now", "score": 0.5}
    for key in metadata.keys() - {"$date", "none"}:
        assert ids_of(store.similarity_search("a", filter={key: {"$eq": metadata[key]}})) == ["a"]
    with pytest.raises(TypeError, match="cannot hold a object"):
        store.add_texts(["c", "d"], [{}, {"handle": object()}])
    assert len(store.similarity_search("a")) == 2


def test_what_pandas_lacks_is_none(make):
    noon = pd.Timestamp("2024-05-06 12:00:00.000001999")
    store = make(["a", "b"], [{"at": pd.NaT, "n": [pd.NA]}, {"at": noon}])
    assert [each.metadata for each in store.get_by_ids(["a", "b"])] == [
        {"at": None, "n": [None]},
        {"at": datetime.datetime(2024, 5, 6, 12, microsecond=1)},
    ]
    assert ids_of(store.similarity_search("a", filter={"at": None})) == ["a"]


def test_text_that_only_resembles_a_time_is_text(make):
    runs = ["2024-01-15-10-05", "2024-01-15-15-00", "2024-01-15_10-05", "9999-12-31T23:59:59-05:00"]
    store = make(runs, [{"run": run} for run in runs])
    for run in runs:
        assert ids_of(store.similarity_search("a", filter={"run": run})) == [run]
    assert ids_of(store.similarity_search("a", filter={"run": {"$lt": runs[1]}})) == runs[:1]


FILTERED = {
    "a": {"year": 2019, "tags": ["news", 7], "author": {"name": "Ann"}, "big": 2**62},
    "b": {"year": 2020.5, "tags": [], "at": "2024-01-01T12:00:00+02:00", "big": 2**62 + 1},
    "c": {"year": "2021", "draft": True, "at": datetime.date(2024, 1, 2)},
    "d": {"year": None},
}


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({}, "abcd"),
        ({"year": 2019.0}, "a"),
        ({"year": {"$gte": 2019, "$lt": 2021}}, "ab"),
        ({"year": {"$gte": "2000"}}, "c"),
        ({"year": {"$ne": 2019}}, "bcd"),
        ({"year": {"$in": [2019, "2021"]}}, "ac"),
        ({"year": {"$nin": [2020.5, "2021"]}}, "ad"),
        ({"year": {"$in": []}}, ""),
        ({"year": None}, "d"),
        ({"year": {"$not": {"$gt": 2020}}}, "acd"),
        ({"big": 2**62 + 1}, "b"),
        ({"tags": {"$exists": True}}, "ab"),
        ({"tags": {"$contains": "news"}}, "a"),
        ({"tags": {"$contains": 7}}, "a"),
        ({"tags": {"$contains": "7"}}, ""),
        ({"author.name": "Ann"}, "a"),
        ({"at": "2024-01-01T10:00:00Z"}, "b"),
        ({"at": {"$gt": datetime.datetime(2024, 1, 1, 11)}}, "c"),
        ({"$or": [{"draft": True}, {"year": 2019}]}, "ac"),
        ({"$not": {"draft": True}, "year": {"$exists": True}}, "ab"),
        ({"unheard": 1}, ""),
        ({"unheard": {"$ne": 1}}, "abcd"),
        ({"$or": [{"unheard": {"$exists": False}}, {"year": 1}]}, "abcd"),
    ],
    ids=str,
)
def test_filters_pick_what_is_found_and_what_is_deleted(make, where, expected):
    store = make(list(FILTERED), list(FILTERED.values()))
    assert "".join(sorted(ids_of(store.similarity_search("a", 10, where)))) == expected
    if where:
        store.delete(filter=where)
        assert set(ids_of(store.get_by_ids(list(FILTERED)))) == set(FILTERED) - set(expected)


def test_a_mistake_is_refused_and_deletes_nothing(make):
    store = make(["a"], [{"year": 1, "note": "kept"}], filterable=["year"])
    with pytest.raises(TypeError, match="filters"):
        store.similarity_search("a", filters={"year": 2})
    with pytest.raises(ValueError, match=r"\$like"):
        store.similarity_search("a", filter={"year": {"$like": 2}})
    with pytest.raises(ValueError, match="not in filterable"):
        store.similarity_search("a", filter={"note": "kept"})
    with pytest.raises(ValueError, match="needs ids or a filter"):
        store.delete(filter={})
    for blank in {"$and": []}, {"$and": [{}]}:
        with pytest.raises(ValueError, match="no condition"):
            store.delete(filter=blank)
    store.delete([])
    store.delete(["a"], filter={"year": 2})
    assert store.get_by_ids(["a"])[0].metadata == {"year": 1, "note": "kept"}


def test_a_key_that_is_first_written_during_a_search_is_not_passed_over(make, client, monkeypatch):
    store, similarity = make(["a"]), client.similarity

    def after_a_write(*args, **options):
        store.add_texts(["b"], [{"secret": True}], ids=["b"])
        return similarity(*args, **options)

    monkeypatch.setattr(client, "similarity", after_a_write)
    assert ids_of(store.similarity_search("b", filter={"secret": {"$ne": True}})) == ["a"]


def test_ids_that_are_not_text_find_what_they_added(make):
    store, ids = make(), [7, uuid.UUID(int=1)]
    names = store.add_texts(["a", "b"], [None, {"n": 1}], ids=ids)
    assert ids_of(store.get_by_ids(ids)) == names
    store.delete(ids[:1])
    assert ids_of(store.get_by_ids(ids)) == names[1:]


def test_a_k_past_the_servers_limit_gives_all(make):
    store = make(TEXTS)
    assert store.similarity_search("query", 10**6) == store.similarity_search("query", len(TEXTS))


def test_common_slips_are_named(make):
    with pytest.raises(TypeError, match="one string"):
        make().add_texts("a text")
    with pytest.raises(TypeError, match="HOST:PORT"):
        VecreduceVectorStore(EMBEDDING, client="127.0.0.1:1")
