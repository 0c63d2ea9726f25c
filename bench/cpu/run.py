#!/usr/bin/env python3
"""Times the CPU backend beside NumPy and faiss-cpu, and writes the figures as JSON.

Each pair works on the same data with the same number of threads, and their answers are compared
before a time is kept. NumPy's reductions use one thread, so ours do too. Times are the best of
several runs, into outputs that already exist.

Needs numpy, faiss-cpu and threadpoolctl.
"""

import argparse
import json
import os
import platform
import re
import subprocess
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

import faiss  # type: ignore[import-untyped]
import numpy as np
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

Array = NDArray[Any]

ELEMENTS = 1 << 24
LENGTHS = (4, 25, 128, 400, 769, 4096, 65536, 1 << 24)
CORPUS_ROWS, WIDTH, K = 200_000, 384, 10
CALLERS = 128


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

    def best_ms(self, work: Callable[[], object]) -> float:
        times = []
        for _ in range(self.repeats):
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
        return min(times) * 1e3

    def ours(self, dtype: type, **flags: object) -> tuple[Array, float]:
        """Runs our kernels on the files in the folder. Returns the output and the milliseconds."""
        flags |= {"folder": self.folder, "repeats": self.repeats}
        command = [self.programs / "cpu_bench", *(f"--{k}={v}" for k, v in flags.items())]
        seconds = float(subprocess.check_output([str(word) for word in command]))
        return np.fromfile(self.folder / "output", dtype), seconds * 1e3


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
        return np.divide(x, np.repeat(norms, lengths), out=unit)

    def argmax() -> Array:
        hits = np.flatnonzero(x == np.repeat(np.maximum.reduceat(x, starts), lengths))
        first: Array = hits[np.searchsorted(hits, starts)] - starts
        return first

    return {"normalize": normalize, "argmax": argmax, "sum": lambda: np.add.reduceat(x, starts)}


def pareto_offsets(rng: np.random.Generator) -> Array:
    """Lengths from 8 up, with a tail of index 1."""
    ends = np.cumsum((8 * (1 + rng.pareto(1, ELEMENTS // 8))).astype(np.int64))
    return np.concatenate([[0], ends[ends < ELEMENTS], [ELEMENTS]])


def folds(bench: Bench) -> Iterator[Figure]:
    rng = np.random.default_rng(0)
    data = rng.standard_normal(ELEMENTS, np.float32)
    offsets = pareto_offsets(rng)
    offsets.tofile(bench.folder / "offsets")
    for length in (*LENGTHS, 0):
        x = data[: ELEMENTS // length * length].reshape(-1, length) if length else data
        x.tofile(bench.folder / "input")
        jobs = numpy_uniform if length else lambda x: numpy_ragged(x, offsets)
        exact = jobs(x.astype(np.float64))
        for job, peer in jobs(x).items():
            output, ms = bench.ours(
                np.int64 if job == "argmax" else np.float32, job=job, length=length
            )
            slack = 2e-6 * jobs(np.abs(x))["sum"]() if job == "sum" else 1e-6
            if not np.all(np.abs(output - exact[job]().ravel()) <= slack):
                raise SystemExit(f"wrong answer for {job} at length {length}")
            yield Figure(job, str(length or "ragged"), 1, "numpy", bench.best_ms(peer), ms)


def column_sums(bench: Bench) -> Iterator[Figure]:
    x = np.random.default_rng(1).standard_normal((4096, 4096), np.float32)
    x.tofile(bench.folder / "input")
    output, ms = bench.ours(np.float32, job="sum", length=4096, inner=4096)
    if not np.all(np.abs(output - x.sum(0, np.float64)) <= 2e-6 * np.abs(x).sum(0)):
        raise SystemExit("wrong answer for column sums")
    yield Figure("sum", "4096 columns", 1, "numpy", bench.best_ms(lambda: x.sum(0)), ms)


def served_ms(bench: Bench) -> float:
    """The time in which a real server answers CALLERS concurrent searches, in a steady load."""
    serve = [
        str(bench.programs / "vecreduce-server"),
        "--backend=cpu",
        f"--cpu_threads={bench.threads}",
        "--listen=127.0.0.1:0",
        "--metrics_listen=127.0.0.1:0",
    ]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr is not None
            matches = (re.search(r"ready: listen=(\S+)", line) for line in server.stderr)
            address = next(filter(None, matches))[1]
            load = [
                str(bench.programs / "vecreduce-load"),
                f"--server={address}",
                "--op=similarity",
                "--metric=dot",
                f"--corpus_rows={CORPUS_ROWS}",
                f"--dim={WIDTH}",
                f"--k={K}",
                f"--in_flight={CALLERS}",
                "--duration=5s",
                "--json",
                "--noprogress",
            ]
            report = json.loads(subprocess.check_output(load))
        finally:
            server.terminate()
    if report["errors"]:
        raise SystemExit(f"calls failed: {report['errors_by_code']}")
    return CALLERS * 1e3 / float(report["calls_per_second"])


def search_data() -> tuple[Array, Array]:
    rng = np.random.default_rng(2)
    return (
        rng.standard_normal((CORPUS_ROWS, WIDTH), np.float32),
        rng.standard_normal((CALLERS, WIDTH), np.float32),
    )


def searches(bench: Bench) -> Iterator[Figure]:
    corpus, all_queries = search_data()
    corpus.tofile(bench.folder / "input")
    index = faiss.IndexFlatIP(WIDTH)
    index.add(corpus)
    for count in (1, 64):
        queries = all_queries[:count]
        queries.tofile(bench.folder / "queries")
        rows, ms = bench.ours(np.int64, job="search", length=WIDTH, k=K, threads=bench.threads)
        scores = np.einsum("qkd,qd->qk", corpus[rows.reshape(count, K)], queries)
        if not np.allclose(scores, index.search(queries, K)[0], rtol=1e-5):
            raise SystemExit(f"wrong answer for a search of {count} queries")
        # Faiss chooses between direct loops and BLAS by this threshold. The faster counts.
        peer_ms = []
        for threshold in (0, 1 << 30):
            faiss.cvar.distance_compute_blas_threshold = threshold
            peer_ms.append(bench.best_ms(partial(index.search, queries, K)))
        yield Figure("search", f"{count} queries", bench.threads, "faiss", min(peer_ms), ms)


def served(bench: Bench) -> Iterator[Figure]:
    corpus, queries = search_data()

    def answer(query: Array) -> Array:
        scores = corpus @ query
        best = np.argpartition(scores, -K)[-K:]
        return best[np.argsort(-scores[best])]

    peer_ms = CALLERS * bench.best_ms(lambda: answer(queries[0]))
    yield Figure("served", f"{CALLERS} callers", bench.threads, "numpy", peer_ms, served_ms(bench))


SETS = {"folds": folds, "columns": column_sums, "search": searches, "served": served}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="the built programs")
    parser.add_argument("--json", type=Path, default=Path("build/cpu.json"), help="file to write")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=10)
    parser.add_argument("--only", choices=SETS, nargs="+", default=list(SETS))
    args = parser.parse_args()

    figures = []
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(args.threads):
        bench = Bench(args.bin, Path(folder), args.threads, args.repeats)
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
        "versions": {"numpy": np.__version__, "faiss": faiss.__version__},
        "figures": figures,
    }
    args.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
