"""What the supervisor adds to a request, over an engine that costs next to nothing.

python -m tests.benchmarks.overhead
"""

import asyncio
import http.client
import json
import statistics
import tempfile
import time
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import grpc
import psutil

from hostler_sdk.v1.backend_pb2 import BackendGenerateRequest, GenerateRequest
from hostler_sdk.v1.backend_pb2_grpc import BackendStub
from tests.support.server import Server

_SAMPLES = 2000
_REQUESTS = 4096


def latencies(server, model):
    """Median milliseconds for a one-token answer: straight from the backend, and through each front."""
    socket = psutil.Process(server.admin("load", model).json()["pid"]).environ()["HOSTLER_SOCKET"]
    request = GenerateRequest(model=model, prompt="x", max_tokens=1, sampling={"temperature": 0})
    body = json.dumps({"model": model, "prompt": "x", "max_tokens": 1}).encode()
    connection = http.client.HTTPConnection(urlsplit(server.url).netloc)

    def over_http():
        connection.request("POST", "/v1/completions", body)
        assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 1

    with grpc.insecure_channel(f"unix:{socket}") as channel:
        backend = BackendStub(channel)
        ways = {
            "backend": lambda: list(backend.Generate(BackendGenerateRequest(request=request))),
            "HTTP": over_http,
            "gRPC": lambda: list(server.manager.Generate(request)),
        }
        times = {name: [] for name in ways}
        for _ in range(_SAMPLES):
            for name, ask in ways.items():
                started = time.perf_counter()
                ask()
                times[name].append(1000 * (time.perf_counter() - started))
    return {name: statistics.median(values) for name, values in times.items()}


async def cost_per_request(server, model, streams):
    """The supervisor's CPU milliseconds for one streamed answer of 8 tokens."""
    process, remaining = psutil.Process(server.process.pid), iter(range(_REQUESTS))
    body = {"model": model, "prompt": "x", "max_tokens": 8, "stream": True}
    async with aiohttp.ClientSession(
        server.url, connector=aiohttp.TCPConnector(limit=0)
    ) as session:

        async def client():
            for _ in remaining:
                async with session.post("/v1/completions", json=body) as reply:
                    assert (await reply.read()).endswith(b"[DONE]\n\n")

        before = sum(process.cpu_times()[:2])
        await asyncio.gather(*(client() for _ in range(streams)))
        return 1000 * (sum(process.cpu_times()[:2]) - before) / _REQUESTS


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, Server(Path(folder)) as server:
        print(
            f"idle: {psutil.Process(server.process.pid).memory_info().rss / 10**6:.0f} MB resident"
        )
        model = server.script(
            {"parameters": {"temperature": 0}}, first={"quiet": True, "concurrency": 256}
        )
        medians = latencies(server, model)
        for front in ("HTTP", "gRPC"):
            print(
                f"{front}: {medians[front] - medians['backend']:.2f} ms on top of the backend's {medians['backend']:.2f} ms"
            )
        few, many = (asyncio.run(cost_per_request(server, model, streams)) for streams in (16, 256))
        print(
            f"CPU per request: {few:.2f} ms at 16 streams, {many:.2f} ms at 256, ratio {many / few:.2f}"
        )
