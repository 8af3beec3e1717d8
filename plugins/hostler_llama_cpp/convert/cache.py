"""Converts a model once, atomically, and finds the result again."""

import fcntl
import hashlib
import json
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import llama_cpp

from hostler_llama_cpp.convert.support import sliding_window_of
from hostler_llama_cpp.native import load_model
from hostler_llama_cpp.sizes import DEFAULT_QUANTIZATION
from hostler_sdk import HuggingFaceTokenizer, LoadError, LoadSpec

# Raise this only when older conversions are wrong: it makes every user convert again.
_FORMAT_VERSION = 1

Loaded = TypeVar("Loaded")


def load_converted(
    spec: LoadSpec, tokenizer: HuggingFaceTokenizer, load: Callable[[Path], Loaded]
) -> Loaded:
    """Call `load` with the GGUF for the folder at `spec.path`."""
    config = json.loads((spec.path / "config.json").read_bytes())
    window = sliding_window_of(config)
    if window is not None and window < spec.context_size:
        raise LoadError(
            "llama.cpp would ignore this model's sliding window. "
            f"Set context_size to {window} or less."
        )
    quantization = spec.settings.get("quantization", DEFAULT_QUANTIZATION)
    target = spec.cache_dir / f"{quantization}-{_fingerprint(spec.path)}.gguf"
    if not target.exists():
        _convert(spec, config, tokenizer, quantization, target)
    try:
        loaded = load(target)
    except LoadError:
        # Only now is the file examined, so a good one costs nothing. If it is whole, the cause
        # lies elsewhere, such as in memory, and converting again would not help.
        if _is_whole(target):
            raise
        _convert(spec, config, tokenizer, quantization, target)
        spec.note("the cached conversion was damaged, and has been made again")
        loaded = load(target)
    precision = "without quantisation" if quantization == "none" else f"at {quantization.upper()}"
    spec.note(f"converted to GGUF {precision} (set quantization to change that): {target}")
    return loaded


def _is_whole(path: Path) -> bool:
    """Even for the vocabulary alone, llama.cpp checks that each tensor lies inside the file."""
    if not path.exists():
        return False
    try:
        llama_cpp.llama_model_free(load_model(path, {}, lambda _: None, vocab_only=True))
    except LoadError:
        return False
    return True


def _convert(
    spec: LoadSpec,
    config: dict[str, Any],
    tokenizer: HuggingFaceTokenizer,
    quantization: str,
    target: Path,
) -> None:
    from hostler_llama_cpp.convert.writer import convert

    try:
        with _exclusive_scratch(spec) as scratch:
            if _is_whole(target):  # another process made it while this one waited for the lock
                return
            target.unlink(missing_ok=True)  # first, since the disk may not hold both
            convert(spec, config, tokenizer, quantization, scratch).replace(target)
            for outdated in set(spec.cache_dir.glob(f"{quantization}-*.gguf")) - {target}:
                outdated.unlink()
    except OSError as error:
        raise LoadError(
            f"cannot write the converted model to {spec.cache_dir}: {error.strerror or error}. "
            "Free some space, or choose another folder with --cache."
        ) from error


def _fingerprint(folder: Path) -> str:
    sources = sorted(
        [*folder.glob("*.safetensors"), folder / "config.json", folder / "tokenizer.json"]
    )
    facts = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sources]
    return hashlib.sha256(json.dumps([_FORMAT_VERSION, facts]).encode()).hexdigest()[:16]


@contextmanager
def _exclusive_scratch(spec: LoadSpec) -> Iterator[Path]:
    """An empty folder. The kernel frees the lock of a killed process, whose leftovers then go."""
    scratch = spec.cache_dir / "unfinished"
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
