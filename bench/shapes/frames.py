"""Group-bys of one column beside pandas. pandas uses one thread: add --flag cpu_threads=1."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from harness import Bench, Case, Trial

PEER = f"pandas {pd.__version__}"
ROWS = 1 << 23


def _set_up(op: Any, dtype: str, groups: int, spacing: int, seed: int, bench: Bench) -> Trial:
    random = np.random.default_rng(seed)
    values = random.standard_normal(ROWS).astype(dtype)
    keys = random.integers(groups, size=ROWS) * spacing
    inputs = bench.put("values", values), bench.put("keys", keys)
    store = bench.store("values", "keys", "counts")
    frame = pd.DataFrame({"key": keys, "value": values})

    def aggregate(of: pd.DataFrame) -> Any:
        grouped = of.groupby("key")["value"]
        return grouped.var(ddof=0) if op == "variance" else grouped.agg(op)

    def is_right(result: Any) -> bool:
        expected = aggregate(frame.astype({"value": "float64"}))
        return np.allclose(bench.client.get(result.values), expected, rtol=1e-7, atol=1e-12)

    return Trial(
        lambda: bench.client.reduce_by_key(*inputs, op, store=store),
        lambda: aggregate(frame),
        is_right,
    )


def cases(random: np.random.Generator, count: int) -> Iterator[Case]:
    for op, dtype, groups, spacing in (
        ("sum", "float32", 10_000, 1),
        ("sum", "float64", 10_000, 1),
        ("sum", "float64", 10_000, 10**12 + 1),
        ("sum", "float64", 1_000_000, 1),
        ("max", "float64", 10_000, 1),
        ("variance", "float64", 10_000, 1),
        ("median", "float64", 10_000, 1),
    ):
        name = f"{op} {dtype} {ROWS} by {groups} {'dense' if spacing == 1 else 'sparse'} keys"
        yield name, partial(_set_up, op, dtype, groups, spacing, int(random.integers(1 << 32)))
