"""What a load is given, as plain values. Imports no engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hostler_llama_cpp import sizes

_CACHE_TYPES = {  # enum ggml_type
    "f32": 0,
    "f16": 1,
    "q4_0": 2,
    "q4_1": 3,
    "q5_0": 6,
    "q5_1": 7,
    "q8_0": 8,
    "iq4_nl": 20,
    "bf16": 30,
}
_FLASH_ATTENTION = {"auto": -1, False: 0, True: 1}


@dataclass(frozen=True, kw_only=True)
class Planned:
    """What the descriptor has worked out for the engine, beside the user's settings."""

    head: Mapping[str, Any] | None = None  # an encoder's, as in `ModelFacts.head`
    adapters: Sequence[Mapping[str, Any]] = ()  # each with its path, scale and base
    converter: str | None = None  # the environment of llama.cpp's own, where ours will not do
    mmproj: str | None = None  # the projector's path, or "converted"
    checkpoint_bytes: int | None = None  # for all checkpoints, if the header gives their size
    cpu_tensors: Sequence[str] = ()  # experts that stay on the CPU, beside those of whole layers
    growth_limit: int = 0  # in tokens, while the layers stay where they are
    ram_per_token: int = 0  # that a growing pool takes
    first_pool: int | None = None  # in tokens, if it starts smaller than planned
    prompt_layout: bool = False


def context_params(settings: Mapping[str, Any]) -> dict[str, Any]:
    """By their names in llama_context_params."""
    return {
        "n_batch": sizes.batch_tokens(settings),
        "n_ubatch": sizes.batch_tokens(settings),
        "n_outputs_max": sizes.MAX_OUTPUTS,
        "kv_unified": True,  # lets sequences share a prefix's cells
        "swa_full": False,  # layers with a sliding window keep only a window for each slot
        "type_k": _CACHE_TYPES[settings.get("cache_type_k", "f16")],
        "type_v": _CACHE_TYPES[settings.get("cache_type_v", "f16")],
        "flash_attn_type": _FLASH_ATTENTION[settings.get("flash_attention", "auto")],
        "rope_freq_base": settings.get("rope_freq_base", 0),
        "rope_freq_scale": settings.get("rope_freq_scale", 0),
    }
