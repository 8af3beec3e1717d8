"""Tries the attempts of a model's plan until one loads, and keeps the record of each."""

from collections.abc import Awaitable, Callable
from dataclasses import MISSING, asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import anyio
import structlog

from hostler.backends.queries import EngineQueries
from hostler.backends.registry import Plugins
from hostler.catalog.cache import ModelCache, cache_folder
from hostler.catalog.catalog import Catalog
from hostler.catalog.inspector import Inspector
from hostler.catalog.models.files import Role, stamp_of, visible_in
from hostler.catalog.models.inspection import describe
from hostler.catalog.snapshot import Entry
from hostler.common.settings import SupervisorSettings
from hostler.common.units import format_bytes
from hostler.planning.contexts import LongerContext, max_context_size, sizes_that_hold
from hostler.planning.diagnosis import lacked_resources, remedy_for
from hostler.planning.eviction import Footprint
from hostler.planning.order import Candidate
from hostler.planning.planner import Plan, make_plan, plan_for_context, vram_by_gpu
from hostler.planning.reports import failure_message, fallback_summary, skipped_in
from hostler.supervisor.lifecycle.eviction import MemoryManager
from hostler.supervisor.metrics import Metrics
from hostler.supervisor.process.health import MappedFiles
from hostler.supervisor.process.instance import Instance, LoadFailedError, PromptCacheBudget
from hostler.supervisor.process.launcher import Launcher
from hostler.supervisor.process.output import ModelLog
from hostler_sdk import Attempt, HostlerError, ModelFacts, Task
from hostler_sdk.v1 import backend_pb2
from hostler_sdk.v1 import manager_pb2 as pb

Choice = tuple[str, int]  # a backend, and which of its attempts
Reserve = Callable[[Footprint], Awaitable[None]]  # waits until that much memory is the model's
_TRIES_FOR_THE_LAST_GOOD = 3
_WORTH_A_TIGHT_CONTEXT = 0.1  # so much more of the weights on the GPU

log = structlog.get_logger()


@dataclass(frozen=True)
class Services:
    """What all models share."""

    settings: SupervisorSettings
    plugins: Plugins
    catalog: Catalog
    inspector: Inspector
    launcher: Launcher
    queries: EngineQueries
    memory: MemoryManager
    metrics: Metrics
    on_progress: Callable[[backend_pb2.LoadProgress], None]


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """What a lease gives the right to use."""

    entry: Entry  # as it was when the load began
    facts: ModelFacts
    instance: Instance
    choice: Choice
    attempt: Attempt
    fallback_from: str  # the backends that failed first
    own_task: Task | None  # its task, if a plugin has added that
    # Its process is gone, and any crash has been charged.
    ended: anyio.Event = field(default_factory=anyio.Event)


class Loader:
    """Goes through one plan. It leaves the model's state to the runner, which reads its own."""

    def __init__(
        self, entry: Entry, services: Services, output: ModelLog, reserve: Reserve
    ) -> None:
        self.entry = entry
        self.report = pb.LoadReport(model=entry.name, warnings=entry.config.warnings)
        self.progress = backend_pb2.LoadProgress()
        self.instance: Instance | None = None  # of the attempt under way, or the one that loaded
        self.prompt_cache = PromptCacheBudget()
        self._choice = ("", 0)
        self._last_good: Choice | None = None
        self._crashing: set[str] = set()  # the backends of disabled choices
        self._reserve = reserve
        self._services = services
        self._output = output
        self._log = log.bind(model=entry.name)

    async def run(
        self,
        facts: ModelFacts,
        disabled: dict[Choice, pb.AttemptRecord],
        last_good: Choice | None,
        longer: LongerContext | None,
    ) -> LoadedModel:
        """Returns the first process that loads.

        `disabled` has the choices that loaded but kept crashing. They are the last resort.
        `last_good` is the choice that loaded last time. If killed or frozen, it gets more tries.
        With `longer`, that context is tried before the usual plan.
        """
        self._last_good = last_good
        self._crashing = {backend for backend, _ in disabled}
        plugins = self._services.plugins
        hardware = await self._services.memory.available()
        settings, measure = self.entry.config.load, self._services.queries.measure
        plan = await anyio.to_thread.run_sync(
            make_plan, facts, settings, plugins, hardware, measure, abandon_on_cancel=True
        )
        self.report.description, self.report.why_first = describe(facts), plan.why_first
        self._warn(*plan.warnings)
        if plan.candidates and plan.installs and not plan.installable[0].preference:
            better, command = plan.installable[0].backend.name, "hostler backends install"
            self._warn(f"{better} would be faster. For that, run: {command} {plan.installs[0]}")

        model = await self._try_longer(facts, longer, disabled) if longer else None
        model = model or await self._try_in_turn(facts, plan, disabled)
        if model is None and disabled:
            self._warn(
                "Every backend that loads this model has kept crashing. The first is used again."
            )
            model = await self._try_in_turn(facts, plan, {})
        self.report.attempts.extend(skipped_in(plan))
        if model is None:
            raise HostlerError(
                "model_load_failed", failure_message(self.report), report=self.report
            )
        return model

    async def _try_longer(
        self, facts: ModelFacts, longer: LongerContext, disabled: dict[Choice, pb.AttemptRecord]
    ) -> LoadedModel | None:
        plan = await _plan_for(longer, self.entry, facts, self._services)
        model = await self._try_in_turn(facts, plan, disabled)
        cause = f"A request needed {longer.needed} tokens of context"
        if model is None:
            self._warn(f"{cause}, but the model does not load with {longer.size}.")
            return None
        placement = model.instance.loaded.placement
        moved = f" It had {longer.placement}, and now has {placement}."
        self._warn(
            f"{cause}, so the model was loaded again with {longer.size}."
            f"{moved * (placement != longer.placement)} To load it only once, set context_size."
        )
        return model

    async def _try_in_turn(
        self, facts: ModelFacts, plan: Plan, disabled: dict[Choice, pb.AttemptRecord]
    ) -> LoadedModel | None:
        for candidate in plan.candidates:
            for position, attempt in enumerate(candidate.attempts):
                self._choice = (candidate.backend.name, position)
                if record := disabled.get(self._choice):
                    self.report.attempts.append(record)
                    smaller_may_work = lacked_resources(f"{record.reason}\n{record.stderr_tail}")
                else:
                    try:
                        return await self._try_repeatedly(facts, plan, candidate, attempt)
                    except LoadFailedError as error:
                        smaller_may_work = error.lacked_resources
                if not smaller_may_work:
                    break
        return None

    async def _try_repeatedly(
        self, facts: ModelFacts, plan: Plan, candidate: Candidate, attempt: Attempt
    ) -> LoadedModel:
        spare_tries = _TRIES_FOR_THE_LAST_GOOD - 1 if self._choice == self._last_good else 0
        for _ in range(spare_tries):
            try:
                return await self._try(facts, plan, candidate, attempt)
            except LoadFailedError as error:
                if not error.interrupted:
                    raise
        return await self._try(facts, plan, candidate, attempt)

    async def _try(
        self, facts: ModelFacts, plan: Plan, candidate: Candidate, attempt: Attempt
    ) -> LoadedModel:
        services, name = self._services, candidate.backend.name
        self._advance(backend_pb2.LoadProgress(stage="waiting for memory"))
        vram = vram_by_gpu(attempt, plan.hardware)
        await self._reserve(Footprint(attempt.ram_bytes, vram, attempt.prompt_cache_bytes))
        self._advance(backend_pb2.LoadProgress(stage=f"starting {name}"))
        if staleness := services.plugins.staleness(name):
            self._warn(staleness)
        cache = cache_folder(services.settings.cache, facts.path) / name
        request = load_request(self.entry, facts, plan, attempt, services.plugins, cache)
        if attempt.prompt_cache_bytes:
            request.prompt_cache.CopyFrom(self._prompt_cache_for(facts))
        record = pb.AttemptRecord(backend=name)
        record.settings.update(
            {**attempt.settings, "context_size": attempt.context_size, "threads": plan.threads}
        )
        if attempt.max_context_size:
            record.settings["max_context_size"] = attempt.max_context_size
        started = anyio.current_time()
        try:
            instance = await self._start(candidate, request, record)
        except LoadFailedError as error:
            evidence = f"{error}\n{record.stderr_tail}"
            error.lacked_resources |= lacked_resources(evidence)
            record.outcome, record.reason = pb.OUTCOME_FAILED, str(error)
            record.remedy = remedy_for(candidate.backend, evidence)
            services.metrics.loads.labels(self.entry.name, name, "failed").inc()
            self._log.warning(
                "backend failed to load", backend=name, reason=record.reason, remedy=record.remedy
            )
            raise
        finally:
            record.seconds = anyio.current_time() - started
            self.report.attempts.append(record)
        self._watch_files(instance, cache)
        if attempt.prompt_cache_bytes:
            instance.loaded.notes.append(_describe_prompt_cache(request.prompt_cache))
        own_task = services.plugins.tasks.get(facts.task)
        if own_task and backend_pb2.CAPABILITY_PLUGIN_TASK in instance.loaded.capabilities:
            instance.loaded.plugin_task = own_task.name
        self._record_success(instance, plan, candidate, attempt)
        return LoadedModel(
            entry=self.entry,
            facts=facts,
            instance=instance,
            choice=self._choice,
            attempt=attempt,
            fallback_from=fallback_summary(self.report),
            own_task=own_task,
        )

    def _prompt_cache_for(self, facts: ModelFacts) -> backend_pb2.PromptCache:
        settings = self._services.settings
        cache = backend_pb2.PromptCache(ram_bytes=self.prompt_cache.announce())
        if settings.prompt_cache:
            cache.folder = str(ModelCache(cache_folder(settings.cache, facts.path)).prompts_folder)
            cache.disk_bytes = settings.prompt_cache
        return cache

    def _watch_files(self, instance: Instance, cache: Path) -> None:
        """The weights, and whatever the backend has converted them to."""
        stamps = {file.path: file.stamp for file in self.entry.files if file.role is Role.WEIGHTS}
        stamps |= {path: stamp_of(path) for path in visible_in(cache)}
        instance.mapped_files = MappedFiles(instance.child.pid, stamps)

    async def _start(
        self, candidate: Candidate, request: backend_pb2.LoadRequest, record: pb.AttemptRecord
    ) -> Instance:
        launcher, name = self._services.launcher, candidate.backend.name
        try:
            child = await launcher.launch(candidate.backend)
        except (OSError, ValueError) as error:
            raise LoadFailedError(f"could not be started: {error}") from None
        child.listen(lambda lines: self._output.add(name, lines))
        timeout = self._services.settings.stall_timeout
        self.instance = instance = Instance(candidate.backend, child, timeout)
        instance.prompt_cache = self.prompt_cache
        try:
            await instance.load(request, self._advance)
        except BaseException as error:
            await instance.stop(gently=False)
            self.instance = None
            note_ending(record, instance)
            if isinstance(error, LoadFailedError) and not instance.listening:
                launcher.note_start_failure(name, str(error), child)
            raise
        launcher.start_failures.pop(name, None)
        return instance

    def _record_success(
        self, instance: Instance, plan: Plan, candidate: Candidate, attempt: Attempt
    ) -> None:
        loaded, record = instance.loaded, self.report.attempts[-1]
        record.outcome = pb.OUTCOME_LOADED
        record.notes.extend(loaded.notes)
        metrics = self._services.metrics
        metrics.loads.labels(self.entry.name, instance.backend, "loaded").inc()
        metrics.load_time.labels(self.entry.name).observe(record.seconds)
        if self._choice != (plan.candidates[0].backend.name, 0):
            metrics.fallbacks.labels(self.entry.name, instance.backend).inc()
        self._warn(*candidate.warnings, *attempt.warnings, *loaded.warnings)
        if attempt.context_size < plan.context_size:
            size, planned = attempt.context_size, plan.context_size
            why = "kept crashing" if instance.backend in self._crashing else "did not fit"
            self._warn(f"The context holds {size} tokens, since {planned} {why}.")
        self._log.info(
            "model loaded",
            backend=instance.backend,
            placement=loaded.placement,
            context_size=loaded.context_size,
            seconds=round(record.seconds, 2),
            pid=instance.child.pid,
            notes=list(loaded.notes),
        )

    def _advance(self, progress: backend_pb2.LoadProgress) -> None:
        self.progress = progress
        self._services.on_progress(progress)

    def _warn(self, *warnings: str) -> None:
        self.report.warnings.extend(warnings)
        for warning in warnings:
            self._log.warning("load warning", detail=warning)


async def longer_context(
    model: LoadedModel, tokens: int, too_large: float, services: Services
) -> LongerContext | None:
    """One that holds so many tokens, if the config allows it and it would fit."""
    attempt, instance = model.attempt, model.instance
    limit = attempt.max_context_size or max_context_size(model.facts, model.entry.config.load)
    if tokens <= attempt.context_size:
        return None
    best, best_share = None, -1.0
    for size in (each for each in sizes_that_hold(tokens, limit) if each < too_large):
        longer = LongerContext(size, instance.backend, tokens, instance.loaded.placement)
        found = (await _plan_for(longer, model.entry, model.facts, services)).candidates
        if found and (share := found[0].best.gpu_share or 0) > best_share + _WORTH_A_TIGHT_CONTEXT:
            best, best_share = longer, share
    return best


async def _plan_for(
    longer: LongerContext, entry: Entry, facts: ModelFacts, services: Services
) -> Plan:
    hardware = await services.memory.available()
    question = facts, entry.config.load, services.plugins, hardware, services.queries.measure
    return await anyio.to_thread.run_sync(
        plan_for_context, longer.size, longer.backend, *question, abandon_on_cancel=True
    )


def load_request(
    entry: Entry, facts: ModelFacts, plan: Plan, attempt: Attempt, plugins: Plugins, cache: Path
) -> backend_pb2.LoadRequest:
    request = backend_pb2.LoadRequest(
        name=entry.name,
        path=str(facts.path),
        context_size=attempt.context_size,
        max_context_size=attempt.max_context_size,
        threads=plan.threads,
        chat_template=entry.config.load.chat_template,
        tool_formats=[backend_pb2.ToolFormat(**asdict(each)) for each in plugins.tool_formats],
        cache_dir=str(cache),
    )
    request.settings.update({**attempt.settings, **_changed_fields(attempt.planned)})
    return request


def _changed_fields(planned: Any) -> dict[str, Any]:
    """Those of a dataclass that are not at their defaults."""
    values = asdict(planned) if planned is not None else {}
    for each in fields(planned) if values else ():
        default = each.default if each.default_factory is MISSING else each.default_factory()
        if values[each.name] == default:
            del values[each.name]
    return values


def _describe_prompt_cache(cache: backend_pb2.PromptCache) -> str:
    in_ram = f"computed prompts are kept in up to {format_bytes(cache.ram_bytes)} of RAM"
    if not cache.folder:
        return in_ram
    return f"{in_ram}, and on disk (--prompt-cache 0 turns that off): {cache.folder}"


def note_ending(record: pb.AttemptRecord, instance: Instance) -> None:
    """Add how a stopped process ended, unless it was the supervisor that ended it."""
    child = instance.child
    record.stderr_tail = child.tail
    if child.ended_by_itself and child.signal_name:
        record.signal = child.signal_name
    elif child.ended_by_itself and child.returncode is not None:
        record.exit_code = child.returncode
