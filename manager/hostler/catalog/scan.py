"""Reads the models folder into a snapshot. An entry that is wrong spoils only itself."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from hostler.backends.registry import Plugins, describe_exception
from hostler.catalog.downloads.store import Store
from hostler.catalog.inheritance import Resolved, resolve_configs
from hostler.catalog.models import gguf_header
from hostler.catalog.models.config import ModelConfig, contradiction
from hostler.catalog.models.config_reader import config_of, read_configs, template_file
from hostler.catalog.models.files import (
    ModelFile,
    Role,
    Stamp,
    adapter_files,
    files_of,
    stamp_of,
    visible_in,
)
from hostler.catalog.models.inspection import recognised
from hostler.catalog.models.projectors import Projectors, is_projector
from hostler.catalog.snapshot import ConfigFile, Entry, Snapshot, unchanged
from hostler_sdk import HostlerError

_MAX_DEPTH = 3  # enough for a link to LM Studio's folder, with org/repo/file.gguf in it
_Files = tuple[tuple[ModelFile, ...], tuple[Path, Stamp | None]]  # with their folder's stamp


def is_config(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def scan(store: Store, more: Sequence[Path], plugins: Plugins, previous: Snapshot) -> Snapshot:
    """`more` are models and configs from elsewhere. `previous` saves parsing configs again."""
    return _Scan(store, plugins, previous).run(more)


class _Scan:
    def __init__(self, store: Store, plugins: Plugins, previous: Snapshot) -> None:
        self._store, self._folder = store, store.root.parent
        self._plugins = plugins
        self._previous = previous
        self._entries: dict[str, Entry] = {}
        self._aliases: dict[str, str] = {}
        self._projectors: dict[Path, Projectors] = {}  # by folder
        self._listings: dict[Path, list[Path]] = {}
        self._folder_stamps: dict[Path, Stamp | None] = {}  # from before each was listed
        self._files: dict[tuple[Path, Path | None], _Files] = {}

    def run(self, more: Sequence[Path]) -> Snapshot:
        # Everything is stamped before it is read, so an edit during this scan brings another.
        stamps = {path: stamp_of(path) for path in (self._folder, self._store.root)}
        listed = [*self._visible_in(self._folder), *more]
        config_files = {path: self._read_config_file(path) for path in filter(is_config, listed)}

        self._add_pulled()
        for name, path in self._models_in(self._folder, depth=0):
            self._add_file(name, path)
        self._add_configured(config_files)
        for path in more:
            if not is_config(path):
                self._add_file(gguf_header.model_name(path.name), path)

        patterns = self._add_aliases()
        entries = sorted(map(_sendable, self._without_add_ons()), key=lambda entry: entry.name)
        by_name = {entry.name: entry for entry in entries}
        return Snapshot(by_name, self._aliases, config_files, stamps, patterns, self._listings)

    def _add_aliases(self) -> list[tuple[str, str]]:
        """Returns the patterns among them. A model's own name wins, and then the first config."""
        owners: dict[str, str] = {}
        for name, entry in sorted(self._entries.items()):
            for alias in entry.config.aliases:
                owner = alias if alias in self._entries else owners.setdefault(alias, name)
                if owner != name:
                    problem = f"the alias {alias} is ignored: it means {owner}."
                    config = _warned(entry.config, "aliases", problem)
                    entry = self._entries[name] = replace(entry, config=config)
        self._aliases |= {alias: name for alias, name in owners.items() if "*" not in alias}
        patterns = [(alias, name) for alias, name in owners.items() if "*" in alias]
        return sorted(patterns, key=lambda pair: -len(pair[0].replace("*", "")))

    def _entry(self, name: str, path: Path, source: str, projector: Path | None = None) -> Entry:
        try:
            if (known := self._files.get((path, projector))) is None:
                known = self._files[path, projector] = self._files_of(path, projector)
        except OSError as error:
            return Entry(name, path, source, error=f"Cannot read {path}: {error.strerror}.")
        files, folder_stamp = known
        return Entry(name, path, source, files=files, folder_stamp=folder_stamp)

    def _files_of(self, path: Path, projector: Path | None) -> _Files:
        if path.is_dir():
            folder, stamp = path, stamp_of(path)
        else:
            projectors = self._projectors_in(folder := path.parent)
            stamp = self._folder_stamps[folder]
            if projector is None and (beside := projectors.of(path.name)):
                projector = path.with_name(beside)
        own = None if path.suffix == ".gguf" else recognised(path, self._plugins.backends)
        return files_of(path, projector, own.other_files if own else ()), (folder, stamp)

    def _projectors_in(self, folder: Path) -> Projectors:
        if folder not in self._projectors:
            names = [each.name for each in self._visible_in(folder)]
            self._projectors[folder] = Projectors(names)
        return self._projectors[folder]

    def _visible_in(self, folder: Path) -> list[Path]:
        if folder not in self._listings:
            self._folder_stamps[folder] = stamp_of(folder)
            self._listings[folder] = visible_in(folder, self._previous.listings.get(folder, ()))
        return self._listings[folder]

    def _without_add_ons(self) -> list[Entry]:
        """A projector or adapter that no model uses stays, so that the listing says what it is."""
        entries = self._entries.values()
        used = {entry.projector for entry in entries}
        folders = {path.parent for path in used if path}
        used |= {each.path for entry in entries for each in entry.config.load.adapters}
        return [
            entry
            for entry in entries
            if entry.source != "file"
            or not (
                entry.path in used
                or (is_projector(entry.path.name) and entry.path.parent in folders)
            )
        ]

    def _add_pulled(self) -> None:
        if stamp_of(self._store.root) is None:
            return
        for name in self._store.names():
            try:
                record = self._store.record(name)
                entry = self._entry(
                    name, self._store.path_of(name), "pulled", self._store.projector_of(name)
                )
                if record.settings:
                    config = config_of(record.settings, self._store.folder_of(name), self._plugins)
                    entry = replace(entry, config=config, error=entry.error or config.error)
                self._entries[name] = entry
                self._aliases |= dict.fromkeys(record.aliases or (), name)
            except HostlerError as error:
                self._entries[name] = Entry(name, self._store.root, "pulled", error=error.message)
            except TypeError:
                problem = f"The pull.json of {name} is damaged. Delete its folder and pull again."
                self._entries[name] = Entry(name, self._store.root, "pulled", error=problem)

    def _add_file(self, name: str, path: Path) -> None:
        """Under the first free name of: its stem, its file name, its whole path."""
        file_name = name.removesuffix(gguf_header.model_name(path.name)) + path.name
        for candidate in (name, file_name, str(path)):
            taken = self._entries.get(candidate)
            if taken is None or (taken.path == path and taken.source == "file"):
                self._entries[candidate] = self._entry(candidate, path, "file")
                self._aliases.setdefault(file_name, candidate)
                return

    def _models_in(self, folder: Path, depth: int) -> Iterator[tuple[str, Path]]:
        first_parts = set()
        for path in self._visible_in(folder):
            if is_config(path):
                continue
            if stamp_of(path) is None:
                # Probably a link to a disk that is not mounted. Inspection names the cause.
                yield gguf_header.model_name(path.name), path
            elif _is_whole_gguf(path):  # whichever plugin claimed it, this would be its name
                yield path.stem, path
            elif recognised(path, self._plugins.backends):
                yield path.name if path.is_dir() else path.stem, path
            elif path.is_dir():
                yield from self._models_of_folder(path, depth)
            elif _is_gguf(path):
                first_part = gguf_header.parts_of(path.name)[0]
                if first_part not in first_parts:
                    first_parts.add(first_part)
                    yield gguf_header.model_name(path.name), path

    def _models_of_folder(self, folder: Path, depth: int) -> Iterator[tuple[str, Path]]:
        visible = list(self._visible_in(folder))
        suffixes = {path.suffix.lower() for path in visible}
        has_config = stamp_of(folder / "config.json") is not None
        backends = self._plugins.backends
        # Several may each be a whole model, as checkpoints of image models are.
        weights = [path for path in visible if path.suffix == ".safetensors"]
        has_whole_models = not has_config and any(recognised(path, backends) for path in weights)
        is_one_model = ".safetensors" in suffixes or (has_config and ".gguf" not in suffixes)
        if is_one_model and not has_whole_models:
            yield folder.name, folder
        elif depth < _MAX_DEPTH:
            for name, path in self._models_in(folder, depth + 1):
                yield f"{folder.name}/{name}", path

    def _read_config_file(self, file: Path) -> ConfigFile:
        known = self._previous.config_files.get(file)
        # An error may have a cause that no stamp shows, such as a permission.
        if known and unchanged(known.stamps) and not any(each.error for each in known.configs):
            return known
        stamps = {file: stamp_of(file)}
        try:
            configs = read_configs(file, self._plugins)
        except Exception as error:  # such as from a plugin's type for one of its options
            problem = f"Cannot read {file}: {describe_exception(error)}"
            configs = [ModelConfig(name=file.stem, origin=str(file), error=problem)]
        for config in configs:
            template = config.settings.get("chat_template")
            named = config.mmproj, template and template_file(template.value or "", file.parent)
            stamps |= {path: stamp_of(path) for path in named if path}
        return ConfigFile(configs, stamps)

    def _add_configured(self, config_files: dict[Path, ConfigFile]) -> None:
        declared: dict[str, list[ModelConfig]] = defaultdict(list)
        for config_file in config_files.values():
            for config in config_file.configs:
                declared[config.name].append(config)
        configs = {name: _sole(namesakes) for name, namesakes in declared.items()}
        # All are resolved before any is added: a config may refer to the file whose name it takes.
        resolved = resolve_configs(configs, Snapshot(self._entries, self._aliases))
        self._entries |= {name: self._configured(each) for name, each in resolved.items()}

    def _configured(self, resolved: Resolved) -> Entry:
        config, weights, projector, parent = resolved
        if (problem := config.error or contradiction(config)) or weights is None:
            return Entry(config.name, config.file, "config", config, error=problem, parent=parent)
        source = "imported" if config.imported_from else "config"
        entry = self._entry(config.name, weights, source, config.mmproj or projector)
        files = entry.files
        if config.mmproj and (problem := _why_unused(config.mmproj, weights)):
            config = _warned(config, "mmproj", problem)
            files = tuple(file for file in files if file.role is not Role.PROJECTOR)
        adapters = (file for each in config.load.adapters for file in adapter_files(each.path))
        return replace(entry, config=config, files=(*files, *adapters), parent=parent)


def _sole(namesakes: list[ModelConfig]) -> ModelConfig:
    config, *others = namesakes
    if not others:
        return config
    places = " and ".join(each.origin for each in namesakes)
    problem = f"{places} each define the model {config.name!r}. Rename or remove one."
    return replace(config, error=problem)


def _warned(config: ModelConfig, key: str, problem: str) -> ModelConfig:
    return replace(config, warnings=(*config.warnings, f"{config.place_of(key)}: {problem}"))


def _why_unused(projector: Path, weights: Path) -> str:
    if weights.is_dir():
        return "mmproj is ignored: it is for a GGUF, and a folder has its own vision encoder."
    if stamp_of(projector) is None:
        return f"mmproj is ignored: {projector} does not exist. The model refuses pictures."
    return ""


def _sendable(entry: Entry) -> Entry:
    """Python keeps a file name's stray bytes as surrogates, which no reply can carry."""
    name, error = _as_utf8(entry.name), _as_utf8(entry.error)
    if not error and (name != entry.name or _as_utf8(str(entry.path)) != str(entry.path)):
        error = f"The name or path of {_as_utf8(str(entry.path))} is not UTF-8. Rename it."
    return replace(entry, name=name, error=error) if error else entry


def _as_utf8(text: str) -> str:
    return text.encode(errors="replace").decode()


def _is_whole_gguf(path: Path) -> bool:
    return path.name == f"{gguf_header.model_name(path.name)}.gguf" and path.is_file()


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
