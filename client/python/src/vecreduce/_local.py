"""The server that comes in the wheel: finding it, and running a private one."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import socket
import subprocess
import tempfile
import time
import weakref
from pathlib import Path

import grpc

from vecreduce._client import Client
from vecreduce._errors import Error, make_error

# Longer than the server gives itself to finish its calls.
_STOP_SECONDS = 60


def server_program() -> str:
    """The path in VECREDUCE_SERVER, or else that of the installed server."""
    if named := os.environ.get("VECREDUCE_SERVER"):
        if found := shutil.which(named):
            return found
        problem = f"VECREDUCE_SERVER is {named!r}, which is not a program"
    else:
        installed = Path(__file__).with_name("_server") / "bin/vecreduce-server"
        if installed.exists():
            return str(installed)
        problem = (
            "only vecreduce's client is installed. For the server too, run `./run wheel` and "
            "`pip install --force-reinstall dist/*.whl` in a clone, or set VECREDUCE_SERVER to "
            "the path of a vecreduce-server"
        )
    raise make_error(grpc.StatusCode.FAILED_PRECONDITION, problem)


def local(
    data_dir: str | os.PathLike[str] | None = None,
    *,
    timeout: float | None = None,
    **flags: object,
) -> Client:
    """Starts a private server on a Unix socket, and returns a client of it.

    The server stops when the client is closed, and at the latest when this process ends.

    Args:
        data_dir: The folder that keeps what is stored. Without one, nothing is written to disk.
        timeout: Seconds for each call.
        flags: The server's flags, such as `backend="cpu"` or `max_resident_bytes="4GiB"`.
    """
    if "listen" in flags:
        raise TypeError("local() chooses its own socket; to choose an address, use vecreduce serve")
    flags = {name: value for name, value in flags.items() if value is not None}
    if data_dir is not None:
        flags["data_dir"] = os.path.expanduser(data_dir)  # noqa: PTH111 (Path makes "" into ".")
    elif "database" not in flags:
        flags.setdefault("in_memory", True)
    return _LocalClient(_Server({"metrics_listen": "", **flags}), timeout)


class _LocalClient(Client):
    def __init__(self, server: _Server, timeout: float | None) -> None:
        super().__init__(server.address, timeout=timeout)
        self._server = server
        server.before_stopping.callback(self._channel.close)  # or gRPC would log the goodbye

    def close(self) -> None:
        """Cancels the calls under way, and stops the server."""
        super().close()
        self._server.stop()

    def __exit__(self, *exception: object) -> None:
        failure = exception[1]
        ended = self._server.ending() if isinstance(failure, Error) else None
        self.close()
        if ended:
            raise ended


class _Server:
    """A server process. It stops by itself when its standard input, our pipe, is closed."""

    def __init__(self, flags: dict[str, object]) -> None:
        program = server_program()
        folder = _private_folder()
        self._socket, self._log = folder / "socket", folder / "log"
        self.address = f"unix:{self._socket}"
        flags = {**flags, "listen": self.address, "stop_with_stdin": True}
        try:
            with self._log.open("wb") as log:
                self._process = subprocess.Popen(
                    [program, *(f"--{name}={value}" for name, value in flags.items())],
                    stdin=subprocess.PIPE,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # Ctrl-C interrupts the caller's code, not its server
                )
        except BaseException:
            shutil.rmtree(folder)
            raise
        self.before_stopping = steps = contextlib.ExitStack()
        steps.callback(_stop, self._process, folder)
        self.stop = weakref.finalize(self, steps.close)
        _running.add(self)
        try:
            while not self._listens():
                if ended := self.ending():
                    raise ended
                time.sleep(0.01)
        except BaseException:
            self.stop()
            raise

    def _listens(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self._socket)) == 0

    def ending(self) -> Error | None:
        """If the server has ended by itself, an error that holds its last words."""
        status = self._process.poll()
        if status is None or not self.stop.alive:
            return None
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        said = self._log.read_text(errors="replace").splitlines()[-5:]
        message = "\n".join([f"the local server {how}. Its log ends:", *said])
        return make_error(grpc.StatusCode.UNAVAILABLE, message)

    def disown(self) -> None:
        """After a fork: the child must neither stop the server nor keep it alive."""
        self.stop.detach()
        assert self._process.stdin
        self._process.stdin.close()


def _private_folder() -> Path:
    """A socket's path has 107 bytes at most, and gRPC reads it as a URI, so not any TMPDIR does."""
    usual = tempfile.gettempdir()
    suits = re.fullmatch(r"[\w/.-]{1,80}", usual, re.ASCII)
    return Path(tempfile.mkdtemp(prefix="vecreduce-", dir=usual if suits else "/tmp"))


def _stop(process: subprocess.Popen[bytes], folder: Path) -> None:
    try:
        process.communicate(timeout=_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        pass
    finally:
        process.kill()
        process.wait()
        shutil.rmtree(folder, ignore_errors=True)


def _disown_all() -> None:
    for server in _running:
        server.disown()


_running: weakref.WeakSet[_Server] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):  # the client also runs on Windows
    os.register_at_fork(after_in_child=_disown_all)
