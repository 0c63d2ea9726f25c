"""The API's messages, made at run time from the descriptors that the build writes."""

from pathlib import Path
from typing import Any

import grpc
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from numpy.typing import NDArray

SERVICE = "vecreduce.v1.ReductionService"
NO_SIZE_LIMITS = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]

_DTYPES: dict[int, np.dtype[Any]] = {1: np.dtype("<f4"), 6: np.dtype("<i8")}


class Api:
    def __init__(self, descriptors: Path) -> None:
        self._pool = descriptor_pool.DescriptorPool()
        for file in descriptor_pb2.FileDescriptorSet.FromString(descriptors.read_bytes()).file:
            self._pool.Add(file)

    def message(self, name: str) -> Any:
        """The class of a message, such as "NormalizeRequest"."""
        return message_factory.GetMessageClass(
            self._pool.FindMessageTypeByName(f"vecreduce.v1.{name}")
        )

    def method(self, channel: grpc.Channel, name: str) -> Any:
        make = channel.stream_stream if name == "Stream" else channel.unary_unary
        return make(
            f"/{SERVICE}/{name}",
            request_serializer=self.message(f"{name}Request").SerializeToString,
            response_deserializer=self.message(f"{name}Response").FromString,
        )


def to_tensor(array: NDArray[Any]) -> dict[str, Any]:
    """The fields of a raw Tensor, for a FLOAT32 or INT64 array."""
    dtype = next(number for number, known in _DTYPES.items() if known == array.dtype)
    return {"dtype": dtype, "shape": array.shape, "data": array.tobytes()}


def to_array(tensor: Any) -> NDArray[Any]:
    return np.frombuffer(tensor.data, _DTYPES[tensor.dtype]).reshape(tuple(tensor.shape))
