"""Inspects a Hugging Face style folder: config.json and the headers of its safetensors."""

import json
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from hostler.catalog.models.heads import read_head
from hostler.catalog.models.impostors import cut_short, explain, first_bytes, invalid
from hostler.catalog.models.json_files import MAX_JSON_BYTES, read_json, read_optional
from hostler_sdk import ModelFacts, Shape

_SHARD = re.compile(r"(.+)-(\d{5})-of-(\d{5,6})\.safetensors")
_PICKLES = ("pytorch_model*.bin", "*.pth", "*.pt")


class _Tensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    end: int


def looks_like_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and int.from_bytes(head[:8], "little") <= MAX_JSON_BYTES


def inspect_folder(folder: Path) -> ModelFacts:
    if not (folder / "config.json").exists():
        raise invalid(
            f"{folder} has no config.json. Download the model's whole repository, or name a GGUF file."
        )
    config = read_json(folder / "config.json")
    files = _weight_files(folder)
    tensors = {name: tensor for file in files for name, tensor in _read_tensors(file).items()}
    if files:
        kind, quantization = _format_of(tensors, config)
    else:
        files = [file for pattern in _PICKLES for file in folder.glob(pattern)]
        kind, quantization = "pickle", ""
    if not files:
        raise invalid(
            f"{folder} has no weights (*.safetensors). Download the model's whole repository."
        )
    text_config = config["text_config"] if isinstance(config.get("text_config"), dict) else config
    tokenizer = read_optional(folder / "tokenizer_config.json")
    task, head, longest_input = read_head(folder, config, tokenizer)
    return ModelFacts(
        path=folder,
        format=kind,
        task=task,
        head=head,
        has_chat_template=bool(tokenizer.get("chat_template"))
        or (folder / "chat_template.jinja").exists(),
        size_bytes=sum(file.stat().st_size for file in files),
        architecture=str(config.get("model_type", "")),
        quantization=quantization,
        parameters=sum(math.prod(tensor.shape) for tensor in tensors.values()),
        trained_context=min(
            filter(None, (_trained_context(text_config), longest_input)), default=0
        ),
        shape=_shape(text_config),
        metadata=config,
    )


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    present = {file.name for file in folder.glob("*.safetensors")}
    names = {"model.safetensors"} & present or set(present)
    # Quantised copies often keep the original's index, which then names none of the files.
    if index.exists() and isinstance(weights := read_json(index).get("weight_map"), dict):
        indexed = set(map(str, weights.values()))
        names = indexed if indexed & present or not present else names
    for shard in filter(None, map(_SHARD.fullmatch, list(names))):
        if shard[2] != "00000" and not index.exists():
            names |= {
                f"{shard[1]}-{n:05}-of-{shard[3]}.safetensors" for n in range(1, int(shard[3]) + 1)
            }
    if missing := sorted(names - present):
        raise invalid(
            f"{len(missing)} of the model's {len(names)} shards missing from {folder}: "
            f"{', '.join(missing[:5])}. Download every shard into that folder."
        )
    return [folder / name for name in sorted(names)]


def _read_tensors(path: Path) -> dict[str, _Tensor]:
    head = first_bytes(path)
    if not looks_like_safetensors(head):
        raise invalid(f"{path} {explain(head) or 'is not a safetensors file. Download it again.'}")
    start = 8 + int.from_bytes(head[:8], "little")
    if path.stat().st_size < start:
        raise cut_short(path, start)
    try:
        with path.open("rb") as file:
            header = json.loads(file.read(start)[8:])
        tensors = {
            name: _Tensor(
                str(each["dtype"]), tuple(map(int, each["shape"])), int(each["data_offsets"][1])
            )
            for name, each in header.items()
            if name != "__metadata__"
        }
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise invalid(f"{path} has a damaged header. Download it again.") from None
    expected = start + max((tensor.end for tensor in tensors.values()), default=0)
    if path.stat().st_size < expected:
        raise cut_short(path, expected)
    return tensors


def _format_of(tensors: dict[str, _Tensor], config: dict[str, Any]) -> tuple[str, str]:
    """The format and the quantisation, by tensor names and shapes: config.json is often silent."""
    declared = (
        config["quantization_config"] if isinstance(config.get("quantization_config"), dict) else {}
    )
    bits = f"{declared['bits']} bits per weight" if "bits" in declared else ""
    for name, tensor in tensors.items():
        if name.endswith(".trellis"):
            return "EXL3", bits
        if name.endswith(".q_weight"):
            return "EXL2", bits
        layer = name.removesuffix(".qweight")
        scales, zeros = tensors.get(f"{layer}.scales"), tensors.get(f"{layer}.qzeros")
        if layer != name and scales and zeros and tensor.shape and scales.shape and zeros.shape:
            outputs = scales.shape[-1]
            # GPTQ packs the weights along the inputs, AWQ along the outputs. Both pack the zeros.
            kind = (
                "GPTQ"
                if tensor.shape[-1] == outputs and declared.get("quant_method") != "awq"
                else "AWQ"
            )
            return kind, f"{32 * zeros.shape[-1] // max(1, outputs)}-bit"
    sizes = Counter[str]()
    for tensor in tensors.values():
        sizes[tensor.dtype] += math.prod(tensor.shape)
    return "safetensors", str(
        declared.get("quant_method") or max(sizes, key=sizes.__getitem__, default="")
    )


def _number(config: dict[str, Any], *keys: str) -> int:
    return next(
        (config[key] for key in keys if isinstance(config.get(key), int) and config[key] > 0), 0
    )


def _trained_context(config: dict[str, Any]) -> int:
    trained = _number(config, "max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    if not isinstance(rope, dict) or not isinstance(factor := rope.get("factor"), int | float):
        return trained
    original = _number(rope, "original_max_position_embeddings") or trained
    stretches = (
        rope.get("type", rope.get("rope_type")) in ("linear", "dynamic", "yarn")
        and 1 < factor < 1e6
    )
    return max(trained, int(original * factor)) if stretches else trained


def _shape(config: dict[str, Any]) -> Shape:
    hidden = _number(config, "hidden_size", "n_embd", "d_model", "dim")
    heads = _number(config, "num_attention_heads", "n_head", "n_heads")
    return Shape(
        layers=_number(config, "num_hidden_layers", "n_layer", "n_layers"),
        hidden_size=hidden,
        feed_forward_size=_number(config, "intermediate_size", "n_inner", "ffn_dim") or 4 * hidden,
        heads=heads,
        kv_heads=_number(config, "num_key_value_heads") or heads,
        head_size=_number(config, "head_dim") or (heads and hidden // heads),
        vocab_size=_number(config, "vocab_size"),
    )
