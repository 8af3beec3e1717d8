"""The checks that doctor runs: starting each backend, and loading a model."""

from typing import Any

import anyio

from hostler.backends.registry import Plugins
from hostler.catalog.catalog import Catalog
from hostler.cli import logs
from hostler.common.settings import SupervisorSettings
from hostler.common.units import format_bytes
from hostler.planning.diagnosis import backend_statuses
from hostler.planning.reports import attempt_lines, to_json
from hostler.supervisor.process.launcher import Launcher
from hostler.supervisor.supervisor import supervise
from hostler_sdk import Hardware


def check_backends(plugins: Plugins, hardware: Hardware, timeout: float) -> list[dict[str, Any]]:
    """Starts each backend that should work, since only that shows whether its engine imports."""
    launcher = Launcher(plugins)
    expected = backend_statuses(plugins, hardware, start_failures={})
    ready = {status.name for status in expected.backends if status.state == "ready"}

    async def start_all() -> None:
        async with anyio.create_task_group() as group:
            for backend in plugins.backends:
                if backend.name in ready:
                    group.start_soon(launcher.try_starting, backend, timeout)

    anyio.run(start_all)
    observed = backend_statuses(plugins, hardware, launcher.start_failures)
    return [to_json(status) for status in observed.backends]


def load_lines(
    catalog: Catalog, plugins: Plugins, settings: SupervisorSettings, name: str
) -> list[str]:
    async def load() -> list[str]:
        async with supervise(catalog, plugins, settings) as supervisor:
            status = await supervisor.load(name)
        memory = format_bytes(status.memory_bytes)
        summary = f"Placement: {status.loaded.placement}; resident memory: {memory}"
        return [
            "Load:",
            *attempt_lines(status.report),
            summary,
            *(f"warning: {text}" for text in status.loaded.warnings),
        ]

    logs.configure("critical", as_json=False)
    return anyio.run(load)
