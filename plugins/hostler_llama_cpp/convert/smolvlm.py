"""SmolVLM's and Idefics3's vision encoder and connector as a projector file."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
from gguf import GGMLQuantizationType as Type

from hostler_llama_cpp.convert.tensors import VISION_TENSORS, Tensor, gguf_name, sources_in
from hostler_llama_cpp.convert.writer import write_tensors
from hostler_sdk import LoadError, LoadSpec

# transformers' own, which it leaves out of config.json.
_DEFAULTS = {
    "hidden_size": 1152,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 16,
    "image_size": 224,
    "patch_size": 32,
    "layer_norm_eps": 1e-6,
    "hidden_act": "gelu_pytorch_tanh",
}


def convert_projector(spec: LoadSpec, preprocessor: Mapping[str, Any], scratch: Path) -> Path:
    config = json.loads((spec.path / "config.json").read_bytes())
    vision = _DEFAULTS | config["vision_config"]
    if vision["hidden_act"] != _DEFAULTS["hidden_act"]:
        raise LoadError(f"cannot convert its vision encoder, which uses {vision['hidden_act']}")
    path = scratch / "mmproj.gguf"
    writer = gguf.GGUFWriter(path, "clip")
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_projection_dim(config["text_config"]["hidden_size"])
    writer.add_vision_projector_scale_factor(config.get("scale_factor", 2))
    _write_encoder(writer, vision)
    writer.add_vision_image_mean(preprocessor.get("image_mean", [0.5] * 3))
    writer.add_vision_image_std(preprocessor.get("image_std", [0.5] * 3))
    longest_edge = preprocessor.get("size", {}).get("longest_edge", vision["image_size"])
    if limit := spec.settings.get("image_max_tokens"):
        # A square picture has so many tiles a side, and one more for the whole.
        per_tile = (
            vision["image_size"] // vision["patch_size"] // config.get("scale_factor", 2)
        ) ** 2
        side = math.isqrt(max(1, limit // per_tile - 1))
        longest_edge = min(longest_edge, side * vision["image_size"])
    writer.add_vision_preproc_image_size(longest_edge)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, vision["num_hidden_layers"])
    tensors = []
    for theirs, source in sources_in(spec.path).items():
        if theirs.startswith(VISION_TENSORS):
            is_matrix = len(source.shape) == 2 and ".embeddings." not in theirs
            kind = Type.F16 if is_matrix else Type.F32
            tensors.append(Tensor(gguf_name(names, theirs, source), source, kind))
    write_tensors(writer, tensors, lambda done: spec.progress("converting the projector", done))
    return path


def _write_encoder(writer: gguf.GGUFWriter, vision: Mapping[str, Any]) -> None:
    writer.add_vision_image_size(vision["image_size"])
    writer.add_vision_patch_size(vision["patch_size"])
    writer.add_vision_embedding_length(vision["hidden_size"])
    writer.add_vision_feed_forward_length(vision["intermediate_size"])
    writer.add_vision_block_count(vision["num_hidden_layers"])
    writer.add_vision_head_count(vision["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(vision["layer_norm_eps"])
    writer.add_vision_use_gelu(True)


def is_whole(path: Path) -> bool:
    try:
        return bool(gguf.GGUFReader(path).tensors)
    except (OSError, ValueError, LookupError):
        return False
