"""Runs VectorDBBench's custom-dataset cases on vecreduce's CPU backend and on pgvector's HNSW.

It needs `pip install 'vectordb-bench[pgvector]==2.0.0' grpcio protobuf pyarrow`, and PostgreSQL
with pgvector, such as conda-forge's. It starts both servers, and both keep their rows on disk.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "client/python/src"))
os.environ.setdefault("LOG_FILE", str(ROOT / "build/bench/vectordbbench.log"))
os.environ.setdefault("LOG_LEVEL", "WARNING")

import numpy as np  # noqa: E402
import pyarrow as pa  # noqa: E402
import pyarrow.parquet as pq  # noqa: E402
from vecreduce_db import Vecreduce  # noqa: E402
from vectordb_bench import models  # noqa: E402
from vectordb_bench.backend.assembler import Assembler  # noqa: E402
from vectordb_bench.backend.cases import CaseType  # noqa: E402
from vectordb_bench.backend.clients import DB  # noqa: E402
from vectordb_bench.backend.clients.pgvector import config as pgvector  # noqa: E402
from vectordb_bench.backend.data_source import DatasetSource  # noqa: E402
from vectordb_bench.backend.task_runner import CaseRunner  # noqa: E402

import vecreduce  # noqa: E402

K = 100
QUERIES = 200
LABELLED = 0.02  # the share of rows that the filtered case may find
HNSW = {"m": 16, "ef_construction": 128, "maintenance_work_mem": "2GB"}


def write_dataset(folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    """The files that VectorDBBench reads, with true neighbours from NumPy in FLOAT64."""
    rng = np.random.default_rng(0)
    if args.vectors:
        vectors = rng.permutation(np.load(args.vectors))[: args.rows + QUERIES].astype(np.float32)
    else:
        centres = rng.standard_normal((100, args.dim), np.float32)
        vectors = rng.standard_normal((args.rows + QUERIES, args.dim), np.float32)
        vectors += centres[rng.integers(len(centres), size=len(vectors))]
    queries, rows = vectors[:QUERIES], vectors[QUERIES:]
    labelled = np.arange(len(rows)) % round(1 / LABELLED) == 0
    if labelled.sum() < K:
        sys.exit(f"the filtered case needs at least {round(K / LABELLED)} rows")

    def write(name: str, column: str, values: Any) -> None:
        table = pa.table({"id": np.arange(len(values)), column: list(values)})
        pq.write_table(table, folder / f"{name}.parquet")

    write("train", "emb", rows)
    write("test", "emb", queries)
    write("scalar_labels", "labels", np.where(labelled, "label_2p", "other").tolist())
    exact = rows.astype(np.float64)
    far = -(queries @ exact.T) / np.linalg.norm(exact, axis=1)
    write("neighbors", "neighbors_id", far.argsort()[:, :K])
    far[:, ~labelled] = np.inf
    write("neighbors_labels_label_2p", "neighbors_id", far.argsort()[:, :K])
    return {"dir": str(folder), "size": len(rows), "dim": rows.shape[1], "metric_type": "COSINE"}


@contextlib.contextmanager
def postgres(programs: Path) -> Iterator[str]:
    """A server that listens only on a socket in the folder which this yields."""
    with tempfile.TemporaryDirectory() as folder:
        user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        if user:
            shutil.chown(folder, user)

        def run(program: str, *flags: str) -> None:
            command = [str(programs / program), *flags]
            subprocess.run(command, user=user, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        run("initdb", "-D", "data", "-U", "postgres", "-A", "trust")
        settings = f"-h '' -k {folder} -c shared_buffers=2GB"
        run("pg_ctl", "-D", "data", "-l", "log", "-o", settings, "start")
        try:
            run("psql", "-X", "-h", folder, "-U", "postgres", "-c", "CREATE EXTENSION vector")
            yield folder
        finally:
            run("pg_ctl", "-D", "data", "-m", "immediate", "stop")


class Ours(CaseRunner):  # type: ignore[misc]
    """Runs pgvector's task on vecreduce, since VectorDBBench's list of databases is closed."""

    def init_db(self, drop_old: bool = True) -> None:
        server, case = {"address": self.config.db_config.host}, self.config.db_case_config
        self.db = Vecreduce(self.ca.dataset.data.dim, server, case, drop_old=drop_old)


def measure(
    dataset: dict[str, Any], args: argparse.Namespace, address: str, ef_search: int | None
) -> Iterator[dict[str, Any]]:
    """The filtered case and then the plain one. Without `ef_search`, of vecreduce."""
    callers = {"num_concurrency": args.callers, "concurrency_duration": args.seconds}
    for filtered in (True, False):
        case = {"name": "custom", "description": "", "load_timeout": 86400}
        case |= {"optimize_timeout": 86400, "dataset_config": dataset, "use_filter": filtered}
        case["label_percentage"] = LABELLED if filtered else None
        task = models.TaskConfig(
            db=DB.PgVector,
            db_config=pgvector.PgVectorConfig(host=address, password="-", db_name="postgres"),
            db_case_config=pgvector.PgVectorHNSWConfig(ef_search=ef_search, **HNSW),
            case_config=models.CaseConfig(
                case_id=CaseType.PerformanceCustomDataset,
                custom_case=case,
                k=K,
                concurrency_search_config=callers,
            ),
        )
        runner = Assembler.assemble("run", task, DatasetSource.S3)  # a custom set is never fetched
        load = filtered and ef_search in (None, args.ef_search[0])
        found = (runner if ef_search else Ours(**dict(runner))).run(drop_old=load)
        yield {
            "database": f"pgvector, ef_search={ef_search}" if ef_search else "vecreduce",
            "filter": f"{LABELLED:.0%} of rows" if filtered else None,
            "load_seconds": found.load_duration if load else None,
            "recall": found.recall,
            "calls_per_second": found.qps,
            "p99_ms_alone": round(found.serial_latency_p99 * 1e3, 2),
            "load_average": round(os.getloadavg()[0], 1),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--postgres", type=Path, required=True, help="the folder that has initdb and pg_ctl")
    add("--server", default=ROOT / "build/bin/vecreduce-server")
    add("--vectors", type=Path, help="a .npy file of embeddings; by default, Gaussian clusters")
    add("--rows", type=int, default=100_000)
    add("--dim", type=int, default=384)
    add("--callers", type=int, nargs="+", default=[1, 8])
    add("--seconds", type=int, default=10, help="for each number of callers")
    add("--ef-search", type=int, nargs="+", default=[100, 400])
    add("--json", type=Path)
    args = parser.parse_args()

    multiprocessing.set_start_method("spawn")  # gRPC does not survive a fork
    os.environ["VECREDUCE_SERVER"] = str(args.server)
    with tempfile.TemporaryDirectory() as folder:
        dataset = write_dataset(Path(folder), args)
        with vecreduce.local(Path(folder) / "data", backend="cpu") as client:
            device = client.get_info().device
            results = list(measure(dataset, args, client.address, None))
        with postgres(args.postgres.resolve()) as address:
            results += [
                each for ef in args.ef_search for each in measure(dataset, args, address, ef)
            ]
    report = {
        "date": time.strftime("%F"),
        "device": device,
        "vectors": args.vectors.name if args.vectors else "Gaussian clusters",
        "shape": [dataset["size"], dataset["dim"]],
        "k": K,
        "callers": args.callers,
        "hnsw": HNSW,
        "results": results,
    }
    print(text := json.dumps(report, indent=1))
    if args.json:
        args.json.write_text(text + "\n")


if __name__ == "__main__":
    main()
