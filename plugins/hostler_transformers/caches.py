"""Runs a model over sequences' KV caches: one at a time, or many in one pass."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from hostler_sdk import LoadError

# Keys and values, each [batch, heads, tokens, size].
Layers = list[tuple[torch.Tensor, torch.Tensor]]
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")  # by architecture and version


@dataclass(eq=False)
class State:
    """What has been computed for one sequence."""

    length: int = 0
    # What pictures add to a later token's position. With M-RoPE they take fewer than their length.
    shift: int = 0
    cache: Any = None  # None while it is a row of the shared batch


def _layers_of(cache: Any) -> Layers:
    return [(layer.keys, layer.values) for layer in cache.layers]


def _cache_of(layers: Layers) -> Any:
    cache = DynamicCache()
    for index, (keys, values) in enumerate(layers):
        cache.update(keys, values, index)
    return cache


class Forward:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._arguments = inspect.signature(model.forward).parameters
        self._cache_name = next(
            (name for name in _CACHE_NAMES if name in self._arguments), _CACHE_NAMES[0]
        )
        # Plain attention caches can be cut and stacked. Recurrent and other states cannot.
        probe = State()
        self.stackable = False
        self.extend(probe, [0])
        self.stackable = (
            "position_ids" in self._arguments
            and type(probe.cache) is DynamicCache
            and all(
                type(layer) in (DynamicLayer, DynamicSlidingWindowLayer)
                for layer in probe.cache.layers
            )
            and len(probe.cache.layers) == model.config.get_text_config().num_hidden_layers
        )
        self._rows: list[State] = []
        self._batch: Any = None

    def _run(self, tokens: list[list[int]], cache: Any, keep: int = 1, **more: Any) -> Any:
        if "logits_to_keep" in self._arguments:
            more["logits_to_keep"] = keep
        ids = torch.tensor(tokens, device=self._model.device)
        return self._model(input_ids=ids, use_cache=True, **{self._cache_name: cache}, **more)

    def extend(
        self, state: State, tokens: list[int], keep: int = 1, pictures: dict[str, Any] | None = None
    ) -> torch.Tensor:
        """Extend one sequence, and return the logits after each of its last `keep` tokens.

        `pictures` are the model's arguments for those in `tokens`, which must start the sequence.
        """
        more = dict(pictures or {})
        inner = getattr(self._model, "model", None)
        # Such a model would go by the shift of whichever sequence it saw last.
        remembers_shift = hasattr(inner, "rope_deltas")
        if remembers_shift and not pictures:
            first = state.length + state.shift
            more["position_ids"] = torch.arange(
                first, first + len(tokens), device=self._model.device
            )[None]
        if state.cache is None and self.stackable:
            # With no config it keeps every token, and the mask applies any window.
            state.cache = DynamicCache()
        output = self._run([tokens], state.cache, keep, **more)
        if remembers_shift and pictures and inner is not None:
            state.shift, inner.rope_deltas = int(inner.rope_deltas), None
        state.cache = next((output[name] for name in _CACHE_NAMES if name in output), None)
        if state.cache is None:
            raise LoadError("this architecture keeps no cache between tokens, which hostler needs")
        state.length += len(tokens)
        logits: torch.Tensor = output.logits[0, -keep:]
        return logits

    def decode(self, states: list[State], tokens: list[int]) -> torch.Tensor:
        """Extend each sequence by one token."""
        if not self.stackable:
            return torch.cat(
                [self.extend(state, [token]) for state, token in zip(states, tokens, strict=True)]
            )
        if states != self._rows:
            self._stack(states)
        lengths = torch.tensor([[state.length] for state in states], device=self._model.device)
        width = max(state.length for state in states)
        mask = torch.arange(width + 1, device=lengths.device) >= width - lengths
        shifts = torch.tensor([[state.shift] for state in states], device=lengths.device)
        output = self._run(
            [[token] for token in tokens],
            self._batch,
            attention_mask=mask.long(),
            position_ids=lengths + shifts,
        )
        for state in states:
            state.length += 1
        logits: torch.Tensor = output.logits[:, -1]
        return logits

    def _stack(self, states: list[State]) -> None:
        """One cache for all, each padded on the left so that their newest tokens line up."""
        self.unstack()
        width = max(state.length for state in states)

        def stacked(tensors: tuple[torch.Tensor, ...]) -> torch.Tensor:
            pad = torch.nn.functional.pad
            return torch.cat([pad(each, (0, 0, width - each.shape[2], 0)) for each in tensors])

        by_layer = zip(*(_layers_of(state.cache) for state in states), strict=True)
        pairs = (tuple(zip(*layer, strict=True)) for layer in by_layer)
        self._batch = _cache_of([(stacked(keys), stacked(values)) for keys, values in pairs])
        self._rows = states
        for state in states:
            state.cache = None

    def unstack(self) -> None:
        for row, state in enumerate(self._rows):
            own = (slice(row, row + 1), slice(None), slice(-state.length, None))
            state.cache = _cache_of(
                [(keys[own], values[own]) for keys, values in _layers_of(self._batch)]
            )
        self._rows, self._batch = [], None

    def prefix_of(self, state: State, length: int) -> State:
        layers = [
            (keys[:, :, :length], values[:, :, :length]) for keys, values in _layers_of(state.cache)
        ]
        return State(length, cache=_cache_of(layers))
