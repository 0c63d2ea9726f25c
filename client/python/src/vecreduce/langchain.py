"""A LangChain vector store on a table. Install `vecreduce[langchain]`."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import VectorStore
from langchain_core.vectorstores.utils import maximal_marginal_relevance

from vecreduce._client import Client
from vecreduce._conditions import Where
from vecreduce._documents import Documents, Metric, Record

if TYPE_CHECKING:
    from typing import Self

__all__ = ["VecreduceVectorStore"]


class VecreduceVectorStore(VectorStore):
    """Exact search over documents. Each `filter` is a `where` condition on their metadata.

    Args:
        embedding: Turns texts into vectors.
        client: By default, one for 127.0.0.1:50051.
        table: Made by the first write.
        metric: Scores are similarities for "cosine" and "dot", and distances for "euclidean".
        dtype: Of the stored vectors: "float16", "float32" or "float64".
        filterable: The keys of metadata that filters may name. By default, all.
    """

    def __init__(
        self,
        embedding: Embeddings,
        *,
        client: Client | None = None,
        table: str = "langchain",
        metric: Metric = "cosine",
        dtype: str = "float32",
        filterable: Collection[str] | None = None,
    ) -> None:
        self._embedding = embedding
        self._documents = Documents(client or Client(), table, metric, dtype, filterable)

    @property
    def embeddings(self) -> Embeddings:
        return self._embedding

    @classmethod
    def from_texts(
        cls,
        texts: list[str],
        embedding: Embeddings,
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: list[str] | None = None,
        **kwargs: Any,
    ) -> Self:
        store = cls(embedding, **kwargs)
        store.add_texts(texts, metadatas, ids=ids)
        return store

    def add_texts(
        self,
        texts: Iterable[str],
        metadatas: list[dict[str, Any]] | None = None,
        *,
        ids: Sequence[str | None] | None = None,
        **kwargs: Any,
    ) -> list[str]:
        """Adds all or none, each in place of any document with its id."""
        if isinstance(texts, str):
            raise TypeError("texts is one string, whose letters would be added; pass [text]")
        texts = list(texts)
        for name, given in ("metadatas", metadatas), ("ids", ids):
            if given and len(given) != len(texts):
                raise ValueError(f"there are {len(texts)} texts, but {len(given)} {name}")
        names = [str(uuid.uuid4() if name is None else name) for name in ids or [None] * len(texts)]
        vectors = self._embedding.embed_documents(texts) if texts else []
        metadatas = [metadata or {} for metadata in metadatas or [{}] * len(texts)]
        rows = zip(names, texts, metadatas, vectors, strict=True)
        self._documents.write([Record(*row) for row in rows])
        return names

    def delete(self, ids: list[str] | None = None, filter: Where = None) -> bool:  # type: ignore[override]
        """Deletes the documents that have one of `ids` and match `filter`. One must be given."""
        if ids is None and not filter:
            raise ValueError("delete needs ids or a filter; client.table(NAME).drop() deletes all")
        self._documents.delete(None if ids is None else _names(ids), filter or None)
        return True

    def get_by_ids(self, ids: Sequence[str], /) -> list[Document]:
        return [_document(record) for record in self._documents.read(_names(ids))]

    # These take no other keywords, since a misspelt filter must not be passed over.

    def similarity_search(self, query: str, k: int = 4, filter: Where = None) -> list[Document]:  # type: ignore[override]
        return [document for document, _ in self.similarity_search_with_score(query, k, filter)]

    def similarity_search_by_vector(  # type: ignore[override]
        self, embedding: list[float], k: int = 4, filter: Where = None
    ) -> list[Document]:
        return [_document(record) for record in self._documents.search(embedding, k, filter)]

    def similarity_search_with_score(
        self, query: str, k: int = 4, filter: Where = None
    ) -> list[tuple[Document, float]]:
        found = self._documents.search(self._embedding.embed_query(query), k, filter)
        return [(_document(record), record.score) for record in found]

    def max_marginal_relevance_search(  # type: ignore[override]
        self,
        query: str,
        k: int = 4,
        fetch_k: int = 20,
        lambda_mult: float = 0.5,
        filter: Where = None,
    ) -> list[Document]:
        vector = self._embedding.embed_query(query)
        return self.max_marginal_relevance_search_by_vector(vector, k, fetch_k, lambda_mult, filter)

    def max_marginal_relevance_search_by_vector(  # type: ignore[override]
        self,
        embedding: list[float],
        k: int = 4,
        fetch_k: int = 20,
        lambda_mult: float = 0.5,
        filter: Where = None,
    ) -> list[Document]:
        found = self._documents.search(embedding, max(k, fetch_k), filter, embeddings=True)
        vectors = [list(record.embedding or ()) for record in found]
        picked = maximal_marginal_relevance(np.array(embedding), vectors, lambda_mult, k)
        return [_document(found[place]) for place in picked]

    def _select_relevance_score_fn(self) -> Callable[[float], float]:
        if self._documents.metric == "euclidean":
            return lambda distance: 1 / (1 + distance)
        return lambda similarity: min(max(similarity, 0.0), 1.0)


def _names(ids: Iterable[object]) -> list[str]:
    """As `add_texts` stored them."""
    return [ids] if isinstance(ids, str) else [str(name) for name in ids]


def _document(record: Record) -> Document:
    return Document(id=record.id, page_content=record.text or "", metadata=record.metadata)
