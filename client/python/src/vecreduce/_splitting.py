"""How a call over independent vectors is made in pieces, and how their results are joined."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from vecreduce._arrays import Array
from vecreduce._inputs import Local
from vecreduce._results import SimilarityResult
from vecreduce._tensors import Operand, Resident
from vecreduce.v1 import reduction_pb2 as pb

R = TypeVar("R")

# Large enough for thousands of queries to share a scan, and small enough for gRPC to move well.
PIECE_BYTES = 16 << 20


def sent_bytes(tensors: Mapping[str, Operand]) -> int:
    return sum(t.array.nbytes for t in tensors.values() if isinstance(t, Local))


@dataclasses.dataclass
class Split:
    request: Any
    tensors: Mapping[str, Operand]
    count: int
    # The axis along which each input is cut. Inputs not named go whole with every piece.
    inputs: Mapping[str, int]
    # The axis along which results are joined, where it is not the first.
    outputs: Mapping[str, int] = dataclasses.field(default_factory=dict)
    # Makes the result of a piece what the whole call would give for those rows.
    mend: Callable[[Any, slice], Any] = lambda result, rows: result

    @property
    def cut_bytes(self) -> int:
        """What all pieces together carry once. A resident tensor is cut by sending row numbers."""
        cut = [self.tensors[field] for field in self.inputs]
        return sum(t.array.nbytes if isinstance(t, Local) else 8 * self.count for t in cut)

    @property
    def shared_bytes(self) -> int:
        return sent_bytes({f: t for f, t in self.tensors.items() if f not in self.inputs})

    @property
    def step(self) -> int:
        # Pieces grow with what each must carry again, so that repeats at most double the traffic.
        return max(1, self.count * max(PIECE_BYTES, self.shared_bytes) // max(self.cut_bytes, 1))

    def piece(self, rows: slice) -> dict[str, Operand]:
        cut = {field: _cut(self.tensors[field], axis, rows) for field, axis in self.inputs.items()}
        return {**self.tensors, **cut}

    def join(self, pieces: Sequence[R]) -> R:
        joined: dict[str, Array | None] = {}
        for field in vars(pieces[0]):
            parts = [getattr(piece, field) for piece in pieces]
            if parts[0] is None:
                joined[field] = None
            elif field == "offsets":
                joined[field] = np.cumsum(np.concatenate([[0], *map(np.diff, parts)]))
            else:
                joined[field] = np.concatenate(parts, axis=self.outputs.get(field, 0))
        return type(pieces[0])(**joined)


def _cut(operand: Operand, axis: int, rows: slice) -> Operand:
    if isinstance(operand, Local):
        return Local(operand.array[(slice(None),) * axis + (rows,)])
    if operand._rows is None:
        return operand.take(np.arange(rows.start, rows.stop))
    return dataclasses.replace(operand, _rows=_cut(operand._rows, 0, rows))


def _split(
    request: Any, tensors: Mapping[str, Operand], fields: Sequence[str], axis: int
) -> Split | None:
    """The split of `fields` along `axis`, if each can be cut there and all are equally long."""
    counts = set()
    for operand in map(tensors.__getitem__, fields):
        if isinstance(operand, Resident) and (axis or operand._reshaped):
            return None
        if len(shape := operand.shape or ()) < 2:
            return None
        counts.add(shape[axis])
    if len(counts) > 1 or (count := counts.pop()) < 2:
        return None
    return Split(request, tensors, count, dict.fromkeys(fields, axis), {"normalized": axis})


def between_vectors(request: Any, tensors: Mapping[str, Operand]) -> Split | None:
    """For Normalize, Reduce and ArgMax."""
    shape = tensors["input"].shape
    if request.along.all or "along.offsets" in tensors or not shape:
        return None
    axis = request.along.axis if request.along.HasField("axis") else -1
    fields = ["input"]
    if "weights" in tensors and len(tensors["weights"].shape or ()) != 1:
        fields.append("weights")
    return _split(request, tensors, fields, 1 if axis % len(shape) == 0 else 0)


def between_queries(request: pb.SimilarityRequest, tensors: Mapping[str, Operand]) -> Split | None:
    fields = ["queries"]
    if request.pairs == pb.PAIRS_ROW_BY_ROW:
        fields.append("corpus")
    if "candidates" in tensors and len(tensors["candidates"].shape or ()) != 1:
        fields.append("candidates")
    if "corpus" in tensors:
        return _split(request, tensors, fields, 0)
    if request.pairs != pb.PAIRS_ALL:
        return None

    # A piece needs a corpus, in which each query then meets itself. So it asks for one match more.
    k = request.top_k if request.HasField("top_k") else None
    wider = pb.SimilarityRequest()
    wider.CopyFrom(request)
    if k is not None:
        wider.top_k = k + 1
    split = _split(wider, {**tensors, "corpus": tensors["queries"]}, fields, 0)
    if split and (k is not None or request.HasField("threshold")):
        split.mend = lambda found, rows: _without_own_matches(found, rows, k)
    return split


def _without_own_matches(found: SimilarityResult, rows: slice, k: int | None) -> SimilarityResult:
    """Each query's first `k` matches other than itself, which need not be among them at all."""
    count = rows.stop - rows.start
    ragged = found.offsets is not None
    offsets = found.offsets if ragged else np.arange(count + 1) * found.indices.shape[1]
    scores, indices, lengths = found.scores.ravel(), found.indices.ravel(), np.diff(offsets)
    keep = indices != np.repeat(np.arange(rows.start, rows.stop), lengths)
    if k is not None:
        before = np.concatenate([[0], np.cumsum(keep)])
        keep &= before[:-1] - np.repeat(before[offsets[:-1]], lengths) < k
    if not ragged:
        return SimilarityResult(
            scores[keep].reshape(count, k), indices[keep].reshape(count, k), None
        )
    return SimilarityResult(scores[keep], indices[keep], np.append(0, np.cumsum(keep))[offsets])
