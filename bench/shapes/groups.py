"""Random group-bys, poolings, top-k and reductions down columns."""

import math
from collections.abc import Iterator

import numpy as np

import beside_torch
from harness import Case

PEER = beside_torch.PEER


def cases(random: np.random.Generator, count: int) -> Iterator[Case]:
    """Half are group-bys. Sizes are uniform in their logarithm."""

    def between(low: float, high: float) -> int:
        return round(math.exp(random.uniform(math.log(low), math.log(high))))

    def one_of(*choices: str) -> str:
        return str(random.choice(choices))

    def coin() -> bool:
        return bool(random.integers(2))

    for number in range(count):
        elements = between(1 << 22, 1 << 26)
        dtype = one_of("float32", "float32", "float16")
        if number % 2 == 0:
            width = 1 if coin() else between(2, 768)
            rows = elements // width
            ops = [one_of("sum", "sum", "mean", "max", "variance")]
            groups = between(4, min(rows, 20_000_000))
            yield beside_torch.by_key(
                ops, dtype, rows, width, groups, skewed=coin(), declared=coin()
            )
        elif number % 6 == 1:
            size, width = between(2, 200), 8 * between(1, 96)
            op, table_rows = one_of("sum", "mean", "max"), between(1 << 20, 1 << 26) // width
            yield beside_torch.bags(op, dtype, elements // size // width, size, width, table_rows)
        elif number % 6 == 3:
            length = between(8, 1024) if coin() else between(1024, elements)
            k = between(1, min(length // 2, 2000))
            yield beside_torch.top_k(dtype, elements // length, length, k)
        else:
            width = between(2, 4096)
            op = one_of("sum", "mean", "max", "variance")
            yield beside_torch.columns(op, dtype, elements // width, width)
