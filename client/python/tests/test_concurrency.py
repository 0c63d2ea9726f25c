"""Threads, asyncio and streams."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vecreduce
from support import Server, wait_until

HOLD_CALLS = "--max_batch_delay=10s"


def test_threads_share_a_client(client):
    with ThreadPoolExecutor(8) as pool:
        sums = list(pool.map(lambda i: client.reduce([i, 1]).values[0], range(100)))
    assert sums == list(range(1, 101))


def test_both_clients_have_the_same_methods():
    def methods(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    assert methods(vecreduce.Client) == methods(vecreduce.AsyncClient)
    assert methods(vecreduce.Stream) == methods(vecreduce.AsyncStream)


def test_the_asyncio_client_outlives_event_loops(server, client):
    shared = vecreduce.AsyncClient(server.address)

    async def work():
        eye = await shared.put("eye", np.eye(20))
        found = await asyncio.gather(*[shared.similarity(q, eye, top_k=1) for q in np.eye(20)])
        assert [result.indices[0] for result in found] == list(range(20))
        assert_array_equal(await shared.get(eye), np.eye(20))
        await shared.delete(eye)
        with pytest.raises(vecreduce.NotFoundError, match="eye"):
            await shared.normalize(eye)

    asyncio.run(work())
    asyncio.run(work())
    asyncio.run(shared.close())


def test_cancelling_a_task_cancels_its_call():
    async def work(server):
        async with vecreduce.AsyncClient(server.address) as client:
            task = asyncio.create_task(client.reduce([1]))
            await asyncio.to_thread(wait_until, lambda: server.metric("vecreduce_queue_requests"))
            task.cancel()
            await asyncio.to_thread(wait_until, lambda: server.metric("grpc_server_handled_total"))
            assert server.metric("grpc_server_handled_total", grpc_code="OK") == 0

    with Server("--max_batch_delay=1s") as server:
        asyncio.run(work(server))


def test_cancelling_an_upload_commits_nothing(server, client):
    at_end, cancelled = threading.Event(), threading.Event()

    def pause(done, total):
        at_end.set()
        cancelled.wait(30)

    async def work():
        async with vecreduce.AsyncClient(server.address) as uploader:
            task = asyncio.create_task(uploader.with_options(progress=pause).put("x", [1.0]))
            await asyncio.to_thread(at_end.wait, 30)
            task.cancel()
            await asyncio.wait([task])
            cancelled.set()
            await asyncio.sleep(0.1)

    asyncio.run(work())
    assert client.list() == []


def test_a_stream_matches_replies_to_calls(client):
    with client.stream(max_in_flight=8) as stream:
        sums = [stream.reduce([i, 1]) for i in range(200)]
        failed = stream.normalize("absent")
        stream.normalize([[3.0, 4.0]], store={"normalized": "unit"})
        seen = stream.similarity([1.0, 0.0], "unit", "dot")
        grouped = stream.reduce_by_key([1, 2], ["a", "a"])
        best = stream.argmax([1, 3, 2])
        large = stream.normalize(np.ones(1_500_000, np.float32), "max")
    assert [future.result(0).values[0] for future in sums] == list(range(1, 201))
    assert isinstance(failed.exception(0), vecreduce.NotFoundError)
    assert_allclose(seen.result(0).scores, [0.6])
    assert grouped.result(0).keys == ["a"]
    assert best.result(0).indices == [1]
    assert large.result(0).normalized.all()
    with pytest.raises(vecreduce.Error, match="closed"):
        stream.reduce([1])


def test_an_asyncio_stream(server):
    async def work():
        async with vecreduce.AsyncClient(server.address) as client, client.stream(4) as stream:
            return await asyncio.gather(*[stream.reduce([i, 1]) for i in range(50)])

    assert [result.values[0] for result in asyncio.run(work())] == list(range(1, 51))


def test_a_broken_stream_fails_every_waiting_call():
    with Server(HOLD_CALLS) as server, vecreduce.Client(server.address) as client:
        stream = client.stream(max_in_flight=3)
        futures = [stream.reduce([1]) for _ in range(3)]
        futures.pop().cancel()
        server.kill()
        assert all(isinstance(f.exception(30), vecreduce.UnavailableError) for f in futures)
        with pytest.raises(vecreduce.UnavailableError):
            stream.reduce([1])


def test_timeouts():
    with Server(HOLD_CALLS) as server, vecreduce.Client(server.address) as client:
        with pytest.raises(vecreduce.DeadlineExceededError):
            client.reduce([1], timeout=0.05)
        with pytest.raises(vecreduce.DeadlineExceededError):
            client.with_options(timeout=0.05).reduce([1])
