"""Plain arguments as the fields of a request. Enums are lower-case strings."""

from datetime import timedelta
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from vecreduce.v1 import reduction_pb2 as pb

M = TypeVar("M", bound=Message)

_WANTED = {
    FieldDescriptor.CPPTYPE_BOOL: "True or False",
    FieldDescriptor.CPPTYPE_DOUBLE: "a number",
    FieldDescriptor.CPPTYPE_INT32: "an integer",
    FieldDescriptor.CPPTYPE_INT64: "an integer",
    FieldDescriptor.CPPTYPE_STRING: "a string",
}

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


def filled(message: M, **arguments: object) -> M:
    """Sets the fields whose arguments are not None. Protobuf's own errors would not name them."""
    for name, value in arguments.items():
        if value is None:
            continue
        try:
            setattr(message, name, value)
        except (TypeError, UnicodeError):
            wanted = _WANTED[message.DESCRIPTOR.fields_by_name[name].cpp_type]
            raise TypeError(f"{name} is {value!r:.60}; it must be {wanted}") from None
        except (ValueError, OverflowError):
            raise ValueError(f"{name} is {value!r:.60}, which is out of range") from None
    return message


def seconds_in(field: str, span: float | timedelta) -> float:
    try:
        return span.total_seconds() if isinstance(span, timedelta) else float(span)
    except (TypeError, ValueError):
        raise TypeError(f"{field} is {span!r:.60}; it must be a number of seconds") from None
