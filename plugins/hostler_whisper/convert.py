"""A Whisper model's safetensors as a CTranslate2 folder. CTranslate2's converter needs torch."""

import json
import shutil
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from ctranslate2.specs import WhisperSpec
from gguf.utility import SafetensorsLocal
from numpy.typing import NDArray
from tokenizers import Tokenizer

from hostler_sdk import LoadError, LoadSpec

_SIZES = "sizes.json"  # of the other files, which tells a whole folder from a damaged one
_SECONDS_PER_TIMESTAMP = 0.02


def convert(load: LoadSpec, scratch: Path) -> Path:
    source, target = load.path, scratch / "model"
    load.progress("converting to CTranslate2", None)
    config = json.loads((source / "config.json").read_bytes())
    if config.get("activation_function", "gelu") != "gelu" or config.get("scale_embedding"):
        raise LoadError("cannot convert it: its config.json is not that of a plain Whisper")
    sides = ("encoder", "decoder")
    spec = WhisperSpec(
        *(config[f"{side}_{key}"] for side in sides for key in ("layers", "attention_heads"))
    )
    weights = _Weights(load)
    _fill_encoder(spec.encoder, weights)
    _fill_decoder(spec.decoder, weights)
    spec.register_vocabulary(_vocabulary(source, config["vocab_size"]))
    _fill_settings(spec.config, source, config)
    spec.validate()
    spec.optimize()
    target.mkdir()
    spec.save(str(target))
    for name in ("tokenizer.json", "preprocessor_config.json"):
        if (source / name).exists():
            shutil.copyfile(source / name, target / name)
    (target / _SIZES).write_text(json.dumps(_sizes_in(target)))
    return target


def is_whole(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / _SIZES).read_bytes()) == _sizes_in(folder))
    except (OSError, ValueError):
        return False


def _sizes_in(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.iterdir() if path.name != _SIZES}


class _Weights:
    """In 16 bits, which is what Whisper was trained and published in."""

    def __init__(self, load: LoadSpec) -> None:
        files = list(load.path.glob("model.safetensors")) or sorted(load.path.glob("*.safetensors"))
        self._progress, self._taken = load.progress, 0
        self._tensors = {
            name.removeprefix("model."): tensor
            for file in files
            for name, tensor in SafetensorsLocal(file).tensors.items()
        }

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> NDArray[np.float16]:
        tensor = self._tensors.get(name)
        if tensor is None or tensor.dtype not in ("F32", "F16", "BF16"):
            raise LoadError(f"cannot convert it: the tensor {name} is missing or quantised")
        self._taken += 1
        self._progress("converting to CTranslate2", min(1, self._taken / len(self._tensors)))
        values = gguf.dequantize(
            np.array(tensor.mmap_bytes()), gguf.GGMLQuantizationType[tensor.dtype]
        )
        return values.reshape(tensor.shape).astype(np.float16)

    def linear(self, spec: Any, *names: str) -> None:
        """Several are stacked into one. Keys have no bias."""
        matrices = [self[f"{name}.weight"] for name in names]
        biases = [
            self[f"{name}.bias"] if f"{name}.bias" in self else np.zeros(len(matrix), np.float16)
            for name, matrix in zip(names, matrices, strict=True)
        ]
        spec.weight, spec.bias = np.concatenate(matrices), np.concatenate(biases)

    def norm(self, spec: Any, name: str) -> None:
        spec.gamma, spec.beta = self[f"{name}.weight"], self[f"{name}.bias"]


def _fill_encoder(spec: Any, weights: _Weights) -> None:
    weights.linear(spec.conv1, "encoder.conv1")
    weights.linear(spec.conv2, "encoder.conv2")
    _fill_stack(spec, weights, "encoder")


def _fill_decoder(spec: Any, weights: _Weights) -> None:
    spec.embeddings.weight = weights["decoder.embed_tokens.weight"]
    is_tied = "proj_out.weight" not in weights
    spec.projection.weight = spec.embeddings.weight if is_tied else weights["proj_out.weight"]
    _fill_stack(spec, weights, "decoder")
    for number, layer in enumerate(spec.layer):
        name = f"decoder.layers.{number}.encoder_attn"
        query, keys_and_values, output = layer.attention.linear
        weights.linear(query, f"{name}.q_proj")
        weights.linear(keys_and_values, f"{name}.k_proj", f"{name}.v_proj")
        weights.linear(output, f"{name}.out_proj")
        weights.norm(layer.attention.layer_norm, f"{name}_layer_norm")


def _fill_stack(spec: Any, weights: _Weights, side: str) -> None:
    """What the encoder and the decoder have alike."""
    spec.position_encodings.encodings = weights[f"{side}.embed_positions.weight"]
    weights.norm(spec.layer_norm, f"{side}.layer_norm")
    for number, layer in enumerate(spec.layer):
        name = f"{side}.layers.{number}"
        inputs, output = layer.self_attention.linear
        weights.linear(inputs, *(f"{name}.self_attn.{part}_proj" for part in "qkv"))
        weights.linear(output, f"{name}.self_attn.out_proj")
        weights.norm(layer.self_attention.layer_norm, f"{name}.self_attn_layer_norm")
        weights.linear(layer.ffn.linear_0, f"{name}.fc1")
        weights.linear(layer.ffn.linear_1, f"{name}.fc2")
        weights.norm(layer.ffn.layer_norm, f"{name}.final_layer_norm")


def _vocabulary(source: Path, size: int) -> list[str]:
    """Older tokenizers leave out the timestamps, which come last."""
    ids = Tokenizer.from_file(str(source / "tokenizer.json")).get_vocab()
    tokens = sorted(ids, key=ids.__getitem__)[:size]
    return tokens + [f"<|{n * _SECONDS_PER_TIMESTAMP:.2f}|>" for n in range(size - len(tokens))]


def _fill_settings(settings: Any, source: Path, config: dict[str, Any]) -> None:
    generation = source / "generation_config.json"
    known = config | (json.loads(generation.read_bytes()) if generation.exists() else {})
    settings.suppress_ids = known.get("suppress_tokens") or []
    settings.suppress_ids_begin = known.get("begin_suppress_tokens") or []
    settings.lang_ids = sorted(known.get("lang_to_id", {}).values()) or _language_ids(source)
    # The heads that time words. Without a list, Whisper's paper takes those of the later layers.
    layers, heads = config["decoder_layers"], config["decoder_attention_heads"]
    later_heads = [[layer, head] for layer in range(layers // 2, layers) for head in range(heads)]
    settings.alignment_heads = known.get("alignment_heads") or later_heads


def _language_ids(source: Path) -> list[int]:
    ids = Tokenizer.from_file(str(source / "tokenizer.json")).get_vocab()
    return list(range(ids["<|startoftranscript|>"] + 1, ids["<|translate|>"]))
