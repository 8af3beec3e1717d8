"""What the heaviest requests cost the supervisor: its peak memory, and the longest wait for health.

python -m tests.benchmarks.limits [WORDS...]    (only the requests with these in their names)

Each request gets a new server, since memory that an earlier one had freed would hide its own.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.benchmarks.health import timing_health
from tests.support import bare_backend, models
from tests.support.heavy_requests import MB, REQUESTS, allowance, peak_growth, send
from tests.support.server import Server

_CROWDED = "2,000 models, and unknown names"


def weigh(folder, name):
    path, make_body, _ = REQUESTS[name]
    data, model = make_body(), bare_backend.install(folder)
    with Server(folder) as server:
        server.complete(model)
        with timing_health(server) as waits:
            status, growth = peak_growth(server, lambda: send(server, path, data))
    sizes = (f"{size / MB:.1f}" for size in (len(data), growth, allowance(data)))
    return name, status, *sizes, f"{waits[-1]:.0f}"


def crowd_the_folder(folder):
    (weights,) = models.fake_gguf(folder / ".weights.gguf")
    for number in range(1000):
        models.link(weights, folder / f"file-{number}.gguf")
        (folder / f"config-{number}.yaml").write_text(f"parameters: {{model: file-{number}}}")
    with Server(folder) as server, timing_health(server) as waits, ThreadPoolExecutor(16) as pool:
        listings = pool.map(server.http.get, ["/v1/models", "/admin/models"])
        (status,) = {each.status_code for each in pool.map(server.chat, ["file-x"] * 64)}
        assert [each.status_code for each in listings] == [200, 200]
    return _CROWDED, status, "", "", "", f"{waits[-1]:.0f}"


if __name__ == "__main__":
    print("| Request | Status | Body, MB | Added, MB | 20 + 10 bodies | Health, ms |")
    print("|---|---|---|---|---|---|")
    for name in (*REQUESTS, _CROWDED):
        if any(words in name for words in sys.argv[1:] or [""]):
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                row = crowd_the_folder(folder) if name == _CROWDED else weigh(folder, name)
            print(f"| {' | '.join(map(str, row))} |", flush=True)
