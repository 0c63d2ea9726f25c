"""Client for vecreduce, a gRPC service for vector reductions and exact search.

>>> client = vecreduce.Client("127.0.0.1:50051")
>>> docs = client.put("docs", embeddings)
>>> client.similarity(query, docs, top_k=10).indices
"""

from vecreduce._async_client import AsyncClient, AsyncStream
from vecreduce._channel import Tls
from vecreduce._client import Client, Stream
from vecreduce._connection import Retry
from vecreduce._errors import (
    AbortedError,
    AlreadyExistsError,
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
)
from vecreduce._results import (
    ArgMaxResult,
    ClusterResult,
    Info,
    NormalizeResult,
    ReduceByKeyResult,
    ReduceResult,
    ScoreFeaturesResult,
    SimilarityResult,
)
from vecreduce._tensors import Resident

__version__ = "0.2.0"

__all__ = [
    "AbortedError",
    "AlreadyExistsError",
    "ArgMaxResult",
    "AsyncClient",
    "AsyncStream",
    "Client",
    "ClusterResult",
    "DeadlineExceededError",
    "Error",
    "FailedPreconditionError",
    "Info",
    "InvalidArgumentError",
    "NormalizeResult",
    "NotFoundError",
    "OutOfRangeError",
    "PermissionDeniedError",
    "ReduceByKeyResult",
    "ReduceResult",
    "Resident",
    "ResourceExhaustedError",
    "Retry",
    "ScoreFeaturesResult",
    "SimilarityResult",
    "Stream",
    "Tls",
    "UnauthenticatedError",
    "UnavailableError",
]
