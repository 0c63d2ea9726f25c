#!/usr/bin/env python3
"""Times served searches of a table, after checking their answers, and writes the figures as JSON.

Every call asks for the top 10 with ids, for one tenant of 100 and a range of years of its own.

rows:
  tensor    the peer: the same searches of a plain tensor, with no condition and no ids
  filtered  searches of the table
  grouped   the same, with the best row of each document
  written   `filtered` while another process upserts 1,000 rows a second, durably

Needs numpy, grpcio and protobuf.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.extend(str(Path(__file__).parents[2] / p) for p in ("bench/serving", "client/python/src"))

import numpy as np
from numpy.typing import NDArray

import vecreduce
from programs import BenchmarkError, Json, Load, flags, serving

K = 10
TENANTS = 100
YEARS = range(2000, 2027)
CONDITIONS = 1024
ROWS_PER_DOCUMENT = 8
WRITTEN_PER_SECOND = 1000
SIZES = {"cuda": (1_000_000, 768), "cpu": (100_000, 384)}


@dataclass(frozen=True)
class Where:
    tenant: str
    first_year: int
    last_year: int

    @staticmethod
    def of(caller: int) -> "Where":
        first, last = sorted(np.random.default_rng(caller).choice(YEARS, 2, replace=False))
        return Where(f"tenant-{caller % TENANTS}", int(first), int(last))

    def as_dict(self) -> Json:
        return {"tenant": self.tenant, "year": {"$gte": self.first_year, "$lte": self.last_year}}

    def as_json(self) -> str:
        tenant = {"column": "tenant", "eq": {"text": self.tenant}}
        years = {"gte": {"integer": self.first_year}, "lte": {"integer": self.last_year}}
        return json.dumps({"all": {"of": [tenant, {"column": "year", **years}]}})


def make_rows(numbers: NDArray[np.int64], dim: int, rng: np.random.Generator) -> dict[str, Any]:
    noise = rng.standard_normal(1 << 16).astype(np.float16)
    tenants = np.array([f"tenant-{i}" for i in range(TENANTS)], object)
    documents = numbers // ROWS_PER_DOCUMENT
    return {
        "id": np.array([f"chunk-{number}" for number in numbers], object),
        "embedding": noise[rng.integers(1 << 16, size=(len(numbers), dim), dtype=np.uint16)],
        "tenant": tenants[documents % TENANTS],
        "year": rng.integers(YEARS.start, YEARS.stop, len(numbers)),
        "document": documents,
    }


def check(client: vecreduce.Client, rows: dict[str, Any]) -> None:
    """Compares a batch of searches with NumPy's, to within the rounding of near ties."""
    corpus, dim = client.table("docs")["embedding"], rows["embedding"].shape[1]
    queries = np.random.default_rng(1).standard_normal((16, dim), np.float32)
    for group_by in (None, "document"):
        with client.stream() as stream:
            searches = [
                stream.similarity(
                    query, corpus, top_k=K, where=Where.of(i).as_dict(), group_by=group_by
                )
                for i, query in enumerate(queries)
            ]
        for i, search in enumerate(searches):
            where, years = Where.of(i), rows["year"]
            kept = np.flatnonzero((years >= where.first_year) & (years <= where.last_year))
            kept = kept[rows["tenant"][kept] == where.tenant]
            vectors = rows["embedding"][kept].astype(float)
            scores = vectors @ queries[i] / np.linalg.norm(vectors, axis=1)
            scores /= np.linalg.norm(queries[i])
            order = np.argsort(-scores)
            if group_by:
                order = order[np.sort(np.unique(rows[group_by][kept[order]], return_index=True)[1])]
            score_of = dict(zip(rows["id"][kept], scores, strict=True))
            found = [score_of.get(name, np.nan) for name in search.result().ids if name]
            if len(found) != len(order[:K]) or not np.allclose(found, scores[order[:K]], 0, 1e-5):
                raise BenchmarkError(f"the search with {where} found the wrong rows")


def keep_writing(address: str, rows: int, dim: int, block: int, written: Any) -> None:
    """Replaces random rows on a fixed schedule, and counts them in `written`."""
    rng = np.random.default_rng(2)
    with vecreduce.Client(address) as client:
        due = time.monotonic()
        while True:
            client.table("docs").upsert(make_rows(rng.integers(rows, size=block), dim, rng))
            written.value += block
            due += block / WRITTEN_PER_SECOND
            time.sleep(max(due - time.monotonic(), 0))


@contextmanager
def writing(address: str, rows: int, dim: int, block: int) -> Iterator[Json]:
    """What it yields holds the writer's rate afterwards."""
    context = multiprocessing.get_context("spawn")
    written = context.Value("q", 0)
    writer = context.Process(target=keep_writing, args=(address, rows, dim, block, written))
    writer.start()
    try:
        while written.value == 0 and writer.is_alive():
            time.sleep(0.01)
        report: Json = {"rows_per_upsert": block}
        first, start = written.value, time.monotonic()
        yield report
        if not writer.is_alive():
            raise BenchmarkError("the writer failed")
        report["rows_per_second"] = (written.value - first) / (time.monotonic() - start)
    finally:
        writer.kill()
        writer.join()


def measure(arguments: argparse.Namespace, folder: Path) -> Json:
    count = arguments.rows or SIZES[arguments.backend][0]
    dim = arguments.dim or SIZES[arguments.backend][1]
    rows = make_rows(np.arange(count), dim, np.random.default_rng(0))
    conditions = folder / "conditions.jsonl"
    conditions.write_text("\n".join(Where.of(i).as_json() for i in range(CONDITIONS)))
    options = {
        "backend": arguments.backend,
        "data_dir": folder / "data",
        "listen": "127.0.0.1:0",
        "metrics_listen": "127.0.0.1:0",
    }
    load = Load(arguments.bin / "vecreduce-load", arguments.seconds)
    common = {"op": "similarity", "dim": dim, "k": K, "in_flight": arguments.callers}
    filtered = {**common, "table": "docs", "where_file": conditions}
    figures: Json = {}
    with (
        serving([arguments.bin / "vecreduce-server", *flags(options)]) as server,
        vecreduce.Client(server.address, timeout=600) as client,
    ):
        client.table("docs").upsert(rows)
        client.put("plain", rows["embedding"], persist=False)
        check(client, rows)

        def run(row: str, searches: Json) -> None:
            for form, stream in (("unary", False), ("stream", True)):
                report = load.run(server, {**searches, "stream": stream})
                figures.setdefault(row, {})[form] = report
                print(f"{row:9}{form:7}{report['calls_per_second']:9.0f} calls/s", file=sys.stderr)

        run("tensor", {**common, "tensor": "plain"})
        run("filtered", filtered)
        run("grouped", {**filtered, "group_by": "document"})
        with writing(server.address, count, dim, arguments.block) as writer:
            run("written", filtered)
        device = client.get_info().device
    machine = {"device": device, "cores": len(os.sched_getaffinity(0))}
    return {"machine": machine, "corpus": [count, dim], "rows": figures, "writer": writer}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--backend", choices=list(SIZES), default="cuda")
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="the programs' folder")
    parser.add_argument("--rows", type=int, help="default: 1,000,000 on a GPU, or else 100,000")
    parser.add_argument("--dim", type=int, help="default: 768 on a GPU, or else 384")
    parser.add_argument("--callers", type=int, default=256, help="calls under way at once")
    parser.add_argument(
        "--block", type=int, default=20, help="rows in each of the writer's upserts"
    )
    parser.add_argument("--seconds", type=float, default=5, help="of each measurement")
    parser.add_argument("--json", type=Path, help="default: standard output")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        try:
            text = json.dumps(measure(arguments, Path(folder)), indent=1) + "\n"
        except BenchmarkError as error:
            sys.exit(str(error))
    if arguments.json:
        arguments.json.write_text(text)
    else:
        sys.stdout.write(text)


if __name__ == "__main__":
    main()
