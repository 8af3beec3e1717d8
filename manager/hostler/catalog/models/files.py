"""A model as a set of files with roles, and how to tell that one has changed."""

import enum
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hostler.catalog.models import gguf_header

_LEFTOVERS = (".bak", ".tmp", ".part", ".partial", ".crdownload", ".download", ".incomplete", "~")
_PARTS_OF_A_MODEL = re.compile(r"\d+_\w+|additional_chat_templates")


class Role(enum.Enum):
    WEIGHTS = "weights"
    SETTINGS = "settings"  # such as config.json and the tokenizer
    PROJECTOR = "projector"
    ADAPTER = "adapter"
    TEMPLATE = "template"
    CODE = "code"


_ROLES_IN_A_FOLDER = {
    ".safetensors": Role.WEIGHTS,
    ".bin": Role.WEIGHTS,
    ".json": Role.SETTINGS,
    ".model": Role.SETTINGS,
    ".jinja": Role.TEMPLATE,
    ".py": Role.CODE,
}


class Stamp(NamedTuple):
    inode: int
    size: int
    modified_ns: int
    changed_ns: int  # `cp -p` and rsync keep the size and the time above, but nobody can set this


def stamp_of(path: Path | str) -> Stamp | None:
    """None if there is no such file, or it cannot be reached."""
    try:
        status = os.stat(path)  # noqa: PTH116 - making a Path costs more than the call
    except (OSError, ValueError):
        return None
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@dataclass(frozen=True)
class ModelFile:
    role: Role
    path: Path
    stamp: Stamp | None  # as it was when the model was found


def files_of(
    model: Path, projector: Path | None = None, others: Iterable[Path] = ()
) -> tuple[ModelFile, ...]:
    """The files of a model's folder, or the parts of a model that is one file or a split one."""
    if model.is_dir():
        known = [path for path in _within(model) if path.suffix in _ROLES_IN_A_FOLDER]
        roles = {path: _ROLES_IN_A_FOLDER[path.suffix] for path in known}
    else:
        roles = dict.fromkeys(gguf_header.paths_of_parts(model), Role.WEIGHTS)
        if projector is not None:
            roles[projector] = Role.PROJECTOR
    roles |= {path: Role.SETTINGS for path in others if path not in roles}
    return tuple(ModelFile(role, path, stamp_of(path)) for path, role in roles.items())


def _within(model: Path) -> list[Path]:
    """With the folders of an embedder's pooling and dense layers, and of a template for tools."""
    paths = visible_in(model)
    inner = (path for path in paths if _PARTS_OF_A_MODEL.fullmatch(path.name))
    return [*paths, *(path for folder in inner for path in visible_in(folder))]


def adapter_files(adapter: Path) -> tuple[ModelFile, ...]:
    """A file, or a folder with what is in it."""
    if adapter.suffix == ".safetensors" and stamp_of(adapter.with_name("adapter_config.json")):
        adapter = adapter.parent
    inside = visible_in(adapter) if adapter.is_dir() else []
    return tuple(ModelFile(Role.ADAPTER, path, stamp_of(path)) for path in (adapter, *inside))


def visible_in(folder: Path, earlier: Iterable[Path] = ()) -> list[Path]:
    """All but hidden files, backups and unfinished downloads.

    The paths of an `earlier` listing are used again: making them costs more than reading a folder.
    """
    try:
        names = sorted(os.listdir(folder))  # noqa: PTH208
    except OSError:
        return []
    made = {path.name: path for path in earlier}
    shown = (name for name in names if not name.startswith(".") and not name.endswith(_LEFTOVERS))
    return [made.get(name) or folder / name for name in shown]
