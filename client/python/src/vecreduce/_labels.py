"""Lines up inputs by the labels of their rows and columns, as pandas does."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from vecreduce._errors import listed
from vecreduce._inputs import Labels, Local
from vecreduce._tensors import Column, Operand, Resident

_MAX_NUMBERED_COLUMNS = 100_000


class Match(NamedTuple):
    """An axis of one input, which runs along an axis of another."""

    field: str
    axis: int
    lead: str
    lead_axis: int
    # Whether `field` may have more labels than `lead`, as the keys of a frame that was filtered do.
    spare: bool = True
    # Whether `field`, a vector, runs along the columns of `lead` instead if it has their names.
    turns: bool = False


def labels_along(operand: Operand, axis: int) -> Labels | None:
    if isinstance(operand, Column):
        return None
    if isinstance(operand, Resident):
        return operand.columns if axis in (1, -1) else None
    axis += operand.array.ndim if axis < 0 else 0
    return operand.labels[axis] if 0 <= axis < len(operand.labels) else None


def is_numbered(labels: Labels) -> bool:
    """Whether these are the labels that pandas gives where there are none."""
    return all(str(label) == str(place) for place, label in enumerate(labels))


def column_names(labels: Labels | None) -> list[str]:
    """What a tensor keeps of them. Default labels count too, unless too many for the server."""
    if labels is None or (len(labels) > _MAX_NUMBERED_COLUMNS and is_numbered(labels)):
        return []
    return list(map(str, labels))


def depends_on_server(tensors: Mapping[str, Operand], matches: Iterable[Match]) -> bool:
    """Whether `align` needs the column names that some resident tensor has now."""
    for match in matches:
        if match.field not in tensors or match.lead not in tensors:
            continue
        lead = tensors[match.lead]
        if match.turns and isinstance(lead, Resident):
            if labels_along(tensors[match.field], 0) is not None:
                return True
            continue
        sides = (tensors[match.field], match.axis), (lead, match.lead_axis)
        for (one, axis), (other, other_axis) in (sides, sides[::-1]):
            if isinstance(one, Resident) and axis in (1, -1):
                undescribed = isinstance(other, Resident) and other.persistent is None
                if labels_along(other, other_axis) is not None or (undescribed and other_axis):
                    return True
    return False


def align(tensors: Mapping[str, Operand], matches: Iterable[Match]) -> dict[str, Operand]:
    """`tensors`, with each matched axis in the order of its lead where both have labels."""
    aligned = dict(tensors)
    for match in matches:
        if match.field not in aligned or match.lead not in aligned:
            continue
        if isinstance(aligned[match.field], Resident) and not match.spare:
            match = Match(match.lead, match.lead_axis, match.field, match.axis, spare=False)
        operand = aligned[match.field]
        have = labels_along(operand, match.axis)
        if match.turns and isinstance(operand, Local) and _names_columns(have, aligned[match.lead]):
            operand = aligned[match.field] = Local(operand.array[np.newaxis], (None, have))
            match = Match(match.field, 1, match.lead, 1)
        wanted = labels_along(aligned[match.lead], match.lead_axis)
        if (order := find_order(have, wanted, match)) is None:
            continue
        if not isinstance(operand, Local):
            raise ValueError(
                f"{match.field} and {match.lead} have their columns in different orders, "
                f"and {match.field} is on the server, where it cannot be reordered"
            )
        labels = list(operand.labels)
        labels[match.axis % operand.array.ndim] = wanted
        aligned[match.field] = Local(operand.array.take(order, match.axis), labels, operand.boolean)
    return aligned


def _names_columns(labels: Labels | None, lead: Operand) -> bool:
    """Whether these are the names of the columns of `lead`, and not those of its rows too."""

    def are(others: Labels | None) -> bool:
        if labels is None or others is None or len(labels) != len(others):
            return False
        return set(map(str, labels)) == set(map(str, others))

    columns = labels_along(lead, 1)
    return are(columns) and not is_numbered(columns) and not are(labels_along(lead, 0))


def find_order(have: Labels | None, wanted: Labels | None, match: Match) -> list[int] | None:
    """Where each of `wanted` is in `have`, or None if the two go by position."""
    if have is None or wanted is None:
        return None
    ours: list[Any]
    if columns := isinstance(have, tuple) or isinstance(wanted, tuple):
        ours, theirs = list(map(str, have)), list(map(str, wanted))
    elif have.equals(wanted):
        return None
    else:
        ours, theirs = have.tolist(), wanted.tolist()
    if ours == theirs:
        return None
    places, needed = {label: place for place, label in enumerate(ours)}, set(theirs)
    if needed.isdisjoint(places) and (is_numbered(ours) or is_numbered(theirs)):
        return None
    if lacking := [label for label in theirs if label not in places]:
        cause = f"{match.field} lacks {listed(lacking)}"
    elif not match.spare and (extra := [label for label in ours if label not in needed]):
        cause = f"{match.lead} lacks {listed(extra)}"
    elif len(places) < len(ours) or (not match.spare and len(needed) < len(theirs)):
        cause = "some are repeated"
    else:
        return [places[label] for label in theirs]
    raise ValueError(
        f"{match.field} and {match.lead} cannot be matched by their "
        f"{'column names' if columns else 'index labels'}: {cause}. "
        "To match them by position, pass an array, such as .to_numpy() gives"
    )
