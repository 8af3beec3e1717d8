"""What diffusers would try for a pipeline. Imports no engine."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from hostler_diffusers import files
from hostler_diffusers.memory import PROCESS_BYTES, Planned
from hostler_sdk import (
    Attempt,
    Backend,
    Build,
    Hardware,
    ModelFacts,
    PlanRequest,
    RepositoryModel,
    Skip,
    hookimpl,
    torch_builds,
)

# By the names that LocalAI gives them: each one's class and settings. With k_, Karras's sigmas.
SCHEDULERS: Mapping[str, tuple[str, Mapping[str, str]]] = {
    "ddim": ("DDIMScheduler", {}),
    "pndm": ("PNDMScheduler", {}),
    "heun": ("HeunDiscreteScheduler", {}),
    "unipc": ("UniPCMultistepScheduler", {}),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler_a": ("EulerAncestralDiscreteScheduler", {}),
    "lcm": ("LCMScheduler", {}),
    "dpm_2": ("KDPM2DiscreteScheduler", {}),
    "dpm_2_a": ("KDPM2AncestralDiscreteScheduler", {}),
    "dpmpp_2m": ("DPMSolverMultistepScheduler", {}),
    "dpmpp_sde": ("DPMSolverSinglestepScheduler", {}),
    "dpmpp_2m_sde": ("DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++"}),
}
_WITH_KARRAS = [f"k_{name}" for name in SCHEDULERS if name.startswith("dpm")]
_GPU_RUNTIME_BYTES = 2**30
_ONE_LAYER_SHARE = 0.05  # of the largest component
_SIDES = range(64, 2048 + 1, 8)


class _Choice(NamedTuple):
    device: str
    dtype: str
    offload: str = "none"
    tiled_decoding: bool = False


class DiffusersBackend(Backend):
    name = "diffusers"
    description = "pictures from any text-to-image pipeline, on CPU, CUDA or MPS"
    engine = "hostler_diffusers.engine:DiffusersEngine"
    tasks = ("draw",)
    formats = (files.FORMAT,)
    adapter_formats = ("safetensors",)
    requirements = (
        "accelerate>=1.10",
        "diffusers>=0.44,<1",
        "peft>=0.18",
        "sentencepiece",
        "tokenizers<0.24",
        "torch>=2.6",
        "transformers>=5.27,<6",
    )
    install_bytes = 350 * 2**20
    options: ClassVar[Mapping[str, Any]] = {
        "size": str,
        "steps": int,
        "guidance": float,
        "negative_prompt": str,
        "scheduler": Literal[*SCHEDULERS, *_WITH_KARRAS],
        "clip_skip": int,
        "base_pipeline": Path,
        "device": Literal["cpu", "cuda", "mps"],
        "dtype": Literal["float32", "float16", "bfloat16"],
        "offload": Literal["none", "components", "layers"],
        "tiled_decoding": bool,
        "trust_remote_code": bool,
        "allow_pickle": bool,
    }

    def recognise(self, path: Path) -> ModelFacts | None:
        return files.recognise(path)

    def models_in(self, names: Sequence[str]) -> list[RepositoryModel]:
        return files.models_in(names)

    def check(self, hardware: Hardware) -> Skip | None:
        for name in ("diffusers", "transformers", "torch", "accelerate", "peft"):
            if not self.find_module(name):
                install = "hostler backends install diffusers"
                return Skip(f"{name} is not installed", install, installable=True)
        return None

    def builds(self, hardware: Hardware, *, gpu: bool) -> list[Build] | Skip:
        if gpu:
            return Skip("its usual install is for the GPU too", "Leave out --gpu.")
        return torch_builds(gpu=bool(hardware.gpus))

    def plan(self, request: PlanRequest) -> list[Attempt] | Skip:
        facts, options = request.model.metadata, request.options
        if danger := files.danger_in(request.model, options, self.find_module("diffusers")):
            return danger
        size = size_in(options["size"]) if "size" in options else (facts["side"],) * 2
        if size is None:
            return Skip(
                f"size is {options['size']!r}", "Write one like 512x768, in eights to 2048."
            )
        if not 0 < options.get("steps", 1) <= 200:
            return Skip(f"steps is {options['steps']}", "Set it from 1 to 200.")
        choices = _choices(options, self._accelerator(request.hardware))
        borrowed = _borrowed_parameters(request)
        return [_attempt(request, each, size, borrowed, choices[0].device) for each in choices]

    def _accelerator(self, hardware: Hardware) -> str:
        kinds, torch = {gpu.kind for gpu in hardware.gpus}, self.find_module("torch")
        if "metal" in kinds:
            return "mps"
        can_use_cuda = torch is None or (torch / "lib/libtorch_cuda.so").exists()
        return "cuda" if "cuda" in kinds and can_use_cuda else "cpu"


def size_in(text: str) -> tuple[int, int] | None:
    width, _, height = text.lower().replace(" ", "").partition("x")
    is_valid = all(side.isdecimal() and int(side) in _SIDES for side in (width, height))
    return (int(width), int(height)) if is_valid else None


def _choices(options: Mapping[str, Any], accelerator: str) -> list[_Choice]:
    """Each takes less memory than the one before. The config's values stay."""
    device = options.get("device", accelerator)
    on_gpu = _Choice(device, "auto")
    tiled = on_gpu._replace(tiled_decoding=True)
    choices = [] if device == "cpu" else [on_gpu, tiled]
    if device == "cuda":
        choices += [tiled._replace(offload=kind) for kind in ("components", "layers")]
    choices = [each._replace(offload=options.get("offload", each.offload)) for each in choices]
    if options.get("device", "cpu") == "cpu":
        # Most CPUs compute bfloat16 several times slower than float32, so it is only a way to fit.
        choices += [_Choice("cpu", "float32"), _Choice("cpu", "float32", tiled_decoding=True)]
        choices += [_Choice("cpu", "bfloat16", tiled_decoding=True)]
    asked = {key: options[key] for key in ("dtype", "tiled_decoding") if key in options}
    return list(dict.fromkeys(each._replace(**asked) for each in choices))


def _borrowed_parameters(request: PlanRequest) -> list[int]:
    """Those of each component that a single file takes from its base pipeline."""
    is_a_single_file = "parts" in request.model.metadata
    path = request.options.get("base_pipeline")
    base = files.recognise(Path(path)) if is_a_single_file and path else None
    components = files.borrowed(request.model, base) if base else {}
    return [each["parameters"] for each in components.values()]


def _attempt(
    request: PlanRequest, choice: _Choice, size: tuple[int, int], borrowed: list[int], best: str
) -> Attempt:
    model, facts = request.model, request.model.metadata
    planned = Planned(
        variant=max((each["variant"] for each in facts.get("components", {}).values()), default=""),
        decodes_in_float32=facts["is_sdxl"] and choice.dtype in ("auto", "float16"),
        decoder_channels=facts.get("decoder_channels", Planned.decoder_channels),
        pixels=math.prod(size),
        adapters=[{"path": str(each.path), "scale": each.scale} for each in model.adapters],
    )
    width = 4 if choice.dtype == "float32" else 2
    weights = (model.parameters + sum(borrowed)) * width
    largest = max([facts["largest_component"], *borrowed]) * width
    weights += sum(2 * each.path.stat().st_size for each in model.adapters)
    working = planned.working_bytes(planned.pixels, width, tiled=choice.tiled_decoding)
    ram, vram = weights + working, 0
    if choice.device == "cuda":
        resident = {"none": weights, "components": largest, "layers": largest * _ONE_LAYER_SHARE}
        ram = largest if choice.offload == "none" else weights  # a load goes through the RAM
        vram = int(resident[choice.offload]) + working + _GPU_RUNTIME_BYTES
    first_cuda = next((gpu for gpu in request.hardware.gpus if gpu.kind == "cuda"), None)
    left_the_gpu = choice.device == "cpu" != best
    return Attempt(
        context_size=request.context_sizes[0],
        settings={**request.options, **choice._asdict(), "size": "{}x{}".format(*size)},
        planned=planned,
        ram_bytes=PROCESS_BYTES + ram,
        vram_bytes=vram,
        vram_by_gpu=tuple(vram * (gpu is first_cuda) for gpu in request.hardware.gpus),
        warnings=("The GPU could not take the model, so it runs at CPU speed.",) * left_the_gpu,
    )


@hookimpl
def hostler_backends() -> list[Backend]:
    return [DiffusersBackend()]
