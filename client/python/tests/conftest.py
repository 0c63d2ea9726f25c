import asyncio
import io
import os
import signal
import sys
from typing import NamedTuple

import numpy as np
import pytest

import vecreduce
from postgres import STORAGES, storage_flag
from support import Server

# The adapters' frameworks must report to nobody.
os.environ["HAYSTACK_TELEMETRY_ENABLED"] = os.environ["LANGSMITH_TRACING"] = "false"
os.environ["LANGCHAIN_TRACING_V2"] = "false"

# A shell's background jobs start with SIGINT ignored. Python leaves it so, and children inherit it.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("each_storage") and "server" in metafunc.fixturenames:
        metafunc.parametrize("server", STORAGES, indirect=True, scope="session")


@pytest.fixture(scope="session")
def server(request, tmp_path_factory):
    storage = getattr(request, "param", "sqlite")
    with Server(storage_flag(storage, tmp_path_factory.mktemp("data"))) as started:
        yield started


@pytest.fixture(scope="session")
def small_server():
    with Server("--max_message_bytes=64KiB") as started:
        yield started


def tidy_client(server):
    with vecreduce.Client(server.address) as connected:
        yield connected
        for tensor in connected.list():
            connected.delete(tensor)
        for table in connected.tables():
            connected.table(table.name).drop()


@pytest.fixture
def client(server):
    yield from tidy_client(server)


@pytest.fixture
def small(small_server):
    yield from tidy_client(small_server)


class Awaited:
    """An AsyncClient that is called like a Client."""

    def __init__(self, *args, **options):
        self._client = vecreduce.AsyncClient(*args, **options)

    def __getattr__(self, method):
        return lambda *args, **kwargs: asyncio.run(getattr(self._client, method)(*args, **kwargs))


@pytest.fixture(params=[vecreduce.Client, Awaited], ids=["blocking", "asyncio"])
def connect(request):
    """Makes clients of each kind in turn."""
    clients = []

    def make(*args, **options):
        clients.append(request.param(*args, **options))
        return clients[-1]

    yield make
    for made in clients:
        made.close()


@pytest.fixture
def rng():
    return np.random.default_rng(7)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(server, client, tmp_path, monkeypatch, capsys):
    """Runs the command in this process, in an empty folder."""
    from vecreduce.cli.main import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VECREDUCE_ADDRESS", server.address)

    def call(command, stdin=b""):
        data = stdin.encode() if isinstance(stdin, str) else stdin
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        try:
            status = main(command.split() if isinstance(command, str) else command)
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return call
