"""The exceptions that a failed call raises."""

import itertools
from collections.abc import Iterable

import grpc


class Error(Exception):
    """A call failed. `message` is the server's, and `code` its gRPC status."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class InvalidArgumentError(Error, ValueError):
    """The request is malformed."""


class NotFoundError(Error, LookupError):
    """The server has no such tensor or table, or an update names an id that the table lacks."""


class FailedPreconditionError(Error):
    """`if_rows` differs, the tensor is protected or on another server, or it cannot persist."""


class AbortedError(Error):
    """A tensor changed under a call that reads and writes it, or that reads it in pieces.

    The call changed nothing, and can be made again.
    """


class AlreadyExistsError(Error):
    """A call stored its result, once, but its reply was lost and cannot be made again.

    Or an upsert with `only_new` names an id that the table has.
    """


class OutOfRangeError(Error, OverflowError):
    """The true result does not fit its dtype, as an integer sum past 2^63 does not."""


class ResourceExhaustedError(Error):
    """The call is past one of the server's limits. Repeating it will not help."""


class UnavailableError(Error, ConnectionError):
    """The server is unreachable, overloaded or stopping, and any retries are used up."""


class DeadlineExceededError(Error, TimeoutError):
    """The call's timeout passed."""


class UnauthenticatedError(Error):
    """The token is missing or wrong."""


class PermissionDeniedError(Error):
    """The token lacks the right that the call needs."""


_BY_CODE: dict[grpc.StatusCode, type[Error]] = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidArgumentError,
    grpc.StatusCode.NOT_FOUND: NotFoundError,
    grpc.StatusCode.FAILED_PRECONDITION: FailedPreconditionError,
    grpc.StatusCode.ABORTED: AbortedError,
    grpc.StatusCode.ALREADY_EXISTS: AlreadyExistsError,
    grpc.StatusCode.OUT_OF_RANGE: OutOfRangeError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ResourceExhaustedError,
    grpc.StatusCode.UNAVAILABLE: UnavailableError,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceededError,
    grpc.StatusCode.UNAUTHENTICATED: UnauthenticatedError,
    grpc.StatusCode.PERMISSION_DENIED: PermissionDeniedError,
}


def make_error(code: grpc.StatusCode, message: str) -> Error:
    return _BY_CODE.get(code, Error)(code, message)


def not_found(name: str) -> Error:
    return make_error(grpc.StatusCode.NOT_FOUND, f"the server has no tensor named {name!r}")


def listed(names: Iterable[object]) -> str:
    """The first few, for a message."""
    shown = [f"{name!r:.40}" for name in itertools.islice(names, 7)]
    return ", ".join(shown[:6]) + (" and more" if len(shown) > 6 else "")


def is_too_large(error: Error) -> bool:
    """Whether the same call might pass with fewer rows in each message."""
    causes = ("larger than max", "max_message_bytes", "max_queue_bytes", "holds 2 GiB")
    return isinstance(error, ResourceExhaustedError) and any(c in error.message for c in causes)
