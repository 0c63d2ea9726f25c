"""What servers do when their database is away, silent, restored, damaged or not theirs."""

import os
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import http_support
import numpy as np
import pytest
from fleet import append, fleet_fixture, run_server  # noqa: F401
from numpy.testing import assert_array_equal

import postgres
import vecreduce
from support import ROOT, Server, wait_until
from vecreduce.v1 import table_pb2


def regain_database(server):
    server.wire.refusing = False
    wait_until(lambda: server.metric("vecreduce_database_up") == 1)


def test_without_its_database_a_server_only_computes(fleet):
    a, b = fleet.start(), fleet.start()
    a.client.put("x", [1])
    a.lose_database()
    b.client.put("x", [2])
    with a.client.stream() as stream:
        for call in (
            lambda: a.client.get("x"),
            lambda: a.client.reduce([1.0], weights="x"),
            lambda: a.client.reduce([1], store={"values": "y"}),
            lambda: a.client.put("y", [1]),
            lambda: stream.reduce("x").result(),
            a.client.list,
        ):
            with pytest.raises(vecreduce.UnavailableError, match="cannot use its database"):
                call()
        assert stream.reduce([1, 2]).result().values == 3
    assert a.client.reduce([1, 2]).values == 3
    assert a.client.get_info().store_id
    assert a.metric("vecreduce_database_up") == 0
    wait_until(lambda: a.metric("vecreduce_database_lag_seconds") >= 1)

    regain_database(a)
    assert a.client.get("x").tolist() == [2]
    wait_until(lambda: a.metric("vecreduce_database_lag_seconds") == 0)


def test_max_staleness_allows_old_answers_for_so_long(fleet):
    a, lax = fleet.start(), fleet.start("--max_staleness=2s")
    for n in range(5):  # its writes are checked against the latest state
        a.client.put("x", [n], append=True)
        lax.client.put("x", [n], append=True, if_rows=2 * n + 1)
    lax.lose_database()
    a.client.put("x", [7])
    assert lax.client.reduce("x").values == 20
    with pytest.raises(vecreduce.UnavailableError):
        lax.client.put("x", [1])
    wait_until(lambda: lax.metric("vecreduce_database_lag_seconds") >= 2)
    with pytest.raises(vecreduce.UnavailableError):
        lax.client.reduce("x")
    regain_database(lax)
    assert lax.client.reduce("x").values == 7


# The purger's COMMIT would spring the trap too, but comes only once in ten seconds.
COMMIT = b"\0COMMIT\0"


@pytest.mark.parametrize("arrives", [True, False])
def test_a_commit_without_a_reply_is_looked_up(fleet, arrives):
    a, b = fleet.start(), fleet.start()
    a.client.put("x", [1])
    sprung = a.wire.trap(COMMIT, lambda link: link.cut(), deliver=arrives)
    if not arrives:
        with pytest.raises(grpc.RpcError, match="had no effect"):
            a.send(append("x", 2, "id"))
        assert a.client.get("x").tolist() == [1]
    assert a.send(append("x", 2, "id")).info.shape == [2]
    assert sprung.is_set()
    assert a.client.get("x").tolist() == b.client.get("x").tolist() == [1, 2]


def test_a_commit_that_cannot_be_looked_up_is_safe_to_retry(fleet):
    a, b = fleet.start(), fleet.start()
    a.client.put("x", [1])
    a.wire.trap(COMMIT, lambda link: a.lose_database(), deliver=True)
    with pytest.raises(grpc.RpcError, match="may or may not"):
        a.send(append("x", 2, "id"))
    regain_database(a)
    for server in a, b:
        assert server.send(append("x", 2, "id")).info.shape == [2]
        assert server.client.get("x").tolist() == [1, 2]


def test_a_server_that_stops_in_its_turn_holds_up_nobody_for_long(fleet):
    a, b = fleet.start(), fleet.start()
    a.client.put("x", [1])
    stopped = a.wire.trap(b"PGCOPY", lambda _: a.process.send_signal(signal.SIGSTOP), False)
    with ThreadPoolExecutor(13) as pool:
        write = pool.submit(a.send, append("x", 2, "id"))
        try:
            assert stopped.wait(30)
            queued = [pool.submit(b.send, append("x", 3, f"id{n}")) for n in range(12)]
            wait_until(lambda: b.calls("Put") == len(queued))
            assert b.client.get("x").tolist() == [1]
            assert not any(each.done() for each in queued)
            assert max(each.result().info.shape[0] for each in queued) == 13
        finally:
            a.process.send_signal(signal.SIGCONT)
        assert "ended a silent session" in b.log()
        assert write.exception().code() == grpc.StatusCode.UNAVAILABLE
    wait_until(lambda: a.metric("vecreduce_database_up") == 1)
    assert a.client.get("x").tolist() == [1] + [3] * 12


def test_silent_connections_are_replaced(fleet):
    a, b = fleet.start(), fleet.start()
    a.client.put("x", [1])
    b.client.list()
    b.wire.silence()
    a.client.put("x", [2])
    assert b.client.get("x").tolist() == [2]


def test_a_call_over_http_catches_up_within_its_deadline(fleet):
    a, b = fleet.start(), fleet.start("--http_listen=127.0.0.1:0")
    a.client.put("x", [1])
    assert http_support.call(b, "Get", {"name": "x"}).json["rows"]["ints"] == ["1"]
    b.wire.silence()
    late = http_support.call(
        b, "Get", {"name": "x"}, http_support.JSON | {"Connect-Timeout-Ms": "50"}
    )
    assert late.error == (504, "deadline_exceeded")
    assert b.metric("grpc_server_handling_seconds_sum", grpc_method="Get") < 1.5


def test_servers_load_anew_after_a_restore(fleet):
    a = fleet.start()
    a.send(append("x", 1, "kept"))
    a.client.table("t").upsert({"id": [1]})
    a.client.put("local", [9], persist=False)
    dump = fleet.cluster.run("pg_dump", "--clean", "--schema=vecreduce", fleet.url)
    a.send(append("x", 2, "lost"))
    a.client.put("later", [1])
    a.client.table("t").upsert({"id": [2]})
    a.client.table("later").upsert({"id": [2]})
    last = fleet.sql("SELECT max(version) FROM vecreduce.commits")

    a.lose_database()
    fleet.cluster.run("psql", "-X", "-1", "-v", "ON_ERROR_STOP=1", fleet.url, input=dump)
    fleet.sql(f"INSERT INTO vecreduce.commits VALUES ({last}, 1, now())")  # the same version again
    regain_database(a)
    assert [tensor.name for tensor in a.client.list()] == ["local", "x"]
    assert [table.name for table in a.client.tables()] == ["t"]
    assert (a.client.get("x").tolist(), a.client.table("t").count()) == ([1], 1)
    assert a.metric("vecreduce_database_reloads_total") == 1
    for write in append("x", 1, "kept"), append("x", 2, "lost"):
        a.send(write)
    assert a.client.get("x").tolist() == [1, 2]


@pytest.mark.parametrize("kind", ["table", "tensor"])
def test_a_retry_whose_first_attempt_is_lost_meanwhile_is_not_acknowledged(fleet, kind):
    a = fleet.start()
    a.client.put("x", [0])
    a.client.table("t").upsert({"id": [0]})
    dump = fleet.cluster.run("pg_dump", "--clean", "--schema=vecreduce", fleet.url)
    upsert = table_pb2.UpsertRequest(table="t", write_id="w", columns={"id": {"integers": [1]}})
    write = upsert if kind == "table" else append("x", 1, "w")
    a.send(write)

    def restore():
        time.sleep(0.5)  # for the retry's message to arrive
        fleet.cluster.run("psql", "-X", "-1", fleet.url, input=dump)
        assert (a.client.table("t").count(), len(a.client.get("x"))) == (1, 1)

    def held():
        return (a.client.table("t").get()["id"] if kind == "table" else a.client.get("x")).tolist()

    with pytest.raises(grpc.RpcError, match=r"(?s)UNAVAILABLE.*send it again"):
        a.send(write, before_end=restore)
    assert held() == [0]
    a.send(write)
    assert held() == [0, 1]


def test_a_server_that_was_away_too_long_loads_anew(fleet):
    away = fleet.start()
    away.client.put("gone", [1])
    away.client.table("t").upsert({"id": [1, 2]})
    away.lose_database()
    fleet.sql("UPDATE vecreduce.store SET keep = '0'")
    client = fleet.start().client
    client.delete("gone")
    client.table("t").delete(ids=[1])
    wait_until(lambda: fleet.sql("SELECT count(*) FROM vecreduce.rows") == "1")
    regain_database(away)
    assert (away.client.list(), away.client.table("t").get()["id"].tolist()) == ([], [2])
    assert away.metric("vecreduce_database_reloads_total") == 1


# What a server's purge does to the history once that is old, at a moment of the test's choosing.
PURGE = f"""DELETE FROM vecreduce.commits WHERE pg_try_advisory_xact_lock({0x5652_4544_0002})
  AND version < (SELECT max(version) FROM vecreduce.commits)"""


def test_a_load_that_outlasts_the_history_is_not_begun_again(fleet):
    slow, table = fleet.start(), fleet.start().client.table("t")
    slow.lose_database()
    table.upsert({"id": [1]})
    wait_until(lambda: fleet.sql(f"{PURGE}; SELECT count(*) FROM vecreduce.commits") == "1")

    def write_meanwhile(link):
        table.upsert({"id": [2]})
        fleet.sql(PURGE)
        link.silent = False

    loading = slow.wire.trap(b"SELECT number, hash, data", write_meanwhile, deliver=False)
    regain_database(slow)
    assert loading.wait(30)
    assert slow.client.table("t").get()["id"].tolist() == [1, 2]
    assert slow.metric("vecreduce_database_reloads_total") == 1


def test_a_server_does_not_follow_another_store(fleet):
    old = fleet.start()
    old.lose_database()
    fleet.sql("DROP SCHEMA vecreduce CASCADE")
    fleet.start()
    old.wire.refusing = False
    wait_until(lambda: "another store" in old.log())
    with pytest.raises(vecreduce.UnavailableError):
        old.client.list()


@pytest.mark.parametrize(
    ("statement", "flag", "message"),
    [
        ("UPDATE vecreduce.store SET format = 2", "--max_k=1", "format version 2, newer"),
        ("DELETE FROM vecreduce.chunks WHERE number = 1", "--max_k=1", "lacks bytes"),
        ("DELETE FROM vecreduce.rows WHERE number = 1", "--max_k=1", "vecreduce.rows"),
        ("SELECT", "--max_resident_bytes=16KiB", "--max_resident_bytes"),
    ],
)
def test_a_server_that_cannot_load_everything_does_not_start(fleet, statement, flag, message):
    with fleet.start() as server:
        server.client.put("x", np.zeros(5000))
        server.client.table("t").upsert({"id": [1, 2, 3]})
    fleet.sql(statement)
    status, output = run_server(f"--database={fleet.url}", flag)
    assert status == 1
    assert message in output


def test_a_server_waits_for_its_database_at_the_start(fleet):
    with postgres.Wire(fleet.cluster.port) as wire:
        wire.refusing = True
        threading.Timer(1, lambda: setattr(wire, "refusing", False)).start()
        with Server(f"--database={fleet.cluster.url(fleet.database, wire.port)}") as server:
            assert server.metric("vecreduce_database_up") == 1


@pytest.mark.parametrize(
    "argument",
    [
        "--database=postgresql://vecreduce:hunter2@127.0.0.1:PORT/postgres",
        "--database=postgresql://vecreduce@127.0.0.1:PORT/postgres?password=hunter2",
        "--database=postgresql://vecreduce@127.0.0.1:PORT/postgres?password=a&hunter2",
        "--database=postgresql://vecreduce:a@hunter2@127.0.0.1:PORT/postgres",
        "--database=postgresql://127.0.0.1:PORT/hunter2@127.0.0.1:PORT/postgres",
        "--database=postgresql://vecreduce:%hunter2@127.0.0.1:PORT/postgres",
        "--database=postgresql://127.0.0.1:hunter2/postgres",
        "--database=postgres:/vecreduce:hunter2@127.0.0.1:PORT",
        "--database=host=127.0.0.1 port=PORT user=vecreduce password=hunter2",
        "--database=host=127.0.0.1 port=PORT password=a hunter2",
        "--data_dir=postgresql://vecreduce:hunter2@127.0.0.1:PORT/postgres",
        "postgresql://vecreduce:hunter2@127.0.0.1:PORT/postgres",
    ],
)
def test_a_failed_start_does_not_show_the_password(argument, tmp_path):
    argument = argument.replace("PORT", str(postgres.shared().port))
    status, output = run_server(argument, cwd=tmp_path)
    assert status == 1
    assert "--database" in output
    assert "hunter2" not in output


def test_the_password_may_come_from_the_environment(fleet, monkeypatch):
    monkeypatch.setitem(os.environ, "PGPASSWORD", fleet.cluster.password)
    url = f"postgresql://vecreduce@127.0.0.1:{fleet.cluster.port}/{fleet.database}"
    with Server(f"--database={url}") as server, vecreduce.Client(server.address) as client:
        assert client.put("x", [1]).persistent


def contents(client):
    tensors = {
        tensor.name: (tensor.dtype, tensor.version, tensor.columns, client.get(tensor).tobytes())
        for tensor in client.list()
    }
    tables = {
        info.name: (info, client.table(info.name).get()["id"].tolist()) for info in client.tables()
    }
    return tensors, tables


def test_a_data_folder_is_copied_with_all_its_namespaces(fleet, tmp_path):
    (tmp_path / "tokens").write_text("acme write namespace=acme\nplain write\n")
    tokens, copy = f"--token_file={tmp_path}/tokens", f"--copy_from={tmp_path}/data"
    running = fleet.start(tokens)
    before = {}
    with Server(tokens, f"--data_dir={tmp_path}/data") as server:
        for token in "acme", "plain":
            client = vecreduce.Client(server.address, token=token)
            client.put("x", np.arange(9000.0).reshape(-1, 2) * len(token), columns=["a", token])
            client.table("t").upsert({"id": [token, "b", "c"], "v": np.eye(3)})
            client.table("t").delete(ids=["b"])
            before[token] = contents(client)
        assert "in use by another server" in run_server(f"--database={fleet.url}", copy)[1]

    assert run_server(f"--database={fleet.url}", copy)[0] == 0
    status, output = run_server(f"--database={fleet.url}", copy)
    assert (status, "already holds" in output) == (1, True)
    for server in running, fleet.start(tokens):
        assert {token: contents(server.connect(token=token)) for token in before} == before
    table = running.connect(token="acme").table("t")
    table.upsert({"id": ["acme"], "v": [[1.0, 2, 3]]})
    assert table.get()["id"].tolist() == ["c", "acme"]


@pytest.mark.parametrize("older", ["format1", "format2"])
def test_an_older_folder_is_copied_and_left_as_it_was(fleet, tmp_path, older):
    original = ROOT / "tests/data" / older
    assert (
        "not a data folder" in run_server(f"--database={fleet.url}", f"--copy_from={tmp_path}")[1]
    )
    folder = shutil.copytree(original, tmp_path / "data")
    assert run_server(f"--database={fleet.url}", f"--copy_from={folder}")[0] == 0
    assert (folder / "tensors.db").read_bytes() == (original / "tensors.db").read_bytes()
    copied = fleet.start().client
    assert_array_equal(copied.get("docs"), np.arange(6000).reshape(300, 20))
    with Server(f"--data_dir={folder}") as server, vecreduce.Client(server.address) as upgraded:
        assert contents(copied) == contents(upgraded)
