"""Maps names to models. A name is only ever looked up here: it is never a path, and starts no download."""

import difflib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from hostler.backends.registry import Plugins
from hostler.catalog.downloads.sources import parse_source
from hostler.catalog.downloads.store import Store
from hostler.catalog.models import gguf_header
from hostler.catalog.models.config import ModelConfig, read_configs, resolve_path
from hostler.catalog.models.inspection import recognised
from hostler_sdk import HostlerError

_CONFIG_SUFFIXES = (".yaml", ".yml")
_MODEL_SUFFIXES = (".json", ".jinja", ".safetensors", ".bin", ".model", ".py")
_LEFTOVER_SUFFIXES = (
    ".bak",
    ".tmp",
    ".part",
    ".partial",
    ".crdownload",
    ".download",
    ".incomplete",
    "~",
)
_MAX_DEPTH = 2  # enough for org/repo/file.gguf

Stamp = tuple[tuple[int, int, int] | None, ...]


@dataclass(frozen=True)
class Entry:
    name: str
    path: Path
    source: str  # "file", "config" or "pulled"
    config: ModelConfig = field(default_factory=ModelConfig)
    error: str = ""
    files: tuple[Path, ...] = ()
    stamp: Stamp = ()  # changes when the model's files do
    listing: Stamp = ()  # changes when a file is added to its folder

    @property
    def modified(self) -> int:
        """When its newest file was written, in seconds since 1970."""
        return max((each[2] for each in self.stamp if each), default=0) // 10**9

    def needs_same_process(self, other: "Entry") -> bool:
        return (self.path, self.stamp, self.config.load) == (
            other.path,
            other.stamp,
            other.config.load,
        )


def _stamp(paths: Iterable[Path]) -> Stamp:
    def one(path: Path) -> tuple[int, int, int] | None:
        try:
            status = path.stat()
        except (OSError, ValueError):
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    return tuple(map(one, paths))


class Catalog:
    """Checks the files' times at each look-up, so edits apply at once, with no watcher to race against."""

    def __init__(self, folder: Path, plugins: Plugins) -> None:
        self.folder = folder.absolute()
        self.store = Store(self.folder)
        self._plugins = plugins
        self._extra_paths: list[Path] = []
        self._entries: dict[str, Entry] = {}
        self._aliases: dict[str, str] = {}
        self._parsed: dict[Path, tuple[Stamp, list[ModelConfig]]] = {}
        self._watched: list[Path] = []
        self._watched_stamp: Stamp = ()

    def entries(self) -> list[Entry]:
        self._scan()
        return sorted(self._entries.values(), key=lambda entry: entry.name)

    def find(self, name: str) -> Entry | None:
        entry = self._known(name)
        if entry is None or entry.error or not self._is_current(entry):
            self._scan()
        return self._known(name)

    def get(self, name: str) -> Entry:
        if (entry := self.find(name)) is not None:
            return entry
        shown = name[:200]
        if guesses := difflib.get_close_matches(shown, self._entries, n=1):
            hint = f"Did you mean {guesses[0]!r}?"
        else:
            hint = "hostler list shows the models, and hostler pull fetches one."
        raise HostlerError(
            "model_not_found", f"There is no model named {shown!r}. {hint}", param="model"
        )

    def add_path(self, path: Path) -> list[str]:
        """Serve a file, folder or config that the operator named, wherever it is. Returns its names."""
        path = Path(os.path.normpath(path.absolute()))
        self._extra_paths.append(path)
        self._scan()
        if path.suffix.lower() in _CONFIG_SUFFIXES:
            return [config.name for config in self._configs_in(path)]
        named = [
            entry.name
            for entry in self._entries.values()
            if entry.path == path and entry.source == "file"
        ]
        return named[:1]

    def _is_current(self, entry: Entry) -> bool:
        paths = [*self._watched, *entry.files, *([entry.path] if entry.listing else [])]
        return _stamp(paths) == self._watched_stamp + entry.stamp + entry.listing

    def _known(self, name: str) -> Entry | None:
        return self._entries.get(name) or self._entries.get(self._aliases.get(name, ""))

    def _scan(self) -> None:
        listed = [*_visible(self.folder), *self._extra_paths]
        config_files = list(
            dict.fromkeys(path for path in listed if path.suffix.lower() in _CONFIG_SUFFIXES)
        )
        # Stamped before reading, so that an edit during the scan brings another scan.
        self._watched = [self.folder, self.store.root, *config_files]
        self._watched_stamp = _stamp(self._watched)
        self._entries, self._aliases = {}, {}
        self._add_pulled()
        for name, path in self._models_in(self.folder, depth=0):
            self._add_file(name, path)
        declared: dict[str, list[tuple[Path, ModelConfig]]] = defaultdict(list)
        for file in config_files:
            for config in self._configs_in(file):
                declared[config.name].append((file, config))
        # All are resolved before any is added, since a config may refer to the file whose name it takes.
        configured = {name: self._configured(configs) for name, configs in declared.items()}
        self._entries |= configured
        for path in self._extra_paths:
            if path not in config_files:
                self._add_file(gguf_header.model_name(path.name), path)

    def _add_pulled(self) -> None:
        for name in self.store.names():
            try:
                self._entries[name] = _entry(name, self.store.path_of(name), "pulled")
            except HostlerError as error:
                self._entries[name] = Entry(name, self.store.root, "pulled", error=error.message)

    def _add_file(self, name: str, path: Path) -> None:
        """Under the first free name of: its stem, its file name, its whole path."""
        file_name = name.removesuffix(gguf_header.model_name(path.name)) + path.name
        for candidate in (name, file_name, str(path)):
            taken = self._entries.get(candidate)
            if taken is None or (taken.path == path and taken.source == "file"):
                self._entries[candidate] = _entry(candidate, path, "file")
                self._aliases.setdefault(file_name, candidate)
                return

    def _models_in(self, folder: Path, depth: int) -> Iterator[tuple[str, Path]]:
        seen = set()
        for path in _visible(folder):
            if path.suffix.lower() in _CONFIG_SUFFIXES:
                continue
            if recognised(path, self._plugins.backends):
                yield path.name if path.is_dir() else path.stem, path
            elif path.is_dir():
                yield from self._folder_models(path, depth)
            elif _is_gguf(path) and (first := gguf_header.parts_of(path.name)[0]) not in seen:
                seen.add(first)
                yield gguf_header.model_name(path.name), path

    def _folder_models(self, folder: Path, depth: int) -> Iterator[tuple[str, Path]]:
        suffixes = {path.suffix.lower() for path in _visible(folder)}
        if ".safetensors" in suffixes or (
            ".gguf" not in suffixes and _stamp([folder / "config.json"])[0]
        ):
            yield folder.name, folder
        elif depth < _MAX_DEPTH:
            yield from (
                (f"{folder.name}/{name}", path) for name, path in self._models_in(folder, depth + 1)
            )

    def _configs_in(self, file: Path) -> list[ModelConfig]:
        stamp, configs = self._parsed.get(file, ((), []))
        if stamp != _stamp([file, *_template_files(configs)]) or any(
            config.error for config in configs
        ):
            stamp = _stamp([file])
            configs = read_configs(file, self._plugins)
            self._parsed[file] = (stamp + _stamp(_template_files(configs)), configs)
        self._watched += _template_files(configs)
        self._watched_stamp += self._parsed[file][0][1:]
        return configs

    def _configured(self, configs: list[tuple[Path, ModelConfig]]) -> Entry:
        file, config = configs[0]
        failed = Entry(config.name, file, "config", config)
        if len(configs) > 1:
            places = " and ".join(each.origin for _, each in configs)
            return replace(
                failed,
                error=f"{places} each define the model {config.name!r}. Rename or remove one.",
            )
        if config.error:
            return replace(failed, error=config.error)
        wanted = config.model or config.name
        path, source = resolve_path(wanted, file.parent), parse_source(wanted)
        if _stamp([path])[0] is None:
            if (
                other := self._known(source.name if source else wanted) or self._known(wanted)
            ) is None:
                remedy = (
                    f"Fix the path, or run: hostler pull {wanted}" if source else "Fix the path."
                )
                problem = (
                    f"{path} does not exist. {remedy}"
                    if config.model
                    else "it is not set. Set it to the model's file."
                )
                return replace(failed, error=f"{config.origin}: parameters.model: {problem}")
            path = other.path
        return replace(_entry(config.name, path, "config"), config=config)


def _entry(name: str, path: Path, source: str) -> Entry:
    if listing := _stamp([path] if path.is_dir() else []):
        files = tuple(file for file in _visible(path) if file.suffix in _MODEL_SUFFIXES)
    else:
        files = tuple(path.with_name(part) for part in gguf_header.parts_of(path.name))
    return Entry(name, path, source, files=files, stamp=_stamp(files), listing=listing)


def _template_files(configs: list[ModelConfig]) -> list[Path]:
    return [config.template_file for config in configs if config.template_file]


def _visible(folder: Path) -> list[Path]:
    try:
        paths = sorted(folder.iterdir())
    except OSError:
        return []
    return [
        path
        for path in paths
        if not path.name.startswith(".") and not path.name.endswith(_LEFTOVER_SUFFIXES)
    ]


def _is_gguf(path: Path) -> bool:
    """By its content; or by its name, so that a broken download is listed with its fault."""
    if path.suffix.lower() == ".gguf":
        return True
    try:
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) == b"GGUF"
    except OSError:
        pass
    return False
