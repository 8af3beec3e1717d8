"""Starts a backend as the supervisor would, and runs the checks that apply to it."""

import contextlib
import dataclasses
import signal
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import anyio
import anyio.to_thread
import grpc

from hostler.backends.queries import EngineQueries
from hostler.backends.registry import Plugins
from hostler.catalog.cache import cache_folder
from hostler.catalog.inspector import Inspector
from hostler.catalog.models.inspection import describe
from hostler.catalog.snapshot import Entry
from hostler.conformance import answering, capabilities, media
from hostler.conformance.probe import DEFAULT_PROMPT, BreachError, NotApplicableError, Probe
from hostler.planning.contexts import context_sizes
from hostler.planning.planner import make_plan
from hostler.supervisor.lifecycle.loading import load_request
from hostler.supervisor.process.instance import CHANNEL_OPTIONS, Instance, LoadFailedError
from hostler.supervisor.process.launcher import Launcher
from hostler_sdk import Backend, HostlerError, ModelFacts, Task
from hostler_sdk.shared.status import error_from
from hostler_sdk.v1 import backend_pb2 as pb

Check = Callable[[Probe], None]
_CONTEXT = 1024  # small, since one check fills it
_TAIL_LINES = 6
_GENERATION_CHECKS = (
    answering.streaming,
    answering.limits,
    answering.stops,
    answering.usage,
    answering.sampling,
    answering.cancellation,
    answering.concurrency,
)
_BY_CAPABILITY = {
    pb.CAPABILITY_CHAT: capabilities.chat,
    pb.CAPABILITY_TOKENS: capabilities.tokens,
    pb.CAPABILITY_RESUME: capabilities.resume,
    pb.CAPABILITY_CONSTRAINTS: capabilities.constraints,
    pb.CAPABILITY_LOGPROBS: capabilities.logprobs,
    pb.CAPABILITY_PROMPT_LOGPROBS: capabilities.prompt_logprobs,
    pb.CAPABILITY_TOOLS: capabilities.tools,
    pb.CAPABILITY_EMBED: capabilities.embed,
    pb.CAPABILITY_RERANK: capabilities.rerank,
    pb.CAPABILITY_IMAGES: media.images,
    pb.CAPABILITY_TRANSCRIBE: media.transcribe,
    pb.CAPABILITY_SPEAK: media.speak,
    pb.CAPABILITY_DRAW: media.draw,
    pb.CAPABILITY_PLUGIN_TASK: capabilities.plugin_task,
}


class Result(NamedTuple):
    check: str
    outcome: Literal["ok", "skipped", "FAILED"]
    detail: str = ""


class _NotLoadedError(Exception):
    """Its arguments are the step that failed, and the detail."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    plugins: Plugins
    backend: Backend
    entry: Entry
    cache: Path
    prompt: str | None
    patience: float
    stall_timeout: float


async def run_kit(trial: Trial, report: Callable[[Result], None]) -> None:
    facts = await Inspector(trial.plugins).facts(trial.entry)
    request, own_task = _plan(trial, facts), trial.plugins.tasks.get(facts.task)
    pending: list[Check] | None = None
    # A failed check may have left the engine stuck, so the rest get a new process.
    while True:
        try:
            async with _loaded(trial, request, own_task) as (instance, probe):
                if pending is None:
                    report(Result("handshake", "ok"))
                    report(Result("load", "ok"))
                    pending = _checks_for(probe)
                while pending:
                    result = await _run(pending.pop(0), probe, instance)
                    report(result)
                    if result.check == "declaration" and result.outcome == "FAILED":
                        return  # every other check relies on what the backend declares
                    if result.outcome == "FAILED":
                        break
                else:
                    report(await _shutdown(instance, trial.patience))
                    return
        except _NotLoadedError as error:
            step, detail = error.args
            report(Result(step, "FAILED", detail))
            return


def _plan(trial: Trial, facts: ModelFacts) -> pb.LoadRequest:
    name = trial.backend.name
    # A stale environment runs an old copy of the plugin, so a pass would prove nothing.
    if staleness := trial.plugins.staleness(name):
        raise HostlerError("invalid_request", staleness)
    settings = trial.entry.config.load
    size = settings.context_size or min(context_sizes(facts, settings)[0], _CONTEXT)
    settings = dataclasses.replace(settings, backends=(name,), fallback=False, context_size=size)
    queries = EngineQueries(trial.plugins)
    plan = make_plan(facts, settings, trial.plugins, queries.hardware(), queries.measure)
    if skip := plan.skipped.get(name):
        message = (
            f'{name} does not take "{trial.entry.name}" ({describe(facts)}): '
            f"{skip.reason}. {skip.remedy}"
        )
        raise HostlerError("model_load_failed", message.strip())
    cache = cache_folder(trial.cache, facts.path) / name
    return load_request(
        trial.entry, facts, plan, plan.candidates[0].attempts[0], trial.plugins, cache
    )


@contextlib.asynccontextmanager
async def _loaded(
    trial: Trial, request: pb.LoadRequest, own_task: Task | None
) -> AsyncIterator[tuple[Instance, Probe]]:
    try:
        child = await Launcher(trial.plugins).launch(trial.backend)
    except OSError as error:
        raise _NotLoadedError(
            "handshake", f"It could not be started: {error}\nCheck its command."
        ) from None
    instance = Instance(trial.backend, child, trial.stall_timeout)
    try:
        try:
            await instance.load(request, lambda _: None)
        except LoadFailedError as error:
            if instance.listening:
                raise _NotLoadedError("load", f"{error}{_last_output(instance)}") from None
            remedy = (
                "It must listen on $HOSTLER_SOCKET, "
                "then announce its protocol on $HOSTLER_ANNOUNCE_FD."
            )
            advice = f"\n{remedy}" if trial.backend.command else ""
            raise _NotLoadedError("handshake", f"{error}{advice}{_last_output(instance)}") from None
        with grpc.insecure_channel(f"unix:{child.socket}", CHANNEL_OPTIONS) as channel:
            prompt = trial.prompt or DEFAULT_PROMPT
            probe = Probe(
                channel, instance.loaded, own_task, prompt, trial.patience, trial.stall_timeout
            )
            yield instance, probe
    finally:
        await instance.stop(gently=False)


def _checks_for(probe: Probe) -> list[Check]:
    checks: list[Check] = [capabilities.declaration, answering.health]
    if probe.generates:
        checks += _GENERATION_CHECKS
    checks.append(answering.errors)
    checks += [check for capability, check in _BY_CAPABILITY.items() if probe.has(capability)]
    return checks


async def _run(check: Check, probe: Probe, instance: Instance) -> Result:
    name = check.__name__.replace("_", " ")
    try:
        await anyio.to_thread.run_sync(check, probe, abandon_on_cancel=True)
    except NotApplicableError as reason:
        return Result(name, "skipped", str(reason))
    except BreachError as error:
        return Result(name, "FAILED", await _with_ending(instance, str(error)))
    except grpc.RpcError as error:
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            detail = (
                "A call did not end in time.\n"
                "End each stream after `finish`, or raise --stall-timeout."
            )
        else:
            detail = (
                f"A valid call failed: {error_from(error).message}\n"
                "Serve it, or do not declare its capability."
            )
        return Result(name, "FAILED", await _with_ending(instance, detail))
    return Result(name, "ok")


async def _with_ending(instance: Instance, detail: str) -> str:
    """Adds how the process ended, if it has."""
    # A dying process drops its calls just before its exit can be seen, so wait a moment for that.
    with anyio.move_on_after(0.2):
        ending = await instance.child.exited()
        return f"{detail}\nThe process {ending}. No request may end it.{_last_output(instance)}"
    return detail


def _last_output(instance: Instance) -> str:
    lines = instance.child.tail.splitlines()[-_TAIL_LINES:]
    return "".join(f"\n| {line[:200]}" for line in lines)


async def _shutdown(instance: Instance, patience: float) -> Result:
    instance.child.signal_group(signal.SIGTERM)
    with anyio.move_on_after(patience):
        ending = await instance.child.exited()
        if instance.child.returncode in (0, -signal.SIGTERM, 128 + signal.SIGTERM):
            return Result("shutdown", "ok")
        detail = f"On SIGTERM it {ending}.\nExit cleanly.{_last_output(instance)}"
        return Result("shutdown", "FAILED", detail)
    detail = f"It still ran {patience:g} s after SIGTERM.\nExit when that signal comes."
    return Result("shutdown", "FAILED", detail)
