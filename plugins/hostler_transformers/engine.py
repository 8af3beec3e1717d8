"""Continuous batching over any causal model of transformers."""

from collections import deque

import torch
from transformers import AutoModelForCausalLM

from hostler_sdk import BatchEngine, LoadSpec, Sequence, common_length
from hostler_transformers.caches import Forward, State
from hostler_transformers.encoder import TransformersEncoder
from hostler_transformers.loading import load_model, load_tokenizer, placement_of

_CPU_CHUNK_TOKENS = 256
_GPU_CHUNK_TOKENS = 1024
_KEPT_CONVERSATIONS = 8


def open_engine(spec: LoadSpec) -> "TransformersEncoder | TransformersEngine":
    return TransformersEncoder(spec) if "task" in spec.settings else TransformersEngine(spec)


class TransformersEngine(BatchEngine):
    concurrency = 8
    scores_prompts = True

    def __init__(self, spec: LoadSpec) -> None:
        super().__init__(spec)
        model = load_model(spec, AutoModelForCausalLM)
        self.tokenizer = load_tokenizer(spec, model)
        self.placement = placement_of(model)
        # Past a table of learned positions the model would crash, not merely degrade.
        if (
            positions := getattr(model.config, "n_positions", None)
        ) and positions < self.context_size:
            spec.warn(
                f"The context holds {positions} tokens, which is all that this model has positions for."
            )
            self.context_size = positions
        with torch.inference_mode():
            self._forward = Forward(model)
        if not self._forward.stackable:
            spec.note(
                "this architecture's state cannot be batched, so concurrent requests take turns"
            )
        # Recurrent models go on from a state only one token at a time, so they read a prompt whole.
        chunk = _CPU_CHUNK_TOKENS if model.device.type == "cpu" else _GPU_CHUNK_TOKENS
        self._chunk = chunk if self._forward.stackable else self.context_size
        self._waiting: deque[Sequence] = deque()
        self._running: dict[Sequence, State] = {}  # oldest first
        self._finished: deque[tuple[list[int], State]] = deque(maxlen=_KEPT_CONVERSATIONS)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    @torch.inference_mode()
    def cancel(self, sequence: Sequence) -> None:
        if sequence not in self._running:
            self._waiting.remove(sequence)
            return
        self._forward.unstack()
        state = self._running.pop(sequence)
        if self._forward.stackable and state.length:
            self._finished.append((sequence.tokens[: state.length], state))

    @torch.inference_mode()
    def step(self) -> None:
        self._share_the_cache()
        answering = {
            each: state
            for each, state in self._running.items()
            if 0 < state.length == len(each.tokens) - 1
        }
        reading = [pair for pair in self._running.items() if pair[0] not in answering]
        if answering:
            logits = self._forward.decode(
                list(answering.values()), [each.tokens[-1] for each in answering]
            )
            for sequence, row in zip(answering, logits.float().cpu().numpy(), strict=True):
                sequence.advance(row)
        budget = self._chunk
        for sequence, state in reading:
            piece = sequence.tokens[state.length : state.length + self._chunk]
            if len(piece) > budget:
                break
            budget -= len(piece)
            rows = (
                self._forward.read(state, piece, len(piece) if sequence.wants_prompt_logits else 1)
                .float()
                .cpu()
                .numpy()
            )
            for position, row in enumerate(rows, state.length - len(rows)):
                if position == len(sequence.tokens) - 1:
                    sequence.advance(row)
                elif sequence.wants_prompt_logits:
                    sequence.score(position, row)

    def _share_the_cache(self) -> None:
        """Keep all caches within one context's worth: drop finished ones, then pause the newest sequence."""

        def padded_size(*more: Sequence) -> int:
            lengths = [len(sequence.tokens) for sequence in (*self._running, *more)]
            return len(lengths) * max(lengths, default=0)

        while len(self._running) > 1 and padded_size() > self.context_size:
            self._forward.unstack()
            self._waiting.appendleft(self._running.popitem()[0])
        while self._waiting and (
            not self._running or padded_size(self._waiting[0]) <= self.context_size
        ):
            sequence = self._waiting.popleft()
            self._running[sequence] = state = self._cached_prefix(
                [] if sequence.wants_prompt_logits else sequence.tokens[:-1]
            )
            sequence.cached_tokens = state.length
        while (
            self._finished
            and padded_size() + sum(state.length for _, state in self._finished) > self.context_size
        ):
            self._finished.popleft()

    def _cached_prefix(self, tokens: list[int]) -> State:
        matches = ((common_length(tokens, held), state) for held, state in self._finished)
        length, state = max(matches, key=lambda match: match[0], default=(0, State()))
        return self._forward.prefix_of(state, length) if length else State()
