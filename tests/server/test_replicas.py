"""Servers on one PostgreSQL database answer as one server would."""

import contextlib
import http.client
import json
import queue
import re
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from fleet import append, fleet_fixture  # noqa: F401
from http_support import JSON, path_of
from numpy.testing import assert_array_equal

import vecreduce
from support import wait_until
from vecreduce.cli.main import main
from vecreduce.v1 import tensor_pb2

KIB = 1 << 10


def floats(kib, value=1):
    return np.full(kib * KIB // 4, value, np.float32)


def rows_of(table):
    rows = table.get()
    return list(zip(rows["id"].tolist(), rows["n"].tolist(), strict=True))


def test_servers_that_start_together_make_one_store(fleet):
    with ThreadPoolExecutor(3) as pool:
        servers = list(pool.map(lambda _: fleet.start(), range(3)))
    ids = {server.client.get_info().store_id for server in servers}
    assert ids == {fleet.sql("SELECT id FROM vecreduce.store")}


def test_random_writes_to_tensors_reach_every_server(fleet):
    """Rows shorter and longer than a chunk, and a server that reads many writes at a time."""
    a, b, idle = fleet.start(), fleet.start(), fleet.start()
    idle.lose_database()
    rng = np.random.default_rng(1)
    shapes = {"v": (), "m": (40,), "wide": (3000,), "cube": (3, 0)}
    model = {}
    for step in range(120):
        writer, reader = (a, b) if rng.random() < 0.5 else (b, a)
        name = rng.choice(list(shapes)).item()
        count = int(rng.integers(0, 6 if name == "wide" else 3000 if name == "v" else 90))
        rows = rng.standard_normal((count, *shapes[name]), np.float32)
        kind = rng.choice(["replace", "append", "overwrite", "delete"], p=[0.05, 0.45, 0.45, 0.05])
        if name not in model or kind == "replace":
            written, model[name] = writer.client.put(name, rows), rows
        elif kind == "append":
            written = writer.client.put(name, rows, append=True)
            model[name] = np.concatenate([model[name], rows])
        elif kind == "overwrite":
            at = rng.permutation(len(model[name]))[:count]
            written = writer.client.put(name, rows[: len(at)], at_rows=at)
            model[name][at] = rows[: len(at)]
        else:
            writer.client.delete(name)
            del model[name]
            assert name not in [tensor.name for tensor in reader.client.list()]
            continue
        assert_array_equal(reader.client.get(name), model[name])
        assert reader.client.tensor(name).version == written.version
        if step == 30:
            idle.wire.refusing = False
            wait_until(lambda: idle.metric("vecreduce_database_up") == 1)
            idle.lose_database()

    idle.wire.refusing = False
    wait_until(lambda: idle.metric("vecreduce_database_up") == 1)
    query = rng.standard_normal(40, np.float32)
    scores = a.client.similarity(query, model["m"]).scores
    for server in a, b, idle, fleet.start():
        assert [tensor.name for tensor in server.client.list()] == sorted(model)
        for name, rows in model.items():
            assert_array_equal(server.client.get(name), rows)
        assert_array_equal(server.client.similarity(query, "m").scores, scores)
        assert server.metric("vecreduce_database_reloads_total") == 0
        assert "cannot hold" not in server.log()


def test_changes_travel_without_the_rest_of_their_tensor(fleet):
    a, b = fleet.start(), fleet.start()
    a.client.put("x", np.zeros((8192, 256), np.float32))
    b.client.list()
    before = a.wire.bytes + b.wire.bytes
    a.client.put("x", np.ones((1, 256), np.float32), append=True)
    a.client.put("x", np.ones((1, 256), np.float32), at_rows=[77])
    assert b.client.reduce("x", axis=None).values == 512
    assert a.wire.bytes + b.wire.bytes - before < 128 * KIB


def test_random_writes_to_tables_reach_every_server(fleet):
    a, b, idle = fleet.start(), fleet.start(), fleet.start()
    a.client.table("t").upsert({"id": [0], "n": [0]})
    idle.client.list()
    idle.lose_database()
    rng = np.random.default_rng(2)
    model = {0: 0}
    for step in range(1, 80):
        writer, reader = (a, b) if rng.random() < 0.5 else (b, a)
        table = writer.client.table("t")
        ids = rng.choice(60, rng.integers(1, 20), replace=False).tolist()
        if rng.random() < 0.7:
            table.upsert({"id": ids, "n": [step] * len(ids), f"c{step // 30}": ["x"] * len(ids)})
            model = {id: n for id, n in model.items() if id not in ids} | dict.fromkeys(ids, step)
        else:
            table.delete(ids=ids)
            model = {id: n for id, n in model.items() if id not in ids}
        assert rows_of(reader.client.table("t")) == list(model.items())

    idle.wire.refusing = False
    wait_until(lambda: idle.metric("vecreduce_database_up") == 1)
    for server in idle, fleet.start():
        assert rows_of(server.client.table("t")) == list(model.items())
        assert server.client.table("t").info() == a.client.table("t").info()
    b.client.table("t").drop()
    with pytest.raises(vecreduce.NotFoundError):
        idle.client.table("t").count()


def test_a_small_write_reads_little_of_a_large_table(fleet):
    """Even while PostgreSQL has no statistics of it."""
    read = (
        "SELECT sum(idx_tup_fetch + seq_tup_read) FROM pg_stat_user_tables WHERE relname = 'rows'"
    )
    with fleet.start() as server:
        server.client.table("t").upsert({"id": np.arange(5000)})
        server.client.table("t").upsert({"id": np.arange(50)})
    wait_until(lambda: fleet.sql(read) != "0")  # sessions report as they end
    assert int(fleet.sql(read)) <= 200


def test_a_retry_on_another_server_changes_nothing(fleet):
    a, b = fleet.start(), fleet.start()
    first = a.send(append("x", 1, "one", if_rows=0))
    a.send(tensor_pb2.DeleteRequest(name="y", write_id="two"))
    a.client.put("y", [2])
    for server in b, fleet.start():
        assert server.send(append("x", 1, "one", if_rows=0)) == first
        server.send(tensor_pb2.DeleteRequest(name="y", write_id="two"))
        assert (server.client.get("x").tolist(), server.client.get("y").tolist()) == ([1], [2])


def test_calls_over_http_see_the_latest_write(fleet):
    a, b = fleet.start(), fleet.start("--http_listen=127.0.0.1:0")
    address = re.search(r"http_listen=(\S+)", b.log())[1]
    with contextlib.closing(http.client.HTTPConnection(address, timeout=30)) as door:
        for n in range(1, 10):
            a.client.put("x", [1.0], append=True)
            door.request("POST", path_of("Reduce"), '{"input": {"name": "x"}}', JSON)
            assert json.load(door.getresponse())["values"]["doubles"] == [n]


def test_a_name_is_durable_everywhere_or_local(fleet):
    a, b = fleet.start(), fleet.start()
    a.client.put("x", [1], ttl=60)
    b.client.delete("x")
    assert (a.client.get("x").tolist(), b.client.list()) == ([1], [])

    b.client.put("x", [2], append=True)
    assert (a.client.get("x").tolist(), a.client.tensor("x").persistent) == ([2], True)
    a.client.reduce([3, 4], store={"values": "x"})
    assert b.client.get("x").tolist() == [7]

    b.client.put("x", [5], persist=False)
    assert (a.client.list(), b.client.get("x").tolist()) == ([], [5])


def test_a_server_without_room_says_so_and_recovers(fleet):
    large, small = fleet.start(), fleet.start("--max_resident_bytes=100KiB")
    large.client.put("other", [1])
    large.client.put("x", floats(30))
    small.client.put("local", floats(50), persist=False)
    large.client.put("x", floats(30), append=True)

    for call in (
        lambda: small.client.get("x"),
        lambda: small.client.reduce("x"),
        lambda: small.client.put("x", floats(1), append=True),
    ):
        with pytest.raises(vecreduce.UnavailableError, match="max_resident_bytes"):
            call()
    with pytest.raises(vecreduce.ResourceExhaustedError, match="adds nothing more"):
        small.client.put("more", [1])
    large.client.put("x", floats(1), append=True)
    assert small.client.tensor("x").shape == floats(61).shape
    assert small.client.get("other").tolist() == [1]
    assert small.metric("vecreduce_database_absent") == 1

    small.client.delete("local")
    wait_until(lambda: small.metric("vecreduce_database_absent") == 0)
    assert_array_equal(small.client.get("x"), floats(61))

    large.client.put("x", floats(70, 2))  # which fits only in place of the old one
    assert_array_equal(small.client.get("x"), floats(70, 2))
    large.client.put("x", floats(200))
    small.client.delete("x")
    assert [tensor.name for tensor in large.client.list()] == ["other"]
    assert small.metric("vecreduce_database_absent") == 0


def test_a_server_without_room_for_a_table_says_so_and_recovers(fleet):
    large, small = fleet.start(), fleet.start("--max_resident_bytes=1MiB")
    table = large.client.table("t")
    table.upsert({"id": [0], "v": np.ones((1, 256), np.float32)})
    assert small.client.table("t").count() == 1
    table.upsert({"id": np.arange(2000), "v": np.ones((2000, 256), np.float32)})
    for call in lambda t: t.count(), lambda t: t.delete(ids=[0]):
        with pytest.raises(vecreduce.UnavailableError, match="max_resident_bytes"):
            call(small.client.table("t"))
    assert small.client.tables() == large.client.tables()
    table.delete(ids=np.arange(5, 2000))
    wait_until(lambda: small.metric("vecreduce_database_absent") == 0)
    assert small.client.table("t").get()["id"].tolist() == [0, 1, 2, 3, 4]


def test_namespaces_and_their_quotas_hold_across_servers(fleet, tmp_path):
    (tmp_path / "tokens").write_text("acme write namespace=acme max_bytes=100KiB\nplain write\n")
    a, b = (fleet.start(f"--token_file={tmp_path}/tokens") for _ in range(2))
    messages = queue.SimpleQueue()
    with grpc.insecure_channel(b.address) as channel:
        slow = channel.stream_unary("/vecreduce.v1.TensorService/Put").future(
            iter(messages.get, None), metadata=[("authorization", "Bearer acme")]
        )
        rows = tensor_pb2.Tensor(floats=floats(60))
        messages.put(tensor_pb2.PutRequest(name="y", rows=rows).SerializeToString())
        wait_until(lambda: b.metric("vecreduce_resident_bytes") > 0)
        a.connect(token="acme").put("x", floats(60))
        messages.put(None)
        assert slow.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert "max_bytes" in slow.details()
    assert [tensor.name for tensor in b.connect(token="acme").list()] == ["x"]
    assert b.connect(token="plain").list() == []


def test_a_backup_is_left_to_postgresql(fleet, tmp_path, capsys):
    assert main(["backup", str(tmp_path / "copy"), "--server", fleet.start().address]) == 1
    assert "pg_dump" in capsys.readouterr().err
    assert not (tmp_path / "copy").exists()


def test_an_overwrite_does_not_wait_for_a_call_on_an_older_version(fleet):
    a, b = fleet.start(), fleet.start("--max_batch_delay=3s")
    a.client.put("x", [1, 2])
    with ThreadPoolExecutor() as pool:
        total = pool.submit(b.client.reduce, "x")
        wait_until(lambda: b.metric("vecreduce_queue_requests") == 1)
        a.client.put("x", [3], append=True)
        a.client.put("x", [10], at_rows=[0])
        assert b.client.get("x").tolist() == [10, 2, 3]
        assert not total.done()
        assert total.result().values == 3


def test_what_is_deleted_is_erased(fleet):
    first = fleet.start()
    fleet.sql("UPDATE vecreduce.store SET keep = '0'")
    first.kill()
    client = fleet.start().client
    for name in "gone", "replaced", "replaced", "kept":
        client.put(name, floats(63))  # eight chunks
    client.put("kept", [5], at_rows=[0])
    client.delete("gone")
    for name in "dropped", "t", "t":
        client.table(name).upsert({"id": np.arange(9000), "n": np.arange(9000)})
    client.table("t").delete(where={"n": {"$gte": 10}})
    client.table("dropped").drop()

    tables = ["chunks", "rows", "commits", "dropped", "tensor_changes", "table_changes"]
    counts = "SELECT " + ", ".join(f"(SELECT count(*) FROM vecreduce.{name})" for name in tables)
    wait_until(lambda: fleet.sql(counts) == "16|10|1|0|0|0")
    fresh = fleet.start().client
    assert fresh.get("kept")[:2].tolist() == [5, 1]
    assert rows_of(fresh.table("t")) == [(n, n) for n in range(10)]


def test_a_round_robin_client_uses_what_is_durable_and_nothing_else(fleet):
    a, b = fleet.start(), fleet.start()
    local = a.client.put("local", floats(1), persist=False)
    with vecreduce.Client(f"ipv4:{a.address},{b.address}", round_robin=True) as spread:
        for n in range(20):
            spread.table("t").upsert({"id": [1], "n": [n]})
            assert rows_of(spread.table("t")) == [(1, n)]
            assert spread.get(spread.put("x", [n])) == [n]
        assert min(a.calls("Upsert") + a.calls("GetRows"), b.calls("Upsert") + b.calls("GetRows"))
        for misuse in (lambda: spread.get("local"), lambda: spread.put("y", [1], ttl=60)):
            with pytest.raises(vecreduce.FailedPreconditionError, match="only what is durable"):
                misuse()
    assert b.client.get(a.client.tensor("x")) == [19]
    with pytest.raises(vecreduce.FailedPreconditionError, match="is from the server at"):
        b.client.get(local)
    assert_array_equal(b.client.get(b.client.put("copy", local)), floats(1))
