"""Converts a model once, atomically, and finds the result again."""

import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from hostler_sdk._engine import LoadSpec
from hostler_sdk._shared.errors import LoadError

Loaded = TypeVar("Loaded")


def converted(
    spec: LoadSpec,
    kind: str,
    convert: Callable[[Path], Path],
    load: Callable[[Path], Loaded],
    is_whole: Callable[[Path], bool],
) -> Loaded:
    """Call `load` with a conversion of the model at `spec.path`, which is kept in the cache.

    `kind` tells it from the model's other conversions, and may have a suffix: "q8_0.gguf".
    `convert` writes a file or a folder into the empty folder that it is given, and returns that.
    It runs again when the model changes, or when `load` raises LoadError and `is_whole` says no.
    """
    stem, suffix = os.path.splitext(kind)  # noqa: PTH122 - it is no path
    target = spec.cache_dir / f"{stem}-{_fingerprint(spec.path)}{suffix}"

    def make() -> None:
        with _exclusive_scratch(spec) as scratch:
            if target.exists() and is_whole(target):  # made while this process waited for the lock
                return
            _delete(target)  # first, since the disk may not hold both
            _sync(result := convert(scratch))
            result.replace(target)
            for outdated in set(spec.cache_dir.glob(f"{stem}-*{suffix}")) - {target}:
                _delete(outdated)

    if not target.exists():
        make()
    try:
        return load(target)
    except LoadError:
        # Only now is it examined, so a good one costs nothing. If it is whole, the cause lies
        # elsewhere, such as in memory, and converting again would not help.
        if target.exists() and is_whole(target):
            raise
    make()
    spec.note("the cached conversion was damaged, and has been made again")
    return load(target)


def _fingerprint(model: Path) -> str:
    """Users' conversions are stored under this, so it must stay as it is."""
    in_folder = [*model.glob("*.safetensors"), model / "config.json", model / "tokenizer.json"]
    sources = sorted(in_folder) if model.is_dir() else [model]
    facts = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sources]
    return hashlib.sha256(json.dumps([1, facts]).encode()).hexdigest()[:16]


def _sync(result: Path) -> None:
    """Or a power cut could leave a hollow file under the final name."""
    for path in filter(Path.is_file, [result, *result.rglob("*")]):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def _exclusive_scratch(spec: LoadSpec) -> Iterator[Path]:
    """An empty folder. The kernel frees the lock of a killed process, whose leftovers then go."""
    import fcntl  # not at the top: the SDK's clients also run on Windows

    scratch = spec.cache_dir / "unfinished"
    try:
        spec.cache_dir.mkdir(parents=True, exist_ok=True)
        with (spec.cache_dir / "lock").open("w") as lock:
            while True:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                except BlockingIOError:
                    spec.progress("waiting for another process to convert this model", None)
                    time.sleep(0.5)
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            try:
                yield scratch
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise LoadError(
            f"cannot write the converted model to {spec.cache_dir}: {error.strerror or error}. "
            "Free some space, or choose another folder with --cache."
        ) from error
