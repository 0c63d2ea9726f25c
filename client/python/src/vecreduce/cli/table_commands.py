"""The commands that write, read and list tables."""

import contextlib
from argparse import Namespace
from typing import Any

import numpy as np

from vecreduce import Client, NotFoundError, TableInfo
from vecreduce.cli.console import UsageError, note, quoted
from vecreduce.cli.records import read_id_list, read_rows
from vecreduce.cli.where import find_columns, parse_where, read_values
from vecreduce.cli.write import Column, Sheet, from_table


def write(client: Client, args: Namespace) -> Sheet:
    """For upsert and update."""
    table, schema = client.table(args.name), {}
    with contextlib.suppress(NotFoundError):
        schema = table.info().columns
    rows = read_rows(args, schema)
    # Text has no dtype, and the server makes no integers of floats.
    whole = {n: c.dtype for n, c in schema.items() if n in rows and c.dtype and "int" in c.dtype}
    dtype = args.dtype or whole
    try:
        if args.command == "update":
            return _describe([table.update(rows, dtype=dtype)])
        options = {"only_new": args.only_new, "persist": args.persist}
        return _describe([table.upsert(rows, dtype=dtype, **options)])
    except TypeError as error:
        raise UsageError(f"{error}; --columns chooses the columns, and --type converts") from None


def selects_rows(args: Namespace) -> bool:
    return bool(args.ids or args.ids_from or args.where)


def get(client: Client, args: Namespace) -> Sheet:
    table = client.table(args.name)
    info = table.info()
    ids, columns = _ids(args, info), find_columns(args.columns, info) or list(info.columns)
    rows = table.get(ids, where=parse_where(args.where, info), columns=columns, limit=args.limit)
    lacking = len(set(ids or ()).difference(rows["id"].tolist()))
    if lacking and not (args.where or rows.next_page_token):
        note(f"{args.name} lacks {lacking} of the ids")
    for name, cells in rows.items() if args.format in ("csv", "tsv") else ():
        is_text = info.columns[name].type == "text"
        if is_text and any(text == "" or (text and text != text.strip()) for text in cells):
            note(f"{quoted(name)} has empty or padded texts, which upsert keeps only from Parquet")
    vectors = [array for array in rows.values() if array.ndim == 2]
    if args.format == "npy" and len(vectors) > 1:
        raise UsageError(".npy holds one array; choose the vectors with --columns")
    found = [from_table(*column) for column in rows.items()]
    return Sheet(found, True, vectors[0] if vectors else None, of_table=True)


def delete(client: Client, args: Namespace) -> Sheet:
    if len(args.names) > 1:
        raise UsageError("rows are deleted from one table at a time; list ids as in --ids a,b")
    table = client.table(args.names[0])
    info = table.info()
    deleted = table.delete(_ids(args, info), where=parse_where(args.where, info))
    return Sheet([("deleted", np.array([deleted]))], True)


def count(client: Client, args: Namespace) -> Sheet:
    table = client.table(args.name)
    return Sheet([("count", np.array([table.count(parse_where(args.where, table.info()))]))], False)


def list_tables(client: Client, args: Namespace) -> Sheet:
    if args.name is None:
        return _describe(client.tables())
    columns = client.table(args.name).info().columns
    facts: list[Column] = [
        ("column", list(columns)),
        ("type", [column.type for column in columns.values()]),
        ("dtype", [column.dtype or "" for column in columns.values()]),
        ("width", [str(column.width or "") for column in columns.values()]),
    ]
    return Sheet(facts, True)


def drop(client: Client, args: Namespace) -> None:
    tables = [client.table(name) for name in dict.fromkeys(args.names)]
    for table in tables:  # so that a misspelt name drops nothing
        table.info()
    for table in tables:
        table.drop()


def _ids(args: Namespace, info: TableInfo) -> list[Any] | None:
    if args.ids_from is not None:
        return list(read_id_list(args.ids_from, info.columns["id"].type).to_pylist())
    if args.ids is None:
        return None
    return read_values([id.strip() for text in args.ids for id in text.split(",")], "id", info)


def _describe(tables: list[TableInfo]) -> Sheet:
    def typed(table: TableInfo) -> str:
        return " ".join(
            f"{name}:{column.dtype}[{column.width}]" if column.width else f"{name}:{column.type}"
            for name, column in table.columns.items()
        )

    columns: list[Column] = [
        ("name", [table.name for table in tables]),
        ("rows", np.array([table.rows for table in tables], np.int64)),
        ("size_bytes", np.array([table.size_bytes for table in tables], np.int64)),
        ("persistent", np.array([table.persistent for table in tables], bool)),
        ("version", np.array([table.version for table in tables], np.int64)),
        ("columns", list(map(typed, tables))),
    ]
    return Sheet(columns, True)
