"""Searches on the CPU backend, beside a flat index of Faiss."""

from collections.abc import Iterator
from functools import partial

import faiss
import numpy as np

from harness import Bench, Case, Trial, host_ms

PEER = f"Faiss {faiss.__version__}"
ROWS, WIDTH, K = 500_000, 384, 10


def cases(random: np.random.Generator, count: int) -> Iterator[Case]:
    corpus = random.standard_normal((ROWS, WIDTH), np.float32)
    index = faiss.IndexFlatIP(WIDTH)
    index.add(corpus)

    def set_up(bench: Bench, query_count: int) -> Trial:
        queries = random.standard_normal((query_count, WIDTH), np.float32)
        resident = bench.put("corpus", corpus)

        def peer(blas_threshold: int) -> object:
            faiss.cvar.distance_compute_blas_threshold = blas_threshold
            return index.search(queries, K)[0]

        # Faiss chooses between BLAS and direct loops by a threshold. The faster counts.
        faster = min((partial(peer, threshold) for threshold in (0, 1 << 30)), key=host_ms)
        return Trial(
            lambda: bench.client.similarity(queries, resident, "dot", top_k=K),
            faster,
            lambda found: np.allclose(found.scores, np.asarray(faster()), rtol=1e-5),
        )

    for queries in (1, 64, 512):
        yield (
            f"top {K} for {queries} in {ROWS} x {WIDTH} float32",
            partial(set_up, query_count=queries),
        )
