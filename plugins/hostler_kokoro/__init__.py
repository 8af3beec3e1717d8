"""What kokoro-onnx would try for a model. Imports no engine."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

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

_GRAPH = "onnx/model.onnx"
_MODEL_TYPE = b'"style_text_to_speech_2"'
_UNSUPPORTED_VOICES = (
    "jf_",
    "jm_",
    "zf_",
    "zm_",
)  # eSpeak reads no kanji, and loses Mandarin's tones
_BEST_VOICE = "af_heart"
_PROCESS_BYTES = 900 * 2**20  # the libraries, and the activations of a long passage


def graph_of(model: Path) -> Path:
    """A model is onnx-community's folder, or kokoro-onnx's file with its voices beside it."""
    return model / _GRAPH if model.is_dir() else model


def voice_files(model: Path) -> list[Path]:
    """One for each voice, or else one archive of all."""
    return sorted(
        model.glob("voices/*.bin") if model.is_dir() else model.parent.glob("voices*.bin")
    )


def voices_of(model: Path) -> list[str]:
    """The default first."""
    names = [file.stem for file in voice_files(model)]
    if not model.is_dir() and names:
        with zipfile.ZipFile(voice_files(model)[-1]) as archive:
            names = [name.removesuffix(".npy") for name in archive.namelist()]
    names = [name for name in names if not name.startswith(_UNSUPPORTED_VOICES)]
    return sorted(names, key=lambda name: (name != _BEST_VOICE, name))


class KokoroBackend(Backend):
    name = "kokoro"
    aliases = ("kokoro-onnx",)
    description = "speech with Kokoro, on CPU"
    engine = "hostler_kokoro.engine:KokoroEngine"
    tasks = ("speak",)
    formats = ("Kokoro",)
    requirements = ("av>=14", "kokoro-onnx>=0.6,<0.7")
    install_bytes = 400 * 2**20
    options: ClassVar[Mapping[str, Any]] = {"voice": str}

    def recognise(self, path: Path) -> ModelFacts | None:
        if (path / _GRAPH).is_file():
            is_kokoro = _MODEL_TYPE in (path / "config.json").read_bytes()
        else:
            is_kokoro = path.suffix == ".onnx" and "kokoro" in path.name.lower()
        if not is_kokoro:
            return None
        return ModelFacts(
            path=path,
            format="Kokoro",
            task="speak",
            size_bytes=graph_of(path).stat().st_size,
            metadata={"voices": voices_of(path)},
            other_files=(graph_of(path), *voice_files(path)),
        )

    def models_in(self, files: Sequence[str]) -> list[RepositoryModel]:
        voices = [file for file in files if file.startswith("voices/") and file.endswith(".bin")]
        if not voices or not {_GRAPH, "config.json"} <= set(files):
            return []
        return [RepositoryModel(path=".", files=("config.json", _GRAPH, *voices))]

    def check(self, hardware: Hardware) -> Skip | None:
        for module, package in (("kokoro_onnx", "kokoro-onnx"), ("av", "PyAV")):
            if not self.find_module(module):
                install = "hostler backends install kokoro"
                return Skip(f"{package} is not installed", install, installable=True)
        return None

    def plan(self, request: PlanRequest) -> list[Attempt] | Skip:
        model = request.model
        if not (voices := model.metadata["voices"]):
            place = (
                "into its folder voices" if model.path.is_dir() else "beside it: voices-v1.0.bin"
            )
            return Skip("it has no voices", f"Download them {place}.")
        if (voice := request.options.get("voice", voices[0])) not in voices:
            return Skip(f"it has no voice {voice!r}", f"Choose from {', '.join(voices)}.")
        memory = _PROCESS_BYTES + model.size_bytes
        settings = {"voice": voice}
        return [Attempt(context_size=request.context_sizes[0], settings=settings, ram_bytes=memory)]


@hookimpl
def hostler_backends() -> list[Backend]:
    return [KokoroBackend()]
