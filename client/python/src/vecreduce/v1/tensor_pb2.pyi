from google.protobuf import duration_pb2 as _duration_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DATA_TYPE_BFLOAT16: DataType
DATA_TYPE_FLOAT16: DataType
DATA_TYPE_FLOAT32: DataType
DATA_TYPE_FLOAT64: DataType
DATA_TYPE_INT32: DataType
DATA_TYPE_INT64: DataType
DATA_TYPE_INT8: DataType
DATA_TYPE_UINT8: DataType
DATA_TYPE_UNSPECIFIED: DataType
DESCRIPTOR: _descriptor.FileDescriptor

class ColumnNames(_message.Message):
    __slots__ = ["names"]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class DeleteRequest(_message.Message):
    __slots__ = ["name", "write_id"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    WRITE_ID_FIELD_NUMBER: _ClassVar[int]
    name: str
    write_id: str
    def __init__(self, name: _Optional[str] = ..., write_id: _Optional[str] = ...) -> None: ...

class DeleteResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class GetRequest(_message.Message):
    __slots__ = ["name", "raw", "take", "version"]
    NAME_FIELD_NUMBER: _ClassVar[int]
    RAW_FIELD_NUMBER: _ClassVar[int]
    TAKE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    raw: bool
    take: Tensor
    version: int
    def __init__(self, name: _Optional[str] = ..., raw: bool = ..., take: _Optional[_Union[Tensor, _Mapping]] = ..., version: _Optional[int] = ...) -> None: ...

class GetResponse(_message.Message):
    __slots__ = ["rows"]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    rows: Tensor
    def __init__(self, rows: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class ListRequest(_message.Message):
    __slots__ = ["names"]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, names: _Optional[_Iterable[str]] = ...) -> None: ...

class ListResponse(_message.Message):
    __slots__ = ["tensors"]
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[TensorInfo]
    def __init__(self, tensors: _Optional[_Iterable[_Union[TensorInfo, _Mapping]]] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ["columns", "raw", "store", "ttl", "write_id"]
    class ColumnsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: ColumnNames
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[ColumnNames, _Mapping]] = ...) -> None: ...
    class StoreEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    RAW_FIELD_NUMBER: _ClassVar[int]
    STORE_FIELD_NUMBER: _ClassVar[int]
    TTL_FIELD_NUMBER: _ClassVar[int]
    WRITE_ID_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.MessageMap[str, ColumnNames]
    raw: bool
    store: _containers.ScalarMap[str, str]
    ttl: _duration_pb2.Duration
    write_id: str
    def __init__(self, raw: bool = ..., store: _Optional[_Mapping[str, str]] = ..., ttl: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., write_id: _Optional[str] = ..., columns: _Optional[_Mapping[str, ColumnNames]] = ...) -> None: ...

class PutRequest(_message.Message):
    __slots__ = ["append", "at_rows", "columns", "if_exists", "if_not_replaced_since", "if_rows", "name", "persist", "rows", "ttl", "write_id"]
    APPEND_FIELD_NUMBER: _ClassVar[int]
    AT_ROWS_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    IF_EXISTS_FIELD_NUMBER: _ClassVar[int]
    IF_NOT_REPLACED_SINCE_FIELD_NUMBER: _ClassVar[int]
    IF_ROWS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PERSIST_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TTL_FIELD_NUMBER: _ClassVar[int]
    WRITE_ID_FIELD_NUMBER: _ClassVar[int]
    append: bool
    at_rows: Tensor
    columns: _containers.RepeatedScalarFieldContainer[str]
    if_exists: bool
    if_not_replaced_since: int
    if_rows: int
    name: str
    persist: bool
    rows: Tensor
    ttl: _duration_pb2.Duration
    write_id: str
    def __init__(self, name: _Optional[str] = ..., rows: _Optional[_Union[Tensor, _Mapping]] = ..., append: bool = ..., persist: bool = ..., ttl: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., at_rows: _Optional[_Union[Tensor, _Mapping]] = ..., if_rows: _Optional[int] = ..., if_exists: bool = ..., write_id: _Optional[str] = ..., columns: _Optional[_Iterable[str]] = ..., if_not_replaced_since: _Optional[int] = ...) -> None: ...

class PutResponse(_message.Message):
    __slots__ = ["info"]
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: TensorInfo
    def __init__(self, info: _Optional[_Union[TensorInfo, _Mapping]] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ["column", "column_major", "data", "doubles", "dtype", "floats", "ints", "name", "shape", "table", "take", "version"]
    COLUMN_FIELD_NUMBER: _ClassVar[int]
    COLUMN_MAJOR_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    DOUBLES_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    INTS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    TAKE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    column: str
    column_major: bool
    data: bytes
    doubles: _containers.RepeatedScalarFieldContainer[float]
    dtype: DataType
    floats: _containers.RepeatedScalarFieldContainer[float]
    ints: _containers.RepeatedScalarFieldContainer[int]
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    table: str
    take: Tensor
    version: int
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[_Union[DataType, str]] = ..., floats: _Optional[_Iterable[float]] = ..., doubles: _Optional[_Iterable[float]] = ..., ints: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., name: _Optional[str] = ..., column_major: bool = ..., take: _Optional[_Union[Tensor, _Mapping]] = ..., version: _Optional[int] = ..., table: _Optional[str] = ..., column: _Optional[str] = ...) -> None: ...

class TensorInfo(_message.Message):
    __slots__ = ["columns", "dtype", "name", "persistent", "shape", "size_bytes", "ttl", "version"]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PERSISTENT_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TTL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.RepeatedScalarFieldContainer[str]
    dtype: DataType
    name: str
    persistent: bool
    shape: _containers.RepeatedScalarFieldContainer[int]
    size_bytes: int
    ttl: _duration_pb2.Duration
    version: int
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., size_bytes: _Optional[int] = ..., persistent: bool = ..., version: _Optional[int] = ..., ttl: _Optional[_Union[_duration_pb2.Duration, _Mapping]] = ..., columns: _Optional[_Iterable[str]] = ...) -> None: ...

class DataType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
