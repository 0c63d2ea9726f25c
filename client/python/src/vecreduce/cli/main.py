"""The entry point: runs one command, and turns any failure into one line and an exit status."""

import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from vecreduce import Client, Error, OutOfRangeError, Retry, Tls, UnauthenticatedError
from vecreduce._local import server_program
from vecreduce.cli.arguments import make_parser
from vecreduce.cli.console import UsageError, progress_bar, say
from vecreduce.cli.plot import check_plot
from vecreduce.cli.write import choose_format, write_sheet


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    if list(words[:1]) == ["serve"]:
        return _serve(words[1:])
    parser = make_parser()
    args = parser.parse_args(words)
    if "run" not in args:
        parser.print_help(sys.stderr)
        return 2
    if argv is None:  # as a process of its own, it removes its unfinished files when it is ended
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        _run(args)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`; Python would complain again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except UnauthenticatedError:
        say("the server needs a valid token; set VECREDUCE_TOKEN, or pass --token-file")
    except OutOfRangeError as error:
        say(
            f"{error}; for a text file, --round gives a rounded result"
            if "op" in args
            else str(error)
        )
    except (Error, UsageError, ValueError) as error:
        say(str(error))
    except OSError as error:
        say(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except MemoryError:
        say("there is not enough memory here for the input or the result")
    else:
        return 0
    return 1


def _serve(flags: Sequence[str]) -> int:
    """Becomes the server, which reads its own flags and gets this process's signals."""
    try:
        program = server_program()
        os.execv(program, [program, *map(_server_flag, flags)])
    except Error as error:
        say(str(error))
    except OSError as error:
        say(f"{program}: {error.strerror}")
    return 1


def _server_flag(word: str) -> str:
    """The server writes --data_dir where the other commands would write --data-dir."""
    name, equals, value = word.partition("=")
    return "--" + name[2:].replace("-", "_") + equals + value if name.startswith("--") else word


def _token_in(path: str) -> str:
    """The file has a token alone, or its line of the server's token file."""
    lines = map(str.split, Path(path).read_text("utf-8-sig").splitlines())
    tokens = [words[0] for words in lines if words and not words[0].startswith("#")]
    if len(tokens) != 1:
        raise ValueError(f"{path} has {len(tokens)} tokens; --token-file takes a file with one")
    return tokens[0]


def _run(args: Namespace) -> None:
    if "format" in args:
        args.format = choose_format(args.output, args.format)
    if getattr(args, "plot", None) is not None:
        check_plot(args.plot)
    with _connect(args) as client:
        client.get_info()  # before a large file is read in vain
        with progress_bar(args.command, unit=getattr(args, "unit", " rows")) as progress:
            sheet = args.run(client.with_options(progress=progress), args)
    if sheet:
        write_sheet(sheet, args.output, args.format)


def _connect(args: Namespace) -> Client:
    tls = Tls(args.tls_ca, args.tls_cert, args.tls_key, args.tls_server_name)
    token = os.environ.get("VECREDUCE_TOKEN")
    if args.token_file is not None:
        token = _token_in(args.token_file)
    return Client(
        args.server,
        tls=tls if args.tls or tls != Tls() else False,
        token=token,
        route=args.route,
        timeout=args.timeout,
        retry=Retry(attempts=None if args.timeout else 5),
    )
