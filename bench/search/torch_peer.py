"""PyTorch on the main cases of bench-search: a line of JSON for each.

It is given the easier job: rows normalized beforehand, queries and results on the device, and
FLOAT16 scores for a FLOAT16 corpus.
"""

import json
import statistics
from collections.abc import Callable
from functools import partial

import torch

ROWS, WIDTH, K = 1_000_000, 768, 10


def search(queries: torch.Tensor, corpus: torch.Tensor) -> torch.Tensor:
    return (queries @ corpus.T).topk(K, dim=1).indices


def median_seconds(function: Callable[[], object]) -> float:
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(9)]
    for start, stop in events:
        start.record()
        function()
        stop.record()
    torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(stop) for start, stop in events)) / 1e3


def main() -> None:
    unit_rows = torch.nn.functional.normalize(torch.randn(ROWS, WIDTH, device="cuda"))
    for dtype in ("FLOAT16", "BFLOAT16", "FLOAT32"):
        corpus = unit_rows.to(getattr(torch, dtype.lower()))
        for count in (1, 64, 256, 1024):
            queries = corpus[:count].clone()
            if search(queries, corpus)[:, 0].tolist() != list(range(count)):
                raise SystemExit("a row was not its own closest match")
            case = f"search/random/{dtype}/{ROWS}x{WIDTH}/{count}"
            seconds = median_seconds(partial(search, queries, corpus))
            print(
                json.dumps({"case": case, "who": "torch", "seconds": seconds}),
                flush=True,
            )


if __name__ == "__main__":
    main()
