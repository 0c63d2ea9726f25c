"""Tables on disk, and in memory that runs short."""

import contextlib
import re
import shutil
import sqlite3
import threading

import numpy as np
import pytest
from table_calls import Calls, integers, refused, texts
from table_model import rows_of

import vecreduce
from postgres import STORAGES, storage_flag
from support import ROOT, Server, wait_until

MIB = 2**20


@contextlib.contextmanager
def serving(*flags):
    with Server(*flags) as server, vecreduce.Client(server.address) as client:
        yield server, client


def stop(server):
    server.process.terminate()
    assert server.process.wait(60) == 0


def resident(server):
    return server.metric("vecreduce_resident_bytes")


@pytest.fixture(params=STORAGES)
def stored(request, tmp_path):
    return storage_flag(request.param, tmp_path)


def test_a_repeat_gets_the_first_answer_even_after_a_kill(stored):
    writes = [
        ("Upsert", {"columns": {"id": integers(1, 2, 3)}, "only_new": True}),
        ("DropTable", {}),
        ("Upsert", {"columns": {"id": texts("a", "b", "c")}, "only_new": True}),
        ("Update", {"columns": {"id": texts("a"), "x": integers(5)}}),
        ("DeleteRows", {"ids": texts("a", "b", "z")}),
        ("Upsert", {"columns": {"id": texts("b"), "y": integers(6)}}),
    ]

    def make_all(server):
        with Calls(server) as call:
            return [call(m, table="t", write_id=str(i), **f) for i, (m, f) in enumerate(writes)]

    with Server(stored) as server:
        first = make_all(server)
        assert first[4].deleted == 2
        first[0].info.ClearField("columns")  # they went with the table
        assert make_all(server) == first
    with serving(stored) as (server, client):
        assert make_all(server) == first
        with Calls(server) as call, refused("ALREADY_EXISTS", "write_id"):
            call("DropTable", table="t", write_id="5")
        assert rows_of(client.table("t").get()) == [{"id": "c"}, {"id": "b", "y": 6}]


def test_a_table_in_memory_is_gone_after_a_restart(stored):
    with serving(stored) as (_, client):
        assert not client.table("brief").upsert({"id": [1]}, persist=False).persistent
        assert not client.table("brief").upsert({"id": [2]}).persistent
        kept = client.table("kept").upsert({"id": [1], "text": ["x"]})
    with serving(stored) as (_, client):
        assert client.tables() == [kept]
    with serving("--in_memory") as (_, client), pytest.raises(vecreduce.Error, match="data_dir"):
        client.table("t").upsert({"id": [1]}, persist=True)


@pytest.mark.parametrize("older", ["format1", "format2"])
def test_older_folders_open_whole_and_take_tables(tmp_path, older):
    for path in (ROOT / "tests/data" / older).glob("tensors.db*"):
        shutil.copy(path, tmp_path)
    docs = np.arange(6000, dtype=np.float32).reshape(300, 20)
    with serving(f"--data_dir={tmp_path}") as (_, client):
        tensors = repr(client.list())
        client.table("docs").upsert({"id": np.arange(300), "v": docs})
    with serving(f"--data_dir={tmp_path}") as (_, client):
        assert repr(client.list()) == tensors
        np.testing.assert_array_equal(client.get("docs"), docs)
        np.testing.assert_array_equal(client.table("docs").get()["v"], docs)
    with contextlib.closing(sqlite3.connect(tmp_path / "tensors.db")) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (3,)


def test_deleted_and_replaced_rows_leave_no_trace_on_disk(tmp_path):
    rng = np.random.default_rng(3)
    with serving(f"--data_dir={tmp_path}") as (server, client):
        client.table("dropped").upsert({"id": ["<dropped>"]})
        table, held = client.table("t"), {}
        for turn in range(40):
            ids = rng.choice(1500, rng.choice([1, 30, 400]), replace=False).tolist()
            if turn % 3 == 2:
                table.delete(ids)
                held = {id: text for id, text in held.items() if id not in ids}
                continue
            new = {
                id: f"<{turn}.{id}>" * rng.choice([1, 9, 700], p=[0.7, 0.28, 0.02]) for id in ids
            }
            table.upsert({"id": ids, "text": [*new.values()]})
            held |= new
        client.table("dropped").drop()
        stop(server)
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    marks = set(re.findall(rb"<(?:\d+\.\d+|dropped)>", stored))
    alive = {text[: text.index(">") + 1].encode() for text in held.values()}
    assert marks <= alive
    assert len(marks) > 0.9 * len(alive)  # a few lie across the end of a page
    with serving(f"--data_dir={tmp_path}") as (_, client):
        assert {row["id"]: row["text"] for row in rows_of(client.table("t").get())} == held


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE tables SET row_count = 1",
        "DELETE FROM tables",
        "DELETE FROM packs_1 WHERE last_order = 99",
        "UPDATE packs_1 SET last_order = 100 WHERE last_order = 99",
        "UPDATE packs_1 SET data = substr(data, 1, 5)",
    ],
)
def test_a_damaged_table_stops_the_start(tmp_path, damage):
    with serving(f"--data_dir={tmp_path}") as (server, client):
        client.table("t").upsert({"id": np.arange(100), "v": np.ones((100, 200))})
        stop(server)
    with contextlib.closing(sqlite3.connect(tmp_path / "tensors.db")) as db, db:
        db.execute(damage)
    with pytest.raises(pytest.fail.Exception, match="is damaged"):
        Server(f"--data_dir={tmp_path}")


def test_the_room_of_dead_rows_and_their_text_comes_back():
    with serving("--in_memory") as (server, client):
        table = client.table("t")
        for turn in range(4):
            info = table.upsert(
                {"id": np.arange(50), "text": [f"{turn}{i:9999}" for i in range(50)]}
            )
        assert info.size_bytes > 500_000
        wait_until(lambda: resident(server) == info.size_bytes)
        assert table.count({"text": f"3{7:9999}"}) == 1
        table.drop()
        wait_until(lambda: resident(server) == 0)


def test_tiny_tables_take_little_room():
    with serving("--in_memory", "--max_resident_bytes=4MiB") as (_, client):
        for i in range(100):
            client.table(f"t{i}").upsert({"id": ["a"], "text": ["b"], "v": [[1.0]]})
        client.table("wide").upsert({"id": [1]} | {f"c{i}": ["x"] for i in range(1023)})
        assert len(client.tables()) == 101


def test_a_full_server_takes_replacements_and_deletes(stored):
    flags = (stored, "--max_resident_bytes=1MiB")

    def rows(ids, turn):
        return {"id": ids, "text": [f"{turn:1000}" for _ in ids]}

    with serving(*flags) as (_, client):
        table, count = client.table("t"), 0
        for size in (500, 100, 20, 4, 1):
            with contextlib.suppress(vecreduce.ResourceExhaustedError):
                while count < 2000:
                    count = table.upsert(rows(range(count, count + size), 0)).rows
        assert MIB - 2000 < table.info().size_bytes <= MIB
        for turn in range(5):
            table.upsert(rows(range(count), turn))
        with pytest.raises(vecreduce.ResourceExhaustedError, match="max_resident_bytes"):
            table.upsert(rows([count], 0))
    with serving(*flags) as (_, client):
        assert client.table("t").delete(where={"id": {"$lt": 100}}) == 100
        assert client.table("other").upsert(rows(range(80), 0)).rows == 80


def test_a_refusal_says_what_the_live_rows_need():
    with serving("--in_memory", "--max_resident_bytes=1MiB") as (_, client):
        table = client.table("t")
        table.upsert({"id": range(10_000)})
        # The table and its column, and for each row 80 bytes and an id.
        needed = 2 * 2048 + 20_000 * (80 + 9)
        with pytest.raises(vecreduce.ResourceExhaustedError, match=f"table needs {needed} bytes"):
            table.upsert({"id": range(20_000)})


def test_searches_go_on_while_a_table_with_no_room_for_a_copy_is_compacted():
    rng = np.random.default_rng(5)
    count, width = 3000, 4096
    vectors = rng.standard_normal((count, width), np.float32)
    # Rows whose id is a multiple of 3 are never written again, so they slide down.
    steady = np.arange(0, count, 3)
    others = np.setdiff1d(np.arange(count), steady)

    def rows(ids):
        return {
            "id": [f"r{i}" for i in ids],
            "v": vectors[ids],
            "n": [None if i % 5 == 0 else int(i) for i in ids],
            "tags": [[f"t{i}"] * (i % 4) for i in ids],
        }

    failures, done = [], threading.Event()

    def search():
        try:
            for i in rng.choice(steady, 10_000).tolist():
                where = {"tags": {"$contains": f"t{i}"}} if i % 8 == 1 else None
                found = client.similarity(
                    vectors[i], table["v"], top_k=2, columns=["n", "tags"], where=where
                )
                best = {name: values[:1] for name, values in found.columns.items()}
                assert rows_of({"id": found.ids[:1]} | best) == rows_of(
                    {name: values for name, values in rows([i]).items() if name != "v"}
                )
                assert found.scores[0] == pytest.approx(1)
                assert found.ids[1] != found.ids[0]
                if done.is_set():
                    return
        except BaseException as failure:
            failures.append(failure)

    with serving("--in_memory", "--max_resident_bytes=56MiB") as (server, client):
        table = client.table("t")
        size = table.upsert(rows(np.arange(count))).size_bytes
        assert size > 47 * MIB
        searcher = threading.Thread(target=search)
        searcher.start()
        try:
            for ids in np.split(np.tile(others, 3), 12):
                table.upsert(rows(ids))
            wait_until(lambda: resident(server) < 1.02 * size)
        finally:
            done.set()
            searcher.join()
        assert not failures
        held, wanted = table.get(), rows(np.append(steady, others))
        np.testing.assert_array_equal(held.pop("v"), wanted.pop("v"))
        assert rows_of(held) == rows_of(wanted)


def test_a_large_write_that_fails_late_leaves_nothing_and_a_sound_one_outlives_a_kill(stored):
    vectors = np.random.default_rng(1).standard_normal((700, 4096))
    rows = {"id": np.arange(700), "v": vectors}
    with serving(stored) as (server, client):
        table = client.table("t")
        before = table.upsert({"id": [5], "v": np.zeros((1, 4096), np.float32)})
        with pytest.raises(vecreduce.InvalidArgumentError, match="699"):
            table.upsert(rows | {"v": vectors * np.append(np.ones(699), 1e300)[:, None]})
        assert resident(server) == before.size_bytes
        assert [*table.get([4, 5], columns=[])["id"]] == [5]
        table.upsert(rows)
    with serving(stored) as (_, client):
        np.testing.assert_array_equal(client.table("t").get()["v"], vectors.astype(np.float32))


def test_a_stalled_download_keeps_its_rows_and_the_room_comes_back_after_it():
    vectors = np.arange(20, dtype=np.float32).repeat(2**18).reshape(20, -1)
    with serving("--in_memory", "--max_resident_bytes=21MiB") as (server, client):
        table, other = client.table("t"), client.table("other")
        table.upsert({"id": np.arange(20), "v": vectors})
        with Calls(server) as call:
            replies = call.stream("GetRows", [{"table": "t", "raw": True}])
            blocks = [next(replies)]
            assert table.delete([0, 1, 2]) == 3
            with contextlib.suppress(vecreduce.ResourceExhaustedError):
                other.upsert({"id": [0, 1], "v": vectors[:2]})
            blocks += replies
        assert b"".join(block.columns["v"].tensor.data for block in blocks) == vectors.tobytes()
        assert other.upsert({"id": [0, 1], "v": vectors[:2]}).rows == 2
        np.testing.assert_array_equal(table.get()["v"], vectors[3:])
