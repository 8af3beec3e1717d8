"""Times /healthz from a process of its own, so that a busy client does not count as a slow server."""

import contextlib
import http.client
import json
import select
import subprocess
import sys
import time
from urllib.parse import urlsplit

_PAUSE_SECONDS = 0.01


@contextlib.contextmanager
def timing_health(server):
    """The list gets the sorted waits, in milliseconds, when the block ends."""
    waits = []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, __file__, server.url], **pipes) as prober:
        prober.stdout.readline()
        yield waits
        waits += sorted(json.loads(prober.communicate()[0]))


def _probe_until_stdin_ends(url):
    connection, waits = http.client.HTTPConnection(urlsplit(url).netloc), []
    while not select.select([sys.stdin], [], [], _PAUSE_SECONDS)[0]:
        started = time.perf_counter()
        connection.request("GET", "/healthz")
        reply = connection.getresponse()
        assert (reply.status, json.load(reply)) == (200, {"status": "ok"})
        waits.append(1000 * (time.perf_counter() - started))
        if len(waits) == 1:
            print("probing", flush=True)
    print(json.dumps(waits))


if __name__ == "__main__":
    _probe_until_stdin_ends(sys.argv[1])
