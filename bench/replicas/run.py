"""What --database costs: a served search, a bulk upsert, and a new server's load.

A search is set beside the same server with a data folder. The other two are set beside psql's
binary COPY of the records that the server wrote, into and out of a table with the same indexes.
It starts its own PostgreSQL, which syncs its commits. Each figure is the median of some rounds.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

sys.path.extend(
    str(Path(__file__).parents[2] / folder)
    for folder in ("bench/serving", "client/python/src", "client/python/tests")
)

import numpy as np

import vecreduce
from postgres import Postgres
from programs import BenchmarkError, Json, Load, serving

WIDTH = 768
SETTINGS = "shared_buffers=512MB", "max_wal_size=8GB"


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def beside(ours: list[float], peer: list[float]) -> Json:
    medians = statistics.median(ours), statistics.median(peer)
    return {"ours": medians[0], "peer": medians[1], "share": medians[0] / medians[1]}


class Benchmark:
    def __init__(self, options: argparse.Namespace, cluster: Any, folder: Path) -> None:
        self.options, self.cluster, self.folder = options, cluster, folder
        self.command = [
            options.bin / "vecreduce-server",
            f"--backend={options.backend}",
            "--listen=127.0.0.1:0",
            "--metrics_listen=127.0.0.1:0",
        ]

    def vectors(self, rows: int) -> Any:
        return np.random.default_rng(1).standard_normal((rows, WIDTH), np.float32).astype("f2")

    def search(self) -> Json:
        """Calls a second."""
        corpus = self.vectors(self.options.corpus_rows)
        load = Load(self.options.bin / "vecreduce-load", self.options.seconds)
        url = self.cluster.url(self.cluster.create())
        with (
            serving([*self.command, f"--database={url}"]) as ours,
            serving([*self.command, f"--data_dir={self.folder}/data"]) as peer,
        ):
            for server in ours, peer:
                with vecreduce.Client(server.address) as client:
                    found = client.similarity(corpus[-1], client.put("docs", corpus), top_k=1)
                    if np.ravel(np.asarray(found.indices))[0] != len(corpus) - 1:
                        raise BenchmarkError("a search did not find its own query")
            self.cluster.sql("postgres", "CHECKPOINT", "admin")
            figures = {}
            for callers in self.options.callers:
                flags = {"op": "similarity", "tensor": "docs", "dim": WIDTH, "in_flight": callers}
                rates: list[list[float]] = [[], []]
                for _ in range(self.options.rounds):
                    for server, found_rates in zip((ours, peer), rates, strict=True):
                        found_rates.append(load.run(server, flags)["calls_per_second"])
                figures[f"{callers} callers"] = beside(*rates)
            return figures

    def bulk_round(self, vectors: Any) -> dict[str, float]:
        """Seconds for each step. A load's leave out what an empty server takes to start."""
        database = self.cluster.create()
        command = [*self.command, f"--database={self.cluster.url(database)}"]
        sql = partial(self.cluster.sql, database)
        checkpoint = partial(self.cluster.sql, database, "CHECKPOINT", "admin")
        taken = {}
        with serving(command):
            checkpoint()

        start = time.perf_counter()
        with serving(command) as server, vecreduce.Client(server.address) as client:
            taken["empty start"] = time.perf_counter() - start
            rows = {"id": np.arange(len(vectors)), "embedding": vectors}
            taken["upsert"] = seconds(partial(client.table("docs").upsert, rows))

        records = self.folder / "records"
        sql(f"\\copy vecreduce.rows TO '{records}' (FORMAT binary)")
        sql("CREATE TABLE peer (LIKE vecreduce.rows INCLUDING ALL)")
        checkpoint()
        taken["copy in"] = seconds(partial(sql, f"\\copy peer FROM '{records}' (FORMAT binary)"))
        copy_out = partial(sql, "\\copy peer TO '/dev/null' (FORMAT binary)")
        copy_out()  # the first reading of new rows rewrites their pages, as it did ours above
        checkpoint()
        taken["copy out"] = seconds(copy_out)

        start = time.perf_counter()
        with serving(command) as server, vecreduce.Client(server.address) as client:
            taken["load"] = time.perf_counter() - start - taken["empty start"]
            table = client.table("docs")
            last = table.get(ids=[len(vectors) - 1])["embedding"]
            if table.count() != len(vectors) or not np.array_equal(last[0], vectors[-1]):
                raise BenchmarkError("the new server has other rows")
        self.cluster.sql("postgres", f"DROP DATABASE {database} WITH (FORCE)", "admin")
        return taken

    def bulk(self) -> Json:
        """Rows a second."""
        vectors = self.vectors(self.options.rows)
        rounds = [self.bulk_round(vectors) for _ in range(self.options.rounds)]
        rates = {step: [len(vectors) / taken[step] for taken in rounds] for step in rounds[0]}
        return {
            "upsert": beside(rates["upsert"], rates["copy in"]),
            "load": beside(rates["load"], rates["copy out"]),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path(__file__).parents[2] / "build/bin")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--rows", type=int, default=300_000, help="of the upsert and the load")
    parser.add_argument("--corpus_rows", type=int, default=100_000, help="of the search")
    parser.add_argument("--callers", type=int, nargs="*", default=[1, 64])
    parser.add_argument("--seconds", type=float, default=4, help="of each round of searches")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    options = parser.parse_args()

    with Postgres(*SETTINGS) as cluster, tempfile.TemporaryDirectory() as folder:
        benchmark = Benchmark(options, cluster, Path(folder))
        report = {
            "postgres": cluster.sql("postgres", "SHOW server_version"),
            "backend": options.backend,
            "corpus_rows": options.corpus_rows,
            "rows": options.rows,
            "searches_per_second": benchmark.search(),
            "rows_per_second": benchmark.bulk(),
        }
    text = json.dumps(report, indent=2)
    print(text)
    if options.json:
        options.json.write_text(text + "\n")


if __name__ == "__main__":
    main()
