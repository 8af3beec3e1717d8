"""Which files make a pipeline, on disk and in a repository. Imports no engine."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from hostler_sdk import ModelFacts, RepositoryModel, Skip

FORMAT, INDEX = "diffusers", "model_index.json"
# As in diffusion_pytorch_model.fp16-00001-of-00002.safetensors, or the index of such shards.
_WEIGHTS = re.compile(
    r"(?:diffusion_pytorch_|pytorch_)?model(?:-\d+-of-\d+)?(?:\.(\w+?))??(?:-\d+-of-\d+)?"
    r"\.(safetensors|bin)(?:\.index(?:\.(\w+))?\.json)?"
)
_SETTINGS = (".json", ".txt", ".model", ".jinja", ".py")
_NO_COMPONENT = re.compile(r"vae_(\d_\d|[de][en]coder)|.*onnx.*")  # spare copies, and exports
# What a single file has, by how its tensors' names start.
_PARTS = {
    "denoiser": ("model.diffusion_model.", "double_blocks."),
    "Autoencoder": ("first_stage_model.", "vae."),
    "CLIPText": ("cond_stage_model.", "conditioner.", "text_encoders.clip"),
    "T5": ("text_encoders.t5",),
}
_LARGE_FAMILIES = re.compile(r"conditioner|double_blocks|joint_blocks|label_emb")  # 1024 pixels
_LONGEST_HEADER = 2**24
_OF_OTHER_MODELS = {"config.json", "adapter_config.json", "params.json"}
Form = tuple[str, str]  # of weights: their suffix, and their variant


def _form_of(name: str) -> Form | None:
    match = _WEIGHTS.fullmatch(name)
    return (match[2], match[1] or match[3] or "") if match else None


def _one_set(names: Iterable[str], variants: Sequence[str]) -> tuple[Form | None, list[str]]:
    """A component's folder often has the same weights in several forms."""
    by_form = defaultdict[Form | None, list[str]](list)
    for name in names:
        by_form[_form_of(name)].append(name)
    wanted = ((suffix, variant) for suffix in ("safetensors", "bin") for variant in variants)
    form = next(filter(by_form.get, wanted), None)
    settings = [name for name in by_form[None] if name.endswith(_SETTINGS)]
    return form, [*settings, *(by_form[form] if form else ())]


def models_in(files: Sequence[str]) -> list[RepositoryModel]:
    top = [file for file in files if "/" not in file]
    checkpoints = [
        RepositoryModel(path=file, files=(file,), tag=PurePosixPath(file).stem)
        for file in top
        if file.endswith(".safetensors")
    ]
    if INDEX not in top:
        is_another_kind = _OF_OTHER_MODELS & set(top) or any(".gguf" in file for file in files)
        return [] if is_another_kind else checkpoints
    folders = defaultdict[str, list[str]](list)
    for path in map(PurePosixPath, files):
        if len(path.parts) == 2 and not _NO_COMPONENT.fullmatch(path.parts[0]):
            folders[path.parts[0]].append(path.name)
    chosen = [INDEX, *(file for file in top if file.endswith(".py"))]
    for folder, names in folders.items():
        chosen += [f"{folder}/{name}" for name in _one_set(names, ("fp16", "", "bf16"))[1]]
    return [RepositoryModel(path=".", files=tuple(chosen)), *checkpoints]


def recognise(path: Path) -> ModelFacts | None:
    if path.suffix == ".safetensors" and path.is_file():
        return _checkpoint(path)
    return _folder(path) if (path / INDEX).is_file() else None


def _tensors_of(file: Path) -> dict[str, Any]:
    with file.open("rb") as opened:
        header = opened.read(min(int.from_bytes(opened.read(8), "little"), _LONGEST_HEADER))
    try:
        return {name: each["shape"] for name, each in json.loads(header).items() if "shape" in each}
    except (ValueError, TypeError, AttributeError):
        return {}  # the load says what is wrong with it


def _parameters(file: Path) -> int:
    if file.suffix == ".bin":
        return file.stat().st_size // (2 if "16" in file.name else 4)
    return sum(map(math.prod, _tensors_of(file).values()))


def _checkpoint(file: Path) -> ModelFacts | None:
    names = _tensors_of(file)
    parts = [part for part, starts in _PARTS.items() if any(n.startswith(starts) for n in names)]
    if "denoiser" not in parts or any("lora" in name for name in names):
        return None
    parameters = sum(map(math.prod, names.values()))
    return ModelFacts(
        path=file,
        format=FORMAT,
        task="draw",
        architecture="single file",
        size_bytes=file.stat().st_size,
        parameters=parameters,
        metadata={
            "side": 1024 if any(map(_LARGE_FAMILIES.search, names)) else 512,
            "largest_component": parameters,
            "is_sdxl": any("label_emb" in name for name in names),
            "parts": parts,
            "marks": [name for name in ("v_pred", "ztsnr") if name in names],
        },
    )


def borrowed(checkpoint: ModelFacts, base: ModelFacts) -> dict[str, Any]:
    """The components that a single file lacks, and its base pipeline has the weights of."""
    own = tuple(checkpoint.metadata["parts"])
    return {
        name: each
        for name, each in base.metadata.get("components", {}).items()
        if each["parameters"] and name not in ("unet", "transformer")
        if not each["class"].startswith(own)
    }


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}  # the load says what is wrong with it


def _folder(folder: Path) -> ModelFacts:
    index = _read(folder / INDEX)
    files, components = list[Path](), dict[str, Any]()
    for name, value in index.items():
        if not (isinstance(value, list) and len(value) == 2 and value[0]) or name[0] == "_":
            continue
        present = (each.name for each in folder.glob(f"{name}/*")) if name.isidentifier() else ()
        form, names = _one_set(present, ("", "fp16", "bf16"))
        suffix, variant = form or ("", "")
        files += (own := [folder / name / each for each in names])
        components[name] = {
            "library": str(value[0]),
            "class": str(value[1]),
            "parameters": sum(_parameters(each) for each in own if each.suffix[1:] == suffix),
            "variant": variant,
            "is_pickled": suffix == "bin",
        }
    parameters = [each["parameters"] for each in components.values()]
    vae = _read(folder / "vae/config.json")
    channels = vae.get("block_out_channels") or (128, 256, 512, 512)
    latent = _read(folder / "unet/config.json") or _read(folder / "transformer/config.json")
    side = latent.get("sample_size")
    return ModelFacts(
        path=folder,
        format=FORMAT,
        task="draw",
        architecture=str(index.get("_class_name", "")),
        size_bytes=sum(file.stat().st_size for file in files),
        parameters=sum(parameters),
        other_files=tuple(files),
        metadata={
            "side": side << (len(channels) - 1) if isinstance(side, int) else 1024,
            "decoder_channels": max(channels[:2]),
            "largest_component": max(parameters, default=0),
            "is_sdxl": "StableDiffusionXL" in str(index.get("_class_name")),
            "components": components,
            "has_own_pipeline": isinstance(index.get("_class_name"), list),
        },
    )


def danger_in(model: ModelFacts, options: Mapping[str, Any], diffusers: Path | None) -> Skip | None:
    """Whether loading it could run code. diffusers imports any module that the index names."""

    def is_known(library: str) -> bool:
        is_a_pipelines = diffusers is None or (diffusers / "pipelines" / library).is_dir()
        return library in ("diffusers", "transformers") or (
            library.isidentifier() and is_a_pipelines
        )

    components = model.metadata.get("components", {})
    if any(each["is_pickled"] for each in components.values()) and not options.get("allow_pickle"):
        remedy = "If you trust them, set allow_pickle: true."
        return Skip("its weights are pickled, which can run code", remedy)
    has_own_code = model.metadata.get("has_own_pipeline") or any(
        not is_known(each["library"]) or (model.path / name / f"{each['library']}.py").exists()
        for name, each in components.items()
    )
    if has_own_code and not options.get("trust_remote_code"):
        remedy = "If you trust that, set trust_remote_code: true in a config."
        return Skip("it needs to run Python code of its own", remedy)
    return None
