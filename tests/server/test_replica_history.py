"""Three servers and concurrent clients, while servers, the database and connections fail.

VECREDUCE_HISTORY_SECONDS makes it run longer, and VECREDUCE_HISTORY_SEED picks other faults.
"""

import collections
import itertools
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
from fleet import Fleet, append

import postgres
import vecreduce
from vecreduce.v1 import table_pb2, tensor_pb2

SECONDS = float(os.environ.get("VECREDUCE_HISTORY_SECONDS", "5"))
SEED = int(os.environ.get("VECREDUCE_HISTORY_SEED", "1"))
CLIENTS = 4
PAUSE = 0.01
TIMEOUT = 0.5
RETRIED = {grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED}


class History:
    """Each client numbers its writes, and sends each to any servers until one acknowledges it.

    "log" is a tensor that all append to, "cells" a tensor in which each overwrites its own row, and
    "rows" a table in which each adds a row and then deletes its row before.
    """

    def __init__(self, servers):
        self.servers = servers
        self.over = threading.Event()
        self.counts = collections.Counter()
        self.places = {}  # of acknowledged appends
        self._lock = threading.Lock()
        # The latest that any finished call has shown. No call that begins later may show less.
        self.log = []
        self._length = 0
        self._cells = [0] * CLIENTS
        self._rows = [(0, 0)] * CLIENTS  # the last added, and the first that is not deleted

    def _until_answered(self, rng, call):
        deadline = time.monotonic() + 60
        while True:
            try:
                return call(rng.choice(self.servers))
            except (grpc.RpcError, vecreduce.Error) as error:
                code = error.code() if callable(error.code) else error.code
                if code not in RETRIED or time.monotonic() > deadline:
                    raise
            self.counts["retries"] += 1
            time.sleep(PAUSE)

    def _write(self, rng, request):
        def send(server):
            return server.send(request, timeout=rng.choice([0.005, TIMEOUT, TIMEOUT, TIMEOUT]))

        reply = self._until_answered(rng, send)
        if rng.random() < 0.2:  # as if the reply had been lost
            assert self._until_answered(rng, send).info.version == reply.info.version
        self.counts["writes"] += 1
        return reply

    def _read(self, rng, call):
        self.counts["reads"] += 1
        return self._until_answered(
            rng, lambda server: call(server.client.with_options(timeout=TIMEOUT))
        )

    def _note_rows(self, client, last, first):
        with self._lock:
            self._rows[client] = tuple(map(max, self._rows[client], (last, first)))

    def write(self, rng, client, n):
        token = n * CLIENTS + client
        (length,) = self._write(rng, append("log", token, f"a{token}")).info.shape
        with self._lock:
            self.places[token] = length - 1
            self._length = max(self._length, length)
        yield

        rows, at = tensor_pb2.Tensor(ints=[n]), tensor_pb2.Tensor(ints=[client])
        self._write(
            rng, tensor_pb2.PutRequest(name="cells", rows=rows, at_rows=at, write_id=f"o{token}")
        )
        with self._lock:
            self._cells[client] = n
        yield

        ids = {"id": table_pb2.Column(integers=[token])}
        self._write(
            rng,
            table_pb2.UpsertRequest(table="rows", columns=ids, only_new=True, write_id=f"u{token}"),
        )
        self._note_rows(client, n, n - 1)
        yield

        before = table_pb2.Column(integers=[token - CLIENTS])
        delete = table_pb2.DeleteRowsRequest(table="rows", ids=before, write_id=f"d{token}")
        assert self._write(rng, delete).deleted == 1
        self._note_rows(client, n, n)
        yield

    def read_log(self, rng):
        least = self._length
        log = self._read(rng, lambda client: client.get("log")).tolist()
        assert len(log) >= least, "a stale read"
        with self._lock:
            assert log[: len(self.log)] == self.log[: len(log)], "the log has forked"
            self.log = max(self.log, log, key=len)
            self._length = max(self._length, len(log))

    def read_cells(self, rng):
        least = self._cells.copy()
        cells = self._read(rng, lambda client: client.reduce("cells", axis=0, op="max"))
        assert cells.values.item() >= max(least), "a stale computation"
        cells = self._read(rng, lambda client: client.get("cells")).tolist()
        assert all(map(int.__ge__, cells, least)), "a stale read"
        with self._lock:
            self._cells = list(map(max, self._cells, cells))

    def read_rows(self, rng):
        least = self._rows.copy()
        ids = self._read(rng, lambda client: client.table("rows").get())["id"].tolist()
        for client, (last, first) in enumerate(least):
            own = [id // CLIENTS for id in ids if id % CLIENTS == client]
            assert own in ([own[0]], [own[0], own[0] + 1]), "a state that never was"
            assert own[-1] >= last, "a stale read"
            assert own[0] >= first, "a stale read"
            self._note_rows(client, own[-1], own[0])

    def run_client(self, client):
        """Returns how many rounds of writes it made."""
        rng = random.Random(SEED * CLIENTS + client)
        try:
            for n in itertools.count(1):
                for _ in self.write(rng, client, n):
                    rng.choice([self.read_log, self.read_cells, self.read_rows])(rng)
                    time.sleep(PAUSE)
                if self.over.is_set():
                    return n
        finally:
            self.over.set()


def break_things(fleet, history):
    rng = random.Random(SEED)
    servers = history.servers

    def kill(i):
        servers[i].kill()
        servers[i] = fleet.start()

    def restart_database(i):
        fleet.cluster.crash()
        fleet.cluster.start()

    def cut(i):
        servers[i].wire.cut()

    def cut_commit(i):
        servers[i].wire.trap(b"\0COMMIT\0", lambda link: link.cut(), deliver=rng.random() < 0.5)

    def silence(i):
        servers[i].wire.silence()

    def freeze(i):
        servers[i].process.send_signal(signal.SIGSTOP)
        time.sleep(rng.uniform(0.1, min(4, SECONDS / 16)))
        servers[i].process.send_signal(signal.SIGCONT)

    faults = [kill, restart_database, cut, cut, cut_commit, cut_commit, freeze, silence]
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        for fault in rng.sample(faults, len(faults)):
            # Each fault meets calls that are getting somewhere, however slow the machine is.
            wanted = history.counts["writes"] + rng.randint(10, 30)
            while history.counts["writes"] < wanted:
                if history.over.wait(PAUSE):
                    return
            fault(rng.randrange(len(servers)))
            history.counts[fault.__name__] += 1


def test_no_write_is_lost_or_applied_twice_and_no_read_is_stale():
    with postgres.Postgres("fsync=off", "shared_buffers=16MB") as cluster, Fleet(cluster) as fleet:
        history = History([fleet.start() for _ in range(3)])
        fleet.sql("UPDATE vecreduce.store SET keep = '3s'")
        first = history.servers[0].client
        first.put("log", [-1])
        first.put("cells", [0] * CLIENTS)
        first.table("rows").upsert({"id": list(range(CLIENTS))})

        with ThreadPoolExecutor(CLIENTS) as pool:
            running = pool.map(history.run_client, range(CLIENTS))
            try:
                break_things(fleet, history)
            finally:
                history.over.set()
            rounds = list(running)

        print(dict(history.counts))
        assert history.counts["retries"] > 0
        log = [-1, *sorted(history.places, key=history.places.get)]
        assert sorted(history.places.values()) == list(range(1, len(log)))
        assert log[: len(history.log)] == history.log
        ids = {n * CLIENTS + client for client, n in enumerate(rounds)}
        for server in *history.servers, fleet.start():
            with vecreduce.Client(server.address, timeout=60) as client:
                assert client.get("log").tolist() == log
                assert client.get("cells").tolist() == rounds
                assert set(client.table("rows").get()["id"].tolist()) == ids
