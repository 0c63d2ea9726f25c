"""Dates and times as people, spreadsheets and programs write them."""

import calendar
import contextlib
import datetime
import re

import pyarrow as pa
import pyarrow.compute as pc

from vecreduce.cli.cells import CellError
from vecreduce.cli.console import quoted
from vecreduce.cli.frame import Cells

_MONTHS = {
    name.lower(): number
    for names in (calendar.month_name, calendar.month_abbr)
    for number, name in enumerate(names)
    if name
} | {"sept": 9}
_MONTH = "|".join(_MONTHS)
_DATES = (
    r"(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d\d?)(?P=mark)(?P<day>\d\d?)",
    r"(?P<day>\d\d?)(?P<dots>\.) ?(?P<month>\d\d?)\. ?(?P<year>\d{4})",
    r"(?P<first>\d\d?)(?P<mark>[-/])(?P<second>\d\d?)(?P=mark)(?P<year>\d{4}|\d\d)",
    rf"(?P<day>\d\d?)[-. ]+(?P<month>{_MONTH})[-., ]+(?P<year>\d{{4}}|\d\d)",
    rf"(?P<month>{_MONTH})\.? (?P<day>\d\d?),? (?P<year>\d{{4}})",
)
_CLOCK = (
    r"((T|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(:(?P<seconds>\d\d)([.,](?P<fraction>\d+))?)?"
    r" ?(?P<half>[ap]m)? ?(Z|UTC|(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?"
)
_PATTERNS = [re.compile(date + _CLOCK, re.IGNORECASE) for date in _DATES]


def looks_like_time(cell: str) -> bool:
    return _parts(cell) is not None


def read_times(cells: Cells, order: str | None) -> Cells:
    """Timestamps in UTC, which is also the zone of those that name none. Nulls stay.

    `order` is "dmy" or "mdy" for the likes of 01/02/2024, or None if the cells must show it.
    """
    for zone in (None, "UTC"):
        with contextlib.suppress(pa.ArrowInvalid):  # ISO 8601 throughout, which Arrow reads fast
            return cells.cast(pa.timestamp("us", zone))
    encoded = cells.dictionary_encode()
    texts = encoded.dictionary.to_pylist()
    parts = [_parts(text) for text in texts]
    for found in parts if order == "mdy" else ():  # dots put the day first only by custom
        if found and "dots" in found:
            found["day"], found["month"] = found["month"], found["day"]
    order = order or _find_order(parts)
    times = []
    for text, found in zip(texts, parts, strict=True):
        try:
            times.append(_time(found, order))
        except (ValueError, OverflowError) as error:
            raise CellError(pc.index(cells, text).as_py(), f"{quoted(text)} {error}") from None
    return pa.array(times, pa.timestamp("us", "UTC")).take(encoded.indices)


def _parts(cell: str) -> dict[str, str] | None:
    match = next(filter(None, (pattern.fullmatch(cell.strip()) for pattern in _PATTERNS)), None)
    return match and {name: part.lower() for name, part in match.groupdict().items() if part}


def _find_order(parts: list[dict[str, str] | None]) -> str | None:
    """That of the first date that can be read only one way."""
    for found in parts:
        if not found or "first" not in found:
            continue
        if int(found["second"]) > 12:
            return "mdy"
        if int(found["first"]) > 12 and int(found["year"]) > 31:  # 24-01-31 may start with its year
            return "dmy"
    return None


def _time(parts: dict[str, str] | None, order: str | None) -> datetime.datetime:
    if parts is None:
        raise ValueError("is not a date such as 2024-01-31 or 2024-01-31 09:30")
    if "first" in parts:
        pair = parts["first"], parts["second"]
        if order is None and int(pair[0]) != int(pair[1]):
            raise ValueError("reads in several ways; pass --dates dmy or mdy, or write 2024-01-31")
        day, month = pair if order == "dmy" else pair[::-1]
    else:
        day, month = parts["day"], parts["month"]
    year, hour, minute, second, hours, minutes = (
        int(parts.get(name, 0))
        for name in ("year", "hour", "minute", "seconds", "hours", "minutes")
    )
    if len(parts["year"]) == 2:
        year += 2000 if year < 69 else 1900  # as POSIX has it
    if "half" in parts:
        hour = hour % 12 + 12 * (parts["half"] == "pm")
    offset = datetime.timedelta(hours=hours, minutes=minutes)
    microsecond = int(parts.get("fraction", "")[:6].ljust(6, "0"))
    try:
        zone = datetime.timezone(-offset if parts.get("sign") == "-" else offset)
        date = year, _MONTHS.get(month) or int(month), int(day)
        return datetime.datetime(*date, hour, minute, second, microsecond, zone)
    except ValueError as error:
        raise ValueError(f"is not a date: {error}") from None
