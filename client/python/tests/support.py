"""Real servers and outside tools for the tests."""

import os
import re
import shutil
import subprocess
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest

ROOT = Path(__file__).resolve().parents[3]
PACKAGE = ROOT / "client/python"
SERVER = Path(os.environ.get("VECREDUCE_SERVER", ROOT / "build/bin/vecreduce-server")).resolve()


class Server:
    """A server process on free loopback ports, stopped at the end of a `with` block."""

    def __init__(self, *flags):
        assert SERVER.exists(), f"{SERVER} is missing: use ./run test, or set VECREDUCE_SERVER"
        backend = os.environ.get("VECREDUCE_TEST_BACKEND", "cpu")
        defaults = [f"--backend={backend}", "--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0"]
        self._data = tempfile.TemporaryDirectory()
        if "--in_memory" not in flags:
            defaults.append(f"--data_dir={self._data.name}")
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen([SERVER, *defaults, *flags], stderr=self._log)
        self.address, self.metrics_address = self._await_ready(Path(self._log.name))

    def log(self):
        return Path(self._log.name).read_text()

    def _await_ready(self, log):
        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            if ready := re.search(r"ready: listen=(\S+) metrics_listen=(\S+)\s", log.read_text()):
                return ready.groups()
            time.sleep(0.01)
        self.kill()
        pytest.fail(f"the server did not start: {log.read_text()}")

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.metrics_address}/metrics") as page:
            lines = page.read().decode().splitlines()
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        series = [line for line in lines if re.match(rf"{name}\b", line)]
        return sum(float(line.split()[-1]) for line in series if all(w in line for w in wanted))

    def calls(self, method):
        return self.metric("grpc_server_started_total", grpc_method=method)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self._data.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()


class Relay(grpc.GenericRpcHandler):
    """Passes calls on to a server, and can lose a reply after the server has done the work."""

    def __init__(self, address):
        self.lost = 0
        self._losses = {}
        self._actions = {}
        self._channel = grpc.insecure_channel(address)
        self._server = grpc.server(ThreadPoolExecutor(4), [self])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def lose_next(self, method, meanwhile=lambda: None):
        self._losses[method] = meanwhile

    def after_next(self, method, action):
        self._actions[method] = action

    def service(self, details):
        def forward(requests, context):
            try:
                replies = list(self._channel.stream_stream(details.method)(requests))
            except grpc.RpcError as failure:
                context.abort(failure.code(), failure.details())
            self._actions.pop(details.method.rpartition("/")[2], lambda: None)()
            if meanwhile := self._losses.pop(details.method.rpartition("/")[2], None):
                meanwhile()
                self.lost += 1
                context.abort(grpc.StatusCode.UNAVAILABLE, "the reply was lost")
            yield from replies

        return grpc.stream_stream_rpc_method_handler(forward)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._server.stop(0).wait()
        self._channel.close()


def need(*programs):
    """Skips the test where a program is missing. In CI that is a failure."""
    if missing := [program for program in programs if not shutil.which(program)]:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"not installed: {', '.join(missing)}")


def run(*command, **options):
    """The standard output of a command that must succeed."""
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, f"{command} failed:\n{done.stdout}\n{done.stderr}"
    return done.stdout


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
