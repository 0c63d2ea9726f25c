"""The API's enums as lower-case strings."""

from typing import Any

from vecreduce.v1 import reduction_pb2 as pb

_ENUMS = {
    field: {name.split("_", 1)[1].lower(): number for name, number in enum.items() if number}
    for field, enum in dict[str, Any](
        norm=pb.Norm, op=pb.Op, metric=pb.Metric, pairs=pb.Pairs, linkage=pb.Linkage
    ).items()
}


def enum_number(field: str, name: str) -> Any:
    if (number := _ENUMS[field].get(str(name).lower())) is None:
        raise ValueError(f"{field} is {name!r:.60}; choose one of {', '.join(_ENUMS[field])}")
    return number
