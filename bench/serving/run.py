#!/usr/bin/env python3
"""Times vecreduce through gRPC beside its peers, after checking their answers, and writes JSON.

rows:
  search   top 10 of a resident FLOAT16 corpus, one query a call, many in flight
  stream   the same on streams
  crowd    the same on streams, with four times as many in flight
  lone     Normalize of one vector, one caller
  large    Normalize of 4 MB messages
  mixed    small calls at a fixed rate beside a caller who sends 1,024-query searches
  curve    search latency against load, with batching on and off

peers:
  null     a gRPC server that does nothing, with payloads of the same sizes; for searches
           also as "ideal", which holds each answer back as scans at copy bandwidth would
  torch    PyTorch behind grpc.aio, batching
  numpy    a local call

Needs numpy, grpcio and protobuf, and torch for that peer.
"""

import argparse
import json
import os
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import grpc

import answers
import local
from api import Api
from programs import BenchmarkError, Json, Load, Server, device_bytes, flags, serving

HERE = Path(__file__).resolve().parent
ROWS = ["search", "stream", "crowd", "lone", "large", "mixed", "curve"]
PEERS = ["null", "numpy", "torch"]

H100_COPY_BYTES_PER_SECOND = 3e12

# Points of the curve, as shares of the server's own peak.
BATCHED_LOADS = [0.02, 0.2, 0.45, 0.7, 0.9]
UNBATCHED_LOADS = [0.2, 0.55, 0.9]


@dataclass(frozen=True)
class Sizes:
    corpus_rows: int
    dim: int
    in_flight: int
    small_calls_per_second: int

    @property
    def large_rows(self) -> int:
        return 1_000_000 // self.dim


SIZES = {
    "cuda": Sizes(corpus_rows=1_000_000, dim=768, in_flight=256, small_calls_per_second=1000),
    "cpu": Sizes(corpus_rows=10_000, dim=384, in_flight=128, small_calls_per_second=100),
}


class Benchmark:
    """Loads one server at a time, so that each has the machine and its memory can be told apart."""

    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self.arguments = arguments
        self.sizes = sizes = SIZES[arguments.backend]
        self.descriptors = arguments.build / "vecreduce.protoset"
        self.api = Api(self.descriptors)
        self.load = Load(arguments.build / "bin/vecreduce-load", arguments.seconds)
        self.corpus = answers.make_corpus(folder / "corpus.npy", sizes.corpus_rows, sizes.dim)
        self.search = {"op": "similarity", "tensor": "corpus", "dim": sizes.dim, "k": answers.K}
        self.normalize = {"op": "normalize", "dim": sizes.dim}
        closed_loops: dict[str, Json] = {
            "search": {**self.search, "in_flight": sizes.in_flight},
            "stream": {**self.search, "in_flight": sizes.in_flight, "stream": True},
            "crowd": {**self.search, "in_flight": 4 * sizes.in_flight, "stream": True},
            "lone": {**self.normalize, "in_flight": 1},
            "large": {**self.normalize, "rows": sizes.large_rows, "in_flight": 16},
        }
        chosen = {*arguments.rows, *(["search"] if "curve" in arguments.rows else [])}
        self.loops = {row: options for row, options in closed_loops.items() if row in chosen}
        self.rows: dict[str, Json] = {}
        self.memory: Json = {}
        self.machine: Json = {"cores": len(os.sched_getaffinity(0))}

    def record(self, row: str, name: str, report: Json) -> Json:
        self.rows.setdefault(row, {})[name] = report
        show(row, name, report)
        return report

    @contextmanager
    def checked(self, name: str, command: Sequence[object]) -> Iterator[Server]:
        """A server whose answers are right, and whose memory is noted before and after the load."""
        ours = name != "torch"
        on_gpu = self.arguments.backend == "cuda"
        others = device_bytes() if on_gpu else 0
        with serving(command) as server:

            def memory() -> Json:
                device = device_bytes() - others if on_gpu else None
                return {"host_bytes": server.host_bytes(), "device_bytes": device}

            ready = memory()
            within = 1e-5 if ours else 1e-3  # the peer scores in FLOAT16
            answers.check(self.api, server.address, self.corpus, within=within, streamed=ours)
            yield server
            self.memory[name] = {"ready": ready, "after_load": memory()}

    def our_command(self, **more: object) -> list[object]:
        options = {
            "backend": self.arguments.backend,
            "in_memory": "true",
            "listen": "127.0.0.1:0",
            "metrics_listen": "127.0.0.1:0",
            "preload_dir": self.corpus.path.parent,
        }
        return [self.arguments.build / "bin/vecreduce-server", *flags({**options, **more})]

    def run_ours(self) -> None:
        with self.checked("vecreduce", self.our_command()) as server:
            with grpc.insecure_channel(server.address) as channel:
                info = self.api.method(channel, "GetInfo")(self.api.message("GetInfoRequest")())
            self.machine |= {"device": info.device, "vecreduce": info.version}
            for row, options in self.loops.items():
                self.run_rounds(server, row, options)
            if "mixed" in self.arguments.rows:
                self.run_mixed(server)
            if "curve" in self.arguments.rows:
                self.run_curve(server, "vecreduce", BATCHED_LOADS)
        if "curve" in self.arguments.rows:
            with self.checked("unbatched", self.our_command(max_batch_requests=1)) as server:
                self.record("search", "unbatched", self.load.run(server, self.loops["search"]))
                self.run_curve(server, "unbatched", UNBATCHED_LOADS)

    def run_rounds(self, server: Server, row: str, options: Json) -> None:
        """Takes turns with the null server, since a host's speed drifts. The median counts."""
        rounds: dict[str, list[Json]] = defaultdict(list)
        for _ in range(self.arguments.rounds):
            ours = self.load.run(server, options)
            rounds["vecreduce"].append(ours)
            for name, variant in self.null_servers(options, ours).items():
                with serving([self.arguments.build / "bin/null_server", *flags(variant)]) as null:
                    rounds[name].append(self.load.run(null, options))
        for name, reports in rounds.items():
            ranked = sorted(reports, key=lambda report: report["calls_per_second"])
            rates = [report["calls_per_second"] for report in reports]
            self.record(row, name, {**ranked[len(ranked) // 2], "rounds_calls_per_second": rates})

    def null_servers(self, options: Json, ours: Json) -> dict[str, Json]:
        """The flags of each."""
        if "null" not in self.arguments.peers:
            return {}
        reply_bytes = round(ours["bytes_received_per_second"] / ours["calls_per_second"])
        null = {"listen": "127.0.0.1:0", "reply_bytes": reply_bytes}
        if options["op"] != "similarity" or self.arguments.backend != "cuda":
            return {"null": null}
        seconds = self.corpus.path.stat().st_size / H100_COPY_BYTES_PER_SECOND
        return {"null": null, "ideal": {**null, "scan_time": f"{seconds:.6f}s"}}

    def run_mixed(self, server: Server) -> None:
        paced = {"rate": self.sizes.small_calls_per_second, "connections": 1}
        heavy = {**self.search, "rows": 1024, "in_flight": 2, "connections": 1, "metrics": ""}
        with self.load.beside(server, heavy) as heavy_report:
            for name, small in (("normalize", self.normalize), ("search", self.search)):
                self.record("mixed", name, self.load.run(server, {**small, **paced}))
        self.record("mixed", "heavy", heavy_report)

    def run_curve(self, server: Server, name: str, loads: Sequence[float]) -> None:
        peak = self.rows["search"][name]["calls_per_second"]
        points = self.rows.setdefault("curve", {})[name] = []
        for share in loads:
            points.append(
                self.load.run(server, {**self.search, "rate": max(round(share * peak), 5)})
            )
            show("curve", name, points[-1])

    def run_torch(self) -> None:
        options = {
            "descriptors": self.descriptors,
            "corpus": self.corpus.path,
            "device": self.arguments.backend,
        }
        command = [sys.executable, HERE / "torch_server.py", *flags(options)]
        with self.checked("torch", command) as server:
            self.machine["torch"] = server.announced["torch"]
            for row, loop in self.loops.items():
                if "stream" not in loop:
                    # It picks kernels and takes memory for each batch size that it meets.
                    warm = {"warmup": "1s"} if row == "search" else {}
                    self.record(row, "torch", self.load.run(server, {**loop, **warm}))

    def run_numpy(self) -> None:
        seconds = self.arguments.seconds / 4
        if "search" in self.loops:
            self.record("search", "numpy", local.search(self.corpus, seconds))
        for row, rows in (("lone", 1), ("large", self.sizes.large_rows)):
            if row in self.loops:
                self.record(row, "numpy", local.normalize(rows, self.sizes.dim, seconds))

    def run(self) -> None:
        self.run_ours()
        for peer, run_peer in (("numpy", self.run_numpy), ("torch", self.run_torch)):
            if peer in self.arguments.peers:
                self.save()  # so that a peer that fails loses only its own figures
                run_peer()
        self.save()

    def save(self) -> None:
        self.arguments.output.write_text(json.dumps(self.results(), indent=1) + "\n")

    def results(self) -> Json:
        return {
            "backend": self.arguments.backend,
            "machine": self.machine,
            "sizes": asdict(self.sizes),
            "rows": self.rows,
            "memory": self.memory,
            "summary": summarize(self.rows),
        }


def summarize(rows: Mapping[str, Json]) -> dict[str, float]:
    """The figures by which serving is judged."""
    summary = {}
    for row, reports in rows.items():
        if row == "lone" and "null" in reports:
            ours, null = (reports[name]["latency_ms"]["p50"] for name in ("vecreduce", "null"))
            summary["lone p50 above null, ms"] = ours - null
        elif "null" in reports:
            ours, null = (reports[name]["calls_per_second"] for name in ("vecreduce", "null"))
            summary[f"{row} throughput, share of null"] = ours / null
        if "ideal" in reports:
            ours, ideal = (reports[name]["calls_per_second"] for name in ("vecreduce", "ideal"))
            summary[f"{row} throughput, share of ideal"] = ours / ideal
        if row in ("search", "stream"):
            summary[f"{row} p99, ms"] = reports["vecreduce"]["latency_ms"]["p99"]
        if row == "mixed":
            for small in ("normalize", "search"):
                summary[f"mixed {small} p99, ms"] = reports[small]["latency_ms"]["p99"]
    return summary


def show(row: str, name: str, report: Json) -> None:
    line = f"{row:7} {name:10} {report['calls_per_second']:10.1f} calls/s"
    for quantile in ("p50", "p99"):
        if quantile in report["latency_ms"]:
            line += f"  {quantile} {report['latency_ms'][quantile]:8.3f} ms"
    if report.get("mean_batch"):
        line += f"  batch {report['mean_batch']:.1f}"
    print(line, flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--backend", choices=SIZES, default="cuda", help="cpu uses a small corpus (default: cuda)")
    add("--rows", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help="default: all")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, metavar="PEER", help="default: all")
    add("--seconds", type=float, default=1.0, help="measured for each point (default: 1)")
    add("--rounds", type=int, default=5, help="turns with the null server (default: 5)")
    add("--build", type=Path, default=HERE.parents[1] / "build", help="the build folder")
    add("--scratch", type=Path, help="where to write the corpus (default: the temporary folder)")
    add("--output", type=Path, default=Path("serving.json"), help="default: serving.json")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be 1 or more")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    try:
        with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
            benchmark = Benchmark(arguments, Path(folder))
            benchmark.run()
    except (BenchmarkError, OSError, grpc.RpcError) as error:
        sys.exit(f"serving benchmark: {error}")
    print()
    for name, value in summarize(benchmark.rows).items():
        print(f"{name:34} {value:.3f}")
    print(f"wrote {arguments.output}")


if __name__ == "__main__":
    main()
