"""Handles, uploads and downloads."""

import os
import signal
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vecreduce
from support import wait_until

pytestmark = pytest.mark.each_storage

X = np.arange(12.0).reshape(4, 3)


def test_a_handle_goes_wherever_an_array_does(client, rng):
    given = {"corpus": rng.normal(size=(20, 3)), "queries": X, "mask": rng.random(20) < 0.5}
    handles = {field: client.put(field, array) for field, array in given.items()}
    expected = client.similarity(**given, top_k=2).indices
    assert_array_equal(client.similarity(**handles, top_k=2).indices, expected)
    assert_array_equal(
        client.similarity("queries", "corpus", mask="mask", top_k=2).indices, expected
    )


def test_stored_fields_come_back_as_handles(client):
    result = client.normalize(X, store={"normalized": "unit"}, ttl=60)
    assert (result.normalized.shape, result.normalized.dtype) == ((4, 3), "float64")
    assert_allclose(client.get(result.normalized) * result.norms[:, None], X)
    with pytest.raises(TypeError, match=r"client\.get"):
        np.asarray(result.normalized)


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        (lambda t: t.T, X.T),
        (lambda t: t.T.T, X),
        (lambda t: t.reshape(-1, 2), X.reshape(-1, 2)),
        (lambda t: t.reshape((2, 2, 3)).T, X.reshape(2, 2, 3).T),
        (lambda t: t.take([3, 0]), X[[3, 0]]),
        (lambda t: t.take([]), X[:0]),
        (lambda t: t.take(X[:, 0] > 4), X[2:]),
        (lambda t: t.take([3, 0]).T, X[[3, 0]].T),
    ],
)
def test_views(client, view, expected):
    handle = view(client.put("x", X))
    assert handle.shape == expected.shape
    assert_array_equal(client.reduce(handle).values, expected.sum(-1))
    assert_array_equal(client.get(handle), expected)
    assert_array_equal(client.get(client.put("copy", handle)), expected)


def test_views_that_the_server_cannot_make_are_refused(client):
    x = client.put("x", X)
    for misuse in (
        lambda: x.T.take([0]),
        lambda: x.T.reshape(-1),
        lambda: vecreduce.Resident("x").T,
        lambda: client.delete(x.take([0])),
        lambda: client.put(x.take([0]), X[:1]),
    ):
        with pytest.raises(ValueError, match=r"view|take"):
            misuse()
    assert_array_equal(client.get(x), X)


def test_append_update_list_delete(client):
    x = client.put("x", X[:2])
    assert client.put(x, X[2:], append=True, if_rows=2).shape == (4, 3)
    with pytest.raises(vecreduce.FailedPreconditionError, match="if_rows"):
        client.put(x, X, append=True, if_rows=2)
    client.put(x, -X[:1], at_rows=[3])
    assert_array_equal(client.reduce(x).values, [3, 12, 21, -3])  # an old handle sees new rows
    assert_array_equal(client.get("x", take=[3]), -X[:1])
    assert [(t.name, t.shape, t.size_bytes) for t in client.list()] == [("x", (4, 3), 96)]
    client.delete(x)
    for lookup in (client.tensor, client.get):
        with pytest.raises(vecreduce.NotFoundError, match="x"):
            lookup("x")


def test_a_tensor_with_a_ttl_expires(client):
    client.put("kept", X)
    client.put("brief", X, ttl=0.05)
    wait_until(lambda: [tensor.name for tensor in client.list()] == ["kept"])


@pytest.mark.parametrize("order", ["C", "F"])
def test_large_transfers_go_in_blocks_and_report_progress(client, rng, order):
    x = np.asarray(rng.random((3001, 700), np.float32), order=order)
    seen = []
    watched = client.with_options(progress=lambda *rows: seen.append(rows))
    stored = watched.put("x", x)
    assert len(seen) > 2
    assert seen[-1] == (3001, 3001)
    seen.clear()
    assert_array_equal(watched.get(stored), x)
    assert seen[-1] == (3001, 3001)


def test_uploads_adapt_to_a_small_server(small, rng):
    x = rng.random((3000, 100), np.float32)
    with vecreduce.Client(small.address) as client:  # which has yet to learn the limit
        assert_array_equal(client.get(client.put("x", x, append=True)), x)
        with pytest.raises(vecreduce.ResourceExhaustedError):
            client.put("x", x.reshape(2, -1))


def test_a_bad_value_late_in_an_upload_changes_nothing(client):
    client.put("x", X)
    rows = np.zeros((2000, 500))
    rows[-1, -1] = 1e6
    with pytest.raises(ValueError, match="which float16 cannot hold"):
        client.put("x", rows, dtype="float16")
    assert_array_equal(client.get("x"), X)


def test_an_upload_refused_at_its_start_gives_the_servers_reason(client):
    with pytest.raises(vecreduce.InvalidArgumentError, match="ttl"):
        client.put("x", np.zeros((8000, 500)), persist=True, ttl=60)


def test_ctrl_c_abandons_an_upload(server, client):

    def ended():
        return server.metric("grpc_server_handled_total", grpc_method="Put")

    def interrupt(done, total):
        if done == total:
            os.kill(os.getpid(), signal.SIGINT)
            interrupted.wait(30)

    client.put("x", X)
    interrupted = threading.Event()
    before = ended()
    with pytest.raises(KeyboardInterrupt):
        client.with_options(progress=interrupt).put("x", np.zeros((8000, 500)))
    interrupted.set()
    wait_until(lambda: ended() > before)
    assert_array_equal(client.get("x"), X)
