"""How large the engine's batches and buffers are, and so how much memory a model needs."""

import bisect
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from hostler_sdk import ModelFacts, PlanRequest

MIB = 2**20
ACTIVE_SEQUENCES = 16
SLOTS = 32  # active sequences and cached idle ones
CHECKPOINTED_SLOTS = 8  # fewer, since each holds a whole state or window, used or not
MAX_CHECKPOINTS = 16
MAX_CHECKPOINT_BYTES = 1024 * MIB  # of all together, unless two take more
AGENT_CONTEXT = 32768  # what a coding agent needs
BATCH_TOKENS = 512  # unless the config sets `batch`
_LARGEST_BATCH = 8192
MAX_OUTPUTS = 64  # rows of logits in one batch
ENCODED_PICTURE_BYTES = 128 * MIB
DRAFT_CONTEXT = 512
K_QUANT_BLOCK = 256  # rows of weights that do not fill such blocks get a wider type

# Whole-file averages. The k-quants keep some tensors at a higher precision.
BITS_PER_WEIGHT = {
    "none": 16,
    "f32": 32,
    "f16": 16,
    "bf16": 16,
    "q8_0": 8.5,
    "q6_k": 6.6,
    "q5_k_m": 5.8,
    "q5_k_s": 5.6,
    "q5_1": 6.1,
    "q5_0": 5.6,
    "q4_k_m": 5.0,
    "q4_k_s": 4.7,
    "q4_1": 5.2,
    "q4_0": 4.7,
    "iq4_nl": 4.7,
    "iq4_xs": 4.5,
    "q3_k_l": 4.4,
    "q3_k_m": 4.1,
    "q3_k_s": 3.7,
    "q2_k": 3.3,
}
CACHE_BITS = {
    "f32": 32,
    "f16": 16,
    "bf16": 16,
    "q8_0": 8.5,
    "q5_1": 6,
    "q5_0": 5.5,
    "q4_1": 5,
    "q4_0": 4.5,
    "iq4_nl": 4.5,
}
DEFAULT_QUANTIZATION = "q8_0"
_PROCESS_BYTES = 120 * MIB  # Python, gRPC, numpy and the libraries
_PICTURE_BYTES = 300 * MIB  # one picture's pixels, and the activations of one tile
_DRAFT_BUFFER_BYTES = 150 * MIB  # a draft model's vocabulary, KV cache and activations
_PADDING = 256  # llama.cpp rounds a pool up to this
_LIMIT_UNIT = 2048
_FIRST_PART = re.compile(r"(.*)-00001-of-(\d{5})\.gguf")


def parts_of(path: Path) -> list[Path]:
    if (split := _FIRST_PART.fullmatch(path.name)) is None:
        return [path]
    stem, count = split.groups()
    return [path.with_name(f"{stem}-{n:05}-of-{count}.gguf") for n in range(1, int(count) + 1)]


def weight_bytes(model: ModelFacts, options: Mapping[str, Any]) -> int:
    if model.format == "GGUF":
        return model.size_bytes
    quantization = options.get("quantization", DEFAULT_QUANTIZATION)
    if quantization == "none":
        return model.size_bytes
    bits = BITS_PER_WEIGHT[quantization]
    if "_k" in quantization and model.shape.hidden_size % K_QUANT_BLOCK:
        bits += 1.5
    return int(model.parameters * bits / 8)


def batch_tokens(options: Mapping[str, Any]) -> int:
    """The nearest to the config's that the engine can use."""
    asked: int = options.get("batch", BATCH_TOKENS)
    return min(max(2 * MAX_OUTPUTS, asked - asked % MAX_OUTPUTS), _LARGEST_BATCH)


def tensor_bytes(request: PlanRequest) -> Mapping[str, int]:
    """By name. Where llama.cpp has not read the file, the layers are taken to be alike."""
    if request.measured:
        return dict(request.measured["tensors"])
    model, layers = request.model, range(max(1, request.model.shape.layers))
    total = weight_bytes(model, request.options)
    embedded = model.shape.vocab_size * model.shape.hidden_size
    embeddings = int(total * min(0.5, embedded / max(1, model.parameters)))
    dense = (total - model.expert_bytes - embeddings) // len(layers)
    tensors = {"token_embd.weight": embeddings}
    mixed = layers[header_number(model, "leading_dense_block_count") :]
    for part in ("up", "gate", "down"):
        tensors |= {f"blk.{n}.ffn_{part}.weight": dense // 3 for n in layers}
        for n in mixed if model.expert_bytes else ():
            tensors[f"blk.{n}.ffn_{part}_exps.weight"] = model.expert_bytes // (3 * len(mixed))
    return tensors


def pool_bytes(request: PlanRequest, context_size: int) -> int:
    """The KV cache and the recurrent states."""
    if request.measured:
        return sum(pool_bytes_by_layer(request, context_size))
    states = (CHECKPOINTED_SLOTS + 1) * recurrent_state_bytes(request.model)
    return kv_cache_bytes(request.model, context_size, request.options) + states


def pool_bytes_by_layer(request: PlanRequest, context_size: int) -> list[int]:
    if request.measured:
        return [_measured(request, each, context_size) for each in request.measured["pools"]]
    layers = max(1, request.model.shape.layers)
    return [pool_bytes(request, context_size) // layers] * layers


def _measured(request: PlanRequest, by_size: Sequence[int], context_size: int) -> int:
    """llama.cpp's own figure, on the line between the two nearest that it gave."""
    contexts, figures = [0, *request.measured["sizes"]], [0, *by_size]
    above = min(bisect.bisect_left(contexts, context_size, lo=1), len(contexts) - 1)
    slope = (figures[above] - figures[above - 1]) / (contexts[above] - contexts[above - 1])
    return int(figures[above] + slope * (context_size - contexts[above]))


def kv_cache_bytes(model: ModelFacts, context_size: int, options: Mapping[str, Any]) -> int:
    bits = sum(CACHE_BITS[options.get(key, "f16")] for key in ("cache_type_k", "cache_type_v")) / 2
    if header_number(model, "attention.key_length_mla"):  # its keys serve as its values too
        bits /= 2
    # Other hybrids give a count of heads for each layer, and the shape has the mean of those.
    layers_per_attention = header_number(model, "full_attention_interval") or 1
    return int(model.shape.kv_values_per_token * context_size * bits / 8 / layers_per_attention)


def header_number(model: ModelFacts, key: str) -> int:
    value = model.metadata.get(f"{model.architecture}.{key}")
    return max(0, value) if isinstance(value, int) else 0


def recurrent_state_bytes(model: ModelFacts) -> int:
    """One sequence's state in the recurrent layers, which is in float32."""
    number, shape = functools.partial(header_number, model), model.shape
    inner, state = number("ssm.inner_size"), number("ssm.state_size")
    conv_steps = max(0, number("ssm.conv_kernel") - 1)
    if head := number("wkv.head_size"):  # RWKV
        values = shape.hidden_size * (head + 2)
    elif steps := number("shortconv.l_cache"):  # LFM2
        values = shape.hidden_size * (steps - 1)
    elif head := number("kda.head_dim"):  # Kimi Linear
        values = shape.heads * head * (head + 3 * conv_steps)
    else:  # Mamba and gated delta nets; 0 for a model with no recurrent layers
        values = inner * state + conv_steps * (inner + 2 * number("ssm.group_count") * state)
    return 4 * values * _recurrent_layers(model)


def _recurrent_layers(model: ModelFacts) -> int:
    layers = model.shape.layers
    kv_heads = model.metadata.get(f"{model.architecture}.attention.head_count_kv")
    if isinstance(kv_heads, list):
        return kv_heads.count(0)
    interval = header_number(model, "full_attention_interval")
    return layers - layers // interval if interval else layers


def checkpoint_bytes(model: ModelFacts, options: Mapping[str, Any]) -> int:
    """At most this much is in one checkpoint. 0 for a model that needs none."""
    window = header_number(model, "attention.sliding_window")
    if window >= model.trained_context:  # some headers say so when they mean that there is none
        window = 0
    return recurrent_state_bytes(model) + kv_cache_bytes(model, window, options)


def ram_tier_bytes(model: ModelFacts, context_size: int, options: Mapping[str, Any]) -> int:
    """The most that the RAM tier can put to use: several pools' worth."""
    pool = kv_cache_bytes(model, context_size, options) + 8 * checkpoint_bytes(model, options)
    return min(8 * pool, 8192 * MIB)


def compute_bytes(request: PlanRequest, context_size: int) -> int:
    """One batch's activations, attention mask and logits."""
    if request.measured:
        return _measured(request, request.measured["compute"], context_size)
    shape, options = request.model.shape, request.options
    per_token = 4 * (3 * shape.feed_forward_size + 4 * shape.hidden_size)
    if shape.heads:
        per_token += 2 * context_size
    if options.get("flash_attention") is False:  # then the whole matrix of scores is in memory
        per_token += 4 * shape.heads * context_size
    return batch_tokens(options) * per_token + MAX_OUTPUTS * 4 * shape.vocab_size


def process_bytes(model: ModelFacts) -> int:
    """What stays in RAM wherever the layers are: the vocabulary, and logits kept for each slot."""
    # For a folder, its own tokenizer is loaded as well.
    vocabulary_per_token = 600 if model.format == "GGUF" else 1200
    logits_per_token = 4 * (SLOTS + MAX_OUTPUTS)
    return _PROCESS_BYTES + model.shape.vocab_size * (vocabulary_per_token + logits_per_token)


def projector_bytes(model: ModelFacts) -> int:
    """Its weights and activations, and the pictures that are kept. A folder's weights are among
    the model's parameters already.
    """
    if not has_vision(model):
        return 0
    weights = model.projector.stat().st_size if model.projector else 0
    return weights + _PICTURE_BYTES + ENCODED_PICTURE_BYTES


def draft_bytes(path: Path) -> int:
    """A folder's weights of 16 bits are converted to Q8_0."""
    if not path.is_dir():
        return sum(part.stat().st_size for part in parts_of(path)) + _DRAFT_BUFFER_BYTES
    stored = sum(file.stat().st_size for file in path.glob("*.safetensors"))
    return int(stored * BITS_PER_WEIGHT[DEFAULT_QUANTIZATION] / 16) + _DRAFT_BUFFER_BYTES


def has_vision(model: ModelFacts) -> bool:
    has_encoder = model.format != "GGUF" and "vision_config" in model.metadata
    return model.task == "generate" and (has_encoder or model.projector is not None)


def largest_limit(initial: int, ceiling: int, fits: Callable[[int], bool]) -> int:
    """The longest context that `fits`, or 0 if none is longer than the initial one.

    The choices are far apart, so that a small change in free memory seldom changes the answer.
    """
    powers = [_LIMIT_UNIT << shift for shift in range(ceiling.bit_length())]
    choices = [ceiling, *powers, *(power * 3 // 2 for power in powers)]
    possible = sorted((size for size in choices if initial < size <= ceiling), reverse=True)
    return next(filter(fits, possible), 0)


def largest_copy(initial: int, limit: int) -> int:
    """The most tokens that wait in a copy while the pool is replaced by a larger one."""
    return max(initial, limit // 2)


def next_sizes(needed: int, limit: int) -> list[int]:
    """The sizes to try for a pool that must hold `needed` tokens, best first.

    The best is the limit, halved as often as it can be. That bounds `largest_copy`.
    """
    roomy = limit
    while roomy // 2 >= needed:
        roomy //= 2
    tight = -(-(needed + needed // 8) // _PADDING) * _PADDING
    return [roomy, tight] if tight < roomy else [roomy]
