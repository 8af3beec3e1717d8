"""The real engine on a tiny model, with each answer checked against a run that reuses nothing."""

import random
from dataclasses import replace

import numpy as np

from hostler_llama_cpp.engine import open_engine
from tests.support.engines import Dictated, load_spec, run_together

THINK = [1, 2, 3]  # ends each prompt, and is not in the history
TOLERANCE = 0.02  # rounding differs with the shape of a pass; a wrong state is off by far more


class Turn(Dictated):
    error = None

    def __init__(self, prompt, answer):
        super().__init__(prompt + answer, len(answer))
        self.prompt, self.answer = prompt, answer

    def fail(self, error):
        self.error, self.finished = error, True

    @property
    def logprobs(self):
        logits = np.array(self.logits)
        return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))

    @property
    def reuse(self):
        return self.cached_tokens / len(self.prompt)


class Bench:
    """An engine whose every answer is compared with that of a cold run."""

    def __init__(self, path, pool=4096, tried=open_engine, **more):
        """The cold run is llama.cpp's, whichever engine is `tried`."""
        self.spec = replace(load_spec(path, path.parent, 4096), threads=1)
        spec = replace(self.spec, context_size=pool, **more)
        settings = {**spec.settings, "growth_limit": spec.max_context_size}
        self.engine = tried(replace(spec, settings=settings))
        self._cold = open_engine(self.spec)
        self._random = random.Random(0)

    def text(self, length):
        return self._random.choices(range(4, 256), k=length)

    def ask(self, *prompts, answer=5):
        turns = [Turn(prompt + THINK, self.text(answer)) for prompt in prompts]
        run_together(self.engine, turns)
        for turn in turns:
            self.check(turn)
        return turns

    def check(self, turn):
        cold = Turn(turn.prompt, turn.answer)
        cold.wants_prompt_logits = True  # so it reuses nothing
        run_together(self._cold, [cold])
        assert (turn.error, cold.cached_tokens) == (None, 0)
        assert np.abs(turn.logprobs - cold.logprobs).max() < TOLERANCE
