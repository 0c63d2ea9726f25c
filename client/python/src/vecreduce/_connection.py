"""What the clients share: headers, retries, and the check that a call goes to the right store."""

from __future__ import annotations

import dataclasses
import math
import os
import random
import re
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import grpc

from vecreduce._arguments import seconds_in
from vecreduce._channel import Tls, methods_of, open_channel
from vecreduce._errors import Error, UnauthenticatedError, make_error
from vecreduce._plan import Progress, Steps, Writes
from vecreduce._replicas import Replicas
from vecreduce._tensors import Column, Handle, Origin, Resident
from vecreduce.v1 import reduction_pb2, tensor_pb2

if TYPE_CHECKING:
    from typing import Self

R = TypeVar("R")

Metadata: TypeAlias = Mapping[str, str | bytes] | Iterable[tuple[str, str | bytes]] | None
"""Headers, such as {"traceparent": ...}. Those whose names end in "-bin" are bytes."""

_ATTEMPTS = 6

DEFAULT_ADDRESS = "127.0.0.1:50051"

# How gRPC words a call that it never sent. A server may quote that of its call to a shard.
_NOT_CONNECTED = re.compile(
    r"^(?!shard \d).*(failed to connect|errors resolving|(DNS resolution|address lookup) failed)",
    re.IGNORECASE | re.DOTALL,
)


@dataclasses.dataclass(frozen=True)
class Retry:
    """Waits as long as the server asks, or else from `initial_backoff` seconds, doubling."""

    attempts: int | None = None
    """By default, as many as the call's timeout has room for, and without a timeout 6."""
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
        metadata: Metadata = None,
    ) -> None:
        """Connects to HOST:PORT at the first call.

        Args:
            tls: True for a server with a public certificate, or a `Tls`.
            token: Sent as `authorization: Bearer TOKEN`.
            route: Sent as `x-vecreduce-route`, so that a proxy keeps to one replica.
            round_robin: Spread calls over all addresses that the host name has. Sent and
                preloaded data can be used, and what is durable if those servers share a database.
            timeout: Seconds for each call, with its pieces and retries. Within it, a call waits
                for a server that is starting.
            retry: How often UNAVAILABLE is retried. A write applies at most once.
            metadata: Headers for every call, such as `traceparent`. Each method takes more.
        """
        if not address or address.startswith(("http://", "https://", "grpc://")):
            raise ValueError(f"the address is {address!r}; write it as HOST:PORT")
        self.address = address
        self._timeout = timeout
        self._retry = retry
        self._progress: Progress | None = None
        self._headers = _headers(metadata)
        if token:
            self._headers["authorization"] = "Bearer " + _header("the token", token.strip())
        if route:
            self._headers["x-vecreduce-route"] = _header("the route", route)
        self._tls = security = Tls() if tls is True else tls or None
        self._channel = open_channel(address, security, round_robin)
        self._methods = methods_of(self._channel)
        self._replicas = Replicas(address, security) if round_robin else None
        # Pairs of ways, such as "localhost" and "127.0.0.1", to one store or to one tensor in it.
        self._aliases: set[Hashable] = set()

    def with_options(
        self,
        *,
        timeout: float | None = None,
        route: str | None = None,
        progress: Progress | None = None,
        metadata: Metadata = None,
    ) -> Self:
        """A client on the same connection, with these changed and `metadata` added.

        `progress(rows_done, rows_in_all)` is called during uploads, downloads and split calls.
        """
        other = self.__copy__()
        other._timeout = self._timeout if timeout is None else timeout
        other._progress = progress or self._progress
        other._headers = self._headers | _headers(metadata)
        if route is not None:
            other._headers["x-vecreduce-route"] = _header("the route", route)
        return other

    def __copy__(self) -> Self:
        other = object.__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds no token or metadata. If there was a token, VECREDUCE_TOKEN gives it."""
        kind = next(kind for kind in type(self).__mro__ if Connection in kind.__bases__)
        settings = {
            "tls": self._tls or False,
            "route": self._origin.route,
            "round_robin": self._replicas is not None,
            "timeout": self._timeout,
            "retry": self._retry,
        }
        return _reconnect, (kind, self.address, "authorization" in self._headers, settings)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.address!r})"

    def _carrying(self, metadata: Metadata) -> Self:
        return self if metadata is None else self.with_options(metadata=metadata)

    def _close(self) -> None:
        self._channel.close()
        if self._replicas:
            self._replicas.close()

    @property
    def _origin(self) -> Origin:
        route = self._headers.get("x-vecreduce-route")
        return Origin(self.address, None if route is None else str(route), self)

    def _must_admit(self, handles: Sequence[Handle], writes: Writes | None) -> bool:
        """Whether `_admit`, which may block, has anything to check."""
        if self._replicas and (handles or writes):
            return True
        return not all(map(self._is_surely_here, handles))

    def _admit(self, handles: Sequence[Handle], writes: Writes | None, deadline: float) -> None:
        """Refuses a call that could reach another store than the one that its caller means."""
        for handle in handles:
            if not self._is_here(handle, deadline):
                advice = (
                    f"use this client's table({handle.table!r}) to mean its own"
                    if isinstance(handle, Column)
                    else "copy the tensor with put while both clients are open, or pass its name "
                    "to mean this client's own"
                )
                source = (
                    "another token, whose namespace may have other data under that name"
                    if handle._origin == self._origin
                    else f"the server at {handle._origin}, not {self._origin}"
                )
                raise make_error(
                    grpc.StatusCode.FAILED_PRECONDITION,
                    f"this handle on {handle.name!r} is from {source}; {advice}",
                )
        attempts = 0
        while self._replicas and (handles or writes):
            attempts += 1
            try:
                return self._replicas.admit(self, handles, writes, deadline)
            except grpc.RpcError as failure:
                delay = self._retry_delay(failure, attempts, deadline)
            time.sleep(delay)
        return None

    def _is_surely_here(self, handle: Handle) -> bool:
        theirs, ours = handle._origin, self._origin
        if theirs is None or (theirs == ours and self._token_of(handle) == self._token):
            return True
        return self._alias(handle) in self._aliases

    @property
    def _token(self) -> str | bytes | None:
        return self._headers.get("authorization")

    def _token_of(self, handle: Handle) -> str | bytes | None:
        """A token chooses a namespace. A pickled handle has none, so it takes this client's."""
        return ((handle._origin and handle._origin.connection) or self)._token

    def _is_here(self, handle: Handle, deadline: float) -> bool:
        if self._is_surely_here(handle):
            return True
        if not (source := handle._origin and handle._origin.connection):
            return False
        request = reduction_pb2.GetInfoRequest()
        try:
            theirs = source._send("GetInfo", request, deadline).store_id
        except (ValueError, UnauthenticatedError):  # its channel is closed, or its token revoked
            return handle._origin == self._origin and self._has_version_of(handle, deadline)
        if not theirs or theirs != self._send("GetInfo", request, deadline).store_id:
            return False
        if _may_be_fleeting(handle):  # replicas share only what is durable
            wanted = tensor_pb2.ListRequest(names=[handle.name])
            before, ours, after = (
                max((t.version for t in side._send("List", wanted, deadline).tensors), default=0)
                for side in (source, self, source)
            )
            if not before <= ours <= after:
                return False
        self._aliases.add(self._alias(handle))
        return True

    def _has_version_of(self, handle: Handle, deadline: float) -> bool:
        """No two writes to a server get the same version, whatever their namespaces."""
        if not isinstance(handle, Resident):
            return False
        listed = self._send("List", tensor_pb2.ListRequest(names=[handle.name]), deadline)
        return any(tensor.version == handle.version for tensor in listed.tensors)

    def _alias(self, handle: Handle) -> Hashable:
        name = handle.name if _may_be_fleeting(handle) else ""
        return str(handle._origin), self._token_of(handle), str(self._origin), self._token, name

    def _follow(self, steps: Steps[R], deadline: float) -> R:
        """Makes each request of `steps`, blocking."""
        try:
            step = next(steps)
            while True:
                try:
                    reply = self._send(*step, deadline)
                except Error as error:
                    step = steps.throw(error)
                else:
                    del step  # its memory can then hold the result
                    step = steps.send(reply)
        except StopIteration as finished:
            result: R = finished.value
            return result

    def _send(self, method: str, request: Any, deadline: float) -> Any:
        attempts = 0
        while True:
            attempts += 1
            try:
                reply = self._methods[method](request, **self._arguments(deadline))
                return list(reply) if isinstance(reply, Iterator) else reply
            except grpc.RpcError as failure:
                delay = self._retry_delay(failure, attempts, deadline)
            time.sleep(delay)

    def _deadline(self, timeout: float | None) -> float:
        timeout = self._timeout if timeout is None else timeout
        return math.inf if timeout is None else time.monotonic() + seconds_in("timeout", timeout)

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

    def _retry_delay(self, failure: grpc.RpcError, attempts: int, deadline: float) -> float:
        """The seconds to wait before another attempt. Raises the Error if there is to be none.

        Any request may be repeated, since each write has an id that the server remembers.
        """
        allowed = self._retry.attempts
        if allowed is None:
            allowed = _ATTEMPTS if deadline == math.inf else attempts + 1
        if failure.code() != grpc.StatusCode.UNAVAILABLE or attempts >= allowed:
            raise self._error(failure) from None
        trailers: Any = failure.trailing_metadata() or ()
        pushback = dict(trailers).get("grpc-retry-pushback-ms", "")
        if pushback.isdecimal():
            delay = int(pushback) / 1000
        elif not pushback:
            backoff = self._retry.initial_backoff * 2.0 ** min(attempts - 1, 32)
            # Attempts close in on the deadline, so that a server that is back by then is found.
            closing = max((deadline - time.monotonic()) / 2, self._retry.initial_backoff)
            delay = min(backoff, self._retry.max_backoff, closing)
        else:
            raise self._error(failure) from None
        delay *= random.uniform(1, 1.5)  # callers who failed together should not return together
        if time.monotonic() + delay >= deadline:  # giving up now keeps the cause
            raise self._error(failure) from None
        return delay


def _reconnect(
    kind: type[Connection], address: str, had_token: bool, settings: dict[str, Any]
) -> Connection:
    return kind(address, token=os.environ.get("VECREDUCE_TOKEN") if had_token else None, **settings)


def _may_be_fleeting(handle: Handle) -> bool:
    return isinstance(handle, Resident) and not handle.persistent


def _headers(metadata: Metadata) -> dict[str, str | bytes]:
    headers: dict[str, str | bytes] = {}
    for name, value in dict(metadata or ()).items():
        key = str(name).lower()
        if not re.fullmatch(r"[0-9a-z_.-]+", key) or key.startswith("grpc-"):
            raise ValueError(f"metadata has the name {name!r:.60}, which gRPC does not allow")
        if not isinstance(value, kind := bytes if key.endswith("-bin") else str):
            raise TypeError(f"metadata {name!r} must be {kind.__name__}")
        headers[key] = _header(f"metadata {name!r}", value) if isinstance(value, str) else value
    return headers


def _header(what: str, value: str) -> str:
    if not (value.isascii() and value.isprintable()):  # it may be secret: never quote it
        raise ValueError(f"{what} must be printable ASCII, with no line break")
    return value
