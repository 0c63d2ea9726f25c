"""The document store, by Haystack's own tests, and its retriever beside Haystack's own."""

import dataclasses
import uuid

import numpy as np
import pytest

import vecreduce
from support import Server

pytest.importorskip("haystack")
from haystack import Document, Pipeline
from haystack.components.retrievers.in_memory import InMemoryEmbeddingRetriever
from haystack.dataclasses import ByteStream, SparseEmbedding
from haystack.document_stores.errors import DuplicateDocumentError
from haystack.document_stores.in_memory import InMemoryDocumentStore
from haystack.document_stores.types import DuplicatePolicy
from haystack.testing import document_store as blocking
from haystack.testing import document_store_async as awaited
from haystack.utils import Secret

from vecreduce.haystack import VecreduceDocumentStore, VecreduceEmbeddingRetriever


@pytest.fixture
def make(client):
    return lambda **options: VecreduceDocumentStore(client.address, **options)


class TestStandard(
    blocking.DocumentStoreBaseExtendedTests,
    blocking.CountDocumentsByFilterTest,
    awaited.CountDocumentsAsyncTest,
    awaited.CountDocumentsByFilterAsyncTest,
    awaited.DeleteAllAsyncTest,
    awaited.DeleteByFilterAsyncTest,
    awaited.DeleteDocumentsAsyncTest,
    awaited.FilterDocumentsAsyncTest,
    awaited.UpdateByFilterAsyncTest,
    awaited.WriteDocumentsAsyncTest,
):
    @pytest.fixture
    def document_store(self, make):
        return make(dtype="float64")  # the tests compare embeddings exactly

    # Haystack leaves the default policy to each store.
    def test_write_documents(self, document_store):
        old, new = Document(content="old"), Document(content="new")
        assert document_store.write_documents([old]) == 1
        for documents in ([new, old], [new, new]):
            with pytest.raises(DuplicateDocumentError):
                document_store.write_documents(documents)
        assert document_store.filter_documents() == [old]
        assert document_store.write_documents([old, new, new], DuplicatePolicy.SKIP) == 1

    async def test_write_documents_async(self, document_store):
        assert await document_store.write_documents_async([Document(content="old")]) == 1
        with pytest.raises(DuplicateDocumentError):
            await document_store.write_documents_async([Document(content="old")])


def test_every_field_of_a_document_is_kept(make):
    documents = [
        Document(id="bare"),
        Document(content="", embedding=[0.5, 2], meta={"id": 1, "content": {"a": [None]}}, score=3),
        Document(
            blob=ByteStream(b"\0\xff", {"page": 1}, "image/png"),
            sparse_embedding=SparseEmbedding([3], [0.25]),
        ),
    ]
    store = make()
    store.write_documents(documents)
    assert store.filter_documents() == documents
    fields = [("id", "bare"), ("meta.id", 1), ("content", ""), ("meta.content.a", [None])]
    for (field, value), place in zip(fields, [0, 1, 1, 1], strict=True):
        found = store.filter_documents({"field": field, "operator": "==", "value": value})
        assert found == [documents[place]]


@pytest.mark.parametrize(("metric", "theirs"), [("cosine", "cosine"), ("dot", "dot_product")])
async def test_the_retriever_agrees_with_haystacks_own(make, rng, metric, theirs):
    vectors = rng.standard_normal((31, 8)).astype(np.float32).tolist()
    documents = [Document(embedding=vector, meta={"n": n}) for n, vector in enumerate(vectors[1:])]
    documents.append(Document(content="no embedding", meta={"n": 0}))
    stores = make(metric=metric), InMemoryDocumentStore(embedding_similarity_function=theirs)
    options = {
        "filters": {"field": "meta.n", "operator": "<", "value": 9},
        "return_embedding": True,
    }
    ours = VecreduceEmbeddingRetriever(stores[0], **options)
    assert ours.run(vectors[0]) == {"documents": []}
    for store in stores:
        store.write_documents(documents)
    for top_k in (3, 20):
        got = (await ours.run_async(vectors[0], top_k=top_k))["documents"]
        expected = InMemoryEmbeddingRetriever(stores[1], **options).run(vectors[0], top_k=top_k)
        scores = [pytest.approx(each.score, abs=1e-5) for each in expected["documents"]]
        assert [each.score for each in got] == scores
        for mine, other in zip(got, expected["documents"], strict=True):
            assert dataclasses.replace(mine, score=other.score) == other


def test_a_saved_pipeline_works_and_holds_no_token(tmp_path, monkeypatch):
    (tmp_path / "tokens").write_text("top-secret write\n")
    monkeypatch.setenv("VECREDUCE_TOKEN", "top-secret")
    with Server(f"--token_file={tmp_path}/tokens") as server:
        store = VecreduceDocumentStore(server.address, table="saved", metric="euclidean")
        store.write_documents([Document(id=str(n), embedding=[n, 0.0]) for n in (1, 4, 9)])
        pipeline = Pipeline()
        pipeline.add_component("find", VecreduceEmbeddingRetriever(store, top_k=2))
        saved = pipeline.dumps()
        assert "top-secret" not in saved
        loaded = Pipeline.loads(saved, allowed_modules=["vecreduce.haystack"])
        found = loaded.run({"find": {"query_embedding": [3.0, 0.0]}})["find"]["documents"]
        assert [(each.id, each.score) for each in found] == [("4", -1), ("1", -2)]

    with pytest.raises(ValueError, match="Cannot serialize"):
        VecreduceDocumentStore(token=Secret.from_token("top-secret")).to_dict()
    with pytest.raises(TypeError, match="must be a Secret"):
        VecreduceDocumentStore(token="top-secret")
    data = VecreduceDocumentStore(tls=vecreduce.Tls(server_name="search.test")).to_dict()
    assert VecreduceDocumentStore.from_dict(data).to_dict() == data


@pytest.mark.usefixtures("client")
def test_an_empty_embedding_is_none_and_gives_its_column_no_type(server):
    store = VecreduceDocumentStore(server.address)
    store.write_documents([Document(id="a", content="a", embedding=[])])
    store.write_documents([Document(id="b", content="b", embedding=[1.0, 0.0])])
    assert [document.id for document in store.embedding_retrieval([1.0, 0.0])] == ["b"]
    assert store.count_documents() == 2


def test_an_id_that_is_not_text_is_skipped_when_it_comes_again(make):
    store, document = make(), Document(id=uuid.UUID(int=5), content="a")
    assert [store.write_documents([document], DuplicatePolicy.SKIP) for _ in range(2)] == [1, 0]


def test_a_filter_without_conditions_deletes_nothing(make):
    store = make()
    store.write_documents([Document(content="a")])
    with pytest.raises(ValueError, match="no condition"):
        store.delete_by_filter({"operator": "AND", "conditions": []})
    assert store.count_documents() == 1
