"""The API's element types in NumPy, and conversions between them."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vecreduce.v1 import tensor_pb2

Array: TypeAlias = NDArray[Any]

# NumPy has no bfloat16. This carries its bits through slicing, and cannot be taken for a number.
BFLOAT16: np.dtype[Any] = np.dtype([("bfloat16", "<u2")])
FLOAT64: np.dtype[Any] = np.dtype("<f8")

DTYPES: dict[tensor_pb2.DataType, np.dtype[Any]] = {
    tensor_pb2.DATA_TYPE_FLOAT32: np.dtype("<f4"),
    tensor_pb2.DATA_TYPE_FLOAT64: FLOAT64,
    tensor_pb2.DATA_TYPE_FLOAT16: np.dtype("<f2"),
    tensor_pb2.DATA_TYPE_BFLOAT16: BFLOAT16,
    tensor_pb2.DATA_TYPE_INT32: np.dtype("<i4"),
    tensor_pb2.DATA_TYPE_INT64: np.dtype("<i8"),
    tensor_pb2.DATA_TYPE_UINT8: np.dtype("u1"),
    tensor_pb2.DATA_TYPE_INT8: np.dtype("i1"),
}
DTYPE_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}

# Types that the API lacks, and the narrowest that holds each.
_WIDER = {"bool": "u1", "int16": "<i4", "uint16": "<i4", "uint32": "<i8", "uint64": "<i8"}


def dtype_name(dtype: np.dtype[Any]) -> str:
    return "bfloat16" if dtype == BFLOAT16 else dtype.name


def parse_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    parsed = BFLOAT16 if str(dtype) == "bfloat16" else np.dtype(dtype)
    if parsed not in DTYPE_NUMBERS:
        names = ", ".join(map(dtype_name, DTYPE_NUMBERS))
        raise ValueError(f"dtype is {parsed}; choose one of {names}")
    return parsed


def supported(array: Array, field: str) -> Array:
    """`array` in a type of the API, copied only if it must be."""
    dtype = array.dtype
    if dtype in DTYPE_NUMBERS:
        return array
    if dtype.name == "bfloat16":  # from ml_dtypes, as JAX uses
        return array.view(BFLOAT16)
    if dtype.kind not in "biuf":
        seen = f"{array.flat[0]!r:.60}" if array.size else dtype
        raise TypeError(f"{field} must hold real numbers, but has dtype {dtype} (first: {seen})")
    if dtype.kind == "f" and dtype.itemsize > 8:
        return convert(array, FLOAT64, field)
    return convert(array, np.dtype(_WIDER.get(dtype.name, dtype.newbyteorder("<"))), field)


def convert(array: Array, dtype: np.dtype[Any], field: str) -> Array:
    """Rounds to nearest. Like the server, refuses what `dtype` cannot hold."""
    if array.dtype == dtype:
        return array
    array = widen(array)
    with np.errstate(over="ignore", invalid="ignore"):
        converted = _to_bfloat16(array) if dtype == BFLOAT16 else array.astype(dtype)
    if dtype.kind in "iu":
        lost = converted != array
    else:
        lost = np.isinf(widen(converted)) & np.isfinite(array)
    if lost.any():
        raise ValueError(f"{field} has {array[lost][0]}, which {dtype_name(dtype)} cannot hold")
    return converted


def rounded_integers(array: Array, dtype: np.dtype[Any]) -> Array:
    """The integers of `array` that the float type `dtype` would change."""
    if array.dtype.kind not in "iu" or dtype.kind in "iu":
        return array[:0].ravel()
    with np.errstate(over="ignore"):
        floats = widen(_to_bfloat16(array)) if dtype == BFLOAT16 else array.astype(dtype)
    back = np.clip(floats.astype(FLOAT64), -(2.0**63), np.nextafter(2.0**63, 0)).astype(np.int64)
    lost: Array = array[(back != array) | (floats.astype(FLOAT64) >= 2.0**63)]
    return lost


def _to_bfloat16(array: Array) -> Array:
    bits = array.astype("<f4").view("<u4")
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16  # ties to even
    return np.where(np.isnan(array), 0x7FC0, rounded).astype("<u2").view(BFLOAT16)


def widen(array: Array) -> Array:
    """bfloat16 as float32, which is exact. Other arrays as they are."""
    if array.dtype != BFLOAT16:
        return array
    bits: Array = array.view("<u2").astype("<u4") << 16
    return bits.view("<f4")
