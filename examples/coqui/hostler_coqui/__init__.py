"""The descriptor. It runs in the supervisor, which has none of Coqui's packages."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from hostler_sdk import (
    Attempt,
    Backend,
    Hardware,
    ModelFacts,
    PlanRequest,
    Skip,
    hookimpl,
)

_PROCESS_BYTES = 800 * 2**20


def weights_in(folder: Path) -> Path | None:
    names = ("model.pth", "model_file.pth", "best_model.pth")
    return next((folder / name for name in names if (folder / name).is_file()), None)


class CoquiBackend(Backend):
    name = "coqui"
    description = "speech with Coqui's models, on CPU"
    engine = "hostler_coqui.engine:CoquiEngine"
    tasks = ("speak",)
    formats = ("Coqui",)
    requirements = (
        "av>=14",
        "coqui-tts[codec]>=0.28,<0.29",
        "six",  # Coqui imports it, and does not say so
        "torch==2.11.0",
        "torchaudio==2.11.0",
        "transformers<5",
    )
    install_bytes = 6 * 2**30
    options: ClassVar[Mapping[str, Any]] = {"allow_pickle": bool, "language": str, "voice": str}

    def recognise(self, path: Path) -> ModelFacts | None:
        weights = weights_in(path)
        if weights is None or b'"use_phonemes"' not in (path / "config.json").read_bytes():
            return None
        size = weights.stat().st_size
        return ModelFacts(
            path=path, format="Coqui", task="speak", size_bytes=size, other_files=(weights,)
        )

    def check(self, hardware: Hardware) -> Skip | None:
        if self.find_module("TTS"):
            return None
        return Skip(
            "coqui-tts is not installed", "hostler backends install coqui", installable=True
        )

    def plan(self, request: PlanRequest) -> list[Attempt] | Skip:
        if not request.options.get("allow_pickle"):
            remedy = "If you trust them, set allow_pickle: true."
            return Skip("its weights are pickled, which can run code", remedy)
        memory = _PROCESS_BYTES + 2 * request.model.size_bytes
        size = request.context_sizes[0]
        return [Attempt(context_size=size, settings=request.options, ram_bytes=memory)]


@hookimpl
def hostler_backends() -> list[Backend]:
    return [CoquiBackend()]
