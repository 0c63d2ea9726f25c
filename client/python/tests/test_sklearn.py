"""The transformer, by scikit-learn's own checks and beside its own transformer."""

import copy
import pickle

import numpy as np
import pytest

import vecreduce
from support import SERVER, Server

pytest.importorskip("sklearn")
from sklearn import neighbors
from sklearn.base import clone
from sklearn.cluster import DBSCAN
from sklearn.datasets import make_blobs
from sklearn.manifold import TSNE, trustworthiness
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator
from threadpoolctl import threadpool_limits

from vecreduce.sklearn import KNeighborsTransformer

BLOBS, _ = make_blobs(150, n_features=6, random_state=0)


def test_it_passes_check_estimator(client):
    results = check_estimator(KNeighborsTransformer(client=client), on_skip=None)
    assert len(results) > 40
    others = {each["check_name"] for each in results if each["status"] != "passed"}
    assert others <= {"check_array_api_input"}


def test_its_defaults_are_scikit_learns():
    ours = KNeighborsTransformer().get_params()
    assert ours.pop("client") is None
    assert ours.items() <= neighbors.KNeighborsTransformer().get_params().items()


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
@pytest.mark.parametrize("mode", ["distance", "connectivity"])
@pytest.mark.parametrize("metric", ["minkowski", "euclidean", "l2", "sqeuclidean", "cosine"])
def test_its_graph_is_scikit_learns(client, rng, metric, mode, dtype):
    fitted, others = np.split((rng.standard_normal((90, 8)) * 1000).astype(dtype), [70])
    ours = KNeighborsTransformer(mode=mode, metric=metric, client=client).fit(fitted)
    theirs = neighbors.KNeighborsTransformer(mode=mode, metric=metric).fit(fitted.astype(float))
    for samples in (fitted, others, others.astype(float), None):
        got, expected = ours.transform(samples), theirs.transform(samples)
        assert (type(got), got.shape) == (type(expected), expected.shape)
        np.testing.assert_array_equal(got.indptr, expected.indptr)
        np.testing.assert_array_equal(got.indices, expected.indices)
        tolerance = 1e-6 if metric == "cosine" else 1e-3  # for its distance of a row to itself
        np.testing.assert_allclose(got.data, expected.data, rtol=1e-6, atol=tolerance)
    assert list(ours.get_feature_names_out()) == list(theirs.get_feature_names_out())


def test_it_feeds_dbscan(client):
    graph = KNeighborsTransformer(n_neighbors=60, client=client)
    labels = make_pipeline(graph, DBSCAN(2.2, metric="precomputed")).fit_predict(BLOBS)
    np.testing.assert_array_equal(labels, DBSCAN(2.2).fit_predict(BLOBS))
    assert set(labels) == {-1, 0, 1, 2}


def test_it_feeds_t_sne(client):
    t_sne = TSNE(metric="precomputed", init="random", perplexity=10, max_iter=300, random_state=0)
    graph = KNeighborsTransformer(n_neighbors=31, client=client)
    with threadpool_limits(1):  # its threads spin, which is slow on a busy machine
        plane = make_pipeline(graph, t_sne).fit_transform(BLOBS)
    assert trustworthiness(BLOBS, plane) > 0.9


def test_samples_past_one_message_are_searched_and_leave_nothing_behind(small, rng):
    samples = rng.standard_normal((700, 32))
    ours = KNeighborsTransformer(client=small).fit(samples)
    expected = neighbors.KNeighborsTransformer().fit(samples)
    for queries in (samples, None):
        np.testing.assert_array_equal(ours.kneighbors(queries)[1], expected.kneighbors(queries)[1])
    assert small.list() == []


def test_copies_share_the_client_and_a_pickle_holds_no_token(tmp_path, monkeypatch):
    (tmp_path / "tokens").write_text("top-secret read\n")
    with Server(f"--token_file={tmp_path}/tokens") as server:
        client = vecreduce.Client(server.address, token="top-secret")
        fitted = KNeighborsTransformer(client=client).fit(BLOBS)
        for make in (clone, copy.copy, copy.deepcopy):
            assert make(fitted).client is client
        saved = pickle.dumps(fitted)
        assert b"top-secret" not in saved
        monkeypatch.setenv("VECREDUCE_TOKEN", "top-secret")
        assert (pickle.loads(saved).transform(BLOBS) != fitted.transform(BLOBS)).nnz == 0


def test_without_a_client_it_starts_a_server(monkeypatch):
    monkeypatch.setenv("VECREDUCE_SERVER", str(SERVER))
    fitted = pickle.loads(pickle.dumps(KNeighborsTransformer(n_neighbors=1).fit([[0], [1], [5]])))
    assert fitted.transform([[4]]).toarray().tolist() == [[0, 3, 1]]


@pytest.mark.parametrize("options", [{"metric": "manhattan"}, {"p": 1}, {"metric": "precomputed"}])
def test_other_metrics_are_refused(options):
    with pytest.raises(ValueError, match="choose one of"):
        KNeighborsTransformer(**options).fit(BLOBS)


def test_it_takes_the_tuning_arguments_of_scikit_learns(client):
    tuning = {"algorithm": "kd_tree", "leaf_size": 5, "n_jobs": 1}
    got = KNeighborsTransformer(client=client, **tuning).fit_transform(BLOBS)
    expected = neighbors.KNeighborsTransformer(**tuning).fit_transform(BLOBS)
    np.testing.assert_allclose(got.toarray(), expected.toarray())


def test_an_address_is_not_taken_for_a_client(server):
    with pytest.raises(TypeError, match="HOST:PORT"):
        KNeighborsTransformer(client=server.address).fit(BLOBS)
