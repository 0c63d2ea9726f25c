"""Client for vecreduce, a gRPC service for vector reductions and exact search.

>>> client = vecreduce.Client("127.0.0.1:50051")
>>> docs = client.table("docs")
>>> docs.upsert({"id": ids, "embedding": embeddings, "year": years})
>>> client.similarity(query, docs["embedding"], top_k=10, where={"year": {"$gte": 2020}}).ids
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
from vecreduce._local import local
from vecreduce._results import (
    ArgMaxResult,
    ClusterResult,
    ColumnInfo,
    Info,
    NormalizeResult,
    ReduceByKeyResult,
    ReduceResult,
    Rows,
    ScoreFeaturesResult,
    SimilarityResult,
    TableInfo,
)
from vecreduce._table import AsyncTable, Table
from vecreduce._tensors import Column, Resident

__version__ = "0.2.0"

__all__ = [
    "AbortedError",
    "AlreadyExistsError",
    "ArgMaxResult",
    "AsyncClient",
    "AsyncStream",
    "AsyncTable",
    "Client",
    "ClusterResult",
    "Column",
    "ColumnInfo",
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
    "Rows",
    "ScoreFeaturesResult",
    "SimilarityResult",
    "Stream",
    "Table",
    "TableInfo",
    "Tls",
    "UnauthenticatedError",
    "UnavailableError",
    "local",
]
