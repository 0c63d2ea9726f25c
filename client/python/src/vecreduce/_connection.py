"""The channel, its credentials and headers, and the rule for retries."""

from __future__ import annotations

import copy
import dataclasses
import math
import os
import random
import re
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor

from vecreduce._errors import Error, make_error
from vecreduce._plan import Progress
from vecreduce.v1 import reduction_pb2, tensor_pb2

if TYPE_CHECKING:
    from typing import Self

DEFAULT_ADDRESS = "127.0.0.1:50051"

_CHANNEL_OPTIONS: dict[str, int | str] = {
    "grpc.max_receive_message_length": -1,  # the server's limit is the one that counts
    "grpc.max_send_message_length": -1,
    "grpc.use_local_subchannel_pool": 1,
    # gRPC's own retries are set for a whole method, but whether one is safe depends on the request.
    "grpc.enable_retries": 0,
    # By default a restarted server is noticed after up to two minutes, long past the last retry.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # Without pings, a call with no deadline waits for ever on a host that has vanished.
    "grpc.keepalive_time_ms": 60_000,
    "grpc.http2.max_pings_without_data": 0,
}

# How gRPC words a call that it never sent.
_NOT_CONNECTED = re.compile(
    r"failed to connect|errors resolving|DNS resolution failed|address lookup failed", re.IGNORECASE
)


@dataclasses.dataclass(frozen=True)
class Tls:
    """Paths of PEM files. Without `ca_file`, the server is checked against the public roots."""

    ca_file: str | os.PathLike[str] | None = None
    cert_file: str | os.PathLike[str] | None = None
    """With `key_file`: this client's identity, for mutual TLS."""
    key_file: str | os.PathLike[str] | None = None
    server_name: str | None = None
    """The name in the server's certificate, where the address has another."""


@dataclasses.dataclass(frozen=True)
class Retry:
    """Waits as long as the server asks, or else from `initial_backoff` seconds, doubling."""

    attempts: int = 6
    initial_backoff: float = 0.05
    max_backoff: float = 2.0


class Connection:
    """What Client and AsyncClient have in common."""

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        tls: Tls | bool = False,
        token: str | None = None,
        route: str | None = None,
        round_robin: bool = False,
        timeout: float | None = None,
        retry: Retry = Retry(),
    ) -> None:
        """Connects to HOST:PORT at the first call.

        Args:
            tls: True for a server with a public certificate, or a `Tls`.
            token: Sent as `authorization: Bearer TOKEN`.
            route: Sent as `x-vecreduce-route`, so that a proxy keeps to one replica.
            round_robin: Spread calls over all addresses that the host name has.
            timeout: Seconds for each call, with its pieces and retries.
            retry: How often UNAVAILABLE is retried, where that is safe.
        """
        if not address or address.startswith(("http://", "https://", "grpc://")):
            raise ValueError(f"the address is {address!r}; write it as HOST:PORT")
        self.address = address
        self._timeout = timeout
        self._retry = retry
        self._progress: Progress | None = None
        self._headers: dict[str, str] = {}
        if token:
            self._headers["authorization"] = "Bearer " + _header("the token", token.strip())
        if route:
            self._headers["x-vecreduce-route"] = _header("the route", route)
        self._channel = _open_channel(address, Tls() if tls is True else tls or None, round_robin)
        self._methods = _methods(self._channel)

    def with_options(
        self,
        *,
        timeout: float | None = None,
        route: str | None = None,
        progress: Progress | None = None,
    ) -> Self:
        """A client on the same connection, with these changed.

        `progress(rows_done, rows_in_all)` is called during uploads, downloads and split calls.
        """
        other = copy.copy(self)
        other._timeout = self._timeout if timeout is None else timeout
        other._progress = progress or self._progress
        if route is not None:
            other._headers = self._headers | {"x-vecreduce-route": _header("the route", route)}
        return other

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r})"

    def _deadline(self, timeout: float | None) -> float:
        timeout = self._timeout if timeout is None else timeout
        return math.inf if timeout is None else time.monotonic() + timeout

    def _arguments(self, deadline: float) -> dict[str, Any]:
        timeout = None if deadline == math.inf else deadline - time.monotonic()
        return {"timeout": timeout, "metadata": tuple(self._headers.items()) or None}

    def _error(self, failure: grpc.RpcError) -> Error:
        code, message = failure.code(), failure.details() or failure.code().name
        if code == grpc.StatusCode.UNAVAILABLE and _NOT_CONNECTED.search(message):
            cause = re.sub(r".*last error: (\w+: )?(ipv[46]:\S+ )?", "", message)
            if re.search(r"closed|reset by peer|handshake", cause, re.IGNORECASE):
                cause += " (do the client's and the server's TLS settings match?)"
            message = f"cannot reach {self.address}: {cause}"
        return make_error(code, message)

    def _retry_delay(
        self, failure: grpc.RpcError, attempts: int, deadline: float, *, repeatable: bool
    ) -> float:
        """The seconds to wait before another attempt. Raises the Error if there is to be none."""
        if failure.code() != grpc.StatusCode.UNAVAILABLE or attempts >= self._retry.attempts:
            raise self._error(failure) from None
        # The server sends this only with a call that it turned away, which is then safe to repeat.
        trailers: Any = failure.trailing_metadata() or ()
        pushback = dict(trailers).get("grpc-retry-pushback-ms", "")
        if pushback.isdecimal():
            delay = int(pushback) / 1000
        elif not pushback and (repeatable or _NOT_CONNECTED.match(failure.details() or "")):
            backoff = self._retry.initial_backoff * 2.0 ** min(attempts - 1, 32)
            delay = min(backoff, self._retry.max_backoff)
        else:
            raise self._error(failure) from None
        delay *= random.uniform(1, 1.5)  # callers who failed together should not return together
        if time.monotonic() + delay >= deadline:  # giving up now keeps the cause
            raise self._error(failure) from None
        return delay


def _header(what: str, value: str) -> str:
    if not (value.isascii() and value.isprintable()):  # it may be secret: never quote it
        raise ValueError(f"{what} must be printable ASCII, with no line break")
    return value


def _read_pem(path: str | os.PathLike[str] | None) -> bytes | None:
    if path is None:
        return None
    pem = Path(path).read_bytes()
    if b"-----BEGIN " not in pem:
        raise ValueError(f"{path} is not a PEM file")
    return pem


def _open_channel(address: str, tls: Tls | None, round_robin: bool) -> grpc.Channel:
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


def _methods(channel: grpc.Channel) -> dict[str, Any]:
    """A callable for each RPC. grpcio's generated stubs would tie the package to its version."""
    streaming = {"Stream": "stream_stream", "Put": "stream_unary", "Get": "unary_stream"}
    methods = {}
    for module in (reduction_pb2, tensor_pb2):
        service: ServiceDescriptor
        for service in module.DESCRIPTOR.services_by_name.values():
            for method in service.methods:
                methods[method.name] = getattr(channel, streaming.get(method.name, "unary_unary"))(
                    f"/{service.full_name}/{method.name}",
                    getattr(module, method.input_type.name).SerializeToString,
                    getattr(module, method.output_type.name).FromString,
                )
    return methods
