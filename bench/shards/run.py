#!/usr/bin/env python3
"""Times two CPU shards on a core each against one server on one core, and writes JSON.

All three servers read one table from one PostgreSQL, and their answers must have the same bits.
Every call goes to the first shard. The callers and PostgreSQL run on the other cores, if there are
any, and else beside the shards.

rows:
  search_1   the top 10 with ids, for one caller
  search_64  the same for 64 callers
  groups     the mean vector of each of 100 tenants, for one caller

Needs PostgreSQL's programs, taskset, numpy, grpcio, protobuf and pytest.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).parents[1] / "serving"))
sys.path.extend(str(Path(__file__).parents[2] / "client/python" / p) for p in ("src", "tests"))

import numpy as np

import vecreduce
from postgres import Postgres, free_port
from programs import BenchmarkError, Json, Load, Server, flags, serving

K = 10
TENANTS = 100
BLOCK_ROWS = 50_000


def fill(client: vecreduce.Client, rows: int, dim: int) -> None:
    rng = np.random.default_rng(0)
    for first in range(0, rows, BLOCK_ROWS):
        ids = np.arange(first, min(first + BLOCK_ROWS, rows))
        vectors = rng.standard_normal((len(ids), dim), np.float32).astype(np.float16)
        client.table("docs").upsert({"id": ids, "embedding": vectors, "tenant": ids % TENANTS})


def means(client: vecreduce.Client) -> Any:
    docs = client.table("docs")
    return client.reduce_by_key(docs["embedding"], docs["tenant"], op="mean").values


def answers(client: vecreduce.Client, dim: int) -> list[Any]:
    queries = np.random.default_rng(1).standard_normal((16, dim), np.float32)
    found = client.similarity(queries, client.table("docs")["embedding"], top_k=K)
    return [np.asarray(found.ids).tolist(), found.scores.tobytes(), means(client).tobytes()]


def rate_of(call: Callable[[], object], seconds: float) -> float:
    calls, start = 0, time.monotonic()
    while (elapsed := time.monotonic() - start) < seconds:
        call()
        calls += 1
    return calls / elapsed


def measure(arguments: argparse.Namespace, stack: ExitStack) -> Json:
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise BenchmarkError("this needs two cores")
    first, second = arguments.cores or cores[:2]
    os.sched_setaffinity(0, set(cores) - {first, second} or cores)
    postgres = stack.enter_context(Postgres("fsync=off"))
    url = postgres.url(postgres.create())

    def start(core: int, **more: object) -> Server:
        options = {"backend": "cpu", "database": url, "listen": "127.0.0.1:0"}
        options["metrics_listen"] = "127.0.0.1:0"
        program = ["taskset", "-c", core, arguments.bin / "vecreduce-server"]
        return stack.enter_context(serving([*program, *flags({**options, **more})]))

    def connect(server: Server) -> vecreduce.Client:
        return stack.enter_context(vecreduce.Client(server.address, timeout=600))

    whole = start(first)
    fill(connect(whole), arguments.rows, arguments.dim)
    postgres.sql("postgres", "CHECKPOINT", "admin")
    peers = [f"127.0.0.1:{free_port()}" for _ in range(2)]
    shards = [
        start(core, shard=f"{index}/2", peers=",".join(peers), listen=peers[index])
        for index, core in enumerate([first, second])
    ]
    servers = {"one_server": whole, "two_shards": shards[0]}
    clients = {name: connect(server) for name, server in servers.items()}
    expected, merged = (answers(client, arguments.dim) for client in clients.values())
    if merged != expected:
        raise BenchmarkError("the shards' answers differ from the server's")

    load = Load(arguments.bin / "vecreduce-load", arguments.seconds)
    search = {"op": "similarity", "table": "docs", "dim": arguments.dim, "k": K, "connections": 1}

    def searches(callers: int, name: str) -> float:
        return float(load.run(servers[name], {**search, "in_flight": callers})["calls_per_second"])

    rows: dict[str, Callable[[str], float]] = {
        "search_1": partial(searches, 1),
        "search_64": partial(searches, 64),
        "groups": lambda name: rate_of(partial(means, clients[name]), arguments.seconds),
    }
    figures: Json = {}
    for row, rate in rows.items():
        turns = [[rate(name) for name in servers] for _ in range(arguments.turns)]
        one, two = np.median(turns, axis=0).tolist()
        figures[row] = {"one_server": one, "two_shards": two, "ratio": two / one}
        print(f"{row:10}{one:9.1f}{two:9.1f} calls/s{two / one:6.2f} times", file=sys.stderr)
    machine = {"device": clients["one_server"].get_info().device, "cores": len(cores)}
    return {"machine": machine, "corpus": [arguments.rows, arguments.dim], "rows": figures}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="the programs' folder")
    parser.add_argument("--rows", type=int, default=500_000)
    parser.add_argument("--dim", type=int, default=768)
    parser.add_argument(
        "--cores", type=int, nargs=2, help="not two threads of one core. Default: the first two"
    )
    parser.add_argument("--seconds", type=float, default=3, help="of each measurement")
    parser.add_argument("--turns", type=int, default=3, help="measurements, whose median counts")
    parser.add_argument("--json", type=Path, help="default: standard output")
    arguments = parser.parse_args()
    try:
        with ExitStack() as stack:
            text = json.dumps(measure(arguments, stack), indent=1) + "\n"
    except BenchmarkError as error:
        sys.exit(str(error))
    if arguments.json:
        arguments.json.write_text(text)
    else:
        print(text, end="")


if __name__ == "__main__":
    main()
