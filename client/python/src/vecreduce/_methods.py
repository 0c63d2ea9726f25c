"""Makes a method that carries out a call look like the function that describes the call."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


def documented_as(describe: Callable[..., Any], method: F, skip: int = 0) -> F:
    """Gives `method` the name, parameters and docstring of `describe`, for help() and notebooks.

    The method supplies the first `skip` parameters itself.
    """
    this = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    parameters = list(inspect.signature(describe).parameters.values())
    signature = inspect.Signature([this, *parameters[skip:]])
    method.__name__ = method.__qualname__ = describe.__name__
    method.__doc__ = describe.__doc__
    method.__signature__ = signature  # type: ignore[attr-defined]
    return method
