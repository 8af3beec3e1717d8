"""llama.cpp's own log: the only place where it says why a load failed, or where the layers went."""

import contextlib
import ctypes
import re
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator

import llama_cpp

_WARNING, _ERROR, _CONTINUED = 3, 4, 5  # ggml_log_level
_OFFLOADED = re.compile(r"offloaded (\d+)/(\d+) layers to GPU")
_BUFFER = re.compile(r"(\S+) +(model|KV|RS|compute) buffer size = +([\d.]+) MiB")


class NativeLog:
    """Passes warnings and errors to stderr, and keeps quiet about the hundreds of other lines."""

    def __init__(self) -> None:
        self.errors: deque[str] = deque(maxlen=50)
        self.gpu_layers = (0, 0)  # offloaded, of how many
        self.buffers = Counter[str]()  # the bytes allocated so far, by device
        self.heartbeat: Callable[[], None] | None = None
        self._level = 0
        self._muted = False
        self.callback = llama_cpp.llama_log_callback(self._receive)
        llama_cpp.llama_log_set(self.callback, ctypes.c_void_p(0))

    def _receive(self, level: int, data: bytes, _: object) -> None:
        if self._muted:
            return
        text = data.decode(errors="replace")
        if level != _CONTINUED:
            self._level = level
        if self._level >= _WARNING:
            sys.stderr.write(text)
        if self._level == _ERROR:
            self.errors.append(text.strip())
        if offloaded := _OFFLOADED.search(text):
            self.gpu_layers = (int(offloaded[1]), int(offloaded[2]))
        if buffer := _BUFFER.search(text):
            is_in_ram = buffer[1].startswith(("CPU", "AMX")) or buffer[1].endswith("_Host")
            self.buffers["RAM" if is_in_ram else buffer[1]] += int(float(buffer[3]) * 2**20)
        if self.heartbeat is not None:
            self.heartbeat()

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        self._muted = True
        try:
            yield
        finally:
            self._muted = False

    def failure(self) -> str:
        """The first error since the last call is the cause; the later ones only pass it up."""
        cause = self.errors[0] if self.errors else "llama.cpp gave no reason"
        self.errors.clear()
        return cause


LOG = NativeLog()
