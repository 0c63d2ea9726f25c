"""What the log says of calls."""

import json
import re
import subprocess
import time

import pytest

import vecreduce
from support import SERVER, Server, wait_until
from vecreduce.v1 import tensor_pb2

TRACE = "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"


@pytest.fixture
def tokens(tmp_path):
    path = tmp_path / "tokens"
    path.write_text("w-secret write namespace=acme\nr-secret read namespace=acme\nd-secret write")
    return f"--token_file={path}"


def connect(server, token, trace=TRACE):
    return vecreduce.Client(server.address, token=token, metadata={"traceparent": trace})


def calls_in(server, count):
    """Each call's kind, method, status, namespace and name, once there are so many."""

    def found():
        form = r' (\w+): method=(\w+) status=(\w+)(?: namespace=(\w+))?(?: name="(\S*)")?'
        return re.findall(rf'{form} traceparent="{TRACE}" client=', server.log())

    wait_until(lambda: len(found()) >= count)
    assert "secret" not in server.log()
    return found()


def test_writes_and_refusals_are_logged_and_reads_are_not(tokens):
    with Server(tokens) as server:
        writer, reader = connect(server, "w-secret"), connect(server, "r-secret")
        writer.put("docs", [[3.0, 4.0]])
        reader.normalize("docs")
        reader.get("docs")
        writer.normalize("docs", store={"norms": "norms"})
        with writer.stream() as stream:
            stream.normalize("docs", store={"norms": "streamed"}).result()
        writer.table("rows").upsert({"id": [1]})
        reader.table("rows").count()
        for refused in (
            lambda: reader.table("rows").drop(),
            lambda: reader.delete("docs"),
            lambda: reader.normalize("docs", store={"norms": "mine"}),
            lambda: connect(server, "x-secret").list(),
        ):
            with pytest.raises((vecreduce.PermissionDeniedError, vecreduce.UnauthenticatedError)):
                refused()
        connect(server, "d-secret").delete("docs")
        assert calls_in(server, 9) == [
            ("write", "Put", "OK", "acme", "docs"),
            ("write", "Normalize", "OK", "acme", "norms"),
            ("write", "Normalize", "OK", "acme", "streamed"),
            ("write", "Upsert", "OK", "acme", "rows"),
            ("refused", "DropTable", "PERMISSION_DENIED", "acme", "rows"),
            ("refused", "Delete", "PERMISSION_DENIED", "acme", "docs"),
            ("refused", "Normalize", "PERMISSION_DENIED", "acme", "mine"),
            ("refused", "List", "UNAUTHENTICATED", "", ""),
            ("write", "Delete", "OK", "default", "docs"),
        ]


def test_the_access_log_has_every_call(tokens):
    with Server(tokens, "--access_log") as server:
        reader = connect(server, "r-secret")
        with reader.stream() as stream:
            for future in [stream.normalize("absent") for _ in range(700)]:
                assert isinstance(future.exception(), vecreduce.NotFoundError)
        assert calls_in(server, 701) == [
            *[("call", "Normalize", "NOT_FOUND", "acme", "absent")] * 700,
            ("call", "Stream", "OK", "acme", ""),
        ]
        failures = server.metric("vecreduce_stream_calls_total", grpc_code="NotFound")
        assert failures == 700


@pytest.mark.parametrize("form", ["text", "json"])
def test_what_a_caller_sends_stays_text(tokens, form):
    with Server(tokens, f"--log_format={form}") as server:
        client = connect(server, "w-secret", trace='" namespace=other \\')
        name = 'a"\n2026 info write: namespace=other \x1b[2J é' + "x" * 100_000
        with pytest.raises(vecreduce.InvalidArgumentError):
            client._send("Delete", tensor_pb2.DeleteRequest(name=name), client._deadline(None))
        wait_until(lambda: "ms=" in server.log())
        [line] = [line for line in server.log().splitlines() if "write:" in line]
        text = json.loads(line)["message"] if form == "json" else line
        assert text.isascii()
        assert text.isprintable()
        assert len(text) < 1000
        assert re.findall(r" namespace=(\w+)", text) == ["acme"]


def test_a_flood_is_logged_at_a_bounded_rate_and_hides_nobody_else(tokens):
    calls = 3000
    with Server(tokens) as server:
        start = time.monotonic()
        with connect(server, "r-secret").stream() as stream:
            for _ in range(calls):
                stream.normalize([3.0, 4.0], store={"norms": "x"})
        connect(server, "d-secret").delete("quiet")
        connect(server, "w-secret").delete("quiet")
        most = 501 + 50 * (time.monotonic() - start)

        def dropped():
            return sum(map(int, re.findall(r"dropped (\d+) calls", server.log())))

        wait_until(lambda: server.log().count("refused:") + dropped() == calls)
        assert server.log().count("refused:") <= most
        assert server.metric("vecreduce_log_dropped_total") == dropped()
        wait_until(lambda: server.log().count('name="quiet"') == 2)


def test_a_log_that_nobody_reads_holds_up_no_call_and_no_stop():
    flags = ["--backend=cpu", "--listen=127.0.0.1:0", "--metrics_listen=", "--access_log"]
    with subprocess.Popen([SERVER, *flags], stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = next(line for line in process.stderr if "ready:" in line)
            address = re.search(r"listen=(\S+)", ready)[1]
            with vecreduce.Client(address, timeout=20) as client, client.stream() as stream:
                futures = [stream.normalize([3.0, 4.0]) for _ in range(1500)]
                assert all(future.result().norms == 5 for future in futures)
            process.terminate()
            assert process.wait(20) == 0
        finally:
            process.kill()
