"""Whatever holds the numbers, the server sees the same ones."""

from decimal import Decimal

import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

X = np.arange(12).reshape(3, 4)
COLUMNS = dict(zip("abcd", X.T, strict=True))
BIG = 2**53 + 1
NAN = np.nan
TYPES = "f2 f4 f8 g i1 i2 i4 i8 u1 u2 u4 u8 >f4 >i8 >u2"


@pytest.mark.parametrize(
    "given",
    [
        *[X.astype(dtype) for dtype in TYPES.split()],
        X.astype(ml_dtypes.bfloat16),
        np.asfortranarray(X),
        np.asfortranarray(X.astype(ml_dtypes.bfloat16)),
        np.repeat(X, 2, axis=1)[:, ::2],
        X[::-1].copy()[::-1],
        X.tolist(),
        list(X),
        np.ma.masked_array(X),
        pd.DataFrame(X),
        pd.DataFrame(X).astype("Int64"),
        pd.DataFrame(X).astype({0: "Float32"}),
        pd.DataFrame(X).astype({0: "category", 1: "int8[pyarrow]", 2: "Sparse[int]", 3: object}),
        pd.Series(list(X)),
        pd.Series(X.tolist()).to_numpy(),
        pd.Series(X.tolist(), dtype=pd.ArrowDtype(pa.list_(pa.int32()))),
        pd.DataFrame({"embedding": list(X)}),
        [pd.Series(X[0]), pd.Series(X[1])[::-1], pd.Series(X[2])],
        X.astype(object),
        COLUMNS,
        pd.DataFrame(COLUMNS).to_dict("records"),
        pd.DataFrame(COLUMNS).to_records(index=False),
        pa.table(COLUMNS),
        pa.record_batch(COLUMNS),
        pa.Table.from_pandas(pd.DataFrame(COLUMNS, index=[7, 3, 5])),
        pa.array([[9] * 4, *X.tolist()])[1:],
        pa.array([[9] * 4, *X.tolist()], pa.list_(pa.float32(), 4))[1:],
        pa.chunked_array([X[:1].tolist(), X[1:].tolist()], pa.large_list(pa.uint16())),
        pa.FixedShapeTensorArray.from_numpy_ndarray(X),
        pl.DataFrame(COLUMNS),
        pl.DataFrame(COLUMNS).to_struct(),
        pl.Series(X.tolist()),
        pl.Series(X.astype(np.float32)),
        pl.DataFrame({"embedding": X}),
    ],
)
def test_forms_of_one_matrix(client, given):
    assert_array_equal(client.get(client.put("x", given)), X)
    assert_array_equal(client.reduce(given).values, [6, 22, 38])


def test_booleans_scalars_and_missing_values(client):
    assert client.reduce([True, False, True]).values == [2]
    assert client.reduce(2.5).values == [2.5]
    assert client.reduce(pd.Series([1, None, 3], dtype="Int64"), skip_nan=True).values == [4]
    mixed = pd.DataFrame({"n": [2**60 + 1], "flag": [True]})
    assert client.reduce(mixed).values == [2**60 + 2]
    assert client.normalize(np.zeros((0, 5))).normalized.shape == (0, 5)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([1, None], [1, NAN]),
        ([0.5, pd.NA], [0.5, NAN]),
        ([[1, 2], None, [3, None]], [[1, 2], [NAN, NAN], [3, NAN]]),
        (np.ma.masked_array([1, 2], [0, 1]), [1, NAN]),
        (list(np.ma.masked_array([[1, 2]], [[0, 1]])), [[1, NAN]]),
        (pd.Series([True, None], dtype="boolean"), [1, NAN]),
        (pd.Series([np.ones(2), None]), [[1, 1], [NAN, NAN]]),
        (pd.DataFrame({"a": pd.array([1, None]), "b": [0.5, 2]}), [[1, 0.5], [NAN, 2]]),
        (pa.array([None, [1, 2]], pa.list_(pa.int8(), 2)), [[NAN, NAN], [1, 2]]),
        (pl.Series([2**60, None]), [2**60, NAN]),
        ([Decimal("0.07"), None], [0.07, NAN]),
    ],
)
def test_missing_numbers_are_nan(client, given, expected):
    assert_array_equal(client.get(client.put("x", given)), np.array(expected), strict=True)


@pytest.mark.parametrize(
    "given",
    [
        [BIG, 1],
        np.array([BIG, 1], object),
        pd.Series([BIG, 1], dtype="UInt64"),
        pd.DataFrame({"a": np.array([BIG], np.uint64), "b": [1]}),
        pl.DataFrame({"a": [BIG], "b": [True]}),
        [Decimal(BIG), Decimal(1)],
    ],
)
def test_large_integers_stay_exact(client, given):
    assert client.get(client.put("x", given)).ravel().tolist() == [BIG, 1]


@pytest.mark.parametrize(
    "mask",
    [
        [True, None, False],
        [1.0, NAN, 0.0],
        pd.Series([True, None, False], dtype="boolean"),
        pd.Series([True, NAN, False]),
        pl.Series([True, None, False]),
    ],
)
def test_a_row_whose_mask_is_missing_does_not_match(client, mask):
    found = client.similarity([1.0, 0.0], [[1.0, 1.0], [1.0, 0.0], [0.0, 1.0]], top_k=2, mask=mask)
    assert found.indices.tolist() == [0, -1]


def test_a_mask_that_picks_rows_must_fit_the_tensor_as_it_is_now(client, connect):
    client = connect(client.address)
    old = client.put("x", X[:2])
    client.put(old, X[2:], append=True)
    assert_array_equal(client.get(old.take(pl.Series([None, False, True]))), X[2:])
    for misuse in (
        lambda mask: client.get(old.take(mask)),
        lambda mask: client.get("x", take=mask),
        lambda mask: client.reduce(old.take(mask)),
        lambda mask: client.put("y", old.take(mask)),
        lambda mask: client.put("x", X[:1], at_rows=mask),
    ):
        with pytest.raises(ValueError, match="mask has 2 elements, but 'x' has 3 rows"):
            misuse([False, True])
        with pytest.raises(ValueError, match=r"mask has shape \(3, 4\)"):
            misuse(X > 10)
        for resident in (client.put("mask", [False, False, True]), "mask"):
            with pytest.raises(TypeError, match="resident mask"):
                misuse(resident)
    assert_array_equal(client.get("x"), X)


def test_missing_values_that_would_not_show_are_refused(client):
    with pytest.raises(ValueError, match=r"labels\[1\] is missing"):
        client.score_features(X, [[0]], [[1]], labels=[True, None, False])
    with pytest.raises(ValueError, match=r"candidates\[0\] is missing"):
        client.similarity(X, X, candidates=pa.array([None, 1]))


def test_torch_tensors(client):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, dtype=torch.float32, requires_grad=True)
    assert_array_equal(client.reduce(x.T, axis=0).values, [6, 22, 38])
    stored = client.put("x", x.bfloat16())
    assert stored.dtype == "bfloat16"
    assert_array_equal(client.get(stored), X)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([[1, 2], [3]], "different lengths"),
        (["1", "2"], "real numbers"),
        (pd.Series([[1, 2], [3]]), "different lengths"),
        (pl.Series([[1, 2], [3]]), "different lengths"),
        (pd.Series(["1", "2"]), "real numbers"),
        (pd.Series([1, "2"]), "real numbers"),
        ([2**64], "int64 cannot hold"),
        ([BIG, 0.5], f"{BIG}, which would be rounded"),
        ([[1, -1], [2**63 + 1, 1]], "would be rounded"),
        ([BIG, None], "would be rounded"),
        ([pl.Series([BIG, None])], "would be rounded"),
        ({1, 2}, "is a set"),
        (pd.Series([BIG, None], dtype="Int64"), "would be rounded"),
        (pa.array([2**63 - 1, None]), "would be rounded"),
        (pd.DataFrame({"n": [BIG], "x": [0.5]}), "column 'n' .* would be rounded"),
        (pl.DataFrame({"n": [BIG], "x": [0.5]}), "column 'n' .* would be rounded"),
        (pd.DataFrame({"year": [2026], "embedding": [[0.5, 1]]}), "'embedding', beside .*'year'"),
        (pa.table({"year": [2026], "embedding": [[0.5, 1]]}), "'embedding', beside .*'year'"),
        (pd.DataFrame({"day": pd.to_datetime(["2026-03-01"]), "x": [1]}), "column 'day'"),
        (pd.DataFrame({"month": pd.period_range("2026-03", periods=1, freq="M")}), "'month'"),
        (pl.DataFrame({"name": ["1"], "x": [1]}), "column 'name'"),
        ([1j], "real numbers"),
        (np.array([2**63], np.uint64), "9223372036854775808, which int64 cannot hold"),
        (scipy.sparse.csr_array(X), "toarray"),
        (pd.DataFrame({"name": ["1"], "x": [1]}), "column 'name'"),
    ],
)
def test_what_would_be_misread_is_refused(client, given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        client.reduce(given)


def test_put_rounds_to_bfloat16_like_ml_dtypes(client, rng):
    ties = [1 + 2**-8, 1 + 3 * 2**-8]
    x = np.array([*rng.normal(size=1000), *ties, np.nan, -np.inf, 1e-40], np.float32)
    stored = client.put("x", x, dtype="bfloat16")
    assert_array_equal(client.get(stored), x.astype(ml_dtypes.bfloat16).astype(np.float32))
