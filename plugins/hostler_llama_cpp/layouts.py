"""The two layouts of Q4_K weights on an x86 CPU.

Repacked, they decode faster. As the file has them, they read a long prompt faster, in large
passes. That layout is only a mapping of the file, so it is made for a prompt and dropped after it.
"""

from collections.abc import Callable
from pathlib import Path

import llama_cpp

from hostler_llama_cpp import amx
from hostler_llama_cpp.native import load_model
from hostler_sdk import LoadError, LoadSpec


class Layouts:
    def __init__(self, spec: LoadSpec, path: Path, is_current: Callable[[], bool]) -> None:
        """`is_current` says whether `path` still has the weights that it had before this load."""
        self.repacked = load_model(
            path, spec.settings, lambda fraction: spec.progress("loading weights", fraction)
        )
        # With AMX, the repacked layout is the one that its matrix units take.
        self.has_two = bool(spec.settings.get("prompt_layout")) and not amx.is_used()
        self._path, self._is_current = path, is_current

    def map(self, spare_ram: int) -> llama_cpp.llama_model_p | None:
        """The weights as the file has them, for the caller to free."""
        if spare_ram < 2 * llama_cpp.llama_model_size(self.repacked) or not self._is_current():
            return None
        try:
            model = load_model(self._path, {"mmap": True}, lambda _: None, repack=False)
        except LoadError:
            return None
        if self._is_current():
            return model
        llama_cpp.llama_model_free(model)
        return None
