"""How a call over independent vectors is made in pieces, and how their results are joined."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vecreduce._arrays import Array
from vecreduce._inputs import Local
from vecreduce._results import SimilarityResult
from vecreduce._tensors import Column, Operand, Resident
from vecreduce.v1 import reduction_pb2 as pb

# Large enough for thousands of queries to share a scan, and small enough for gRPC to move well.
PIECE_BYTES = 16 << 20


def sent_bytes(tensors: Mapping[str, Operand]) -> int:
    return sum(t.array.nbytes for t in tensors.values() if isinstance(t, Local))


@dataclasses.dataclass
class Split:
    """A call over `count` rows, of which any slice can be asked for alone."""

    request: Any
    tensors: Mapping[str, Operand]
    count: int
    # The axis along which each input is cut. Inputs not named go whole with every piece.
    inputs: Mapping[str, int]
    # Where the queries were a table's column.
    query_ids: Array | None = None

    def cost(self, rows: slice) -> int:
        """The size of a piece, in the unit of a step."""
        return int(rows.stop - rows.start)

    def after(self, done: int, step: int) -> slice:
        """The next rows: as many as cost `step`, and at least one."""
        return slice(done, min(done + step, self.count))

    @property
    def total_cost(self) -> int:
        return self.cost(slice(0, self.count))

    @property
    def cut_bytes(self) -> int:
        """What all pieces together carry once. A resident tensor is cut by sending row numbers."""
        parts = [self.tensors[field] for field in self.inputs]
        return sum(t.array.nbytes if isinstance(t, Local) else 8 * self.total_cost for t in parts)

    @property
    def shared_bytes(self) -> int:
        whole = self.tensors.keys() - self.inputs.keys() - {"offsets"}
        return sent_bytes({field: self.tensors[field] for field in whole})

    @property
    def step(self) -> int:
        # Pieces grow with what each must carry again, so that repeats at most double the traffic.
        size = max(PIECE_BYTES, self.shared_bytes)
        return max(1, self.total_cost * size // max(self.cut_bytes, 1))

    def piece(self, rows: slice) -> tuple[Any, dict[str, Operand]]:
        parts = {field: cut(self.tensors[field], axis, rows) for field, axis in self.inputs.items()}
        return self.request, {**self.tensors, **parts}

    def mend(self, result: Any, rows: slice) -> Any:
        """Makes the result of a piece what the whole call would give for those rows."""
        return result

    def join(self, pieces: Sequence[Any]) -> Any:
        joined: dict[str, Any] = {}
        for field, first in vars(pieces[0]).items():
            parts = [getattr(piece, field) for piece in pieces]
            if field == "ids" and isinstance(self.request, pb.SimilarityRequest):
                searched = first is not None and is_search(self.request)
                joined[field] = _joined(parts) if searched else first
            elif isinstance(first, dict):
                joined[field] = {key: _joined([part[key] for part in parts]) for key in first}
            elif isinstance(first, np.ndarray) and field == "offsets":
                joined[field] = np.cumsum(np.concatenate([[0], *map(np.diff, parts)]))
            elif isinstance(first, np.ndarray):
                axis = self.inputs["input"] if field == "normalized" else 0
                joined[field] = np.concatenate(parts, axis)
        if self.query_ids is not None:
            joined["query_ids"] = self.query_ids
        return dataclasses.replace(pieces[0], **joined)


def _joined(parts: Sequence[Array]) -> Array:
    masked = any(isinstance(part, np.ma.MaskedArray) for part in parts)
    join: Any = np.ma.concatenate if masked else np.concatenate
    whole: Array = join(parts)
    return whole


def can_cut(operand: Operand, axis: int, count: int) -> bool:
    if isinstance(operand, Resident) and (axis or operand._reshaped):
        return False
    return (operand.shape or ())[axis : axis + 1] == (count,)


def cut(operand: Operand, axis: int, rows: slice | Array) -> Operand:
    if isinstance(operand, Local):
        return Local(operand.array[(slice(None),) * axis + (rows,)])
    assert not isinstance(operand, Column)  # its shape is unknown
    if operand._rows is None:
        return operand.take(np.r_[rows])
    return dataclasses.replace(operand, _rows=cut(operand._rows, 0, rows))


def with_shape(operand: Operand, shape: Sequence[int]) -> Operand:
    if isinstance(operand, Local):
        return Local(operand.array.reshape(shape))
    assert not isinstance(operand, Column)
    return dataclasses.replace(operand, shape=tuple(shape), _reshaped=True)


def _split(
    request: Any, tensors: Mapping[str, Operand], inputs: Mapping[str, int], kind: type[Split]
) -> Split | None:
    """The split of `inputs`, if the first has several vectors and all can be cut alike."""
    lead, axis = next(iter(inputs.items()))
    if len(shape := tensors[lead].shape or ()) < 2 or (count := shape[axis]) < 2:
        return None
    if not all(can_cut(tensors[field], axis, count) for field, axis in inputs.items()):
        return None
    return kind(request, tensors, count, inputs)


def between_vectors(request: Any, tensors: Mapping[str, Operand]) -> Split | None:
    """For Normalize, Reduce and ArgMax."""
    shape = tensors["input"].shape or ()
    along = request.along.axis if request.along.HasField("axis") else -1
    if request.along.all or "along.offsets" in tensors or not -len(shape) <= along < len(shape):
        return None
    along %= len(shape)
    inputs = {"input": (axis := 0 if along else 1)}
    if (weights := tensors.get("weights")) is not None:
        if isinstance(weights, Column):
            return None
        sizes = weights.shape or ()
        if not _fits(sizes, shape, first := along + 1 - len(sizes)):
            if not _fits(sizes, shape, len(shape) - len(sizes)):
                return None
            # With all their axes, they cannot come to fit the other way in some piece.
            if len(sizes) < len(shape):
                sizes = (1,) * (len(shape) - len(sizes)) + sizes
                tensors = {**tensors, "weights": with_shape(weights, sizes)}
            first = 0
        if 0 <= axis - first < len(sizes) and sizes[axis - first] != 1:
            inputs["weights"] = axis - first
    return _split(request, tensors, inputs, Split)


def _fits(sizes: Sequence[int], shape: Sequence[int], first: int) -> bool:
    """Whether `sizes` broadcast to the axes of `shape` from `first` on."""
    return first >= 0 and all(size in (1, shape[first + i]) for i, size in enumerate(sizes))


def is_search(request: pb.SimilarityRequest) -> bool:
    return request.HasField("top_k") or request.HasField("threshold")


def between_queries(request: pb.SimilarityRequest, tensors: Mapping[str, Operand]) -> Split | None:
    inputs = {"queries": 0}
    if request.pairs == pb.PAIRS_ROW_BY_ROW:
        inputs["corpus"] = 0
    if "candidates" in tensors and len(tensors["candidates"].shape or ()) != 1:
        inputs["candidates"] = 0
    if "corpus" in tensors:
        return _split(request, tensors, inputs, Split)
    if request.pairs != pb.PAIRS_ALL:
        return None
    tensors = {**tensors, "corpus": tensors["queries"]}
    return _split(request, tensors, inputs, _NeighbourSplit if is_search(request) else Split)


class _NeighbourSplit(Split):
    """A search of rows among themselves.

    A piece needs a corpus, in which each query then meets itself. So it asks for one match more.
    """

    def piece(self, rows: slice) -> tuple[Any, dict[str, Operand]]:
        wider = pb.SimilarityRequest()
        wider.CopyFrom(self.request)
        if wider.HasField("top_k"):
            wider.top_k += 1
        return wider, super().piece(rows)[1]

    def mend(self, result: SimilarityResult, rows: slice) -> SimilarityResult:
        """Each query's first k matches other than itself, which need not be among them at all."""
        count, k = rows.stop - rows.start, self.request.top_k
        ragged = result.offsets is not None
        offsets = result.offsets if ragged else np.arange(count + 1) * result.scores.shape[1]
        lengths = np.diff(offsets)
        if self.query_ids is None:
            keep = result.indices.ravel() != np.repeat(np.r_[rows], lengths)
        else:
            keep = result.ids.ravel() != np.repeat(self.query_ids[rows], lengths)
        if self.request.HasField("top_k"):
            before = np.append(0, np.cumsum(keep))
            keep &= before[:-1] - np.repeat(before[offsets[:-1]], lengths) < k

        def kept(array: Array | None) -> Array | None:
            if array is None:
                return None
            matches: Array = array[keep.reshape(result.scores.shape)]
            return matches if ragged else matches.reshape(count, k, *matches.shape[1:])

        return SimilarityResult(
            kept(result.scores),
            kept(result.indices),
            np.append(0, np.cumsum(keep))[offsets] if ragged else None,
            kept(result.ids),
            result.columns and {name: kept(cells) for name, cells in result.columns.items()},
        )
