"""Which models the graph computes faithfully. The descriptor imports this."""

from collections.abc import Mapping
from typing import Any

from hostler_llama_cpp.convert.support import sliding_window_of, why_not_convertible
from hostler_sdk import ModelFacts

ARCHITECTURES = ("llama", "qwen2", "qwen3")  # Mistral's GGUFs say llama
EXACT_TYPES = frozenset({"Q8_0", "Q4_0", "Q6_K"})  # a Q4_0 file has its output in Q6_K
FLOAT_TYPES = frozenset({"F32", "F16", "BF16"})
# A header with any other key under its architecture describes something that the graph lacks.
_KNOWN_KEYS = {
    *("block_count", "context_length", "embedding_length", "feed_forward_length", "vocab_size"),
    *("attention.head_count", "attention.head_count_kv", "attention.layer_norm_rms_epsilon"),
    *("attention.key_length", "attention.value_length", "rope.dimension_count", "rope.freq_base"),
    *("rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length"),
}
_HEAD_UNIT = 16  # ONNX Runtime rotates no other sizes


def why_unsupported(model: ModelFacts) -> str | None:
    if model.projector or "vision_config" in model.metadata:
        return "does not see pictures"
    if model.shape.head_size % _HEAD_UNIT:
        return f"has no attention for heads of {model.shape.head_size} values"
    if model.format == "GGUF":
        return _why_not_this_header(model)
    if (window := sliding_window_of(model.metadata)) and window < model.trained_context:
        return "has no sliding window"
    return why_not_convertible(model.metadata)


def _why_not_this_header(model: ModelFacts) -> str | None:
    if model.architecture not in ARCHITECTURES:
        return f"knows Llama, Mistral, Qwen 2 and Qwen 3, not {model.architecture}"
    if model.metadata.get("split.count", 0) > 1:
        return "does not read a split GGUF"
    own = settings_in(model.metadata, model.architecture)
    if unknown := sorted(key for key, value in own.items() if value and key not in _KNOWN_KEYS):
        return f"has no use for the model's {unknown[0]}"
    if (scaling := own.get("rope.scaling.type", "none")) not in ("none", "linear", "yarn"):
        return f"has no {scaling} RoPE scaling"
    head = model.shape.head_size
    if {own.get(key, head) for key in ("rope.dimension_count", "attention.value_length")} != {head}:
        return "needs keys, values and RoPE of one size"
    if any(isinstance(value, list) for value in own.values()):
        return "needs layers of one shape"
    return None


def settings_in(metadata: Mapping[str, Any], architecture: str) -> dict[str, Any]:
    prefix = f"{architecture}."
    return {
        key.removeprefix(prefix): each for key, each in metadata.items() if key.startswith(prefix)
    }
