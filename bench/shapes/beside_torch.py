"""Group-bys, poolings, top-k and column reductions, each as a call of ours and in PyTorch.

PyTorch adds with atomics, in the values' own dtype, so it is neither exact nor repeatable here.
Answers are checked against the same work in float64.
"""

import zlib
from collections.abc import Callable
from typing import Any

import torch

from harness import Bench, Case, Trial

PEER = f"PyTorch {torch.__version__}"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

Tensor = Any


def cuda_ms(work: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))


def trial(
    ours: Callable[[], Any], peer: Callable[[], object], is_right: Callable[[Any], bool]
) -> Trial:
    return Trial(ours, peer, is_right, cuda_ms) if DEVICE == "cuda" else Trial(ours, peer, is_right)


def _case(name: str, set_up: Callable[[Bench], Trial]) -> Case:
    def seeded(bench: Bench) -> Trial:
        torch.manual_seed(zlib.crc32(name.encode()))
        return set_up(bench)

    return name, seeded


def _normal(dtype: str, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=getattr(torch, dtype), device=DEVICE)


def _fetch(bench: Bench, stored: Any) -> Tensor:
    return torch.from_numpy(bench.client.get(stored)).to(DEVICE)


def _close(bench: Bench, stored: Any, expected: Tensor, tolerance: float = 1e-7) -> bool:
    found = _fetch(bench, stored).double()
    return found.shape == expected.shape and bool(
        torch.allclose(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    )


def _scatter(op: str, values: Tensor, keys: Tensor, groups: int) -> Tensor:
    shape = (groups, *values.shape[1:])
    column = (-1, 1)[: values.dim()]
    if op in ("min", "max"):
        start = values.new_full(shape, torch.inf if op == "min" else -torch.inf)
        return start.scatter_reduce_(0, keys.view(column).expand_as(values), values, f"a{op}")
    if op == "variance":
        deviations = values - _scatter("mean", values, keys, groups)[keys]
        return _scatter("mean", deviations.square_(), keys, groups)
    sums = values.new_zeros(shape).index_add_(0, keys, values)
    return sums if op == "sum" else sums / torch.bincount(keys, minlength=groups).view(column)


def by_key(
    ops: list[str],
    dtype: str,
    rows: int,
    width: int,
    groups: int,
    *,
    skewed: bool = False,
    declared: bool = False,
) -> Case:
    """With `declared` both sides are told the number of groups. Otherwise they find the keys."""

    def set_up(bench: Bench) -> Trial:
        values = _normal(dtype, rows) if width == 1 else _normal(dtype, rows, width)
        uniform = torch.rand(rows, dtype=torch.float64, device=DEVICE)
        keys = ((groups + 1) ** uniform - 1 if skewed else groups * uniform).long()
        inputs = bench.put("values", values.cpu().numpy()), bench.put("keys", keys.cpu().numpy())
        several = len(ops) > 1
        options: dict[str, Any] = {
            "op": ops if several else ops[0],
            "num_groups": groups if declared else 0,
            "store": bench.store("keys", "counts", *(ops if several else ["values"])),
        }

        def aggregate(of: Tensor) -> list[Tensor]:
            if declared:
                return [_scatter(op, of, keys, groups) for op in ops]
            found, numbers = torch.unique(keys, return_inverse=True)
            return [_scatter(op, of, numbers, len(found)) for op in ops]

        def is_right(result: Any) -> bool:
            answers = [result.aggregates[op] for op in ops] if several else [result.values]
            pairs = zip(answers, aggregate(values.double()), strict=True)
            return all(_close(bench, answer, expected) for answer, expected in pairs)

        return trial(
            lambda: bench.client.reduce_by_key(*inputs, **options),
            lambda: aggregate(values),
            is_right,
        )

    how = ("skewed" if skewed else "uniform") + (", num_groups" if declared else "")
    return _case(f"by_key {'+'.join(ops)} {dtype} {rows} x {width} by {groups} {how}", set_up)


def bags(op: Any, dtype: str, count: int, size: int, width: int, table_rows: int) -> Case:
    """Pools bags of the rows of an embedding table. Their sizes average `size`."""

    def set_up(bench: Bench) -> Trial:
        table = _normal(dtype, table_rows, width)
        take = torch.randint(table_rows, (count * size,), device=DEVICE)
        offsets = torch.arange(count + 1, device=DEVICE) * size
        offsets[1:-1] += torch.randint(size, (count - 1,), device=DEVICE) - size // 2
        rows = bench.put("table", table.cpu().numpy()).take(bench.put("take", take.cpu().numpy()))
        bounds = bench.put("offsets", offsets.cpu().numpy())
        store = bench.store("values", "counts")

        def pool(of: Tensor) -> Tensor:
            return torch.nn.functional.embedding_bag(
                take, of, offsets, mode=op, include_last_offset=True
            )

        return trial(
            lambda: bench.client.reduce_by_key(rows, op=op, offsets=bounds, store=store),
            lambda: pool(table),
            lambda result: _close(bench, result.values, pool(table.double())),
        )

    return _case(f"bags {op} {dtype} {count} of {size} x {width} from {table_rows}", set_up)


def top_k(dtype: str, rows: int, length: int, k: int) -> Case:
    def set_up(bench: Bench) -> Trial:
        values = _normal(dtype, rows, length)
        # A long row would not fit one message.
        resident = bench.put("values", values.cpu().numpy().ravel()).reshape(rows, length)
        store = bench.store("values", "indices")
        return trial(
            lambda: bench.client.argmax(resident, k, store=store),
            lambda: values.topk(k),
            lambda result: torch.equal(
                values.gather(1, _fetch(bench, result.indices)), values.topk(k).values
            ),
        )

    return _case(f"top_k {k} of {dtype} {rows} x {length}", set_up)


def columns(op: Any, dtype: str, rows: int, width: int) -> Case:
    def reduce(of: Tensor) -> Tensor:
        if op == "variance":
            return of.var(0, correction=0)
        return getattr(of, "amax" if op == "max" else op)(0)

    def set_up(bench: Bench) -> Trial:
        values = _normal(dtype, rows, width)
        resident = bench.put("values", values.cpu().numpy())
        store = bench.store("values")
        return trial(
            lambda: bench.client.reduce(resident, op, axis=0, store=store),
            lambda: reduce(values),
            lambda result: _close(bench, result.values, reduce(values.double()), 2e-6 * rows**0.5),
        )

    return _case(f"columns {op} {dtype} {rows} x {width}", set_up)
