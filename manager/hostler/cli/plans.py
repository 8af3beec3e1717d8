"""A model's plan, as doctor shows it."""

import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from hostler.backends.queries import EngineQueries
from hostler.backends.registry import Plugins
from hostler.catalog.catalog import Catalog
from hostler.catalog.downloads.library import Source
from hostler.catalog.inspector import inspect_entry
from hostler.catalog.models.config import LoadSettings
from hostler.catalog.models.gguf_header import read_header
from hostler.catalog.models.inspection import describe
from hostler.catalog.snapshot import Entry
from hostler.cli.display import say
from hostler.common.units import format_bytes
from hostler.planning.contexts import halvings, max_context_size
from hostler.planning.order import Candidate, in_order
from hostler.planning.planner import Plan, make_plan, plan_for_context, vram_by_gpu
from hostler.planning.reports import attempt_lines, skipped_in
from hostler_sdk import Attempt, Hardware, HostlerError, ModelFacts
from hostler_sdk.v1 import backend_pb2
from hostler_sdk.v1.manager_pb2 import LoadReport

_LONGEST_TEMPLATE = 2**20


@dataclass(frozen=True)
class ShownPlan:
    name: str
    facts: ModelFacts
    plan: Plan
    plugins: Plugins
    settings: LoadSettings = field(default_factory=LoadSettings)
    preface: tuple[str, ...] = ()
    answer_format: str = ""

    @classmethod
    def of(cls, entry: Entry, plugins: Plugins, hardware: Hardware) -> "ShownPlan":
        if entry.error:
            raise HostlerError("model_invalid", entry.error)
        facts, settings = inspect_entry(entry, plugins), entry.config.load
        plan = make_plan(facts, settings, plugins, hardware, EngineQueries(plugins).measure)
        plan.warnings[:0] = entry.config.warnings
        shown = cls(entry.name, facts, plan, plugins, settings)
        if facts.task != "generate":
            return shown
        return replace(shown, answer_format=_answer_format(entry, facts, plugins))

    @classmethod
    def before_a_pull(cls, source: Source, catalog: Catalog, hardware: Hardware) -> "ShownPlan":
        from hostler.catalog.pull import explained_failures
        from hostler.planning.forecast import Forecaster

        forecaster = Forecaster(catalog, hardware, say)
        with explained_failures(source.name, catalog):
            forecast = forecaster.forecast(source, lambda *_: None)
        summary = f"Not pulled yet. {forecast.summary(hardware)}"
        preface = tuple(filter(None, (summary, forecaster.disk_problem(source, forecast))))
        return cls(source.name, forecast.facts, forecast.plan, catalog.plugins, preface=preface)

    @property
    def candidates(self) -> list[Candidate]:
        return [*self.plan.installable[: len(self.plan.installs)], *self.plan.candidates]

    def lines(self) -> Iterator[str]:
        plan, candidates = self.plan, self.candidates
        yield from self.preface
        yield f'Plan for "{self.name}" ({describe(self.facts)}), with threads: {plan.threads}'
        for number, candidate in enumerate(candidates, 1):
            first, *smaller = candidate.attempts
            yield f"  {number}. {candidate.backend.name}: {self._words_for(candidate, first)}"
            if candidate.missing:
                yield f"       first run: hostler backends install {candidate.missing}"
            for attempt in smaller[:1]:
                yield f"       if memory or the GPU fails: {self._words_for(candidate, attempt)}"
            if smaller[1:]:
                yield f"       then {len(smaller) - 1} smaller, which --json lists"
            for text in (*candidate.warnings, *first.warnings):
                yield f"       warning: {text}"
        if candidates:
            yield f"  Order: {in_order(candidates)[1] or 'no other backend takes this model.'}"
        if self.answer_format:
            yield f"  Format: {self.answer_format}"
        shown = {candidate.backend.name for candidate in candidates}
        skipped = [record for record in skipped_in(plan) if record.backend not in shown]
        yield from attempt_lines(LoadReport(attempts=skipped))
        for text in plan.warnings:
            yield f"  warning: {text}"

    def as_json(self) -> dict[str, Any]:
        attempts = [
            {
                "backend": candidate.backend.name,
                "install": candidate.missing,
                "settings": dict(attempt.settings),
                "context_size": attempt.context_size,
                "max_context_size": self._longest_context(candidate, attempt),
                "ram_bytes": attempt.ram_bytes,
                "vram_bytes": vram_by_gpu(attempt, self.plan.hardware),
                "kv_cache_bytes": attempt.kv_cache_bytes,
                "warnings": [*candidate.warnings, *attempt.warnings],
            }
            for candidate in self.candidates
            for attempt in candidate.attempts
        ]
        return {
            "model": self.name,
            "description": describe(self.facts),
            "attempts": attempts,
            "skipped": {name: asdict(skip) for name, skip in self.plan.skipped.items()},
            "warnings": self.plan.warnings,
        }

    def _longest_context(self, candidate: Candidate, attempt: Attempt) -> int:
        """A backend whose context cannot grow is loaded again for a longer prompt."""
        if attempt.max_context_size or attempt is not candidate.best or candidate.missing:
            return attempt.max_context_size or attempt.context_size
        question = self.facts, self.settings, self.plugins, self.plan.hardware
        for size in halvings(max_context_size(self.facts, self.settings), attempt.context_size):
            if plan_for_context(size, candidate.backend.name, *question).candidates:
                return size
        return attempt.context_size

    def _words_for(self, candidate: Candidate, attempt: Attempt) -> str:
        values = {"context_size": attempt.context_size, **attempt.settings}
        if (longest := self._longest_context(candidate, attempt)) > attempt.context_size:
            values["max_context_size"] = longest
        settings = ", ".join(f"{key} {value}" for key, value in values.items())
        if not attempt.ram_bytes:
            return settings
        memory = f"{format_bytes(attempt.ram_bytes)} of RAM"
        if attempt.vram_bytes:
            on_each = map(format_bytes, vram_by_gpu(attempt, self.plan.hardware))
            memory += f" and {' + '.join(on_each)} of VRAM"
        if attempt.kv_cache_bytes:
            memory += f" ({format_bytes(attempt.kv_cache_bytes)} KV cache)"
        return f"{settings}; about {memory}"


def _answer_format(entry: Entry, facts: ModelFacts, plugins: Plugins) -> str:
    """Empty where only a plugin knows the model's template."""
    template = entry.config.load.chat_template
    if not template and facts.format == "GGUF":
        metadata = read_header(facts.path, _LONGEST_TEMPLATE).metadata
        key = "tokenizer.chat_template"
        template = str(metadata.get(f"{key}.tool_use") or metadata.get(key, ""))
    if not template and not facts.path.is_dir():
        return ""
    request = backend_pb2.LoadRequest(
        path=str(facts.path),
        chat_template=template,
        tool_formats=[backend_pb2.ToolFormat(**asdict(each)) for each in plugins.tool_formats],
    )
    command = [sys.executable, "-P", "-m", "hostler_sdk._runtime.describe"]
    result = subprocess.run(
        command, input=request.SerializeToString(), capture_output=True, check=False
    )
    return result.stdout.decode() or "unknown; --load says why"
