"""Random searches."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

import search_trial
from harness import Case
from search_trial import Search

PEER = search_trial.PEER

# Each dtype's share of the searches, and its size.
DTYPES = {
    "float32": (0.32, 4),
    "float16": (0.32, 2),
    "bfloat16": (0.12, 2),
    "float64": (0.08, 8),
    "int8": (0.06, 1),
    "uint8": (0.06, 1),
    "int32": (0.02, 4),
    "int64": (0.02, 8),
}
METRICS: Any = ["cosine", "dot", "euclidean", "squared_euclidean"]


def draw(random: np.random.Generator) -> Search:
    """Sizes are uniform in their logarithm."""

    def between(low: float, high: float) -> float:
        return math.exp(random.uniform(math.log(low), math.log(high)))

    rows, width = round(between(100, 1e7)), round(between(25, 3072))
    kind = random.choice(["plain", "mask", "candidates", "threshold"], p=[0.55, 0.2, 0.125, 0.125])
    kept = between(1e-4, 0.9) if kind == "mask" else 1
    candidates = round(between(10, min(rows, 10_000))) if kind == "candidates" else 0
    dtype = str(random.choice(list(DTYPES), p=[share for share, _ in DTYPES.values()]))
    off_centre = "float" in dtype and kind != "threshold" and random.random() < 0.25
    return Search(
        queries=round(between(1, 1e7)),
        rows=rows,
        width=width if random.random() < 0.5 else -(-width // 32) * 32,
        k=round(between(1, min(max((candidates or rows * kept) / 2, 1), 16_000))),
        dtype=dtype,
        metric=METRICS[random.integers(4)],
        mean=3 if off_centre else 0,
        kept=kept,
        candidates=candidates,
        threshold=kind == "threshold",
    )


def is_practical(search: Search) -> bool:
    """Whether it is set up and run in a few seconds, and is more than a few launches' work."""
    pairs = search.queries * (search.candidates or search.rows)
    row_bytes = search.width * DTYPES[search.dtype][1]
    return (
        (search.rows + search.queries) * row_bytes <= 2e9
        and 1e5 <= pairs <= (3e7 if search.candidates else 5e9)
        and pairs * row_bytes <= (5e10 if search.candidates else 5e12)
        and search.queries * search.k <= (1e7 if search.threshold else 5e7)
    )


def cases(random: np.random.Generator, count: int) -> Iterator[Case]:
    searches = filter(is_practical, iter(lambda: draw(random), None))
    return map(search_trial.case, islice(searches, count))
