"""What all computing calls share: `where`, `store`, splitting, and reading the reply."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

from vecreduce import _columns
from vecreduce._conditions import Where, set_where
from vecreduce._connection import Connection, Metadata
from vecreduce._group_splitting import between_groups
from vecreduce._labels import Match
from vecreduce._plan import Call
from vecreduce._splitting import between_queries, between_vectors, is_search
from vecreduce._tensors import (
    Column,
    Operand,
    Seconds,
    decode,
    encode_duration,
    new_write_id,
)
from vecreduce.v1 import reduction_pb2 as pb
from vecreduce.v1 import table_pb2, tensor_pb2

R = TypeVar("R")

Store: TypeAlias = Mapping[str, str] | None

_SPLITS = {
    "Normalize": between_vectors,
    "Reduce": between_vectors,
    "ReduceByKey": between_groups,
    "ArgMax": between_vectors,
    "Similarity": between_queries,
}


def computing_call(
    result: type[R],
    request: Any,
    tensors: Mapping[str, Operand],
    matches: Sequence[Match],
    where: Where,
    store: Store,
    ttl: Seconds | None,
    timeout: float | None,
    metadata: Metadata,
) -> Call[R]:
    request.output.raw = True
    set_where(request, where)
    if request.HasField("where") and not any(isinstance(t, Column) for t in tensors.values()):
        raise ValueError('where picks rows of a table, so it needs an input such as table["year"]')
    if store:
        if not isinstance(store, Mapping):
            example = {next(iter(result.__annotations__)): store}
            raise TypeError(f"store maps fields of the result to names, as in {example}")
        request.output.store.update(store)
        request.output.write_id = new_write_id()
    if ttl is not None:
        encode_duration(ttl, request.output.ttl)

    def read(reply: Any, connection: Connection) -> R:
        fields: dict[str, Any] = dict.fromkeys(reply.DESCRIPTOR.fields_by_name)
        for field, value in reply.ListFields():
            fields[field.name] = _read_field(field.name, value, request, reply, connection)
        fields.pop("key_values", None)
        return result(**fields)

    method = result.__name__.removesuffix("Result")
    split = None if store else _SPLITS.get(method)  # each piece would replace what the last stored
    return Call(
        method,
        request,
        read,
        tensors,
        matches,
        split,
        writes=bool(store),
        timeout=timeout,
        metadata=metadata,
    )


def _read_field(name: str, value: Any, request: Any, reply: Any, connection: Connection) -> Any:
    if isinstance(value, tensor_pb2.Tensor):
        return decode(value, connection)
    if name == "aggregates":
        return {op: decode(value[op], connection) for op in value}
    if name == "key_values":
        return None
    shape = None
    if isinstance(reply, pb.ArgMaxResponse):
        shape = reply.indices.shape
    elif isinstance(reply, pb.SimilarityResponse) and name != "query_ids" and is_search(request):
        shape = reply.scores.shape
    if isinstance(value, table_pb2.Column):
        return _columns.read(value, shape)
    names = request.columns if name == "columns" else value
    return {key: _columns.read(value[key], shape) for key in names}
