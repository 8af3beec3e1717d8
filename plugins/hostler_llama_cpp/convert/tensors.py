"""A model's safetensors as GGUF tensors, one at a time."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from hostler_sdk import LoadError

_SOURCE_TYPES = {"F32": Type.F32, "F16": Type.F16, "BF16": Type.BF16}
# A cross-encoder's pooler and classifier are added by bert.py.
_UNUSED = re.compile(r"rotary_emb\.inv_freq$|position_ids$|^(pooler|cls|classifier)\.")
VISION_TENSORS = ("model.vision_model.", "model.connector.")
_ALWAYS_F32 = ("position_embd.weight", "token_types.weight")
_VALUES_PER_BLOCK = 2**20  # keeps the float32 copy small, whatever the tensor's size


class Computed(NamedTuple):
    """A tensor that is not in the model's files as it is."""

    name: str
    values: NDArray[np.float32]
    type: Type = Type.F32

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return tuple(gguf.quant_shape_to_byte_shape(self.values.shape, self.type))

    def data(self) -> NDArray[np.uint8]:
        return gguf.quantize(self.values, self.type).view(np.uint8)


@dataclass(frozen=True)
class Tensor:
    name: str
    source: LocalTensor
    type: Type
    rotary_heads: int = 0  # if set, the rows of each head are put in llama.cpp's order

    @property
    def byte_shape(self) -> tuple[int, ...]:
        return tuple(gguf.quant_shape_to_byte_shape(self.source.shape, self.type))

    def data(self) -> NDArray[np.uint8]:
        shape = self.source.shape
        rows = self.source.mmap_bytes().reshape(math.prod(shape[:-1]), -1)
        result = np.empty((len(rows), self.byte_shape[-1]), np.uint8)
        step = max(1, _VALUES_PER_BLOCK // shape[-1])
        for start in range(0, len(rows), step):
            values = _as_float(rows[start : start + step], self.source)
            if not (np.abs(values) <= np.finfo(np.float16).max).all():
                raise LoadError(
                    f"{self.name} has values that are not finite or do not fit in 16 bits"
                )
            result[start : start + step] = gguf.quantize(values, self.type).view(np.uint8)
        if self.rotary_heads:
            # transformers rotates value n of a head with value n + half, and llama.cpp rotates
            # neighbours.
            halves = result.reshape(self.rotary_heads, 2, shape[0] // self.rotary_heads // 2, -1)
            result = np.ascontiguousarray(halves.swapaxes(1, 2))
        return result.reshape(self.byte_shape)


def values_of(source: LocalTensor) -> NDArray[np.float32]:
    return _as_float(source.mmap_bytes(), source).reshape(source.shape)


def _as_float(data: NDArray[np.uint8], source: LocalTensor) -> NDArray[np.float32]:
    return gguf.dequantize(np.array(data), _SOURCE_TYPES[source.dtype])


def gguf_name(names: gguf.TensorNameMap, theirs: str, source: LocalTensor) -> str:
    name = names.get_name(theirs, try_suffixes=(".weight", ".bias"))
    if name is None or source.dtype not in _SOURCE_TYPES:
        raise LoadError(
            f"cannot convert it to GGUF: the tensor {theirs} ({source.dtype}) would be lost"
        )
    return name


def plan_tensors(
    folder: Path, config: Mapping[str, Any], architecture: str, wanted: Type | None
) -> list[Tensor]:
    """What to write, with matrices of type `wanted`; None keeps their precision."""
    family = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(family, config["num_hidden_layers"])
    heads = config["num_attention_heads"]
    rotary = {"attn_q": heads, "attn_k": config.get("num_key_value_heads") or heads}
    tensors = []
    for theirs, source in sources_in(folder).items():
        theirs = theirs.removeprefix("bert.").replace("model.text_model.", "model.")
        is_tied_copy = theirs == "lm_head.weight" and _tied(config)
        if _UNUSED.search(theirs) or theirs.startswith(VISION_TENSORS) or is_tied_copy:
            continue
        name = gguf_name(names, theirs, source)
        rotary_heads = rotary.get(name.split(".")[-2], 0) if architecture == "llama" else 0
        kind = Type.F32 if name in _ALWAYS_F32 else _type_for(source, wanted)
        tensors.append(Tensor(name, source, kind, rotary_heads))
    needs_output = architecture != "bert" and not _tied(config)
    if needs_output and not any(tensor.name == "output.weight" for tensor in tensors):
        raise LoadError(
            "it has no lm_head.weight, and config.json does not set tie_word_embeddings"
        )
    return tensors


def _tied(config: Mapping[str, Any]) -> bool:
    return bool(config.get("tie_word_embeddings"))


def sources_in(folder: Path) -> dict[str, LocalTensor]:
    index = folder / "model.safetensors.index.json"
    if index.exists():
        weight_map = json.loads(index.read_bytes())["weight_map"]
        files = sorted({folder / name for name in weight_map.values()})
    else:
        files = list(folder.glob("model.safetensors")) or sorted(folder.glob("*.safetensors"))
    return {
        name: tensor for file in files for name, tensor in SafetensorsLocal(file).tensors.items()
    }


def _type_for(source: LocalTensor, wanted: Type | None) -> Type:
    if len(source.shape) < 2:
        return Type.F32
    if wanted is None:
        # F16 holds BF16 weights all but exactly, and llama.cpp then rounds activations far less.
        return Type.F32 if source.dtype == "F32" else Type.F16
    return wanted if source.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] == 0 else Type.F16
