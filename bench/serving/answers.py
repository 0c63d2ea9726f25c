"""The corpus, and the checks that a server passes before it is timed."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray

from api import NO_SIZE_LIMITS, Api, to_array, to_tensor
from programs import BenchmarkError

K = 10

_QUERIES = 8
_REPEATS = 8  # of each query at once, so that the checked calls are batched
_BLOCK_ROWS = 1024
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Corpus:
    path: Path  # its stem is the tensor's name
    queries: NDArray[np.float32]
    cosines: NDArray[np.float64]  # of each query with each row


def make_corpus(path: Path, rows: int, dim: int) -> Corpus:
    """Writes Gaussian FLOAT16 rows as a .npy file, and scores some queries by brute force."""
    queries = np.random.default_rng(0).standard_normal((_QUERIES, dim), np.float32)
    unit = queries / np.linalg.norm(queries.astype(np.float64), axis=1, keepdims=True)
    with path.open("wb", buffering=0) as file:
        header = {"descr": "<f2", "fortran_order": False, "shape": (rows, dim)}
        np.lib.format.write_array_header_1_0(file, header)
        start = file.tell()

        def write_block(begin: int) -> NDArray[np.float64]:
            shape = (min(_BLOCK_ROWS, rows - begin), dim)
            block = np.random.default_rng(1 + begin).standard_normal(shape, np.float32)
            stored = block.astype("<f2")
            os.pwrite(file.fileno(), stored.data, start + begin * dim * stored.itemsize)
            wide = stored.astype(np.float64)
            # einsum stays on this thread, where BLAS would start its own.
            dots = np.einsum("qd,nd->qn", unit, wide)
            return np.asarray(dots / np.sqrt(np.einsum("nd,nd->n", wide, wide)))

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            blocks = list(pool.map(write_block, range(0, rows, _BLOCK_ROWS)))
    return Corpus(path, queries, np.concatenate(blocks, axis=1))


def _expect_close(what: str, actual: NDArray[Any], expected: NDArray[Any], within: float) -> None:
    if actual.shape != expected.shape or not np.allclose(actual, expected, rtol=0, atol=within):
        raise BenchmarkError(f"wrong {what}:\n{actual}\nexpected, within {within}:\n{expected}")


def check(api: Api, address: str, corpus: Corpus, *, within: float, streamed: bool) -> None:
    """Compares searches and normalized rows with float64 NumPy. Near-ties may come in any order."""
    raw = {"raw": True}
    searches = [
        api.message("SimilarityRequest")(
            queries=to_tensor(query[None]), corpus={"name": corpus.path.stem}, top_k=K, output=raw
        )
        for query in corpus.queries
    ] * _REPEATS
    rows = np.random.default_rng(0).standard_normal((1400, corpus.queries.shape[1]), np.float32)

    with grpc.insecure_channel(address, NO_SIZE_LIMITS) as channel:
        for part in (rows[:1], rows):
            request = api.message("NormalizeRequest")(input=to_tensor(part), output=raw)
            reply = api.method(channel, "Normalize")(request, timeout=_TIMEOUT_SECONDS)
            unit = part / np.linalg.norm(part.astype(np.float64), axis=1, keepdims=True)
            _expect_close("normalized rows", to_array(reply.normalized), unit, 2e-6)

        search = api.method(channel, "Similarity")
        calls = [search.future(request, timeout=_TIMEOUT_SECONDS) for request in searches]
        replies = [(i, call.result()) for i, call in enumerate(calls)]
        if streamed:
            wrap = api.message("StreamRequest")
            messages = (wrap(id=i, similarity=request) for i, request in enumerate(searches))
            stream = api.method(channel, "Stream")(messages, timeout=_TIMEOUT_SECONDS)
            replies += [(message.id, message.similarity) for message in stream]

    if len(replies) != len(searches) * (1 + streamed) or not all(r.scores.data for _, r in replies):
        raise BenchmarkError("a streamed search failed or went unanswered")
    best = -np.sort(np.partition(-corpus.cosines, K, axis=1)[:, :K], axis=1)
    for i, reply in replies:
        query = i % _QUERIES
        found = corpus.cosines[query, to_array(reply.indices)[0]]
        _expect_close("best rows", found, best[query], within)
        _expect_close("scores", to_array(reply.scores)[0], found, within)
