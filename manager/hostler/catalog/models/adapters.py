"""Inspects a LoRA adapter, and refuses one that was made for a model of another shape."""

import re
from collections.abc import Mapping
from pathlib import Path

from hostler.catalog.models.folders import read_tensors
from hostler.catalog.models.impostors import invalid
from hostler.catalog.models.inspection import read_part
from hostler.catalog.models.json_files import read_json
from hostler_sdk import Adapter, ModelFacts

# The first factor of a layer's query, whose inputs are as many as the model is wide.
_QUERY = re.compile(
    r"(?:blk|(?<!encoder\.)layers)\.(\d+)\..*(?:attn_q\.weight\.lora_a|q_proj\.lora_A\.weight)$"
)


def inspect_adapter(path: Path, scale: float, model: ModelFacts) -> Adapter:
    if not path.exists():
        raise invalid(f"lora_adapter: {path} does not exist. Fix the path.")
    if path.suffix == ".safetensors":
        path = path.parent
    if path.is_dir():
        base, inputs = _read_peft(path)
        adapter, architecture = Adapter(path=path, format="PEFT", scale=scale, base=base), None
    else:
        header = read_part(path)
        if header.metadata.get("adapter.type") != "lora":
            raise invalid(f"lora_adapter: {path} is not a LoRA adapter.")
        base = str(header.metadata.get("general.base_model.0.name", ""))
        adapter = Adapter(path=path, format="GGUF", scale=scale, base=base)
        architecture = header.metadata.get("general.architecture")
        inputs = {name: shape[0] for name, shape in header.shapes.items() if shape}
    if difference := _difference(architecture, inputs, model):
        name = model.metadata.get("general.name") or model.path.name
        raise invalid(
            f"The adapter {path} was made for {base or 'another model'}, and this model is {name}: "
            f"{difference}. Set parameters.model to the adapter's base."
        )
    return adapter


def _read_peft(folder: Path) -> tuple[str, dict[str, int]]:
    settings, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    if not settings.exists() or not weights.exists():
        raise invalid(f"lora_adapter: {folder} must have {settings.name} and {weights.name}.")
    config = read_json(settings)
    if config.get("peft_type", "LORA") != "LORA":
        raise invalid(f"lora_adapter: {folder} is of the type {config['peft_type']}, not LoRA.")
    tensors = read_tensors(weights).items()
    inputs = {name: tensor.shape[-1] for name, tensor in tensors if tensor.shape}
    return str(config.get("base_model_name_or_path") or ""), inputs


def _difference(architecture: str | None, inputs: Mapping[str, int], model: ModelFacts) -> str:
    if architecture and model.format == "GGUF" and architecture != model.architecture:
        return f"that is a {architecture}, and this a {model.architecture}"
    shape = model.shape
    for name, width in inputs.items():
        if (query := _QUERY.search(name)) is None or "vis" in name:
            continue
        if 0 < shape.hidden_size != width:
            return f"that is {width} wide, and this {shape.hidden_size}"
        if 0 < shape.layers <= int(query[1]):
            return f"that has more than this one's {shape.layers} layers"
    return ""
