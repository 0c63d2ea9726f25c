"""Exact nearest neighbours for scikit-learn. Install `vecreduce[sklearn]`."""

# ruff: noqa: N803, N806 (X is scikit-learn's name)

from __future__ import annotations

import numbers
import os
import threading
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn import neighbors
from sklearn.utils.validation import check_is_fitted, validate_data

from vecreduce._arrays import Array
from vecreduce._calls import Metric
from vecreduce._client import Client, check_client
from vecreduce._errors import ResourceExhaustedError, UnavailableError, is_too_large
from vecreduce._local import _LocalClient, local
from vecreduce._results import SimilarityResult
from vecreduce._splitting import PIECE_BYTES
from vecreduce._tensors import new_write_id

if TYPE_CHECKING:
    from typing import Self

__all__ = ["KNeighborsTransformer"]

_METRICS: dict[str, Metric] = {
    "minkowski": "euclidean",
    "euclidean": "euclidean",
    "l2": "euclidean",
    "sqeuclidean": "squared_euclidean",
    "cosine": "cosine",
}
# How long the server keeps samples whose process was killed during a search.
_ORPHAN_SECONDS = 600

_private_servers: dict[int, Client] = {}  # by process, since a fork's child needs its own
_starting = threading.Lock()


class KNeighborsTransformer(neighbors.KNeighborsTransformer):  # type: ignore[misc]
    """Transforms samples into a sparse graph of their nearest neighbours, as scikit-learn's does.

    The fitted samples stay in this process. The server has them only during a search.

    Args:
        mode: "distance", which gives each sample one neighbour more, or "connectivity".
        n_neighbors: Neighbours for each sample.
        metric: "minkowski" with p=2, "euclidean", "l2", "sqeuclidean" or "cosine".
        algorithm, leaf_size, n_jobs: Ignored. They only tune scikit-learn's own search.
        client: By default, one private server is started for the process. A clone shares the
            client. A pickle holds its address but no token, which then comes from VECREDUCE_TOKEN.
    """

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        metric: str = "minkowski",
        p: float = 2,
        algorithm: str = "auto",
        leaf_size: int = 30,
        n_jobs: int | None = None,
        client: Client | None = None,
    ) -> None:
        self.mode = mode
        self.n_neighbors = n_neighbors
        self.metric = metric
        self.p = p
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.n_jobs = n_jobs
        self.client = client

    def fit(self, X: Any, y: Any = None) -> Self:
        """Keeps the samples among which neighbours are sought."""
        self._validate_params()
        self._server_metric()
        if self.client is not None:
            check_client(self.client)
        self._fit_X = validate_data(self, X, dtype=[np.float64, np.float32], order="C")
        self.n_samples_fit_ = self._n_features_out = len(self._fit_X)
        self.effective_metric_ = "euclidean" if self.metric == "minkowski" else self.metric
        self.effective_metric_params_: dict[str, Any] = {}
        return self

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> tuple[Array, Array] | Array:
        """Distances and indices, nearest first. Without X, of each fitted sample to the others."""
        check_is_fitted(self)
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        if not isinstance(k, numbers.Integral):
            raise TypeError(f"n_neighbors is {k!r}; it must be an integer")
        if not 0 < k <= (most := self.n_samples_fit_ - (X is None)):
            raise ValueError(
                f"Expected 0 < n_neighbors <= {most}, but n_neighbors = {k}, "
                f"n_samples_fit = {self.n_samples_fit_}"
            )
        samples = self._fit_X
        if X is not None:
            X = validate_data(self, X, dtype=[np.float64, np.float32], order="C", reset=False)
            wider = np.result_type(X, samples)
            X, samples = X.astype(wider, copy=False), samples.astype(wider, copy=False)
        try:
            found = _search(self.client or _private(), X, samples, self._server_metric(), int(k))
        except UnavailableError:
            if self.client is None:  # so that the next call starts another
                _private_servers.pop(os.getpid(), None)
            raise
        indices: Array = found.indices.astype(np.intp)
        distances = found.scores.astype(np.float64)
        if self.metric == "cosine":
            distances = np.clip(1 - distances, 0, 2)
        return (distances, indices) if return_distance else indices

    def _server_metric(self) -> Metric:
        if self.metric not in _METRICS or (self.metric == "minkowski" and self.p != 2):
            raise ValueError(
                f"metric is {self.metric!r} with p={self.p}; choose one of {', '.join(_METRICS)}, "
                "and leave p at 2"
            )
        return _METRICS[self.metric]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = False
        return tags

    def __getstate__(self) -> dict[str, Any]:
        private = isinstance(self.client, _LocalClient)  # whose server a pickle may outlive
        return {**super().__getstate__(), "client": None if private else self.client}


def _private() -> Client:
    with _starting:
        if os.getpid() not in _private_servers:
            _private_servers[os.getpid()] = local()
        return _private_servers[os.getpid()]


def _search(
    client: Client, queries: Array | None, samples: Array, metric: Metric, k: int
) -> SimilarityResult:
    """Few samples travel with the call, which needs no right to write. More are uploaded once."""

    def among(corpus: Any) -> SimilarityResult:
        if queries is None:
            return client.similarity(corpus, metric=metric, top_k=k)
        return client.similarity(queries, corpus, metric, top_k=k)

    try:
        if samples.nbytes <= PIECE_BYTES:
            return among(samples)
    except ResourceExhaustedError as error:
        if not is_too_large(error):
            raise
    corpus = client.put(f"sklearn-{new_write_id()}", samples, ttl=_ORPHAN_SECONDS)
    try:
        return among(corpus)
    finally:
        client.delete(corpus)
