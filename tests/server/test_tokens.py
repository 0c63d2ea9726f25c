"""The token file: how it is read, its quotas, and what a change to it does to a running server."""

import os
import queue
import signal
import subprocess

import grpc
import numpy as np
import pytest

import vecreduce
from support import SERVER, Server, wait_until
from vecreduce.cli.main import main
from vecreduce.v1 import reduction_pb2, tensor_pb2

KIB = 1 << 10


class Shared:
    """A server and its token file."""

    def __init__(self, server, path):
        self.server, self.path = server, path

    def client(self, token):
        return vecreduce.Client(self.server.address, token=token)

    def rewrite(self, text):
        """Returns once the server has acted on it."""
        before = self.server.log().count("--token_file")
        self.path.with_suffix(".new").write_bytes(text.encode())
        self.path.with_suffix(".new").replace(self.path)
        self.server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: self.server.log().count("--token_file") > before)

    def accepts(self, token):
        try:
            return bool(self.client(token).get_info())
        except vecreduce.UnauthenticatedError:
            return False

    def open(self, method, token):
        """A call that sends what is put in its queue, and the queue."""
        requests = queue.SimpleQueue()
        client = self.client(token)
        call = client._methods[method]
        begin = getattr(call, "future", call)
        started = begin(iter(requests.get, None), metadata=tuple(client._headers.items()))
        return started, requests


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokens") / "tokens"
    path.write_text("first write\n")
    with Server(f"--token_file={path}", "--stall_timeout=4s") as server:
        yield Shared(server, path)
        assert "secret" not in server.log()


@pytest.fixture
def space(request):
    return request.node.originalname


def floats(kib):
    return np.ones(kib * KIB // 4, np.float32)


def block(name, kib):
    rows = tensor_pb2.Tensor(dtype=tensor_pb2.DATA_TYPE_FLOAT32, data=floats(kib).tobytes())
    return tensor_pb2.PutRequest(name=name, rows=rows)


@pytest.mark.parametrize(
    "text",
    [
        "secret= write namespace=typed max_bytes=2MiB\n",
        "other read\r\nsecret= write max_bytes=2097152 namespace=typed",
        "other read\rsecret= write namespace=typed max_bytes=2Mi\r",
        "\ufeffsecret= write namespace=typed max_bytes=2MiB\n",
        "# café\n\n  secret=\tWRITE  Namespace=Typed\tMAX_BYTES=2mib  # a=b\n \n#x write",
        '"secret=" write namespace=typed max_bytes=2MiB',
        "'secret=', write, namespace=typed, max_bytes=2MiB",
        "secret= write namespace = typed max_bytes = 2 MiB",
        "secret= write, namespace=\"typed\", max-bytes='2 MiB'",
        "secret= write namespace=typed\nother read namespace=typed max_bytes=2MiB",
        "secret= write namespace=typed max_bytes=3MiB\nother read namespace=typed max_bytes=2MiB",
    ],
)
def test_a_file_reads_as_people_type_it(running, text):
    running.rewrite("first write")
    running.rewrite(text)
    client = running.client("secret=")
    info = client.get_info()
    assert info.limits["max_bytes"] == 2 << 20
    assert info.store_id.startswith("typed/")
    client.delete("nothing")
    assert not any(map(running.accepts, ["first", "secret", "SECRET=", "#x", "secret= write"]))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("secret", "`TOKEN read`"),
        ('"" write', "empty token"),
        ("read secret", "`TOKEN read`"),
        ("secret,read", "`TOKEN read`"),
        ("secret read write", "namespace=NAME"),
        ("secret read secret", "namespace=NAME"),
        ("secret\u00a0read", "UTF-8"),
        ("first read", "other rights"),
        ("first write namespace=other", "other rights"),
        ("secret read namespace=", "namespace="),
        ("secret read namespace= max_bytes=1MiB", "namespace="),
        ("secret read namespace=a/b", "namespace="),
        ("secret read namespace=two words", "namespace="),
        ("secret read namespace=a namespace=b", "twice"),
        ("secret read namespace=ACME", "letter case"),
        ("secret read tenant=secret", "a setting other than"),
        ("secret read max_bytes=1,5GiB", "max_bytes="),
        ("secret read max_bytes=0", "omit it"),
        ("secret read = = =", "namespace=NAME|a setting other than"),
    ],
)
def test_a_bad_line_is_named_and_the_old_tokens_stay(running, line, cause):
    running.rewrite("old write")
    assert running.server.metric("vecreduce_token_file_damaged") == 0
    running.rewrite(f"first write namespace=acme\r\n{line}")
    report = running.server.log().splitlines()[-1]
    assert "line 2" in report
    assert any(words in report for words in cause.split("|"))
    assert running.server.metric("vecreduce_token_file_damaged") == 1
    assert running.accepts("old")
    assert not running.accepts("first")


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"# none yet\n", "no tokens"), ("a write".encode("utf-16"), "UTF-8"), (b"a b", "line 1")],
)
def test_a_bad_file_stops_the_start(tmp_path, content, cause):
    (tmp_path / "tokens").write_bytes(content)
    flags = ["--listen=127.0.0.1:0", "--metrics_listen=", f"--token_file={tmp_path}/tokens"]
    done = subprocess.run([SERVER, *flags], capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert cause in done.stderr


def test_a_change_is_seen_without_a_signal(tmp_path):
    def mount(version, text):  # as Kubernetes updates a Secret
        (tmp_path / version).mkdir()
        (tmp_path / version / "tokens").write_text(text)
        (tmp_path / "..new").symlink_to(version)
        (tmp_path / "..new").replace(tmp_path / "..data")

    path = tmp_path / "tokens"
    mount("..1", "one read")
    path.symlink_to("..data/tokens")
    with Server(f"--token_file={path}") as server:
        shared = Shared(server, path)
        mount("..2", "two read")
        wait_until(lambda: shared.accepts("two"))
        assert not shared.accepts("one")

        before = path.stat()
        path.write_text("six read")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        wait_until(lambda: shared.accepts("six"))

        path.write_text("")
        wait_until(lambda: "no tokens" in server.log())
        path.unlink()
        wait_until(lambda: "No such file" in server.log())
        assert shared.accepts("six")
        assert server.metric("vecreduce_token_file_damaged") == 1

        path.write_text("ten read")
        wait_until(lambda: shared.accepts("ten"))
        assert server.metric("vecreduce_token_file_damaged") == 0


def test_a_hang_up_does_not_stop_a_server_without_tokens():
    with Server("--in_memory") as server, vecreduce.Client(server.address) as client:
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "no --token_file" in server.log())
        assert client.list() == []


@pytest.mark.parametrize("after", ["", "secret read namespace=r", "secret write namespace=moved"])
def test_revocation_ends_open_calls(running, after):
    running.rewrite("secret write namespace=r\nkept write namespace=r")
    kept = running.client("kept")
    kept.put("large", floats(48 * KIB), persist=False)
    norm = reduction_pb2.StreamRequest(normalize={"input": {"floats": [3, 4]}})
    streams = {name: running.open("Stream", name) for name in ("secret", "kept")}
    idle, idle_requests = running.open("Stream", "secret")
    for stream, requests in [*streams.values(), (idle, idle_requests)]:
        requests.put(norm)
        assert next(stream).normalize.norms.floats == [5]
    used = running.server.metric("vecreduce_namespace_bytes", space="r")
    upload, blocks = running.open("Put", "secret")
    blocks.put(block("late", 1))
    wait_until(lambda: running.server.metric("vecreduce_namespace_bytes", space="r") > used)
    reader = running.client("secret")
    download = reader._methods["Get"](
        tensor_pb2.GetRequest(name="large", raw=True), metadata=tuple(reader._headers.items())
    )
    next(download)

    running.rewrite(f"kept write namespace=r\n{after}")
    blocks.put(None)
    for _, requests in streams.values():
        requests.put(norm)
    for finish in (upload.result, *[c.__next__ for c in (streams["secret"][0], idle)]):
        with pytest.raises(grpc.RpcError) as refusal:
            finish()
        assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
    with pytest.raises(grpc.RpcError) as refusal:
        list(download)
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert next(streams["kept"][0]).normalize.norms.floats == [5]
    assert [tensor.name for tensor in kept.list()] == ["large"]
    for _, requests in [*streams.values(), (idle, idle_requests)]:
        requests.put(None)
    kept.delete("large")


def test_a_quota_covers_tensors_results_and_uploads_under_way(running, space):
    running.rewrite(f"a write namespace={space} max_bytes=100KiB\nb write namespace=free")
    client = running.client("a")

    def refused(call, *args, **options):
        with pytest.raises(vecreduce.ResourceExhaustedError, match="max_bytes=102400"):
            call(*args, **options)

    refused(client.put, "x", floats(101))
    client.put("x", floats(40))
    upload, blocks = running.open("Put", "a")
    blocks.put(block("y", 40))
    wait_until(lambda: running.server.metric("vecreduce_namespace_bytes", space=space) == 80 * KIB)
    refused(client.put, "z", floats(21))
    refused(client.normalize, floats(21), store={"normalized": "z"})
    running.client("b").put("x", floats(500))
    blocks.put(None)
    upload.result()
    client.put("z", floats(20))


def test_a_lowered_quota_loses_nothing_and_lets_deletes_through(tmp_path):
    path = tmp_path / "tokens"
    path.write_text("a write namespace=acme")
    flags = f"--token_file={path}", f"--data_dir={tmp_path}/data"
    with Server(*flags) as server:
        for name in "xyz":
            Shared(server, path).client("a").put(name, floats(40))
    path.write_text("a write namespace=acme max_bytes=50KiB")
    with Server(*flags) as server:
        shared = Shared(server, path)
        client = shared.client("a")
        assert all((client.get(name) == floats(40)).all() for name in "xyz")
        for name in "xy":
            with pytest.raises(vecreduce.ResourceExhaustedError):
                client.put("small", floats(1))
            client.delete(name)
        client.put("small", floats(1))
        shared.rewrite("a write namespace=acme")
        client.put("large", floats(500))


def test_a_quota_covers_tables_and_deleting_rows_makes_room(running, space):
    running.rewrite(f"a write namespace={space} max_bytes=1MiB")
    client = running.client("a")
    table = client.table("docs")

    def add(first, count):
        table.upsert({"id": np.arange(first, first + count), "v": np.ones((count, 256), "f4")})

    add(0, 700)
    for refused in (lambda: add(700, 400), lambda: client.put("x", floats(400))):
        with pytest.raises(vecreduce.ResourceExhaustedError, match="max_bytes=1048576"):
            refused()
    running.rewrite(f"a write namespace={space} max_bytes=200KiB")
    assert table.count() == 700
    table.delete(np.arange(650))
    add(700, 50)
    assert table.count() == 100


def test_a_full_server_does_not_say_what_others_hold(tmp_path):
    path = tmp_path / "tokens"
    path.write_text("a write namespace=acme\nb write")
    with Server(f"--token_file={path}", "--max_resident_bytes=100KiB") as server:
        shared, messages = Shared(server, path), set()
        for held in (70, 20):
            shared.client("b").put(f"held{held}", floats(held))
            with pytest.raises(vecreduce.ResourceExhaustedError) as refusal:
                shared.client("a").put("x", floats(40))
            messages.add(str(refusal.value))
        assert len(messages) == 1


def test_earlier_data_and_plain_lines_are_in_the_default_namespace(tmp_path):
    folder = f"--data_dir={tmp_path}/data"
    with Server(folder) as server, vecreduce.Client(server.address) as client:
        client.put("old", floats(1))
    path = tmp_path / "tokens"
    path.write_text("a read\nb admin namespace=default\nc admin namespace=acme")
    with Server(folder, f"--token_file={path}") as server:
        assert [len(Shared(server, path).client(token).list()) for token in "abc"] == [1, 1, 0]


def test_a_handle_stays_in_its_namespace(running):
    running.rewrite("a write namespace=ha\nreader read namespace=ha\nb write namespace=hb")
    ours, reader, theirs = map(running.client, ["a", "reader", "b"])
    handle = ours.put("x", [1.0])
    theirs.put("x", [2.0])
    for client in ours, theirs:
        client.table("t").upsert({"id": [1], "n": [5]})
    assert reader.get(handle).tolist() == [1.0]
    assert theirs.get(theirs.put("copy", handle)).tolist() == [1.0]
    borrowed = reader.with_options(metadata={"authorization": "Bearer b"})
    for use in theirs.get, theirs.delete, theirs.reduce, borrowed.get:
        with pytest.raises(vecreduce.FailedPreconditionError, match="another token"):
            use(handle)
    with pytest.raises(vecreduce.FailedPreconditionError, match="another token"):
        theirs.reduce(ours.table("t")["n"])

    running.rewrite("rotated write namespace=ha\nb write namespace=hb")
    for _ in "revoked", "closed":
        assert running.client("rotated").get(handle).tolist() == [1.0]
        with pytest.raises(vecreduce.FailedPreconditionError, match="another token"):
            theirs.delete(handle)
        ours.close()
    assert theirs.get("x").tolist() == [2.0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\ufeffsecret\r\n", ""),
        ('# ours\n\n"secret" read namespace=a  # for dashboards\n', ""),
        ("secret read\nsecret2 write\n", "has 2 tokens"),
        ("\n", "has 0 tokens"),
    ],
)
def test_the_command_takes_a_token_or_its_line(running, tmp_path, capsys, text, cause):
    running.rewrite("secret read namespace=a")
    (tmp_path / "token").write_bytes(text.encode())
    status = main(["list", f"--server={running.server.address}", f"--token-file={tmp_path}/token"])
    said = capsys.readouterr().err
    assert status == bool(cause)
    assert cause in said
    assert "secret" not in said
