"""Times the sampler on a large vocabulary: python -m tests.benchmarks.sampling"""

import statistics
import timeit

import numpy as np

from hostler_sdk import Sampling
from hostler_sdk._runtime.decoding.sampler import Sampler

TOKENS = 152_000
SETTINGS = {
    "The defaults": {},
    "top-k 0": {"top_k": 0},
    "top-k 0, top-p 1": {"top_k": 0, "top_p": 1},
    "top-k 0, top-p 1, min-p 0.05": {"top_k": 0, "top_p": 1, "min_p": 0.05},
}


def milliseconds(settings, lead):
    logits = np.random.default_rng(0).normal(0, 2.5, TOKENS).astype(np.float32)
    logits[1234] = logits.max() + lead
    sampler, tokens = Sampler(Sampling(**settings), 0), []
    step = lambda: tokens.append(sampler.choose(logits, tokens))  # noqa: E731
    return statistics.median(timeit.repeat(step, number=100, repeat=9)) * 10


if __name__ == "__main__":
    for name, settings in SETTINGS.items():
        sure, unsure = (milliseconds(settings, lead) for lead in (15, 0))
        print(f"{name}: {sure:.3f} ms when sure, {unsure:.3f} ms when unsure")
