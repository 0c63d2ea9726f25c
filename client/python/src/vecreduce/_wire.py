"""Protobuf's framing for the messages of uploads.

Through a message object, an array is copied four times before gRPC has it. Here it is copied once.
"""

from typing import TypeAlias

import numpy as np

from vecreduce._arrays import DTYPE_NUMBERS, Array
from vecreduce.v1 import tensor_pb2

Parts: TypeAlias = list[bytes | memoryview]
"""A serialized message, yet to be joined."""


def field(number: int, parts: Parts) -> Parts:
    """A field that holds bytes or a message."""
    return [_varint(number << 3 | 2) + _varint(sum(map(len, parts))), *parts]


def tensor(array: Array) -> Parts:
    header = tensor_pb2.Tensor(dtype=DTYPE_NUMBERS[array.dtype], shape=array.shape)
    elements = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    return [header.SerializeToString(), *field(header.DATA_FIELD_NUMBER, [elements])]


def _varint(number: int) -> bytes:
    digits = bytearray()
    while number > 0x7F:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*digits, number])
