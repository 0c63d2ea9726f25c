"""The same work as a NumPy call in the caller's own process."""

import statistics
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from answers import Corpus, K
from programs import BenchmarkError, Json


def _time(call: Callable[[], object], seconds: float) -> Json:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    median = statistics.median(times)
    return {"latency_ms": {"p50": median * 1e3}, "calls_per_second": 1 / median}


def normalize(rows: int, dim: int, seconds: float) -> Json:
    x = np.random.default_rng(0).standard_normal((rows, dim), np.float32)
    return _time(lambda: x / np.linalg.norm(x, axis=1, keepdims=True), seconds)


def search(corpus: Corpus, seconds: float) -> Json:
    """One query at a time, on a FLOAT32 copy with known norms: NumPy has no fast FLOAT16."""
    rows = np.load(corpus.path).astype(np.float32)
    norms = np.sqrt(np.einsum("nd,nd->n", rows, rows))

    def best() -> NDArray[np.intp]:
        scores = rows @ corpus.queries[0] / norms
        top = np.argpartition(-scores, K)[:K]
        return top[np.argsort(-scores[top])]

    cosines = corpus.cosines[0]
    if not np.allclose(cosines[best()], -np.sort(-cosines)[:K], rtol=0, atol=1e-5):
        raise BenchmarkError("NumPy found the wrong rows")
    return _time(best, seconds)
