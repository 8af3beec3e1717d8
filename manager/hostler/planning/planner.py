"""Model, plugins and hardware in; an ordered list of attempts out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from hostler.backends.registry import Plugins, describe_exception, task_names
from hostler.catalog.models.config import LoadSettings
from hostler.common.units import format_bytes
from hostler.planning.contexts import context_sizes, max_context_size
from hostler.planning.order import Candidate, in_order
from hostler_sdk import Attempt, Backend, Hardware, ModelFacts, PlanRequest, Skip

_SHOWING_NO_PREFERENCE = {"allow_pickle", "trust_remote_code", "draft_model"}  # for a backend
_NO_FALLBACK = Skip("the config sets fallback: false")

Measure = Callable[[Backend, PlanRequest], Mapping[str, Any]]


@dataclass
class Plan:
    hardware: Hardware
    threads: int
    context_size: int  # what the first choice would have
    candidates: list[Candidate] = field(default_factory=list)
    why_first: str = ""
    skipped: dict[str, Skip] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # Those of the skipped that an install would let take the model. The one to offer is first.
    installable: list[Candidate] = field(default_factory=list)

    @property
    def installs(self) -> list[str]:
        """What is worth installing before a load, and then what to install if that fails."""
        names = [each.missing for each in self.installable]
        if not names or not self.candidates:
            return names[:2]
        offer = self.installable[0]
        (first, *_), _ = in_order([*self.candidates, offer])
        # With a backend that runs, nobody is asked to take on a whole engine unless they chose it.
        return names[:1] if first is offer and (offer.preference or offer.best.tool) else []


def make_plan(
    model: ModelFacts,
    settings: LoadSettings,
    plugins: Plugins,
    hardware: Hardware,
    measure: Measure = lambda *_: {},
    sizes: tuple[int, ...] = (),
) -> Plan:
    """`measure` gets an engine's own figures for the model. Without it the plan is quick."""
    sizes = sizes or context_sizes(model, settings)
    plan = Plan(hardware, settings.threads or hardware.threads, sizes[0])
    if 0 < model.trained_context < sizes[0]:
        plan.warnings.append(
            f"context_size is {sizes[0]}, but the model was trained on "
            f"{model.trained_context} tokens. Answers past that length degrade."
        )
    if settings.threads > hardware.threads:
        plan.warnings.append(
            f"threads is {settings.threads}, but this process has {hardware.threads} cores. "
            "More threads are slower."
        )
    preferred = _preferred(settings, plugins, plan)
    only_preferred = settings.backends and not settings.fallback
    for backend in plugins.backends:
        if only_preferred and backend.name not in preferred:
            outcome: Candidate | Skip = _NO_FALLBACK
        else:
            options = settings.options.get(backend.name, {})
            request = PlanRequest(
                model=model,
                hardware=hardware,
                context_sizes=sizes,
                options=options,
                requested=backend.name in preferred,
                max_context_size=max_context_size(model, settings),
            )
            outcome = _ask(backend, request, settings, plugins, measure)
        if isinstance(outcome, Skip):
            plan.skipped[backend.name] = outcome
            continue
        preference = len(preferred) - preferred.index(backend.name) if request.requested else 0
        candidate = replace(outcome, preference=preference)
        if not candidate.missing:
            plan.candidates.append(candidate)
            continue
        plan.skipped[backend.name] = _not_installed(candidate, hardware, plugins)
        if preference or candidate.best.weights != "unpacked":
            plan.installable.append(candidate)
    plan.installable.sort(key=_cost_of_installing)
    for name, why in plugins.broken.items():
        plan.skipped[name] = Skip(f"its plugin is broken: {why}")

    plan.candidates, plan.why_first = in_order(plan.candidates)
    if not settings.fallback and not settings.backends:
        while len(plan.candidates) > 1:
            dropped = plan.candidates.pop()
            plan.skipped[dropped.backend.name] = _NO_FALLBACK
    for name in preferred:
        if name in plan.skipped and plan.candidates:
            plan.warnings.append(
                f"The config asks for {name}, which was skipped: {plan.skipped[name].reason}."
            )
    return plan


def _not_installed(candidate: Candidate, hardware: Hardware, plugins: Plugins) -> Skip:
    if tool := plugins.tools.get(candidate.missing):
        return Skip(f"it needs {tool.description}", f"hostler backends install {tool.name}")
    return candidate.backend.check(hardware) or Skip("it is not installed")


def _cost_of_installing(candidate: Candidate) -> tuple[int, bool, int]:
    """What the config asks for; then a tool for an engine that is here; then the smallest."""
    is_an_engine = candidate.missing == candidate.backend.name
    return -candidate.preference, is_an_engine, candidate.backend.install_bytes


def plan_for_context(
    size: int,
    backend: str,
    model: ModelFacts,
    settings: LoadSettings,
    plugins: Plugins,
    hardware: Hardware,
    measure: Measure = lambda *_: {},
) -> Plan:
    """That backend's attempts with a context of that size. It has no candidate if none fits."""
    only_it = replace(plugins, backends=(plugins.get(backend),))
    plan = make_plan(model, settings, only_it, hardware, measure, (size,))
    plan.candidates = [
        replace(candidate, attempts=attempts)
        for candidate in plan.candidates
        if (attempts := tuple(each for each in candidate.attempts if each.context_size >= size))
    ]
    return plan


def vram_by_gpu(attempt: Attempt, hardware: Hardware) -> tuple[int, ...]:
    free = [1 + gpu.free_bytes for gpu in hardware.gpus]
    return attempt.vram_by_gpu or tuple(attempt.vram_bytes * each // sum(free) for each in free)


def _preferred(settings: LoadSettings, plugins: Plugins, plan: Plan) -> list[str]:
    names = []
    for name in settings.backends:
        if backend := plugins.find(name):
            names.append(backend.name)
        elif settings.fallback:
            plan.warnings.append(
                f"backend: {name} is not installed, so the compatible backends are tried."
            )
        else:
            plan.skipped[name] = Skip(
                "not installed", "Install its plugin, or remove backend and fallback: false."
            )
    return list(dict.fromkeys(names))


def _ask(
    backend: Backend,
    request: PlanRequest,
    settings: LoadSettings,
    plugins: Plugins,
    measure: Measure,
) -> Candidate | Skip:
    if request.model.format not in backend.formats:
        return Skip(f"does not read {request.model.format}")
    if request.model.task not in task_names(backend):
        do = "do " * (request.model.task in plugins.tasks)
        return Skip(f"does not {do}{request.model.task}")
    for adapter in request.model.adapters:
        if adapter.format not in backend.adapter_formats:
            return Skip(f"does not apply {adapter.format} adapters")
    ignored = sorted(settings.shared_options - request.options.keys())
    if required := [key for key in ignored if _changes_answers(key, settings, plugins)]:
        return Skip(f"does not apply the config's {required[0]}")
    try:
        obstacle = backend.check(request.hardware)
        if obstacle and not obstacle.installable:
            return obstacle
        measured = {} if obstacle else measure(backend, request)
        attempts = backend.plan(replace(request, measured=measured))
        if isinstance(attempts, Skip):
            return attempts
        that_fit = []
        for attempt in attempts:
            if settings.check_memory and _shortfall(attempt, request.hardware):
                continue
            advice = tuple(plugins.with_its_pip(backend.name, text) for text in attempt.warnings)
            that_fit.append(replace(attempt, warnings=advice))
        if not that_fit:
            return Skip(
                _shortfall(attempts[-1], request.hardware),
                "Lower context_size or use a smaller quantisation. "
                "check_memory: false tries it anyway.",
            )
    except Exception as error:
        return Skip(f"its plugin failed: {describe_exception(error)}")
    warnings = (f"{backend.name} has no use for {', '.join(ignored)}.",) if ignored else ()
    tool = that_fit[0].tool
    missing_tool = "" if backend.tool_folder(tool) else tool
    missing = backend.name if obstacle else missing_tool
    taken = len(request.options.keys() - _SHOWING_NO_PREFERENCE)
    return Candidate(backend, tuple(that_fit), warnings, settings_taken=taken, missing=missing)


def _changes_answers(key: str, settings: LoadSettings, plugins: Plugins) -> bool:
    return any(
        key in backend.required_options and settings.options.get(backend.name, {}).get(key)
        for backend in plugins.backends
    )


def _shortfall(attempt: Attempt, hardware: Hardware) -> str:
    """Why the attempt does not fit in free memory; empty if it does."""
    free_vram = sum(gpu.free_bytes for gpu in hardware.gpus)
    on_each = zip(vram_by_gpu(attempt, hardware), hardware.gpus, strict=True)
    for kind, need, free in (
        ("RAM", attempt.ram_bytes, hardware.free_ram_bytes),
        ("VRAM", attempt.vram_bytes, free_vram),
        *((f"VRAM on the {gpu.name}", need, gpu.free_bytes) for need, gpu in on_each),
    ):
        if need > free:
            return (
                f"needs about {format_bytes(need)} of {kind}, "
                f"with {format_bytes(attempt.kv_cache_bytes)} of KV cache "
                f"for a context_size of {attempt.context_size}, and {format_bytes(free)} is free"
            )
    return ""
