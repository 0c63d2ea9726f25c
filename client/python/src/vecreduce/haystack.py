"""A Haystack document store on a table, and its retriever. Install `vecreduce[haystack]`."""

import asyncio
import contextlib
import dataclasses
import os
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, TypeVar

from haystack import Document, component, default_from_dict, default_to_dict
from haystack.dataclasses import ByteStream, SparseEmbedding
from haystack.document_stores.errors import DuplicateDocumentError
from haystack.document_stores.types import DuplicatePolicy, FilterPolicy, apply_filter_policy
from haystack.errors import FilterError
from haystack.utils import Secret

from vecreduce._channel import Tls
from vecreduce._client import Client
from vecreduce._conditions import Where
from vecreduce._connection import DEFAULT_ADDRESS
from vecreduce._documents import Documents, Metric, Record
from vecreduce._errors import AlreadyExistsError, NotFoundError
from vecreduce._metadata import ID, TEXT, as_time

__all__ = ["VecreduceDocumentStore", "VecreduceEmbeddingRetriever"]

P = ParamSpec("P")
R = TypeVar("R")
Filters = dict[str, Any] | None

_RANGES = {">": "$gt", ">=": "$gte", "<": "$lt", "<=": "$lte"}
_OPERATORS = {"==": "$eq", "!=": "$ne", "in": "$in", "not in": "$nin", **_RANGES}
_TOKEN = Secret.from_env_var("VECREDUCE_TOKEN", strict=False)


def _in_thread(
    method: Callable[Concatenate[Any, P], R],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]:
    async def awaited(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await asyncio.to_thread(method, self, *args, **kwargs)

    awaited.__wrapped__ = method  # type: ignore[attr-defined] # for its signature
    return awaited


class VecreduceDocumentStore:
    """Documents in a table, searched exactly.

    Args:
        address: The server's HOST:PORT.
        table: Made by the first write.
        metric: Higher scores are closer, so with "euclidean" a score is minus the distance.
        dtype: Of the stored embeddings: "float16", "float32" or "float64".
        filterable: The keys of meta that filters may name. By default, all.
        token: `to_dict` keeps the name of its environment variable, and never its value.
        tls: True, or a `vecreduce.Tls` or its fields as a dict.
        timeout: Seconds for each call.
    """

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        table: str = "haystack",
        metric: Metric = "cosine",
        dtype: str = "float32",
        filterable: list[str] | None = None,
        token: Secret | None = _TOKEN,
        tls: Tls | dict[str, str] | bool = False,
        timeout: float | None = None,
    ) -> None:
        if token is not None and not isinstance(token, Secret):
            raise TypeError('token must be a Secret, such as Secret.from_env_var("MY_TOKEN")')
        if isinstance(tls, Tls):
            tls = {name: os.fspath(value) for name, value in vars(tls).items() if value}
        self._settings = {
            "address": address,
            "table": table,
            "metric": metric,
            "dtype": dtype,
            "filterable": filterable,
            "token": token,
            "tls": tls,
            "timeout": timeout,
        }
        security = Tls(**tls) if isinstance(tls, dict) else tls
        secret = token.resolve_value() if token else None
        client = Client(address, token=secret, tls=security, timeout=timeout)
        self._documents = Documents(client, table, metric, dtype, filterable)

    def to_dict(self) -> dict[str, Any]:
        return default_to_dict(self, **self._settings)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "VecreduceDocumentStore":
        return default_from_dict(cls, data)

    def count_documents(self) -> int:
        return self._documents.count()

    def count_documents_by_filter(self, filters: dict[str, Any]) -> int:
        return self._documents.count(_where(filters))

    def filter_documents(self, filters: Filters = None) -> list[Document]:
        """Those that match, in the order in which they were last written."""
        return list(map(_document, self._documents.read(None, _where(filters), embeddings=True)))

    def write_documents(
        self, documents: list[Document], policy: DuplicatePolicy = DuplicatePolicy.NONE
    ) -> int:
        """Writes all or none, and says how many were not skipped. NONE means FAIL."""
        if not isinstance(documents, list) or not all(isinstance(d, Document) for d in documents):
            raise ValueError("documents must be a list of Document")
        records = list(map(_record, documents))
        if policy == DuplicatePolicy.OVERWRITE:
            self._documents.write(records)
            return len(records)
        firsts: dict[str, Record] = {}
        for record in records:
            if (
                firsts.setdefault(record.id, record) is not record
                and policy != DuplicatePolicy.SKIP
            ):
                raise DuplicateDocumentError(f"the id {record.id!r} comes twice")
        while True:
            present = (
                self._documents.present(list(firsts)) if policy == DuplicatePolicy.SKIP else ()
            )
            new = [record for record in firsts.values() if record.id not in present]
            try:
                self._documents.write(new, only_new=True)
            except AlreadyExistsError as error:  # with SKIP, another writer came between
                if policy != DuplicatePolicy.SKIP:
                    raise DuplicateDocumentError(error.message) from error
            else:
                return len(new)

    def update_by_filter(self, filters: dict[str, Any], meta: dict[str, Any]) -> int:
        """Adds `meta` to the documents that match, by reading them and writing them again."""
        found = self._documents.read(None, _where(filters), embeddings=True)
        self._documents.write([dataclasses.replace(r, metadata=r.metadata | meta) for r in found])
        return len(found)

    def delete_documents(self, document_ids: list[str]) -> None:
        self._documents.delete(document_ids)

    def delete_by_filter(self, filters: dict[str, Any]) -> int:
        if not filters:
            raise FilterError("the filter is empty; delete_all_documents deletes all")
        return self._documents.delete(None, _where(filters))

    def delete_all_documents(self, recreate_index: bool = False) -> None:
        """With `recreate_index`, drops the table, so that embeddings may have another length."""
        table = self._documents.table
        with contextlib.suppress(NotFoundError):
            table.drop() if recreate_index else table.delete(where={"id": {"$exists": True}})

    def embedding_retrieval(
        self,
        query_embedding: list[float],
        filters: Filters = None,
        top_k: int = 10,
        return_embedding: bool = False,
    ) -> list[Document]:
        documents, where = self._documents, _where(filters)
        found = documents.search(query_embedding, top_k, where, embeddings=return_embedding)
        sign = -1 if documents.metric == "euclidean" else 1
        return [dataclasses.replace(_document(each), score=sign * each.score) for each in found]

    count_documents_async = _in_thread(count_documents)
    count_documents_by_filter_async = _in_thread(count_documents_by_filter)
    filter_documents_async = _in_thread(filter_documents)
    write_documents_async = _in_thread(write_documents)
    update_by_filter_async = _in_thread(update_by_filter)
    delete_documents_async = _in_thread(delete_documents)
    delete_by_filter_async = _in_thread(delete_by_filter)
    delete_all_documents_async = _in_thread(delete_all_documents)


@component
class VecreduceEmbeddingRetriever:
    """Finds the `top_k` documents closest to an embedding, among those that match `filters`."""

    def __init__(
        self,
        document_store: VecreduceDocumentStore,
        filters: Filters = None,
        top_k: int = 10,
        return_embedding: bool = False,
        filter_policy: FilterPolicy | str = FilterPolicy.REPLACE,
    ) -> None:
        if not isinstance(document_store, VecreduceDocumentStore):
            raise TypeError("document_store must be a VecreduceDocumentStore")
        self.document_store = document_store
        self.filters = filters
        self.top_k = top_k
        self.return_embedding = return_embedding
        self.filter_policy = FilterPolicy.from_str(str(filter_policy))

    def to_dict(self) -> dict[str, Any]:
        return default_to_dict(
            self,
            document_store=self.document_store,
            filters=self.filters,
            top_k=self.top_k,
            return_embedding=self.return_embedding,
            filter_policy=self.filter_policy.value,
        )

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "VecreduceEmbeddingRetriever":
        settings = dict(data["init_parameters"])
        settings["document_store"] = VecreduceDocumentStore.from_dict(settings["document_store"])
        return default_from_dict(cls, {**data, "init_parameters": settings})

    @component.output_types(documents=list[Document])
    def run(
        self, query_embedding: list[float], filters: Filters = None, top_k: int | None = None
    ) -> dict[str, list[Document]]:
        filters = apply_filter_policy(self.filter_policy, self.filters, filters)
        top_k = self.top_k if top_k is None else top_k
        search = self.document_store.embedding_retrieval
        return {"documents": search(query_embedding, filters, top_k, self.return_embedding)}

    @component.output_types(documents=list[Document])
    async def run_async(
        self, query_embedding: list[float], filters: Filters = None, top_k: int | None = None
    ) -> dict[str, list[Document]]:
        return await asyncio.to_thread(self.run, query_embedding, filters, top_k)


def _record(document: Document) -> Record:
    extra: dict[str, Any] = {}
    if (blob := document.blob) is not None:
        extra["blob"] = {"data": blob.data, "meta": blob.meta, "mime_type": blob.mime_type}
    if document.sparse_embedding is not None:
        extra["sparse_embedding"] = document.sparse_embedding.to_dict()
    if document.score is not None:
        extra["score"] = document.score
    return Record(str(document.id), document.content, document.meta, document.embedding, extra)


def _document(record: Record) -> Document:
    blob, sparse = record.extra.get("blob"), record.extra.get("sparse_embedding")
    return Document(
        id=record.id,
        content=record.text,
        meta=record.metadata,
        embedding=None if record.embedding is None else list(record.embedding),
        blob=blob and ByteStream(**blob),
        sparse_embedding=sparse and SparseEmbedding.from_dict(sparse),
        score=record.extra.get("score"),
    )


def _where(filters: Filters) -> Where:
    return _condition(filters) if filters else None


def _condition(filters: dict[str, Any]) -> dict[str, Any]:
    for key in ("operator", "value" if "field" in filters else "conditions"):
        if key not in filters:
            raise FilterError(f"{key!r} is missing from {filters}")
    operator = filters["operator"]
    if operator not in (known := _OPERATORS if "field" in filters else ("AND", "OR", "NOT")):
        raise FilterError(f"the operator is {operator!r}; choose one of {', '.join(known)}")
    if "field" not in filters:
        members = [_condition(member) for member in filters["conditions"]]
        joined = {"$or" if operator == "OR" else "$and": members}
        return {"$not": joined} if operator == "NOT" else joined

    field, value = filters["field"], filters["value"]
    key = field.removeprefix("meta.")
    if field in ("blob", "embedding", "meta", "score", "sparse_embedding") or key.startswith("$"):
        raise FilterError(f"filters can name id, content and the keys of meta, but not {field!r}")
    if operator in ("in", "not in") and not isinstance(value, list):
        raise FilterError(f"{operator!r} takes a list, not {value!r:.60}")
    if operator in _RANGES and value is None:
        return {"$or": []}
    if operator in _RANGES and isinstance(value, str | list) and as_time(value) is None:
        raise FilterError(f"{operator!r} takes a number or an ISO 8601 date, not {value!r:.60}")
    return {{"id": ID, "content": TEXT}.get(field, key): {_OPERATORS[operator]: value}}
