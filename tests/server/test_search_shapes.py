"""Searches of random shapes give what a stable sort of all their pairs' scores gives."""

import math
import os

import numpy as np
import pytest

import vecreduce
from support import Server

# A GPU takes its faster ways only for more work.
MOST_TERMS = 2e9 if os.environ.get("VECREDUCE_TEST_BACKEND") == "cuda" else 2e7
DTYPES = ["float32", "float16", "float64", "int8", "uint8", "int64"]
METRICS = ["cosine", "dot", "euclidean", "squared_euclidean"]


@pytest.fixture(scope="module")
def client():
    with Server("--in_memory") as server, vecreduce.Client(server.address) as connected:
        yield connected


def between(random, low, high):
    return round(math.exp(random.uniform(math.log(low), math.log(high))))


def draw_rows(random, count, width, dtype):
    rows = random.standard_normal((count, width), dtype=np.float32)
    if random.random() < 0.3:  # copies, which tie
        rows = rows[random.integers(max(count // 10, 1), size=count)]
    if "int" in dtype:
        rows = np.clip(rows * 40, -127, 127) + (128 if dtype == "uint8" else 0)
    return rows.astype(dtype)


@pytest.mark.parametrize("seed", range(4))
def test_searches_equal_a_sort_of_all_pairs(client, seed):
    random = np.random.default_rng(seed)
    for _ in range(12):
        m = n = width = math.inf
        while m * n > 2e6 or m * n * width > MOST_TERMS or (m + n) * width > 2e6:
            m, n, width = (between(random, 1, most) for most in (2000, 100_000, 3000))
        dtype, metric = random.choice(DTYPES), random.choice(METRICS)
        queries = draw_rows(random, m, width, dtype)
        corpus = client.put("corpus", draw_rows(random, n, width, dtype))
        scores = client.similarity(queries, corpus, metric).scores
        sign = -1 if metric in ("cosine", "dot") else 1

        k = between(random, 1, min(n + 2, 10_000))
        options, allowed = {"top_k": k}, np.ones((m, n), bool)
        if random.random() < 0.3:
            options["mask"] = random.random(n) < between(random, 1, 1000) / 1000
            allowed &= options["mask"]
        if random.random() < 0.3:
            options["candidates"] = random.integers(-1, n, (m, between(random, 2, n + 2)))
            listed = np.zeros((m, n + 1), bool)
            np.put_along_axis(listed, options["candidates"], True, axis=1)
            allowed &= listed[:, :n]
        if random.random() < 0.3:
            options["threshold"] = float(sign * np.sort(sign * scores[0])[min(k, n) - 1])
            allowed &= sign * scores <= sign * options["threshold"]
            if random.random() < 0.5:
                k = n
                del options["top_k"]

        order = np.argsort(np.where(allowed, sign * scores, np.inf), axis=1, kind="stable")[:, :k]
        matches = np.take_along_axis(allowed, order, axis=1)
        found = client.similarity(queries, corpus, metric, **options)
        case = (m, n, width, dtype, metric, k, list(options))
        kept = found.indices >= 0
        counts = kept.sum(axis=1) if found.offsets is None else np.diff(found.offsets)
        assert np.array_equal(counts, matches.sum(axis=1)), case
        assert np.array_equal(found.indices[kept], order[matches]), case
        expected = np.take_along_axis(scores, order, axis=1)[matches]
        assert found.scores[kept].tobytes() == expected.tobytes(), case
