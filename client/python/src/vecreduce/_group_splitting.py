"""How ReduceByKey is made in pieces. No group is ever cut, so no partial result is ever merged."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from vecreduce._arrays import Array
from vecreduce._inputs import Local
from vecreduce._results import ReduceByKeyResult
from vecreduce._splitting import Split, can_cut, cut, with_shape
from vecreduce._tensors import Operand
from vecreduce.v1 import reduction_pb2 as pb


@dataclasses.dataclass(kw_only=True)
class GroupSplit(Split):
    """Its rows are groups. Group i holds order[bounds[i]] up to order[bounds[i + 1]]."""

    order: Array
    bounds: Array
    # What the groups before each cost: one for each row, and one for each group's result.
    costs: Array

    def cost(self, rows: slice) -> int:
        return int(self.costs[rows.stop] - self.costs[rows.start])

    def after(self, done: int, step: int) -> slice:
        stop = np.searchsorted(self.costs, self.costs[done] + step, "right") - 1
        return slice(done, max(int(stop), done + 1))

    def piece(self, rows: slice) -> tuple[Any, dict[str, Operand]]:
        members = self._members(rows)
        tensors = {**self.tensors, **{f: cut(self.tensors[f], 0, members) for f in self.inputs}}
        request = pb.ReduceByKeyRequest()
        request.CopyFrom(self.request)
        if "offsets" in tensors:
            offsets = self.bounds[rows.start : rows.stop + 1]
            tensors["offsets"] = Local(offsets - offsets[0])
        elif request.num_groups:
            request.num_groups = rows.stop - rows.start
            lengths = np.diff(self.bounds[rows.start : rows.stop + 1])
            tensors["keys"] = Local(np.repeat(np.arange(request.num_groups), lengths))
        return request, tensors

    def mend(self, result: ReduceByKeyResult, rows: slice) -> ReduceByKeyResult:
        if self.request.num_groups:
            result.keys[...] += rows.start
        positions = [array for op, array in (result.aggregates or {}).items() if "arg" in op]
        if self.request.op in (pb.OP_ARGMAX, pb.OP_ARGMIN):
            positions.append(result.values)
        for array in positions:
            array[...] = np.append(self._members(rows), -1)[array]
        return result

    def _members(self, rows: slice) -> Array:
        return self.order[self.bounds[rows.start] : self.bounds[rows.stop]]


def between_groups(request: pb.ReduceByKeyRequest, tensors: Mapping[str, Operand]) -> Split | None:
    """None where the groups are on the server, or where the server would refuse them."""
    shape = tensors["values"].shape
    describing = {f: t for f, t in tensors.items() if f not in ("values", "weights")}
    arrays = {f: t.array.ravel() for f, t in describing.items() if isinstance(t, Local)}
    if not shape or len(arrays) < len(describing):
        return None
    tensors, rows = dict(tensors), shape[0]
    fields = [field for field in tensors if field not in ("weights", "offsets")]
    if (weights := tensors.get("weights")) is not None:
        if (weights.shape or ())[:1] == (rows,):
            fields.append("weights")
        elif weights.shape == shape[1:]:  # else a piece with that many rows would misread them
            tensors["weights"] = with_shape(weights, (1, *shape[1:]))
        elif not weights.shape or weights.shape[0] != 1:
            return None
    if not all(can_cut(tensors[field], 0, rows) for field in fields):
        return None
    if any(
        a.dtype.kind not in "iu" or (f != "offsets" and len(a) != rows) for f, a in arrays.items()
    ):
        return None
    order, bounds = _find_groups(request, arrays, rows)
    if len(bounds) < 3 or bounds[0] != 0 or bounds[-1] != rows or (np.diff(bounds) < 0).any():
        return None
    inputs, costs = dict.fromkeys(fields, 0), bounds + np.arange(len(bounds))
    count = len(bounds) - 1
    return GroupSplit(request, tensors, count, inputs, order=order, bounds=bounds, costs=costs)


def _find_groups(
    request: pb.ReduceByKeyRequest, arrays: Mapping[str, Array], rows: int
) -> tuple[Array, Array]:
    """The rows group by group, each group's in their own order, and where each group begins."""
    if "offsets" in arrays:
        return np.arange(rows), arrays["offsets"].astype(np.int64)
    if not arrays:
        return np.arange(rows), np.append(np.arange(0, rows, max(request.group_size, 1)), rows)
    columns = list(arrays.values())
    if "run_keys" in arrays or not rows:
        order = np.arange(rows)
    else:
        order = np.lexsort([_narrowed(column) for column in reversed(columns)])
    columns = [column[order] for column in columns]
    if request.num_groups > 0:
        return order, np.searchsorted(columns[0], np.arange(request.num_groups + 1))
    changes = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
    return order, np.concatenate([[0], np.flatnonzero(changes) + 1, [rows]])


def _narrowed(keys: Array) -> Array:
    """Keys in the same order. NumPy sorts those of 16 bits in linear time."""
    low = keys.min()
    narrow: Array = (keys - low).astype(np.min_scalar_type(int(keys.max()) - int(low)))
    return narrow
