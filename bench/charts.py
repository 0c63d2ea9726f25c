"""Draws the charts of docs/performance.md from the JSON that ./run bench writes."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.figure import Figure

BENCH = Path(__file__).resolve().parent
DOCS = BENCH.parent / "docs"
OPERATIONS = {"normalize": "Normalize", "argmax": "ArgMax", "sum": "Sum"}
LENGTHS = {n: n for n in ("4", "25", "128", "400", "769", "4096")} | {
    "65536": "$2^{16}$",
    "16777216": "$2^{24}$",
}
CONTENDERS = {
    "vecreduce": ("vecreduce", "#0b6e4f"),
    "torch.compile": ("PyTorch, compiled", "#d9822b"),
    "torch": ("PyTorch, eager", "#e8b98a"),
    "cub": ("CUB", "#5b7fb4"),
}
SERVERS = {"vecreduce": ("Batching on", "#0b6e4f"), "unbatched": ("Batching off", "#b23a48")}


def bandwidth_by_length(results: Path) -> Figure:
    seconds: dict[str, dict[str, float]] = defaultdict(dict)
    moved = {}
    for line in map(json.loads, results.read_text().splitlines()):
        seconds[line["case"]][line["who"]] = line["seconds"]
        if "bytes" in line:
            moved[line["case"]] = line["bytes"]
    ((card, copy_seconds),) = seconds["copy"].items()
    copy_rate = moved["copy"] / copy_seconds

    figure, panels = plt.subplots(1, 3, figsize=(11, 3.4), sharey=True, layout="constrained")
    for panel, (operation, title) in zip(panels, OPERATIONS.items(), strict=True):
        cases = [f"{operation}/FLOAT32/{length}" for length in LENGTHS]
        for who, (label, color) in CONTENDERS.items():
            if who in seconds[cases[0]]:
                shares = [100 * moved[case] / seconds[case][who] / copy_rate for case in cases]
                width = 2.5 if who == "vecreduce" else 1.2
                panel.plot(
                    list(LENGTHS.values()), shares, "o-", ms=4, lw=width, c=color, label=label
                )
        panel.set(title=title, xlabel="Vector length", ylim=(0, 125))
        panel.grid(alpha=0.25)
    panels[0].set_ylabel("% of copy bandwidth")
    figure.legend(*panels[-1].get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(f"1 GiB of FLOAT32 on an {card}")
    return figure


def latency_by_load(results: Path) -> Figure:
    serving = json.loads(results.read_text())
    figure, panel = plt.subplots(figsize=(7.5, 3.6), layout="constrained")
    for name, (label, color) in SERVERS.items():
        points = serving["rows"]["curve"][name]
        rates = [point["calls_per_second"] for point in points]
        for quantile, style in (("p50", "o-"), ("p99", "o--")):
            latencies = [point["latency_ms"][quantile] for point in points]
            panel.plot(rates, latencies, style, ms=4, c=color, label=f"{label}, {quantile}")
        peak = serving["rows"]["search"][name]["calls_per_second"]
        panel.axvline(peak, ls=":", c=color, label=f"{label}, peak")
    sizes = serving["sizes"]
    panel.set(
        title=f"Top 10 of {sizes['corpus_rows']:,} rows of {sizes['dim']} FLOAT16, one query a call"
        f"\n{serving['machine']['device']}",
        xlabel="Calls a second",
        ylabel="Latency, ms",
        xscale="log",
        ylim=(0, None),
    )
    panel.grid(alpha=0.25)
    figure.legend(loc="outside right center")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=BENCH / "results", help="folder of JSON")
    parser.add_argument("--output", type=Path, default=DOCS, help="folder for the charts")
    args = parser.parse_args()
    bandwidth_by_length(args.results / "kernels.jsonl").savefig(
        args.output / "bandwidth.png", dpi=110
    )
    latency_by_load(args.results / "serving.json").savefig(args.output / "latency.png", dpi=110)


if __name__ == "__main__":
    main()
