"""Retries, TLS, tokens and load balancing."""

import asyncio
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import vecreduce
from support import Server, need, run, wait_until

ONCE = vecreduce.Retry(attempts=1)
PATIENT = vecreduce.Retry(attempts=200, max_backoff=0.1)


def test_an_unreachable_server_is_named():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(vecreduce.UnavailableError, match=f"cannot reach {address}: .*refused"):
            vecreduce.Client(address, retry=ONCE).get_info()
        with pytest.raises(vecreduce.UnavailableError):  # and not a bare timeout
            vecreduce.Client(address, retry=vecreduce.Retry(99, 60, 60), timeout=30).get_info()


def test_calls_are_retried_across_a_crash():
    with (
        Server("--max_batch_delay=10s") as first,
        vecreduce.Client(first.address, retry=PATIENT) as client,
        ThreadPoolExecutor() as pool,
    ):
        awaited = vecreduce.AsyncClient(first.address, retry=PATIENT)
        futures = [
            pool.submit(client.reduce, [1, 2]),
            pool.submit(asyncio.run, awaited.reduce([1, 2])),
        ]
        stored = pool.submit(client.reduce, [1, 2], store={"values": "sum"})
        wait_until(lambda: first.calls("Reduce") == 3)
        first.kill()
        with Server(f"--listen={first.address}") as second:
            assert [future.result(30).values[0] for future in futures] == [3, 3]
            assert client.get(stored.result(30).values) == [3]
            assert second.calls("Reduce") == 3


def test_a_timeout_waits_out_a_restart(connect):
    with Server() as first:
        hasty = connect(first.address, retry=vecreduce.Retry(initial_backoff=0.001))
    with pytest.raises(vecreduce.UnavailableError):
        hasty.reduce([1, 2])
    with ThreadPoolExecutor() as pool:
        calls = [
            pool.submit(hasty.reduce, [1, 2], timeout=60),
            pool.submit(hasty.put, "x", [1], timeout=60),
        ]
        assert not wait(calls, 0.5).done  # six attempts take a tenth of that
        with Server(f"--listen={first.address}"):
            assert (calls[0].result().values, calls[1].result().name) == ([3], "x")


def test_metadata_reaches_the_server_with_each_kind_of_call():
    def trace(name):
        return {"Traceparent": name}

    async def streamed(address):
        async with vecreduce.AsyncClient(address) as client, client.stream() as stream:
            await stream.argmax([1], metadata=trace("awaited"))

    with (
        Server("--access_log") as server,
        vecreduce.Client(server.address, metadata=trace("usual")) as client,
    ):
        client.normalize([1])
        client.cluster([[1], [2]], metadata=trace("unary"))
        client.table("t").upsert({"id": [1]}, metadata=trace("upload"))
        with client.stream() as stream:
            stream.reduce([1, 2], store={"values": "sum"})
            stream.reduce("sum", weights=[2], store={"values": "sum"}, metadata=trace("own"))
            assert stream.similarity("sum", [[1]], "dot").result().scores == [6]
        asyncio.run(streamed(server.address))
        traces = {"Normalize": "usual", "Cluster": "unary", "Upsert": "upload", "Reduce": "own"}
        for method, name in (traces | {"ArgMax": "awaited"}).items():
            wait_until(lambda: re.search(f"{method}.*traceparent=.?{name}", server.log()))  # noqa: B023


def test_an_append_cut_short_is_sent_again_whole():
    rows = np.ones((3000, 500))
    halfway, restarted = threading.Event(), threading.Event()

    def pause(done, total):
        halfway.set()
        restarted.wait(30)

    with (
        Server() as first,
        vecreduce.Client(first.address, retry=PATIENT) as client,
        ThreadPoolExecutor() as pool,
    ):
        upload = pool.submit(client.with_options(progress=pause).put, "x", rows, append=True)
        halfway.wait(30)
        first.kill()
        with Server(f"--listen={first.address}"):
            restarted.set()
            assert upload.result(30).shape == rows.shape


def test_calls_that_a_full_server_turns_away_are_retried_even_with_store():
    x = np.ones(200_000, np.float32)
    with (
        Server("--max_queue_bytes=4MiB", "--max_batch_delay=100ms") as server,
        vecreduce.Client(server.address, retry=PATIENT) as client,
        ThreadPoolExecutor(12) as pool,
    ):
        list(pool.map(lambda i: client.reduce(x, store={"values": f"sum{i}"}), range(12)))
        assert server.metric("vecreduce_rejected_total") > 0
        assert len(client.list()) == 12


def test_round_robin_reaches_every_address(server, small_server):
    with vecreduce.Client(f"ipv4:{server.address},{small_server.address}", round_robin=True) as c:
        limits = set()
        wait_until(lambda: limits.add(c.get_info().limits["max_message_bytes"]) or len(limits) == 2)


def test_round_robin_waits_for_a_name_to_come_back(client, server, monkeypatch):
    look_up, failures = socket.getaddrinfo, [socket.gaierror("no such name")] * 2

    def flaky(*arguments, **options):
        if failures:
            raise failures.pop()
        return look_up(*arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", flaky)
    with vecreduce.Client(server.address, round_robin=True, timeout=30) as spread:
        assert spread.table("t").upsert({"id": [1]}).rows == 1
    assert not failures


def test_the_route_goes_with_every_kind_of_call(server):
    sent = []

    def spy(method):
        def call(request, **arguments):
            sent.append(dict(arguments["metadata"])["x-vecreduce-route"])
            return method(request, **arguments)

        call.future = lambda *args, **kwargs: spy(method.future)(*args, **kwargs)
        return call

    with vecreduce.Client(server.address, route="a") as client:
        client._methods = {name: spy(method) for name, method in client._methods.items()}
        other = client.with_options(route="b")
        other.get(other.put("routed", [1]))
        other.stream().close()
        client.delete("routed")
    assert sent == ["b", "b", "b", "a"]


def test_tokens(tmp_path, cli, monkeypatch):
    reader, writer = "r" * 32, "w" * 32
    (tmp_path / "tokens").write_text(f"{reader} read\n{writer} write\n")
    with Server(f"--token_file={tmp_path}/tokens") as server:
        with pytest.raises(vecreduce.UnauthenticatedError):
            vecreduce.Client(server.address).get_info()
        with pytest.raises(vecreduce.PermissionDeniedError):
            vecreduce.Client(server.address, token=reader).put("x", [1])
        vecreduce.Client(server.address, token=writer + "\n").put("x", [1])

        (tmp_path / "token").write_text(reader + "\r\n")
        assert cli(f"get x --server {server.address} --token-file token").out == "1\n"
        assert "VECREDUCE_TOKEN" in cli(f"get x --server {server.address}").err
        monkeypatch.setenv("VECREDUCE_TOKEN", reader)
        assert cli(f"get x --server {server.address}").out == "1\n"


def test_mutual_tls(tmp_path, cli):
    need("openssl")
    for name in ("server", "client"):
        request = (
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}"
        )
        files = f"-addext subjectAltName=DNS:{name}.test -keyout {name}.key -out {name}.pem"
        run(*request.split(), *files.split(), cwd=tmp_path)
    flags = ["--tls_cert=server.pem", "--tls_key=server.key", "--tls_client_ca=client.pem"]
    with Server(*flags) as server:
        tls = vecreduce.Tls("server.pem", "client.pem", "client.key", server_name="server.test")
        assert vecreduce.Client(server.address, tls=tls).reduce([1, 2]).values == [3]
        for wrong in (False, True, vecreduce.Tls("server.pem", server_name="server.test")):
            with pytest.raises(vecreduce.UnavailableError):
                vecreduce.Client(server.address, tls=wrong, retry=ONCE).get_info()

        options = "--tls-ca server.pem --tls-cert client.pem --tls-key client.key"
        command = f"reduce --server {server.address} {options} --tls-server-name server.test"
        assert cli(command, "1,2\n").out == "3\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"address": "http://127.0.0.1:1"}, "HOST:PORT"),
        ({"token": "secret\nvalue"}, "^the token must be printable ASCII, with no line break$"),
        ({"route": "é"}, "ASCII"),
        ({"metadata": {"trace parent": "a"}}, "gRPC does not allow"),
        ({"metadata": {"traceparent": "a\nb"}}, "ASCII"),
        ({"tls": vecreduce.Tls(cert_file="client.pem")}, "its key"),
        ({"tls": vecreduce.Tls(ca_file="/dev/null")}, "not a PEM file"),
    ],
)
def test_bad_settings(arguments, message):
    with pytest.raises(ValueError, match=message):
        vecreduce.Client(**arguments)
