"""Which files make a pipeline, on disk and in a repository. Imports no engine."""

import json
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
_OF_A_CHECKPOINT = re.compile(
    rb'"(model\.diffusion_model|first_stage_model|cond_stage_model|conditioner|double_blocks)\.'
)
_START_BYTES = 2**18
_DTYPE = re.compile(rb'"dtype": ?"B?F(\d+)')
_LARGE_FAMILIES = (b"conditioner.", b"double_blocks.", b"joint_blocks.")  # made for 1024 pixels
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
    if INDEX not in top:
        is_another_kind = "config.json" in top or any(file.endswith(".gguf") for file in files)
        return [
            RepositoryModel(path=file, files=(file,), tag=PurePosixPath(file).stem)
            for file in top
            if file.endswith(".safetensors") and not is_another_kind
        ]
    folders = defaultdict[str, list[str]](list)
    for path in map(PurePosixPath, files):
        if len(path.parts) == 2 and not _NO_COMPONENT.fullmatch(path.parts[0]):
            folders[path.parts[0]].append(path.name)
    chosen = [INDEX, *(file for file in top if file.endswith(".py"))]
    for folder, names in folders.items():
        chosen += [f"{folder}/{name}" for name in _one_set(names, ("fp16", "", "bf16"))[1]]
    return [RepositoryModel(path=".", files=tuple(chosen))]


def recognise(path: Path) -> ModelFacts | None:
    if path.suffix == ".safetensors" and path.is_file():
        return _checkpoint(path)
    return _folder(path) if (path / INDEX).is_file() else None


def _start_of(file: Path) -> bytes:
    with file.open("rb") as opened:
        header_bytes = int.from_bytes(opened.read(8), "little")
        return opened.read(min(header_bytes, _START_BYTES))


def _parameters(file: Path) -> int:
    bits = _DTYPE.findall(_start_of(file)) if file.suffix == ".safetensors" else []
    return file.stat().st_size * 8 // int(max(set(bits), key=bits.count, default=32))


def _checkpoint(file: Path) -> ModelFacts | None:
    header = _start_of(file)
    if not _OF_A_CHECKPOINT.search(header) or b"lora" in header.lower():
        return None
    side = 1024 if any(name in header for name in _LARGE_FAMILIES) else 512
    parameters = _parameters(file)
    return ModelFacts(
        path=file,
        format=FORMAT,
        task="draw",
        architecture="single file",
        size_bytes=file.stat().st_size,
        parameters=parameters,
        metadata={"side": side, "largest_component": parameters},
    )


def _read(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}  # the load says what is wrong with it


def _folder(folder: Path) -> ModelFacts:
    index = _read(folder / INDEX)
    libraries = {
        name: str(value[0])
        for name, value in index.items()
        if isinstance(value, list) and value and value[0] and name.isidentifier() and name[0] != "_"
    }
    files, forms, parameters = list[Path](), set[Form](), [0]
    for name in libraries:
        form, names = _one_set(
            (each.name for each in folder.glob(f"{name}/*")), ("", "fp16", "bf16")
        )
        own = [folder / name / each for each in names]
        parameters.append(
            sum(_parameters(each) for each in own if form and each.suffix[1:] in form)
        )
        files += own
        forms |= {form} if form else set()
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
            "largest_component": max(parameters),
            "variant": max((variant for _, variant in forms), default=""),
            "is_pickled": any(suffix == "bin" for suffix, _ in forms),
            "libraries": libraries,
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

    if model.metadata.get("is_pickled") and not options.get("allow_pickle"):
        remedy = "If you trust them, set allow_pickle: true."
        return Skip("its weights are pickled, which can run code", remedy)
    has_own_code = model.metadata.get("has_own_pipeline") or any(
        not is_known(library) or (model.path / name / f"{library}.py").exists()
        for name, library in model.metadata.get("libraries", {}).items()
    )
    if has_own_code and not options.get("trust_remote_code"):
        remedy = "If you trust that, set trust_remote_code: true in a config."
        return Skip("it needs to run Python code of its own", remedy)
    return None
