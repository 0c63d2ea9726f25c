"""Handles on tables, for the blocking client and for asyncio."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Concatenate, Generic, NoReturn, ParamSpec, TypeAlias, TypeVar

from vecreduce import _table_calls
from vecreduce._connection import Connection
from vecreduce._methods import documented_as
from vecreduce._plan import Call
from vecreduce._tensors import Column
from vecreduce._transfers import Transfer

if TYPE_CHECKING:
    from vecreduce._async_client import AsyncClient  # noqa: F401
    from vecreduce._client import Client  # noqa: F401

P = ParamSpec("P")
R = TypeVar("R")
C = TypeVar("C", bound=Connection)

_Describe: TypeAlias = Callable[Concatenate[str, P], Call[R] | Transfer[R]]


def _blocking(describe: _Describe[P, R]) -> Callable[Concatenate[Table, P], R]:
    def method(self: Table, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._client._run(describe(self.name, *args, **kwargs))

    return documented_as(describe, method, skip=1)


def _awaited(
    describe: _Describe[P, R],
) -> Callable[Concatenate[AsyncTable, P], Coroutine[Any, Any, R]]:
    async def method(self: AsyncTable, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return await self._client._run(describe(self.name, *args, **kwargs))

    return documented_as(describe, method, skip=1)


class _Handle(Generic[C]):
    def __init__(self, client: C, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a table's name is text, not {name!r:.60}")
        self._client = client
        self.name = name

    def __getitem__(self, column: str) -> Column:
        """The column, which goes wherever a tensor does."""
        if not isinstance(column, str):
            raise TypeError(f"a table is indexed by a column's name, not {column!r:.60}; see get")
        return Column(self.name, column, self._client._origin)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(f'{self.name!r} is a table; pass one of its columns, as in table["year"]')

    def __repr__(self) -> str:
        return f"{self._client!r}.table({self.name!r})"


class Table(_Handle["Client"]):
    """Rows with ids, held by the server. The handle holds a name, so it never goes out of date."""

    upsert = _blocking(_table_calls.upsert)
    update = _blocking(_table_calls.update)
    delete = _blocking(_table_calls.delete)
    get = _blocking(_table_calls.get)
    count = _blocking(_table_calls.count)
    info = _blocking(_table_calls.info)
    drop = _blocking(_table_calls.drop)


class AsyncTable(_Handle["AsyncClient"]):
    """`Table` with coroutines."""

    upsert = _awaited(_table_calls.upsert)
    update = _awaited(_table_calls.update)
    delete = _awaited(_table_calls.delete)
    get = _awaited(_table_calls.get)
    count = _awaited(_table_calls.count)
    info = _awaited(_table_calls.info)
    drop = _awaited(_table_calls.drop)
