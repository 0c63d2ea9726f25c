"""Shards as real processes, and calls to them as plain messages, so that every bit is compared."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
from google.protobuf import descriptor_pool, json_format, symbol_database

from postgres import free_port
from support import Server
from vecreduce.v1 import peer_pb2, reduction_pb2, table_pb2, tensor_pb2  # noqa: F401

POOL = descriptor_pool.Default()
SERVICES = ["ReductionService", "TableService", "TensorService", "PeerService"]
METHODS = {
    method.name: method
    for service in SERVICES
    for method in POOL.FindServiceByName(f"vecreduce.v1.{service}").methods
}


def message_class(descriptor):
    return symbol_database.Default().GetSymbol(descriptor.full_name)


class Door:
    """Calls one server once, with no retry."""

    def __init__(self, address):
        self.address = address
        self.channel = grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)])

    def replies(self, name, *requests, timeout=60):
        method = METHODS[name]
        asked, answered = message_class(method.input_type), message_class(method.output_type)
        call = self.channel.stream_stream(
            f"/{method.containing_service.full_name}/{name}",
            asked.SerializeToString,
            answered.FromString,
        )
        sent = [json_format.ParseDict(r, asked()) if isinstance(r, dict) else r for r in requests]
        return call(iter(sent), timeout=timeout)

    def call(self, name, request, **options):
        (reply,) = self.replies(name, request, **options)
        return reply

    def failure(self, name, request, **options):
        try:
            list(self.replies(name, request, **options))
        except grpc.RpcError as error:
            return error.code().name, error.details()
        raise AssertionError(f"{name} did not fail: {request}")

    def outcome(self, name, request):
        """The replies' bytes, less what differs between any two stores; or the error's code."""
        try:
            replies = list(self.replies(name, request))
        except grpc.RpcError as error:
            return error.code().name
        for reply in replies:
            fields = reply.DESCRIPTOR.fields_by_name
            if "version" in fields:
                reply.ClearField("version")
            if "next_page_token" in fields:
                reply.next_page_token = "more" * bool(reply.next_page_token)
            for info in [reply.info] if "info" in fields else getattr(reply, "tables", []):
                info.ClearField("version")
        return [reply.SerializeToString(deterministic=True) for reply in replies]


class Shards(contextlib.ExitStack):
    """The servers of one database, which run until the end of a `with` block."""

    def __init__(self, url, count, *flags, start=None):
        super().__init__()
        self.url = url
        self.addresses = [f"127.0.0.1:{free_port()}" for _ in range(count)]
        self.servers = [None] * count
        self._flags = flags
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.start, range(count) if start is None else start))

    def start(self, index, *flags):
        self.servers[index] = self.enter_context(
            Server(
                f"--database={self.url}",
                f"--listen={self.addresses[index]}",
                f"--shard={index}/{len(self.addresses)}",
                f"--peers={','.join(self.addresses)}",
                *self._flags,
                *flags,
            )
        )
        return self.servers[index]

    def door(self, index):
        door = Door(self.addresses[index])
        self.callback(door.channel.close)
        return door


def column(name, table="docs"):
    return {"table": table, "column": name}


def vectors(rows):
    """A column of vectors, for json_format."""
    dtype = f"DATA_TYPE_{rows.dtype.name.upper()}"
    message = tensor_pb2.Tensor(
        shape=rows.shape, dtype=dtype, data=np.ascontiguousarray(rows).tobytes()
    )
    return {"tensor": json_format.MessageToDict(message)}
