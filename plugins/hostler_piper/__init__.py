"""What Piper would try for a voice. Imports no engine."""

import json
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from hostler_sdk import (
    Attempt,
    Backend,
    Hardware,
    ModelFacts,
    PlanRequest,
    RepositoryModel,
    Skip,
    hookimpl,
)

_PROCESS_BYTES = 450 * 2**20  # the libraries, and the activations of the longest sentence
_HEAD_BYTES = 2**16
_CONFIG_BYTES = 2**22


def config_of(voice: Path) -> Path:
    return voice.with_name(f"{voice.name}.json")


def speakers_in(voice: Path) -> tuple[str, ...]:
    """The default first."""
    try:
        with config_of(voice).open("rb") as file:
            numbers = json.loads(file.read(_CONFIG_BYTES))["speaker_id_map"]
        return tuple(sorted(numbers.keys(), key=numbers.get))
    except (ValueError, LookupError, TypeError, AttributeError):
        return ()  # the load says what is wrong with the config


class PiperBackend(Backend):
    name = "piper"
    description = "speech with Piper's voices, on CPU"
    engine = "hostler_piper.engine:PiperEngine"
    tasks = ("speak",)
    formats = ("Piper",)
    requirements = ("av>=14", "piper-tts>=1.3,<2")
    install_bytes = 400 * 2**20

    def recognise(self, path: Path) -> ModelFacts | None:
        """A voice is an ONNX graph, which says nothing of its use, with a config beside it."""
        if not config_of(path).is_file() or not path.is_file():
            return None
        with config_of(path).open("rb") as file:
            if b'"phoneme_id_map"' not in file.read(_HEAD_BYTES):
                return None
        return ModelFacts(
            path=path,
            format="Piper",
            task="speak",
            architecture="vits",
            size_bytes=path.stat().st_size,
            metadata={"voices": speakers_in(path)},
            other_files=(config_of(path),),
        )

    def models_in(self, files: Sequence[str]) -> list[RepositoryModel]:
        present = set(files)
        voices = [file for file in files if file.endswith(".onnx") and f"{file}.json" in present]
        # The first few are suggested to someone who names none.
        voices.sort(key=lambda file: not re.search(r"en_US-\w+-medium", file))
        return [
            RepositoryModel(
                path=file, files=(file, f"{file}.json"), tag=PurePosixPath(file).stem, noun="voice"
            )
            for file in voices
        ]

    def check(self, hardware: Hardware) -> Skip | None:
        for module, package in (("piper", "piper-tts"), ("av", "PyAV")):
            if not self.find_module(module):
                return Skip(
                    f"{package} is not installed",
                    "hostler backends install piper",
                    installable=True,
                )
        return None

    def plan(self, request: PlanRequest) -> list[Attempt]:
        memory = _PROCESS_BYTES + 2 * request.model.size_bytes
        return [Attempt(context_size=request.context_sizes[0], ram_bytes=memory)]


@hookimpl
def hostler_backends() -> list[Backend]:
    return [PiperBackend()]
