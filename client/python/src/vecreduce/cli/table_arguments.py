"""The grammar and help of the commands on tables."""

import argparse
from collections.abc import Callable
from typing import Any

from vecreduce.cli import table_commands
from vecreduce.cli.column_types import TYPES
from vecreduce.cli.options import (
    DTYPES,
    FILE,
    add_choice,
    add_switch,
    add_text_options,
    add_where,
    count,
    tensor_name,
)


def add_selection(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("rows of a table")
    add = group.add_mutually_exclusive_group().add_argument
    add("--ids", "--id", action="append", metavar="A,B", help="the rows with these ids")
    add("--ids-from", metavar="FILE", help="a file with an id on each line, or a column of them")
    add_where(group)
    return group


def _column_type(text: str) -> tuple[str, str]:
    name, _, kind = text.rpartition("=")
    if not name or kind.lower() not in TYPES:
        raise argparse.ArgumentTypeError(f"write COLUMN=TYPE, with one of {', '.join(TYPES)}")
    return name, kind.lower()


def _update(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", type=tensor_name, metavar="TABLE")
    parser.add_argument("input", nargs="?", default="-", metavar="INPUT", help=FILE)
    group = parser.add_argument_group("columns", "By name or by number from 1, as in x,y or 2:5.")
    add = group.add_mutually_exclusive_group().add_argument
    add("--id", metavar="COLUMN", help="the ids (default: the column named id)")
    add("--ids-from", metavar="FILE", help="or another file with an id for each row")
    add("--first-id", type=count, metavar="N", help="or number the rows from N")
    add = group.add_argument
    add("-c", "--columns", action="append", help="these columns alone, beside the ids")
    help = "join columns into a vector (default: those named like v0, v1, v2)"
    add("--vector", action="append", metavar="NAME[=COLUMNS]", help=help)
    help = f"read a column as {', '.join(TYPES)} (default: as the table has it, or as it looks)"
    add("--type", action="append", type=_column_type, metavar="COLUMN=TYPE", help=help)
    add_choice(group, "--dtype", DTYPES, None, "of vectors (default: the file's, or float64)")
    add("--array", metavar="NAME", help="one array of a .npz or safetensors file (default: all)")
    add("--round", action="store_true", help="let integers past 2^53 be rounded beside fractions")
    help = "what comes first in 01/02/2024: the day or the month"
    add_choice(add_text_options(parser), "--dates", ("dmy", "mdy"), None, help)


def _upsert(parser: argparse.ArgumentParser) -> None:
    _update(parser)
    parser.add_argument("--only-new", action="store_true", help="fail if the table has an id")
    help = "fail unless a new table is on the server's disk, as it is by default"
    add_switch(parser, "persist", help, "keep a new table in memory only")


def _count(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", type=tensor_name, metavar="TABLE")
    add_where(parser)


def _tables(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", type=tensor_name, nargs="?", metavar="TABLE")


def _drop(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", type=tensor_name, nargs="+", metavar="TABLE")


USAGES = dict.fromkeys(["upsert", "update"], " TABLE [INPUT]")
USAGES |= {"count": " TABLE", "tables": " [TABLE]", "drop": " TABLE..."}

# Each command's function, options, summary and examples.
COMMANDS: dict[str, tuple[Any, Callable[[argparse.ArgumentParser], None], str, list[str]]] = {
    "upsert": (
        table_commands.write,
        _upsert,
        "add rows to a table, each in place of any with its id",
        ["articles articles.parquet --dtype float16", "numbered embeddings.npy --first-id 0"],
    ),
    "update": (
        table_commands.write,
        _update,
        "change some columns of a table's rows",
        ["articles articles.parquet --columns year"],
    ),
    "count": (
        table_commands.count,
        _count,
        "count a table's rows",
        ["articles --where 'year>=2020'"],
    ),
    "tables": (
        table_commands.list_tables,
        _tables,
        "list the tables, or one's columns",
        ["articles"],
    ),
    "drop": (table_commands.drop, _drop, "drop tables with all their rows", ["numbered"]),
}
