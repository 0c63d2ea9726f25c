"""The command line's grammar and help."""

import argparse
import codecs
import os
import re
import textwrap
from collections.abc import Callable
from typing import Any, NoReturn, get_args

from vecreduce import __version__, _calls
from vecreduce._arrays import DTYPE_NUMBERS, dtype_name
from vecreduce._connection import DEFAULT_ADDRESS
from vecreduce.cli import backup, commands
from vecreduce.cli.console import say
from vecreduce.cli.write import FORMATS

_INPUT = "a file (CSV, Parquet, JSON, .npy and more), @NAME for a resident tensor, or - for a pipe"
_OVERVIEW = """\
examples:
  vecreduce serve
  vecreduce normalize vectors.csv --server HOST:PORT
  vecreduce reduce-by-key sales.csv --key region --op mean
  vecreduce put docs embeddings.npy && vecreduce similarity queries.npy @docs --top-k 10

Results are printed as CSV, with a header if the input had one. Row and column indices in them
count from 0. `vecreduce COMMAND --help` has each command's options and more examples."""


class _Once(argparse.Action):
    """Stores an option's value, and refuses a second, which argparse would let replace it."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option: str | None = None) -> None:
        value = self.const if self.nargs == 0 else values
        if option is not None:
            first_option, first = parser.given.setdefault(self.dest, (option, value))
            if first_option != option and self.nargs == 0:
                parser.error(f"{first_option} and {option} contradict each other")
            if first is not value and first != value:
                parser.error(f"{option} is given twice, but takes one value")
        setattr(namespace, self.dest, value)


class _Parser(argparse.ArgumentParser):
    def __init__(self, given: dict[str, tuple[str, Any]], **options: Any) -> None:
        """`given` is shared by the outer parser and the commands', as some options are."""
        super().__init__(**options)
        self.given = given
        self.register("action", None, _Once)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuses an empty value, as an unset shell variable gives, which could pass for none."""
        parsed = super().parse_args(args, namespace)
        for name, value in vars(parsed).items():
            if "" in (value if isinstance(value, list) else [value]):
                self.error(f"the value for {name.replace('_', '-')} is empty")
        return parsed

    def error(self, message: str) -> NoReturn:
        say(f"{message} (see {self.prog} --help)")
        self.exit(2)


class _CommandParser(_Parser):
    """Takes options between file names too, which argparse does only when asked."""

    _parsing = False

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._parsing:  # the intermixed parse calls this in turn
            return super().parse_known_args(args, namespace)
        self._parsing = True
        try:
            return self.parse_known_intermixed_args(args, namespace)
        finally:
            self._parsing = False


def make_parser() -> argparse.ArgumentParser:
    """A parser for one command line."""
    parser = _Parser(
        given={},
        prog="vecreduce",
        description="Reduces, searches and clusters the vectors in a file, on a vecreduce server.",
        epilog=_OVERVIEW,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"vecreduce {__version__}")
    _add_connection(parser, defaults=True)
    subparsers = parser.add_subparsers(
        metavar="COMMAND", title="commands", parser_class=_CommandParser
    )
    subparsers.add_parser("serve", given=parser.given, help="run a server")  # main() does that
    for name, (run, add_options, summary, examples) in _COMMANDS.items():
        command = subparsers.add_parser(
            name,
            given=parser.given,
            help=summary,
            description=summary.capitalize() + ".",
            epilog="examples:\n" + textwrap.indent("\n".join(examples), f"  vecreduce {name} "),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.set_defaults(run=run, command=name)
        add_options(command)
        inputs = {"list": "", "info": "", "backup": " FOLDER", "get": " NAME", "delete": " NAME..."}
        inputs |= {"put": " NAME [INPUT]", "similarity": " [QUERIES] [CORPUS]"}
        command.usage = f"vecreduce {name}{inputs.get(name, ' [INPUT]')} [options]"
        if name not in ("backup", "delete"):
            _add_output(command)
        _add_connection(command, defaults=False)
    return parser


def _choice(
    parser: Any, flag: str, choices: Any, default: str | None, help: str, **more: Any
) -> None:
    aliases = {"var": "variance", "prod": "product", "avg": "mean", "0": "columns"}
    aliases |= {"1": "rows", "-1": "rows"}

    def spelled(text: str) -> str:
        return aliases.get(text, text.lower().replace("-", "_"))

    help += f" (default: {default})" if default else ""
    options = choices if isinstance(choices, tuple) else get_args(choices)
    parser.add_argument(flag, type=spelled, choices=options, default=default, help=help, **more)


def _switch(parser: Any, name: str, help: str, opposite: str) -> None:
    """--NAME and --no-NAME. With neither, the value is None."""
    parser.add_argument(f"--{name}", nargs=0, const=True, help=help)
    parser.add_argument(f"--no-{name}", nargs=0, const=False, dest=name, help=opposite)


def _count(text: str) -> int:
    if not re.fullmatch(r"\d{1,18}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _row_numbers(text: str) -> list[int]:
    return [_count(part.strip()) for part in text.split(",")]


def _fractions(text: str) -> list[float]:
    parts = [part.strip() for part in text.split(",")]
    for part in parts:
        if not re.fullmatch(r"0?\.\d+|0|1(\.0*)?", part):
            raise argparse.ArgumentTypeError(f"{part!r} is not a number from 0 to 1, such as 0.9")
    return list(map(float, parts))


def _seconds(text: str) -> float:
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


def _tensor_name(text: str) -> str:
    return text.removeprefix("@")


def _add_connection(parser: argparse.ArgumentParser, *, defaults: bool) -> None:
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
    add("--timeout", type=_seconds, metavar="TIME", help="for each call, such as 30s")
    if defaults:
        parser.set_defaults(server=os.environ.get("VECREDUCE_ADDRESS") or DEFAULT_ADDRESS)


def _add_output(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("output")
    group.add_argument("-o", "--output", metavar="FILE", help="a .csv, .tsv, .npy or .parquet file")
    _choice(group, "--format", FORMATS, None, "where the name does not tell, or for a pipe")


def _add_input(parser: argparse.ArgumentParser, metavar: str = "INPUT") -> None:
    parser.add_argument("input", nargs="?", default="-", metavar=metavar, help=_INPUT)
    add = parser.add_argument_group(
        "columns", "By name or by number from 1, as in x,y,z or 2:5 or first:last."
    ).add_argument
    add("-c", "--columns", action="append", help="the values (default: all that hold numbers)")
    add("--labels", action="append", metavar="COLUMNS", help="row labels, besides any text and ids")
    add("--array", metavar="NAME", help="the one to read, of several in a .npz or safetensors file")
    add("--round", action="store_true", help="let integers past 2^53 be rounded to 64-bit floats")
    group = parser.add_argument_group("text files", "Needed only where the file is ambiguous.")
    add = group.add_argument
    _switch(group, "header", "a line names the columns", "the first line is data")
    _switch(group, "quotes", "a cell in quotes may span lines", "quote marks are plain text")
    add("--skip-rows", type=_count, metavar="N", help="lines above the header")
    add("--skip-footer", type=_count, metavar="N", help="rows at the end that are not data")
    add("--delimiter", type=_delimiter, help="a character, tab or space")
    add("--decimal", choices=(".", ","), metavar="MARK", help=". or ,")
    add("--encoding", type=_encoding, help="such as cp1252 or utf-16 (default: UTF-8)")
    _choice(group, "--missing", ("nan", "zero"), None, "what an empty cell means (default: stop)")


def _add_axis(parser: argparse.ArgumentParser) -> None:
    help = "what a vector is; 1 and 0 work as in NumPy (default: rows, or the only column)"
    _choice(parser, "--axis", ("rows", "columns", "all"), None, help)


def _add_skip_nan(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--skip-nan", action="store_true", help="leave out NaN and empty cells")


def _add_by_position(parser: argparse.ArgumentParser) -> None:
    help = "match columns in their order, whatever their names"
    parser.add_argument("--by-position", action="store_true", help=help)


def _add_operator(parser: argparse.ArgumentParser) -> None:
    _choice(
        parser, "--op", _calls.Op, None, "repeat it for several (default: sum)", action="append"
    )
    help = "give these quantiles, from 0 to 1, interpolated as in NumPy"
    parser.add_argument(
        "--quantiles", type=_fractions, action="extend", metavar="0.1,0.9", help=help
    )
    help = "variance and std divide by the count less this: 0 as in NumPy, 1 as in pandas"
    parser.add_argument("--ddof", type=int, default=0, metavar="N", help=help)
    _add_skip_nan(parser)


def _normalize(parser: argparse.ArgumentParser) -> None:
    _add_input(parser)
    _choice(parser, "--norm", _calls.Norm, "l2", "the norm")
    _add_axis(parser)
    parser.add_argument("--norms", action="store_true", help="give the norms instead")
    help = "keep the result on the server; a new name lasts until ten minutes after its last use"
    parser.add_argument("--store", type=_tensor_name, metavar="NAME", help=help)
    parser.set_defaults(round=True)  # its results are rounded in any case


def _reduce(parser: argparse.ArgumentParser) -> None:
    _add_input(parser)
    _add_operator(parser)
    _add_axis(parser)


def _reduce_by_key(parser: argparse.ArgumentParser) -> None:
    _add_input(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    help = "group by these; it may be repeated (default: the only text column)"
    add("-k", "--key", "--keys", action="append", metavar="COLUMNS", help=help)
    add("--keys-from", action="append", metavar="FILE", help="group by another file's one column")
    add("--group-size", type=_count, metavar="N", help="group every N consecutive rows")
    _add_operator(parser)
    add = parser.add_argument
    add("--runs", action="store_true", help="start a new group wherever the key changes")
    add("--weights", metavar="COLUMN", help="weigh each row by this column")
    add("--counts", action="store_true", help="also give each group's size")


def _argmax(parser: argparse.ArgumentParser) -> None:
    _add_input(parser)
    parser.add_argument("-k", "--top-k", dest="k", type=_count, help="the K best, a line for each")
    parser.add_argument("--smallest", action="store_true", help="smaller is better")
    _add_skip_nan(parser)
    _add_axis(parser)


def _similarity(parser: argparse.ArgumentParser) -> None:
    _add_input(parser, "QUERIES")
    add = parser.add_argument
    add("corpus", nargs="?", metavar="CORPUS", help="likewise (default: the queries themselves)")
    _choice(parser, "--metric", _calls.Metric, None, "the score (default: cosine)")
    _add_by_position(parser)
    add("-k", "--top-k", type=_count, metavar="K", help="the K closest rows for each query")
    add("--threshold", type=float, metavar="SCORE", help="the rows at least this close")
    _choice(parser, "--pairs", _calls.Pairs, "all", "row i with row i alone, or each pair once")
    add("--corpus-labels", metavar="FILE", help="a label for each row, or the corpus's own file")
    add("--plot", metavar="FILE", help="draw a heat map in a .png, .svg or .pdf file")


def _cluster(parser: argparse.ArgumentParser) -> None:
    _add_input(parser)
    _choice(parser, "--linkage", _calls.Linkage, "average", "the distance between clusters")
    metrics = tuple(metric for metric in get_args(_calls.Metric) if metric != "dot")
    _choice(parser, "--metric", metrics, None, "default: cosine; for ward or one column, euclidean")
    add = parser.add_mutually_exclusive_group().add_argument
    help = "give each row's cluster, of N (default: give SciPy's linkage matrix)"
    add("-n", "--clusters", "--num-clusters", type=_count, metavar="N", help=help)
    add("--max-distance", type=float, metavar="D", help="or cut the tree at this distance")
    parser.add_argument("--plot", metavar="FILE", help="draw a dendrogram in a .png, .svg or .pdf")


def _put(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", type=_tensor_name, metavar="NAME", help="the tensor to create or replace")
    _add_input(parser)
    dtypes = tuple(map(dtype_name, DTYPE_NUMBERS))
    _choice(parser, "--dtype", dtypes, None, "default: the file's own, and float64 for text")
    add("--append", action="store_true", help="add to its end instead")
    help = "overwrite these rows instead"
    add("--at-rows", type=_row_numbers, action="extend", metavar="0,5,9", help=help)
    _add_by_position(parser)
    add("--if-rows", type=_count, metavar="N", help="fail unless it has N rows now")
    help = "fail unless it is on the server's disk, as it is by default without --ttl"
    _switch(parser, "persist", help, "keep it in memory only")
    add("--ttl", type=_seconds, metavar="TIME", help="drop it this long after its last use")


def _get(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", type=_tensor_name, metavar="NAME")
    add = parser.add_argument
    add("--take", type=_row_numbers, action="extend", metavar="0,5,9", help="these rows alone")
    add("--header", action="store_true", help="start with the names of the columns")


def _delete(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", type=_tensor_name, nargs="+", metavar="NAME")


def _no_options(parser: argparse.ArgumentParser) -> None:
    pass


# Each command's function, options, summary and examples.
_COMMANDS: dict[str, tuple[Any, Callable[[argparse.ArgumentParser], None], str, list[str]]] = {
    "normalize": (
        commands.normalize,
        _normalize,
        "scale vectors to unit length",
        ["vectors.csv", "vectors.csv --columns x,y --norm l1 -o unit.parquet"],
    ),
    "reduce": (
        commands.reduce,
        _reduce,
        "reduce each row or column to one value",
        ["vectors.csv --op max", "sales.csv --op mean --axis columns --skip-nan"],
    ),
    "reduce-by-key": (
        commands.reduce_by_key,
        _reduce_by_key,
        "reduce groups of rows",
        [
            "sales.csv --key region --op sum --op max --counts",
            "sales.csv -k region --op median --quantiles 0.1,0.9",
            "sales.csv -k region -c price --op mean --weights units",
        ],
    ),
    "argmax": (
        commands.argmax,
        _argmax,
        "find the largest elements and their positions",
        ["vectors.csv", "sales.csv --axis columns --top-k 3 --smallest"],
    ),
    "similarity": (
        commands.similarity,
        _similarity,
        "score vectors against each other, or search a corpus",
        ["vectors.csv --plot scores.png", "queries.npy @docs --top-k 10"],
    ),
    "cluster": (
        commands.cluster,
        _cluster,
        "cluster rows hierarchically",
        ["vectors.csv --clusters 2 --plot tree.png", "vectors.csv --linkage ward -o merges.npy"],
    ),
    "put": (
        commands.put,
        _put,
        "upload a tensor that stays on the server",
        ["docs embeddings.npy --dtype float16", "docs embeddings.npy --append"],
    ),
    "get": (
        commands.get,
        _get,
        "download a resident tensor",
        ["docs -o copy.npy", "docs --take 0,2"],
    ),
    "list": (commands.list_tensors, _no_options, "list the resident tensors", ["--format tsv"]),
    "delete": (commands.delete, _delete, "drop resident tensors", ["docs"]),
    "info": (
        commands.info,
        _no_options,
        "show the server's version, device and limits",
        ["--server HOST:PORT"],
    ),
    "backup": (
        backup.backup,
        backup.add_options,
        "copy all that a running server keeps on disk",
        ["backups/monday --token-file admin.token"],
    ),
}
