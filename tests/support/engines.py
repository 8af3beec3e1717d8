"""Drives a batching engine directly, to see its logits."""

import numpy as np

from hostler_sdk import LoadSpec, Sequence


def load_spec(path, cache, context_size=512, **settings):
    def ignore(*_):
        pass

    reports = {"progress": ignore, "note": ignore, "warn": ignore}
    return LoadSpec(name="test", path=path, context_size=context_size, threads=2, settings=settings, cache_dir=cache, **reports)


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
