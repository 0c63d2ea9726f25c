"""Keeps a round-robin client from scattering resident tensors over servers that share no store.

gRPC does not say which server a call will reach, so this asks each of them on a channel of its own.
"""

from __future__ import annotations

import dataclasses
import re
import socket
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import grpc

from vecreduce._channel import Tls, methods_of, open_channel
from vecreduce._errors import make_error
from vecreduce._tensors import Column, Handle
from vecreduce.v1 import reduction_pb2, tensor_pb2

if TYPE_CHECKING:
    from vecreduce._connection import Connection

# Reads rely on a survey for this long. Writes always make a new one.
_FRESH_SECONDS = 5.0
_ANSWER_SECONDS = 2.0


class _Replica(NamedTuple):
    store: str
    # By name. Servers with separate stores agree on one only if they preloaded the same file.
    versions: dict[str, int]


class _Survey(NamedTuple):
    time: float
    replicas: dict[str, _Replica]  # by address


class Replicas:
    """Thread-safe."""

    def __init__(self, address: str, tls: Tls | None) -> None:
        self._address = address
        self._tls = tls
        self._lock = threading.Lock()
        self._channels: dict[str, grpc.Channel] = {}
        self._surveys: dict[str | None, _Survey] = {}  # by route

    def admit(
        self, connection: Connection, handles: Sequence[Handle], writes: bool, deadline: float
    ) -> None:
        """Raises unless every server would give the call the same tensors."""
        route, asked = connection._origin.route, time.monotonic()
        with self._lock:
            survey = self._surveys.get(route, _Survey(-float("inf"), {}))
            if survey.time < (asked if writes else asked - _FRESH_SECONDS):
                survey = self._surveys[route] = self._survey(connection, survey, deadline)
        replicas = survey.replicas.values()
        if len({replica.store for replica in replicas}) < 2:
            return
        if writes:
            raise self._refusal("a write would reach only one of them")
        for handle in handles:
            if isinstance(handle, Column):
                raise self._refusal(f"each would read a table {handle.table!r} of its own")
            if len({replica.versions.get(handle.name) for replica in replicas}) > 1:
                raise self._refusal(f"{handle.name!r} is not preloaded alike on all of them")

    def close(self) -> None:
        for channel in list(self._channels.values()):
            channel.close()

    def _refusal(self, cause: str) -> Exception:
        return make_error(
            grpc.StatusCode.FAILED_PRECONDITION,
            f"round_robin spreads calls over the servers of {self._address}, which share no "
            f"store, and {cause}; connect to one server, or to the proxy with a route",
        )

    def _survey(self, connection: Connection, last: _Survey, deadline: float) -> _Survey:
        """A server that does not answer counts as it was last seen, since it may be back soon."""
        began, (host, addresses) = time.monotonic(), _resolve(self._address)
        for address in self._channels.keys() - addresses:
            self._channels.pop(address).close()
        if len(addresses) == 1:
            return _Survey(began, {})
        tls = self._tls
        if tls and host and not tls.server_name:
            tls = dataclasses.replace(tls, server_name=host)
        replicas = {address: last.replicas[address] for address in addresses & last.replicas.keys()}
        failure = None
        for address in sorted(addresses):
            if address not in self._channels:
                self._channels[address] = open_channel(address, tls, round_robin=False)
            arguments = connection._arguments(min(deadline, time.monotonic() + _ANSWER_SECONDS))
            try:
                replicas[address] = _ask(methods_of(self._channels[address]), address, arguments)
            except grpc.RpcError as error:
                failure = error
                if error.code() != grpc.StatusCode.UNAVAILABLE:  # calls may yet reach it
                    replicas.setdefault(address, _Replica(address, {}))
                if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    raise connection._error(error) from None
        if failure and not replicas:
            raise connection._error(failure)
        return _Survey(began, replicas)


def _ask(methods: dict[str, Any], address: str, arguments: dict[str, Any]) -> _Replica:
    store = methods["GetInfo"](reduction_pb2.GetInfoRequest(), **arguments).store_id
    infos = methods["List"](tensor_pb2.ListRequest(), **arguments).tensors
    return _Replica(store or address, {info.name: info.version for info in infos})


def _resolve(address: str) -> tuple[str | None, set[str]]:
    """The host name in one of gRPC's forms of address, and the address of each of its servers."""
    scheme, _, rest = address.partition(":")
    if scheme in ("ipv4", "ipv6"):
        return None, {f"{scheme}:{one}" for one in rest.lstrip("/").split(",")}
    name = re.fullmatch(r"(?:dns:(?://[^/]*/)?(?!\d+$))?\[?([^/]+?)\]?(?::(\d+))?", address)
    if not name or scheme.startswith("unix"):
        return None, {address}
    try:
        found = socket.getaddrinfo(name[1], name[2] or 443, type=socket.SOCK_STREAM)
    except OSError as error:
        raise make_error(grpc.StatusCode.UNAVAILABLE, f"cannot reach {address}: {error}") from None
    forms = {socket.AF_INET: "ipv4:{}:{}", socket.AF_INET6: "ipv6:[{}]:{}"}
    return name[1], {forms[family].format(*place) for family, *_, place in found}
