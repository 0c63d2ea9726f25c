"""The kinds of value that options take, and the options that several commands share."""

import argparse
import codecs
import os
import re
from typing import Any, get_args

from vecreduce._arrays import DTYPE_NUMBERS, dtype_name
from vecreduce._connection import DEFAULT_ADDRESS
from vecreduce.cli.write import FORMATS

DTYPES = tuple(map(dtype_name, DTYPE_NUMBERS))
FILE = "a file (CSV, Parquet, JSON, .npy and more), or - for a pipe"
_INPUT = f"{FILE}; or @TENSOR or @TABLE:COLUMN"


def add_choice(
    parser: Any, flag: str, choices: Any, default: str | None, help: str, **more: Any
) -> None:
    aliases = {"var": "variance", "prod": "product", "avg": "mean", "0": "columns"}
    aliases |= {"1": "rows", "-1": "rows"}

    def spelled(text: str) -> str:
        return aliases.get(text, text.lower().replace("-", "_"))

    help += f" (default: {default})" if default else ""
    options = choices if isinstance(choices, tuple) else get_args(choices)
    parser.add_argument(flag, type=spelled, choices=options, default=default, help=help, **more)


def add_switch(parser: Any, name: str, help: str, opposite: str) -> None:
    """--NAME and --no-NAME. With neither, the value is None."""
    parser.add_argument(f"--{name}", nargs=0, const=True, help=help)
    parser.add_argument(f"--no-{name}", nargs=0, const=False, dest=name, help=opposite)


def count(text: str) -> int:
    if not re.fullmatch(r"\d{1,18}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def row_numbers(text: str) -> list[int]:
    return [count(part.strip()) for part in text.split(",")]


def fractions(text: str) -> list[float]:
    parts = [part.strip() for part in text.split(",")]
    for part in parts:
        if not re.fullmatch(r"0?\.\d+|0|1(\.0*)?", part):
            raise argparse.ArgumentTypeError(f"{part!r} is not a number from 0 to 1, such as 0.9")
    return list(map(float, parts))


def seconds(text: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)(ms|s|m|h|d)?", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a duration such as 30, 90s, 10m or 2h")
    return float(match[1]) * {"ms": 1e-3, "m": 60, "h": 3600, "d": 86400}.get(match[2], 1)


def _delimiter(text: str) -> str:
    delimiter = {"tab": "\t", "\\t": "\t", "space": " "}.get(text, text)
    if len(delimiter.encode()) != 1 or delimiter in '"\r\n':
        raise argparse.ArgumentTypeError(f"{text!r} is not one ASCII character, tab or space")
    return delimiter


def _encoding(text: str) -> str:
    try:
        "".encode(text)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a known encoding") from None
    return "utf-8-sig" if codecs.lookup(text).name == "utf-8" else text


def tensor_name(text: str) -> str:
    return text.removeprefix("@")


def add_connection(parser: argparse.ArgumentParser, *, defaults: bool) -> None:
    """These may come before the command or after it, so only the outer parser has defaults."""
    group = parser.add_argument_group(
        "connection", argument_default=None if defaults else argparse.SUPPRESS
    )
    add = group.add_argument
    add("--server", metavar="HOST:PORT", help=f"default: $VECREDUCE_ADDRESS, or {DEFAULT_ADDRESS}")
    add(
        "--token-file", metavar="FILE", help="a file holding your token (default: $VECREDUCE_TOKEN)"
    )
    add("--tls", action="store_true", help="use TLS; the options below imply it")
    add("--tls-ca", metavar="FILE", help="the authority that signed the server's certificate")
    add("--tls-cert", metavar="FILE", help="your certificate, for mutual TLS")
    add("--tls-key", metavar="FILE", help="its private key")
    add("--tls-server-name", metavar="NAME", help="the name in the server's certificate")
    add("--route", metavar="KEY", help="a routing key, for a proxy in front of several servers")
    add("--timeout", type=seconds, metavar="TIME", help="for each call, such as 30s")
    if defaults:
        parser.set_defaults(server=os.environ.get("VECREDUCE_ADDRESS") or DEFAULT_ADDRESS)


def add_output(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("output")
    group.add_argument("-o", "--output", metavar="FILE", help="a .csv, .tsv, .npy or .parquet file")
    add_choice(group, "--format", FORMATS, None, "where the name does not tell, or for a pipe")


def add_input(
    parser: argparse.ArgumentParser, metavar: str = "INPUT", *, where: bool = True
) -> None:
    parser.add_argument("input", nargs="?", default="-", metavar=metavar, help=_INPUT)
    if where:
        add_where(parser)
    add = parser.add_argument_group(
        "columns", "By name or by number from 1, as in x,y,z or 2:5 or first:last."
    ).add_argument
    add("-c", "--columns", action="append", help="the values (default: all that hold numbers)")
    add("--labels", action="append", metavar="COLUMNS", help="row labels, besides any text and ids")
    add("--array", metavar="NAME", help="the one to read, of several in a .npz or safetensors file")
    add("--round", action="store_true", help="let integers past 2^53 be rounded to 64-bit floats")
    group = add_text_options(parser)
    add_choice(
        group, "--missing", ("nan", "zero"), None, "what an empty cell means (default: stop)"
    )


def add_text_options(parser: argparse.ArgumentParser) -> Any:
    group = parser.add_argument_group("text files", "Needed only where the file is ambiguous.")
    add = group.add_argument
    add_switch(group, "header", "a line names the columns", "the first line is data")
    add_switch(group, "quotes", "a cell in quotes may span lines", "quote marks are plain text")
    add("--skip-rows", type=count, metavar="N", help="lines above the header")
    add("--skip-footer", type=count, metavar="N", help="rows at the end that are not data")
    add("--delimiter", type=_delimiter, help="a character, tab or space")
    add("--decimal", choices=(".", ","), metavar="MARK", help=". or ,")
    add("--encoding", type=_encoding, help="such as cp1252 or utf-16 (default: UTF-8)")
    return group


def add_where(parser: Any) -> None:
    help = "these rows of a table alone: tenant=acme, 'year>=2020 and tags contains a', or JSON"
    parser.add_argument("--where", action="append", metavar="CONDITION", help=help)
