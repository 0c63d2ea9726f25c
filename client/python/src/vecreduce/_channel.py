"""A gRPC channel with its credentials, and a callable for each RPC on it."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2

from vecreduce.v1 import admin_pb2, reduction_pb2, table_pb2, tensor_pb2

_CHANNEL_OPTIONS: dict[str, int | str] = {
    "grpc.max_receive_message_length": -1,  # the server's limit is the one that counts
    "grpc.max_send_message_length": -1,
    "grpc.use_local_subchannel_pool": 1,
    # Connection retries, since gRPC's own stop at five attempts and cannot repeat a large upload.
    "grpc.enable_retries": 0,
    # By default a restarted server is noticed after up to two minutes, long past the last retry.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # Without pings, a call with no deadline waits for ever on a host that has vanished.
    "grpc.keepalive_time_ms": 60_000,
    "grpc.http2.max_pings_without_data": 0,
}


@dataclasses.dataclass(frozen=True)
class Tls:
    """Paths of PEM files. Without `ca_file`, the server is checked against the public roots."""

    ca_file: str | os.PathLike[str] | None = None
    cert_file: str | os.PathLike[str] | None = None
    """With `key_file`: this client's identity, for mutual TLS."""
    key_file: str | os.PathLike[str] | None = None
    server_name: str | None = None
    """The name in the server's certificate, where the address has another."""


def _read_pem(path: str | os.PathLike[str] | None) -> bytes | None:
    if path is None:
        return None
    pem = Path(path).read_bytes()
    if b"-----BEGIN " not in pem:
        raise ValueError(f"{path} is not a PEM file")
    return pem


def open_channel(address: str, tls: Tls | None, round_robin: bool) -> grpc.Channel:
    options = dict(_CHANNEL_OPTIONS)
    if round_robin:
        options["grpc.lb_policy_name"] = "round_robin"
    if tls is None:
        return grpc.insecure_channel(address, list(options.items()))
    if (tls.cert_file is None) != (tls.key_file is None):
        raise ValueError("mutual TLS needs both a certificate and its key")
    if tls.server_name:
        options["grpc.ssl_target_name_override"] = tls.server_name
    credentials = grpc.ssl_channel_credentials(
        _read_pem(tls.ca_file), _read_pem(tls.key_file), _read_pem(tls.cert_file)
    )
    return grpc.secure_channel(address, credentials, list(options.items()))


def methods_of(channel: grpc.Channel) -> dict[str, Any]:
    """A callable for each RPC. grpcio's generated stubs would tie the package to its version."""
    methods = {}
    for module in (admin_pb2, reduction_pb2, table_pb2, tensor_pb2):
        file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
        for service in file.service:
            for method in service.method:
                sides = method.client_streaming, method.server_streaming
                kind = "_".join("stream" if streams else "unary" for streams in sides)
                methods[method.name] = getattr(channel, kind)(
                    f"/{file.package}.{service.name}/{method.name}",
                    _serialized,
                    getattr(module, method.output_type.rpartition(".")[2]).FromString,
                )
    return methods


def _serialized(request: Any) -> bytes:
    return request if isinstance(request, bytes) else request.SerializeToString()
