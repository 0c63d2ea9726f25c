#!/usr/bin/env python3
"""Times the CPU backend beside NumPy, and writes the figures as JSON.

Each pair works on the same data with the same number of threads, and their answers are compared
before a time is kept. NumPy's reductions use one thread, so ours do too. Times are the best of
several runs, into outputs that already exist.

Needs numpy, threadpoolctl, grpcio and protobuf.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

# Left set, these make OpenBLAS choose kernels for some other processor.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)
sys.path.extend(str(Path(__file__).parents[2] / p) for p in ("bench/serving", "client/python/src"))

import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

import vecreduce
from programs import BenchmarkError, Load, flags, serving

Array = NDArray[Any]
NumpyJobs = Callable[[Array], dict[str, Callable[[], Array]]]

ELEMENTS = 1 << 24
LENGTHS = (1, 4, 25, 128, 400, 769, 4096, 65536, 1 << 24)
COLUMNS, COLUMN_LENGTHS = (3, 768), (4, 25, 128, 4096)
CORPUS_ROWS, WIDTH, K = 200_000, 384, 10
CALLERS = 128
TURNS = 3  # that each side takes, so that a busy moment does not fall on one alone


@dataclass
class Figure:
    job: str
    case: str
    threads: int
    peer: str
    peer_ms: float
    ours_ms: float


@dataclass
class Bench:
    programs: Path
    folder: Path
    threads: int
    repeats: int
    lengths: list[int]

    def best_ms(self, work: Callable[[], object]) -> float:
        times = []
        for _ in range(self.repeats):
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
        return min(times) * 1e3

    def compare(
        self, peer: Callable[[], object], dtype: type, **options: object
    ) -> tuple[Array, float, float]:
        """Runs our kernels on the folder's files. Returns their output, the peer's ms and ours."""
        options |= {"folder": self.folder, "repeats": self.repeats}
        command = [str(self.programs / "bench-cpu"), *flags(options)]
        peer_ms, ours_ms = [], []
        for _ in range(TURNS):
            ours_ms.append(float(subprocess.check_output(command)) * 1e3)
            peer_ms.append(self.best_ms(peer))
        return np.fromfile(self.folder / "output", dtype), min(peer_ms), min(ours_ms)


def numpy_uniform(x: Array) -> dict[str, Callable[[], Array]]:
    """The fastest NumPy that we know for the rows of `x`."""
    unit, sums, indices = np.empty_like(x), np.empty(len(x), x.dtype), np.empty(len(x), np.intp)

    def normalize() -> Array:
        np.sqrt(np.einsum("ij,ij->i", x, x, out=sums), out=sums)
        return np.divide(x, sums[:, None], out=unit)

    return {
        "normalize": normalize,
        "argmax": lambda: np.argmax(x, axis=1, out=indices),
        "sum": lambda: np.einsum("ij->i", x, out=sums),
    }


def numpy_ragged(x: Array, offsets: Array) -> dict[str, Callable[[], Array]]:
    starts, lengths, unit = offsets[:-1], np.diff(offsets), np.empty_like(x)

    def normalize() -> Array:
        norms = np.sqrt(np.add.reduceat(np.square(x, out=unit), starts))
        quotients: Array = np.divide(x, np.repeat(norms, lengths), out=unit)
        return quotients

    def argmax() -> Array:
        hits = np.flatnonzero(x == np.repeat(np.maximum.reduceat(x, starts), lengths))
        first: Array = hits[np.searchsorted(hits, starts)] - starts
        return first

    return {"normalize": normalize, "argmax": argmax, "sum": lambda: np.add.reduceat(x, starts)}


def pareto_offsets(rng: np.random.Generator) -> Array:
    """Lengths from 8 up, with a tail of index 1."""
    ends = np.cumsum((8 * (1 + rng.pareto(1, ELEMENTS // 8))).astype(np.int64))
    return np.concatenate([[0], ends[ends < ELEMENTS], [ELEMENTS]])


def time_folds(
    bench: Bench, case: str, x: Array, jobs: NumpyJobs, **layout: int
) -> Iterator[Figure]:
    x.tofile(bench.folder / "input")
    exact = jobs(x.astype(np.float64))
    for job, peer in jobs(x).items():
        dtype = np.int64 if job == "argmax" else np.float32
        output, peer_ms, ms = bench.compare(peer, dtype, job=job, **layout)
        slack = 2e-6 * jobs(np.abs(x))["sum"]().ravel() if job == "sum" else 1e-6
        if not np.all(np.abs(output - exact[job]().ravel()) <= slack):
            raise BenchmarkError(f"wrong answer for {job} of {case}")
        yield Figure(job, case, 1, "numpy", peer_ms, ms)


def folds(bench: Bench) -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    data = rng.standard_normal(ELEMENTS, np.float32)
    data[data == 0] = 1  # at length 1, NumPy's Normalize would divide 0 by 0
    offsets = pareto_offsets(rng)
    offsets.tofile(bench.folder / "offsets")
    for length in (*bench.lengths, 0):
        x = data[: ELEMENTS // length * length].reshape(-1, length) if length else data
        jobs = numpy_uniform if length else partial(numpy_ragged, offsets=offsets)
        yield from time_folds(bench, str(length or "ragged"), x, jobs, length=length)


def numpy_columns(x: Array) -> dict[str, Callable[[], Array]]:
    """The fastest NumPy that we know for the middle axis of `x`."""
    groups, _, width = x.shape
    unit, sums = np.empty_like(x), np.empty((groups, width), x.dtype)
    indices = np.empty((groups, width), np.intp)

    def normalize() -> Array:
        np.sqrt(np.einsum("gij,gij->gj", x, x, out=sums), out=sums)
        return np.divide(x, sums[:, None], out=unit)

    return {
        "normalize": normalize,
        "argmax": lambda: np.argmax(x, axis=1, out=indices),
        "sum": lambda: np.einsum("gij->gj", x, out=sums),
    }


def columns(bench: Bench) -> Iterator[Figure]:
    data = np.random.default_rng(1).standard_normal(ELEMENTS, np.float32)
    for width in COLUMNS:
        for length in COLUMN_LENGTHS:
            x = data[: ELEMENTS // (length * width) * length * width].reshape(-1, length, width)
            case = f"{length} x {width}"
            yield from time_folds(bench, case, x, numpy_columns, length=length, inner=width)


def served(bench: Bench) -> Iterator[Figure]:
    rng = np.random.default_rng(2)
    corpus = rng.standard_normal((CORPUS_ROWS, WIDTH), np.float32)
    queries = rng.standard_normal((CALLERS, WIDTH), np.float32)

    def answer(query: Array) -> Array:
        scores = corpus @ query
        best = np.argpartition(scores, -K)[-K:]
        return best[np.argsort(-scores[best])]

    options = {
        "backend": "cpu",
        "cpu_threads": bench.threads,
        "in_memory": "true",
        "listen": "127.0.0.1:0",
        "metrics_listen": "127.0.0.1:0",
    }
    command = [bench.programs / "vecreduce-server", *flags(options)]
    with serving(command) as server, vecreduce.Client(server.address) as client:
        found = client.similarity(queries[0], client.put("corpus", corpus), "dot", top_k=K)
        if not np.array_equal(np.asarray(found.indices), answer(queries[0])):
            raise BenchmarkError("wrong answer for a served search")
        load = {
            "op": "similarity",
            "metric": "dot",
            "tensor": "corpus",
            "dim": WIDTH,
            "k": K,
            "in_flight": CALLERS,
        }
        report = Load(bench.programs / "vecreduce-load", seconds=5).run(server, load)
    ms = CALLERS * 1e3 / report["calls_per_second"]
    peer_ms = bench.best_ms(lambda: [answer(query) for query in queries])
    yield Figure("served", f"{CALLERS} callers", bench.threads, "numpy", peer_ms, ms)


SETS = {"folds": folds, "columns": columns, "served": served}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="the built programs")
    parser.add_argument("--json", type=Path, default=Path("build/cpu.json"), help="file to write")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS, help="for the folds")
    parser.add_argument("--only", choices=SETS, nargs="+", default=list(SETS))
    args = parser.parse_args()

    figures = []
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(args.threads):
        bench = Bench(args.bin, Path(folder), args.threads, args.repeats, args.lengths)
        for name in args.only:
            for f in SETS[name](bench):
                figures.append(asdict(f))
                print(
                    f"{f.job:10}{f.case:14}{f.ours_ms:9.2f} ms   {f.peer:6}{f.peer_ms:9.2f} ms"
                    f"{f.peer_ms / f.ours_ms:7.2f} x",
                    flush=True,
                )
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    report = {
        "processor": model[1] if model else platform.machine(),
        "versions": {"numpy": np.__version__},
        "figures": figures,
    }
    args.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
