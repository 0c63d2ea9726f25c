"""The command line's grammar and help."""

import argparse
import textwrap
from collections.abc import Callable
from typing import Any, NoReturn, get_args

from vecreduce import __version__, _calls
from vecreduce.cli import backup, commands, similarity, table_arguments, tensor_commands
from vecreduce.cli.console import say
from vecreduce.cli.options import (
    DTYPES,
    add_choice,
    add_connection,
    add_input,
    add_output,
    add_switch,
    count,
    fractions,
    row_numbers,
    seconds,
    tensor_name,
)

_OVERVIEW = """\
examples:
  vecreduce serve
  vecreduce normalize vectors.csv --server HOST:PORT
  vecreduce reduce-by-key sales.csv --key region --op mean
  vecreduce upsert docs docs.parquet
  vecreduce similarity queries.npy @docs --top-k 10 --where 'year>=2020'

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
    add_connection(parser, defaults=True)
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
        inputs |= table_arguments.USAGES
        command.usage = f"vecreduce {name}{inputs.get(name, ' [INPUT]')} [options]"
        if name not in ("backup", "drop"):
            add_output(command)
        add_connection(command, defaults=False)
    return parser


def _add_axis(parser: argparse.ArgumentParser) -> None:
    help = "what a vector is; 1 and 0 work as in NumPy (default: rows, or the only column)"
    add_choice(parser, "--axis", ("rows", "columns", "all"), None, help)


def _add_skip_nan(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--skip-nan", action="store_true", help="leave out NaN and empty cells")


def _add_by_position(parser: argparse.ArgumentParser) -> None:
    help = "match columns in their order, whatever their names"
    parser.add_argument("--by-position", action="store_true", help=help)


def _add_operator(parser: argparse.ArgumentParser) -> None:
    add_choice(
        parser, "--op", _calls.Op, None, "repeat it for several (default: sum)", action="append"
    )
    help = "give these quantiles, from 0 to 1, interpolated as in NumPy"
    parser.add_argument(
        "--quantiles", type=fractions, action="extend", metavar="0.1,0.9", help=help
    )
    help = "variance and std divide by the count less this: 0 as in NumPy, 1 as in pandas"
    parser.add_argument("--ddof", type=int, default=0, metavar="N", help=help)
    _add_skip_nan(parser)


def _normalize(parser: argparse.ArgumentParser) -> None:
    add_input(parser)
    add_choice(parser, "--norm", _calls.Norm, "l2", "the norm")
    _add_axis(parser)
    parser.add_argument("--norms", action="store_true", help="give the norms instead")
    help = "keep the result on the server; a new name lasts until ten minutes after its last use"
    parser.add_argument("--store", type=tensor_name, metavar="NAME", help=help)
    parser.set_defaults(round=True)  # its results are rounded in any case


def _reduce(parser: argparse.ArgumentParser) -> None:
    add_input(parser)
    _add_operator(parser)
    _add_axis(parser)


def _reduce_by_key(parser: argparse.ArgumentParser) -> None:
    add_input(parser)
    add = parser.add_mutually_exclusive_group().add_argument
    help = "group by these; it may be repeated (default: the only text column)"
    add("-k", "--key", "--keys", action="append", metavar="COLUMNS", help=help)
    add("--keys-from", action="append", metavar="FILE", help="group by another file's one column")
    add("--group-size", type=count, metavar="N", help="group every N consecutive rows")
    _add_operator(parser)
    add = parser.add_argument
    add("--runs", action="store_true", help="start a new group wherever the key changes")
    add("--weights", metavar="COLUMN", help="weigh each row by this column")
    add("--counts", action="store_true", help="also give each group's size")


def _argmax(parser: argparse.ArgumentParser) -> None:
    add_input(parser)
    parser.add_argument("-k", "--top-k", dest="k", type=count, help="the K best, a line for each")
    parser.add_argument("--smallest", action="store_true", help="smaller is better")
    _add_skip_nan(parser)
    _add_axis(parser)


def _similarity(parser: argparse.ArgumentParser) -> None:
    add_input(parser, "QUERIES")
    add = parser.add_argument
    add("corpus", nargs="?", metavar="CORPUS", help="likewise (default: the queries themselves)")
    add_choice(parser, "--metric", _calls.Metric, None, "the score (default: cosine)")
    _add_by_position(parser)
    add("-k", "--top-k", type=count, metavar="K", help="the K closest rows for each query")
    add("--threshold", type=float, metavar="SCORE", help="the rows at least this close")
    add_choice(parser, "--pairs", _calls.Pairs, "all", "row i with row i alone, or each pair once")
    add("--corpus-labels", metavar="FILE", help="a label for each row, or the corpus's own file")
    add("--show", action="append", metavar="COLUMNS", help="a table's columns, for each match")
    add("--group-by", metavar="COLUMN", help="the best row of each of a table's K best groups")
    add("--plot", metavar="FILE", help="draw a heat map in a .png, .svg or .pdf file")


def _cluster(parser: argparse.ArgumentParser) -> None:
    add_input(parser)
    add_choice(parser, "--linkage", _calls.Linkage, "average", "the distance between clusters")
    metrics = tuple(metric for metric in get_args(_calls.Metric) if metric != "dot")
    add_choice(
        parser, "--metric", metrics, None, "default: cosine; for ward or one column, euclidean"
    )
    add = parser.add_mutually_exclusive_group().add_argument
    help = "give each row's cluster, of N (default: give SciPy's linkage matrix)"
    add("-n", "--clusters", "--num-clusters", type=count, metavar="N", help=help)
    add("--max-distance", type=float, metavar="D", help="or cut the tree at this distance")
    parser.add_argument("--plot", metavar="FILE", help="draw a dendrogram in a .png, .svg or .pdf")


def _put(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("name", type=tensor_name, metavar="NAME", help="the tensor to create or replace")
    add_input(parser, where=False)
    add_choice(parser, "--dtype", DTYPES, None, "default: the file's own, and float64 for text")
    add("--append", action="store_true", help="add to its end instead")
    help = "overwrite these rows instead"
    add("--at-rows", type=row_numbers, action="extend", metavar="0,5,9", help=help)
    _add_by_position(parser)
    add("--if-rows", type=count, metavar="N", help="fail unless it has N rows now")
    help = "fail unless it is on the server's disk, as it is by default without --ttl"
    add_switch(parser, "persist", help, "keep it in memory only")
    add("--ttl", type=seconds, metavar="TIME", help="drop it this long after its last use")


def _get(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", type=tensor_name, metavar="NAME")
    add = parser.add_argument
    add("--take", type=row_numbers, action="extend", metavar="0,5,9", help="these rows alone")
    add("--header", action="store_true", help="start with the names of the columns")
    add = table_arguments.add_selection(parser).add_argument
    add("-c", "--columns", action="append", help="these columns alone, beside id")
    add("--limit", type=count, metavar="N", help="the first N rows at most")


def _delete(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", type=tensor_name, nargs="+", metavar="NAME")
    table_arguments.add_selection(parser)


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
        similarity.similarity,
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
    **table_arguments.COMMANDS,
    "put": (
        tensor_commands.put,
        _put,
        "upload a tensor that stays on the server",
        ["docs embeddings.npy --dtype float16", "docs embeddings.npy --append"],
    ),
    "get": (
        tensor_commands.get,
        _get,
        "download a resident tensor, or rows of a table",
        ["docs -o copy.npy", "docs --take 0,2", "articles --where year=2020 -c year,tags"],
    ),
    "list": (
        tensor_commands.list_tensors,
        _no_options,
        "list the resident tensors",
        ["--format tsv"],
    ),
    "delete": (
        tensor_commands.delete,
        _delete,
        "drop resident tensors, or delete rows of a table",
        ["articles --ids a7,a8", "articles --where tenant=acme", "docs"],
    ),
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
