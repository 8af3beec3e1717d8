"""The models as one scan found them. Nothing here changes, so any thread may read it."""

import difflib
import fnmatch
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hostler.catalog.files import ModelFile, Role, Stamp, stamp_of
from hostler.catalog.models.config import ModelConfig
from hostler_sdk import HostlerError

Stamps = Mapping[Path, Stamp | None]


@dataclass(frozen=True)
class Entry:
    name: str
    path: Path
    source: str  # "file", "config", "pulled" or "imported"
    config: ModelConfig = field(default_factory=ModelConfig)
    error: str = ""
    files: tuple[ModelFile, ...] = ()
    # Of the folder that has its files. It changes when one is added, such as a projector.
    folder_stamp: tuple[Path, Stamp | None] | None = None

    @property
    def projector(self) -> Path | None:
        return next((file.path for file in self.files if file.role is Role.PROJECTOR), None)

    @property
    def modified(self) -> int:
        """When its newest file was written, in seconds since 1970."""
        times = [file.stamp.modified_ns for file in self.files if file.stamp]
        return max(times, default=0) // 10**9

    def needs_same_process(self, other: "Entry") -> bool:
        same_files = (self.path, self.files) == (other.path, other.files)
        return same_files and self.config.load == other.config.load

    def can_share_with(self, other: "Entry") -> bool:
        """Whether they differ only in what a request could set."""
        both_work = not self.error and not other.error
        return (
            both_work
            and self.config.pinned == other.config.pinned
            and self.needs_same_process(other)
        )

    def stamps(self) -> Stamps:
        stamps = {file.path: file.stamp for file in self.files}
        if self.folder_stamp is not None:
            stamps.update([self.folder_stamp])
        return stamps


@dataclass(frozen=True)
class ConfigFile:
    configs: list[ModelConfig]
    stamps: Stamps  # of the file, and of the templates and projectors that it names


@dataclass(frozen=True)
class Snapshot:
    entries: Mapping[str, Entry] = field(default_factory=dict)  # in the order of their names
    aliases: Mapping[str, str] = field(default_factory=dict)  # other names, to their entries'
    config_files: Mapping[Path, ConfigFile] = field(default_factory=dict)
    # The folders and configs. A change to any of them can change what any name means.
    stamps: Stamps = field(default_factory=dict)
    patterns: Sequence[tuple[str, str]] = ()  # aliases with a *, the most exact first

    def find(self, name: str) -> Entry | None:
        if entry := self.find_exactly(name):
            return entry
        matching = (target for pattern, target in self.patterns if _matches(pattern, name))
        return self.entries.get(next(matching, ""))

    def find_exactly(self, name: str) -> Entry | None:
        for spelling in (name, name.removesuffix(":latest"), _plain(name)):
            if entry := self.entries.get(spelling) or self.entries.get(
                self.aliases.get(spelling, "")
            ):
                return entry
        # To Ollama and to the Hub, the case of a name does not matter.
        wanted = spelling.casefold()
        alike = [entry for each, entry in self.entries.items() if each.casefold() == wanted]
        return alike[0] if len(alike) == 1 else None

    def find_unchanged(self, name: str) -> Entry | None:
        """The entry, unless a new scan might give another result."""
        entry = self.find(name)
        if entry is None or entry.error:
            return None
        return entry if unchanged(self.stamps) and unchanged(entry.stamps()) else None

    def not_found(self, name: str) -> HostlerError:
        hint = self.hint_for(name) or "hostler list shows the models, and hostler pull fetches one."
        message = f"There is no model named {name[:200]!r}. {hint}"
        return HostlerError("model_not_found", message, param="model")

    def hint_for(self, name: str) -> str:
        """Offers the nearest name, if one is near."""
        if self.find_exactly(name):  # a pull of a model that is here, but broken
            return ""
        # Of two spellings that differ only in case, the later stands: a model's own name.
        names = {each.casefold(): each for each in (*self.aliases, *self.entries)}
        wanted = _plain(name[:200]).casefold()
        # The cutoff lets one wrong letter pass even in a name of two.
        nearest = difflib.get_close_matches(wanted, names, n=1, cutoff=0.6 if wanted[2:] else 0.5)
        return f"Did you mean {names[nearest[0]]!r}?" if nearest else ""


def _plain(name: str) -> str:
    """Ollama's clients add a tag to a name that has none, and put the Hub's host before its ids."""
    return name.removesuffix(":latest").removeprefix("hf.co/").removeprefix("huggingface.co/")


def unchanged(stamps: Stamps) -> bool:
    return all(stamp_of(path) == stamp for path, stamp in stamps.items())


def _matches(pattern: str, name: str) -> bool:
    """Only * is special."""
    return fnmatch.fnmatchcase(name, pattern.replace("[", "[[]").replace("?", "[?]"))
