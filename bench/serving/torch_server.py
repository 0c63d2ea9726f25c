"""The peer: PyTorch behind grpc.aio, batching whichever calls are waiting.

It serves just what the benchmark sends: raw FLOAT32 rows for Normalize, and cosine `top_k` searches
of one corpus. It takes the shortcuts that such a server would, normalizing the corpus once and
scoring in FLOAT16 on a GPU.
"""

import argparse
import asyncio
import sys
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import grpc
import numpy as np
import torch
from numpy.typing import NDArray

from api import NO_SIZE_LIMITS, SERVICE, Api, to_array, to_tensor

Arrays = list[NDArray[Any]]
Compute = Callable[[torch.Tensor], list[torch.Tensor]]


class Batcher:
    """Stacks the rows of waiting calls, and computes on a thread while more calls arrive."""

    def __init__(self, compute: Compute, device: str, max_batch: int) -> None:
        self._compute = compute
        self._device = device
        self._max_batch = max_batch
        self._waiting: asyncio.Queue[tuple[NDArray[Any], asyncio.Future[Arrays]]] = asyncio.Queue()
        self._task = asyncio.create_task(self._run())

    async def submit(self, rows: NDArray[Any]) -> Arrays:
        answer: asyncio.Future[Arrays] = asyncio.get_running_loop().create_future()
        self._waiting.put_nowait((rows, answer))
        return await answer

    async def _run(self) -> None:
        while True:
            batch = [await self._waiting.get()]
            while len(batch) < self._max_batch and not self._waiting.empty():
                batch.append(self._waiting.get_nowait())
            results = await asyncio.to_thread(self._launch, [rows for rows, _ in batch])
            begin = 0
            for rows, answer in batch:
                if not answer.cancelled():
                    answer.set_result([result[begin : begin + len(rows)] for result in results])
                begin += len(rows)

    def _launch(self, inputs: Arrays) -> Arrays:
        with torch.inference_mode():
            stacked = torch.from_numpy(np.concatenate(inputs)).to(self._device)
            return [result.cpu().numpy() for result in self._compute(stacked)]


class Service:
    def __init__(self, api: Api, corpus: Path, device: str, max_batch: int) -> None:
        self._normalized = api.message("NormalizeResponse")
        self._found = api.message("SimilarityResponse")
        self._device = device
        self._max_batch = max_batch
        self._batchers: dict[Hashable, Batcher] = {}
        dtype = torch.float16 if device == "cuda" else torch.float32
        self._corpus = torch.from_numpy(np.load(corpus)).to(device, dtype)
        self._corpus /= self._corpus.norm(dim=1, keepdim=True)

    def _batcher(self, key: Hashable, compute: Compute) -> Batcher:
        if key not in self._batchers:
            self._batchers[key] = Batcher(compute, self._device, self._max_batch)
        return self._batchers[key]

    async def normalize(self, request: Any, _context: object) -> Any:
        def compute(rows: torch.Tensor) -> list[torch.Tensor]:
            norms = rows.norm(dim=1)
            return [rows / norms[:, None], norms]

        rows = to_array(request.input)
        unit, norms = await self._batcher(("normalize", rows.shape[1]), compute).submit(rows)
        return self._normalized(normalized=to_tensor(unit), norms=to_tensor(norms))

    async def similarity(self, request: Any, _context: object) -> Any:
        k = request.top_k

        def compute(queries: torch.Tensor) -> list[torch.Tensor]:
            unit = torch.nn.functional.normalize(queries, dim=1).to(self._corpus.dtype)
            scores, indices = (unit @ self._corpus.T).topk(k, dim=1)
            return [scores.float(), indices]

        queries = to_array(request.queries)
        scores, indices = await self._batcher(("search", k), compute).submit(queries)
        return self._found(scores=to_tensor(scores), indices=to_tensor(indices))


async def serve(arguments: argparse.Namespace) -> None:
    api = Api(arguments.descriptors)
    service = Service(api, arguments.corpus, arguments.device, arguments.max_batch_requests)
    handlers = {
        name: grpc.unary_unary_rpc_method_handler(
            method,
            request_deserializer=api.message(f"{name}Request").FromString,
            response_serializer=api.message(f"{name}Response").SerializeToString,
        )
        for name, method in (("Normalize", service.normalize), ("Similarity", service.similarity))
    }
    server = grpc.aio.server(options=NO_SIZE_LIMITS)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"ready: listen=127.0.0.1:{port} torch={torch.__version__}", file=sys.stderr, flush=True)
    await server.wait_for_termination()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--descriptors", type=Path, required=True)
    parser.add_argument("--corpus", type=Path, required=True, help="a .npy file")
    parser.add_argument("--device", choices=["cuda", "cpu"], required=True)
    parser.add_argument("--max_batch_requests", type=int, default=1024)
    asyncio.run(serve(parser.parse_args()))


if __name__ == "__main__":
    main()
