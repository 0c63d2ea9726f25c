"""Keys of any type make the groups that pandas makes."""

import datetime
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

VALUES = [1, 10, 100, 1000, 10000]
DAYS = pd.to_datetime(["2026-03-02", "2026-03-01", "2026-03-02", None, "2025-12-31"])
KEYS = {
    "text": pd.Series(["fig", "Fig", "fig", None, "nan"]),
    "bytes": pd.Series([b"a\0", b"a", b"a\0", None, b""]),
    "floats": pd.Series([0.0, 2.5, -0.0, np.nan, -np.inf]),
    "booleans": pd.Series([True, False, True, True, False]),
    "booleans with a gap": pd.Series([True, False, True, None, False], dtype="boolean"),
    "integers with a gap": pd.Series([2**53 + 1, 2**53, 2**53 + 1, None, 0], dtype="Int64"),
    "hashes": pd.Series([2**64 - 1, 2**63, 2**64 - 1, 1, 0], dtype="uint64"),
    "times": pd.Series(DAYS),
    "times in a zone": pd.Series(DAYS.tz_localize("Asia/Tokyo")),
    "dates": pd.Series([*DAYS[:3].date, None, datetime.date(1, 1, 1)]),
    "durations": pd.Series(DAYS - DAYS[1]),
    "decimals": pd.Series([Decimal("1.10"), Decimal(2), Decimal("1.1"), None, Decimal(0)]),
}
NOT_IN_ARROW = {
    "months": pd.Series(DAYS.to_period("M")),
    "bins": pd.Series(pd.cut([15, 2, 12, 99, 25], [0, 10, 20, 30])),
    "categories": pd.Series(pd.Categorical([*"SLS", None, "M"], [*"SML"])),
    "integer categories": pd.Series(pd.Categorical([1, 3, 1, 2, 2], [3, 2, 1])),
    "mixed": pd.Series(["7", 7, 7.0, None, 2.5]),
    "huge": pd.Series([2**70, 1, 2**70, 2**70 + 1, -1]),
    "tuples": pd.Series([("b", 1), ("a", 2), ("b", 1), ("a", 1), ("a", 2)]),
    "uuids": pd.Series([uuid.UUID(int=i) for i in (3, 1, 3, 2, 1)]),
    "all missing": pd.Series([None] * 5),
}
FORMS = {
    "pandas": lambda keys: keys,
    "frame": pd.Series.to_frame,
    "list": pd.Series.tolist,
    "objects": lambda keys: keys.to_numpy(object),
    "arrow": lambda keys: pa.chunked_array([pa.array(keys)[:2], pa.array(keys)[2:]]),
    "polars": lambda keys: pl.from_arrow(pa.array(keys)),
}


def pairs(keys, totals):
    return [(None if pd.isna(key) else key, total) for key, total in zip(keys, totals, strict=True)]


def check(client, given, keys):
    expected = pd.Series(VALUES).groupby(keys, dropna=False, observed=True).sum()
    groups = client.reduce_by_key(VALUES, given)
    assert pairs(groups.keys, groups.values) == pairs(expected.index, expected)
    if given is keys:
        pd.testing.assert_series_equal(
            groups.to_pandas(), expected, check_index_type=keys.count() > 0
        )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", KEYS)
def test_keys_in_every_form(client, kind, form):
    check(client, FORMS[form](KEYS[kind]), KEYS[kind])


@pytest.mark.parametrize("kind", NOT_IN_ARROW)
def test_keys_that_only_python_and_pandas_have(client, kind):
    keys = NOT_IN_ARROW[kind]
    check(client, keys, keys)
    if keys.dtype != "category":
        check(client, keys.tolist(), keys)


def test_categories_keep_a_set_order_only(client):
    sizes = [*"SLSMM"]
    assert client.reduce_by_key(
        VALUES, pl.Series(sizes, dtype=pl.Enum([*"SML"]))
    ).keys.tolist() == [*"SML"]
    assert client.reduce_by_key(VALUES, pl.Series(sizes, dtype=pl.Categorical)).keys.tolist() == [
        *"LMS"
    ]


def test_keys_that_cannot_be_compared_still_group(client):
    day = datetime.date(2026, 3, 1)
    groups = client.reduce_by_key(VALUES, ["a", day, 3, float("nan"), day])
    assert pairs(groups.keys, groups.values) == [(3, 100), (day, 10010), ("a", 1), (None, 1000)]


def test_missing_parts_of_tuples_are_equal(client):
    keys = [("a", float("nan")), ("b", 1), ("a", float("nan")), ("a", None), ("a", 2)]
    groups = client.reduce_by_key(VALUES, keys)
    assert groups.keys.tolist() == [("a", 2), ("a", None), ("b", 1)]
    assert groups.values.tolist() == [10000, 1101, 10]


def test_runs_and_masked_keys(client):
    runs = client.reduce_by_key(VALUES, run_keys=np.ma.masked_equal([5, 5, 0, 0, 5], 0))
    assert pairs(runs.keys, runs.values) == [(5, 11), (None, 1100), (5, 10000)]


def test_group_numbers(client):
    assert client.reduce_by_key([1, 2], [True, True], num_groups=2).values.tolist() == [0, 3]
    with pytest.raises(ValueError, match="keys has a missing key"):
        client.reduce_by_key([1, 2], [1, None], num_groups=2)


def test_no_rows(client):
    for keys in ([], pd.Series([], dtype=str), pa.chunked_array([], pa.string())):
        assert len(client.reduce_by_key([], keys).keys) == 0
