"""Reads the formats that hold bare arrays, from an Arrow buffer and without a copy."""

import json
import math
import zipfile
from collections.abc import Callable, Collection
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy

from vecreduce._arrays import BFLOAT16, Array, widen
from vecreduce.cli.console import UsageError, listed, quoted

Choose: TypeAlias = Callable[[str, Collection[str]], Collection[str]]
"""Given a format and the arrays in a file, says which to read."""

VECS_DTYPES = {"fvecs": "<f4", "ivecs": "<i4", "bvecs": "u1"}
_SAFETENSORS_DTYPES = {
    f"{kind.upper()}{bits}": np.dtype(f"<{kind}{bits // 8}")
    for kind in "fiu"
    for bits in (8, 16, 32, 64)
    if (kind, bits) != ("f", 8)
} | {"BF16": BFLOAT16, "BOOL": np.dtype(bool)}


def read_npy(data: Any) -> Array:
    file = pa.BufferReader(data)
    is_first = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(file)
    if dtype.hasobject:
        raise UsageError("this .npy file holds Python objects; save an array of numbers")
    elements = np.frombuffer(data, dtype, math.prod(shape), file.tell())
    return elements.reshape(shape or 1, order="F" if is_fortran else "C")


def read_npz(data: Any, choose: Choose) -> dict[str, Array]:
    with zipfile.ZipFile(pa.BufferReader(data)) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist()]
        if {"format", "shape", "data"} < set(names):
            raise UsageError("this .npz file holds a sparse matrix; save its toarray() as .npy")
        return {name: read_npy(archive.read(name + ".npy")) for name in choose(".npz", names)}


def read_vecs(data: Any, suffix: str) -> Array:
    """Each vector follows its length, a 32-bit integer."""
    dtype, width = np.dtype(VECS_DTYPES[suffix]), int.from_bytes(data[:4], "little")
    row_bytes = 4 + width * dtype.itemsize
    if len(data) % row_bytes == 0:
        rows = np.frombuffer(data, np.uint8).reshape(-1, row_bytes)
        if np.all(rows[:, :4] == rows[0, :4]):
            return rows[:, 4:].view(dtype)
    raise UsageError(f"this .{suffix} file is cut short, or its vectors differ in length")


def read_safetensors(data: Any, choose: Choose) -> dict[str, Array]:
    """A header's length, the header in JSON, and the tensors' bytes."""
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start].to_pybytes())
    header.pop("__metadata__", None)
    arrays = {}
    for name in choose("safetensors", header):
        tensor = header[name]
        if tensor["dtype"] not in _SAFETENSORS_DTYPES:
            raise UsageError(f"safetensors of {tensor['dtype']} cannot be read; save it as F16")
        begin, end = tensor["data_offsets"]
        dtype = _SAFETENSORS_DTYPES[tensor["dtype"]]
        elements = np.frombuffer(data[start + begin : start + end], dtype)
        arrays[name] = widen(elements.reshape(tensor["shape"] or 1))
    return arrays


def chooser(wanted: str | None, *, all_arrays: bool) -> Choose:
    def choose(format: str, names: Collection[str]) -> Collection[str]:
        if wanted is None and (len(names) == 1 or (names and all_arrays)):
            return names
        if wanted is None or wanted not in names:
            problem = "" if wanted is None else f", and no {quoted(wanted)}"
            held = listed(list(names)) or "no arrays"
            raise UsageError(f"this {format} file holds {held}{problem}; choose one with --array")
        return [wanted]

    return choose
