"""Backups of a running server."""

import sqlite3
import subprocess
import sys
import threading

import numpy as np
import pytest

import vecreduce
from support import PACKAGE, Server, wait_until
from vecreduce.cli.main import main
from vecreduce.v1 import admin_pb2, tensor_pb2

TOKENS = "root admin\nacme write namespace=acme\nplain write\nreader read"


@pytest.fixture
def tokens(tmp_path):
    (tmp_path / "tokens").write_text(TOKENS)
    return f"--token_file={tmp_path}/tokens"


@pytest.fixture
def back_up(monkeypatch, capsys):
    def call(server, folder, token="root"):
        monkeypatch.setenv("VECREDUCE_TOKEN", token)
        return main(["backup", str(folder), "--server", server.address]), capsys.readouterr().err

    return call


def connect(server, token):
    return vecreduce.Client(server.address, token=token)


def names_in(folder):
    return [path.name for path in folder.iterdir()]


def append_once(client, write_id):
    request = tensor_pb2.PutRequest(name="log", rows={"ints": [7]}, append=True, write_id=write_id)
    client._methods["Put"](iter([request]), metadata=tuple(client._headers.items()))


def test_the_folder_starts_with_every_namespace_and_its_receipts(tokens, back_up, tmp_path):
    with Server(tokens) as server:
        for value, token in enumerate(["acme", "plain"]):
            connect(server, token).put("x", [[value, 1.5]], columns=["a", "b"])
            append_once(connect(server, token), "once")
            connect(server, token).table("x").upsert({"id": [1, 2], "owner": [token] * 2})
            connect(server, token).table("x").delete([1])
        connect(server, "plain").table("passing").upsert({"id": [1]}, persist=False)
        connect(server, "acme").put("passing", [1.0], persist=False)
        connect(server, "acme").put("erased", np.frombuffer(b"erase me" * 9000, np.uint8))
        connect(server, "acme").delete("erased")
        versions = [connect(server, token).tensor("x").version for token in ("acme", "plain")]
        status, said = back_up(server, tmp_path / "backups/monday")
        assert (status, said.split()[-1]) == (0, "2")
    assert names_in(tmp_path / "backups") == ["monday"]
    assert (tmp_path / "backups/monday").stat().st_mode & 0o077 == 0
    assert b"erase me" not in (tmp_path / "backups/monday/tensors.db").read_bytes()
    with Server(tokens, f"--data_dir={tmp_path}/backups/monday") as server:
        for value, token in enumerate(["acme", "plain"]):
            client = connect(server, token)
            assert [tensor.name for tensor in client.list()] == ["log", "x"]
            assert np.asarray(client.get("x")).tolist() == [[value, 1.5]]
            assert client.tensor("x").version == versions[value]
            assert [table.name for table in client.tables()] == ["x"]
            assert list(client.table("x").get()["owner"]) == [token]
            append_once(client, "once")
            assert client.get("log").tolist() == [7]


def test_a_slow_backup_has_the_moment_at_which_it_began(tokens, tmp_path):
    rng = np.random.default_rng(1)
    before = {name: rng.random((6000, 256), np.float32) for name in "abcde"}
    with Server(tokens) as server:
        client, root = connect(server, "acme"), connect(server, "root")
        for name, rows in before.items():
            client.put(name, rows)
        blocks = root._methods["Backup"](
            admin_pb2.BackupRequest(), metadata=tuple(root._headers.items())
        )
        received = [next(blocks)]
        # None of these waits for the backup, whose reader has stopped.
        client.put("e", np.zeros((3000, 256), np.float32), at_rows=np.arange(0, 6000, 2))
        client.delete("d")
        client.put("c", before["a"][:10])
        client.put("new", np.vstack([before["a"], before["b"]]))  # takes the pages that were freed
        assert client.similarity(before["b"][5], "b", top_k=1).indices.item() == 5
        received += blocks
    (tmp_path / "copy").mkdir()
    for block in received:
        with (tmp_path / "copy" / block.file).open("ab") as file:
            file.write(block.data)
    with Server(tokens, f"--data_dir={tmp_path}/copy") as server:
        client = connect(server, "acme")
        assert [tensor.name for tensor in client.list()] == list(before)
        assert all(np.array_equal(client.get(name), rows) for name, rows in before.items())


def test_backups_beside_writers_are_consistent_across_namespaces(tokens, back_up, tmp_path):
    stop, steps = threading.Event(), []

    def write(server):
        clients = connect(server, "acme"), connect(server, "plain")
        while not stop.is_set():
            for client in clients:
                client.put("step", np.full(200_000, len(steps)))
            clients[0].table("steps").upsert({"id": [len(steps)]})
            steps.append(1)

    with Server(tokens) as server:
        writer = threading.Thread(target=write, args=[server])
        writer.start()
        try:
            least = []
            for copy in range(3):
                wait_until(lambda copy=copy: len(steps) > 2 * copy)
                least.append(len(steps) - 1)
                assert back_up(server, tmp_path / str(copy))[0] == 0
        finally:
            stop.set()
            writer.join()
    for copy in range(3):
        database = sqlite3.connect(tmp_path / f"{copy}/tensors.db")
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        database.close()
        with Server(tokens, f"--data_dir={tmp_path}/{copy}") as server:
            [first], [second] = (set(connect(server, t).get("step")) for t in ("acme", "plain"))
            last = connect(server, "acme").table("steps").count() - 1
            assert least[copy] <= last <= second <= first <= last + 1


def test_only_an_admin_may_and_nothing_is_overwritten(tokens, back_up, tmp_path):
    with Server(tokens) as server:
        connect(server, "root").put("x", [1.0])  # admin includes write
        for token in ("acme", "plain", "reader"):
            status, said = back_up(server, tmp_path / "new", token)
            assert status == 1
            assert "admin token" in said
        assert names_in(tmp_path) == ["tokens"]

        for taken in (tmp_path, tmp_path / "tokens"):
            status, said = back_up(server, taken)
            assert status == 1
            assert "new or empty folder" in said
        assert (tmp_path / "tokens").read_text() == TOKENS

        (tmp_path / "empty").mkdir()
        assert back_up(server, tmp_path / "empty") == (0, "")
        assert names_in(tmp_path / "empty") == ["tensors.db"]


def test_a_backup_that_is_cut_off_leaves_nothing(back_up, tmp_path, monkeypatch):
    with Server() as server:
        connect(server, None).put("x", np.zeros(8 << 20, np.float32))
        touch = type(tmp_path).touch
        monkeypatch.setattr(
            type(tmp_path), "touch", lambda *a, **k: (server.process.kill(), touch(*a, **k))
        )
        assert back_up(server, tmp_path / "copy")[0] == 1
    assert names_in(tmp_path) == []


def test_a_server_in_memory_has_nothing_to_back_up(back_up, tmp_path):
    with Server("--in_memory") as server:
        status, said = back_up(server, tmp_path / "copy")
    assert status == 1
    assert "--in_memory" in said
    assert names_in(tmp_path) == []


def test_a_backup_that_is_told_to_end_leaves_nothing(tmp_path):
    script = """if True:
        import os, pathlib, signal
        from vecreduce.cli.main import main
        pathlib.Path.touch = lambda *_, **__: os.kill(os.getpid(), signal.SIGTERM)
        main()"""
    with Server() as server:
        command = [sys.executable, "-c", script, "backup", tmp_path, "--server", server.address]
        assert subprocess.run(command, cwd=PACKAGE / "src", timeout=60).returncode == 143
    assert names_in(tmp_path) == []
