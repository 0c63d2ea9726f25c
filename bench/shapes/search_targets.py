"""Fixed large searches, whose times docs/performance.md quotes.

VECREDUCE_EMBEDDINGS adds searches of real rows: it names .npy files from embed_text.py, as PATH
names folders.
"""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import search_trial
from harness import Case
from search_trial import Search, case

PEER = search_trial.PEER
MILLION = 1_000_000


def cases(random: np.random.Generator, count: int) -> Iterator[Case]:
    for dtype, queries in (
        ("float16", 1),
        ("float16", 64),
        ("float16", 256),
        ("float16", 1024),
        ("float32", 64),
        ("float32", 1024),
    ):
        yield case(Search(queries, MILLION, 768, 10, dtype))
    yield case(Search(64, MILLION, 768, 4096))
    yield case(Search(1024, MILLION, 768, 10, candidates=1000))
    yield case(Search(1720, 2_700_000, 100, 10, kept=0.01))
    yield case(Search(MILLION, 1024, 128, 1, metric="squared_euclidean"))
    yield case(Search(16_384, 16_384, 768, 0, "float32", "dot"))
    for path in filter(None, os.environ.get("VECREDUCE_EMBEDDINGS", "").split(os.pathsep)):
        vectors = torch.from_numpy(np.load(path))
        rows, width = vectors.shape
        for k in (10, 100):
            yield case(Search(256, rows - 256, width, k), vectors, f", {Path(path).stem}")
