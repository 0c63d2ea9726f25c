"""vecreduce as a database of VectorDBBench."""

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from vectordb_bench.backend.clients.api import VectorDB
from vectordb_bench.backend.filter import Filter, FilterOp

import vecreduce

METRICS: dict[str, Any] = {"COSINE": "cosine", "IP": "dot", "L2": "squared_euclidean"}


class Vecreduce(VectorDB):  # type: ignore[misc]
    """`db_config` has the server's "address". Search is exact, so there is nothing to tune."""

    name = "vecreduce"
    supported_filter_types: ClassVar = [FilterOp.NonFilter, FilterOp.NumGE, FilterOp.StrEqual]

    def __init__(
        self,
        dim: int,
        db_config: dict[str, Any],
        db_case_config: Any,
        collection_name: str = "vectordbbench",
        drop_old: bool = False,
        **unused: Any,
    ) -> None:
        # A client that is pickled to another process connects anew.
        self._client = vecreduce.Client(db_config["address"])
        self._table = self._client.table(collection_name)
        self._metric = METRICS[db_case_config.metric_type]
        self._dim = dim
        self._where: dict[str, Any] | None = None
        if drop_old:
            with contextlib.suppress(vecreduce.NotFoundError):
                self._table.drop()

    @contextlib.contextmanager
    def init(self) -> Iterator[None]:
        self._client.get_info()
        yield

    def insert_embeddings(
        self,
        embeddings: list[list[float]],
        metadata: list[int],
        labels_data: list[str] | None = None,
        **unused: Any,
    ) -> tuple[int, Exception | None]:
        rows = {"id": metadata, "embedding": np.asarray(embeddings, np.float32)}
        try:
            self._table.upsert(rows if labels_data is None else {**rows, "label": labels_data})
        except vecreduce.Error as error:
            return 0, error
        return len(metadata), None

    def optimize(self, data_size: int | None = None) -> None:
        """The first search makes the table's sketch, so its time counts as loading."""
        self.search_embedding([1.0] * self._dim)

    def prepare_filter(self, filters: Filter) -> None:
        self._where = None
        if filters.type == FilterOp.NumGE:
            self._where = {"id": {"$gte": filters.int_value}}
        elif filters.type == FilterOp.StrEqual:
            self._where = {"label": filters.label_value}

    def search_embedding(self, query: list[float], k: int = 100, **unused: Any) -> list[int]:
        vector, corpus = np.asarray(query, np.float32), self._table["embedding"]
        found = self._client.similarity(vector, corpus, self._metric, top_k=k, where=self._where)
        return [each for each in found.ids.tolist() if each is not None]
