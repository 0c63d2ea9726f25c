"""Whatever callers hold, as NumPy arrays of the API's element types."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vecreduce.v1 import tensor_pb2

Array: TypeAlias = NDArray[Any]

# NumPy has no bfloat16. This carries its bits through slicing, and cannot be taken for a number.
BFLOAT16: np.dtype[Any] = np.dtype([("bfloat16", "<u2")])

DTYPES: dict[tensor_pb2.DataType, np.dtype[Any]] = {
    tensor_pb2.DATA_TYPE_FLOAT32: np.dtype("<f4"),
    tensor_pb2.DATA_TYPE_FLOAT64: np.dtype("<f8"),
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


def as_array(value: Any, field: str) -> Array:
    """`value` with at least one dimension and a type of the API, copied only if it must be."""
    array = value if type(value) is np.ndarray else _unwrap(value, field)
    if array.ndim == 0:
        array = array.reshape(1)
    dtype = array.dtype
    if dtype in DTYPE_NUMBERS:
        return array
    if dtype.name == "bfloat16":  # from ml_dtypes, as JAX uses
        return array.view(BFLOAT16)
    if dtype.kind not in "biuf":
        seen = f"{array.flat[0]!r:.60}" if array.size else dtype
        raise TypeError(f"{field} must hold real numbers, but has dtype {dtype} (first: {seen})")
    if dtype.kind == "f" and dtype.itemsize > 8:
        return convert(array, np.dtype("<f8"), field)
    return convert(array, np.dtype(_WIDER.get(dtype.name, dtype.newbyteorder("<"))), field)


def _unwrap(value: Any, field: str) -> Array:
    # Recognized by their methods, so that neither PyTorch nor pandas is ever imported.
    if hasattr(value, "detach") and hasattr(value, "numpy"):
        return _from_torch(value.detach())
    if hasattr(value, "to_numpy") and hasattr(value, "isna"):
        return _from_pandas(value, field)
    if hasattr(value, "toarray"):
        raise TypeError(f"{field} is sparse; pass {field}.toarray()")
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise TypeError(f"{field} has masked elements; pass {field}.filled(nan), with skip_nan")
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(
            f"{field} has rows of different lengths; join them into one, and pass offsets"
        ) from error


def _from_torch(tensor: Any) -> Array:
    if str(tensor.dtype) == "torch.bfloat16":
        return convert(tensor.float().numpy(), BFLOAT16, "tensor")
    return np.asarray(tensor.numpy())


def _from_pandas(table: Any, field: str) -> Array:
    array: Array = np.asarray(table.to_numpy())
    if array.dtype != object or array.size == 0:
        return array
    if array.ndim == 1:
        if isinstance(array[0], list | np.ndarray):  # a column of embeddings
            return _unwrap(list(array), field)
        table = table.to_frame()
    for name, dtype in table.dtypes.items():
        if dtype.kind not in "biuf":
            raise TypeError(f"{field} must hold numbers, but column {name!r} has dtype {dtype}")
    # Nullable or mixed columns. Integers stay exact unless one is missing.
    if all(dtype.kind in "bi" for dtype in table.dtypes) and not table.isna().any(axis=None):
        return array.astype(np.int64)
    return np.asarray(table.astype(np.float64).to_numpy()).reshape(array.shape)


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
