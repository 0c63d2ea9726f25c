"""Shards that are missing, slow, misconfigured, guarded, busy or being written to."""

import contextlib
import http.client
import json
import re
import signal
import subprocess
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest
from sharding import Shards, column

import vecreduce
from postgres import Wire, free_port, shared
from support import SERVER, Server, need, run, wait_until
from vecreduce.v1 import peer_pb2

ROWS = 40
EYE = np.eye(ROWS, dtype=np.float32)
SEARCH = {"queries": {"floats": [1] * ROWS}, "corpus": column("vector"), "top_k": ROWS}
READS = [("Similarity", SEARCH), ("CountRows", {"table": "docs"}), ("GetRows", {"table": "docs"})]
NO_RETRY = vecreduce.Retry(attempts=1)


@pytest.fixture
def postgres():
    return shared()


@pytest.fixture
def url(postgres):
    return postgres.url(postgres.create())


def rows(round_=0):
    return {"id": np.arange(ROWS), "vector": EYE, "round": np.full(ROWS, round_)}


def fill(address, round_=0, **options):
    with vecreduce.Client(address, **options) as client:
        client.table("docs").upsert(rows(round_))


def found_ids(door):
    return list(door.call("Similarity", SEARCH).ids.integers)


def test_a_missing_shard_gives_no_part_of_an_answer(url):
    with Shards(url, 2, start=[0]) as shards:
        door = shards.door(0)
        assert door.call("GetInfo", {}).store_id
        shards.start(1)
        fill(shards.addresses[0])
        assert found_ids(door) == list(range(ROWS))

        shards.servers[1].kill()
        delete = {"table": "docs", "where": {"column": "round", "eq": {"integer": 0}}}
        for method, request in [*READS, ("DeleteRows", delete)]:
            code, message = door.failure(method, request)
            assert code == "UNAVAILABLE"
            assert f"shard 1/2 at {shards.addresses[1]}" in message
        assert shards.servers[0].metric("vecreduce_peer_failures_total", shard=1) == 4
        assert door.call("Normalize", {"input": {"floats": [3, 4]}}).norms.floats == [5]

        shards.start(1)
        assert found_ids(door) == list(range(ROWS))


def test_each_shard_holds_a_share_and_their_number_can_change(url):
    wide = np.ones((3000, 512), np.float32)
    with Server(f"--database={url}") as whole:
        with vecreduce.Client(whole.address) as client:
            client.table("docs").upsert({"id": np.arange(3000), "vector": wide})
        size = whole.metric("vecreduce_resident_bytes")
    for count in 2, 3:
        with Shards(url, count) as shards, vecreduce.Client(shards.addresses[1]) as client:
            assert client.table("docs").count() == 3000
            assert all(s.metric("vecreduce_resident_bytes") < 0.8 * size for s in shards.servers)


@pytest.mark.parametrize("limit", ["--max_resident_bytes", "max_bytes"])
def test_a_write_is_refused_if_another_shard_has_no_room_for_it(url, tmp_path, limit):
    token, tokens = "t" * 32, tmp_path / "tokens"
    tokens.write_text(f"{token} write " + "max_bytes=200000" * (limit == "max_bytes"))
    flags = [f"--token_file={tokens}"] + [f"{limit}=200000"] * (limit != "max_bytes")
    # The ids of shard 1, by the hash in docs/tables.md. Shard 0 takes the writes and stays empty.
    hashes = (zlib.crc32(i.to_bytes(8, "little")) * 0x9E3779B97F4A7C15 for i in range(400))
    ids = [i for i, product in enumerate(hashes) if (product >> 32) % 2 == 1]

    def wide(some):
        return {"id": some, "vector": np.ones((len(some), 500), np.float32)}

    with (
        Shards(url, 2, *flags) as shards,
        vecreduce.Client(shards.addresses[0], token=token, retry=NO_RETRY) as client,
    ):
        docs = client.table("docs")

        def refused(write, rows):
            with pytest.raises(vecreduce.ResourceExhaustedError, match=f"shard 1/2.*{limit}"):
                write(rows)

        refused(docs.upsert, wide(ids[:100]))
        assert not client.tables()
        assert docs.upsert(wide(ids[:92])).size_bytes == 6144 + 92 * 2098  # no other row fits
        refused(docs.upsert, wide(ids[92:93]))
        refused(docs.update, {"id": ids[:1], "more": [1]})
        for _ in range(3):
            docs.upsert(wide(ids[:92]))
        assert docs.delete(ids[:10]) == 10
        refused(docs.update, {"id": ids[10:11], "more": np.ones((1, 100), np.float32)})
        refused(docs.update, {"id": ids[10:11], "text": ["x" * 30000]})
        docs.upsert(wide(ids[92:102]))
        assert docs.get(columns=[])["id"].tolist() == ids[10:102]


def test_rows_past_one_message_go_in_pages(url):
    ids = [f"{number:0200}" for number in range(3000)]
    wide = np.random.default_rng(1).standard_normal((3000, 256), np.float32)
    limits = ["--max_message_bytes=256KiB", "--max_queue_bytes=32MiB"]
    with Shards(url, 2, *limits) as shards, vecreduce.Client(shards.addresses[0]) as client:
        docs = client.table("docs")
        docs.upsert({"id": ids, "vector": wide})
        docs.update({"id": ids[::-1], "year": np.arange(3000)})
        back = docs.get()
        assert list(back["id"]) == ids[::-1]
        np.testing.assert_array_equal(back["vector"], wide[::-1])


def test_deadlines_and_cancellation_end_the_wait_for_a_silent_shard(url):
    with Shards(url, 2) as shards:
        fill(shards.addresses[0])
        door, first = shards.door(0), shards.servers[0]

        def unanswered(method):
            ended = first.metric("grpc_server_handled_total", grpc_method=method)
            return first.calls(method) - ended

        shards.servers[1].process.send_signal(signal.SIGSTOP)
        for method, request in READS:
            assert door.failure(method, request, timeout=0.1)[0] == "DEADLINE_EXCEEDED"
            call = door.replies(method, request)
            wait_until(lambda method=method: first.calls(method) == 2)
            call.cancel()
            wait_until(lambda method=method: unanswered(method) == 0)
        shards.servers[1].process.send_signal(signal.SIGCONT)
        assert found_ids(door) == list(range(ROWS))


def test_a_shard_stops_cleanly_while_its_peer_is_linked_to_it(url):
    with Shards(url, 2, "--shutdown_grace=1m") as shards:
        fill(shards.addresses[0])
        for index in 0, 1:
            assert len(found_ids(shards.door(index))) == ROWS
        for server in shards.servers:
            server.process.terminate()
            assert server.process.wait(20) == 0


def test_a_wrong_peer_is_detected(url, postgres):
    other = f"--database={postgres.url(postgres.create())}"
    with Shards(url, 2) as shards:
        fill(shards.addresses[0])
        three = ["--shard=1/3", f"--peers={','.join(shards.addresses)},127.0.0.1:1"]
        for start, said in [
            (lambda: shards.start(1, "--shard=0/2"), "--shard=0/2"),
            (lambda: shards.start(1, *three), "--shard=1/3"),
            (lambda: shards.start(1, other), "another --database"),
            (lambda: Server(f"--database={url}", f"--listen={shards.addresses[1]}"), "without"),
        ]:
            shards.servers[1].kill()
            with start():
                code, message = shards.door(0).failure("Similarity", SEARCH)
            assert code == "FAILED_PRECONDITION"
            assert said in message


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--shard=0/2 --peers=a:1,b:1", "--database"),
        ("DATABASE --shard=0/2", "--peers"),
        ("DATABASE --shard=0/2 --peers=a:1", "2 addresses"),
        ("DATABASE --shard=0/2 --peers=a:1,a:1", "twice"),
        ("DATABASE --shard=0/2 --peers=a:1,b", "HOST:PORT"),
        ("DATABASE --shard=2/2 --peers=a:1,b:1", "from 0"),
        ("DATABASE --shard=1 --peers=a:1,b:1", "I/N"),
        ("DATABASE --shard= --peers=a:1,b:1", "empty"),
        ("DATABASE --peers=a:1,b:1", "--shard"),
        ("DATABASE --shard=0/2 --peers=a:1,b:1 --peer_ca=ca.crt", "--tls_cert"),
    ],
)
def test_flags_are_checked(postgres, flags, said):
    flags = flags.replace("DATABASE", f"--database={postgres.url('none')}").split()
    command = [SERVER, "--listen=127.0.0.1:0", "--metrics_listen=", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=20)
    assert done.returncode == 1
    assert said in done.stderr


def test_a_table_must_be_durable(url):
    with Shards(url, 2) as shards:
        request = {"table": "docs", "columns": {"id": {"integers": [1]}}, "persist": False}
        assert "shard" in shards.door(0).failure("Upsert", request)[1]


def test_peers_honour_tls_tokens_and_namespaces(url, tmp_path):
    need("openssl")
    key, certificate, tokens = tmp_path / "key", tmp_path / "certificate", tmp_path / "tokens"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    run(*make.split(), "-addext", "subjectAltName=DNS:shards", "-keyout", key, "-out", certificate)
    acme, reader, other = "a" * 32, "r" * 32, "o" * 32
    lines = [f"{acme} write namespace=acme", f"{other} write", f"{reader} read namespace=acme"]
    tokens.write_text("\n".join(lines))
    files = {"tls_cert": certificate, "tls_key": key, "tls_client_ca": certificate}
    flags = [f"--{flag}={path}" for flag, path in files.items()]
    flags += [f"--peer_ca={certificate}", "--peer_name=shards", f"--token_file={tokens}"]
    tls = vecreduce.Tls(certificate, certificate, key, server_name="shards")

    def rounds_seen(token):
        with vecreduce.Client(shards.addresses[0], tls=tls, token=token, retry=NO_RETRY) as client:
            corpus = client.table("docs")["vector"]
            found = client.similarity(EYE[0], corpus, top_k=ROWS, columns=["round"])
            return found.columns["round"].tolist()

    with Shards(url, 2, *flags) as shards:
        fill(shards.addresses[0], 1, tls=tls, token=acme)
        fill(shards.addresses[1], 2, tls=tls, token=other)
        assert rounds_seen(acme) == rounds_seen(reader) == [1] * ROWS
        assert rounds_seen(other) == [2] * ROWS

        # A peer goes by its own tokens, and is checked by its certificate.
        (tmp_path / "fewer").write_text("\n".join(lines[:2]))
        shards.servers[1].kill()
        shards.start(1, f"--token_file={tmp_path}/fewer")
        with pytest.raises(vecreduce.UnauthenticatedError, match="shard 1/2"):
            rounds_seen(reader)
        assert rounds_seen(acme) == [1] * ROWS
        shards.servers[0].kill()
        shards.start(0, "--peer_name=another")
        with pytest.raises(vecreduce.UnavailableError, match="shard 1/2"):
            rounds_seen(acme)


@pytest.mark.parametrize("header", ["Bearer \ts3cret\t", "Bearer \u201cs3cret\u201d"])
def test_an_odd_header_does_not_reach_a_peer(url, tmp_path, header):
    (tmp_path / "tokens").write_text("s3cret write")
    flags = [f"--token_file={tmp_path}/tokens"] if header.isascii() else []
    with Shards(url, 2, "--http_listen=127.0.0.1:0", *flags) as shards:
        fill(shards.addresses[0], token="s3cret")
        address = re.search(r"http_listen=(\S+)", shards.servers[0].log())[1]
        with contextlib.closing(http.client.HTTPConnection(address)) as connection:
            request = {"table": "docs", "where": {"column": "round", "exists": True}}
            headers = {"content-type": "application/json", "authorization": header.encode()}
            connection.request(
                "POST", "/vecreduce.v1.TableService/CountRows", json.dumps(request), headers
            )
            assert json.load(connection.getresponse())["count"] == str(ROWS)
        assert "s3cret" not in shards.servers[0].log()


def test_a_bad_part_fails_alone_and_none_writes(url):
    with Shards(url, 2) as shards:
        fill(shards.addresses[0])
        door = shards.door(0)
        version = door.call("CountRows", {"table": "docs"}).version
        groups = {"values": column("vector"), "keys": column("round"), "op": "OP_COUNT"}
        search = {"queries": {"floats": [1] * ROWS}, "corpus": column("vector"), "top_k": 1}
        kinds = [
            {"similarity": search | {"output": {"store": {"scores": "kept"}}}},
            {"similarity": {"queries": {"floats": [1]}}},
            {"groups": {"request": groups | {"op": "OP_SUM"}, "tallies": True}},
            {"groups": {"request": groups, "tallies": True, "centers": b"x"}},
            {"groups": {"request": groups, "tallies": True, "exact_cells": [ROWS]}},
            {"rows": {"columns": [3], "limit": 1}},
            {"rows": {"ids": b"\x02x", "limit": 1}},
            {"counts": {"before": [5, 1]}},
            {"similarity": search},
        ]
        parts = [peer_pb2.Part(table="docs", version=version, **kind) for kind in kinds]
        parts = [b"\xff", *(part.SerializeToString() for part in parts)]
        store_id = door.call("GetInfo", {}).store_id
        request = peer_pb2.AskRequest(
            addressee={"protocol": 1, "shards": 2, "store_id": store_id},
            questions=[{"id": number, "part": part} for number, part in enumerate(parts, 1)],
        )
        codes = {
            r.id: r.error.code for batch in door.replies("Ask", request) for r in batch.replies
        }
        assert [codes[number] for number in sorted(codes)] == [3, 7, 3, 3, 3, 3, 3, 3, 3, 0]
        assert not door.call("List", {}).tensors


def test_a_call_starts_again_if_a_shard_lacks_its_version(postgres):
    database = postgres.create()
    url = postgres.url(database)
    with Wire(postgres.port) as wire, Shards(url, 2, start=[1]) as shards:
        first = shards.start(
            0, f"--database={postgres.url(database, wire.port)}", "--max_staleness=1h"
        )
        door, search = shards.door(0), SEARCH | {"columns": ["round"]}
        fill(first.address, 1)
        wire.refusing = True
        wire.cut()
        with Server(f"--database={url}") as whole:
            fill(whole.address, 2)
        shards.servers[1].kill()
        shards.start(1)  # which loads the second version alone
        assert door.failure("Similarity", search)[0] == "UNAVAILABLE"
        assert first.metric("vecreduce_shard_restarts_total") > 0
        wire.refusing = False
        with vecreduce.Client(first.address) as client:
            assert client.table("docs").get()["round"].tolist() == [2] * ROWS


def test_calls_see_one_version_while_every_shard_is_full_of_reads_and_writes(url):
    """More calls wait on each shard than it has threads for them, and none is retried."""
    rounds, done = iter(range(1, 10**6)), threading.Event()

    def write(client, docs):
        docs.upsert(rows(next(rounds)))

    def search(client, docs):
        seen = client.similarity(EYE[0], docs["vector"], top_k=99, columns=["round"])
        assert len(set(seen.columns["round"][:ROWS])) == 1
        assert set(seen.ids) == {None, *range(ROWS)}

    def group(client, docs):
        groups = client.reduce_by_key(docs["id"], docs["round"], op=["sum", "std", "argmax"])
        assert groups.counts.tolist() == [ROWS]
        assert groups.aggregates["argmax"].tolist() == [ROWS - 1]

    def get(client, docs):
        assert docs.count() == ROWS
        assert np.unique(docs.get()["round"], return_counts=True)[1].tolist() == [ROWS]

    def repeat(address, call, times):
        with vecreduce.Client(address, retry=NO_RETRY, timeout=60) as client:
            while not done.is_set():
                call(client, client.table("docs"))
                times.append(time.monotonic())

    with Shards(url, 2) as shards, ThreadPoolExecutor(64) as pool:
        fill(shards.addresses[0])
        calls = [write] * 10 + [get] * 10 + [search, group] * 2
        work = [(address, call, []) for address in shards.addresses for call in calls]
        callers = [pool.submit(repeat, *each) for each in work]
        try:
            wait_until(lambda: any(c.done() for c in callers) or all(len(t) >= 5 for *_, t in work))
        finally:
            done.set()
        for caller in callers:
            caller.result()


def test_a_shard_is_replaced_by_its_replica_and_no_call_fails(url):
    """Its address in --peers is a balancer's, as in Kubernetes."""
    with Shards(url, 2, start=[1]) as old, Shards(url, 2, start=[1]) as new:
        ports = [int(shards.addresses[1].split(":")[1]) for shards in (old, new)]
        with Wire(ports[0]) as balancer, ThreadPoolExecutor(4) as pool:
            first = old.start(0, f"--peers={old.addresses[0]},127.0.0.1:{balancer.port}")
            fill(first.address)
            door, done = old.door(0), threading.Event()

            def search():
                while not done.is_set():
                    assert found_ids(door) == list(range(ROWS))

            def await_parts(server):
                wait_until(lambda: server.metric("vecreduce_stream_calls_total") > 20)

            callers = [pool.submit(search) for _ in range(4)]
            try:
                await_parts(old.servers[1])
                balancer.target = ports[1]
                old.servers[1].process.terminate()
                assert old.servers[1].process.wait(20) == 0
                await_parts(new.servers[1])
                restarted = old.start(1)
                balancer.target = ports[0]
                new.servers[1].kill()
                await_parts(restarted)
            finally:
                done.set()
            for caller in callers:
                caller.result()


def test_full_shards_refuse_calls_and_recover(url):
    with Shards(url, 2, "--max_queue_bytes=256KiB", "--max_batch_delay=300ms") as shards:
        fill(shards.addresses[0])
        doors = [shards.door(0), shards.door(1)]
        calls = [door.replies("Similarity", SEARCH) for _ in range(60) for door in doors]
        for call in calls:
            with contextlib.suppress(grpc.RpcError):
                assert [list(reply.ids.integers) for reply in call] == [list(range(ROWS))]
        assert {call.code().name for call in calls} - {"OK"} == {"UNAVAILABLE"}
        for server, door in zip(shards.servers, doors, strict=True):
            wait_until(lambda server=server: server.metric("vecreduce_queue_bytes") <= 16 << 10)
            assert found_ids(door) == list(range(ROWS))


def test_streams_and_http_reach_all_shards(url):
    with Shards(url, 2, start=[1]) as shards:
        port = free_port()
        first = shards.start(0, f"--http_listen=127.0.0.1:{port}")
        fill(first.address)
        with vecreduce.Client(first.address) as client, client.stream() as stream:
            found = [stream.similarity(row, client.table("docs")["vector"], top_k=1) for row in EYE]
            assert [each.result().ids[0] for each in found] == list(range(ROWS))
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as web:
            path = "/vecreduce.v1.ReductionService/Similarity"
            web.request("POST", path, json.dumps(SEARCH), {"content-type": "application/json"})
            ids = json.load(web.getresponse())["ids"]["integers"]
        assert ids == [str(number) for number in range(ROWS)]


def test_a_long_download_outlasts_a_peers_compaction(url):
    with Shards(url, 2, "--max_resident_bytes=60MB") as shards:
        with vecreduce.Client(shards.addresses[0]) as client:
            table = client.table("docs")
            table.upsert({"id": np.arange(1000), "v": np.ones((1000, 2**14), np.float32)})
            replies = shards.door(0).replies("GetRows", {"table": "docs", "raw": True})
            blocks = [next(replies)]
            time.sleep(3)  # until the first lease
            table.delete(where={"id": {"$lt": 300}})
        time.sleep(1)  # four turns of compaction
        blocks += replies
    ids = b"".join(block.columns["id"].tensor.data for block in blocks)
    assert ids == np.arange(1000).tobytes()
