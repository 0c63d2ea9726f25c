#!/usr/bin/env python3
"""Times Cluster on a real server beside NumPy and SciPy, and writes the figures as JSON.

It first checks that every linkage gives SciPy's tree. It then times average linkage of resident
rows, from the call to the reply, at half and at full size: quadratic work takes four times as long.

Needs numpy, scipy, grpcio and protobuf.
"""

import argparse
import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

# Left set, these make OpenBLAS choose kernels for some other processor.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)
sys.path.extend(str(Path(__file__).parents[2] / p) for p in ("bench/serving", "client/python/src"))

import numpy as np
from numpy.typing import NDArray
from scipy.cluster import hierarchy
from scipy.spatial import distance

import vecreduce
from programs import BenchmarkError, serving

Array = NDArray[Any]
Metric = Literal["cosine", "euclidean"]

CHECKED_ROWS = 1000


def gaussian(rows: int, width: int) -> Array:
    return np.random.default_rng(0).standard_normal((rows, width), np.float32)


def identical(rows: int, width: int) -> Array:
    return np.repeat(gaussian(1, width), rows, axis=0)


def shells(rows: int, width: int) -> Array:
    """Each row is nearest to the innermost, so one cluster swallows the others one by one."""
    x = gaussian(rows, width)
    radii = np.random.default_rng(1).permutation(np.geomspace(1, 100, rows, dtype=np.float32))
    scaled: Array = x * (radii / np.linalg.norm(x, axis=1))[:, None]
    return scaled


def widening(rows: int, width: int) -> Array:
    """Points on a line with growing gaps: at first, one pair is mutually nearest."""
    x = np.zeros((rows, width), np.float32)
    x[:, 0] = np.geomspace(1, 1e10, rows)
    return x


DATA: dict[str, tuple[Callable[[int, int], Array], Metric]] = {
    "gaussian": (gaussian, "cosine"),
    "gaussian-euclidean": (gaussian, "euclidean"),
    "identical": (identical, "cosine"),
    "shells": (shells, "euclidean"),
    "widening": (widening, "euclidean"),
}


def check(client: vecreduce.Client) -> None:
    """In FLOAT64, where no two of these distances tie, the trees must be SciPy's row for row."""
    x = gaussian(CHECKED_ROWS, 32).astype(np.float64)
    metrics: tuple[Metric, ...] = ("cosine", "euclidean")
    for metric in metrics:
        for linkage in ("single", "complete", "average", "ward"):
            if (linkage, metric) == ("ward", "cosine"):
                continue
            merges = np.asarray(client.cluster(x, metric=metric, linkage=linkage).merges)
            if not np.allclose(merges, hierarchy.linkage(x, linkage, metric), rtol=1e-11, atol=0):
                raise BenchmarkError(f"{linkage} linkage of {metric} distances is not SciPy's")


def scipy_linkage(x: Array, metric: Metric) -> Array:
    """With distances from one matrix product, which is many times faster than pdist."""
    if metric == "cosine":
        x = x / np.linalg.norm(x, axis=1, keepdims=True)
    square = x @ x.T
    if metric == "cosine":
        np.subtract(1, square, out=square)
    else:
        squares = square.diagonal().copy()
        square *= -2
        square += squares
        square += squares[:, None]
    condensed = np.maximum(distance.squareform(square, checks=False), 0)
    del square
    if metric == "euclidean":
        np.sqrt(condensed, out=condensed)
    merges: Array = hierarchy.linkage(condensed, "average")
    return merges


def best_of(repeats: int, work: Callable[[], Any]) -> tuple[float, Any]:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def measure(client: vecreduce.Client, name: str, args: argparse.Namespace) -> dict[str, Any]:
    make, metric = DATA[name]
    figure: dict[str, Any] = {"data": name, "metric": metric}
    for key, rows in (("half_size_seconds", args.rows // 2), ("seconds", args.rows)):
        x = make(rows, args.width)
        cluster = partial(client.cluster, client.put("rows", x), metric=metric)
        figure[key], result = best_of(args.repeats, cluster)
        if not hierarchy.is_valid_linkage(result.merges):
            raise BenchmarkError(f"the merges of {name} are not a tree")
    if name in args.peer:
        figure["scipy_seconds"], merges = best_of(1, partial(scipy_linkage, x, metric))
        # The peer's product rounds otherwise, and a near tie that falls the other way changes some
        # of the tree above it.
        if not np.allclose(result.merges[:, 2], merges[:, 2], rtol=1e-2, atol=1e-5):
            raise BenchmarkError(f"the heights of {name} are not SciPy's")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"), help="the built programs")
    parser.add_argument("--json", type=Path, default=Path("build/cluster.json"), help="to write")
    parser.add_argument("--backend", choices=("auto", "cpu", "cuda"), default="auto")
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--width", type=int, default=768)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--data", choices=DATA, nargs="+", default=list(DATA))
    parser.add_argument("--peer", choices=DATA, nargs="*", default=["gaussian"], help="for SciPy")
    args = parser.parse_args()

    command = [
        args.bin / "vecreduce-server",
        f"--backend={args.backend}",
        "--in_memory",
        "--listen=127.0.0.1:0",
        "--metrics_listen=127.0.0.1:0",
    ]
    figures = []
    with serving(command) as server, vecreduce.Client(server.address) as client:
        check(client)
        for name in args.data:
            figures.append(measure(client, name, args))
            print(json.dumps(figures[-1]), flush=True)
        report = {"device": client.get_info().device, "rows": args.rows, "width": args.width}
    args.json.write_text(json.dumps({**report, "figures": figures}, indent=1) + "\n")


if __name__ == "__main__":
    main()
