from vecreduce.v1 import reduction_pb2 as _reduction_pb2
from vecreduce.v1 import table_pb2 as _table_pb2
from vecreduce.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class AskRequest(_message.Message):
    __slots__ = ["addressee", "cancelled", "questions"]
    class Addressee(_message.Message):
        __slots__ = ["protocol", "shard", "shards", "store_id"]
        PROTOCOL_FIELD_NUMBER: _ClassVar[int]
        SHARDS_FIELD_NUMBER: _ClassVar[int]
        SHARD_FIELD_NUMBER: _ClassVar[int]
        STORE_ID_FIELD_NUMBER: _ClassVar[int]
        protocol: int
        shard: int
        shards: int
        store_id: str
        def __init__(self, protocol: _Optional[int] = ..., shard: _Optional[int] = ..., shards: _Optional[int] = ..., store_id: _Optional[str] = ...) -> None: ...
    class Question(_message.Message):
        __slots__ = ["id", "part", "timeout_microseconds"]
        ID_FIELD_NUMBER: _ClassVar[int]
        PART_FIELD_NUMBER: _ClassVar[int]
        TIMEOUT_MICROSECONDS_FIELD_NUMBER: _ClassVar[int]
        id: int
        part: bytes
        timeout_microseconds: int
        def __init__(self, id: _Optional[int] = ..., timeout_microseconds: _Optional[int] = ..., part: _Optional[bytes] = ...) -> None: ...
    ADDRESSEE_FIELD_NUMBER: _ClassVar[int]
    CANCELLED_FIELD_NUMBER: _ClassVar[int]
    QUESTIONS_FIELD_NUMBER: _ClassVar[int]
    addressee: AskRequest.Addressee
    cancelled: _containers.RepeatedScalarFieldContainer[int]
    questions: _containers.RepeatedCompositeFieldContainer[AskRequest.Question]
    def __init__(self, addressee: _Optional[_Union[AskRequest.Addressee, _Mapping]] = ..., questions: _Optional[_Iterable[_Union[AskRequest.Question, _Mapping]]] = ..., cancelled: _Optional[_Iterable[int]] = ...) -> None: ...

class AskResponse(_message.Message):
    __slots__ = ["leaving", "replies"]
    class Reply(_message.Message):
        __slots__ = ["answer", "error", "id"]
        ANSWER_FIELD_NUMBER: _ClassVar[int]
        ERROR_FIELD_NUMBER: _ClassVar[int]
        ID_FIELD_NUMBER: _ClassVar[int]
        answer: bytes
        error: _reduction_pb2.CallError
        id: int
        def __init__(self, id: _Optional[int] = ..., error: _Optional[_Union[_reduction_pb2.CallError, _Mapping]] = ..., answer: _Optional[bytes] = ...) -> None: ...
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    leaving: bool
    replies: _containers.RepeatedCompositeFieldContainer[AskResponse.Reply]
    def __init__(self, replies: _Optional[_Iterable[_Union[AskResponse.Reply, _Mapping]]] = ..., leaving: bool = ...) -> None: ...

class Part(_message.Message):
    __slots__ = ["arg_max", "counts", "groups", "lease", "room", "rows", "similarity", "table", "version"]
    class Counts(_message.Message):
        __slots__ = ["before", "columns", "where"]
        BEFORE_FIELD_NUMBER: _ClassVar[int]
        COLUMNS_FIELD_NUMBER: _ClassVar[int]
        WHERE_FIELD_NUMBER: _ClassVar[int]
        before: _containers.RepeatedScalarFieldContainer[int]
        columns: _containers.RepeatedScalarFieldContainer[str]
        where: _table_pb2.Condition
        def __init__(self, where: _Optional[_Union[_table_pb2.Condition, _Mapping]] = ..., columns: _Optional[_Iterable[str]] = ..., before: _Optional[_Iterable[int]] = ...) -> None: ...
    class Groups(_message.Message):
        __slots__ = ["centers", "exact_cells", "extremes", "request", "tallies"]
        CENTERS_FIELD_NUMBER: _ClassVar[int]
        EXACT_CELLS_FIELD_NUMBER: _ClassVar[int]
        EXTREMES_FIELD_NUMBER: _ClassVar[int]
        REQUEST_FIELD_NUMBER: _ClassVar[int]
        TALLIES_FIELD_NUMBER: _ClassVar[int]
        centers: bytes
        exact_cells: _containers.RepeatedScalarFieldContainer[int]
        extremes: bool
        request: _reduction_pb2.ReduceByKeyRequest
        tallies: bool
        def __init__(self, request: _Optional[_Union[_reduction_pb2.ReduceByKeyRequest, _Mapping]] = ..., tallies: bool = ..., extremes: bool = ..., centers: _Optional[bytes] = ..., exact_cells: _Optional[_Iterable[int]] = ...) -> None: ...
    class Room(_message.Message):
        __slots__ = ["bytes", "bytes_per_row"]
        BYTES_FIELD_NUMBER: _ClassVar[int]
        BYTES_PER_ROW_FIELD_NUMBER: _ClassVar[int]
        bytes: int
        bytes_per_row: int
        def __init__(self, bytes: _Optional[int] = ..., bytes_per_row: _Optional[int] = ...) -> None: ...
    class Rows(_message.Message):
        __slots__ = ["after_order", "columns", "ids", "limit", "orders", "where"]
        class Orders(_message.Message):
            __slots__ = ["orders"]
            ORDERS_FIELD_NUMBER: _ClassVar[int]
            orders: _containers.RepeatedScalarFieldContainer[int]
            def __init__(self, orders: _Optional[_Iterable[int]] = ...) -> None: ...
        AFTER_ORDER_FIELD_NUMBER: _ClassVar[int]
        COLUMNS_FIELD_NUMBER: _ClassVar[int]
        IDS_FIELD_NUMBER: _ClassVar[int]
        LIMIT_FIELD_NUMBER: _ClassVar[int]
        ORDERS_FIELD_NUMBER: _ClassVar[int]
        WHERE_FIELD_NUMBER: _ClassVar[int]
        after_order: int
        columns: _containers.RepeatedScalarFieldContainer[int]
        ids: bytes
        limit: int
        orders: Part.Rows.Orders
        where: _table_pb2.Condition
        def __init__(self, where: _Optional[_Union[_table_pb2.Condition, _Mapping]] = ..., ids: _Optional[bytes] = ..., orders: _Optional[_Union[Part.Rows.Orders, _Mapping]] = ..., after_order: _Optional[int] = ..., limit: _Optional[int] = ..., columns: _Optional[_Iterable[int]] = ...) -> None: ...
    ARG_MAX_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    ROOM_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SIMILARITY_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    arg_max: _reduction_pb2.ArgMaxRequest
    counts: Part.Counts
    groups: Part.Groups
    lease: bool
    room: Part.Room
    rows: Part.Rows
    similarity: _reduction_pb2.SimilarityRequest
    table: str
    version: int
    def __init__(self, table: _Optional[str] = ..., version: _Optional[int] = ..., similarity: _Optional[_Union[_reduction_pb2.SimilarityRequest, _Mapping]] = ..., arg_max: _Optional[_Union[_reduction_pb2.ArgMaxRequest, _Mapping]] = ..., groups: _Optional[_Union[Part.Groups, _Mapping]] = ..., rows: _Optional[_Union[Part.Rows, _Mapping]] = ..., counts: _Optional[_Union[Part.Counts, _Mapping]] = ..., room: _Optional[_Union[Part.Room, _Mapping]] = ..., lease: bool = ...) -> None: ...

class PartAnswer(_message.Message):
    __slots__ = ["cells", "more", "results"]
    class CellsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    class ResultsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _tensor_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...
    CELLS_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    cells: _containers.ScalarMap[str, bytes]
    more: bool
    results: _containers.MessageMap[str, _tensor_pb2.Tensor]
    def __init__(self, results: _Optional[_Mapping[str, _tensor_pb2.Tensor]] = ..., cells: _Optional[_Mapping[str, bytes]] = ..., more: bool = ...) -> None: ...
