"""Each RPC's method against NumPy or SciPy."""

import inspect
import pickle

import grpc
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster import hierarchy
from scipy.spatial.distance import cdist, pdist

import vecreduce


@pytest.mark.parametrize(("norm", "order"), [("l2", 2), ("l1", 1), ("max", np.inf)])
@pytest.mark.parametrize("axis", [-1, 0, 1])
def test_normalize(client, rng, norm, order, axis):
    x = rng.normal(size=(3, 4, 5))
    norms = np.linalg.norm(x, order, axis, keepdims=True)
    result = client.normalize(x, norm, axis=axis)
    assert_allclose(result.normalized, x / norms)
    assert_allclose(result.norms, norms.squeeze(axis))


def test_results_are_ordinary_writable_arrays(client):
    normalized = client.normalize([3.0, 4.0]).normalized
    normalized *= 10
    assert type(normalized) is np.ndarray
    assert_allclose(normalized, [6, 8])


def test_normalize_ragged_and_weighted(client):
    result = client.normalize([3, 2, 5], offsets=[0, 2, 2, 3], weights=[1, 2, 1], norms_only=True)
    assert result.normalized is None
    assert_array_equal(result.norms, [5, 0, 5])


@pytest.mark.parametrize(
    "op", ["sum", "mean", "min", "max", "product", "count_nonzero", "variance"]
)
@pytest.mark.parametrize("axis", [-1, 0, None])
def test_reduce(client, rng, op, axis):
    x = rng.normal(size=(4, 6))
    reference = getattr(np, {"product": "prod", "variance": "var"}.get(op, op))
    assert_allclose(client.reduce(x, op, axis=axis).values, reference(x, axis=axis))


def test_reduce_skips_nan_with_ddof(client):
    assert client.reduce([1, np.nan, 3], "variance", skip_nan=True, ddof=1).values == [2]


@pytest.mark.parametrize(
    ("groups", "values", "keys"),
    [
        ({"keys": [2, 0, 2, 2]}, [2, 13], [0, 2]),
        ({"keys": [2, 0, 2, 2], "num_groups": 3}, [2, 0, 13], [0, 1, 2]),
        ({"run_keys": [2, 0, 2, 2]}, [1, 2, 12], [2, 0, 2]),
        ({"keys": ["b", "a", "b", "b"]}, [2, 13], ["a", "b"]),
        ({"keys": pd.Series(["b", "a", "b", "b"], dtype="category")}, [2, 13], ["a", "b"]),
        ({"run_keys": pd.Series(["b", "a", "b", "b"])}, [1, 2, 12], ["b", "a", "b"]),
        ({"offsets": [0, 1, 4]}, [1, 14], None),
        ({"group_size": 3, "weights": [1, 1, 2, 1]}, [11, 8], None),
    ],
)
def test_reduce_by_key(client, groups, values, keys):
    result = client.reduce_by_key([1, 2, 4, 8], **groups)
    assert_array_equal(result.values, values)
    assert_array_equal(result.keys, keys)
    assert result.counts.sum() == 4


def test_argmax(client, rng):
    x = rng.normal(size=(5, 9))
    assert_array_equal(client.argmax(x).indices, x.argmax(1))
    least = client.argmax(x, 3, axis=0, smallest=True)
    assert_array_equal(least.indices, x.argsort(0)[:3].T)
    assert_array_equal(least.values, np.sort(x, 0)[:3].T)


def test_similarity(client, rng):
    queries, corpus = rng.normal(size=(4, 8)), rng.normal(size=(30, 8))
    distances = cdist(queries, corpus)
    assert_allclose(client.similarity(queries, corpus).scores, 1 - cdist(queries, corpus, "cosine"))
    assert_allclose(
        client.similarity(corpus, None, "euclidean", pairs="condensed").scores, pdist(corpus)
    )

    mask = np.arange(30) % 2 == 0
    best = client.similarity(queries, corpus, "euclidean", top_k=3, mask=mask)
    assert_array_equal(best.indices, np.where(mask, distances, np.inf).argsort(1)[:, :3])

    near = client.similarity(queries, corpus, "euclidean", threshold=3.5)
    assert_array_equal(np.diff(near.offsets), (distances <= 3.5).sum(1))

    chosen = client.similarity(queries, corpus, "euclidean", candidates=[7, 2])
    assert_allclose(chosen.scores, distances[:, [7, 2]])
    assert client.similarity(queries, corpus, candidates=[]).scores.shape == (4, 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("linkage", "metric"),
    [
        *[(name, "cosine") for name in ("single", "complete", "average")],
        *[(name, "euclidean") for name in ("single", "complete", "average", "ward")],
    ],
)
def test_cluster_matches_scipy(client, rng, linkage, metric, dtype):
    x = rng.normal(size=(150, 12)).astype(dtype)
    expected = hierarchy.linkage(x.astype(np.float64), linkage, metric)
    result = client.cluster(x, linkage, metric, num_clusters=7)
    assert_array_equal(result.merges[:, [0, 1, 3]], expected[:, [0, 1, 3]])
    assert_allclose(result.merges[:, 2], expected[:, 2], rtol=2e-5)
    assert_array_equal(result.labels, pd.factorize(hierarchy.fcluster(expected, 7, "maxclust"))[0])


def test_score_features(client, rng):
    samples = rng.integers(0, 255, (50, 16), np.uint8)
    high, low = rng.integers(0, 16, (2, 20, 2))
    labels, weights = rng.random(50) < 0.5, rng.random(50)
    fires = samples[:, high].min(2) > samples[:, low].max(2)
    errors = client.score_features(samples, high, low, labels=labels, weights=weights).errors
    assert_allclose(errors, weights @ (fires != labels[:, None]))


def test_get_info(client):
    info = client.get_info()
    assert info.version == vecreduce.__version__
    assert info.limits["max_k"] == 65536


def test_an_integer_sum_that_does_not_fit_is_out_of_range(client):
    with pytest.raises(vecreduce.OutOfRangeError):
        client.reduce([2**62, 2**62])


def test_errors_carry_the_servers_message(client):
    with pytest.raises(vecreduce.InvalidArgumentError, match=r"weights.*3") as caught:
        client.normalize([1.0, 2.0], weights=[1.0, 2.0, 3.0])
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.code, str(copy)) == (grpc.StatusCode.INVALID_ARGUMENT, caught.value.message)
    with pytest.raises(vecreduce.NotFoundError, match="absent"):
        client.normalize("absent")
    with pytest.raises(vecreduce.ResourceExhaustedError, match="max_k"):
        client.argmax([1.0], 10**6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.reduce([1], "avg"), "op is 'avg'; choose one of sum, mean"),
        (lambda c: c.argmax([1], 0), "k is 0"),
        (lambda c: c.argmax([1], 2**31), "k is 2147483648, which is out of range"),
        (lambda c: c.similarity([1], top_k=2.5), "top_k is 2.5; it must be an integer"),
        (lambda c: c.similarity([1], threshold="0.9"), "threshold is '0.9'; it must be a number"),
        (lambda c: c.normalize([1], axis="rows"), "axis is 'rows'; it must be an integer"),
        (lambda c: c.reduce([1], skip_nan="no"), "skip_nan is 'no'; it must be True or False"),
        (lambda c: c.reduce_by_key([1], group_size=0.5), "group_size is 0.5; it must be an int"),
        (lambda c: c.cluster([[1]], num_clusters="2"), "num_clusters is '2'; it must be an int"),
        (lambda c: c.put("t", [1], persist="no"), "persist is 'no'; it must be True or False"),
        (lambda c: c.table("t").get(page_token="\ud800"), "page_token is .*must be a string"),
        (lambda c: c.put("t", [1], ttl="ten"), "ttl is 'ten'; it must be a number of seconds"),
        (lambda c: c.reduce([1], timeout=[3]), "timeout is .3.; it must be a number of seconds"),
        (lambda c: c.similarity(None, [[1]]), "queries is a NoneType"),
        (
            lambda c: c.similarity([[1], [2]], candidates=[[0, 1], [0]]),
            "pad the short ones with -1",
        ),
        (lambda c: c.similarity([[1], [2, 3]]), "give them all one length"),
        (lambda c: c.table("t").get(limit=1.5), "limit is 1.5; it must be an integer"),
        (lambda c: c.reduce([1], axis=None, offsets=[0, 1]), "offsets already"),
        (lambda c: c.reduce_by_key([1]), "exactly one of"),
        (lambda c: c.reduce_by_key([1], [0], group_size=1), "exactly one of"),
        (lambda c: c.reduce_by_key([1], ["a"], num_groups=2), "integer keys"),
        (lambda c: c.cluster([[1]], num_clusters=1, max_distance=1), "not both"),
        (lambda c: c.similarity([1], [[1]], candidates=[True]), "as mask"),
        (lambda c: c.normalize([1], store="unit"), "'normalized': 'unit'"),
    ],
)
def test_arguments_that_a_request_could_not_express_are_refused(client, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(client)


def test_methods_show_their_parameters_to_help(client):
    assert list(inspect.signature(client.normalize).parameters)[:2] == ["input", "norm"]
    assert "unit length" in vecreduce.AsyncClient.normalize.__doc__
    assert inspect.iscoroutinefunction(vecreduce.AsyncClient.normalize)
