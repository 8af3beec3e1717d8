"""Compares the planner's RAM estimate with a backend's peak, after filling its whole context.

python -m tests.benchmarks.memory MODEL...    (paths to GGUF files, model folders or configs; Linux only)
"""

import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hostler import hardware
from hostler.backends.discovery import discover
from hostler.catalog.catalog import Catalog
from hostler.catalog.models.inspection import describe, inspect
from hostler.planning.planner import make_plan
from hostler_sdk.v1.backend_pb2 import GenerateRequest
from tests.support.server import Server


def measure(path, folder):
    catalog = Catalog(folder, discover())
    entry = catalog.get(catalog.add_path(path)[0])
    facts = inspect(entry.path)
    attempt = (
        make_plan(facts, entry.config.load, discover(), hardware.probe()).candidates[0].attempts[0]
    )
    with Server(folder, path) as server:

        def ask(tokens):
            request = GenerateRequest(model=entry.name, prompt_tokens={"ids": tokens}, max_tokens=4)
            return list(server.manager.Generate(request))

        with ThreadPoolExecutor(32) as pool:  # every slot, and the widest batch of logits
            list(pool.map(ask, ([100 + n] * 4 for n in range(32))))
        ask([1000 + n % 9000 for n in range(attempt.context_size - 4)])
        status = Path(f"/proc/{server.status(entry.name)['pid']}/status").read_text()
    peak = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024
    figures = f"estimate {attempt.ram_bytes / 2**20:.0f} MiB, peak {peak / 2**20:.0f} MiB, {attempt.ram_bytes / peak - 1:+.0%}"
    return f"{entry.name} ({describe(facts)}), context {attempt.context_size}: {figures}"


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            print(measure(Path(argument).absolute(), Path(scratch)), flush=True)
