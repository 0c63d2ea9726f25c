"""PyTorch on the cases of bench-segmented, eager and compiled: a line of JSON for each."""

import argparse
import itertools
import json
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

GIB = 1 << 30
LENGTHS = (4, 25, 128, 400, 769, 4096, 65_536, 1 << 24)
SIDES = (1, 2, 7, 42, 666, 2048)
AXES = {"axis0": 0, "axis1": 1, "all": None}

Function = Callable[[torch.Tensor], Any]


def normalize(x: torch.Tensor) -> torch.Tensor:
    norms = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32)
    return (x / norms).to(x.dtype)


def argmax(x: torch.Tensor) -> torch.Tensor:
    return x.max(dim=1).indices


def total(x: torch.Tensor) -> torch.Tensor:
    return x.sum(dim=1, dtype=torch.float32)


ROW_WISE: dict[str, tuple[Function, Function]] = {  # each with its float64 reference
    "normalize": (normalize, lambda x: x / x.square().sum(1, keepdim=True).sqrt()),
    "argmax": (argmax, lambda x: x.argmax(1)),
    "sum": (total, lambda x: x.sum(1)),
}


def median_seconds(function: Function, x: torch.Tensor, clear_cache: bool = False) -> float:
    """Times as bench-segmented does."""
    junk = torch.empty(GIB // 4 if clear_cache else 0, dtype=torch.uint8, device="cuda")
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(15)]
    function(x)
    for start, stop in events:
        junk.zero_()
        start.record()
        function(x)
        stop.record()
    torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(stop) for start, stop in events)) / 1e3


def uniform(rows: int, columns: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(rows, columns, dtype=dtype, device="cuda").uniform_(-1, 1)


def report(case: str, who: str, seconds: float) -> None:
    print(json.dumps({"case": case, "who": who, "seconds": seconds}), flush=True)


def row_wise(op: str, dtype: str, length: int) -> None:
    element = getattr(torch, dtype.lower())
    x = uniform(GIB // element.itemsize // length, length, element)
    function, reference = ROW_WISE[op]
    torch.compiler.reset()
    compiled = torch.compile(function, dynamic=False)
    for who, candidate in (("torch", function), ("torch.compile", compiled)):
        expected = reference(x[:2].double()).double()
        torch.testing.assert_close(candidate(x)[:2].double(), expected, rtol=2e-3, atol=2e-3)
        report(f"{op}/{dtype}/{length}", who, median_seconds(candidate, x))


def pareto_sum() -> None:
    x = uniform(1, GIB // 4)[0]
    lengths = (8 / torch.empty(len(x) // 16, device="cuda").uniform_(2**-21, 1)).long()
    ends = lengths.cumsum(0)
    ends = ends[ends < len(x)]
    offsets = torch.cat([ends.new_zeros(1), ends, ends.new_full((1,), len(x))])
    function = partial(torch.segment_reduce, reduce="sum", offsets=offsets, unsafe=True)
    torch.testing.assert_close(function(x)[0], x[: offsets[1]].sum(), rtol=1e-3, atol=1e-3)
    report("sum/FLOAT32/pareto", "torch", median_seconds(function, x))


def matrices() -> None:
    functions = {"sum": torch.sum, "max": torch.amax, "var": partial(torch.var, correction=0)}
    shapes = [(op, 16_384, 16_384) for op in functions] + [("sum", 1 << 25, 8)]
    shapes += [("sum", rows, columns) for rows in SIDES for columns in SIDES]
    for op, rows, columns in shapes:
        x = uniform(rows, columns)
        for name, axis in AXES.items():
            function = partial(functions[op], dim=() if axis is None and op == "max" else axis)
            expected = function(x.double())
            torch.testing.assert_close(function(x).double(), expected, rtol=1e-3, atol=1e-2)
            seconds = median_seconds(function, x, clear_cache=x.nbytes < GIB // 2)
            report(f"matrix/{op}/{rows}x{columns}/{name}", "torch", seconds)


def groups() -> Iterator[Callable[[], None]]:
    for dtype, op, length in itertools.product(("FLOAT32", "FLOAT16"), ROW_WISE, LENGTHS):
        yield partial(row_wise, op, dtype, length)
    yield pareto_sum
    yield matrices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--share",
        nargs=2,
        type=int,
        default=(0, 1),
        metavar=("I", "N"),
        help="run every Nth case from the Ith, to fill the compiler's cache in parallel",
    )
    first, step = parser.parse_args().share
    for group in itertools.islice(groups(), first, None, step):
        group()


if __name__ == "__main__":
    main()
