"""backend.yaml: a descriptor for a backend that is any command, for authors who write no Python."""

import re
import shutil
from pathlib import Path
from typing import Annotated, Literal

import pydantic

from hostler.yaml_reader import ConfigError, Located, read_documents
from hostler_sdk import Attempt, Backend, Hardware, ModelFacts, PlanRequest, Skip

MANIFEST = "backend.yaml"
BACKEND_NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)
_TYPES = {"string": str, "integer": int, "number": float, "boolean": bool}
_Task = Literal["generate", "embed", "rerank", "transcribe", "speak"]


class _Manifest(pydantic.BaseModel, extra="forbid"):
    name: str
    command: Annotated[tuple[str, ...], pydantic.Field(min_length=1)]
    description: str = ""
    formats: tuple[str, ...] = ()
    suffixes: tuple[Annotated[str, pydantic.Field(pattern=r"^\.[^.]+$")], ...] = ()
    tasks: Annotated[tuple[_Task, ...], pydantic.Field(min_length=1)] = ("generate",)
    priority: int = 50
    options: dict[str, Literal["string", "integer", "number", "boolean"]] = {}


def read_manifest(path: Path) -> Backend:
    if not path.exists():
        raise ValueError(
            f"{path} does not exist. Each entry of the backends folder is a folder that has one."
        )
    documents = read_documents(path)
    if len(documents) != 1 or not isinstance(documents[0].value, dict):
        raise ConfigError(path, 1, "it must be one mapping, with name and command.")
    try:
        manifest = _Manifest.model_validate(documents[0].plain())
    except pydantic.ValidationError as error:
        raise _config_error(path, documents[0], error) from None
    if not manifest.formats and not manifest.suffixes:
        raise ConfigError(path, 1, "set formats or suffixes, or no model would reach this backend.")
    return _describe(manifest, path.parent)


def _config_error(path: Path, document: Located, error: pydantic.ValidationError) -> ConfigError:
    # A misspelt key is reported both as unknown and as missing. Unknown is the better clue.
    problems = error.errors()
    problem = next((each for each in problems if each["type"] != "missing"), problems[0])
    key = problem["loc"][0]
    plainer_messages = {
        "extra_forbidden": f"not a key. The keys are {', '.join(_Manifest.model_fields)}",
        "tuple_type": "it must be a list, such as [a, b]",
        "string_pattern_mismatch": "each must be like .bin",
    }
    message = plainer_messages.get(problem["type"], problem["msg"])
    line = document.value.get(key, document).line
    return ConfigError(path, line, f"{key}: {message}.")


def _describe(manifest: _Manifest, folder: Path) -> Backend:
    class CommandBackend(Backend):
        name = manifest.name
        description = manifest.description
        command = tuple(
            str(folder / word) if word.startswith("./") else word for word in manifest.command
        )
        formats = (*manifest.formats, manifest.name)
        tasks = manifest.tasks
        options = {key: _TYPES[kind] for key, kind in manifest.options.items()}  # noqa: RUF012

        def recognise(self, path: Path) -> ModelFacts | None:
            if path.suffix not in manifest.suffixes:
                return None
            return ModelFacts(
                path=path, format=self.name, task=self.tasks[0], size_bytes=path.stat().st_size
            )

        def check(self, hardware: Hardware) -> Skip | None:
            if shutil.which(self.command[0]):
                return None
            return Skip(
                f"{self.command[0]} is not an executable",
                f"Install it, or change {folder / MANIFEST}.",
            )

        def plan(self, request: PlanRequest) -> list[Attempt]:
            size = request.model.size_bytes
            return [
                Attempt(
                    context_size=each,
                    settings=request.options,
                    priority=manifest.priority,
                    ram_bytes=size,
                )
                for each in request.context_sizes
            ]

    return CommandBackend()
