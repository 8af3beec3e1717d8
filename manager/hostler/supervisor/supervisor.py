"""What the fronts call. It finds each model's runner and keeps count of the requests in flight."""

import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import anyio
import structlog
from anyio.abc import TaskGroup

from hostler import hardware
from hostler.backends.registry import Plugins
from hostler.catalog.catalog import Catalog, Entry
from hostler.catalog.models.inspector import Inspector
from hostler.planning.backends import backend_statuses
from hostler.planning.offers import expected_offer
from hostler.planning.planner import make_plan
from hostler.settings import SupervisorSettings
from hostler.supervisor.answers import Answer, with_retries
from hostler.supervisor.fitting import require, require_chat
from hostler.supervisor.instance import Instance
from hostler.supervisor.launcher import Launcher
from hostler.supervisor.loading import Load, Services
from hostler.supervisor.metrics import Metrics
from hostler.supervisor.requests import (
    MAX_ANSWERS,
    check_count,
    invalid,
    validate,
    validate_chat,
    validate_encoding,
)
from hostler.supervisor.room import Room
from hostler.supervisor.runner import Runner
from hostler.supervisor.trace import CLIENT_GONE, Trace
from hostler_sdk import HostlerError
from hostler_sdk.v1 import backend_pb2
from hostler_sdk.v1 import manager_pb2 as pb

UnaryRequest = (
    backend_pb2.EmbedRequest
    | backend_pb2.RerankRequest
    | backend_pb2.TokenizeRequest
    | backend_pb2.DetokenizeRequest
)
_UNARY_CALLS = {  # the backend's method, the capability that it needs, and that capability in words
    backend_pb2.EmbedRequest: ("Embed", backend_pb2.CAPABILITY_EMBED, "embeddings"),
    backend_pb2.RerankRequest: ("Rerank", backend_pb2.CAPABILITY_RERANK, "reranking"),
    backend_pb2.TokenizeRequest: ("Tokenize", backend_pb2.CAPABILITY_TOKENS, "token ids"),
    backend_pb2.DetokenizeRequest: ("Detokenize", backend_pb2.CAPABILITY_TOKENS, "token ids"),
}
_CALM_SECONDS = 1.0

log = structlog.get_logger()


@contextlib.asynccontextmanager
async def supervise(
    catalog: Catalog,
    plugins: Plugins,
    settings: SupervisorSettings,
    on_progress: Callable[[backend_pb2.LoadProgress], None] = lambda _: None,
) -> AsyncIterator["Supervisor"]:
    """When this block ends, so has every backend process."""
    room = Room(hardware.probe, settings.max_loaded)
    services = Services(
        settings, plugins, Inspector(plugins), Launcher(plugins), room, Metrics(), on_progress
    )
    failure = None
    async with anyio.create_task_group() as tasks:
        supervisor = Supervisor(catalog, services, tasks)
        try:
            yield supervisor
        except (
            Exception
        ) as error:  # raised below, so that it comes out as itself and not in a group
            failure = error
        finally:
            supervisor.interrupt_requests()
        tasks.cancel_scope.cancel()
    if failure is not None:
        raise failure


class Supervisor:
    def __init__(self, catalog: Catalog, services: Services, tasks: TaskGroup) -> None:
        self.catalog = catalog
        self.ready = False
        self.metrics = services.metrics
        self._services = services
        self._tasks = tasks
        self._runners: dict[str, Runner] = {}
        self._said: set[str] = set()
        self._accepting = True
        self._in_flight: set[Callable[[HostlerError], None]] = set()
        self._quiet = anyio.Event()
        self._last_request = -math.inf
        self.metrics.watch(lambda: [runner.status() for runner in self._runners.values()])
        if services.settings.spare:
            tasks.start_soon(self._keep_spare)

    async def _keep_spare(self) -> None:
        services = self._services
        # Until a model has been asked for, the newest one is the best guess.
        for entry in sorted(self.catalog.entries(), key=lambda each: each.modified)[-1:]:
            with contextlib.suppress(HostlerError):
                facts, machine = (
                    await services.inspector.facts(entry),
                    await services.room.available(),
                )
                for candidate in make_plan(
                    facts, entry.config.load, services.plugins, machine
                ).candidates[:1]:
                    services.launcher.expect(candidate.backend)
        await services.launcher.keep_spare(self._until_calm)

    async def _until_calm(self) -> None:
        while self._in_flight or time.monotonic() - self._last_request < _CALM_SECONDS:
            await anyio.sleep(_CALM_SECONDS)

    # Inference.

    @contextlib.contextmanager
    def generate(self, trace: Trace, *requests: backend_pb2.GenerateRequest) -> Iterator[Answer]:
        """The answers to one or more prompts for one model. Leaving the block stops the work."""
        with self._recorded(trace, "generate"):
            for request in requests:
                validate(request)
            check_count("prompt times n", sum(request.n or 1 for request in requests), MAX_ANSWERS)
            answer = Answer(self._runner(requests[0].model, trace), trace, requests)
            with self._tracked(answer.end):
                answer.start()
                try:
                    yield answer
                finally:
                    answer.end()

    async def call(self, trace: Trace, request: UnaryRequest) -> Any:
        """Embed, rerank, tokenize or detokenize, by the kind of request."""
        method, needs, what = _UNARY_CALLS[type(request)]
        chat = (
            request.chat
            if isinstance(request, backend_pb2.TokenizeRequest) and request.HasField("chat")
            else None
        )

        async def work(load: Load, instance: Instance) -> Any:
            require(instance, needs, what, "model")
            if chat is not None:
                require_chat(instance, chat)
            return await instance.call(method, request, trace.id)

        with self._recorded(trace, method.lower()), self._interruptible():
            if encodes := isinstance(request, backend_pb2.EmbedRequest | backend_pb2.RerankRequest):
                validate_encoding(request)
            elif chat is not None:
                validate_chat(chat)
            runner = self._runner(request.model, trace)
            reply = await with_retries(runner, trace, work, takes_place=encodes)
            if encodes:
                runner.meter.tokens["prompt_tokens"].inc(reply.usage.prompt_tokens)
            return reply

    @contextlib.contextmanager
    def _recorded(self, trace: Trace, call: str) -> Iterator[None]:
        outcome = "cancelled"
        try:
            yield
            outcome = "ok"
        except HostlerError as error:
            outcome = error.code
            raise
        except CLIENT_GONE:
            raise
        except Exception:
            trace.outcome = "internal"
            raise
        finally:
            trace.record(self.metrics, call, outcome)

    async def offer(self, entry: Entry) -> backend_pb2.Loaded:
        """A model's context size and capabilities: its backend's word if it has one, else its files'."""
        runner = self._runners.get(entry.name)
        if (
            runner
            and runner.state == pb.MODEL_STATE_READY
            and runner.entry.needs_same_process(entry)
        ):
            return runner.status().loaded
        try:
            return expected_offer(await self._services.inspector.facts(entry), entry.config.load)
        except HostlerError:
            return backend_pb2.Loaded()

    # Administration.

    def list_models(self) -> pb.ListModelsResponse:
        statuses = {name: runner.status() for name, runner in self._runners.items()}
        listing = pb.ListModelsResponse()
        for entry in self.entries():
            idle = pb.ModelStatus(name=entry.name, state=pb.MODEL_STATE_STOPPED, error=entry.error)
            listing.models.append(statuses.pop(entry.name, idle))
        listing.models.extend(
            status for status in statuses.values() if status.pid
        )  # their files are gone
        return listing

    def entries(self) -> list[Entry]:
        entries = self.catalog.entries()
        for entry in entries:
            self._say_once(entry)
        return entries

    async def load(self, name: str, *, keep_when_idle: bool = False) -> pb.ModelStatus:
        async def nothing(load: Load, instance: Instance) -> None:
            pass

        runner = self._runner(name, trace := Trace())
        runner.keep_when_idle |= keep_when_idle
        runner.forget_failures()
        with self._interruptible():
            await with_retries(runner, trace, nothing, takes_place=False)
        return runner.status()

    async def unload(self, name: str) -> pb.ModelStatus:
        runner = self._runners.get(name) or self._runner(name)
        await runner.unload("it was asked to")
        return runner.status()

    def logs(self, name: str, *, follow: bool) -> AsyncIterator[pb.LogLine]:
        return (self._runners.get(name) or self._runner(name)).output.lines(follow=follow)

    def list_backends(self) -> pb.ListBackendsResponse:
        services = self._services
        return backend_statuses(
            services.plugins, hardware.probe(), services.launcher.start_failures
        )

    # Shutdown.

    async def drain(self, grace: float) -> None:
        """Refuse new requests, and give those in flight `grace` seconds to finish."""
        self.ready = self._accepting = False
        with anyio.move_on_after(grace):
            if self._in_flight:
                await self._quiet.wait()
        self.interrupt_requests()

    async def stop_backends(self) -> None:
        async with anyio.create_task_group() as stopping:
            for runner in self._runners.values():
                stopping.start_soon(runner.unload, "the server is shutting down")

    def abort(self) -> None:
        self.ready = self._accepting = False
        self.interrupt_requests()
        self._services.launcher.kill_all()

    def interrupt_requests(self) -> None:
        for interrupt in list(self._in_flight):
            interrupt(_shutting_down())
        self._quiet.set()

    @contextlib.contextmanager
    def _tracked(self, interrupt: Callable[[HostlerError], None]) -> Iterator[None]:
        if not self._accepting:
            raise _shutting_down()
        self._in_flight.add(interrupt)
        try:
            yield
        finally:
            self._in_flight.remove(interrupt)
            self._last_request = time.monotonic()
            if not self._accepting and not self._in_flight:
                self._quiet.set()

    @contextlib.contextmanager
    def _interruptible(self) -> Iterator[None]:
        with anyio.CancelScope() as scope, self._tracked(lambda _: scope.cancel()):
            yield
        if scope.cancelled_caught:
            raise _shutting_down()

    def _runner(self, name: str, trace: Trace | None = None) -> Runner:
        if not name:
            raise invalid("model", "is missing. Name one of those at /v1/models.")
        entry = self.catalog.get(name)
        if trace is not None:
            trace.model = entry.name
        self._say_once(entry)
        if (runner := self._runners.get(entry.name)) is None:
            runner = self._runners[entry.name] = Runner(entry, self._services)
            self._tasks.start_soon(runner.run)
        runner.update(entry)
        return runner

    def _say_once(self, entry: Entry) -> None:
        for text in (*entry.config.warnings, entry.error):
            if text and text not in self._said:
                self._said.add(text)
                log.warning("config problem", model=entry.name, detail=text)


def _shutting_down() -> HostlerError:
    return HostlerError("shutting_down", "The server is shutting down.", retry_after=1)
