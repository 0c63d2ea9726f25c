"""Fixed large cases, whose times docs/performance.md quotes."""

from collections.abc import Iterator

import numpy as np

import beside_torch
from beside_torch import bags, by_key, top_k
from harness import Case

PEER = beside_torch.PEER
ROWS = 1 << 26


def cases(random: np.random.Generator, count: int) -> Iterator[Case]:
    for groups in (16, 1000, 10_000):
        yield by_key(["sum"], "float32", ROWS, 1, groups)
    yield by_key(["sum"], "float32", ROWS, 1, 10_000, skewed=True)
    yield by_key(["sum"], "float64", ROWS, 1, 1000)
    yield by_key(["sum", "mean", "min", "max", "variance"], "float32", ROWS, 1, 1000)
    yield by_key(["sum"], "float16", ROWS, 1, 7_700_000, declared=True)
    yield by_key(["sum"], "float32", 3_000_000, 64, 750_000, declared=True)
    yield bags("mean", "float32", 20_000, 25, 384, 500_000)
    yield top_k("float32", 1_600_000, 118, 59)
    yield top_k("float32", 1, ROWS, 1000)
