"""Inspects each model once, until its files change."""

import anyio

from hostler.backends.registry import Plugins
from hostler.catalog.catalog import Entry
from hostler.catalog.models.inspection import inspect
from hostler_sdk import HostlerError, ModelFacts


class Inspector:
    def __init__(self, plugins: Plugins) -> None:
        self._plugins = plugins
        self._known: dict[str, tuple[object, ModelFacts]] = {}

    async def facts(self, entry: Entry) -> ModelFacts:
        """Raises model_invalid if the config or the files are wrong."""
        if entry.error:
            raise HostlerError("model_invalid", entry.error)
        version, known = (entry.path, entry.stamp), self._known.get(entry.name)
        if known is None or known[0] != version:
            facts = await anyio.to_thread.run_sync(inspect, entry.path, self._plugins.backends)
            known = self._known[entry.name] = version, facts
        return known[1]
