"""A call as data: which requests to send, and how their replies make the result.

Nothing here does I/O, so the blocking client, the asyncio client and streams share all of it.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Generator, Mapping
from typing import Any, Generic, TypeAlias, TypeVar

import grpc
import numpy as np

from vecreduce._arrays import Array
from vecreduce._errors import Error, ResourceExhaustedError, is_too_large
from vecreduce._tensors import MAX_MESSAGE_BYTES, Operand, encode

R = TypeVar("R")

Progress: TypeAlias = Callable[[int, int | None], object]
"""Called with the rows done so far, and the rows in all where that is known."""

# Large enough for thousands of queries to share a scan, and small enough for gRPC to move well.
PIECE_BYTES = 16 << 20


@dataclasses.dataclass
class Split:
    """How a call over `count` independent vectors can be made in pieces."""

    count: int
    # The axis along which each input is cut. Inputs not named go whole with every piece.
    inputs: Mapping[str, int]
    # The axis along which results are joined, where it is not the first.
    outputs: Mapping[str, int] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class Call(Generic[R]):
    method: str
    request: Any  # without its tensors
    read: Callable[[Any], R]
    # By their path in the request, such as "along.offsets".
    tensors: Mapping[str, Operand] = dataclasses.field(default_factory=dict)
    split: Split | None = None
    # Whether the server may safely see it twice.
    repeatable: bool = True
    timeout: float | None = None

    def build(self, request: Any, rows: slice | None = None) -> Any:
        """Fills `request` with the whole call, or with the piece for `rows`."""
        tensors = dict(self.tensors)
        if rows and self.split:
            for field, axis in self.split.inputs.items():
                tensors[field] = np.asarray(tensors[field])[_along(axis, rows)]
        if (size := _sent_bytes(tensors)) > MAX_MESSAGE_BYTES:
            raise ResourceExhaustedError(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"the call has {size} bytes, and a message holds 2 GiB at most{_USE_PUT}",
            )
        request.CopyFrom(self.request)
        for path, operand in tensors.items():
            tensor = request
            for field in path.split("."):
                tensor = getattr(tensor, field)
            encode(operand, tensor)
        return request


_USE_PUT = "; upload the large input with put, and pass its name"


def _along(axis: int, rows: slice) -> tuple[slice, ...]:
    return (slice(None),) * axis + (rows,)


def _sent_bytes(tensors: Mapping[str, Operand]) -> int:
    return sum(t.nbytes for t in tensors.values() if isinstance(t, np.ndarray))


def exchange(call: Call[R], progress: Progress | None) -> Generator[Any, Any, R]:
    """Yields each request, and is sent its reply or thrown its Error. Returns the result.

    A piece that the server finds too large is halved. That covers any server's limits, and replies
    whose size only the server knows, without a round trip to ask.
    """
    count = call.split.count if call.split else 1
    cut = _sent_bytes({f: call.tensors[f] for f in call.split.inputs}) if call.split else 0
    shared = _sent_bytes(call.tensors) - cut
    # Pieces grow with what each must carry again, so that repeats at most double the traffic.
    step = min(count, max(1, count * max(PIECE_BYTES, shared) // max(cut, 1)))
    pieces: list[R] = []
    done = 0
    while done < count:
        rows = slice(done, min(done + step, count))
        try:
            reply = yield call.build(type(call.request)(), rows if step < count else None)
        except Error as error:
            size = rows.stop - rows.start
            oversized = "larger than max" in error.message
            # Once the shared inputs dwarf the piece, they are what does not fit.
            hopeless = size == 1 or (oversized and cut * size * 16 < shared * count)
            if is_too_large(error) and not hopeless:
                step = (size + 1) // 2
                continue
            if oversized:
                hint = f"{error}: past the server's --max_message_bytes{_USE_PUT}"
                raise ResourceExhaustedError(error.code, hint) from None
            raise
        pieces.append(call.read(reply))
        done = rows.stop
        if progress and step < count:
            progress(done, count)
    return _join(pieces, call.split) if call.split and len(pieces) > 1 else pieces[0]


def _join(pieces: list[R], split: Split) -> R:
    joined: dict[str, Array | None] = {}
    for field in vars(pieces[0]):
        parts = [getattr(piece, field) for piece in pieces]
        if parts[0] is None:
            joined[field] = None
        elif field == "offsets":
            joined[field] = np.cumsum(np.concatenate([[0], *map(np.diff, parts)]))
        else:
            joined[field] = np.concatenate(parts, axis=split.outputs.get(field, 0))
    return type(pieces[0])(**joined)
