"""What llama.cpp would try for a model. Imports no engine."""

import contextlib
import platform
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from hostler_llama_cpp import builds, offloading, queries, sizes
from hostler_llama_cpp.convert.support import (
    is_ours_to_convert,
    known_names,
    rope_of,
    sliding_window_of,
    text_config_of,
    why_not_an_encoder,
    why_not_convertible,
    why_not_for_upstream,
)
from hostler_llama_cpp.offloading import Offload, Placement, layer_count
from hostler_llama_cpp.settings import Planned
from hostler_sdk import Attempt, Backend, Build, Gpu, Hardware, ModelFacts, PlanRequest, Skip

_NATIVE_COMMAND = "hostler backends install llama-cpp"
_GPU_COMMAND = f"{_NATIVE_COMMAND} --gpu"
# Instructions that speed llama.cpp up and that its makers' wheel lacks, as Linux and it name them.
_FASTER_INSTRUCTIONS = {
    "avx2": "AVX2",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "avx_vnni": "AVX_VNNI",
}
_GPU_LIBRARIES = ("cuda", "hip", "metal", "musa", "opencl", "sycl", "vulkan")
_REPACKED = ("Q2_K", "Q3_K", "Q4_0", "Q4_K", "IQ4_NL", "MXFP4")
_GROWTH_SHARE = 0.9  # of free memory; the rest allows for error in the estimate
_FIRST_POOL = 1024  # tokens


class LlamaCppBackend(Backend):
    name = "llama-cpp"
    aliases = ("llama", "llama.cpp", "llamacpp", "llama-cpp-python")
    description = "GGUF, and safetensors by conversion, on CPU or GPU"
    engine = "hostler_llama_cpp.engine:open_engine"
    tasks = ("generate", "embed", "rerank")
    formats = ("GGUF", "safetensors")
    adapter_formats = ("GGUF",)
    requirements = (builds.REQUIREMENT, "gguf>=0.19,<0.20", "pillow>=11", "tokenizers>=0.22,<0.24")
    install_bytes = 300 * sizes.MIB
    self_test = "hostler_llama_cpp.self_test"
    tools = (builds.CONVERTER,)
    options: ClassVar[Mapping[str, Any]] = {
        "gpu_layers": int,
        "cpu_moe_layers": int,
        "tensor_split": list[float],
        "main_gpu": int,
        "split_mode": Literal["layer", "row", "tensor"],
        "batch": int,
        "cache_type_k": Literal[*sizes.CACHE_BITS],
        "cache_type_v": Literal[*sizes.CACHE_BITS],
        "flash_attention": Literal["auto"] | bool,
        "kernels": Literal["auto"] | bool,
        "draft_model": Path,
        "mmap": bool,
        "mmlock": bool,
        "rope_freq_base": float,
        "rope_freq_scale": float,
        "image_max_tokens": int,
        "quantization": Literal[*sizes.BITS_PER_WEIGHT],
    }
    required_options = ("rope_freq_base", "rope_freq_scale", "image_max_tokens")

    def check(self, hardware: Hardware) -> Skip | None:
        if not self.find_module("llama_cpp"):
            return Skip("llama-cpp-python is not installed", _NATIVE_COMMAND, installable=True)
        return None

    def advice(self, hardware: Hardware) -> str:
        gpu_build = has_gpu_build(self.find_module("llama_cpp"))
        if about_the_gpu := _unused_gpu(hardware, gpu_build=gpu_build):
            return about_the_gpu
        here = [
            name for flag, name in _FASTER_INSTRUCTIONS.items() if flag in hardware.cpu_features
        ]
        built_with = queries.instructions(self.python) if here else []
        if not built_with or not (unused := [name for name in here if name not in built_with]):
            return ""
        if gpu_build:
            return (
                f"This llama.cpp build leaves the processor's {unused[0]} unused, which slows "
                f"layers on the CPU. To compile one: HOSTLER_LLAMA_WHEELS= {_GPU_COMMAND}"
            )
        return (
            f"This llama.cpp build leaves the processor's {unused[0]} unused. "
            f"A native one is faster, and takes a few minutes to compile: {_NATIVE_COMMAND}"
        )

    def unused_gpu(self, hardware: Hardware) -> str:
        is_built_for_one = has_gpu_build(self.find_module("llama_cpp"))
        return "" if is_built_for_one else next(iter(_gpu_names(hardware)), "")

    def devices(self) -> list[Gpu]:
        is_worth_asking = has_gpu_build(self.find_module("llama_cpp"))
        return queries.devices(self.python) if is_worth_asking else []

    def measure(self, request: PlanRequest) -> Mapping[str, Any]:
        return queries.memory(self.python, request)

    def builds(self, hardware: Hardware, *, gpu: bool) -> list[Build] | Skip:
        return builds.gpu_builds(hardware) if gpu else builds.cpu_builds()

    def plan(self, request: PlanRequest) -> list[Attempt] | Skip:
        model = request.model
        if model.format == "GGUF" and _loses_its_segments(model):
            return Skip(
                "a BERT cross-encoder's GGUF scores wrongly, since it cannot tell query from text",
                "Use the model's safetensors, which hostler converts in its own way.",
            )
        if model.format == "GGUF" and model.architecture not in known_names("gguf_architectures"):
            return Skip(
                f"unknown model architecture: {model.architecture!r}",
                "A newer llama-server may know it: put one on the PATH, and hostler tries it.",
            )
        if model.format != "GGUF":
            if reason := _why_no_conversion(model):
                return Skip(f"cannot convert it to GGUF: {reason}")
            # Encoders are small, and a vector shows rounding that a chosen token does not.
            if model.task != "generate":
                request = replace(request, options={"quantization": "none", **request.options})
        attempts = plan_attempts(request, gpu_build=has_gpu_build(self.find_module("llama_cpp")))
        if isinstance(attempts, Skip) or not _needs_upstream(model):
            return attempts
        tool = builds.CONVERTER.name
        converter = str(self.tool_folder(tool))
        return [
            replace(each, tool=tool, planned=replace(each.planned, converter=converter))
            for each in attempts
        ]


def _needs_upstream(model: ModelFacts) -> bool:
    return model.format != "GGUF" and not is_ours_to_convert(model.metadata, model.task)


def _why_no_conversion(model: ModelFacts) -> str | None:
    if _needs_upstream(model):
        if not (model.path / "tokenizer.json").exists():
            return "it has no tokenizer.json to check the result against"
        if model.architecture == "gpt2" and _stores_attention_masks(model.path):
            return "llama.cpp's converter fails on GPT-2's stored attention masks"
        return why_not_for_upstream(model.metadata, model.head, model.task)
    if model.task == "generate":
        return why_not_convertible(model.metadata)
    return why_not_an_encoder(model.metadata, model.head, model.task)


def _stores_attention_masks(folder: Path) -> bool:
    with contextlib.suppress(OSError), (folder / "model.safetensors").open("rb") as file:
        return b'.attn.bias"' in file.read(2**16)  # the names are in the header
    return False


def _loses_its_segments(model: ModelFacts) -> bool:
    """llama.cpp takes every token to be in the first one."""
    is_cross_encoder = model.task == "rerank" and model.architecture == "bert"
    return is_cross_encoder and model.metadata.get("tokenizer.ggml.token_type_count", 1) > 1


def has_gpu_build(package: Path | None) -> bool:
    return package is not None and any(
        any(package.glob(f"lib/libggml-{kind}*")) for kind in _GPU_LIBRARIES
    )


def _unused_gpu(hardware: Hardware, *, gpu_build: bool) -> str:
    if _own_gpus(hardware):
        return ""
    names = _gpu_names(hardware)
    if gpu_build:
        return f"This llama.cpp build finds no GPU. Check the driver, or run: {_GPU_COMMAND}"
    return f"This llama.cpp build cannot use the {names[0]}. Run: {_GPU_COMMAND}" if names else ""


def _gpu_names(hardware: Hardware) -> list[str]:
    return [gpu.name for gpu in hardware.gpus] + [f"{each} GPU" for each in hardware.unlisted_gpus]


def _own_gpus(hardware: Hardware) -> list[int]:
    return offloading.gpus_of(LlamaCppBackend.name, hardware)


def plan_attempts(request: PlanRequest, *, gpu_build: bool) -> list[Attempt] | Skip:
    machine, options = request.hardware, request.options
    used = _own_gpus(machine)
    if mistake := offloading.mistake_in(options, [machine.gpus[n] for n in used]):
        return mistake
    if (window := _lost_window(request.model)) and min(request.context_sizes) > window:
        remedy = f"Set context_size to {window} or less."
        return Skip("llama.cpp would ignore this model's sliding window", remedy)
    if used and "main_gpu" in options and not any(options.get("tensor_split", ())):
        used = [used[options["main_gpu"]]]
    request = replace(request, hardware=replace(machine, gpus=tuple(machine.gpus[n] for n in used)))
    unused = _unused_gpu(machine, gpu_build=gpu_build)

    def attempts_for(request: PlanRequest) -> list[Attempt]:
        longest = _longest_context(request)
        return [
            replace(
                _attempt(sized, placement, context, longest),
                vram_by_gpu=offloading.among_all(placement, used, machine),
                warnings=tuple(_warnings(request, sized.options, placement.offload, unused)),
            )
            for context in request.context_sizes
            for sized in [_with_usable_options(request, context)]
            for placement in offloading.placements(sized, context)
        ]

    return (
        _with_a_draft(request, attempts_for) if "draft_model" in options else attempts_for(request)
    )


def _with_usable_options(request: PlanRequest, context_size: int) -> PlanRequest:
    options = dict(request.options)
    if "batch" in options:  # the KV cache is at least as large
        largest = max(context_size, sizes.BATCH_TOKENS)
        options["batch"] = sizes.batch_tokens({"batch": min(options["batch"], largest)})
    if options.get("split_mode") == "row" or len(request.hardware.gpus) < 2:
        options.pop("split_mode", None)
    return replace(request, options=options)


def _with_a_draft(
    request: PlanRequest, attempts_for: Callable[[PlanRequest], list[Attempt]]
) -> list[Attempt]:
    """A draft model only adds speed, so it is the first thing to go."""
    options, hardware = request.options, request.hardware
    others = {key: options[key] for key in options.keys() - {"draft_model"}}
    alone = attempts_for(replace(request, options=others))
    draft_bytes, obstacle = _draft_bytes_or_obstacle(request, alone[0])
    warning = f"draft_model is not used: {obstacle or 'there is not enough RAM for both models'}."
    alone = [replace(each, warnings=(*each.warnings, warning)) for each in alone]
    if obstacle:
        return alone
    less_ram = replace(hardware, free_ram_bytes=hardware.free_ram_bytes - draft_bytes)
    helped = attempts_for(replace(request, hardware=less_ram))[0]
    return [replace(helped, ram_bytes=helped.ram_bytes + draft_bytes), *alone]


def _draft_bytes_or_obstacle(request: PlanRequest, alone: Attempt) -> tuple[int, str]:
    path = Path(request.options["draft_model"])
    if request.model.task != "generate":
        return 0, "this model writes no text"
    if alone.vram_bytes:
        return 0, "it helps only a model that runs on the CPU"
    try:
        return sizes.draft_bytes(path), ""
    except (OSError, ValueError):
        return 0, f"there is no {path}, nor a model of that name. Fix the path, or pull the model"


def _attempt(
    request: PlanRequest, placement: Placement, context_size: int, longest: int
) -> Attempt:
    model, options = request.model, request.options
    generates = model.task == "generate"
    offload, ram = placement.offload, placement.ram
    settings = {**_mapping(request, offload.layers, ram), **options, "gpu_layers": offload.layers}
    if placement.cpu_moe_layers:
        settings["cpu_moe_layers"] = placement.cpu_moe_layers
    if placement.split:
        settings["tensor_split"] = list(placement.split)
    checkpoint = sizes.checkpoint_bytes(model, options) if generates else 0
    checkpoints = _checkpoint_budget(checkpoint, request.hardware.free_ram_bytes - ram)
    # A smaller context is for when memory has run out.
    may_grow = context_size == request.context_sizes[0]
    limit = _growth_limit(request, placement, checkpoints) if may_grow else 0
    growth_ram = offloading.with_context(request, placement, limit).ram - ram if limit else 0
    is_repacked = settings.get("mmap") is False
    planned = Planned(
        head=_head(model),
        adapters=tuple(asdict(each) | {"path": str(each.path)} for each in model.adapters),
        mmproj=str(model.projector or "converted") if sizes.has_vision(model) else None,
        checkpoint_bytes=checkpoints if checkpoint else None,
        cpu_tensors=placement.cpu_tensors,
        growth_limit=limit,
        ram_per_token=growth_ram // (limit - context_size) if limit else 0,
        first_pool=_first_pool(request, offload.layers, context_size) if generates else None,
        prompt_layout=generates and is_repacked and _gains_from_a_prompt_layout(request),
    )
    ram_tier = sizes.ram_tier_bytes(model, limit or context_size, options) if generates else 0
    return Attempt(
        context_size=context_size,
        max_context_size=max(limit, longest) if may_grow else 0,
        settings=settings,
        planned=planned,
        ram_bytes=ram + checkpoints,
        vram_bytes=sum(placement.vram),
        kv_cache_bytes=sizes.pool_bytes(request, context_size),
        prompt_cache_bytes=ram_tier,
        weights="native" if model.format == "GGUF" else "converted",
        gpu_share=placement.gpu_share,
        on_cpu_by_config=options.get("gpu_layers") == 0,
    )


def _first_pool(request: PlanRequest, gpu_layers: int, context_size: int) -> int | None:
    """Clearing the KV pool is half of a load, so it starts small where that risks nothing.

    A GPU's memory must be taken while it is free, and a config's context_size promises its own.
    """
    is_ours_to_choose = len(request.context_sizes) > 1
    keeps_its_rope = _growth_ceiling(request.model, _FIRST_POOL, context_size) == context_size
    return _FIRST_POOL if gpu_layers == 0 and is_ours_to_choose and keeps_its_rope else None


def _gains_from_a_prompt_layout(request: PlanRequest) -> bool:
    """Only where that was measured, and the config has no word on how weights are held."""
    is_dense = not sizes.header_number(request.model, "expert_count")
    is_free = not {"mmap", "mmlock"} & request.options.keys() and not request.model.adapters
    on_x86 = platform.machine() == "x86_64"
    return _quantization(request).startswith("Q4_K") and is_dense and is_free and on_x86


def _checkpoint_budget(checkpoint: int, spare_ram: int) -> int:
    """The RAM for all checkpoints. Where it is short a model gets fewer, and still loads."""
    most = max(sizes.MAX_CHECKPOINT_BYTES, 2 * checkpoint)
    return max(0, min(sizes.MAX_CHECKPOINTS * checkpoint, most, spare_ram // 2))


def _growth_limit(request: PlanRequest, placement: Placement, checkpoints: int) -> int:
    """The largest pool that fits where the layers are, even while it is grown; or else 0."""
    initial = request.context_sizes[0]

    def fits(limit: int) -> bool:
        grown = offloading.with_context(request, placement, limit)
        copy = sizes.pool_bytes(request, sizes.largest_copy(initial, limit))
        return _leaves_room(request, grown._replace(ram=grown.ram + checkpoints + copy))

    ceiling = _growth_ceiling(request.model, initial, request.max_context_size)
    return sizes.largest_limit(initial, ceiling, fits)


def _longest_context(request: PlanRequest) -> int:
    """That a new load could have, with whatever layers on the GPU then fit."""
    most = request.max_context_size
    return sizes.largest_limit(
        request.context_sizes[0],
        _growth_ceiling(request.model, most, most),
        lambda size: _leaves_room(request, offloading.best_placement(request, size)),
    )


def _leaves_room(request: PlanRequest, placement: Placement) -> bool:
    has_ram = placement.ram <= request.hardware.free_ram_bytes * _GROWTH_SHARE
    return has_ram and offloading.leaves_the_margin(request, placement)


def _lost_window(model: ModelFacts) -> int | None:
    """Our converter leaves a sliding window out."""
    is_ours = model.format != "GGUF" and not _needs_upstream(model)
    return sliding_window_of(text_config_of(model.metadata)) if is_ours else None


def _growth_ceiling(model: ModelFacts, initial: int, ceiling: int) -> int:
    """Past some lengths llama.cpp would compute the model wrongly."""
    if model.format != "GGUF" and not _needs_upstream(model):
        return min(ceiling, _lost_window(model) or ceiling)
    # LongRoPE's factors are chosen by the pool's size, so growing past this would spoil its keys.
    original = sizes.header_number(model, "rope.scaling.original_context_length")
    is_yarn = model.metadata.get(f"{model.architecture}.rope.scaling.type") == "yarn"
    if model.format != "GGUF" and "long_factor" in (rope := rope_of(model.metadata)):
        original = {**model.metadata, **rope}.get("original_max_position_embeddings", 0)
    return min(ceiling, original) if original >= initial and not is_yarn else ceiling


def _quantization(request: PlanRequest) -> str:
    if request.model.format == "GGUF":
        return request.model.quantization.upper()
    return str(request.options.get("quantization", "")).upper()


def _mapping(request: PlanRequest, gpu_layers: int, ram: int) -> dict[str, bool]:
    """llama.cpp repacks some types for the CPU. A mapped file would then be in memory twice."""
    repacked = _quantization(request).startswith(_REPACKED) or platform.machine() == "aarch64"
    if repacked and gpu_layers == 0 and ram <= request.hardware.free_ram_bytes:
        return {"mmap": False}
    return {}


def _head(model: ModelFacts) -> Mapping[str, Any] | None:
    if model.task == "generate":
        return None
    if model.task == "rerank":
        is_a_probability = model.architecture.startswith("qwen3")  # llama.cpp makes it one
        head = {"sigmoid": not is_a_probability, **model.head, "pooling": ["rank"]}
        if model.format != "GGUF":
            head["second_segment"] = model.shape.vocab_size
        return head
    pooling_type = model.metadata.get(f"{model.architecture}.pooling_type", 0)
    pooling = {2: "cls", 3: "lasttoken"}.get(pooling_type, "mean")
    return model.head or {"pooling": [pooling], "normalize": True}


def _warnings(
    request: PlanRequest, usable: Mapping[str, Any], offload: Offload, unused_gpu: str
) -> Iterator[str]:
    options, total = request.options, layer_count(request)
    asked = options.get("gpu_layers")
    if request.model.format == "GGUF" and "quantization" in options:
        yield "quantization has no effect on a GGUF file, which is used as it is."
    if options.get("cpu_moe_layers") and not request.model.expert_bytes:
        yield "cpu_moe_layers has no effect, since the model has no experts."
    if request.hardware.gpus and options.keys() >= {"main_gpu", "tensor_split"}:
        yield "main_gpu has no effect beside tensor_split."
    if options.get("batch") != (batch := usable.get("batch")):
        yield f"batch is taken as {batch}: a multiple of 64, from 128 to the context or 8192."
    if 0 < len(request.hardware.gpus) < len(options.get("tensor_split", ())):
        yield f"tensor_split has more shares than there are GPUs ({len(request.hardware.gpus)})."
    if options.get("split_mode", "layer") != "layer" and len(request.hardware.gpus) < 2:
        yield "split_mode has no effect without several GPUs."
    elif options.get("split_mode") == "row":
        yield "This llama.cpp cannot split by row, so it splits by layer. Try split_mode: tensor."
    if not request.hardware.gpus:
        if asked:
            cause = (
                unused_gpu or f"This llama.cpp build is CPU-only. For a GPU, run: {_GPU_COMMAND}"
            )
            yield f"gpu_layers: {asked} has no effect, so the model runs at CPU speed. {cause}"
        elif asked is None and unused_gpu:
            yield f"The model runs at CPU speed. {unused_gpu}"
    elif 0 < offload.layers < total // 2:
        remedy = (
            "Remove gpu_layers to offload all that fit."
            if asked
            else "A smaller quantisation would fit."
        )
        yield (
            f"Only {offload.layers} of {total} layers are on the GPU "
            f"(gpu_layers: {offload.layers}), so the model runs at about CPU speed. {remedy}"
        )
    elif offload.layers == 0 and asked is None:
        yield "The GPU could not take the model, so it runs at CPU speed."
