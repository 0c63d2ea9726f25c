"""The HTTP port's connections: TLS, slow clients and stopping."""

import contextlib
import http.client
import json
import resource
import select
import shutil
import signal
import ssl
import subprocess

import pytest
from http_support import JSON, SUM, HttpServer, is_closed, path_of, read_reply

from support import SERVER, need, run, wait_until

BODY = json.dumps(SUM).encode()


def test_one_connection_carries_many_calls_and_outlives_errors():
    with HttpServer() as server:
        connection = http.client.HTTPConnection(server.http_address, timeout=30)
        connection.connect()
        first = connection.sock
        for headers, body, status in [(JSON, BODY, 200), ({}, BODY, 415), (JSON, b"{", 400)] * 3:
            connection.request("POST", path_of("Reduce"), body, headers)
            response = connection.getresponse()
            response.read()
            assert (response.status, connection.sock) == (status, first)
        connection.close()


def test_a_trickle_does_not_put_off_the_stall_timeout():
    with HttpServer("--stall_timeout=300ms") as server:
        with server.connect() as idle, server.begin("Reduce", 10_000) as slow:
            for _ in range(1000):
                if select.select([slow], [], [], 0.02)[0]:
                    break
                with contextlib.suppress(ConnectionError):
                    slow.sendall(b" ")
            else:
                pytest.fail("the server waited for 20 s")
            assert is_closed(slow)
            assert is_closed(idle)
        wait_until(lambda: server.metric("vecreduce_queue_bytes") == 0)


def test_idle_and_slow_clients_make_room_for_others():
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))  # so 64 connections
    try:
        server = HttpServer()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    with server, contextlib.ExitStack() as held:
        oldest = held.enter_context(server.connect())
        for _ in range(100):
            held.enter_context(server.connect())
            held.enter_context(server.begin("Reduce", 100))
        assert server.call("Reduce", SUM).json["values"]["floats"] == [3]
        assert is_closed(oldest)


def test_a_stop_finishes_accepted_calls_and_refuses_new_ones():
    with HttpServer() as server, server.begin("Reduce", len(BODY)) as accepted:
        wait_until(lambda: server.calls("Reduce") == 1)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.call("GetInfo").status == 503)
        assert server.call("GetInfo").headers["Retry-After"]
        accepted.sendall(BODY)
        reply = read_reply(accepted)
        assert reply.json["values"]["floats"] == [3]
        assert reply.headers["Connection"] == "close"
        assert server.process.wait(30) == 0


def test_a_stop_waits_for_a_stalled_client_only_as_long_as_its_grace():
    with HttpServer("--shutdown_grace=100ms") as server, server.begin("Reduce", 100) as stalled:
        wait_until(lambda: server.calls("Reduce") == 1)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0
        assert is_closed(stalled)


def test_a_taken_port_stops_the_start_and_is_named():
    with HttpServer() as server:
        flags = ["--in_memory", "--listen=127.0.0.1:0", "--metrics_listen="]
        flag = f"--http_listen={server.http_address}"
        done = subprocess.run([SERVER, *flags, flag], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert f"{flag}: the port is taken" in done.stderr


def test_tls_checks_clients_and_follows_its_files(tmp_path, monkeypatch):
    need("openssl")
    monkeypatch.chdir(tmp_path)
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    for name in ("server", "renewed", "client", "stranger"):
        files = f"-addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.pem"
        run(*request.split(), "-subj", f"/CN={name}", *files.split())
    shutil.copy("client.pem", "ca.pem")

    def context(trusted, identity, version=ssl.TLSVersion.TLSv1_3):
        made = ssl.create_default_context(cafile=f"{trusted}.pem")
        made.maximum_version = version
        if identity:
            made.load_cert_chain(f"{identity}.pem", f"{identity}.key")
        return made

    flags = ["--tls_cert=server.pem", "--tls_key=server.key", "--tls_client_ca=ca.pem"]
    with HttpServer(*flags) as server:

        def works(tls):
            try:
                reply = server.call("Reduce", b" " * 200_000 + BODY, tls=tls)
            except (OSError, http.client.HTTPException):
                return False
            return reply.json["values"]["floats"] == [3]

        for version in (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3):
            assert works(context("server", "client", version))
            assert not works(context("server", None, version))
            assert not works(context("server", "stranger", version))
        assert not works(None)
        assert server.calls("Reduce") == 2

        for source, target in {"renewed.pem": "server.pem", "renewed.key": "server.key"}.items():
            shutil.copy(source, target)
        shutil.copy("stranger.pem", "ca.pem")
        wait_until(lambda: works(context("renewed", "stranger")))
        assert not works(context("renewed", "client"))
