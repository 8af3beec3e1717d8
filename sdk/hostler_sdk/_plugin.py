"""A plugin's descriptor half. It runs in the supervisor, so it is light and imports no engine."""

import os
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Literal

import pluggy

# Marks a plugin's hostler_backends() and hostler_tool_formats().
hookimpl = pluggy.HookimplMarker("hostler")


@dataclass(frozen=True, kw_only=True)
class Gpu:
    name: str
    kind: str  # "cuda", "metal", or as an engine calls it: "rocm", "vulkan", "sycl"
    total_bytes: int
    free_bytes: int
    shares_ram: bool = False  # what it holds takes as much of the RAM
    dedicated_bytes: int = 0  # but for this much, which the firmware has set aside for it
    listed_by: tuple[str, ...] = ()  # the backends whose `devices` has it; hostler fills this in


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What a new model may use: within cgroup and affinity limits, after evicting what can go."""

    threads: int
    total_ram_bytes: int
    free_ram_bytes: int
    gpus: tuple[Gpu, ...] = ()
    # The makers of GPUs that only the kernel shows, where no engine lists one: "AMD", "Intel"...
    unlisted_gpus: tuple[str, ...] = ()
    cuda_version: str = ""  # the newest that NVIDIA's driver supports, such as "12.4"
    cpu_features: frozenset[str] = frozenset()  # as Linux names them: "avx2", "amx_int8"


@dataclass(frozen=True, kw_only=True)
class Shape:
    """A network's dimensions. Those that the files do not give are 0."""

    layers: int = 0
    hidden_size: int = 0
    feed_forward_size: int = 0
    heads: int = 0
    kv_heads: int = 0
    head_size: int = 0
    vocab_size: int = 0

    @property
    def kv_values_per_token(self) -> int:
        """How many numbers one token adds to the KV cache, keys and values together."""
        return 2 * self.layers * self.kv_heads * self.head_size


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """A LoRA adapter that the model's config names."""

    path: Path
    format: str  # "GGUF", "PEFT", or "safetensors" for a lone file
    scale: float = 1.0
    base: str = ""  # the model that it says it was made for


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """What a model's files say about it."""

    path: Path
    format: str  # "GGUF", "safetensors", "EXL2", "EXL3", "GPTQ", "AWQ", "pickle", or a plugin's own
    task: str = "generate"  # a built-in one, as in `Backend.tasks`, or the name of a `Task`
    size_bytes: int = 0
    architecture: str = ""  # GGUF's general.architecture, or config.json's model_type
    quantization: str = ""
    parameters: int = 0
    trained_context: int = 0
    has_chat_template: bool = True
    shape: Shape = Shape()
    # config.json, or the GGUF header's scalars.
    metadata: Mapping[str, Any] = field(default_factory=dict)
    # For a folder that embeds or reranks, as its sentence-transformers files set them: `pooling` (a
    # list of modes), `normalize`, `dense` (a list of folders), `lower_case`, `sigmoid`. hostler
    # applies `prompts` and `default_prompt` itself.
    head: Mapping[str, Any] = field(default_factory=dict)
    projector: Path | None = None  # a GGUF's vision encoder
    adapters: tuple[Adapter, ...] = ()  # to apply together
    expert_bytes: int = 0  # the part of a GGUF that is a mixture's experts
    tensor_types: frozenset[str] = frozenset()  # those of a GGUF: "F32", "Q8_0"
    # For a format of a plugin's own: more files, after a change to which it must load again.
    other_files: tuple[Path, ...] = ()


@dataclass(frozen=True, kw_only=True)
class RepositoryModel:
    """A model in a format of a plugin's own, among the files of a repository on the Hub."""

    path: str  # its file, or "." for the whole folder
    files: tuple[str, ...]  # all that a pull fetches for it
    tag: str = ""  # chooses it among several: org/repo:TAG
    noun: str = "model"  # for messages


@dataclass(frozen=True, kw_only=True)
class Task:
    """A task of a plugin's own, which a `TaskEngine` does. JSON goes in, and JSON comes out."""

    name: str  # as in its route, /v1/tasks/NAME
    description: str = ""
    # JSON Schemas. hostler refuses an input that breaks its own, before the model loads.
    input_schema: Mapping[str, Any]
    output_schema: Mapping[str, Any]
    example: Any  # an input, for the conformance kit and the self-test after crashes


@dataclass(frozen=True, kw_only=True)
class PlanRequest:
    """The question to a backend: what would you try for this model on this hardware?"""

    model: ModelFacts
    hardware: Hardware
    # The config's context size, or else hostler's choices from the largest down.
    context_sizes: tuple[int, ...]
    # Those of the backend's `options` that the config sets, already checked against their types.
    options: Mapping[str, Any] = field(default_factory=dict)
    # How far a context may grow past the first of `context_sizes`. 0: it is fixed.
    max_context_size: int = 0
    measured: Mapping[str, Any] = field(default_factory=dict)  # what `Backend.measure` gave
    requested: bool = False  # whether the config names this backend


@dataclass(frozen=True, kw_only=True)
class Attempt:
    """One way to load a model."""

    context_size: int
    # JSON values, for `LoadSpec.settings`: those that a user could set, and sees in reports.
    settings: Mapping[str, Any] = field(default_factory=dict)
    # A dataclass with what else the descriptor has worked out, for `LoadSpec.planned`.
    planned: Any = None
    ram_bytes: int = 0  # estimated peak, KV cache included
    vram_bytes: int = 0
    # Its part on each of `Hardware.gpus`. Unless given, they share it by their free memory.
    vram_by_gpu: tuple[int, ...] = ()
    kv_cache_bytes: int = 0
    warnings: tuple[str, ...] = ()
    # For an engine that starts with `context_size` and grows on demand: how far it will, by a new
    # load if need be, within the request's `max_context_size`. The estimates are for the start.
    max_context_size: int = 0
    # The RAM beyond `ram_bytes` that the engine could use for computed prompts. It gets what no
    # model needs, as `LoadSpec.prompt_cache`.
    prompt_cache_bytes: int = 0
    tool: str = ""  # the one of its backend's `tools` that it needs

    # The facts by which hostler orders the backends.

    # The engine has kernels of its own for the weights as they are (native) or after a conversion;
    # or it runs them through a general library; or it must unpack them to many times their size.
    weights: Literal["native", "converted", "generic", "unpacked"] = "generic"
    gpu_share: float | None = None  # of the weights. None: all if it takes VRAM, and else none
    on_cpu_by_config: bool = False
    relayed: bool = False  # to another server, which cannot resume an answer after a crash
    priority: int = 50  # breaks ties. Above 90 it goes first, and below 10 last


@dataclass(frozen=True)
class Skip:
    """Why a backend will not try."""

    reason: str
    remedy: str = ""
    # From `check`: `hostler backends install` is all that it lacks. hostler then asks `plan` too,
    # and offers the install for a model that it would take.
    installable: bool = False


@dataclass(frozen=True, kw_only=True)
class Build:
    """One way for `hostler backends install` to get an engine."""

    name: str = ""  # for users: "the CUDA wheel"
    requirement: str = ""  # one of the backend's, installed first and with `pip_options`
    pip_options: tuple[str, ...] = ()
    variables: Mapping[str, str] = field(default_factory=dict)  # for pip, and so for compilers
    more_requirements: tuple[str, ...] = ()  # that only this build has
    # Shared libraries among those packages, as patterns under site-packages. Each process of the
    # environment loads them first, since the system's loader does not look there.
    libraries: tuple[str, ...] = ()
    remedy: str = ""  # to show if it fails and is the last
    size_bytes: int = 0  # roughly what it adds to the backend's `install_bytes`


def torch_builds(*, gpu: bool) -> list[Build]:
    """For what needs torch. On Linux the usual one brings CUDA, which is five times as large."""
    for_cpu, with_cuda = 900 * 2**20, 6 * 2**30
    if sys.platform != "linux":
        return [Build(size_bytes=for_cpu)]
    index = os.environ.get("HOSTLER_TORCH_WHEELS", "https://download.pytorch.org/whl/cpu")
    small = Build(
        name="torch for the CPU",
        requirement="torch==2.13.0+cpu",
        pip_options=("--retries=1", f"--extra-index-url={index}") if index else (),
        size_bytes=for_cpu,
    )
    return [*([] if gpu else [small]), Build(size_bytes=with_cuda)]


@dataclass(frozen=True, kw_only=True)
class Tool:
    """A program that a backend needs for some models only, in a Python environment of its own."""

    name: str  # for `hostler backends install`
    description: str
    requirements: tuple[str, ...]
    builds: tuple[Build, ...] = (Build(),)
    install_bytes: int = 0
    # For a program that only a source distribution has: its exact requirement, and the files and
    # folders in it. They are put, by their own names, in the environment's folder `source`.
    source: str = ""
    source_paths: tuple[str, ...] = ()


class Backend(ABC):
    """Describes one engine."""

    name: ClassVar[str]
    # "module:name" of the engine's class or a factory, imported only in its process.
    engine: ClassVar[str] = ""
    # In place of `engine`: any program that speaks the process protocol.
    command: ClassVar[tuple[str, ...]] = ()
    formats: ClassVar[tuple[str, ...]]  # the values of `ModelFacts.format` that it reads
    # Any of "generate", "embed", "rerank", "transcribe", "speak" and "draw", or its own `Task`s.
    tasks: ClassVar[tuple[str | Task, ...]] = ("generate",)
    adapter_formats: ClassVar[tuple[str, ...]] = ()  # those of `Adapter.format` that it applies
    description: ClassVar[str] = ""
    aliases: ClassVar[tuple[str, ...]] = ()
    # Its config keys, each with a type such as `int`, `list[float]` or `Literal["a", "b"]`.
    options: ClassVar[Mapping[str, Any]] = {}
    # Those of them that change the answer, unless they are 0. Where a config sets one at its top
    # level, the model does not fall back to a backend that lacks it.
    required_options: ClassVar[tuple[str, ...]] = ()
    # What `hostler backends install` gives the engine beside the SDK, in pip's notation.
    requirements: ClassVar[tuple[str, ...]] = ()
    install_bytes: ClassVar[int] = 0  # roughly the disk that this takes, to tell the user first
    # A module that an install runs, with --gpu if it is for one. A build that fails it is not kept.
    self_test: ClassVar[str] = ""
    tools: ClassVar[tuple[Tool, ...]] = ()

    _site_packages: Path | None = None  # of its private environment, if it has one
    _tool_folders: Mapping[str, Path] = {}

    @property
    def python(self) -> Path:
        """The interpreter that its engine runs in."""
        site = self._site_packages
        return Path(sys.executable) if site is None else site.parents[2] / "bin/python"

    def find_module(self, name: str) -> Path | None:
        """A top-level package's folder or module's file, where the engine would import it from."""
        site = self._site_packages
        spec = find_spec(name) if site is None else PathFinder.find_spec(name, [str(site)])
        if spec is None:
            return None
        folders = spec.submodule_search_locations or ()
        return Path(next(iter(folders), spec.origin or name))

    def tool_folder(self, name: str) -> Path | None:
        """The virtual environment of one of its `tools`. None until that is installed."""
        return self._tool_folders.get(name)

    def recognise(self, path: Path) -> ModelFacts | None:
        """Claim a file or folder in a format of this plugin's own. Called often, so read little."""
        return None

    def recognise_task(self, model: ModelFacts) -> str | None:
        """Name the task of a GGUF or a safetensors folder that hostler would take for another's."""
        return None

    def models_in(self, files: Sequence[str]) -> Sequence[RepositoryModel]:
        """Find the models in this plugin's own formats among a repository's files, best first."""
        return ()

    def remedy_for(self, output: str) -> str:
        """Say what to do about a failed load or a crash, if its message and output tell."""
        return ""

    def check(self, hardware: Hardware) -> Skip | None:
        """Say why the backend cannot run on this machine at all, if it cannot."""
        return None

    def advice(self, hardware: Hardware) -> str:
        """Say what would make the backend faster on this machine, if anything would."""
        return ""

    def unused_gpu(self, hardware: Hardware) -> str:
        """Name a GPU that the engine could use after an install with --gpu. hostler offers that."""
        return ""

    def devices(self) -> Sequence[Gpu]:
        """The GPUs that the engine can use, in its order. Ask it in a process of its own."""
        return ()

    def measure(self, request: PlanRequest) -> Mapping[str, Any]:
        """Ask the engine, in a process of its own, what a model would take.

        Called before a load, on a thread. `plan` must also do without it, as it does in listings.
        """
        return {}

    def builds(self, hardware: Hardware, *, gpu: bool) -> Sequence[Build] | Skip:
        """Ways to install the engine, best first. One for a `gpu` counts if `devices` finds any."""
        return (
            Skip("it has no build of its own for a GPU", "Leave out --gpu.") if gpu else [Build()]
        )

    @abstractmethod
    def plan(self, request: PlanRequest) -> Sequence[Attempt] | Skip:
        """List attempts, best first, each smaller than the one before.

        Those that do not fit in memory are passed over. After a failure, the later ones are tried
        only if memory or the GPU was the cause.
        """


@dataclass(frozen=True, kw_only=True)
class ToolFormat:
    """How a family of models writes tool calls. Its parser and its grammar both follow from this.

    The calls read: opening NAME middle ARGUMENTS (separator NAME middle ARGUMENTS)* closing.
    backend.proto describes each field.
    """

    name: str
    opening: str
    middle: str
    separator: str = ""
    closing: str = ""
    trigger: str
    only_at_start: bool = False
    recognised_by: str = ""
    id_length: int = 0

    def __post_init__(self) -> None:
        if not self.trigger or not self.opening.startswith(self.trigger) or not self.middle.strip():
            raise ValueError(
                f"In the tool format {self.name}, opening must start with trigger, "
                "and middle have text."
            )


def check_backend(name: str, model: str | os.PathLike[str], *, prompt: str | None = None) -> str:
    """Run `hostler plugin check`. Returns its report, or raises AssertionError with it."""
    __tracebackhide__ = True  # pytest then shows the report, not this function
    command = [sys.executable, "-m", "hostler", "plugin", "check", f"--model={os.fspath(model)}"]
    command += [] if prompt is None else [f"--prompt={prompt}"]
    result = subprocess.run([*command, "--", name], capture_output=True, text=True, check=False)
    if result.returncode:
        raise AssertionError(f"\n{result.stdout}{result.stderr}")
    return result.stdout
