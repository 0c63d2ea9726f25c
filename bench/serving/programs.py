"""Runs servers and the load generator, on loopback, and always stops them."""

import json
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Json = dict[str, Any]

_START_SECONDS = 120
_STOP_SECONDS = 30


class BenchmarkError(Exception):
    """The benchmark cannot give a figure that means anything."""


def flags(values: Mapping[str, object]) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items()]


@dataclass(frozen=True)
class Server:
    pid: int
    announced: dict[str, str]  # the KEY=VALUE words of its ready line

    @property
    def address(self) -> str:
        return self.announced["listen"]

    def host_bytes(self) -> int:
        """Resident memory, pinned buffers included."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(re.findall(r"VmRSS:\s*(\d+)", status)[0]) * 1024


@contextmanager
def _running(command: Sequence[object], **streams: Any) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen([str(word) for word in command], **streams) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def serving(command: Sequence[object]) -> Iterator[Server]:
    """Starts a program that logs `ready: listen=HOST:PORT`."""
    with tempfile.NamedTemporaryFile() as log, _running(command, stderr=log) as process:
        deadline = time.monotonic() + _START_SECONDS
        while not (ready := re.search(r"ready: (.*)\n", Path(log.name).read_text())):
            if process.poll() is not None or time.monotonic() > deadline:
                raise BenchmarkError(f"{command[0]} did not start:\n{Path(log.name).read_text()}")
            time.sleep(0.02)
        yield Server(process.pid, dict(re.findall(r"(\w+)=(\S+)", ready[1])))
        if process.poll() is not None:
            text = Path(log.name).read_text()
            raise BenchmarkError(f"{command[0]} ended under load:\n{text}")


@dataclass(frozen=True)
class Load:
    """vecreduce-load. A run in which any call fails is an error."""

    program: Path
    seconds: float

    def run(self, server: Server, options: Mapping[str, object]) -> Json:
        with self._start(server, options, self.seconds) as process:
            return self._report(process)

    @contextmanager
    def beside(self, server: Server, options: Mapping[str, object]) -> Iterator[Json]:
        """Keeps a load going for the block. What it yields holds the report afterwards."""
        report: Json = {}
        with self._start(server, options, 10 * self.seconds + _STOP_SECONDS) as process:
            time.sleep(0.5)  # to make its requests and connect
            yield report
            process.send_signal(signal.SIGINT)
            report.update(self._report(process))

    def _start(
        self, server: Server, options: Mapping[str, object], seconds: float
    ) -> AbstractContextManager[subprocess.Popen[bytes]]:
        common = {
            "server": server.address,
            "metrics": server.announced.get("metrics_listen", ""),
            "duration": f"{seconds}s",
            "warmup": f"{min(self.seconds / 4, 1)}s",
            "grace": f"{_STOP_SECONDS}s",
            "progress": False,
            "json": True,
        }
        return _running([self.program, *flags({**common, **options})], stdout=subprocess.PIPE)

    @staticmethod
    def _report(process: subprocess.Popen[bytes]) -> Json:
        output = process.communicate()[0].decode()
        if process.returncode != 0:
            raise BenchmarkError(f"this failed: {process.args!r}\n{output}")
        report: Json = json.loads(output)
        if report["calls"] == 0:
            raise BenchmarkError(f"no call ended in time; raise --seconds: {process.args!r}")
        return report


def device_bytes() -> int:
    """The memory in use on the first GPU, by all processes."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query)) << 20
