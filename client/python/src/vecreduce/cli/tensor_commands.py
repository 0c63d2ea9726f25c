"""The commands on resident tensors. `get` and `delete` serve tables too."""

import contextlib
import math
from argparse import Namespace

import numpy as np

from vecreduce import (
    Client,
    NotFoundError,
    Resident,
)
from vecreduce.cli import table_commands
from vecreduce.cli.console import UsageError, listed, note
from vecreduce.cli.inputs import (
    load,
    match_columns,
    names_to_keep,
    read_options,
)
from vecreduce.cli.write import Column, Sheet, matrix


def put(client: Client, args: Namespace) -> Sheet:
    [source] = load(client, [args.input], read_options(args))
    if source.table.labels:
        note("the server keeps no labels; similarity --corpus-labels FILE brings them back")
    names, dtype = names_to_keep(source), args.dtype
    if args.append or args.at_rows is not None:
        with contextlib.suppress(NotFoundError):
            target = client.tensor(args.name)
            if not args.by_position:
                match_columns(client, source, target.columns, f"the input and {args.name}")
                if source.columns and not target.columns:
                    note(f"{args.name} has no column names, so the input's are not checked")
            if args.round and isinstance(source.data, np.ndarray):
                dtype = dtype or target.dtype
            # The server checks these, in case the tensor has been replaced since.
            names = target.columns if source.columns else None
    stored = client.put(
        args.name,
        source.tensor,
        columns=names if isinstance(source.data, np.ndarray) else None,
        dtype=dtype,
        append=args.append,
        at_rows=args.at_rows,
        if_rows=args.if_rows,
        persist=args.persist,
        ttl=args.ttl,
    )
    return describe([stored])


def get(client: Client, args: Namespace) -> Sheet:
    about_rows = table_commands.selects_rows(args) or args.columns or args.limit is not None
    if about_rows or _is_only_a_table(client, args.name):
        if args.take:
            raise UsageError("--take numbers the rows of a tensor; a table's have --ids")
        return table_commands.get(client, args)
    tensor = client.tensor(args.name)
    array = client.get(tensor, take=args.take)
    if args.format == "npy":
        return Sheet([], False, array)
    if array.ndim > 2:
        note(f"{args.name} has shape {array.shape}: each row is flattened, which .npy would avoid")
    names = tensor.columns or [f"column_{i + 1}" for i in range(math.prod(array.shape[1:]))]
    return matrix([], names, array, args.header)


def list_tensors(client: Client, args: Namespace) -> Sheet:
    if tables := [table.name for table in client.tables()]:
        note(f"`vecreduce tables` lists the server's tables: {listed(tables)}")
    return describe(client.list())


def delete(client: Client, args: Namespace) -> Sheet | None:
    if table_commands.selects_rows(args):
        return table_commands.delete(client, args)
    present = {tensor.name for tensor in client.list()}
    if tables := [name for name in args.names if _is_only_a_table(client, name)]:
        raise UsageError(f"{tables[0]} is a table; pass --ids or --where for rows, or drop it")
    for name in args.names:
        client.delete(name)
    if absent := [name for name in args.names if name not in present]:
        note(f"the server had no {listed(absent)}")
    return None


def _is_only_a_table(client: Client, name: str) -> bool:
    with contextlib.suppress(NotFoundError):
        return not client.tensor(name)
    return any(table.name == name for table in client.tables())


def describe(tensors: list[Resident]) -> Sheet:
    columns: list[Column] = [
        ("name", [tensor.name for tensor in tensors]),
        ("dtype", [str(tensor.dtype) for tensor in tensors]),
        ("shape", ["x".join(map(str, tensor.shape or ())) for tensor in tensors]),
        ("size_bytes", np.array([tensor.size_bytes for tensor in tensors], np.int64)),
        ("persistent", [str(tensor.persistent).lower() for tensor in tensors]),
        ("version", np.array([tensor.version or 0 for tensor in tensors], np.int64)),
        ("ttl_seconds", ["" if t.ttl is None else f"{t.ttl:.15g}" for t in tensors]),
    ]
    return Sheet(columns, True)
