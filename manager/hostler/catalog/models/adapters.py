"""Inspects a config's LoRA adapters, and refuses one that was made for another model."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import unquote

from hostler.catalog.models.bad_files import invalid, read_json
from hostler.catalog.models.config import AdapterSetting, ModelConfig
from hostler.catalog.models.folders import read_tensors
from hostler.catalog.models.gguf_header import model_name
from hostler.catalog.models.inspection import read_part
from hostler.catalog.models.projectors import QUANTIZATION
from hostler_sdk import Adapter, HostlerError, ModelFacts

# The first factor of a layer's query, whose inputs are as many as the model is wide.
_QUERY = re.compile(
    r"(?:blk|(?<!encoder\.)layers)\.(\d+)\..*(?:attn_q\.weight\.lora_a|q_proj\.lora_A\.weight)$"
)
# The repository in a path of the Hub's cache, or of a pulled model.
_REPOSITORY = re.compile(r"/models--[^/]+?--([^/]+)/snapshots/|/\.pulled/([^/]+)/files")
# Words that tell copies of one model apart, and not models.
_PACKAGING = re.compile(
    rf"(?<![a-z0-9])(?:gguf|hf|meta|unsloth|bnb|[48]bit|awq|gptq|i1|{QUANTIZATION})(?![a-z0-9])"
)


def inspect_adapters(config: ModelConfig, model: ModelFacts) -> tuple[Adapter, ...]:
    """Those that have an effect."""
    single = config.settings.get("lora_adapter")
    adapters = []
    for setting in config.load.adapters:
        key = "lora_adapter" if single and single.resolved == setting.path else "lora_adapters"
        try:
            adapters.append(_inspect(setting, model, config.load.adapter_bases))
        except HostlerError as error:
            raise invalid(f"{config.place_of(key)}: {key}: {error.message}") from None
    return tuple(each for each in adapters if each.scale)


def _inspect(setting: AdapterSetting, model: ModelFacts, meant: tuple[str, ...]) -> Adapter:
    path, scale = setting
    if not path.exists():
        raise invalid(f"{path} does not exist. Fix the path.")
    if model.task == "draw":  # its LoRAs are lone files, which say nothing of their base
        files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
        if len(files) != 1:
            raise invalid(f"{path} has {len(files)} safetensors files. Name the adapter's own.")
        read_tensors(files[0])
        return Adapter(path=files[0], format="safetensors", scale=scale)
    if path.suffix == ".safetensors":
        path = path.parent
    if path.is_dir():
        base, inputs = _read_peft(path)
        adapter, architecture = Adapter(path=path, format="PEFT", scale=scale, base=base), None
    else:
        header = read_part(path)
        if header.metadata.get("adapter.type") != "lora":
            raise invalid(f"{path} is not a LoRA adapter.")
        base = str(header.metadata.get("general.base_model.0.name", ""))
        adapter = Adapter(path=path, format="GGUF", scale=scale, base=base)
        architecture = header.metadata.get("general.architecture")
        inputs = {name: shape[0] for name, shape in header.shapes.items() if shape}
    names = list(_names_of(model))
    mismatch = f"{path} was made for {base or 'another model'}, and this model is {names[0]}"
    remedy = "Set parameters.model to the adapter's base"
    if difference := _difference(architecture, inputs, model):
        raise invalid(f"{mismatch}: {difference}. {remedy}.")
    # A model and its fine-tunes have one shape, so only their names tell them apart.
    is_its_base = _comparable(base) in {"", *map(_comparable, (*names, *meant))}
    if not is_its_base and not _are_one_model_of_ollamas(path, model.path):
        bases = json.dumps([*meant, base] if meant else base, ensure_ascii=False)
        raise invalid(f"{mismatch}. {remedy}. If this is meant, add the line: lora_base: {bases}")
    return adapter


def _read_peft(folder: Path) -> tuple[str, dict[str, int]]:
    settings, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    if not settings.exists() or not weights.exists():
        raise invalid(f"{folder} must have {settings.name} and {weights.name}.")
    config = read_json(settings)
    if config.get("peft_type", "LORA") != "LORA":
        raise invalid(f"{folder} is of the type {config['peft_type']}, not LoRA.")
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


def _names_of(model: ModelFacts) -> Iterator[str]:
    """The most telling first."""
    repository = _repository_in(str(model.path))
    # A fine-tune often keeps its base's _name_or_path, so that counts only for want of better.
    stated = model.metadata.get("general.name"), repository or model.metadata.get("_name_or_path")
    yield from (str(each) for each in stated if each)
    yield from (model_name(each.name) for each in (model.path, model.path.resolve()))


def _repository_in(path: str) -> str:
    match = _REPOSITORY.search(path)
    return unquote(match[1] or match[2]) if match else ""


def _comparable(name: str) -> str:
    own = (_repository_in(name) or name).rstrip("/").rpartition("/")[2]
    return re.sub(r"[\W_]", "", _PACKAGING.sub("", own.lower()))


def _are_one_model_of_ollamas(adapter: Path, model: Path) -> bool:
    """Its blobs have no names to compare, and its manifest has paired them."""
    return adapter.parent == model.parent and adapter.name.startswith("sha256-")
