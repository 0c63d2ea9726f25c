"""One function for each call on a table. `Table` and `AsyncTable` turn these into their methods."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import grpc
import numpy as np
from numpy.typing import DTypeLike

from vecreduce import _columns, _wire
from vecreduce._arguments import filled
from vecreduce._arrays import DTYPES, convert, dtype_name, parse_dtype
from vecreduce._conditions import Where, set_where
from vecreduce._connection import Connection, Metadata
from vecreduce._errors import listed, make_error
from vecreduce._frames import as_columns, as_ids
from vecreduce._plan import Call, Writes
from vecreduce._results import ColumnInfo, Rows, TableInfo
from vecreduce._tensors import Column, new_write_id
from vecreduce._transfers import Transfer, Upload
from vecreduce._values import VECTOR, Values, type_name
from vecreduce.v1 import table_pb2 as pb

Dtypes: TypeAlias = DTypeLike | Mapping[str, DTypeLike] | None


class _Write(Upload[TableInfo]):
    def __init__(
        self, first: Any, rows: Any, dtype: Dtypes, timeout: float | None, metadata: Metadata
    ) -> None:
        super().__init__(type(first).__name__.removesuffix("Request"), timeout, metadata)
        self._first = first
        self._rows = rows
        self._dtype = dtype

    def _prepare(self, connection: Connection, deadline: float) -> None:
        self._columns = as_columns(self._rows, partial=self._method == "Update")
        self._dtypes = _dtypes(self._columns, self._dtype)
        sizes = np.zeros(len(self._columns["id"]), np.int64)
        for values in self._columns.values():
            sizes += _columns.row_bytes(values)
        self._offsets = np.append(0, np.cumsum(sizes))
        first = self._first
        fleeting = self._method == "Upsert" and first.HasField("persist") and not first.persist
        connection._admit([Column(first.table, "id")], Writes(fleeting), deadline)

    def _messages(self, connection: Connection, deadline: float) -> Iterator[bytes]:
        header, done, count = self._first.SerializeToString(), 0, len(self._offsets) - 1
        while header or done < count:
            fitting = np.searchsorted(self._offsets, self._offsets[done] + self._block_bytes) - 1
            rows = slice(done, min(max(int(fitting), done + 1), count))
            self._divisible = self._divisible or rows.stop - rows.start > 1
            parts: _wire.Parts = [header]
            for name, values in self._columns.items():
                column = _columns.serialize(self._converted(name, values[rows]))
                entry = _wire.field(1, [name.encode()]) + _wire.field(2, column)
                parts += _wire.field(self._first.COLUMNS_FIELD_NUMBER, entry)
            yield b"".join(parts)
            header, done = b"", rows.stop
            if connection._progress:
                connection._progress(done, count)

    def _converted(self, name: str, values: Values) -> Values:
        if name not in self._dtypes:
            return values
        data = values.data
        if values.missing.any():
            data = data.copy()
            data[values.missing] = 0
        return dataclasses.replace(
            values, data=convert(data, self._dtypes[name], f"column {name!r}")
        )

    def _result(self, reply: Any, connection: Connection) -> TableInfo:
        return _info(reply.info)


class _Read(Transfer[Rows]):
    def __init__(
        self, request: pb.GetRowsRequest, timeout: float | None, metadata: Metadata
    ) -> None:
        super().__init__(timeout, metadata)
        self._request = request

    def _prepare(self, connection: Connection, deadline: float) -> None:
        connection._admit([Column(self._request.table, "id")], None, deadline)

    def _attempt(self, connection: Connection, deadline: float) -> Rows:
        rpc = connection._methods["GetRows"](self._request, **connection._arguments(deadline))
        blocks: dict[str, list[Values]] = {}
        done = 0
        for reply in self._started(rpc):
            for name, column in reply.columns.items():
                blocks.setdefault(name, []).append(_columns.decode(column))
            done += len(blocks["id"][-1])
            if connection._progress:
                connection._progress(done, None)
        rows = Rows(version=reply.version, next_page_token=reply.next_page_token or None)
        for name in dict.fromkeys(["id", *(self._request.columns or sorted(blocks))]):
            rows[name] = _columns.to_array(_columns.joined(blocks.pop(name)))
        return rows


def upsert(
    table: str,
    rows: Any,
    *,
    dtype: Dtypes = None,
    only_new: bool = False,
    persist: bool | None = None,
    timeout: float | None = None,
    metadata: Metadata = None,
) -> Transfer[TableInfo]:
    """Adds rows, each in place of any row with its id: any number, wholly or not at all.

    The first upsert makes the table, and later ones may add columns. If an id comes twice, its
    last row counts.

    Args:
        rows: A dict of columns, a DataFrame, an Arrow table or a list of dicts, with an "id" of
            text or integers. None, NaN, NaT and NA are missing values.
        dtype: Convert vectors on the way, such as to "float16". A dict gives one for each column.
        only_new: Raise AlreadyExistsError if the table has one of the ids.
        persist: Whether a new table outlives a restart. By default it does, if the server can.
    """
    first = pb.UpsertRequest(table=table, write_id=new_write_id())
    filled(first, only_new=only_new, persist=persist)
    return _Write(first, rows, dtype, timeout, metadata)


def update(
    table: str,
    rows: Any,
    *,
    dtype: Dtypes = None,
    timeout: float | None = None,
    metadata: Metadata = None,
) -> Transfer[TableInfo]:
    """Changes these columns of rows that exist, and keeps their others. Arguments are `upsert`'s.

    An id that the table lacks raises NotFoundError, and nothing changes.
    """
    first = pb.UpdateRequest(table=table, write_id=new_write_id())
    return _Write(first, rows, dtype, timeout, metadata)


def delete(
    table: str,
    ids: Any = None,
    *,
    where: Where = None,
    timeout: float | None = None,
    metadata: Metadata = None,
) -> Call[int]:
    """Deletes the rows that have one of `ids` and match `where`, and says how many there were."""
    request = pb.DeleteRowsRequest(table=table, write_id=new_write_id())
    _select(request, ids, where)
    if not request.HasField("where") and ids is None:
        raise ValueError("delete needs ids, or a where that names a column; drop deletes all")
    if not request.HasField("where") and where is not None:
        raise ValueError("delete needs a where that names a column; to go by ids alone, omit it")
    return Call(
        "DeleteRows",
        request,
        lambda reply, _: reply.deleted,
        subject=Column(table, "id"),
        writes=True,
        timeout=timeout,
        metadata=metadata,
    )


def get(
    table: str,
    ids: Any = None,
    *,
    where: Where = None,
    columns: Sequence[str] | str | None = None,
    limit: int | None = None,
    page_token: str | None = None,
    timeout: float | None = None,
    metadata: Metadata = None,
) -> Transfer[Rows]:
    """Downloads "id" and `columns`, by default all, as a dict of arrays.

    Rows come in the order of `ids`, less those that the table lacks, or else in the order in which
    they were last written. Where `limit` leaves rows out, pass the result's `next_page_token` as
    `page_token` for the next of them.
    """
    request = filled(pb.GetRowsRequest(table=table, raw=True), limit=limit, page_token=page_token)
    if columns is not None:
        request.columns.extend(column_list(columns) or ["id"])
    _select(request, ids, where)
    return _Read(request, timeout, metadata)


def count(
    table: str, where: Where = None, *, timeout: float | None = None, metadata: Metadata = None
) -> Call[int]:
    """How many rows match `where`."""
    request = pb.CountRowsRequest(table=table)
    set_where(request, where)
    return Call(
        "CountRows",
        request,
        lambda reply, _: reply.count,
        subject=Column(table, "id"),
        timeout=timeout,
        metadata=metadata,
    )


def info(table: str, *, timeout: float | None = None, metadata: Metadata = None) -> Call[TableInfo]:
    """The table's columns, size and version. Raises NotFoundError before its first upsert."""

    def read(reply: pb.ListTablesResponse, connection: Connection) -> TableInfo:
        if not reply.tables:
            raise make_error(grpc.StatusCode.NOT_FOUND, f"the server has no table named {table!r}")
        return _info(reply.tables[0])

    request, subject = pb.ListTablesRequest(names=[table]), Column(table, "id")
    return Call("ListTables", request, read, subject=subject, timeout=timeout, metadata=metadata)


def drop(table: str, *, timeout: float | None = None, metadata: Metadata = None) -> Call[None]:
    """Deletes the table with all its rows. Raises NotFoundError if there is none."""
    request = pb.DropTableRequest(table=table, write_id=new_write_id())
    return Call(
        "DropTable",
        request,
        lambda *_: None,
        subject=Column(table, "id"),
        writes=True,
        timeout=timeout,
        metadata=metadata,
    )


def tables(*, timeout: float | None = None, metadata: Metadata = None) -> Call[list[TableInfo]]:
    """The name, columns, size and version of each of the server's tables."""

    def read(reply: pb.ListTablesResponse, connection: Connection) -> list[TableInfo]:
        return [_info(table) for table in reply.tables]

    return Call("ListTables", pb.ListTablesRequest(), read, timeout=timeout, metadata=metadata)


def column_list(columns: Sequence[str] | str) -> list[str]:
    given = [columns] if isinstance(columns, str | Column) else columns
    return list(dict.fromkeys(column_name(name, "columns") for name in given))


def column_name(name: Any, field: str) -> str:
    if not isinstance(name, str):
        found = f"table[{name.name!r}]" if isinstance(name, Column) else repr(name)
        raise TypeError(f'{field} names a column by text, such as "year", not {found:.60}')
    return name


def _select(request: Any, ids: Any, where: Where) -> None:
    if isinstance(ids, Mapping):
        raise TypeError("ids is a dict; pass a condition as where=")
    if ids is not None:
        _columns.encode(as_ids(ids), request.ids)
    set_where(request, where)


def _dtypes(columns: Mapping[str, Values], dtype: Dtypes) -> dict[str, np.dtype[Any]]:
    vectors = [name for name, values in columns.items() if values.type == VECTOR]
    if dtype is None:
        return {}
    if not isinstance(dtype, Mapping):
        return dict.fromkeys(vectors, parse_dtype(dtype))
    wanted: dict[str, Any] = dict(dtype)
    others = [n for n in wanted if n not in columns or not columns[n].missing.all()]
    if wrong := [name for name in others if name not in vectors]:
        raise ValueError(f"dtype names {listed(wrong)}, but the vectors are in {listed(vectors)}")
    return {name: parse_dtype(wanted[name]) for name in vectors if name in wanted}


def _info(info: pb.TableInfo) -> TableInfo:
    columns = {
        column.name: ColumnInfo(
            "vector", dtype_name(DTYPES[column.dtype]), column.width, column.provisional
        )
        if column.type == VECTOR
        else ColumnInfo(type_name(column.type), provisional=column.provisional)
        for column in info.columns
    }
    return TableInfo(info.name, info.rows, columns, info.size_bytes, info.persistent, info.version)
