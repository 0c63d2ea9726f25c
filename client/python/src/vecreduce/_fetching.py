"""Splits a call whose rows the server cannot cut: a table's column, or a view with a new shape.

Those rows are downloaded once, and sent back a piece at a time. A corpus stays where it is.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from vecreduce import _columns
from vecreduce._arrays import DTYPES, Array
from vecreduce._inputs import Local
from vecreduce._splitting import Split
from vecreduce._tensors import Column, Operand, Resident, encode
from vecreduce.v1 import reduction_pb2 as pb
from vecreduce.v1 import table_pb2, tensor_pb2

if TYPE_CHECKING:
    from vecreduce._plan import Steps


def get_request(tensor: Resident) -> tensor_pb2.GetRequest:
    version = tensor.version if tensor._pinned else None
    request = tensor_pb2.GetRequest(name=tensor.name, raw=True, version=version)
    if tensor._rows is not None:
        encode(tensor._rows, request.take)
    return request


def blocks_of(tensor: Resident, replies: Iterable[tensor_pb2.GetResponse]) -> Iterator[Array]:
    """At least one block of the view's rows, in the stored dtype."""
    blocks = (np.ndarray(tuple(r.rows.shape), DTYPES[r.rows.dtype], r.rows.data) for r in replies)
    if tensor._reshaped:
        elements = np.concatenate([block.ravel() for block in blocks])
        yield elements.reshape(tensor._known_shape(), order="F" if tensor._column_major else "C")
    else:
        yield from blocks


def with_tables_pinned(tensors: Mapping[str, Operand]) -> Steps[Mapping[str, Operand]]:
    if not (columns := {f: t for f, t in tensors.items() if isinstance(t, Column)}):
        return tensors
    reply = yield (
        "ListTables",
        table_pb2.ListTablesRequest(names={c.table for c in columns.values()}),
    )
    versions = {table.name: table.version for table in reply.tables}
    return dict(tensors) | {
        field: dataclasses.replace(column, _version=versions.get(column.table, 0))
        for field, column in columns.items()
    }


def split_fetched(
    split: Callable[[Any, Mapping[str, Operand]], Split | None],
    request: Any,
    pinned: Mapping[str, Operand],
) -> Steps[Split | None]:
    fields = [f for f in _cut_fields(request, pinned) if f in pinned and _is_uncuttable(pinned[f])]
    held, fetched, query_ids = dict(pinned), dict[str, Operand](), None
    piece = type(request)()
    piece.CopyFrom(request)
    for field in fields:
        if isinstance(view := pinned[field], Resident):
            replies = yield "Get", get_request(view)
            fetched[field] = Local(np.concatenate(list(blocks_of(view, replies))))
    downloaded = {t.table for field in fields if isinstance(t := pinned[field], Column)}
    for table in downloaded:
        own = {f: t for f, t in pinned.items() if isinstance(t, Column) and t.table == table}
        names = {field: own[field].name for field in fields if field in own}
        wanted = table_pb2.GetRowsRequest(table=table, columns=set(names.values()), raw=True)
        corpus = pinned.get("corpus")
        if not isinstance(corpus, Column) or corpus.table == table:
            wanted.where.CopyFrom(request.where)
        for column in own.values():
            wanted.where.all.of.add(column=column.name, exists=True)
        replies = yield "GetRows", wanted
        for field, name in names.items():
            fetched[field] = Local(_columns.of_replies(replies, name).data)
        if "queries" in names:
            query_ids = _columns.to_array(_columns.of_replies(replies, "id"))
        # Its columns that stay on the server must stand for the very rows that were downloaded.
        held |= {f: dataclasses.replace(t, _version=replies[0].version) for f, t in own.items()}
        if own.keys() - names.keys():
            piece.where.CopyFrom(wanted.where)
    # A version that nobody asks for does not outlast a long download.
    others = {f: t for f, t in held.items() if isinstance(t, Column) and t.table not in downloaded}
    held |= yield from with_tables_pinned(others)
    if not (found := split(piece, held | fetched) if fetched else None):
        return None
    if "queries" in held and "corpus" not in held:
        found.tensors = {**found.tensors, "corpus": held["queries"]}
    if not any(isinstance(operand, Column) for operand in found.tensors.values()):
        piece.ClearField("where")
    found.query_ids = query_ids
    return found


def _is_uncuttable(operand: Operand) -> bool:
    return isinstance(operand, Column) or (isinstance(operand, Resident) and operand._reshaped)


def _cut_fields(request: Any, tensors: Mapping[str, Operand]) -> list[str]:
    """The inputs that pieces would cut, or none where the call cannot be made in pieces."""
    if isinstance(request, pb.SimilarityRequest):
        return ["queries", "candidates"] if request.pairs == pb.PAIRS_ALL else []
    if (
        isinstance(request, pb.ReduceByKeyRequest)
        or request.along.all
        or "along.offsets" in tensors
    ):
        return []
    gives_ids = isinstance(tensors["input"], Column) and not isinstance(
        request, pb.NormalizeRequest
    )
    across_rows = request.along.HasField("axis") and request.along.axis in (0, -2)
    return [] if gives_ids and across_rows else ["input", "weights"]
