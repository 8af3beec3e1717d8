"""Asks the engines about devices and models. That starts a process, so answers are kept."""

import threading
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import structlog

from hostler import hardware
from hostler.backends.registry import Plugins, describe_exception
from hostler_sdk import Backend, Gpu, Hardware, PlanRequest

_DEVICES_SECONDS = 10  # other programs take and free a GPU's memory too
_KEPT_MEASUREMENTS = 64

log = structlog.get_logger()


class EngineQueries:
    """Its methods block."""

    def __init__(self, plugins: Plugins) -> None:
        self._plugins = plugins
        self._lock = threading.Lock()
        self._devices: dict[str, Sequence[Gpu]] = {}
        self._epoch: Hashable = None
        self._valid_until = 0.0
        self._measured: dict[str, tuple[object, Mapping[str, Any]]] = {}

    def forget(self) -> None:
        """Another build of an engine may answer otherwise."""
        self._epoch = object()
        self._measured = {}

    def hardware(self, epoch: Hashable = None, fresh: bool = True) -> Hardware:
        """`epoch` must change whenever a model has taken or freed a GPU's memory.

        Without `fresh`, figures of that epoch will do however old they are.
        """
        with self._lock:
            is_old = time.monotonic() >= self._valid_until
            if not self._devices or epoch != self._epoch or (fresh and is_old):
                self._devices = {each.name: _devices_of(each) for each in self._plugins.backends}
                self._epoch, self._valid_until = epoch, time.monotonic() + _DEVICES_SECONDS
            return hardware.probe(listed=self._devices)

    def measure(self, backend: Backend, request: PlanRequest) -> Mapping[str, Any]:
        key = f"{backend.name} {request.model.path}"
        question = request.model, request.options, request.context_sizes, not request.hardware.gpus
        asked, answer = self._measured.get(key, (None, {}))
        if asked != question:
            answer = backend.measure(request)
            if len(self._measured) >= _KEPT_MEASUREMENTS:
                self._measured.clear()
            self._measured[key] = question, answer
        return answer


def _devices_of(backend: Backend) -> Sequence[Gpu]:
    try:
        return list(backend.devices())
    except Exception as error:  # a broken driver must not keep models from the CPU
        log.warning(
            "could not list devices", backend=backend.name, reason=describe_exception(error)
        )
        return ()
