from vecreduce.v1 import table_pb2 as _table_pb2
from vecreduce.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor
LINKAGE_AVERAGE: Linkage
LINKAGE_COMPLETE: Linkage
LINKAGE_SINGLE: Linkage
LINKAGE_UNSPECIFIED: Linkage
LINKAGE_WARD: Linkage
METRIC_COSINE: Metric
METRIC_DOT: Metric
METRIC_EUCLIDEAN: Metric
METRIC_SQUARED_EUCLIDEAN: Metric
METRIC_UNSPECIFIED: Metric
NORM_L1: Norm
NORM_L2: Norm
NORM_MAX: Norm
NORM_UNSPECIFIED: Norm
OP_ARGMAX: Op
OP_ARGMIN: Op
OP_COUNT: Op
OP_COUNT_NONZERO: Op
OP_MAX: Op
OP_MEAN: Op
OP_MEDIAN: Op
OP_MIN: Op
OP_PRODUCT: Op
OP_QUANTILE: Op
OP_STD: Op
OP_SUM: Op
OP_UNSPECIFIED: Op
OP_VARIANCE: Op
PAIRS_ALL: Pairs
PAIRS_CONDENSED: Pairs
PAIRS_ROW_BY_ROW: Pairs
PAIRS_UNSPECIFIED: Pairs

class Along(_message.Message):
    __slots__ = ["all", "axis", "offsets"]
    ALL_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    all: bool
    axis: int
    offsets: _tensor_pb2.Tensor
    def __init__(self, axis: _Optional[int] = ..., all: bool = ..., offsets: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class ArgMaxRequest(_message.Message):
    __slots__ = ["along", "input", "k", "output", "skip_nan", "smallest", "weights", "where"]
    ALONG_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    SKIP_NAN_FIELD_NUMBER: _ClassVar[int]
    SMALLEST_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    along: Along
    input: _tensor_pb2.Tensor
    k: int
    output: _tensor_pb2.Output
    skip_nan: bool
    smallest: bool
    weights: _tensor_pb2.Tensor
    where: _table_pb2.Condition
    def __init__(self, input: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., along: _Optional[_Union[Along, _Mapping]] = ..., k: _Optional[int] = ..., smallest: bool = ..., skip_nan: bool = ..., weights: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., where: _Optional[_Union[_table_pb2.Condition, _Mapping]] = ..., output: _Optional[_Union[_tensor_pb2.Output, _Mapping]] = ...) -> None: ...

class ArgMaxResponse(_message.Message):
    __slots__ = ["ids", "indices", "values"]
    IDS_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    ids: _table_pb2.Column
    indices: _tensor_pb2.Tensor
    values: _tensor_pb2.Tensor
    def __init__(self, indices: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., values: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., ids: _Optional[_Union[_table_pb2.Column, _Mapping]] = ...) -> None: ...

class CallError(_message.Message):
    __slots__ = ["code", "message"]
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...

class ClusterRequest(_message.Message):
    __slots__ = ["input", "linkage", "max_distance", "metric", "num_clusters", "output", "where"]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    LINKAGE_FIELD_NUMBER: _ClassVar[int]
    MAX_DISTANCE_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    NUM_CLUSTERS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    input: _tensor_pb2.Tensor
    linkage: Linkage
    max_distance: float
    metric: Metric
    num_clusters: int
    output: _tensor_pb2.Output
    where: _table_pb2.Condition
    def __init__(self, input: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., metric: _Optional[_Union[Metric, str]] = ..., linkage: _Optional[_Union[Linkage, str]] = ..., num_clusters: _Optional[int] = ..., max_distance: _Optional[float] = ..., where: _Optional[_Union[_table_pb2.Condition, _Mapping]] = ..., output: _Optional[_Union[_tensor_pb2.Output, _Mapping]] = ...) -> None: ...

class ClusterResponse(_message.Message):
    __slots__ = ["ids", "labels", "merges"]
    IDS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    MERGES_FIELD_NUMBER: _ClassVar[int]
    ids: _table_pb2.Column
    labels: _tensor_pb2.Tensor
    merges: _tensor_pb2.Tensor
    def __init__(self, merges: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., labels: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., ids: _Optional[_Union[_table_pb2.Column, _Mapping]] = ...) -> None: ...

class GetInfoRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class GetInfoResponse(_message.Message):
    __slots__ = ["backend", "device", "limits", "store_id", "version"]
    class LimitsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    STORE_ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    backend: str
    device: str
    limits: _containers.ScalarMap[str, int]
    store_id: str
    version: str
    def __init__(self, version: _Optional[str] = ..., backend: _Optional[str] = ..., device: _Optional[str] = ..., limits: _Optional[_Mapping[str, int]] = ..., store_id: _Optional[str] = ...) -> None: ...

class NormalizeRequest(_message.Message):
    __slots__ = ["along", "input", "norm", "norms_only", "output", "weights", "where"]
    ALONG_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    NORMS_ONLY_FIELD_NUMBER: _ClassVar[int]
    NORM_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    along: Along
    input: _tensor_pb2.Tensor
    norm: Norm
    norms_only: bool
    output: _tensor_pb2.Output
    weights: _tensor_pb2.Tensor
    where: _table_pb2.Condition
    def __init__(self, input: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., norm: _Optional[_Union[Norm, str]] = ..., along: _Optional[_Union[Along, _Mapping]] = ..., weights: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., norms_only: bool = ..., where: _Optional[_Union[_table_pb2.Condition, _Mapping]] = ..., output: _Optional[_Union[_tensor_pb2.Output, _Mapping]] = ...) -> None: ...

class NormalizeResponse(_message.Message):
    __slots__ = ["normalized", "norms"]
    NORMALIZED_FIELD_NUMBER: _ClassVar[int]
    NORMS_FIELD_NUMBER: _ClassVar[int]
    normalized: _tensor_pb2.Tensor
    norms: _tensor_pb2.Tensor
    def __init__(self, normalized: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., norms: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class ReduceByKeyRequest(_message.Message):
    __slots__ = ["ddof", "group_size", "key_columns", "keys", "num_groups", "offsets", "op", "ops", "output", "quantiles", "run_keys", "skip_nan", "values", "weights", "where"]
    DDOF_FIELD_NUMBER: _ClassVar[int]
    GROUP_SIZE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    KEY_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    NUM_GROUPS_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    OPS_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    QUANTILES_FIELD_NUMBER: _ClassVar[int]
    RUN_KEYS_FIELD_NUMBER: _ClassVar[int]
    SKIP_NAN_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    ddof: int
    group_size: int
    key_columns: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    keys: _tensor_pb2.Tensor
    num_groups: int
    offsets: _tensor_pb2.Tensor
    op: Op
    ops: _containers.RepeatedScalarFieldContainer[Op]
    output: _tensor_pb2.Output
    quantiles: _containers.RepeatedScalarFieldContainer[float]
    run_keys: _tensor_pb2.Tensor
    skip_nan: bool
    values: _tensor_pb2.Tensor
    weights: _tensor_pb2.Tensor
    where: _table_pb2.Condition
    def __init__(self, values: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., op: _Optional[_Union[Op, str]] = ..., ops: _Optional[_Iterable[_Union[Op, str]]] = ..., quantiles: _Optional[_Iterable[float]] = ..., keys: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., run_keys: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., offsets: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., group_size: _Optional[int] = ..., key_columns: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., num_groups: _Optional[int] = ..., weights: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., skip_nan: bool = ..., ddof: _Optional[int] = ..., where: _Optional[_Union[_table_pb2.Condition, _Mapping]] = ..., output: _Optional[_Union[_tensor_pb2.Output, _Mapping]] = ...) -> None: ...

class ReduceByKeyResponse(_message.Message):
    __slots__ = ["aggregates", "counts", "ids", "key_values", "keys", "values"]
    class AggregatesEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _tensor_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...
    class IdsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _table_pb2.Column
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_table_pb2.Column, _Mapping]] = ...) -> None: ...
    AGGREGATES_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    KEY_VALUES_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    aggregates: _containers.MessageMap[str, _tensor_pb2.Tensor]
    counts: _tensor_pb2.Tensor
    ids: _containers.MessageMap[str, _table_pb2.Column]
    key_values: _containers.RepeatedCompositeFieldContainer[_table_pb2.Column]
    keys: _tensor_pb2.Tensor
    values: _tensor_pb2.Tensor
    def __init__(self, values: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., keys: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., counts: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., aggregates: _Optional[_Mapping[str, _tensor_pb2.Tensor]] = ..., key_values: _Optional[_Iterable[_Union[_table_pb2.Column, _Mapping]]] = ..., ids: _Optional[_Mapping[str, _table_pb2.Column]] = ...) -> None: ...

class ReduceRequest(_message.Message):
    __slots__ = ["along", "ddof", "input", "op", "ops", "output", "quantiles", "skip_nan", "weights", "where"]
    ALONG_FIELD_NUMBER: _ClassVar[int]
    DDOF_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    OPS_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    QUANTILES_FIELD_NUMBER: _ClassVar[int]
    SKIP_NAN_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    along: Along
    ddof: int
    input: _tensor_pb2.Tensor
    op: Op
    ops: _containers.RepeatedScalarFieldContainer[Op]
    output: _tensor_pb2.Output
    quantiles: _containers.RepeatedScalarFieldContainer[float]
    skip_nan: bool
    weights: _tensor_pb2.Tensor
    where: _table_pb2.Condition
    def __init__(self, input: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., op: _Optional[_Union[Op, str]] = ..., along: _Optional[_Union[Along, _Mapping]] = ..., weights: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., skip_nan: bool = ..., ddof: _Optional[int] = ..., ops: _Optional[_Iterable[_Union[Op, str]]] = ..., quantiles: _Optional[_Iterable[float]] = ..., where: _Optional[_Union[_table_pb2.Condition, _Mapping]] = ..., output: _Optional[_Union[_tensor_pb2.Output, _Mapping]] = ...) -> None: ...

class ReduceResponse(_message.Message):
    __slots__ = ["aggregates", "ids", "values"]
    class AggregatesEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _tensor_pb2.Tensor
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...
    class IdsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _table_pb2.Column
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_table_pb2.Column, _Mapping]] = ...) -> None: ...
    AGGREGATES_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    aggregates: _containers.MessageMap[str, _tensor_pb2.Tensor]
    ids: _containers.MessageMap[str, _table_pb2.Column]
    values: _tensor_pb2.Tensor
    def __init__(self, values: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., aggregates: _Optional[_Mapping[str, _tensor_pb2.Tensor]] = ..., ids: _Optional[_Mapping[str, _table_pb2.Column]] = ...) -> None: ...

class ScoreFeaturesRequest(_message.Message):
    __slots__ = ["high", "labels", "low", "output", "samples", "weights", "where"]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    high: _tensor_pb2.Tensor
    labels: _tensor_pb2.Tensor
    low: _tensor_pb2.Tensor
    output: _tensor_pb2.Output
    samples: _tensor_pb2.Tensor
    weights: _tensor_pb2.Tensor
    where: _table_pb2.Condition
    def __init__(self, samples: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., high: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., low: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., labels: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., weights: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., where: _Optional[_Union[_table_pb2.Condition, _Mapping]] = ..., output: _Optional[_Union[_tensor_pb2.Output, _Mapping]] = ...) -> None: ...

class ScoreFeaturesResponse(_message.Message):
    __slots__ = ["errors"]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    errors: _tensor_pb2.Tensor
    def __init__(self, errors: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class SimilarityRequest(_message.Message):
    __slots__ = ["candidates", "columns", "corpus", "group_by", "mask", "metric", "output", "pairs", "queries", "threshold", "top_k", "where"]
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    CORPUS_FIELD_NUMBER: _ClassVar[int]
    GROUP_BY_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    PAIRS_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    candidates: _tensor_pb2.Tensor
    columns: _containers.RepeatedScalarFieldContainer[str]
    corpus: _tensor_pb2.Tensor
    group_by: str
    mask: _tensor_pb2.Tensor
    metric: Metric
    output: _tensor_pb2.Output
    pairs: Pairs
    queries: _tensor_pb2.Tensor
    threshold: float
    top_k: int
    where: _table_pb2.Condition
    def __init__(self, queries: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., corpus: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., metric: _Optional[_Union[Metric, str]] = ..., top_k: _Optional[int] = ..., threshold: _Optional[float] = ..., pairs: _Optional[_Union[Pairs, str]] = ..., mask: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., candidates: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., columns: _Optional[_Iterable[str]] = ..., group_by: _Optional[str] = ..., where: _Optional[_Union[_table_pb2.Condition, _Mapping]] = ..., output: _Optional[_Union[_tensor_pb2.Output, _Mapping]] = ...) -> None: ...

class SimilarityResponse(_message.Message):
    __slots__ = ["columns", "ids", "indices", "offsets", "query_ids", "scores"]
    class ColumnsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _table_pb2.Column
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_table_pb2.Column, _Mapping]] = ...) -> None: ...
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    QUERY_IDS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    columns: _containers.MessageMap[str, _table_pb2.Column]
    ids: _table_pb2.Column
    indices: _tensor_pb2.Tensor
    offsets: _tensor_pb2.Tensor
    query_ids: _table_pb2.Column
    scores: _tensor_pb2.Tensor
    def __init__(self, scores: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., indices: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., offsets: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., ids: _Optional[_Union[_table_pb2.Column, _Mapping]] = ..., columns: _Optional[_Mapping[str, _table_pb2.Column]] = ..., query_ids: _Optional[_Union[_table_pb2.Column, _Mapping]] = ...) -> None: ...

class StreamRequest(_message.Message):
    __slots__ = ["arg_max", "id", "max_reply_bytes", "normalize", "reduce", "reduce_by_key", "similarity"]
    ARG_MAX_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    MAX_REPLY_BYTES_FIELD_NUMBER: _ClassVar[int]
    NORMALIZE_FIELD_NUMBER: _ClassVar[int]
    REDUCE_BY_KEY_FIELD_NUMBER: _ClassVar[int]
    REDUCE_FIELD_NUMBER: _ClassVar[int]
    SIMILARITY_FIELD_NUMBER: _ClassVar[int]
    arg_max: ArgMaxRequest
    id: int
    max_reply_bytes: int
    normalize: NormalizeRequest
    reduce: ReduceRequest
    reduce_by_key: ReduceByKeyRequest
    similarity: SimilarityRequest
    def __init__(self, id: _Optional[int] = ..., normalize: _Optional[_Union[NormalizeRequest, _Mapping]] = ..., reduce_by_key: _Optional[_Union[ReduceByKeyRequest, _Mapping]] = ..., arg_max: _Optional[_Union[ArgMaxRequest, _Mapping]] = ..., similarity: _Optional[_Union[SimilarityRequest, _Mapping]] = ..., reduce: _Optional[_Union[ReduceRequest, _Mapping]] = ..., max_reply_bytes: _Optional[int] = ...) -> None: ...

class StreamResponse(_message.Message):
    __slots__ = ["arg_max", "error", "id", "normalize", "reduce", "reduce_by_key", "similarity"]
    ARG_MAX_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    NORMALIZE_FIELD_NUMBER: _ClassVar[int]
    REDUCE_BY_KEY_FIELD_NUMBER: _ClassVar[int]
    REDUCE_FIELD_NUMBER: _ClassVar[int]
    SIMILARITY_FIELD_NUMBER: _ClassVar[int]
    arg_max: ArgMaxResponse
    error: CallError
    id: int
    normalize: NormalizeResponse
    reduce: ReduceResponse
    reduce_by_key: ReduceByKeyResponse
    similarity: SimilarityResponse
    def __init__(self, id: _Optional[int] = ..., normalize: _Optional[_Union[NormalizeResponse, _Mapping]] = ..., reduce_by_key: _Optional[_Union[ReduceByKeyResponse, _Mapping]] = ..., arg_max: _Optional[_Union[ArgMaxResponse, _Mapping]] = ..., similarity: _Optional[_Union[SimilarityResponse, _Mapping]] = ..., reduce: _Optional[_Union[ReduceResponse, _Mapping]] = ..., error: _Optional[_Union[CallError, _Mapping]] = ...) -> None: ...

class Norm(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class Op(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class Metric(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class Pairs(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class Linkage(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
