"""Mixed requests to three scripted models with room for two, while backends are killed and frozen.

python -m tests.benchmarks.chaos [--requests 5000] [--clients 64] [--seed 1]

It starts its own server on loopback, checks every answer's text, and exits 1 if a promise is broken.
"""

import argparse
import asyncio
import contextlib
import json
import os
import signal
import sys
import tempfile
import time
import zlib
from collections import Counter
from pathlib import Path
from random import Random

import aiohttp
import grpc
import psutil

from hostler_sdk.v1.backend_pb2 import GenerateRequest
from hostler_sdk.v1.manager_pb2_grpc import ManagerStub
from tests.support.server import Server

_HANG_SECONDS = 120
_STALL_SECONDS = 3
_MIN_SUCCESS = 0.995
_MAX_GROWTH_MIB = 8


class RefusedError(Exception):
    """The server said that the request failed, which is honest."""


def expected_text(prompt, length):
    """What the scripted engine says at temperature 0."""
    tokens = [256, *prompt.encode()]
    for _ in range(length):
        tokens.append(97 + zlib.crc32(repr((len(tokens), tokens[-64:])).encode()) % 26)
    return bytes(tokens[-length:]).decode()


class Clients:
    """Each way of asking returns the text and its token count; None for the count if the end was missing."""

    def __init__(self, session, manager):
        self._session, self._manager = session, manager

    async def _post(self, model, prompt, length, **fields):
        body = {"model": model, "prompt": prompt, "max_tokens": length, "temperature": 0, **fields}
        async with self._session.post("/v1/completions", json=body) as reply:
            if reply.status != 200:
                raise RefusedError((await reply.json())["error"]["code"])
            return await reply.text()

    async def unary(self, *request):
        reply = json.loads(await self._post(*request))
        return reply["choices"][0]["text"], reply["usage"]["completion_tokens"]

    async def streamed(self, *request):
        body = await self._post(*request, stream=True, stream_options={"include_usage": True})
        events = [json.loads(line[6:]) for line in body.splitlines() if line.startswith("data: {")]
        if "error" in events[-1]:
            raise RefusedError(events[-1]["error"]["code"])
        text = "".join(choice["text"] for event in events for choice in event["choices"])
        return text, events[-1]["usage"]["completion_tokens"] if body.endswith(
            "[DONE]\n\n"
        ) else None

    async def over_grpc(self, model, prompt, length):
        call = self._manager.Generate(
            GenerateRequest(
                model=model, prompt=prompt, max_tokens=length, sampling={"temperature": 0}
            )
        )
        try:
            chunks = [chunk async for chunk in call]
        except grpc.aio.AioRpcError as error:
            raise RefusedError(error.code().name) from None
        finally:
            call.cancel()
        return "".join(chunk.text for chunk in chunks), chunks[-1].finish.usage.completion_tokens


async def one_request(clients, models, random):
    prompt, length = f"request {random.random()}", random.randint(1, 40)
    ask = random.choice([clients.unary, clients.streamed, clients.over_grpc])
    leaves = random.random() < 0.1
    try:
        async with asyncio.timeout(random.uniform(0, 0.3) if leaves else _HANG_SECONDS):
            answer = await ask(random.choices(models, weights=(6, 3, 1))[0], prompt, length)
    except TimeoutError:
        return "left" if leaves else "hung"
    except RefusedError as error:
        return f"failed: {error}"
    return (
        "succeeded" if answer == (expected_text(prompt, length), length) else "wrong or incomplete"
    )


async def sabotage(process, random, interval, faults):
    while True:
        await asyncio.sleep(random.uniform(0.5, 1.5) * interval)
        if children := process.children():
            fault = random.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP])
            with contextlib.suppress(ProcessLookupError):
                os.kill(random.choice(children).pid, fault)
                faults[fault.name] += 1


async def storm(server, models, options):
    process, outcomes, faults, memory = psutil.Process(server.process.pid), Counter(), Counter(), []
    numbers = iter(range(options.requests))
    channel = grpc.aio.insecure_channel(server.grpc_address, [("grpc.enable_http_proxy", 0)])
    async with (
        aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as session,
        channel,
    ):
        clients = Clients(session, ManagerStub(channel))

        async def client():
            for number in numbers:
                outcomes[
                    await one_request(clients, models, Random(f"{options.seed} {number}"))
                ] += 1
                memory.append(process.memory_info().rss / 2**20)

        saboteur = asyncio.create_task(
            sabotage(process, Random(options.seed), options.fault_interval, faults)
        )
        await asyncio.gather(*(client() for _ in range(options.clients)))
        saboteur.cancel()
    return outcomes, faults, memory


def settle(server, models):
    """Unload everything, and count what the supervisor still holds."""
    for model in models:
        server.admin("unload", model)
    time.sleep(3)  # for closed connections to be noticed, and the spare process to be replaced
    return {
        "processes": len(server.children()),
        "descriptors": psutil.Process(server.process.pid).num_fds(),
    }


def run(options):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as sockets:
        flags = ("--max-loaded", 2, "--stall-timeout", _STALL_SECONDS, "--spare")
        with Server(Path(folder), *flags, TMPDIR=sockets) as server:
            models = [
                server.script(first={"step_seconds": 0.002, "quiet": True, "concurrency": 16})
                for _ in range(3)
            ]
            server.complete(models[0])
            before, started = settle(server, models), time.monotonic()
            outcomes, faults, memory = asyncio.run(storm(server, models, options))
            seconds, after = time.monotonic() - started, settle(server, models)
        left = {key: after[key] - before[key] for key in after} | {
            "sockets": len(list(Path(sockets).iterdir()))
        }
    return {
        "seconds": round(seconds),
        "outcomes": dict(outcomes),
        "success rate": outcomes["succeeded"] / (outcomes.total() - outcomes["left"]),
        "faults": dict(faults),
        "loads": len(server.logged(event="model loaded")),
        "left behind": left,
        "supervisor MiB at each fifth": [
            round(memory[len(memory) * n // 5 - 1], 1) for n in range(1, 6)
        ],
        "exit code": server.process.returncode,
    }


def broken_promises(report):
    memory = report["supervisor MiB at each fifth"]
    checks = {
        "a request hung": "hung" in report["outcomes"],
        "an answer was wrong or incomplete": "wrong or incomplete" in report["outcomes"],
        "too many requests failed": report["success rate"] < _MIN_SUCCESS,
        "something was left behind": max(report["left behind"].values()) > 0,
        "memory grew after warm-up": memory[-1] - memory[0] > _MAX_GROWTH_MIB,
        "the server did not exit cleanly": report["exit code"] != 0,
    }
    return [problem for problem, happened in checks.items() if happened]


def parse_arguments(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--fault-interval", type=float, default=2, help="mean seconds between kills and freezes"
    )
    return parser.parse_args(arguments)


if __name__ == "__main__":
    result = run(parse_arguments())
    print(json.dumps(result, indent=2))
    sys.exit("; ".join(broken_promises(result)) or 0)
