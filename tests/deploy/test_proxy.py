"""Real servers behind a real HAProxy."""

import collections
import contextlib
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from deployment import (
    DEPLOY,
    EVERY_OPTION,
    SHARDS,
    daemon,
    free_port,
    local_flags,
    render,
    server_pod,
    write_secrets,
)

import vecreduce
from postgres import shared
from support import SERVER, Server, run, wait_until

CORPUS = np.random.default_rng(1).standard_normal((2000, 64), np.float32)
KEYS = [f"tenant-{number}" for number in range(120)]
NO_RETRY = vecreduce.Retry(attempts=1)


@pytest.fixture
def stack():
    with contextlib.ExitStack() as entered:
        yield entered


@pytest.fixture
def start_servers(stack, tmp_path):
    np.save(tmp_path / "docs.npy", CORPUS)
    return lambda *flags, count=3: [
        stack.enter_context(Server(f"--preload_dir={tmp_path}", *flags)) for _ in range(count)
    ]


@pytest.fixture
def start_proxy(stack, tmp_path):
    def start(config, bound):
        port = free_port()
        file = tmp_path / f"{port}.cfg"
        file.write_text(config.replace(bound, f"127.0.0.1:{port}"))
        stack.enter_context(
            daemon(port, "haproxy", "-f", DEPLOY / "haproxy/policy.cfg", "-f", file)
        )
        return f"127.0.0.1:{port}"

    return start


@pytest.fixture
def connect(stack, start_proxy):
    """A client of deploy/haproxy's configuration, in front of up to three servers."""

    def through_proxy(servers, **options):
        config = (DEPLOY / "haproxy/replicas.cfg").read_text()
        for number in range(len(servers), 3):
            config = re.sub(f".*replica-{number}.*", "", config)
        config = re.sub(r"127.0.0.1:5006(\d)", lambda n: servers[int(n[1]) - 1].address, config)
        address = start_proxy(config, "127.0.0.1:50050")
        return stack.enter_context(vecreduce.Client(address, timeout=60, **options))

    return through_proxy


def search(client, row):
    assert client.similarity(CORPUS[row], "docs", top_k=1).indices.tolist() == [row]


def upload_by_key(client, servers):
    """Uploads a tensor for each key, and returns the number of the last server that has it."""
    for number, key in enumerate(KEYS):
        client.with_options(route=key).put(key, [number])
    owners = {}
    for number, server in enumerate(servers):
        with vecreduce.Client(server.address) as direct:
            owners |= {tensor.name: number for tensor in direct.list() if tensor.name in KEYS}
    return owners


def test_calls_on_one_connection_are_spread(start_servers, connect):
    servers = start_servers()
    client = connect(servers, retry=NO_RETRY)
    for row in range(300):
        search(client, row)
    assert all(70 <= server.calls("Similarity") <= 130 for server in servers)


def test_routed_uploads_are_found_again_through_any_proxy(start_servers, connect):
    servers = start_servers()
    owners = upload_by_key(connect(servers), servers)
    assert all(collections.Counter(owners.values())[number] >= 20 for number in range(3))
    other = connect(servers)
    for number, key in enumerate(KEYS):
        assert other.with_options(route=key).get(key).tolist() == [number]


def test_a_new_replica_takes_keys_but_moves_none_between_the_others(start_servers, connect):
    servers = start_servers()
    before = upload_by_key(connect(servers[:2]), servers)
    grown = connect(servers)
    lost = {
        key for key in KEYS if key not in [t.name for t in grown.with_options(route=key).list()]
    }
    assert 20 <= len(lost) <= 60
    after = upload_by_key(grown, servers)
    assert after == before | dict.fromkeys(lost, 2)


def test_keys_wait_for_their_replica_while_it_restarts(start_servers, connect, tmp_path):
    data = f"--data_dir={tmp_path}/data"
    servers = start_servers(data, count=1) + start_servers(count=2)
    proxy = connect(servers, retry=NO_RETRY)
    key = next(key for key, owner in upload_by_key(proxy, servers).items() if owner == 0)
    client = proxy.with_options(route=key)
    client.put("kept", [7], persist=True)

    servers[0].kill()
    time.sleep(3)  # long enough for health checks to notice
    with pytest.raises(vecreduce.UnavailableError, match="cannot reach a replica"):
        client.tensor("kept")
    start_servers(data, f"--listen={servers[0].address}", count=1)
    assert client.get("kept").tolist() == [7]


def test_errors_reach_a_client_that_is_still_sending(start_servers, connect, tmp_path):
    version = re.search(r"version (\d+)\.(\d+)", run("haproxy", "-v"))
    if tuple(map(int, version.groups())) < (3, 2):
        pytest.skip(f"needs HAProxy 3.2, not {version[0]}")
    write_secrets(tmp_path)
    servers = start_servers(f"--token_file={tmp_path}/tokens/tokens", count=1)
    client = connect(servers, route="one", retry=NO_RETRY)
    for error in [vecreduce.UnauthenticatedError, vecreduce.UnavailableError]:
        for _ in range(10):
            with pytest.raises(error):
                client.put("large", np.tile(CORPUS, (10, 1)))
        servers[0].kill()


def test_large_transfers_and_streams_pass(start_servers, connect):
    client = connect(start_servers(), route="one")
    large = np.tile(CORPUS, (60, 1))
    np.testing.assert_array_equal(client.get(client.put("large", large)), large)
    with client.stream() as stream:
        replies = [stream.similarity(CORPUS[row], "docs", top_k=1) for row in range(500)]
        assert [reply.result().indices[0] for reply in replies] == list(range(500))


def test_a_draining_server_gets_no_more_calls(start_servers, connect):
    servers = start_servers("--shutdown_delay=2m")
    client = connect(servers, retry=NO_RETRY)

    def is_passed_over():
        before = servers[0].calls("Similarity")
        for row in range(60):
            search(client, row)
        return servers[0].calls("Similarity") == before

    assert not is_passed_over()
    servers[0].process.send_signal(signal.SIGTERM)
    wait_until(is_passed_over)


@pytest.mark.parametrize("delay", ["0s", "3s"])
def test_stopping_a_server_under_load_fails_no_retried_call(start_servers, connect, delay):
    servers = start_servers(f"--shutdown_delay={delay}")
    client = connect(servers)
    done = threading.Event()

    def keep_searching(row):
        while not done.is_set():
            search(client, row)

    with ThreadPoolExecutor(16) as pool:
        callers = [pool.submit(keep_searching, row) for row in range(16)]
        try:
            wait_until(lambda: servers[0].calls("Similarity") > 200)
            servers[0].process.send_signal(signal.SIGTERM)
            assert servers[0].process.wait(60) == 0
            served = servers[1].calls("Similarity")
            wait_until(lambda: servers[1].calls("Similarity") > served + 500)
        finally:
            done.set()
            for caller in callers:
                caller.result()


def test_the_charts_flags_and_proxy_work_with_mutual_tls_and_tokens(stack, start_proxy, tmp_path):
    objects = render(EVERY_OPTION, "--set=replicas=1,autoscaling.enabled=false")
    tls, token = write_secrets(tmp_path)
    health = free_port()
    server = stack.enter_context(Server(*local_flags(server_pod(objects), tmp_path, health)))
    run(SERVER, f"--probe=127.0.0.1:{health}")  # in plaintext and with no token, as a kubelet does

    mounted = tmp_path / "proxy"
    mounted.mkdir()
    volumes = objects["Deployment", "r-vecreduce-proxy"]["spec"]["template"]["spec"]["volumes"]
    for item in volumes[-1]["secret"]["items"]:
        (mounted / item["path"]).symlink_to(tmp_path / "tls" / item["key"])
    config = objects["ConfigMap", "r-vecreduce-proxy"]["data"]["replicas.cfg"]
    config = config.replace("/etc/tls", str(mounted)).replace("port 50052", f"port {health}")
    address = start_proxy(config.replace("r-vecreduce-0:50051", server.address), "0.0.0.0:50051")
    time.sleep(3)  # a health check that cannot pass would have failed by now

    with vecreduce.Client(address, tls=vecreduce.Tls(**tls), token=token) as client:
        client.with_options(route="key").put("kept", [3.0, 4.0], persist=True)
        assert client.normalize("kept").norms == 5
    with (
        vecreduce.Client(address, tls=vecreduce.Tls(**tls)) as tokenless,
        pytest.raises(vecreduce.UnauthenticatedError),
    ):
        tokenless.list()
    anonymous = vecreduce.Tls(tls["ca_file"], server_name=tls["server_name"])
    with (
        vecreduce.Client(address, tls=anonymous, token=token, retry=NO_RETRY) as client,
        pytest.raises(vecreduce.UnavailableError),
    ):
        client.list()


def test_the_charts_shards_find_their_database_and_each_other(stack, tmp_path, monkeypatch):
    objects = render(EVERY_OPTION, SHARDS)
    tls, token = write_secrets(tmp_path)
    monkeypatch.setenv("FLAGS_database", shared().url(shared().create()))
    addresses = {f"r-vecreduce-{index}of2": f"127.0.0.1:{free_port()}" for index in range(2)}
    for name, address in addresses.items():
        flags = local_flags(server_pod(objects, name), tmp_path, free_port())
        flags = [re.sub(r"([\w-]+of2):50051", lambda m: addresses[m[1]], flag) for flag in flags]
        stack.enter_context(Server(*flags, f"--listen={address}"))
    first, second = (
        stack.enter_context(vecreduce.Client(address, tls=vecreduce.Tls(**tls), token=token))
        for address in addresses.values()
    )
    first.table("docs").upsert({"id": np.arange(len(CORPUS)), "vector": CORPUS})
    found = second.similarity(CORPUS[:20], second.table("docs")["vector"], top_k=1)
    assert found.ids.ravel().tolist() == list(range(20))
