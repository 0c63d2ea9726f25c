"""Keeps a round-robin client from using what only some of its servers hold.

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
from vecreduce.v1 import reduction_pb2, table_pb2, tensor_pb2

if TYPE_CHECKING:
    from vecreduce._connection import Connection
    from vecreduce._plan import Writes

# Calls rely on a survey for this long. Writes make a new one, unless it found a shared database.
_FRESH_SECONDS = 5.0
_ANSWER_SECONDS = 2.0


class _Held(NamedTuple):
    # Servers with separate stores agree on it only if they preloaded the same file.
    version: int
    durable: bool


class _Replica(NamedTuple):
    store: str
    held: dict[tuple[str, str], _Held]  # by kind and name


class _Survey(NamedTuple):
    time: float
    replicas: dict[str, _Replica]  # by address

    @property
    def is_one_store(self) -> bool:
        return len({replica.store for replica in self.replicas.values()}) == 1


class Replicas:
    """Thread-safe."""

    def __init__(self, address: str, tls: Tls | None) -> None:
        self._address = address
        self._tls = tls
        self._lock = threading.Lock()
        self._channels: dict[str, grpc.Channel] = {}
        self._surveys: dict[str | None, _Survey] = {}  # by route

    def admit(
        self,
        connection: Connection,
        handles: Sequence[Handle],
        writes: Writes | None,
        deadline: float,
    ) -> None:
        """Raises unless every server would give the call the same data, and see what it writes."""
        route, asked = connection._origin.route, time.monotonic()
        with self._lock:
            survey = self._surveys.get(route, _Survey(-float("inf"), {}))
            shared = len(survey.replicas) > 1 and survey.is_one_store
            is_urgent = writes and (writes.stored or not shared)
            if survey.time < (asked if is_urgent else asked - _FRESH_SECONDS):
                survey = self._surveys[route] = self._survey(connection, survey, deadline)
        if len(survey.replicas) > 1:
            check = self._check_shared if survey.is_one_store else self._check_separate
            check(list(survey.replicas.values()), handles, writes)

    def _check_separate(
        self, replicas: list[_Replica], handles: Sequence[Handle], writes: Writes | None
    ) -> None:
        if writes:
            raise self._refusal("no store", "a write would reach only one of them")
        for handle in handles:
            if isinstance(handle, Column):
                raise self._refusal("no store", f"each would read its own table {handle.table!r}")
            if len({replica.held.get(_key(handle)) for replica in replicas}) > 1:
                cause = f"{handle.name!r} is not preloaded alike on all of them"
                raise self._refusal("no store", cause)

    def _check_shared(
        self, replicas: list[_Replica], handles: Sequence[Handle], writes: Writes | None
    ) -> None:
        what = "only what is durable"
        if writes and writes.fleeting:
            raise self._refusal(what, "this write would stay on one of them")
        for name in writes.stored if writes else ():
            if not any(r.held.get(("tensor", name), _Held(0, False)).durable for r in replicas):
                raise self._refusal(what, f"a result stored as {name!r} would stay on one of them")
        for key in map(_key, handles):
            held = {replica.held.get(key) for replica in replicas}
            if len(held) > 1 and any(each and not each.durable for each in held):
                raise self._refusal(what, f"the {key[0]} {key[1]!r} is not")

    def close(self) -> None:
        for channel in list(self._channels.values()):
            channel.close()

    def _refusal(self, shared: str, cause: str) -> Exception:
        return make_error(
            grpc.StatusCode.FAILED_PRECONDITION,
            f"round_robin spreads calls over the servers of {self._address}, which share "
            f"{shared}, and {cause}; connect to one server, or to the proxy with a route",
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
            raise failure
        return _Survey(began, replicas)


def _ask(methods: dict[str, Any], address: str, arguments: dict[str, Any]) -> _Replica:
    store = methods["GetInfo"](reduction_pb2.GetInfoRequest(), **arguments).store_id
    tensors = methods["List"](tensor_pb2.ListRequest(), **arguments).tensors
    tables = methods["ListTables"](table_pb2.ListTablesRequest(), **arguments).tables
    held = {
        (kind, info.name): _Held(info.version, info.persistent)
        for kind, infos in (("tensor", tensors), ("table", tables))
        for info in infos
    }
    return _Replica(store or address, held)


def _key(handle: Handle) -> tuple[str, str]:
    return ("table", handle.table) if isinstance(handle, Column) else ("tensor", handle.name)


class _Unresolved(grpc.RpcError):
    """A name that cannot be looked up. It is retried as an unreachable server is."""

    def code(self) -> grpc.StatusCode:
        return grpc.StatusCode.UNAVAILABLE

    def details(self) -> str:
        return str(self)

    def trailing_metadata(self) -> tuple[Any, ...]:
        return ()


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
        raise _Unresolved(f"cannot reach {address}: {error}") from None
    forms = {socket.AF_INET: "ipv4:{}:{}", socket.AF_INET6: "ipv6:[{}]:{}"}
    return name[1], {forms[family].format(*place) for family, *_, place in found}
