"""PyTorch on a GPU, or NumPy, on the cases of bench-keys: a line of JSON for each."""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

VALUES = 1 << 26
TOP_K = (
    (16, 2),
    (1024, 10),
    (4096, 100),
    (1 << 20, 10),
    (1 << 20, 1000),
    (VALUES, 10),
    (VALUES, 65_536),
)
SAMPLES, COLUMNS, FEATURES, SIDE = 30_000, 9216, 10_000, 5

Array = NDArray[Any]


class NumPy:
    name = "numpy"
    device = "cpu"

    def put(self, array: Array) -> Any:
        return array

    def get(self, result: Any) -> Array:
        return np.asarray(result)

    def wait(self) -> None:
        pass

    def top_k(self, rows: Any, k: int) -> Any:
        best = np.take_along_axis(rows, np.argpartition(rows, -k)[:, -k:], axis=1)
        return np.sort(best)[:, ::-1]

    def score(self, columns: Any, high: Any, low: Any, labels: Any, weights: Any) -> Any:
        # A few features at a time stay in cache.
        parts = zip(np.array_split(high, 1000), np.array_split(low, 1000), strict=True)
        return np.concatenate(
            [((columns[h].min(1) > columns[lo].max(1)) != labels) @ weights for h, lo in parts]
        )


class PyTorch:
    name = "pytorch"

    def __init__(self) -> None:
        import torch

        self.torch = torch
        self.device = torch.cuda.get_device_name()

    def put(self, array: Array) -> Any:
        return self.torch.from_numpy(array).cuda()

    def get(self, result: Any) -> Array:
        return np.asarray(result.cpu())

    def wait(self) -> None:
        self.torch.cuda.synchronize()

    def top_k(self, rows: Any, k: int) -> Any:
        return rows.topk(k).values

    def score(self, columns: Any, high: Any, low: Any, labels: Any, weights: Any) -> Any:
        return ((columns[high].amin(1) > columns[low].amax(1)) != labels).float() @ weights


Peer = NumPy | PyTorch
# What to time, and the first element or row of its answer.
Case = tuple[Callable[[], Any], Any]


def score_case(peer: Peer, rng: np.random.Generator) -> Case:
    # Peers get the samples already transposed, which is their best layout.
    columns = rng.integers(0, 256, (COLUMNS, SAMPLES), dtype=np.uint8)
    high, low = rng.integers(0, COLUMNS, (2, FEATURES, SIDE))
    labels = rng.random(SAMPLES) < 0.5
    weights = rng.random(SAMPLES, dtype=np.float32)
    wrong = (columns[high[0]].min(0) > columns[low[0]].max(0)) != labels
    inputs = [peer.put(array) for array in (columns, high, low, labels, weights)]
    return partial(peer.score, *inputs), weights[wrong].sum(dtype=np.float64)


def top_k_case(peer: Peer, values: Array, length: int, k: int) -> Case:
    best = np.sort(np.partition(values[:length], -k)[-k:])[::-1]
    return partial(peer.top_k, peer.put(values.reshape(-1, length)), k), best


def cases(peer: Peer) -> Iterator[tuple[str, Callable[[], Case]]]:
    rng = np.random.default_rng(1)
    values = rng.random(VALUES, dtype=np.float32)
    yield "score_features", partial(score_case, peer, rng)
    for length, k in TOP_K:
        yield f"top_k/{length}/{k}", partial(top_k_case, peer, values, length, k)


def milliseconds(peer: Peer, run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    peer.wait()
    return round(1000 * (time.perf_counter() - start), 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["numpy", "pytorch"])
    parser.add_argument("--only", default="", help="comma-separated parts of case names")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    peer: Peer = NumPy() if args.peer == "numpy" else PyTorch()
    for name, make in cases(peer):
        if not any(part in name for part in args.only.split(",")):
            continue
        run, first = make()
        np.testing.assert_allclose(peer.get(run()[0]), first, rtol=1e-2, err_msg=name)
        times = [milliseconds(peer, run) for _ in range(args.repeats)]
        line = {"case": name, "by": peer.name, "device": peer.device}
        print(
            json.dumps(line | {"ms": statistics.median(times), "min_ms": min(times)}),
            flush=True,
        )


if __name__ == "__main__":
    main()
