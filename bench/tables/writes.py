#!/usr/bin/env python3
"""Times durable writes to a table and a restart, checks what was stored, and writes JSON.

For each number of rows, of FLOAT16 vectors with a text id, a tenant and a year:
  upsert    rows a second, in calls of --call_rows, beside two peers on the same disk: a durable
            Put of the vectors alone, and a plain write and sync of as many bytes
  one_row   upserts a second that each replace one row, from --writers threads
  restart   seconds from the start of the process until it is ready, after kill -9
  memory    what the table counts, and the whole process's host memory after the restart

Needs numpy, grpcio and protobuf.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.extend(str(Path(__file__).parents[2] / p) for p in ("bench/serving", "client/python/src"))

import numpy as np
from numpy.typing import NDArray

import vecreduce
from programs import BenchmarkError, Json, flags, serving

TENANTS = np.array([f"tenant-{i}" for i in range(100)], object)


def rows_numbered(numbers: NDArray[np.int64], vectors: NDArray[np.float16]) -> dict[str, Any]:
    """Each row follows from its number, so a replacement leaves it as it was."""
    return {
        "id": [f"chunk-{number}" for number in numbers.tolist()],
        "embedding": vectors[numbers % len(vectors)],
        "tenant": TENANTS[numbers % len(TENANTS)],
        "year": 2000 + numbers % 27,
    }


def check(table: vecreduce.Table, count: int, vectors: NDArray[np.float16]) -> None:
    wanted = rows_numbered(np.random.default_rng(1).integers(count, size=1000), vectors)
    held = table.get(wanted["id"])
    if table.count() != count or not all(np.array_equal(held[c], wanted[c]) for c in wanted):
        raise BenchmarkError("the table does not hold the rows that were written")


def time_bulk(
    client: vecreduce.Client, folder: Path, count: int, vectors: NDArray[np.float16]
) -> Json:
    seconds = {"upsert": 0.0, "put": 0.0, "file": 0.0}
    calls = [np.arange(at, min(at + len(vectors), count)) for at in range(0, count, len(vectors))]
    with (folder / "plain").open("wb", buffering=0) as file:
        for numbers in calls:
            start = time.perf_counter()
            file.write(vectors[: len(numbers)].data)
            os.fsync(file.fileno())
            seconds["file"] += time.perf_counter() - start
    (folder / "plain").unlink()
    for numbers in calls:
        rows = rows_numbered(numbers, vectors)
        start = time.perf_counter()
        client.table("docs").upsert(rows)
        seconds["upsert"] += time.perf_counter() - start
    for numbers in calls[:10]:
        start = time.perf_counter()
        client.put("peer", vectors[: len(numbers)], append=True)
        seconds["put"] += (time.perf_counter() - start) * count / sum(map(len, calls[:10]))
    return {f"{name}_rows_per_second": round(count / took) for name, took in seconds.items()}


def time_one_row(
    table: vecreduce.Table, count: int, vectors: NDArray[np.float16], writers: int, seconds: float
) -> Json:
    def keep_writing(seed: int) -> list[float]:
        rng, latencies = np.random.default_rng(seed), []
        while (before := time.perf_counter()) < start + seconds:
            table.upsert(rows_numbered(rng.integers(count, size=1), vectors))
            latencies.append(time.perf_counter() - before)
        return latencies

    start = time.perf_counter()
    with ThreadPoolExecutor(writers) as pool:
        latencies = np.concatenate(list(pool.map(keep_writing, range(writers))))
    return {
        "one_row_writes_per_second": round(len(latencies) / (time.perf_counter() - start)),
        "one_row_p50_ms": round(1000 * float(np.median(latencies)), 2),
        "one_row_p99_ms": round(1000 * float(np.quantile(latencies, 0.99)), 2),
    }


def measure(arguments: argparse.Namespace, count: int) -> Json:
    shape = (min(arguments.call_rows, count), arguments.dim)
    vectors = np.random.default_rng(0).standard_normal(shape, np.float32).astype(np.float16)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        ports = {"listen": "127.0.0.1:0", "metrics_listen": "127.0.0.1:0"}
        settings = {"backend": arguments.backend, "data_dir": f"{folder}/data"} | ports
        command = [arguments.server, *flags(settings)]
        with serving(command) as server, vecreduce.Client(server.address) as client:
            figures = {"rows": count, "dim": arguments.dim, "device": client.get_info().device}
            figures |= time_bulk(client, Path(folder), count, vectors)
            client.delete("peer")
            time.sleep(arguments.rest)
            table = client.table("docs")
            figures |= time_one_row(table, count, vectors, arguments.writers, arguments.seconds)
        start = time.perf_counter()
        with serving(command) as server, vecreduce.Client(server.address) as client:
            figures["restart_seconds"] = round(time.perf_counter() - start, 2)
            check(client.table("docs"), count, vectors)
            return figures | {
                "size_bytes": client.table("docs").info().size_bytes,
                "host_bytes": server.host_bytes(),
                "disk_bytes": Path(folder, "data/tensors.db").stat().st_size,
            }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--server", type=Path, default=Path("build/bin/vecreduce-server"))
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000])
    parser.add_argument("--dim", type=int, default=768)
    parser.add_argument("--call_rows", type=int, default=100_000)
    parser.add_argument("--writers", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=3, help="of one-row writes")
    parser.add_argument(
        "--rest", type=float, default=11, help="seconds for the server to erase the peer's tensor"
    )
    parser.add_argument("--folder", type=Path, help="on the disk to measure")
    parser.add_argument("--json", type=Path)
    arguments = parser.parse_args()
    results = []
    for count in arguments.rows:
        results.append(measure(arguments, count))
        print(json.dumps(results[-1]), flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
