"""vecreduce.local() and `vecreduce serve`."""

import contextlib
import gc
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

import vecreduce
from postgres import STORAGES, storage_flag
from support import PACKAGE, SERVER, wait_until

BACKEND = os.environ.get("VECREDUCE_TEST_BACKEND", "cpu")


@pytest.fixture(autouse=True)
def _environment(monkeypatch, tmp_path):
    monkeypatch.setenv("VECREDUCE_SERVER", str(SERVER))
    monkeypatch.setenv("PYTHONPATH", str(PACKAGE / "src"))
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data-home"))


def local(*args, **flags):
    return vecreduce.local(*args, **{"backend": BACKEND} | flags)


def process_at(address):
    """The /proc folder of the server that listens there, while it runs."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"--listen={address}".encode() in (process / "cmdline").read_bytes().split(b"\0"):
                return process
    return None


def folder_of(address):
    return Path(address.removeprefix("unix:")).parent


@contextlib.contextmanager
def python(*arguments):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = [sys.executable, "-u", *arguments]
    with subprocess.Popen(command, text=True, start_new_session=True, **pipes) as child:
        try:
            yield child
        finally:
            child.kill()


def test_it_is_private_and_leaves_nothing(tmp_path):
    with local() as client:
        assert client.normalize(client.put("docs", [3.0, 4.0])).norms == 5
        assert folder_of(client.address).stat().st_mode & 0o777 == 0o700
        process = process_at(client.address)
        sockets = set()
        for file in (process / "fd").iterdir():
            with contextlib.suppress(OSError):
                sockets.update(re.findall(r"^socket:\[(\d+)", str(file.readlink())))
        assert sockets
        for table in (process / "net").glob("tcp*"):
            assert not sockets & {row.split()[9] for row in table.read_text().splitlines()}
    assert not process.exists()
    assert not folder_of(client.address).exists()
    assert not (tmp_path / "data-home").exists()


def test_a_data_folder_outlives_it_and_serves_one_at_a_time(tmp_path):
    with local(tmp_path / "kept") as client:
        client.put("docs", [3.0, 4.0])
        with pytest.raises(vecreduce.UnavailableError, match=r"(?s)status 1.*cannot start.*kept"):
            local(tmp_path / "kept")
    with local(data_dir=tmp_path / "kept") as client:
        assert client.get("docs").tolist() == [3.0, 4.0]


def test_flags_reach_the_server_and_so_do_its_refusals():
    with local(max_message_bytes="64KiB", log_level="error") as client:
        assert client.get_info().limits["max_message_bytes"] == 65536
    with pytest.raises(vecreduce.UnavailableError, match="--max_k=-1: choose a value"):
        local(max_k=-1)
    with pytest.raises(vecreduce.UnavailableError, match="--data_dir has an empty value"):
        local("")


def test_a_server_that_dies_is_reported():
    client = local(timeout=0.5)
    os.kill(int(process_at(client.address).name), signal.SIGKILL)
    with pytest.raises(vecreduce.UnavailableError, match="killed by signal 9"), client:
        client.get_info()


def test_it_outlives_its_thread_but_not_its_last_client():
    clients = []
    thread = threading.Thread(target=lambda: clients.append(local().with_options(timeout=30)))
    thread.start()
    thread.join()
    gc.collect()
    assert clients[0].normalize([3.0, 4.0]).norms == 5
    address = clients.pop().address
    gc.collect()
    assert not process_at(address)


@pytest.mark.parametrize("name", ["long" * 40, "50% sure?"])
def test_any_temporary_folder_will_do(tmp_path, monkeypatch, name):
    (tmp_path / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / name))
    with local() as client:
        assert client.normalize([3.0, 4.0]).norms == 5


NOTEBOOK = f"""
import os, sys, time, vecreduce
client = vecreduce.local(backend={BACKEND!r})
try:
    print(client.address)
    for _ in range(6000):  # one long wait would miss a signal that comes just before it
        time.sleep(0.01)
    sys.exit("no interrupt came")
except KeyboardInterrupt:
    print(client.normalize([3.0, 4.0]).norms)
if os.fork() != 0:  # a worker, which outlives its parent
    print("forked")
sys.stdin.read()
"""


def test_it_survives_ctrl_c_and_ends_with_a_killed_parent():
    with python("-W", "ignore", "-c", NOTEBOOK) as parent:
        address = parent.stdout.readline().strip()
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.stdout.readline() == "[5.]\n"
        assert "forked\n" in parent.stdout
        assert process_at(address)
        parent.kill()
        wait_until(lambda: not process_at(address))
    (folder_of(address) / "log").unlink()
    folder_of(address).rmdir()


def test_a_client_that_is_left_open_ends_quietly():
    start = f"import vecreduce; client = vecreduce.local(backend={BACKEND!r})"
    with python("-c", f"{start}; client.get_info(); print(client.address)") as parent:
        (address,) = parent.stdout.read().splitlines()
    assert not folder_of(address).exists()


def test_serve_becomes_the_server_and_keeps_its_socket():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        with socket.socket(socket.AF_UNIX) as abandoned:
            abandoned.bind(f"{folder}/socket")
        address = f"unix:{folder}/socket"
        flags = [f"--listen={address}", f"--backend={BACKEND}", "--metrics_listen=", "--in_memory"]
        with python("-m", "vecreduce", "serve", *flags) as server:
            assert any(f"ready: listen={address} " in line for line in server.stdout)
            second = subprocess.run([SERVER, *flags], capture_output=True, text=True, timeout=60)
            assert "the path is taken" in second.stderr
            with vecreduce.Client(address) as client:
                assert client.normalize([3.0, 4.0]).norms == 5
            server.terminate()
            assert server.wait(60) == 0


@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("", "1 to 107 bytes"),
        ("x" * 108, "1 to 107 bytes"),
        ("no/socket", "No such"),
        (".", "taken"),
    ],
)
def test_a_bad_socket_path_is_refused(tmp_path, path, why):
    command = [SERVER, f"--listen=unix:{path}", "--metrics_listen="]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=tmp_path)
    assert done.returncode == 1
    assert why in done.stderr


def test_the_client_alone_says_how_to_get_a_server(monkeypatch, capsys):
    from vecreduce.cli.main import main

    monkeypatch.setenv("VECREDUCE_SERVER", "/no/such/server")
    with pytest.raises(vecreduce.FailedPreconditionError, match="'/no/such/server', which is not"):
        vecreduce.local()
    monkeypatch.delenv("VECREDUCE_SERVER")
    with pytest.raises(vecreduce.FailedPreconditionError, match=r"only .* client .*\./run wheel"):
        vecreduce.local()
    assert main(["serve"]) == 1
    assert "./run wheel" in capsys.readouterr().err


def test_arguments_are_read_as_python_users_write_them(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with local("~/kept", token_file=None, max_k=None) as client:
        assert client.put("x", [1.0]).persistent
    assert (tmp_path / "kept").is_dir()
    assert not (tmp_path / "~").exists()


def test_serve_takes_flags_with_hyphens_like_the_other_commands(tmp_path):
    flags = [
        "--listen=127.0.0.1:0",
        "--metrics-listen=",
        "--in-memory",
        f"--token-file={tmp_path}/a-b",
    ]
    command = [sys.executable, "-m", "vecreduce", "serve", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert f"--token_file={tmp_path}/a-b: No such file" in done.stderr


@pytest.mark.parametrize("storage", STORAGES)
def test_either_storage_outlasts_its_local_server(storage, tmp_path):
    name, value = storage_flag(storage, tmp_path / "data").removeprefix("--").split("=", 1)
    with local(**{name: value}) as client:
        client.put("x", [1.0])
    with local(**{name: value}) as client:
        assert client.get("x").tolist() == [1.0]
