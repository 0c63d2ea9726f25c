"""Whatever holds the numbers, the server sees the same ones."""

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_array_equal

X = np.arange(12).reshape(3, 4)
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
        pd.Series(list(X)),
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
        ([1, None], "real numbers"),
        ([1j], "real numbers"),
        (np.array([2**63], np.uint64), "9223372036854775808, which int64 cannot hold"),
        (np.ma.masked_array([1.0, 2.0], [0, 1]), "masked"),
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
