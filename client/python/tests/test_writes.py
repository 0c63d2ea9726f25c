"""A write applies once, lasts as long as it should, and reaches the store that its caller means."""

import contextlib
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vecreduce
from postgres import STORAGES, storage_flag
from support import Relay, Server, wait_until
from vecreduce.v1 import tensor_pb2

pytestmark = pytest.mark.each_storage

X = np.arange(1.0, 13).reshape(4, 3)
UNIT = X / np.linalg.norm(X, axis=1, keepdims=True)


@pytest.fixture
def relay(server, client):
    client.put("x", X)
    with Relay(server.address) as started:
        yield started
        assert started.lost == 1


@pytest.fixture
def other(small):
    """A client of a second server, which has a tensor "x" of its own."""
    small.put("x", -X)
    return small


@pytest.mark.parametrize(
    ("write", "expected"),
    [
        (lambda c: c.put("x", X, append=True), np.vstack([X, X])),
        (lambda c: c.put("x", X, append=True, if_rows=4), np.vstack([X, X])),
        (lambda c: c.put("x", c.tensor("x").take([1, 2, 3, 0])), X[[1, 2, 3, 0]]),
        (lambda c: c.put("x", c.tensor("x").take(X[:, 0] > 1)), X[1:]),
    ],
)
def test_a_write_whose_reply_is_lost_applies_once(client, connect, relay, write, expected):
    relay.lose_next("Put")
    assert write(connect(relay.address)).shape == expected.shape
    assert_array_equal(client.get("x"), expected)


@pytest.mark.parametrize(
    ("method", "write"),
    [
        ("Put", lambda c: c.put("x", X)),
        ("Put", lambda c: c.put("x", X[:1], at_rows=[0])),
        ("Delete", lambda c: c.delete("x")),
        ("Normalize", lambda c: c.normalize(X, store={"normalized": "x"})),
    ],
)
def test_a_retry_leaves_a_later_write_alone(client, connect, relay, method, write):
    relay.lose_next(method, meanwhile=lambda: client.put("x", -X))
    write(connect(relay.address))
    assert_array_equal(client.get("x"), -X)


def test_a_result_stored_onto_its_input_is_stored_once(client, connect, relay):
    relay.lose_next("Reduce")
    with pytest.raises(vecreduce.AlreadyExistsError):
        connect(relay.address).reduce("x", store={"values": "x"})
    assert_array_equal(client.get("x"), X.sum(1))


def test_a_result_stored_onto_its_input_spares_rows_appended_meanwhile():
    # A call waits in the queue until a second one fills its batch.
    flags = "--in_memory", "--max_batch_delay=1m", "--max_batch_requests=2"
    with Server(*flags) as server, vecreduce.Client(server.address) as client:
        client.put("x", X)
        with ThreadPoolExecutor() as pool:
            in_place = pool.submit(client.normalize, "x", store={"normalized": "x"})
            wait_until(lambda: server.metric("vecreduce_queue_requests") == 1)
            client.put("x", -X, append=True)
            client.normalize("x", store={"normalized": "y"})
        with pytest.raises(vecreduce.AbortedError, match=r'read "x" .* changed nothing'):
            in_place.result()
        assert_array_equal(client.get("x"), np.vstack([X, -X]))


def test_a_put_that_read_its_own_tensor_is_not_made_again(server, client):
    def append_once_the_server_has_the_rows(done, total):
        wait_until(lambda: server.metric("vecreduce_resident_bytes") > before)
        client.put("x", np.array([2]), append=True)

    x = client.put("x", np.array([1, 0]))
    before = server.metric("vecreduce_resident_bytes")
    overtaken = client.with_options(progress=append_once_the_server_has_the_rows)
    with pytest.raises(vecreduce.AbortedError, match=r'read "x" .* changed nothing'):
        overtaken.put("x", np.array([5, 6]), at_rows=x)
    assert_array_equal(client.get("x"), [1, 0, 2])


@pytest.mark.parametrize("storage", STORAGES)
def test_a_delete_of_nothing_is_remembered_after_a_crash(storage, tmp_path):
    kept = storage_flag(storage, tmp_path)

    def delete(server):
        with grpc.insecure_channel(server.address) as channel:
            request = tensor_pb2.DeleteRequest(name="z", write_id="once")
            channel.unary_unary("/vecreduce.v1.TensorService/Delete")(request.SerializeToString())

    with Server(kept) as server:
        delete(server)
    with Server(kept) as server, vecreduce.Client(server.address) as client:
        client.put("z", X)
        delete(server)
        assert_array_equal(client.get("z"), X)


@pytest.mark.parametrize(
    "write",
    [
        lambda c, kept: c.put("x", kept),
        lambda c, kept: c.normalize(kept, store={"normalized": "x"}),
    ],
)
def test_filtering_in_place_spares_rows_appended_after_the_mask_was_checked(client, connect, write):
    client.put("x", X)
    with Relay(client.address) as relay:
        relay.after_next("List", lambda: client.put("x", -X, append=True))
        with pytest.raises(vecreduce.AbortedError):
            write(connect(relay.address), vecreduce.Resident("x").take(X[:, 0] > 1))
    assert_array_equal(client.get("x"), np.vstack([X, -X]))


def test_a_filtered_result_whose_reply_is_lost_is_not_called_aborted(client, connect, relay):
    relay.lose_next("Reduce")
    with pytest.raises(vecreduce.AlreadyExistsError):
        connect(relay.address).reduce(client.tensor("x").take(X[:, 0] > 1), store={"values": "x"})
    assert_array_equal(client.get("x"), X[1:].sum(1))


@pytest.mark.parametrize("storage", STORAGES)
def test_uploads_outlive_a_crash_unless_told_otherwise(storage, tmp_path):
    kept = storage_flag(storage, tmp_path)
    with Server(kept) as server, vecreduce.Client(server.address) as client:
        client.put("plain", pd.DataFrame(X, columns=[*"abc"]))
        client.normalize(client.put("unit", X), store={"normalized": "unit"})
        client.put("timed", X, ttl=90.5)
        client.put("unsaved", X, persist=False)
        before = {tensor.name: tensor for tensor in client.list()}
    assert {name: tensor.ttl for name, tensor in before.items() if tensor.ttl} == {"timed": 90.5}
    with Server(kept) as server, vecreduce.Client(server.address) as client:
        assert {t.name: (t.version, t.columns) for t in client.list()} == {
            "plain": (before["plain"].version, ("a", "b", "c")),
            "unit": (before["unit"].version, None),
        }
        assert_allclose(client.get("unit"), UNIT)


def test_every_write_gives_a_greater_version(client):
    versions = [
        client.put("x", X).version,
        client.put("x", X[:1], at_rows=[1]).version,
        client.normalize("x", store={"normalized": "x"}).normalized.version,
    ]
    assert 0 < versions[0] < versions[1] < versions[2] == client.tensor("x").version


@pytest.mark.parametrize("how", [{"append": True}, {"at_rows": [0]}])
def test_a_handle_does_not_bring_a_tensor_back(client, connect, how):
    client = connect(client.address)
    client.delete(x := client.put("x", X))
    with pytest.raises(vecreduce.NotFoundError):
        client.put(x, X[:1], **how)
    assert client.list() == []


@pytest.mark.parametrize("how", [{"append": True}, {"at_rows": [0]}])
@pytest.mark.parametrize(
    ("dtype", "integer"),
    [("float64", 2**53 + 1), ("float64", 2**63 - 1), ("float32", -(2**24) - 1), ("bfloat16", 257)],
)
def test_integers_are_rounded_only_on_request(client, other, how, dtype, integer):
    client.put("x", [1.0], dtype=dtype)
    for rows in ([integer], other.put("integers", [integer])):
        with pytest.raises(ValueError, match=f"{integer}, which would be rounded .* is {dtype}"):
            client.put("x", rows, **how)
    assert client.get("x").tolist() == [1]
    assert client.get(client.put("x", [2**60], **how))[-1] == 2**60
    assert client.get(client.put("x", [integer], dtype=dtype, **how))[-1] == pytest.approx(
        integer, rel=0.01
    )


def test_rows_without_elements_go_in_one_block(client):
    seen = []
    with contextlib.suppress(vecreduce.ResourceExhaustedError):
        client.with_options(progress=lambda *rows: seen.append(rows)).put("x", np.zeros((2**22, 0)))
    assert seen == [(2**22, 2**22)]


@pytest.mark.parametrize("how", [{"append": True}, {"at_rows": [0]}])
def test_a_handle_does_not_write_to_a_successor(client, connect, how):
    client = connect(client.address)
    for replace in (
        lambda: (client.delete("x"), client.put("x", -X, append=True)),
        lambda: client.put("x", -X),
    ):
        x = client.put("x", X)
        client.put(x, X, append=True)
        client.normalize(x, store={"normalized": "x"})
        client.put(x, X[:1], **how)  # it is still the same tensor
        replace()
        with pytest.raises(vecreduce.NotFoundError):
            client.put(x, X[:1], **how)
        assert_array_equal(client.get("x"), -X)


def test_the_handle_of_a_stored_result_describes_it(client, connect):
    client = connect(client.address)
    x = client.put("x", pd.DataFrame(X, columns=[*"abc"]))
    result = client.normalize(x, store={"normalized": "x", "norms": "norms"})
    most = client.reduce_by_key(X, [0, 0, 1, 1], ["max"], store={"max": "most"}, ttl=30)
    handles = result.normalized, result.norms, most.aggregates["max"]
    assert [(h.persistent, h.ttl, h.columns) for h in handles] == [
        (True, None, ("a", "b", "c")),
        (False, 600, None),
        (False, 30, None),
    ]


def test_an_append_sets_the_ttl(client):
    assert client.put(client.put("x", X, ttl=60), X, append=True, ttl=600).ttl == 600


def test_put_copies_from_another_server(client, connect, other, rng):
    frame = pd.DataFrame(rng.integers(0, 99, (900_000, 3)), columns=[*"abc"])
    source = connect(client.address).put("x", frame, dtype="bfloat16")
    target = connect(other.address)
    copy = target.put("x", source)
    assert (copy.dtype, copy.columns) == ("bfloat16", ("a", "b", "c"))
    target.put(copy, client.put("y", frame[[*"cab"]]).take([7]), append=True)
    assert_array_equal(other.get("x"), np.vstack([frame, frame.iloc[7]]))
    turned = target.put("x", source.take([5, 6]).T, dtype="int32")
    assert_array_equal(target.get(turned), frame.iloc[5:7].T.to_numpy(np.int32), strict=True)


def test_other_uses_of_another_servers_handle_are_refused(client, connect, other):
    x, rows, here = client.put("x", X), client.put("rows", [0]), connect(other.address)
    stored = client.normalize(X, store={"normalized": "x"}).normalized
    for misuse in (
        lambda: here.reduce(x),
        lambda: here.reduce(stored),
        lambda: here.reduce(pickle.loads(pickle.dumps(x))),
        lambda: here.get(x),
        lambda: here.get("x", take=rows),
        lambda: here.delete(x),
        lambda: here.put(x, X, append=True),
        lambda: here.put("x", pickle.loads(pickle.dumps(x))),
    ):
        with pytest.raises(vecreduce.FailedPreconditionError, match=client.address):
            misuse()
    with other.stream() as stream, pytest.raises(vecreduce.FailedPreconditionError):
        stream.reduce(x)
    assert_array_equal(other.get("x"), -X)


def test_a_handle_works_on_any_client_of_its_server(client, connect):
    x = client.put("x", X)
    assert_array_equal(connect(f"ipv4:{client.address}").get(x), X)
    assert_array_equal(connect(client.address).get(pickle.loads(pickle.dumps(x))), X)


def test_round_robin_over_separate_stores_reads_only_what_all_preloaded(connect, tmp_path):
    for folder, differs in (("a", X), ("b", -X)):
        (tmp_path / folder).mkdir()
        np.save(tmp_path / folder / "same.npy", X)
        np.save(tmp_path / folder / "differs.npy", differs)
    with Server(f"--preload_dir={tmp_path}/a") as a, Server(f"--preload_dir={tmp_path}/b") as b:
        for server, rows in ((a, X), (b, -X)):
            connect(server.address).put("uploaded", rows)
        spread = connect(f"ipv4:{a.address},{b.address}", round_robin=True)
        for misuse in (
            lambda: spread.put("x", X),
            lambda: spread.delete("uploaded"),
            lambda: spread.normalize(X, store={"normalized": "x"}),
            lambda: spread.get("uploaded"),
            lambda: spread.tensor("uploaded"),
            lambda: spread.reduce("differs"),
        ):
            with pytest.raises(vecreduce.FailedPreconditionError, match="share no store"):
                misuse()
        for _ in range(20):
            assert_array_equal(spread.reduce("same").values, X.sum(1))
        assert min(a.calls("Reduce"), b.calls("Reduce")) > 0


def test_round_robin_over_one_store_writes(client, connect):
    with Relay(client.address) as second_way:
        by_name = client.address.replace("127.0.0.1", "localhost")
        for address in (
            by_name,
            f"dns:///{by_name}",
            f"ipv4:{client.address},{second_way.address}",
        ):
            spread = connect(address, round_robin=True)
            assert_array_equal(spread.get(spread.put("x", X)), X)


def test_round_robin_over_one_store_takes_only_what_is_durable(client):
    with (
        Relay(client.address) as second_way,
        vecreduce.Client(f"ipv4:{client.address},{second_way.address}", round_robin=True) as spread,
    ):
        spread.table("t").upsert({"id": [1]})
        assert spread.table("t").count() == 1
        spread.normalize(spread.put("x", X), store={"normalized": "x"})
        for misuse in (
            lambda: spread.put("y", X, ttl=60),
            lambda: spread.put("y", X, persist=False),
            lambda: spread.table("u").upsert({"id": [1]}, persist=False),
            lambda: spread.normalize(X, store={"normalized": "y"}),
        ):
            with pytest.raises(vecreduce.FailedPreconditionError, match="only what is durable"):
                misuse()


def test_a_long_upload_that_fails_leaves_no_rows_and_no_thread(client):
    rows = np.ones((4000, 1000), np.float32)
    rows[-1] = 1e30
    with pytest.raises(ValueError, match="float16 cannot hold"):
        client.put("x", rows, dtype="float16")
    with pytest.raises(vecreduce.InvalidArgumentError, match="at_rows"):
        client.put(client.put("y", rows[:1000]), rows, at_rows=range(1000))
    assert [tensor.name for tensor in client.list()] == ["y"]
    wait_until(lambda: "vecreduce-upload" not in [each.name for each in threading.enumerate()])
