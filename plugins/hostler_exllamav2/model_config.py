"""config.json as exllamav2 needs it. What the library would misread is declined or translated."""

from collections.abc import Mapping
from typing import Any

PAGE_TOKENS = 256
# It loads any other as Llama, with wrong answers.
_ARCHITECTURES = {
    *(
        f"{name}ForCausalLM"
        for name in (
            "Llama", "Mistral", "Mixtral", "Yi", "Orion", "Qwen2", "Qwen3", "Qwen3Moe", "Gemma",
            "Gemma2", "Starcoder2", "Gemmoe", "Cohere", "Cohere2", "Dbrx", "Phi3", "GPTBigCode",
            "MiniCPM", "InternLM2", "Index", "Granite", "Glm4",
        )
    ),
    "GPT2LMHeadModel",
    "Gemma3ForConditionalGeneration",
    "Mistral3ForConditionalGeneration",
}  # fmt: skip
_ROPE_TYPES = ("default", "linear", "yarn", "llama3", "su", "longrope")


def _rope_of(config: Mapping[str, Any]) -> dict[str, Any]:
    rope = dict(config.get("rope_parameters") or {}) | dict(config.get("rope_scaling") or {})
    old_name = rope.pop("type", None)  # the library refuses a config that has both names
    return rope | {"rope_type": old_name or rope.get("rope_type", "default")}


def why_unsupported(config: Mapping[str, Any]) -> str | None:
    architecture = (config.get("architectures") or ["an unnamed architecture"])[0]
    if architecture not in _ARCHITECTURES:
        return f"does not know {architecture}"
    rope = _rope_of(config.get("text_config") or config)
    if any(isinstance(value, dict) for value in rope.values()):
        return "does not read RoPE settings for each kind of layer"
    if rope["rope_type"] not in _ROPE_TYPES:
        return f"has no {rope['rope_type']} RoPE scaling"
    return None


def translated(config: Mapping[str, Any]) -> dict[str, Any]:
    """Move RoPE settings out of `rope_parameters`, where transformers 5 writes them.

    The library ignores that key, and its answers would only look right.
    """
    result = dict(config)
    if isinstance(config.get("text_config"), dict):
        result["text_config"] = translated(config["text_config"])
    rope = _rope_of(config)
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in rope:
            result[key] = float(rope.pop(key))
    result.pop("rope_scaling", None)
    if rope["rope_type"] != "default":
        trained = config.get("max_position_embeddings")
        original = config.get("original_max_position_embeddings") or trained
        result["rope_scaling"] = {"original_max_position_embeddings": original} | rope
    return result
