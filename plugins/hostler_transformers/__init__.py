"""What transformers would try for a model. Imports no engine."""

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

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

_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_MAKING_SOUND = ("bark", "musicgen")
_INSTALL = "hostler backends install transformers"
_PROCESS_BYTES = 700 * 2**20  # torch, transformers, and the activations of one piece of a prompt
_SOUND_PROCESS_BYTES = 500 * 2**20
_GPU_RUNTIME_BYTES = 2**30
USUAL_MUSIC_SECONDS, _MUSIC_STEPS_PER_SECOND = 10, 50
_PRIORITY = 40  # it takes nearly any model, so it loses a tie with an engine made for that one
_MAX_EXTRA_CONTEXTS = 3
_EXTRA_KV_SHARE = 0.25  # of the memory that the model leaves free


@dataclass(frozen=True, kw_only=True)
class Planned:
    task: str = "generate"
    head: Mapping[str, Any] = field(default_factory=dict)  # as in `ModelFacts.head`
    adapters: Sequence[Mapping[str, Any]] = ()  # each with its path, scale and base
    is_encoder_decoder: bool = False
    kv_contexts: int = 1  # how many the KV cache holds


class TransformersBackend(Backend):
    name = "transformers"
    aliases = (
        "huggingface",
        "sentencetransformers",
        "sentence-transformers",
        "rerankers",
        "autogptq",
        "bark",
        "transformers-musicgen",
    )
    description = "any language or vision model, embeddings, reranking, Bark and MusicGen"
    engine = "hostler_transformers.engine:open_engine"
    tasks = ("generate", "embed", "rerank", "speak")
    formats = ("safetensors", "GGUF", "GPTQ", "AWQ", "pickle")
    adapter_formats = ("PEFT",)
    requirements = (
        "accelerate>=1.10",
        "av>=14",
        "gguf>=0.19",
        "peft>=0.18",
        "pillow>=11",
        "tokenizers<0.24",
        "torch>=2.6",
        "transformers>=5.27,<6",
    )
    install_bytes = 300 * 2**20
    options: ClassVar[Mapping[str, Any]] = {
        "device": Literal["cpu", "cuda", "mps"],
        "dtype": Literal["float32", "float16", "bfloat16"],
        "trust_remote_code": bool,
        "allow_pickle": bool,
        "voice": str,
        "seconds": float,
    }

    def recognise_task(self, model: ModelFacts) -> str | None:
        return "speak" if model.architecture in _MAKING_SOUND else None

    def models_in(self, files: Sequence[str]) -> list[RepositoryModel]:
        """Bark keeps its voices in a folder, and its makers publish only pickled weights."""
        if "speaker_embeddings_path.json" not in files:
            return []
        weights = "model.safetensors" if "model.safetensors" in files else "pytorch_model.bin"
        small = [file for file in files if file.endswith((".json", ".txt", "_prompt.npy"))]
        return [RepositoryModel(path=".", files=(*small, weights))]

    def check(self, hardware: Hardware) -> Skip | None:
        for name in ("transformers", "torch", "accelerate"):
            if not self.find_module(name):
                return Skip(f"{name} is not installed", _INSTALL, installable=True)
        return None

    def advice(self, hardware: Hardware) -> str:
        has_cuda = any(gpu.kind == "cuda" for gpu in hardware.gpus)
        if has_cuda and not _accelerator(hardware, self.find_module("torch")):
            return (
                "This torch is CPU-only, so the GPU is not used: "
                "pip install --force-reinstall torch"
            )
        return ""

    def builds(self, hardware: Hardware, *, gpu: bool) -> list[Build] | Skip:
        if gpu:
            return Skip(
                "it takes torch's build for a GPU wherever there is one", "Leave out --gpu."
            )
        return torch_builds(gpu=bool(hardware.gpus))

    def plan(self, request: PlanRequest) -> list[Attempt] | Skip:
        model = request.model
        if model.format in ("GPTQ", "AWQ") and not self.find_module("gptqmodel"):
            return Skip(
                f"{model.format} needs the gptqmodel package", f"{_INSTALL} --with gptqmodel"
            )
        library, torch = self.find_module("transformers"), self.find_module("torch")
        if model.adapters and library and not self.find_module("peft"):
            return Skip("an adapter needs the peft package", _INSTALL)
        if model.task == "speak" and library and not self.find_module("av"):
            return Skip("sound needs the av package", _INSTALL)
        has_cuda = any(gpu.kind == "cuda" for gpu in request.hardware.gpus)
        will_have_cuda = "cuda" if has_cuda and torch is None else None
        accelerator = _accelerator(request.hardware, torch) or will_have_cuda
        return (
            _obstacle(model, request.options)
            or _unknown_architecture(model, request.options, library)
            or plan_attempts(request, accelerator)
        )


def _accelerator(hardware: Hardware, torch: Path | None) -> str | None:
    kinds = {gpu.kind for gpu in hardware.gpus}
    has_cuda = torch is not None and (torch / "lib/libtorch_cuda.so").exists()
    if "metal" in kinds:
        return "mps"
    return "cuda" if "cuda" in kinds and has_cuda else None


def _obstacle(model: ModelFacts, options: Mapping[str, Any]) -> Skip | None:
    if model.format == "pickle" and not options.get("allow_pickle"):
        return Skip(
            "its weights are pickled, which can run code",
            "If you trust them, set allow_pickle: true.",
        )
    if model.task == "speak" and model.architecture not in _MAKING_SOUND:
        return Skip("makes sound only with Bark and MusicGen")
    if model.task != "generate":
        return Skip(f"cannot {model.task} with a GGUF") if model.format == "GGUF" else None
    if model.metadata.get("split.count", 0) > 1:
        return Skip("does not read a split GGUF")
    classes = model.metadata.get("architectures") or _GENERATORS
    generates = any(str(name).endswith(_GENERATORS) for name in classes)
    reads_no_text = "num_mel_bins" in model.metadata or "encoder" in model.metadata
    if not generates or (model.metadata.get("is_encoder_decoder") and reads_no_text):
        return Skip(f"{classes[0]} is not a language model")
    return None


def _unknown_architecture(
    model: ModelFacts, options: Mapping[str, Any], library: Path | None
) -> Skip | None:
    if _plain(model.architecture) in _model_types(library) or options.get("trust_remote_code"):
        return None
    if "auto_map" in model.metadata:
        return Skip(
            "it needs to run Python code from its own folder",
            "If you trust that, set trust_remote_code: true in a config.",
        )
    return Skip(f"does not know the architecture {model.architecture!r}")


@functools.cache
def _model_types(library: Path | None) -> frozenset[str]:
    """Those from scripts/list_architectures.py, and those that a newer transformers has added."""
    listed = Path(__file__).with_name("model_types.txt").read_text().split()
    installed = [folder.name for folder in library.glob("models/*")] if library else []
    return frozenset(map(_plain, [*listed, *installed]))


def _plain(architecture: str) -> str:
    """A GGUF says qwen2moe for qwen2_moe."""
    return re.sub("[-_]", "", architecture)


def plan_attempts(request: PlanRequest, accelerator: str | None) -> list[Attempt]:
    """The GPU, then a smaller context, then the CPU. The config's values stay."""
    options, contexts = request.options, request.context_sizes
    device = options.get("device", accelerator or "cpu")
    choices = []
    if device != "cpu":
        choices += [(device, options.get("dtype", "auto"), size) for size in contexts]
    if device == "cpu" or "device" not in options:
        # Most CPUs compute bfloat16 several times slower than float32, so it is only a way to fit.
        choices += [("cpu", options.get("dtype", "float32"), contexts[0])]
        choices += [("cpu", options.get("dtype", "bfloat16"), size) for size in contexts]
    best, *fallbacks = (
        _attempt(request, *choice, gpu_expected=device != "cpu")
        for choice in dict.fromkeys(choices)
    )
    # A fallback is tried when memory is short, so it gets nothing extra.
    return [_with_larger_kv_cache(request, best), *fallbacks]


def _with_larger_kv_cache(request: PlanRequest, attempt: Attempt) -> Attempt:
    """A KV cache of several contexts lets long requests share passes."""
    context_bytes = attempt.kv_cache_bytes
    if request.model.task != "generate" or not context_bytes:
        return attempt
    if attempt.vram_bytes:
        spare = sum(gpu.free_bytes for gpu in request.hardware.gpus) - attempt.vram_bytes
    else:
        spare = request.hardware.free_ram_bytes - attempt.ram_bytes
    extra_contexts = min(_MAX_EXTRA_CONTEXTS, int(spare * _EXTRA_KV_SHARE) // context_bytes)
    if extra_contexts < 1:
        return attempt
    extra_bytes = extra_contexts * context_bytes
    attempt = replace(
        attempt,
        planned=replace(attempt.planned, kv_contexts=1 + extra_contexts),
        kv_cache_bytes=context_bytes + extra_bytes,
    )
    if attempt.vram_bytes:
        return replace(attempt, vram_bytes=attempt.vram_bytes + extra_bytes)
    return replace(attempt, ram_bytes=attempt.ram_bytes + extra_bytes)


def _attempt(
    request: PlanRequest, device: str, dtype: str, context_size: int, *, gpu_expected: bool
) -> Attempt:
    model = request.model
    width = 4 if dtype == "float32" or (dtype == "auto" and model.quantization == "F32") else 2
    weights = _weight_bytes(model, width)
    kv_cache = 2 * model.shape.kv_values_per_token * context_size * width  # growing it makes a copy
    if model.architecture == "musicgen":
        kv_cache = 2 * _music_kv_values(request) * width
    process = _SOUND_PROCESS_BYTES if model.task == "speak" else _PROCESS_BYTES
    unpacking = model.parameters * 4 if model.format == "GGUF" else 0  # a GGUF goes through float32
    adapters = tuple(asdict(each) | {"path": str(each.path)} for each in model.adapters)
    on_cuda = device == "cuda" and bool(request.hardware.gpus)
    warnings = []
    if unpacking:
        warnings.append(
            "transformers unpacks a GGUF: it is slower than llama-cpp and takes more memory."
        )
    if gpu_expected and device == "cpu":
        warnings.append("The GPU could not take the model, so it runs at CPU speed.")
    for key, architecture in (("voice", "bark"), ("seconds", "musicgen")):
        if key in request.options and model.architecture != architecture:
            warnings.append(f"{key} has no effect on this model.")
    return Attempt(
        context_size=context_size,
        settings={**request.options, "device": device, "dtype": dtype},
        planned=Planned(
            task=model.task,
            head=model.head,
            adapters=adapters,
            is_encoder_decoder=bool(model.metadata.get("is_encoder_decoder")),
        ),
        weights="unpacked" if model.format == "GGUF" else "generic",
        gpu_share=float(device != "cpu"),
        priority=_PRIORITY,
        ram_bytes=process + unpacking + (0 if on_cuda else weights + kv_cache),
        vram_bytes=weights + kv_cache + _GPU_RUNTIME_BYTES if on_cuda else 0,
        kv_cache_bytes=kv_cache,
        warnings=tuple(warnings),
    )


def _music_kv_values(request: PlanRequest) -> int:
    """Keys and values, with the description and without it."""
    decoder = request.model.metadata.get("decoder", {})
    steps = request.options.get("seconds", USUAL_MUSIC_SECONDS) * _MUSIC_STEPS_PER_SECOND
    return int(4 * steps * decoder.get("num_hidden_layers", 0) * decoder.get("hidden_size", 0))


def _weight_bytes(model: ModelFacts, width: int) -> int:
    if model.format in ("safetensors", "GGUF"):
        return model.parameters * width
    if model.format == "pickle":  # its parameters are not counted; take them for 16 bits each
        return model.size_bytes * width // 2
    return model.size_bytes


@hookimpl
def hostler_backends() -> list[Backend]:
    return [TransformersBackend()]
