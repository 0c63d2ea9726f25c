"""A search as a call of ours and as PyTorch's product and `topk`.

PyTorch has the easier job. Its rows are normalized beforehand, or their norms are known. It
multiplies in the rows' own dtype, or in FLOAT16 for bytes, so its answers are not exact. Ours are
checked against float64.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import vecreduce
from beside_torch import DEVICE, PEER, trial
from harness import Bench, Case, Trial

__all__ = ["PEER", "Search", "case"]

Tensor = Any

CHECKED_QUERIES = 6
PEER_ELEMENTS = 1 << 29  # of the scores or gathered rows that PyTorch makes at a time
PEER_DTYPES = {"int8": "float16", "uint8": "float16", "int32": "float64", "int64": "float64"}


@dataclass(frozen=True)
class Search:
    queries: int
    rows: int
    width: int
    k: int  # 0 asks for all the scores
    dtype: str = "float16"
    metric: Any = "cosine"
    mean: float = 0  # in deviations
    kept: float = 1  # the share of the rows that a mask keeps
    candidates: int = 0  # for each query
    threshold: bool = False  # in place of k: one that about k rows reach

    def __str__(self) -> str:
        notes = {
            f"mean {self.mean:g}": self.mean,
            f"mask {self.kept:.2%}": self.kept < 1,
            f"{self.candidates} candidates": self.candidates,
        }
        wanted = f"{'about' if self.threshold else 'top'} {self.k}" if self.k else "all"
        start = f"{wanted} for {self.queries} in {self.rows} x {self.width} {self.dtype}"
        return ", ".join([f"{start} {self.metric}", *(note for note in notes if notes[note])])


def _random_rows(search: Search, count: int) -> Tensor:
    dtype = getattr(torch, search.dtype)
    if dtype.is_floating_point:
        return torch.randn(count, search.width, dtype=dtype, device=DEVICE).add_(search.mean)
    rows = torch.randn(count, search.width, dtype=torch.float16, device=DEVICE).mul_(20)
    return rows.add_(100 if search.dtype == "uint8" else 0).round_().to(dtype)


def _put(bench: Bench, name: str, tensor: Tensor) -> vecreduce.Resident:
    if tensor.dtype != torch.bfloat16:
        return bench.put(name, tensor.cpu().numpy())
    return bench.put(name, tensor.view(torch.uint16).cpu().numpy().view([("bfloat16", "<u2")]))


def _true_closeness(metric: str, query: Tensor, rows: Tensor) -> Tensor:
    """In float64, and greater for closer rows."""
    query = query.double()

    def of(some: Tensor) -> Tensor:
        if metric in ("cosine", "dot"):
            return some @ query / (some.norm(dim=1) * query.norm() if metric == "cosine" else 1)
        return -((some - query).norm(dim=1) ** (1 if metric == "euclidean" else 2))

    return torch.cat([of(some.double()) for some in rows.split(1 + (1 << 26) // len(query))])


class _Data:
    def __init__(self, search: Search, queries: Tensor, corpus: Tensor) -> None:
        self.search, self.queries, self.corpus = search, queries, corpus
        self.sign = 1 if search.metric in ("cosine", "dot") else -1
        self.mask = self.candidates = self.threshold = None
        if search.kept < 1:
            self.mask = torch.rand(search.rows, device=DEVICE) < search.kept
            self.mask[0] = True
        if search.candidates:
            # Each list takes one row from each of as many stretches, so it repeats none.
            step = search.rows // search.candidates
            self.candidates = torch.randint(
                step, (search.queries, search.candidates), device=DEVICE
            )
            self.candidates += step * torch.arange(search.candidates, device=DEVICE)
        self.checked = sorted({int(q) for q in np.linspace(0, search.queries - 1, CHECKED_QUERIES)})
        self.truths = [self._truth(query) for query in self.checked]
        if search.threshold:
            ends = [self._best(truth)[-1].item() for truth in self.truths]
            self.threshold = self.sign * float(np.median(ends))

    def _truth(self, query: int) -> Tensor:
        """Each row's closeness, or minus infinity if it is left out."""
        truth = torch.full((self.search.rows,), -torch.inf, dtype=torch.float64, device=DEVICE)
        rows = slice(None) if self.candidates is None else self.candidates[query]
        truth[rows] = _true_closeness(self.search.metric, self.queries[query], self.corpus[rows])
        return truth if self.mask is None else truth.masked_fill_(~self.mask, -torch.inf)

    def _best(self, truth: Tensor) -> Tensor:
        return truth.topk(min(self.search.k, int(truth.isfinite().sum()))).values

    def is_right(self, bench: Bench, result: Any) -> bool:
        def fetch(stored: Any, rows: Any) -> Tensor:
            return torch.from_numpy(bench.client.get(stored.take(rows))).to(DEVICE).flatten()

        for query, truth in zip(self.checked, self.truths, strict=True):
            error = 1e-5 * truth[truth.isfinite()].abs().max()
            place: Any = [query]
            if self.threshold is not None:
                place = np.arange(*fetch(result.offsets, [query, query + 1]).tolist())
            scores = self.sign * fetch(result.scores, place).double()
            if not self.search.k:
                if not ((scores - truth).abs() <= error).all():
                    return False
                continue
            rows = fetch(result.indices, place)
            scores, rows = scores[rows >= 0], rows[rows >= 0]
            if self.threshold is None:
                fewest = most = len(self._best(truth))
            else:
                fewest, most = (
                    (truth >= self.sign * self.threshold + e).sum() for e in (error, -error)
                )
            if not (
                fewest <= len(rows) == len(rows.unique()) <= most
                and ((scores - truth[rows]).abs() <= error).all()
                and ((scores - truth.topk(len(rows)).values).abs() <= error).all()
            ):
                return False
        return True

    def peer(self) -> Callable[[], object]:
        search = self.search
        dtype = getattr(torch, PEER_DTYPES.get(search.dtype, search.dtype))
        # Bytes are scaled so that FLOAT16 can hold their products.
        scale = 2**-7 if self.corpus.element_size() == 1 else 1
        queries, corpus = self.queries.to(dtype) * scale, self.corpus.to(dtype) * scale
        if search.metric == "cosine":
            queries, corpus = (torch.nn.functional.normalize(x) for x in (queries, corpus))
        halves = None if self.sign == 1 else corpus.norm(dim=1).square() / -2
        bars = None
        if self.threshold is not None:
            bar = self.threshold ** (2 if search.metric == "euclidean" else 1)
            bar *= 1 if search.metric == "cosine" else scale**2
            squares = queries.double().norm(dim=1, keepdim=True).square()
            bars = (torch.full_like(squares, bar) if halves is None else (squares - bar) / 2).to(
                dtype
            )

        def select(scores: Tensor, part: slice) -> Any:
            if bars is None:
                return scores.topk(min(search.k, scores.shape[1])) if search.k else scores
            found = (scores >= bars[part]).nonzero(as_tuple=True)
            return scores[found], found[1]

        def rerank(lists: Tensor, part: slice) -> object:
            scores = torch.bmm(corpus[lists], queries[part, :, None])[:, :, 0]
            return select(scores if halves is None else scores + halves[lists], part)

        def parts(each: int) -> list[slice]:
            step = max(PEER_ELEMENTS // each, 1)
            return [slice(first, first + step) for first in range(0, search.queries, step)]

        def run() -> object:
            if (lists := self.candidates) is not None:
                return [
                    rerank(lists[part], part) for part in parts(search.candidates * search.width)
                ]
            kept = slice(None) if self.mask is None else self.mask.nonzero()[:, 0]
            rows, biases = corpus[kept].T, None if halves is None else halves[kept]
            return [
                select(
                    queries[part] @ rows if biases is None else biases.addmm(queries[part], rows),
                    part,
                )
                for part in parts(rows.shape[1])
            ]

        return run


def case(search: Search, vectors: Tensor = None, label: str = "") -> Case:
    """`vectors` are the rows and then the queries. By default they are Gaussian."""

    def set_up(bench: Bench) -> Trial:
        torch.manual_seed(zlib.crc32(str(search).encode()))
        both = (
            _random_rows(search, search.rows + search.queries)
            if vectors is None
            else vectors.to(DEVICE)
        )
        data = _Data(search, both[search.rows :][: search.queries], both[: search.rows])
        inputs = _put(bench, "queries", data.queries), _put(bench, "corpus", data.corpus)
        fields = ["scores", "indices", "offsets"][: 1 + bool(search.k) + search.threshold]
        options: dict[str, Any] = {"store": bench.store(*fields)}
        options |= (
            {"threshold": data.threshold} if search.threshold else {"top_k": search.k or None}
        )
        for name, tensor in (("mask", data.mask), ("candidates", data.candidates)):
            if tensor is not None:
                options[name] = _put(bench, name, tensor)
        return trial(
            lambda: bench.client.similarity(*inputs, search.metric, **options),
            data.peer(),
            lambda result: data.is_right(bench, result),
        )

    return f"{search}{label}", set_up
