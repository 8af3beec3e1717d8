"""What faster-whisper would try for a model. Imports no engine."""

from collections.abc import Mapping, Sequence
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
)

_CONVERTED = "CTranslate2"
_SIGNATURE = b"WhisperSpec\0"  # after the file's version and this name's length
_CONTEXT = 448
_PROCESS_BYTES = 500 * 2**20  # the libraries, and the spectrogram of one piece of a recording
_GPU_RUNTIME_BYTES = 2**30
_WITH_CUDA = Build(
    name="faster-whisper with NVIDIA's libraries",
    more_requirements=("nvidia-cublas-cu12", "nvidia-cudnn-cu12==9.*"),
    libraries=("nvidia/cublas/lib/libcublas*.so.12", "nvidia/cudnn/lib/libcudnn*.so.9"),
    size_bytes=2 * 2**30,
)


class WhisperBackend(Backend):
    name = "whisper"
    aliases = ("faster-whisper",)
    description = "transcription and translation with Whisper, on CPU or CUDA"
    engine = "hostler_whisper.engine:WhisperEngine"
    tasks = ("transcribe",)
    formats = ("safetensors", _CONVERTED)
    requirements = ("av>=14", "faster-whisper>=1.2,<2", "gguf>=0.19,<0.20")
    install_bytes = 550 * 2**20
    options: ClassVar[Mapping[str, Any]] = {
        "device": Literal["cpu", "cuda"],
        "compute_type": Literal["int8", "int8_float16", "float16", "bfloat16", "float32"],
        "beam_size": int,
        "vad_filter": bool,
    }

    def recognise(self, path: Path) -> ModelFacts | None:
        weights = path / "model.bin"
        if not weights.is_file():
            return None
        with weights.open("rb") as file:
            if not file.read(32)[6:].startswith(_SIGNATURE):
                return None
        return ModelFacts(
            path=path,
            format=_CONVERTED,
            task="transcribe",
            architecture="whisper",
            size_bytes=weights.stat().st_size,
            trained_context=_CONTEXT,
        )

    def recognise_task(self, model: ModelFacts) -> str | None:
        is_whisper = model.architecture == "whisper" and model.format != "GGUF"
        return "transcribe" if is_whisper else None

    def models_in(self, files: Sequence[str]) -> list[RepositoryModel]:
        if not {"model.bin", "config.json"} <= set(files) or "model.safetensors" in files:
            return []
        settings = [file for file in files if file.endswith((".json", ".txt")) and "/" not in file]
        return [RepositoryModel(path=".", files=(*settings, "model.bin"))]

    def check(self, hardware: Hardware) -> Skip | None:
        if not self.find_module("faster_whisper"):
            return Skip(
                "faster-whisper is not installed",
                "hostler backends install whisper",
                installable=True,
            )
        return None

    def builds(self, hardware: Hardware, *, gpu: bool) -> list[Build] | Skip:
        if gpu:
            return Skip("its usual install is for NVIDIA's GPUs too", "Leave out --gpu.")
        return [_WITH_CUDA, Build()] if hardware.cuda_version else [Build()]

    def remedy_for(self, output: str) -> str:
        lacks_libraries = "libcublas" in output or "libcudnn" in output
        return "It needs cuBLAS and cuDNN. Run: hostler backends install whisper" * lacks_libraries

    def plan(self, request: PlanRequest) -> list[Attempt] | Skip:
        model, options = request.model, request.options
        if model.architecture != "whisper":
            return Skip(f"reads Whisper, not {model.architecture}")
        # As float32, or as the file has them beside a copy in 8 bits.
        weights = 2 * model.size_bytes
        has_cuda = any(gpu.kind == "cuda" for gpu in request.hardware.gpus)
        on_gpu = Attempt(
            context_size=_CONTEXT,
            settings={"device": "cuda", "compute_type": "float16", **options},
            ram_bytes=_PROCESS_BYTES + weights,
            vram_bytes=weights + _GPU_RUNTIME_BYTES,
        )
        left_the_gpu = has_cuda and "device" not in options
        on_cpu = Attempt(
            context_size=_CONTEXT,
            settings={"device": "cpu", "compute_type": "int8", **options},
            ram_bytes=_PROCESS_BYTES + weights,
            warnings=("The GPU could not take the model, so it runs at CPU speed.",) * left_the_gpu,
        )
        if options.get("device") == "cuda":
            return [on_gpu]
        return [on_gpu, on_cpu] if left_the_gpu else [on_cpu]


@hookimpl
def hostler_backends() -> list[Backend]:
    return [WhisperBackend()]
