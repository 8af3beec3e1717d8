"""All that a saved state depends on beside its tokens. Under another identity it is a miss."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

import llama_cpp

from hostler_llama_cpp.sizes import parts_of
from hostler_sdk import LoadSpec

# Every other setting counts, so that a new one is safe until it is known to be harmless.
_HARMLESS = (
    "checkpoint_bytes",
    "ram_per_token",
    "draft_model",
    "first_pool",
    "growth_limit",
    "prompt_layout",
    "mmap",
    "mmlock",
)


class Identity:
    """Take it before the weights are read: a file that changes meanwhile must not count as new."""

    def __init__(self, spec: LoadSpec, files: Iterable[Path], kernels: str = "") -> None:
        self._files = [part for path in files for part in parts_of(path)]
        self._stamps = _stamps(self._files)
        libraries = sorted(Path(llama_cpp.__file__).parent.glob("lib/*"))
        facts = {
            "weights": self._stamps,
            "engine": [llama_cpp.__version__, _stamps(libraries), kernels],
            "settings": {key: each for key, each in spec.settings.items() if key not in _HARMLESS},
            "context_size": spec.context_size,  # it chooses LongRoPE's factors
        }
        self.digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).digest()

    def is_current(self) -> bool:
        return _stamps(self._files) == self._stamps


def _stamps(paths: Iterable[Path]) -> list[tuple[int, ...] | None]:
    return [_stamp(path) for path in paths]


def _stamp(path: Path) -> tuple[int, ...] | None:
    """A copy can keep the size and the time of modification, but not the time of change."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
