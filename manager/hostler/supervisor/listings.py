"""What the supervisor knows of all models, loaded or not, for the fronts' listings."""

import contextlib
import json
import math
from collections.abc import Container, Sequence
from typing import NamedTuple

import anyio
import structlog

from hostler.backends.discovery import follow_installs
from hostler.backends.registry import Plugins
from hostler.catalog.inspector import Finding
from hostler.catalog.models.config import LoadSettings
from hostler.catalog.snapshot import Entry
from hostler.common.concurrency import off_the_loop
from hostler.common.limits import invalid
from hostler.planning.capabilities import expected_capabilities
from hostler.planning.diagnosis import backend_statuses
from hostler.planning.planner import make_plan
from hostler.supervisor.lifecycle.loading import Services
from hostler.supervisor.lifecycle.runners import Runners
from hostler_sdk import Backend, Hardware, HostlerError, ModelFacts, Task
from hostler_sdk.v1 import manager_pb2 as pb
from hostler_sdk.v1.backend_pb2 import Loaded

_MEMORY_TOLERANCE = 0.1  # free memory is never the same twice
_MODELS_WORTH_PREPARING = 100
_PREPARING_SECONDS = 5.0

log = structlog.get_logger()


class Need(NamedTuple):
    model: str
    install: str
    text: str


class Listings:
    def __init__(self, services: Services, runners: Runners) -> None:
        self._services, self._runners = services, runners
        self._expected = ExpectedCapabilities(services.plugins)
        self._said: set[str] = set()  # the problems of configs that have been logged
        self._tidied_for = services.catalog.latest

    async def look_up(self, name: str) -> Entry:
        if not name:
            raise invalid("model", "is missing. Name one of those at /v1/models.")
        self._follow_installs()
        try:
            entry = await self._services.catalog.look_up(name)
        finally:
            self._forget_what_has_gone()
        self._say_once(entry)
        return entry

    async def entries(self) -> list[Entry]:
        """Every model, as its files are now."""
        self._follow_installs()
        snapshot = await self._services.catalog.refresh()
        self._forget_what_has_gone()
        for entry in snapshot.entries.values():
            self._say_once(entry)
            runner = self._runners.of(entry.name)
            # A running model is replaced by its next request, and never by a listing.
            if runner is not None and not runner.is_alive:
                runner.update(entry)
        return list(snapshot.entries.values())

    async def capabilities(self, entries: Sequence[Entry]) -> list[Loaded]:
        """Each model's context size and capabilities: its backend's word, or else its files'."""
        findings = await self._services.inspector.findings(entries)
        machine = await self._services.memory.available(fresh=False)  # clients poll for this
        capabilities = await off_the_loop(
            lambda: self._expected.of(entries, findings, machine), "listings", len(entries)
        )
        for position, entry in enumerate(entries):
            runner = self._runners.of(entry.name)
            is_ready = runner is not None and runner.state == pb.MODEL_STATE_READY
            if runner and is_ready and runner.entry.needs_same_process(entry):
                capabilities[position] = runner.status().loaded
        return capabilities

    async def findings(self, entries: Sequence[Entry]) -> list[Finding]:
        return await self._services.inspector.findings(entries)

    async def hardware(self) -> Hardware:
        return await self._services.memory.available(fresh=False)

    async def need_of(self, entry: Entry) -> Need | None:
        """What must be installed before the model can run."""
        from hostler.backends.installer import describe_install

        (facts,), machine = await self.findings([entry]), await self.hardware()
        runner, plugins = self._runners.of(entry.name), self._services.plugins
        has_failed = runner is not None and runner.state == pb.MODEL_STATE_FAILED

        def need(facts: ModelFacts) -> Need | None:
            plan = make_plan(facts, entry.config.load, plugins, machine)
            if not plan.installable or (plan.candidates and not has_failed):
                return None
            name = plan.installable[0].missing
            what = describe_install(plugins.installable(name))
            return Need(entry.name, name, f"To run, {entry.name} needs {what}.")

        return (
            await anyio.to_thread.run_sync(need, facts) if isinstance(facts, ModelFacts) else None
        )

    def statuses(self) -> dict[str, pb.ModelStatus]:
        """Of the models that have been used."""
        return self._runners.statuses()

    async def list_models(self) -> pb.ListModelsResponse:
        entries = await self.entries()
        findings, statuses = await self.findings(entries), self.statuses()
        return await off_the_loop(
            lambda: _listing(entries, findings, statuses), "listings", len(entries)
        )

    async def prepare(self, entries: Sequence[Entry]) -> None:
        """Spare the first listing of a large folder its inspections and plans, or begin to."""
        if len(entries) > _MODELS_WORTH_PREPARING:
            with anyio.move_on_after(_PREPARING_SECONDS):
                await self.capabilities(entries)

    async def list_backends(self) -> pb.ListBackendsResponse:
        self._follow_installs()
        plugins, failures = self._services.plugins, self._services.launcher.start_failures
        machine = await self._services.memory.available()
        return await anyio.to_thread.run_sync(backend_statuses, plugins, machine, failures)

    def tasks(self) -> pb.ListTasksResponse:
        return pb.ListTasksResponse(tasks=map(_described, self._services.plugins.tasks.values()))

    def _follow_installs(self) -> None:
        """What failed with the backends of before says nothing of the new ones."""
        if follow_installs(self._services.plugins):
            self._services.queries.forget()
            self._services.launcher.start_failures.clear()
            self._expected = ExpectedCapabilities(self._services.plugins)
            for runner in self._runners:
                runner.forget_failures()

    def _forget_what_has_gone(self) -> None:
        """Once for each scan. A model that is still in use is left for a later one."""
        if (snapshot := self._services.catalog.latest) is self._tidied_for:
            return
        self._tidied_for, entries = snapshot, snapshot.entries
        for name in self._runners.keep_only(entries):
            self._services.metrics.forget(name)
        self._services.inspector.keep_only(entries)
        self._expected.keep_only(entries)
        self._said &= {text for entry in entries.values() for text in _problems_of(entry)}

    def _say_once(self, entry: Entry) -> None:
        for text in _problems_of(entry):
            if text and text not in self._said:
                self._said.add(text)
                log.warning("config problem", model=entry.name, detail=text)


def _problems_of(entry: Entry) -> tuple[str, ...]:
    return *entry.config.warnings, entry.error


def _listing(
    entries: Sequence[Entry], findings: Sequence[Finding], statuses: dict[str, pb.ModelStatus]
) -> pb.ListModelsResponse:
    listing = pb.ListModelsResponse()
    for entry, finding in zip(entries, findings, strict=True):
        never_used = pb.ModelStatus(name=entry.name, state=pb.MODEL_STATE_STOPPED)
        status = statuses.pop(entry.name, never_used)
        if isinstance(finding, HostlerError):
            status.error = finding.message
        elif status.state == pb.MODEL_STATE_FAILED and not status.report.description:
            # Its load failed at the inspection that has just passed.
            status.state, status.error = pb.MODEL_STATE_STOPPED, ""
        listing.models.append(status)
    # What is left has lost its files, but may still run.
    listing.models.extend(
        status for status in statuses.values() if status.pid and not status.shared_with
    )
    return listing


def _described(task: Task) -> pb.PluginTask:
    return pb.PluginTask(
        name=task.name,
        description=task.description,
        input_schema=json.dumps(task.input_schema),
        output_schema=json.dumps(task.output_schema),
        example=json.dumps(task.example),
    )


class _Circumstances(NamedTuple):
    usable_backends: list[bool]
    free_bytes: list[int]  # of RAM, and of each GPU

    def are_near(self, other: "_Circumstances") -> bool:
        pairs = zip(self.free_bytes, other.free_bytes, strict=True)
        return (
            self.usable_backends == other.usable_backends
            and len(self.free_bytes) == len(other.free_bytes)
            and all(math.isclose(*pair, rel_tol=_MEMORY_TOLERANCE) for pair in pairs)
        )


class ExpectedCapabilities:
    """What models that are not loaded could do. Each answer takes a plan, so it is kept."""

    def __init__(self, plugins: Plugins) -> None:
        self._plugins = plugins
        self._circumstances = _Circumstances([], [])
        self._known: dict[str, tuple[ModelFacts, LoadSettings, Loaded]] = {}

    def of(
        self, entries: Sequence[Entry], findings: Sequence[Finding], machine: Hardware
    ) -> list[Loaded]:
        """Blocks. Models share the results, so none may be changed."""
        now = _Circumstances(
            [_is_usable(backend, machine) for backend in self._plugins.backends],
            [machine.free_ram_bytes, *(gpu.free_bytes for gpu in machine.gpus)],
        )
        if not now.are_near(self._circumstances):
            self._circumstances, self._known = now, {}
        known = self._known
        by_likeness: dict[str, Loaded] = {}

        def offer_of(entry: Entry, facts: Finding) -> Loaded:
            if isinstance(facts, HostlerError):
                return Loaded()
            settings, kept = entry.config.load, known.get(entry.name)
            if kept is None or kept[:2] != (facts, settings):
                if (likeness := _likeness(facts, settings)) not in by_likeness:
                    by_likeness[likeness] = self._planned(facts, settings, machine)
                kept = known[entry.name] = facts, settings, by_likeness[likeness]
            return kept[2]

        return list(map(offer_of, entries, findings))

    def keep_only(self, names: Container[str]) -> None:
        known = self._known
        for name in list(known):
            if name not in names:
                del known[name]

    def _planned(self, facts: ModelFacts, settings: LoadSettings, machine: Hardware) -> Loaded:
        with contextlib.suppress(ValueError):  # a context that no field can hold
            return expected_capabilities(facts, settings, self._plugins, machine)
        return Loaded()


def _is_usable(backend: Backend, machine: Hardware) -> bool:
    """One can be installed while the server runs."""
    with contextlib.suppress(Exception):  # a plan skips a plugin that fails
        return backend.check(machine) is None
    return False


def _likeness(facts: ModelFacts, settings: LoadSettings) -> str:
    """The same for fine-tunes of one GGUF, which differ only in their place and description."""
    fields = vars(facts)
    if facts.format == "GGUF":
        metadata = facts.metadata.items()
        sizing = [pair for pair in metadata if not pair[0].startswith("general.")]
        # A longer description makes a longer file, by too little to change a plan.
        fields = fields | {"path": None, "metadata": sizing, "size_bytes": facts.size_bytes >> 20}
    return repr((fields, vars(settings)))
