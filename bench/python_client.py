"""Times the Python client beside bare grpcio calls that do the same work, and prints JSON.

A bare call also goes from a NumPy array to NumPy arrays. The two take turns against one server, so
that changes in the machine's load fall on both.
"""

import argparse
import asyncio
import json
import os
import platform
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "client/python/src"))

import vecreduce  # noqa: E402
from vecreduce.v1 import reduction_pb2, tensor_pb2  # noqa: E402

SHAPES = [(1, 768), (64, 768), (1365, 768), (16384, 768)]
NO_LIMIT = [("grpc.max_receive_message_length", -1)]


def bare_method(channel: Any) -> Any:
    return channel.unary_unary(
        "/vecreduce.v1.ReductionService/Normalize",
        reduction_pb2.NormalizeRequest.SerializeToString,
        reduction_pb2.NormalizeResponse.FromString,
    )


def bare_request(x: NDArray[np.float32]) -> reduction_pb2.NormalizeRequest:
    request = reduction_pb2.NormalizeRequest()
    request.input.dtype = tensor_pb2.DATA_TYPE_FLOAT32
    request.input.shape.extend(x.shape)
    request.input.data = x.tobytes()
    request.output.raw = True
    return request


def bare_result(reply: reduction_pb2.NormalizeResponse) -> list[NDArray[np.float32]]:
    tensors = (reply.normalized, reply.norms)
    return [np.frombuffer(t.data, np.float32).reshape(tuple(t.shape)) for t in tensors]


async def compare(
    bare: Callable[[], Awaitable[Any]], ours: Callable[[], Awaitable[Any]], seconds: float
) -> dict[str, float]:
    np.testing.assert_array_equal((await ours()).normalized, (await bare())[0])
    times: tuple[list[float], list[float]] = ([], [])
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(times[0]) < 5:
        for call, samples in zip((bare, ours), times, strict=True):
            start = time.perf_counter()
            await call()
            samples.append(time.perf_counter() - start)
    bare_us, client_us = (statistics.median(samples) * 1e6 for samples in times)
    ratio = round(client_us / bare_us, 3)
    return {"bare_us": round(bare_us), "client_us": round(client_us), "ratio": ratio}


async def measure(address: str, shape: tuple[int, int], seconds: float) -> dict[str, Any]:
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    with grpc.insecure_channel(address, NO_LIMIT) as channel, vecreduce.Client(address) as client:
        method = bare_method(channel)

        async def bare() -> Any:
            return bare_result(method(bare_request(x)))

        async def ours() -> Any:
            return client.normalize(x)

        blocking = await compare(bare, ours, seconds)

    async with (
        grpc.aio.insecure_channel(address, NO_LIMIT) as aio_channel,
        vecreduce.AsyncClient(address) as async_client,
    ):
        aio_method = bare_method(aio_channel)

        async def bare_aio() -> Any:
            return bare_result(await aio_method(bare_request(x)))

        awaited = await compare(bare_aio, lambda: async_client.normalize(x), seconds)
    return {"shape": shape, "bytes": x.nbytes, "blocking": blocking, "asyncio": awaited}


def measure_uploads(address: str, rows: int) -> dict[str, float]:
    """Beside gRPC sending messages that are ready, which is the most that it carries."""
    x = np.random.default_rng(0).random((rows, 768), np.float32)
    columns = {"id": [f"document-{row}" for row in range(rows)], "embedding": x}
    messages: list[bytes] = []
    for block in np.array_split(x, max(x.nbytes >> 21, 1)):
        message = tensor_pb2.PutRequest(name="" if messages else "x")
        message.rows.CopyFrom(bare_request(block).input)
        messages.append(message.SerializeToString())
    with grpc.insecure_channel(address) as channel, vecreduce.Client(address) as client:
        put: Any = channel.stream_unary("/vecreduce.v1.TensorService/Put")
        table = client.table("x")
        uploads: dict[str, tuple[Callable[[], Any], Callable[[], Any]]] = {
            "bare": (lambda: put(iter(messages)), lambda: client.delete("x")),
            "put": (lambda: client.put("x", x), lambda: client.delete("x")),
            "upsert": (lambda: table.upsert(columns), table.drop),
        }
        times: dict[str, list[float]] = {name: [] for name in uploads}
        for _ in range(5):
            for name, (upload, remove) in uploads.items():
                start = time.perf_counter()
                upload()
                times[name].append(time.perf_counter() - start)
                remove()
    seconds = {name: statistics.median(samples) for name, samples in times.items()}
    rates = {f"{name}_gb_per_s": round(x.nbytes / s / 1e9, 2) for name, s in seconds.items()}
    return {"rows": rows, **rates, "upsert_rows_per_s": round(rows / seconds["upsert"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default=ROOT / "build/bin/vecreduce-server")
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--seconds", type=float, default=2, help="for each comparison")
    parser.add_argument("--upload_rows", type=int, default=250_000, help="of 768 FLOAT32 each")
    args = parser.parse_args()

    flags = [
        f"--backend={args.backend}",
        "--in_memory",
        "--listen=127.0.0.1:0",
        "--metrics_listen=",
    ]
    with subprocess.Popen([args.program, *flags], stderr=subprocess.PIPE, text=True) as server:
        try:
            ready = (re.search(r"ready: listen=(\S+)", line) for line in server.stderr or ())
            address = next((match[1] for match in ready if match), None)
            if address is None:
                sys.exit(f"{args.program} did not start")
            with vecreduce.Client(address) as client:
                device = client.get_info().device
            results = [asyncio.run(measure(address, shape, args.seconds)) for shape in SHAPES]
            uploads = measure_uploads(address, args.upload_rows)
        finally:
            server.terminate()
    versions = {"python": platform.python_version(), "grpcio": grpc.__version__}
    print(
        json.dumps(
            {
                "device": device,
                "cores": os.cpu_count(),
                **versions,
                "normalize": results,
                "upload": uploads,
            },
            indent=1,
        )
    )


if __name__ == "__main__":
    main()
