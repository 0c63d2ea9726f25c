"""The backup command: a running server's data folder, copied to a folder on this machine."""

import contextlib
import itertools
import os
import re
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Generator, Iterable
from pathlib import Path

import grpc

from vecreduce import Client
from vecreduce._plan import Progress
from vecreduce.cli.console import UsageError, note
from vecreduce.v1.admin_pb2 import BackupRequest, BackupResponse

_UNFINISHED = ".unfinished-backup-"


def add_options(parser: ArgumentParser) -> None:
    help = "a new or empty folder on this machine, which then starts as a server's --data_dir"
    parser.add_argument("folder", metavar="FOLDER", help=help)
    parser.set_defaults(unit="B")


def backup(client: Client, args: Namespace) -> None:
    folder = Path(args.folder).resolve()
    _check_unused(folder)
    with contextlib.closing(_download(client)) as blocks:
        first = next(blocks)  # a refusal comes before anything is made
        # A folder that exists may be a mount point, which nothing can be renamed onto.
        home = folder if folder.exists() else folder.parent
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=_UNFINISHED, dir=home) as scratch:
            draft = Path(scratch, "data")
            draft.mkdir(mode=0o700)
            names = _write(itertools.chain([first], blocks), draft, client._progress)
            _check_unused(folder, but=Path(scratch).name)
            if home == folder:
                for name in names:  # the last is the one that makes it a data folder
                    (draft / name).rename(folder / name)
            else:
                draft.rename(folder)
        _sync(folder)
        _sync(home)
    if first.left_out:
        note(f"tensors and tables that are not durable were left out: {first.left_out}")


def _check_unused(folder: Path, but: str = "") -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise UsageError(f"{folder} is a file; name a new or empty folder")
    if held := sorted({path.name for path in folder.iterdir()} - {"lost+found", but}):
        if held[0].startswith(_UNFINISHED):
            raise UsageError(
                f"{folder / held[0]} is an unfinished backup; delete it if none is running"
            )
        raise UsageError(f"{folder} already holds {held[0]}; name a new or empty folder")


def _download(client: Client) -> Generator[BackupResponse, None, None]:
    call = client._methods["Backup"](BackupRequest(), **client._arguments(client._deadline(None)))
    try:
        yield from call
    except grpc.RpcError as failure:
        raise client._error(failure) from None
    finally:
        call.cancel()


def _write(blocks: Iterable[BackupResponse], folder: Path, progress: Progress | None) -> list[str]:
    """Returns the files' names, once they are on the disk."""
    names, done, total = [], 0, 0
    for name, parts in itertools.groupby(blocks, lambda block: block.file):
        if not re.fullmatch(r"\w[\w.-]*", name):
            raise UsageError(f"the server sent a file named {name!r:.60}, which is no plain name")
        names.append(name)
        (folder / name).touch(mode=0o600, exist_ok=False)
        with (folder / name).open("wb") as file:
            for block in parts:
                done, total = done + file.write(block.data), block.total_bytes
                if progress:
                    progress(done, total)
        _sync(folder / name)
    if done != total:
        raise UsageError(f"the server sent {done} of {total} bytes; nothing was kept")
    return names


def _sync(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
