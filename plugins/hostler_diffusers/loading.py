"""Loads a pipeline with diffusers, from local files only."""

import contextlib
import importlib
import inspect
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.loaders.single_file_utils import SingleFileComponentError, fetch_diffusers_config

from hostler_diffusers import SCHEDULERS, files
from hostler_diffusers.memory import Planned
from hostler_sdk import LoadError, LoadSpec

# Empty tensors of these names say how a checkpoint was trained.
_SETTINGS_FOR: dict[str, dict[str, Any]] = {
    "v_pred": {"prediction_type": "v_prediction"},
    "ztsnr": {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"},
}


def load_pipeline(spec: LoadSpec) -> Any:
    spec.progress("loading weights", None)
    torch.set_num_threads(spec.threads)
    try:
        pipeline = _from_folder(spec) if spec.path.is_dir() else _from_checkpoint(spec)
    except (OSError, ValueError) as error:
        raise LoadError(" ".join(str(error).split())[:500]) from None
    pipeline = _for_text(pipeline)
    if name := spec.settings.get("scheduler"):
        kind, settings = SCHEDULERS[name.removeprefix("k_")]
        karras = {"use_karras_sigmas": True} if name.startswith("k_") else {}
        scheduler = getattr(diffusers, kind)
        if scheduler not in pipeline.scheduler.compatibles and name != "lcm":
            raise LoadError(f"the scheduler {name} does not suit this pipeline. Remove it.")
        pipeline.scheduler = scheduler.from_config(pipeline.scheduler.config, **settings, **karras)
    _apply_adapters(spec, pipeline)
    if spec.settings["offload"] == "components":
        pipeline.enable_model_cpu_offload()
    elif spec.settings["offload"] == "layers":
        pipeline.enable_sequential_cpu_offload()
    else:
        pipeline.to(spec.settings["device"])
    return pipeline


def parameters_of(pipeline: Any) -> dict[str, Any]:
    """Those of its call, each with its default."""
    return {name: each.default for name, each in inspect.signature(pipeline).parameters.items()}


def _options(spec: LoadSpec, folder: Path) -> dict[str, Any]:
    dtype = spec.settings["dtype"]
    if dtype == "auto":  # UNets were trained for float16, in which transformers tend to overflow
        dtype = "float16" if (folder / "unet").is_dir() else "bfloat16"
    return {"torch_dtype": getattr(torch, dtype), "local_files_only": True}


def _from_folder(spec: LoadSpec) -> Any:
    return diffusers.DiffusionPipeline.from_pretrained(
        str(spec.path),
        variant=spec.planned(Planned).variant or None,
        use_safetensors=None if spec.settings.get("allow_pickle") else True,
        trust_remote_code=spec.settings.get("trust_remote_code", False),
        **_options(spec, spec.path),
    )


def _from_checkpoint(spec: LoadSpec) -> Any:
    """The settings, the tokenizer and any weights that it lacks come from a base pipeline."""
    base = Path(spec.settings.get("base_pipeline") or _cached_base(spec.path))
    if (facts := files.recognise(base)) is None or not base.is_dir():
        raise LoadError(f"base_pipeline is {base}, which has no {files.INDEX}. Fix it, or pull it.")
    if refusal := files.danger_in(facts, spec.settings, Path(diffusers.__path__[0])):
        raise LoadError(f"its base pipeline is refused, since {refusal.reason}. {refusal.remedy}")
    own, options = files.recognise(spec.path), _options(spec, base)
    if own is None:
        raise LoadError("it is no longer the checkpoint of an image model.")
    for name, component in files.borrowed(own, facts).items():
        options[name] = _load_component(base / name, component, _options(spec, base))
    kind = getattr(diffusers, facts.architecture)
    try:
        pipeline = kind.from_single_file(str(spec.path), config=str(base), **options)
    except SingleFileComponentError as error:
        lack = str(error).splitlines()[0]
        raise LoadError(f"{lack} Name a pulled model that has them as base_pipeline.") from None
    if marks := own.metadata["marks"]:  # without these settings it would draw noise
        settings = {key: value for mark in marks for key, value in _SETTINGS_FOR[mark].items()}
        scheduler = diffusers.EulerDiscreteScheduler
        pipeline.scheduler = scheduler.from_config(pipeline.scheduler.config, **settings)
    return pipeline


def _load_component(folder: Path, component: dict[str, Any], options: dict[str, Any]) -> Any:
    library = component["library"]
    module = (
        library if library in ("diffusers", "transformers") else f"diffusers.pipelines.{library}"
    )
    kind = getattr(importlib.import_module(module), component["class"])
    return kind.from_pretrained(folder, variant=component["variant"] or None, **options)


def _cached_base(checkpoint: Path) -> Path:
    from huggingface_hub import try_to_load_from_cache
    from safetensors.torch import load_file

    repository = fetch_diffusers_config(load_file(checkpoint))["pretrained_model_name_or_path"]
    if isinstance(index := try_to_load_from_cache(repository, files.INDEX), str):
        return Path(index).parent
    raise LoadError(
        "a single file lacks its pipeline's settings and tokenizer. Name a folder or a model that "
        "has them as base_pipeline in its config, or fetch only those: "
        f"hf download {repository} --include '*.json' --include '*.txt' --include '*.model'"
    )


def _for_text(pipeline: Any) -> Any:
    """A folder may have been saved as a pipeline for edits."""
    if "strength" in parameters_of(pipeline):
        with contextlib.suppress(ValueError):
            pipeline = diffusers.AutoPipelineForText2Image.from_pipe(pipeline)
    takes = parameters_of(pipeline)
    if not {"prompt", "height", "width"} <= takes.keys() or "num_frames" in takes:
        raise LoadError(f"{type(pipeline).__name__} does not make a picture from text.")
    return pipeline


def _apply_adapters(spec: LoadSpec, pipeline: Any) -> None:
    scales = {}
    for number, adapter in enumerate(spec.planned(Planned).adapters):
        path, name = Path(adapter["path"]), f"adapter{number}"
        try:
            pipeline.load_lora_weights(
                str(path.parent), weight_name=path.name, adapter_name=name, local_files_only=True
            )
            # diffusers only logs it when no weight has found a place.
            if not any(name in names for names in pipeline.get_list_adapters().values()):
                raise ValueError("none of its weights belongs to a layer")
        except (AttributeError, LookupError, RuntimeError, ValueError) as error:
            cause = " ".join(str(error).split())[:300]
            raise LoadError(f"the adapter {path} does not fit {spec.name}: {cause}") from None
        scales[name] = adapter["scale"]
        spec.note(f"applies the adapter {path} at scale {adapter['scale']:g}")
    if scales:
        pipeline.set_adapters(list(scales), list(scales.values()))
