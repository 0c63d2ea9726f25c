"""Documents in a table: what the LangChain and Haystack adapters share."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from vecreduce import _metadata
from vecreduce._client import Client, check_client
from vecreduce._conditions import Where, is_blank
from vecreduce._errors import NotFoundError, ResourceExhaustedError

T = TypeVar("T")
Metric: TypeAlias = Literal["cosine", "dot", "euclidean"]


@dataclasses.dataclass
class Record:
    id: str
    text: str | None
    metadata: dict[Any, Any]
    embedding: Sequence[float] | None = None
    # A framework's further fields, which are only kept.
    extra: dict[str, Any] = dataclasses.field(default_factory=dict)
    # In the results of a search.
    score: float = 0.0


class Documents:
    """A table that does not exist yet holds no documents. Each `where` is about metadata."""

    def __init__(
        self,
        client: Client,
        table: str,
        metric: Metric,
        dtype: str,
        filterable: Collection[str] | None,
    ) -> None:
        if metric not in ("cosine", "dot", "euclidean"):
            raise ValueError(f"metric is {metric!r}; choose cosine, dot or euclidean")
        check_client(client)
        if isinstance(filterable, str):
            raise TypeError(f"filterable is a list of keys; write [{filterable!r}]")
        self.table = client.table(table)
        self.metric = metric
        self._client = client
        self._dtype = dtype
        self._filterable = filterable

    def write(self, records: Sequence[Record], *, only_new: bool = False) -> None:
        """Wholly or not at all."""
        rows = []
        for record in records:
            row = dict(_metadata.cells(record.metadata, self._filterable))
            row.update(id=record.id, text=record.text, metadata=_metadata.dump(record.metadata))
            if record.extra:
                row["extra"] = _metadata.dump(record.extra)
            if record.embedding is not None and len(record.embedding):
                row["embedding"] = np.asarray(record.embedding, np.float64)
            rows.append(row)
        if rows:
            self.table.upsert(rows, dtype=self._dtype, only_new=only_new)

    def read(
        self, ids: Sequence[str] | None = None, where: Where = None, *, embeddings: bool = False
    ) -> list[Record]:
        def get(columns: Collection[str], where: Where) -> list[Record]:
            rows = self.table.get(ids, where=where, columns=_returned(columns, embeddings))
            return _records(rows["id"], rows)

        return self._matching(where, get, [])

    def search(
        self, query: Sequence[float], k: int, where: Where = None, *, embeddings: bool = False
    ) -> list[Record]:
        """The k closest of the documents that match and have an embedding, closest first."""

        def closest(columns: Collection[str], where: Where) -> list[Record]:
            if "embedding" not in columns or k == 0:
                return []
            found = self._client.similarity(
                np.asarray(query, np.float64 if self._dtype == "float64" else np.float32),
                self.table["embedding"],
                self.metric,
                top_k=k,
                where=where,
                columns=_returned(columns, embeddings),
            )
            records = _records(found.ids[np.not_equal(found.ids, None)], found.columns)  # type: ignore[call-overload]
            for record, score in zip(records, found.scores.tolist(), strict=False):
                record.score = score
            return records

        try:
            return self._matching(where, closest, [])
        except ResourceExhaustedError:  # a huge k is how these frameworks' users ask for all
            if (matches := self.count(where)) >= k:
                raise
            return self.search(query, matches, where, embeddings=embeddings)

    def count(self, where: Where = None) -> int:
        return self._matching(where, lambda _, where: self.table.count(where), 0)

    def present(self, ids: Sequence[str]) -> set[str]:
        with contextlib.suppress(NotFoundError):
            return set(self.table.get(ids, columns=[])["id"])
        return set()

    def delete(self, ids: Sequence[str] | None = None, where: Where = None) -> int:
        """Deletes those that have one of `ids` and match `where`, and says how many there were."""
        if where:  # a delete cannot be made again, so it is held to what a read has found

            def doomed(_: Collection[str], where: Where) -> tuple[Any, Where]:
                if is_blank(where or {}):
                    raise ValueError("the filter has no condition, and so would delete all")
                return self.table.get(ids, where=where, columns=[])["id"], where

            nothing: tuple[Any, Where] = [], None
            ids, where = self._matching(where, doomed, nothing)
            # A key that no document has may leave nothing to test, which Table.delete refuses.
            where = {"$and": [where or {}, {"id": {"$exists": True}}]}
        with contextlib.suppress(NotFoundError):
            return self.table.delete(ids, where=where)
        return 0

    def _matching(self, where: Where, read: Callable[[Collection[str], Where], T], nothing: T) -> T:
        """Calls `read` with the table's columns, and `where` in terms of them.

        A key that has no column counts as missing from every document. So if a column has come
        meanwhile, the result may hold a document that does not match, and it is read again.
        """
        columns = self._columns()
        while True:
            translated = _metadata.Translator(columns, self._filterable).where(where or {})
            if not columns:
                return nothing
            result, before = read(columns, translated), columns
            if not where or (columns := self._columns()) == before:
                return result

    def _columns(self) -> set[str]:
        with contextlib.suppress(NotFoundError):
            return set(self.table.info().columns)
        return set()


def _returned(columns: Collection[str], embeddings: bool) -> list[str]:
    wanted = ["text", "metadata", "extra"] + ["embedding"] * embeddings
    return [name for name in wanted if name in columns]


def _records(ids: Any, columns: Mapping[str, Any]) -> list[Record]:
    records = []
    for row, row_id in enumerate(ids):
        cell = {name: values[row] for name, values in columns.items()}
        record = Record(str(row_id), cell.get("text"), _metadata.load(cell.get("metadata") or "{}"))
        record.extra = _metadata.load(cell.get("extra") or "{}")
        if "embedding" in cell and not np.isnan(cell["embedding"]).all():
            record.embedding = cell["embedding"].tolist()
        records.append(record)
    return records
