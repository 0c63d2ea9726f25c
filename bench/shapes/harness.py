"""What the families of shapes share: a server, resident inputs, and the clocks of both sides."""

import re
import statistics
import time
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

import vecreduce
from programs import BenchmarkError, Server

_KERNEL_SECONDS = re.compile(r'^vecreduce_stage_seconds_sum\{.*stage="kernel".*\} (\S+)$', re.M)


def host_ms(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1e3


@dataclass(frozen=True)
class Trial:
    """One job, set up on both sides."""

    ours: Callable[[], Any]
    peer: Callable[[], object]
    is_right: Callable[[Any], bool]  # takes what `ours` returned
    peer_clock: Callable[[Callable[[], object]], float] = host_ms


@dataclass(frozen=True)
class Figure:
    case: str
    device_ms: float  # from the first launch to the end of the last
    call_ms: float  # as the client sees it
    peer_ms: float

    @property
    def speedup(self) -> float:
        return self.peer_ms / self.device_ms


@dataclass
class Bench:
    server: Server
    client: vecreduce.Client
    repeats: int
    _names: set[str] = field(default_factory=set)

    def put(self, name: str, rows: ArrayLike) -> vecreduce.Resident:
        """Uploads an input, which lasts until the end of the case."""
        self._names.add(name)
        return self.client.put(name, rows, ttl=3600)

    def store(self, *fields: str) -> dict[str, str]:
        """For a call's `store`, so that results stay on the device as the peer's do."""
        names = {name: f"out.{name}" for name in fields}
        self._names.update(names.values())
        return names

    def measure(self, case: str, trial: Trial) -> Figure:
        """Checks the answer, and then takes the times."""
        if not trial.is_right(trial.ours()):
            raise BenchmarkError(f"{case}: the answer is wrong")
        # Each side runs by itself and warmed up, as it would in a loop.
        trial.ours()
        before = self._device_ms()
        call_ms = statistics.median(host_ms(trial.ours) for _ in range(self.repeats))
        device_ms = (self._device_ms() - before) / self.repeats
        peer_times = [trial.peer_clock(trial.peer) for _ in range(self.repeats + 2)]
        while self._names:
            self.client.delete(self._names.pop())
        return Figure(case, device_ms, call_ms, statistics.median(peer_times[2:]))

    def fixed_ms(self) -> float:
        """What a call takes that has next to nothing to do."""
        one, store = self.put("one", [[1.0]]), self.store("scores", "indices")
        call = partial(self.client.similarity, one, one, top_k=1, store=store)
        return statistics.median(host_ms(call) for _ in range(51))

    def _device_ms(self) -> float:
        url = f"http://{self.server.announced['metrics_listen']}/metrics"
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(url) as reply:
            return sum(map(float, _KERNEL_SECONDS.findall(reply.read().decode()))) * 1e3


# A name, and how to set the case up. Only the cases that are asked for are set up.
Case = tuple[str, Callable[[Bench], Trial]]
