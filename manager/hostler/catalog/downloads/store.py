"""Where pulled models live: MODELS/.pulled/NAME/ holds pull.json and files/."""

import contextlib
import hashlib
import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from hostler.catalog.models.projectors import is_projector
from hostler_sdk import HostlerError

_FORMAT_VERSION = 1
_MANIFEST = "pull.json"


@dataclass(frozen=True)
class Download:
    """What a finished download consists of."""

    source: str
    revision: str
    model: str  # the model's file within `files`, or "." for the folder
    files: list[str]


def cache_folder(cache: Path, model: Path) -> Path:
    """Where backends keep what they derive from the model at this path."""
    digest = hashlib.sha256(bytes(model.resolve())).hexdigest()
    return cache / digest[:16]


def prompts_folder(cache: Path, model: Path) -> Path:
    """Where its computed prompts go. Those of all models lie side by side, under one bound."""
    return cache / "prompts" / cache_folder(cache, model).name


def remove_derived(cache: Path, model: Path) -> None:
    for derived in (cache_folder, prompts_folder):
        shutil.rmtree(derived(cache, model), ignore_errors=True)


class Store:
    def __init__(self, models: Path) -> None:
        self.root = models / ".pulled"

    def _folder(self, name: str) -> Path:
        return self.root / quote(name, safe="")

    def names(self) -> list[str]:
        """A folder that cannot be read is among them, so that `record` can say why."""
        folders = [folder for folder in self.root.glob("[!.]*") if _may_hold_a_model(folder)]
        return sorted(unquote(folder.name) for folder in folders)

    def path_of(self, name: str) -> Path:
        return self._folder(name) / "files" / self.record(name).model

    def projector_of(self, name: str) -> Path | None:
        files = filter(is_projector, self.record(name).files)
        return next((self._folder(name) / "files" / file for file in files), None)

    def record(self, name: str) -> Download:
        manifest = self._folder(name) / _MANIFEST
        try:
            fields = json.loads(manifest.read_bytes())
            if fields["format"] > _FORMAT_VERSION:
                raise HostlerError(
                    "model_invalid", f"{name} was pulled by a newer hostler. Upgrade this one."
                )
            return Download(fields["source"], fields["revision"], fields["model"], fields["files"])
        except (OSError, ValueError, LookupError, TypeError) as error:
            message = (
                f"Cannot read {manifest}: {error}. Delete that folder and pull the model again."
            )
            raise HostlerError("model_invalid", message) from None

    @contextlib.contextmanager
    def staging(self, name: str) -> Iterator[Path]:
        """A folder to download into. It outlives a failure, so that a retry keeps what arrived.

        It is locked, since two pulls of one name would write to the same files. It is inside the
        store, since the rename that publishes it cannot cross file systems.
        """
        from filelock import FileLock

        folder = self.root / ".unfinished" / self._folder(name).name
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            (folder / "files").mkdir(parents=True, exist_ok=True)
            try:
                yield folder / "files"
            finally:
                marker = folder / "files/.commit"
                if [path for path in folder.rglob("*") if not path.is_dir()] == [marker]:
                    marker.unlink()
                _remove_empty_folders(folder)

    def publish(self, name: str, staged: Path, download: Download) -> None:
        """Moves a staged download into the store. Call it inside `staging`, which holds the lock.

        The manifest is written first, so one rename makes the model appear whole or not at all.
        """
        manifest = {"format": _FORMAT_VERSION, **vars(download)}
        (staged.parent / _MANIFEST).write_text(json.dumps(manifest, indent=2))
        # A rename cannot replace a folder that has files, and `remove` leaves the user's own
        # behind. They join the download, and so return to where they were.
        target = self._folder(name)
        for kept in (target / "files").glob("*"):
            kept.rename(staged / kept.name)
        _remove_empty_folders(target)
        staged.parent.rename(target)

    def remove(self, name: str, cache: Path) -> None:
        """Delete what pull fetched and what was derived from it, but nothing the user added."""
        remove_derived(cache, self.path_of(name))
        self.remove_files(name)

    def is_whole(self, name: str) -> bool:
        """A link into the Hub's cache leads nowhere once that has been cleared."""
        files = (self._folder(name) / "files" / file for file in self.record(name).files)
        return not any(file.is_symlink() and not file.exists() for file in files)

    def unfinished(self) -> dict[str, Path]:
        """What failed and cancelled pulls have left, by name."""
        folders = (self.root / ".unfinished").glob("*/files")
        return {unquote(folder.parent.name): folder for folder in folders}

    def remove_unfinished(self, name: str) -> None:
        from filelock import FileLock, Timeout

        folder = self.unfinished()[name].parent
        try:
            with FileLock(f"{folder}.lock", timeout=0):
                shutil.rmtree(folder)
        except Timeout:
            raise HostlerError(
                "invalid_request", f"{name} is being pulled. Stop that first."
            ) from None

    def remove_files(self, name: str) -> None:
        folder = self._folder(name)
        for file in self.record(name).files:
            leaves_folder = ".." in Path(file).parts or Path(file).is_absolute()
            if not leaves_folder:
                (folder / "files" / file).unlink(missing_ok=True)
        # The manifest goes last, so that a removal that failed midway can be run again.
        (folder / _MANIFEST).unlink()
        _remove_empty_folders(folder)


def _remove_empty_folders(top: Path) -> None:
    children_first = sorted(top.rglob("*"), reverse=True)
    for path in [*children_first, top]:
        with contextlib.suppress(OSError):
            path.rmdir()


def _may_hold_a_model(folder: Path) -> bool:
    try:
        return (folder / _MANIFEST).exists()
    except OSError:
        return True
