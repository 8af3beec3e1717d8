"""Inspects each model once, until its files change."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import anyio

from hostler.backends.registry import Plugins, describe_exception
from hostler.catalog.models.adapters import inspect_adapters
from hostler.catalog.models.inspection import inspect
from hostler.catalog.snapshot import Entry
from hostler_sdk import HostlerError, ModelFacts

Finding = ModelFacts | HostlerError


class Inspector:
    def __init__(self, plugins: Plugins) -> None:
        self._plugins = plugins
        self._known: dict[str, tuple[object, ModelFacts]] = {}
        # Listings take turns, since many at once would compete with the event loop for the GIL.
        self._listing_thread = ThreadPoolExecutor(1, "inspector")

    async def facts(self, entry: Entry) -> ModelFacts:
        """Raises model_invalid if the config or the files are wrong."""
        if facts := self._remembered(entry):
            return facts
        finding = await anyio.to_thread.run_sync(self._inspect, entry)
        if isinstance(finding, HostlerError):
            raise finding
        return finding

    async def findings(self, entries: Sequence[Entry]) -> list[Finding]:
        def inspect_all() -> list[Finding]:
            return [self._remembered(entry) or self._inspect(entry) for entry in entries]

        return await asyncio.wrap_future(self._listing_thread.submit(inspect_all))

    def _remembered(self, entry: Entry) -> ModelFacts | None:
        version, facts = self._known.get(entry.name, (None, None))
        return facts if not entry.error and version == _version(entry) else None

    def _inspect(self, entry: Entry) -> Finding:
        """A failure is not remembered, since mending a permission changes no stamp."""
        if entry.error:
            return HostlerError("model_invalid", entry.error)
        try:
            facts = inspect_entry(entry, self._plugins)
        except HostlerError as error:
            return error.with_traceback(None)
        except Exception as error:  # an odd file must not spoil the listing of the others
            problem = f"Cannot read {entry.path}: {describe_exception(error)}"
            return HostlerError("model_invalid", problem)
        self._known[entry.name] = _version(entry), facts
        return facts


def inspect_entry(entry: Entry, plugins: Plugins) -> ModelFacts:
    facts = replace(inspect(entry.path, plugins.backends), projector=entry.projector)
    return replace(facts, adapters=inspect_adapters(entry.config, facts))


def _version(entry: Entry) -> object:
    return entry.path, entry.files, entry.config.load.adapters, entry.config.load.adapter_bases
