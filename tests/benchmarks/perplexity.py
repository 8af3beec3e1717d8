"""Compares the engines' perplexity on one text and one GGUF.

python -m tests.benchmarks.perplexity MODEL.gguf [TOKENS]
"""

import json
import math
import statistics
import sys
import tempfile
from pathlib import Path

from tests.support.programs import ROOT
from tests.support.server import Server

BACKENDS = ("llama-cpp", "onnx")


def perplexities(gguf, tokens, folder):
    """The text is the manual's page on the server."""
    for backend in BACKENDS:
        config = {"backend": backend, "fallback": False, "parameters": {"model": str(gguf)}}
        (folder / f"{backend}.yaml").write_text(json.dumps(config))
    text = (ROOT / "docs/server.md").read_text()
    with Server(folder, "--max-loaded", 1) as server:
        server.http.timeout = None
        for backend in BACKENDS:
            ids = server.http.post("/v1/tokenize", json={"model": backend, "text": text}).json()
            reply = server.complete(
                backend, ids["tokens"][:tokens], max_tokens=0, echo=True, logprobs=0
            )
            scores = reply.json()["choices"][0]["logprobs"]["token_logprobs"][1:]
            yield backend, math.exp(-statistics.mean(scores))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        count = int(sys.argv[2]) if sys.argv[2:] else 2048
        for backend, perplexity in perplexities(Path(sys.argv[1]).absolute(), count, Path(scratch)):
            print(f"{backend}: {perplexity:.3f}", flush=True)
