"""Lists of operators, several key columns and broadcast weights, against pandas and NumPy."""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas.testing import assert_frame_equal, assert_series_equal

RNG = np.random.default_rng(5)
SALES = pd.DataFrame(
    {
        "shop": RNG.choice(np.array(["north", "south", None]), 400),
        "year": RNG.integers(2024, 2027, 400),
        "day": pd.to_datetime(RNG.choice(["2026-03-01", "2026-03-02"], 400)),
        "amount": np.where(RNG.random(400) < 0.1, np.nan, RNG.normal(size=400)),
        "units": RNG.integers(0, 9, 400).astype(float),
    }
)
KEYS = ["shop", "year", "day"]
IN_PANDAS = {op: op for op in ["sum", "mean", "min", "max", "std", "count", "median"]} | {
    "product": "prod",
    "variance": "var",
    "argmax": "idxmax",
    "argmin": "idxmin",
}
IN_NUMPY = {"std": np.std, "argmax": np.argmax, "argmin": np.argmin, "median": np.median}


@pytest.mark.parametrize("keys", ["shop", "year", KEYS], ids=str)
@pytest.mark.parametrize("values", ["amount", ["units", "amount"]], ids=str)
def test_groups_match_pandas(client, keys, values):
    grouped = SALES.groupby(keys, dropna=False)[values]
    aggregate = partial(client.reduce_by_key, SALES[values], SALES[keys], skip_nan=True)
    result = aggregate(list(IN_PANDAS), ddof=1)
    assert result.values is None
    assert list(result.aggregates) == list(IN_PANDAS)
    ours = result.to_pandas().rename(columns=IN_PANDAS)
    assert_frame_equal(ours, grouped.agg(list(IN_PANDAS.values())), rtol=1e-12)

    for op in IN_PANDAS:
        alone = aggregate(op, ddof=int(op in ("variance", "std")))
        assert alone.aggregates is None
        assert_array_equal(alone.values, result.aggregates[op], strict=True)
        same = assert_series_equal if values == "amount" else assert_frame_equal
        same(alone.to_pandas(), grouped.agg(IN_PANDAS[op]), rtol=1e-12)


@pytest.mark.parametrize("values", ["units", ["units", "amount"]], ids=str)
def test_quantiles_of_groups(client, values):
    grouped = SALES.groupby("year")[values]
    ask = {"keys": SALES["year"], "op": "quantile", "skip_nan": True}
    quartiles = client.reduce_by_key(SALES[values], quantiles=[0.25, 0.75], **ask).to_pandas()
    assert_frame_equal(quartiles, grouped.describe().filter(regex="[27]5%"))
    assert_allclose(
        client.reduce_by_key(SALES[values], quantiles=0.9, **ask).values, grouped.quantile(0.9)
    )


@pytest.mark.parametrize("axis", [0, 1, -1, None])
@pytest.mark.parametrize("quantiles", [0.3, [1, 0, 0.3]], ids=str)
def test_reduce_matches_numpy(client, connect, rng, axis, quantiles):
    x = rng.normal(size=(4, 6, 5))
    ops = [*IN_NUMPY, "quantile"]
    found = connect(client.address).reduce(x, ops, axis=axis, quantiles=quantiles).aggregates
    for op, reference in IN_NUMPY.items():
        assert_allclose(found[op], np.atleast_1d(reference(x, axis)), strict=True)
    expected = np.atleast_1d(np.quantile(x, quantiles, axis))
    expected = np.moveaxis(expected, 0, -1) if np.ndim(quantiles) else expected
    assert_allclose(found["quantile"], expected, strict=True)


def test_reduce_keeps_the_labels_of_a_frame(client, rng):
    frame = pd.DataFrame(rng.normal(size=(3, 2)), index=[*"abc"], columns=[2025, 2026])
    assert_series_equal(client.reduce(frame).to_pandas(), frame.sum(axis=1))
    both = client.reduce(frame, ["min", "median"], axis=0).to_pandas()
    assert_frame_equal(both, frame.agg(["min", "median"]).T)
    with pytest.raises(ValueError, match="two dimensions"):
        client.reduce(np.ones((2, 2, 2, 2))).to_pandas()


@pytest.mark.parametrize(
    "form",
    [
        lambda keys: dict(keys.items()),
        lambda keys: [keys[name][::-1] for name in keys],
        lambda keys: pa.Table.from_pandas(keys),
        lambda keys: pl.from_arrow(pa.Table.from_pandas(keys)),
    ],
)
def test_forms_of_key_columns(client, form):
    expected = SALES.groupby(KEYS, dropna=False)["units"].sum()
    groups = client.reduce_by_key(SALES["units"], form(SALES[KEYS]))
    assert groups.keys.dtype.names == tuple(KEYS)
    assert_array_equal(groups.keys["year"], expected.index.get_level_values("year"))
    assert_series_equal(groups.to_pandas(), expected)


def test_key_columns_that_are_unnamed_or_resident(client):
    a, b = np.array([1, 0, 1, 1]), np.array([5, 7, 5, -2])
    for keys in (np.c_[a, b], [a, b], (client.put("a", a), b), {"a": "a", "b": b.tolist()}):
        groups = client.reduce_by_key([1, 10, 100, 1000], keys)
        assert groups.keys.tolist() == [(0, 7), (1, -2), (1, 5)]
        assert groups.values.tolist() == [10, 1000, 101]


def test_aggregates_can_be_stored_and_streamed(client):
    with client.stream() as stream:
        stored = stream.reduce_by_key([1, 5, 2], [*"aba"], ["sum", "max"], store={"max": "most"})
    assert stored.result().aggregates["sum"].tolist() == [3, 5]
    assert client.get(stored.result().aggregates["max"]).tolist() == [2, 5]


@pytest.mark.parametrize(
    ("shape", "meant"),
    [((4, 6), (4, 6, 1)), ((6,), (6, 1)), ((4, 6, 1),) * 2, ((4, 1, 5),) * 2, ((5,),) * 2],
    ids=str,
)
def test_weights_broadcast(client, rng, shape, meant):
    tokens, weights = rng.normal(size=(4, 6, 5)), rng.random(shape)
    full = np.broadcast_to(weights.reshape(meant), tokens.shape)
    pooled = client.reduce(tokens, "mean", axis=1, weights=weights).values
    assert_allclose(pooled, np.average(tokens, 1, full))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"op": []}, "at least one"),
        ({"op": ["sum", "Sum"]}, "each once"),
        ({"op": ["sum", "mode"]}, "op is 'mode'"),
        ({"op": "quantile"}, "go together"),
        ({"quantiles": [0.5]}, "go together"),
        ({"op": "quantile", "quantiles": [50]}, "quantiles"),
        ({"keys": [[0, 1], [0, 1]]}, "rows or columns"),
        ({"keys": np.eye(2, dtype=int), "num_groups": 2}, "num_groups take one"),
        ({"keys": {}}, "no columns"),
    ],
)
def test_unclear_requests_are_refused(client, options, message):
    with pytest.raises(ValueError, match=message):
        client.reduce_by_key([1, 2], **{"keys": [0, 1]} | options)
