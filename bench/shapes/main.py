#!/usr/bin/env python3
"""Times calls of many shapes beside a peer, and sums up who wins by how much.

Inputs are resident and results are stored. Each answer is checked before it is timed.
"""

import argparse
import importlib
import json
import statistics
import sys
from dataclasses import asdict
from pathlib import Path

sys.path.extend(str(Path(__file__).parents[2] / p) for p in ("bench/serving", "client/python/src"))

import numpy as np

import vecreduce
from harness import Bench, Figure
from programs import serving

# Each is a module of this folder, with a PEER and `cases(random, count)`.
FAMILIES = {
    "groups": "random group-bys, poolings, top-k and reductions down columns, beside PyTorch",
    "targets": "fixed large cases of the same kinds, beside PyTorch",
    "frames": "group-bys beside pandas, for the CPU backend",
    "searches": "random searches, beside PyTorch",
    "search_targets": "fixed large searches, beside PyTorch",
    "beside_faiss": "searches beside Faiss, for the CPU backend",
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    families = "; ".join(f"{name}: {about}" for name, about in FAMILIES.items())
    parser.add_argument("--family", choices=FAMILIES, default="groups", help=families)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=30, help="how many random shapes")
    parser.add_argument("--only", default="", help="comma-separated parts of case names")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--server", type=Path, default=Path("build/bin/vecreduce-server"))
    parser.add_argument("--flag", action="append", default=[], help="such as backend=cpu")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    return parser.parse_args()


def show(figure: Figure) -> None:
    times = f"{figure.device_ms:10.3f}{figure.call_ms:10.3f}{figure.peer_ms:10.3f}"
    print(f"{times}{figure.speedup:9.2f}x  {figure.case}", flush=True)


def main() -> None:
    args = parse_arguments()
    family = importlib.import_module(args.family)
    flags = ["listen=127.0.0.1:0", "metrics_listen=127.0.0.1:0", "in_memory", *args.flag]
    figures = []
    with (
        serving([args.server, *(f"--{flag}" for flag in flags)]) as server,
        vecreduce.Client(server.address) as client,
    ):
        device = client.get_info().device
        print(f"{device}, beside {family.PEER}\n device ms   call ms   peer ms   speedup  case")
        bench = Bench(server, client, args.repeats)
        fixed_ms = bench.fixed_ms()
        for name, set_up in family.cases(np.random.default_rng(args.seed), args.count):
            if any(part in name for part in args.only.split(",")):
                figures.append(bench.measure(name, set_up(bench)))
                show(figures[-1])
    if not figures:
        sys.exit(f"no case's name contains any of: {args.only}")

    mean = statistics.geometric_mean(figure.speedup for figure in figures)
    wins = sum(figure.speedup > 1 for figure in figures)
    print(f"\nFaster on {wins} of {len(figures)}, with a geometric mean of {mean:.2f}x. The worst:")
    for figure in sorted(figures, key=lambda figure: figure.speedup)[:3]:
        show(figure)
    whole = statistics.geometric_mean((f.peer_ms + fixed_ms) / f.call_ms for f in figures)
    print(f"For whole calls, if the peer too pays a call's {fixed_ms:.2f} ms, it is {whole:.2f}x.")
    if args.json:
        report = {"family": args.family, "seed": args.seed, "device": device, "peer": family.PEER}
        report |= {"fixed_ms": fixed_ms, "whole_calls": whole}
        report |= {"geometric_mean": mean, "figures": [asdict(figure) for figure in figures]}
        args.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
