"""Drives a batching engine directly, to see its logits."""

import json
import os
import pkgutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from hostler_sdk import LoadSpec, Sequence


def load_spec(path, cache, context_size=512, **settings):
    def ignore(*_):
        pass

    reports = {"progress": ignore, "note": ignore, "warn": ignore}
    return LoadSpec(
        name="test",
        path=path,
        context_size=context_size,
        threads=2,
        settings=settings,
        cache_dir=cache,
        **reports,
    )


class Dictated(Sequence):
    """Takes its next tokens from a list, and keeps the logits that it was offered."""

    def __init__(self, tokens, steps):
        self.tokens, self._rest = tokens[:-steps], tokens[-steps:]
        self.max_length, self.finished, self.logits = len(tokens), False, []

    def advance(self, logits):
        self.logits.append(logits.copy())
        self.tokens.append(self._rest.pop(0))
        self.finished = not self._rest
        return self.tokens[-1]


def run_together(engine, sequences):
    live = list(sequences)
    for sequence in live:
        engine.add(sequence)
    while live:
        engine.step()
        for sequence in [each for each in live if each.finished]:
            live.remove(sequence)
            engine.cancel(sequence)


def logits_from(engine, tokens, steps):
    """The logits for each of the last `steps` tokens."""
    run_together(engine, [sequence := Dictated(tokens, steps)])
    return np.array(sequence.logits)


def reference_logits(model, tokens, steps):
    import torch

    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0, -steps - 1 : -1].float().numpy()


def logits_in_own_process(engine, path, scratch, prompts, steps, python_path=(), **settings):
    """As `logits_from`, for several prompts that run together in an engine that must not share this process."""
    job = {
        "engine": engine,
        "path": str(path),
        "prompts": prompts,
        "steps": steps,
        "settings": settings,
    }
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, [*python_path, Path(__file__).parents[2]]))
    }
    subprocess.run(
        [sys.executable, "-m", __name__, str(scratch)],
        input=json.dumps(job),
        text=True,
        env=variables,
        check=True,
    )
    return np.load(scratch / "logits.npy")


if __name__ == "__main__":
    job, scratch = json.load(sys.stdin), Path(sys.argv[1])
    engine = pkgutil.resolve_name(job["engine"])(
        load_spec(Path(job["path"]), scratch / "a/b", 1024, **job["settings"])
    )
    sequences = [Dictated(tokens, job["steps"]) for tokens in job["prompts"]]
    run_together(engine, sequences)
    np.save(scratch / "logits.npy", [sequence.logits for sequence in sequences])
