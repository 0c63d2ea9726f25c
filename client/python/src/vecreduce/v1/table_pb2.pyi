from google.protobuf import timestamp_pb2 as _timestamp_pb2
from vecreduce.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

COLUMN_TYPE_BOOLEAN: ColumnType
COLUMN_TYPE_INTEGER: ColumnType
COLUMN_TYPE_NUMBER: ColumnType
COLUMN_TYPE_TEXT: ColumnType
COLUMN_TYPE_TEXT_LIST: ColumnType
COLUMN_TYPE_TIMESTAMP: ColumnType
COLUMN_TYPE_UNSPECIFIED: ColumnType
COLUMN_TYPE_VECTOR: ColumnType
DESCRIPTOR: _descriptor.FileDescriptor

class Column(_message.Message):
    __slots__ = ["booleans", "integers", "missing", "numbers", "tensor", "text_lists", "texts", "timestamps", "type"]
    BOOLEANS_FIELD_NUMBER: _ClassVar[int]
    INTEGERS_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    TEXT_LISTS_FIELD_NUMBER: _ClassVar[int]
    TIMESTAMPS_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    booleans: _containers.RepeatedScalarFieldContainer[bool]
    integers: _containers.RepeatedScalarFieldContainer[int]
    missing: _containers.RepeatedScalarFieldContainer[int]
    numbers: _containers.RepeatedScalarFieldContainer[float]
    tensor: _tensor_pb2.Tensor
    text_lists: _containers.RepeatedCompositeFieldContainer[TextList]
    texts: _containers.RepeatedScalarFieldContainer[str]
    timestamps: _containers.RepeatedCompositeFieldContainer[_timestamp_pb2.Timestamp]
    type: ColumnType
    def __init__(self, texts: _Optional[_Iterable[str]] = ..., integers: _Optional[_Iterable[int]] = ..., numbers: _Optional[_Iterable[float]] = ..., booleans: _Optional[_Iterable[bool]] = ..., timestamps: _Optional[_Iterable[_Union[_timestamp_pb2.Timestamp, _Mapping]]] = ..., text_lists: _Optional[_Iterable[_Union[TextList, _Mapping]]] = ..., tensor: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., missing: _Optional[_Iterable[int]] = ..., type: _Optional[_Union[ColumnType, str]] = ...) -> None: ...

class ColumnInfo(_message.Message):
    __slots__ = ["dtype", "name", "provisional", "type", "width"]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PROVISIONAL_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    dtype: _tensor_pb2.DataType
    name: str
    provisional: bool
    type: ColumnType
    width: int
    def __init__(self, name: _Optional[str] = ..., type: _Optional[_Union[ColumnType, str]] = ..., dtype: _Optional[_Union[_tensor_pb2.DataType, str]] = ..., width: _Optional[int] = ..., provisional: bool = ...) -> None: ...

class Condition(_message.Message):
    __slots__ = ["all", "any", "column", "contains", "eq", "exists", "gt", "gte", "is_in", "lt", "lte", "ne", "none", "not_in"]
    ALL_FIELD_NUMBER: _ClassVar[int]
    ANY_FIELD_NUMBER: _ClassVar[int]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    CONTAINS_FIELD_NUMBER: _ClassVar[int]
    EQ_FIELD_NUMBER: _ClassVar[int]
    EXISTS_FIELD_NUMBER: _ClassVar[int]
    GTE_FIELD_NUMBER: _ClassVar[int]
    GT_FIELD_NUMBER: _ClassVar[int]
    IS_IN_FIELD_NUMBER: _ClassVar[int]
    LTE_FIELD_NUMBER: _ClassVar[int]
    LT_FIELD_NUMBER: _ClassVar[int]
    NE_FIELD_NUMBER: _ClassVar[int]
    NONE_FIELD_NUMBER: _ClassVar[int]
    NOT_IN_FIELD_NUMBER: _ClassVar[int]
    all: Conditions
    any: Conditions
    column: str
    contains: Value
    eq: Value
    exists: bool
    gt: Value
    gte: Value
    is_in: Column
    lt: Value
    lte: Value
    ne: Value
    none: Conditions
    not_in: Column
    def __init__(self, column: _Optional[str] = ..., eq: _Optional[_Union[Value, _Mapping]] = ..., ne: _Optional[_Union[Value, _Mapping]] = ..., gt: _Optional[_Union[Value, _Mapping]] = ..., gte: _Optional[_Union[Value, _Mapping]] = ..., lt: _Optional[_Union[Value, _Mapping]] = ..., lte: _Optional[_Union[Value, _Mapping]] = ..., is_in: _Optional[_Union[Column, _Mapping]] = ..., not_in: _Optional[_Union[Column, _Mapping]] = ..., contains: _Optional[_Union[Value, _Mapping]] = ..., exists: bool = ..., all: _Optional[_Union[Conditions, _Mapping]] = ..., any: _Optional[_Union[Conditions, _Mapping]] = ..., none: _Optional[_Union[Conditions, _Mapping]] = ...) -> None: ...

class Conditions(_message.Message):
    __slots__ = ["of"]
    OF_FIELD_NUMBER: _ClassVar[int]
    of: _containers.RepeatedCompositeFieldContainer[Condition]
    def __init__(self, of: _Optional[_Iterable[_Union[Condition, _Mapping]]] = ...) -> None: ...

class CountRowsRequest(_message.Message):
    __slots__ = ["table", "where"]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    table: str
    where: Condition
    def __init__(self, table: _Optional[str] = ..., where: _Optional[_Union[Condition, _Mapping]] = ...) -> None: ...

class CountRowsResponse(_message.Message):
    __slots__ = ["count", "version"]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    count: int
    version: int
    def __init__(self, count: _Optional[int] = ..., version: _Optional[int] = ...) -> None: ...

class DeleteRowsRequest(_message.Message):
    __slots__ = ["ids", "table", "where", "write_id"]
    IDS_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    WRITE_ID_FIELD_NUMBER: _ClassVar[int]
    ids: Column
    table: str
    where: Condition
    write_id: str
    def __init__(self, table: _Optional[str] = ..., ids: _Optional[_Union[Column, _Mapping]] = ..., where: _Optional[_Union[Condition, _Mapping]] = ..., write_id: _Optional[str] = ...) -> None: ...

class DeleteRowsResponse(_message.Message):
    __slots__ = ["deleted", "info"]
    DELETED_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    deleted: int
    info: TableInfo
    def __init__(self, info: _Optional[_Union[TableInfo, _Mapping]] = ..., deleted: _Optional[int] = ...) -> None: ...

class DropTableRequest(_message.Message):
    __slots__ = ["table", "write_id"]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    WRITE_ID_FIELD_NUMBER: _ClassVar[int]
    table: str
    write_id: str
    def __init__(self, table: _Optional[str] = ..., write_id: _Optional[str] = ...) -> None: ...

class DropTableResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class GetRowsRequest(_message.Message):
    __slots__ = ["columns", "ids", "limit", "page_token", "raw", "table", "where"]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    RAW_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedScalarFieldContainer[str]
    ids: Column
    limit: int
    page_token: str
    raw: bool
    table: str
    where: Condition
    def __init__(self, table: _Optional[str] = ..., ids: _Optional[_Union[Column, _Mapping]] = ..., where: _Optional[_Union[Condition, _Mapping]] = ..., columns: _Optional[_Iterable[str]] = ..., limit: _Optional[int] = ..., page_token: _Optional[str] = ..., raw: bool = ...) -> None: ...

class GetRowsResponse(_message.Message):
    __slots__ = ["columns", "next_page_token", "version"]
    class ColumnsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Column
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Column, _Mapping]] = ...) -> None: ...
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.MessageMap[str, Column]
    next_page_token: str
    version: int
    def __init__(self, columns: _Optional[_Mapping[str, Column]] = ..., next_page_token: _Optional[str] = ..., version: _Optional[int] = ...) -> None: ...

class ListTablesRequest(_message.Message):
    __slots__ = ["names"]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class ListTablesResponse(_message.Message):
    __slots__ = ["tables"]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    tables: _containers.RepeatedCompositeFieldContainer[TableInfo]
    def __init__(self, tables: _Optional[_Iterable[_Union[TableInfo, _Mapping]]] = ...) -> None: ...

class TableInfo(_message.Message):
    __slots__ = ["columns", "name", "persistent", "rows", "size_bytes", "version"]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PERSISTENT_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedCompositeFieldContainer[ColumnInfo]
    name: str
    persistent: bool
    rows: int
    size_bytes: int
    version: int
    def __init__(self, name: _Optional[str] = ..., rows: _Optional[int] = ..., columns: _Optional[_Iterable[_Union[ColumnInfo, _Mapping]]] = ..., size_bytes: _Optional[int] = ..., persistent: bool = ..., version: _Optional[int] = ...) -> None: ...

class TextList(_message.Message):
    __slots__ = ["texts"]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    texts: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, texts: _Optional[_Iterable[str]] = ...) -> None: ...

class UpdateRequest(_message.Message):
    __slots__ = ["columns", "table", "write_id"]
    class ColumnsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Column
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Column, _Mapping]] = ...) -> None: ...
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    WRITE_ID_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.MessageMap[str, Column]
    table: str
    write_id: str
    def __init__(self, table: _Optional[str] = ..., columns: _Optional[_Mapping[str, Column]] = ..., write_id: _Optional[str] = ...) -> None: ...

class UpdateResponse(_message.Message):
    __slots__ = ["info"]
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: TableInfo
    def __init__(self, info: _Optional[_Union[TableInfo, _Mapping]] = ...) -> None: ...

class UpsertRequest(_message.Message):
    __slots__ = ["columns", "only_new", "persist", "table", "write_id"]
    class ColumnsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Column
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Column, _Mapping]] = ...) -> None: ...
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ONLY_NEW_FIELD_NUMBER: _ClassVar[int]
    PERSIST_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    WRITE_ID_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.MessageMap[str, Column]
    only_new: bool
    persist: bool
    table: str
    write_id: str
    def __init__(self, table: _Optional[str] = ..., columns: _Optional[_Mapping[str, Column]] = ..., write_id: _Optional[str] = ..., persist: bool = ..., only_new: bool = ...) -> None: ...

class UpsertResponse(_message.Message):
    __slots__ = ["info"]
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: TableInfo
    def __init__(self, info: _Optional[_Union[TableInfo, _Mapping]] = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ["boolean", "integer", "number", "text", "timestamp"]
    BOOLEAN_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TIMESTAMP_FIELD_NUMBER: _ClassVar[int]
    boolean: bool
    integer: int
    number: float
    text: str
    timestamp: _timestamp_pb2.Timestamp
    def __init__(self, text: _Optional[str] = ..., integer: _Optional[int] = ..., number: _Optional[float] = ..., boolean: bool = ..., timestamp: _Optional[_Union[_timestamp_pb2.Timestamp, _Mapping]] = ...) -> None: ...

class ColumnType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
