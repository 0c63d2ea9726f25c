"""A table's column as the input of a computing command: @TABLE:COLUMN."""

import dataclasses
from typing import Any

from vecreduce import Client, Column, NotFoundError, TableInfo
from vecreduce._arrays import Array
from vecreduce.cli.console import UsageError, listed
from vecreduce.cli.where import find_column


@dataclasses.dataclass
class TableColumn:
    column: Column
    info: TableInfo

    @property
    def shape(self) -> tuple[int, ...]:
        """With all of the table's rows, of which a call may use fewer."""
        width = self.info.columns[self.column.name].width
        return (self.info.rows, width) if width else (self.info.rows,)

    def beside(self, name: str) -> Column:
        return dataclasses.replace(self.column, name=find_column(name, self.info))

    def fetch_ids(self, client: Client, where: dict[str, Any] | None) -> Array:
        """Those of the rows that the column stands for. From now on it stands for just those."""
        present = {"$and": [where or {}, {self.column.name: {"$exists": True}}]}
        rows = client.table(self.column.table).get(where=present, columns=[])
        self.column = dataclasses.replace(self.column, _version=rows.version)
        return rows["id"]


def find_table_column(client: Client, name: str, chosen: list[str]) -> TableColumn:
    """For TABLE:COLUMN, or for TABLE with the one `chosen` column or its only vectors."""
    name, colon, column = name.partition(":")
    table = client.table(name)
    try:
        info = table.info()
    except NotFoundError:
        raise UsageError(
            f"the server has no {'tensor or ' * (not colon)}table named {name!r}"
        ) from None
    vectors = [each for each, about in info.columns.items() if about.type == "vector"]
    candidates = ([column] if colon else []) + chosen or vectors
    if len(candidates) != 1:
        raise UsageError(f"choose one of {listed(list(info.columns))}, as in @{name}:COLUMN")
    return TableColumn(table[find_column(candidates[0], info)], info)
