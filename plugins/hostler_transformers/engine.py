"""Continuous batching over any causal model of transformers."""

from collections import deque
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from hostler_sdk import BatchEngine, LoadSpec, Picture, Sequence, SpeechEngine, common_length
from hostler_transformers import Planned
from hostler_transformers.caches import Forward, State
from hostler_transformers.encoder import TransformersEncoder
from hostler_transformers.encoder_decoder import EncoderDecoderEngine
from hostler_transformers.loading import load_model, load_tokenizer, placement_of
from hostler_transformers.sound import open_sound_engine
from hostler_transformers.vision import Vision, is_vision_model

_CPU_CHUNK_TOKENS = 256
_GPU_CHUNK_TOKENS = 1024
_KEPT_CONVERSATIONS = 8


class _Finished(NamedTuple):
    salt: str
    tokens: list[int]
    state: State


def open_engine(spec: LoadSpec) -> "TransformersEncoder | BatchEngine | SpeechEngine":
    planned = spec.planned(Planned)
    if planned.task == "speak":
        return open_sound_engine(spec)
    if planned.task != "generate":
        return TransformersEncoder(spec)
    return EncoderDecoderEngine(spec) if planned.is_encoder_decoder else TransformersEngine(spec)


class TransformersEngine(BatchEngine):
    concurrency = 8
    scores_prompts = True
    honours_cache_salt = True

    def __init__(self, spec: LoadSpec) -> None:
        super().__init__(spec)
        has_encoder = is_vision_model(spec)
        model = load_model(
            spec, AutoModelForImageTextToText if has_encoder else AutoModelForCausalLM
        )
        self._vision = self._open_vision(spec, model) if has_encoder else None
        self.sees = self._vision is not None
        self.tokenizer = load_tokenizer(spec, model)
        self.placement = placement_of(model)
        # Past a table of learned positions the model would crash, not merely degrade.
        positions = getattr(model.config, "n_positions", None)
        if positions and positions < self.context_size:
            spec.warn(
                f"The context holds {positions} tokens, "
                "which is all that this model has positions for."
            )
            self.context_size = positions
        self._pool_tokens = self.context_size * spec.planned(Planned).kv_contexts
        with torch.inference_mode():
            self._forward = Forward(model)
        if not self._forward.stackable:
            spec.note(
                "this architecture's state cannot be batched, so concurrent requests take turns"
            )
        # Recurrent models go on from a state only one token at a time, so they prefill in one go.
        chunk = _CPU_CHUNK_TOKENS if model.device.type == "cpu" else _GPU_CHUNK_TOKENS
        self._chunk = chunk if self._forward.stackable else self.context_size
        self._waiting: deque[Sequence] = deque()
        self._running: dict[Sequence, State] = {}  # oldest first
        self._finished: deque[_Finished] = deque(maxlen=_KEPT_CONVERSATIONS)

    def _open_vision(self, spec: LoadSpec, model: object) -> Vision | None:
        try:
            return Vision(spec, model)
        except Exception as error:  # the model is still good for text
            cause = " ".join(str(error).split())[:200]
            self.no_pictures_reason = (
                f"The model takes text only, since its processor failed: {cause}"
            )
            if "torchvision" in str(error).lower():
                self.no_pictures_reason += (
                    " Run: hostler backends install transformers --with torchvision"
                )
            spec.warn(self.no_pictures_reason)
            return None

    def picture_tokens(self, picture: Picture) -> list[int]:
        assert self._vision is not None
        return self._vision.tokens_of(picture)

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    @torch.inference_mode()
    def cancel(self, sequence: Sequence) -> None:
        if sequence not in self._running:
            self._waiting.remove(sequence)
            return
        self._forward.unstack()
        state = self._running.pop(sequence)
        if self._forward.stackable and state.length and sequence.cache_prompt:
            tokens = sequence.tokens[: state.length]
            self._finished.append(_Finished(sequence.cache_salt, tokens, state))

    @torch.inference_mode()
    def step(self) -> None:
        self._preempt()
        self._admit()
        self._evict()
        decoding, prefilling = [], []
        for sequence, state in self._running.items():
            if 0 < state.length == len(sequence.tokens) - 1:
                decoding.append(sequence)
            else:
                prefilling.append(sequence)
        if decoding:
            self._decode(decoding)
        self._prefill(prefilling)

    def _decode(self, sequences: list[Sequence]) -> None:
        states = [self._running[sequence] for sequence in sequences]
        logits = self._forward.decode(states, [sequence.tokens[-1] for sequence in sequences])
        for sequence, row in zip(sequences, logits.float().cpu().numpy(), strict=True):
            sequence.advance(row)

    def _prefill(self, sequences: list[Sequence]) -> None:
        budget = self._chunk
        for sequence in sequences:
            state = self._running[sequence]
            chunk = sequence.tokens[state.length : state.length + self._chunk]
            if len(chunk) > budget:
                break
            pictures = None
            if (
                self._vision is not None
                and (end := _end_of_pictures(sequence.tokens)) > state.length
            ):
                # A model takes its pictures all at once, from the start of a prompt.
                chunk, pictures = self._vision.inputs(sequence, sequence.tokens[: end + 1])
            budget -= len(chunk)
            outputs = len(chunk) if sequence.wants_prompt_logits else 1
            rows = self._forward.extend(state, chunk, outputs, pictures).float().cpu().numpy()
            for position, row in enumerate(rows, state.length - len(rows)):
                if position == len(sequence.tokens) - 1:
                    sequence.advance(row)
                elif sequence.wants_prompt_logits:
                    sequence.score(position, row)
            if state.length < len(sequence.tokens) - 1:
                sequence.note_prefill(state.length)

    def _batch_tokens(self, *joining: Sequence) -> int:
        """What the running sequences take of the KV cache. Each is padded to the longest."""
        lengths = [len(sequence.tokens) for sequence in (*self._running, *joining)]
        return len(lengths) * max(lengths, default=0)

    def _preempt(self) -> None:
        """Send the newest sequences back to the queue, until the others fit."""
        while len(self._running) > 1 and self._batch_tokens() > self._pool_tokens:
            self._forward.unstack()
            newest, _ = self._running.popitem()
            self._waiting.appendleft(newest)

    def _admit(self) -> None:
        while self._waiting:
            if self._running and self._batch_tokens(self._waiting[0]) > self._pool_tokens:
                return
            sequence = self._waiting.popleft()
            # The last token is always computed, since it gives the logits.
            reusable = [] if sequence.wants_prompt_logits else sequence.tokens[:-1]
            state = self._cached_prefix(reusable, sequence.cache_salt)
            self._running[sequence] = state
            sequence.cached_tokens = state.length

    def _evict(self) -> None:
        """Drop the oldest finished conversations, until the rest fit beside the batch."""
        free = self._pool_tokens - self._batch_tokens()
        while self._finished and sum(each.state.length for each in self._finished) > free:
            self._finished.popleft()

    def _cached_prefix(self, tokens: list[int], salt: str) -> State:
        own = (each for each in self._finished if each.salt == salt)
        matches = ((common_length(tokens, each.tokens), each.tokens, each.state) for each in own)
        length, held, state = max(matches, key=lambda match: match[0], default=(0, [], State()))
        # A prefix is of use with all of the prompt's pictures, and its shift is for no others.
        end = _end_of_pictures(tokens)
        if not length or (end and not end == _end_of_pictures(held) <= length):
            return State()
        prefix = self._forward.prefix_of(state, length)
        prefix.shift = state.shift if end else 0
        return prefix


def _end_of_pictures(tokens: list[int]) -> int:
    if min(tokens, default=0) >= 0:
        return 0
    return next(end for end in range(len(tokens), 0, -1) if tokens[end - 1] < 0)
