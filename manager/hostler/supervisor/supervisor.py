"""What the fronts call. It finds each model's runner, and keeps count of the requests in flight."""

import contextlib
import functools
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any

import anyio
import structlog
from anyio.abc import TaskGroup
from google.protobuf.message import Message

from hostler.auth.clients import OWNER, Client
from hostler.backends.queries import EngineQueries
from hostler.backends.registry import Plugins, describe_exception
from hostler.catalog.cache import delete_unencrypted_prompts
from hostler.catalog.catalog import Catalog
from hostler.catalog.inspector import Inspector
from hostler.catalog.removal import remove
from hostler.catalog.snapshot import Entry
from hostler.common.concurrency import off_the_loop_if_large
from hostler.common.settings import SupervisorSettings
from hostler.planning.planner import make_plan
from hostler.supervisor.installs import Installs
from hostler.supervisor.jobs import Jobs
from hostler.supervisor.lifecycle.eviction import MemoryManager
from hostler.supervisor.lifecycle.leases import Lane, Lease, Ticket
from hostler.supervisor.lifecycle.loading import Services
from hostler.supervisor.lifecycle.runner import Runner
from hostler.supervisor.lifecycle.runners import Runners, Stop
from hostler.supervisor.listings import Listings
from hostler.supervisor.metrics import Metrics
from hostler.supervisor.process.launcher import Launcher
from hostler.supervisor.pulls import Pulls
from hostler.supervisor.requests.buffers import ReplyQueue, Upload
from hostler.supervisor.requests.calls import RequestContext
from hostler.supervisor.requests.running import RunningRequest
from hostler.supervisor.requests.trace import Trace
from hostler.tasks.table import TASK_OF_REQUEST
from hostler_sdk import HostlerError
from hostler_sdk.v1 import backend_pb2
from hostler_sdk.v1 import manager_pb2 as pb

_IDLE_SECONDS = 1.0

log = structlog.get_logger()


@contextlib.asynccontextmanager
async def supervise(
    catalog: Catalog,
    plugins: Plugins,
    settings: SupervisorSettings,
    on_progress: Callable[[backend_pb2.LoadProgress], None] = lambda _: None,
) -> AsyncIterator["Supervisor"]:
    """When this block ends, so has every backend process."""
    with contextlib.suppress(OSError):  # a cache that is read-only still serves
        delete_unencrypted_prompts(settings.cache)
    queries = EngineQueries(plugins)
    services = Services(
        settings=settings,
        plugins=plugins,
        catalog=catalog,
        inspector=Inspector(plugins),
        launcher=Launcher(plugins),
        queries=queries,
        memory=MemoryManager(queries.hardware, settings.max_loaded),
        metrics=Metrics(),
        on_progress=on_progress,
    )
    failure = None
    async with anyio.create_task_group() as group:
        supervisor = Supervisor(services, group)
        try:
            yield supervisor
        except Exception as error:  # raised below, so it comes out as itself and not in a group
            failure = error
        finally:
            supervisor.interrupt_requests()
        group.cancel_scope.cancel()
    if failure is not None:
        raise failure


class Supervisor:
    def __init__(self, services: Services, group: TaskGroup) -> None:
        self.catalog = services.catalog
        self.ready = False
        self.metrics = services.metrics
        self._services = services
        self._group = group
        self.pulls = Pulls(services.catalog, services.queries)
        self.installs = Installs(services.plugins, group)
        self.jobs = Jobs({"pull": self.pulls.watch, "install": self.installs.watch}, group)
        self._runners = Runners(self._start_runner)
        self.listings = Listings(services, self._runners)
        self._accepting = True
        self._in_flight: set[Callable[[HostlerError], None]] = set()  # how to interrupt each
        self._quiet = anyio.Event()
        self._last_request = -math.inf
        self.metrics.watch(lambda: [runner.status() for runner in self._runners])
        if services.settings.spare:
            group.start_soon(self._keep_spare)

    # Inference.

    @contextlib.asynccontextmanager
    async def run(
        self,
        trace: Trace,
        request: Any,
        variants: Sequence[Message] = (),
        upload: Upload | None = None,
    ) -> AsyncIterator[ReplyQueue]:
        """Start any task, by the type of its request. Leaving the block stops the work.

        With `variants`, the request is run once for each, with that variant's fields over its own.
        """
        task = TASK_OF_REQUEST[type(request)]

        def check_and_measure() -> int:
            task.validate(request)
            largest_variant = max((variant.ByteSize() for variant in variants), default=0)
            return int(request.ByteSize()) + largest_variant

        with trace.recorded(self.metrics, task.name):
            size = await off_the_loop_if_large(trace.body_size, check_and_measure)
            entry = await self.listings.look_up(request.model)
            trace.model, runner = entry.name, self._runners.choose(entry)
            context = RequestContext(
                task=task,
                request=request,
                size=size,
                upload=upload,
                trace=trace,
                replies=ReplyQueue(trace),
                entry=entry,
                meter=self._runners.own(entry).meter,
                prefills=runner.prefills,
                plugin_tasks=self._services.plugins.tasks,
            )
            running = RunningRequest(context, runner, variants)
            # Nothing is awaited between `choose` and here, or an unused runner could be dropped.
            with (
                self._counted_in_flight(running.stop),
                self._runners.keeping(entry.name),
                runner.in_use_by(trace.client, _keep_alive_in(request)),
                contextlib.closing(running),
            ):
                running.start()
                yield context.replies

    async def call(self, trace: Trace, request: Message) -> Any:
        """`run`, for a task that has one reply."""
        async with self.run(trace, request) as replies:
            (reply,) = [each async for each in replies]
        return reply

    def prefills(self) -> list[backend_pb2.Prefill]:
        return [each for runner in self._runners for each in runner.prefills.values()]

    # Administration.

    async def load(
        self,
        name: str,
        *,
        keep_when_idle: bool = False,
        keep_alive: float | None = None,
        for_client: Client | None = None,
    ) -> pb.ModelStatus:
        """It forgets earlier failures, unless it only stands in for a client's request."""
        client, entry = for_client or OWNER, await self.listings.look_up(name)
        runner = self._runners.choose(entry)
        runner.keep_when_idle |= keep_when_idle
        if for_client is None:
            runner.forget_failures()
        with (
            anyio.CancelScope() as scope,
            self._counted_in_flight(lambda _: scope.cancel()),
            self._runners.keeping(entry.name),
            runner.in_use_by(client, keep_alive),
        ):
            async with runner.lease(Lease(Ticket(client.name), Lane.NO_CALL)):
                pass
        if scope.cancelled_caught:
            raise _shutting_down()
        return self._runners.status(entry.name)

    async def unload(self, name: str) -> pb.ModelStatus:
        name, runner = await self._current(name)
        with self._runners.keeping(name):
            await runner.unload("it was asked to")
        return self._runners.status(name)

    async def expire(self, name: str, client: Client) -> None:
        """Unload a model as soon as it is idle, unless it is one to keep."""
        _, runner = await self._current(name)
        await runner.expire(client)

    async def remove(self, name: str) -> None:
        """Its pull and its processes end by the same locks as when another process removes it."""

        def tell(text: str) -> None:
            log.info("removing a model", model=name, detail=text)

        removal = functools.partial(remove, self.catalog, name, self._services.settings.cache, tell)
        # A limiter of its own, since it waits for requests that may need the shared threads.
        removed = await anyio.to_thread.run_sync(removal, limiter=anyio.CapacityLimiter(1))
        if (runner := self._runners.of(removed)) is not None and runner.entry.name == removed:
            await runner.unload("it was removed")  # with a read-only cache there was no lock
        log.info("model removed", model=removed)
        await self.listings.entries()  # forgets it

    async def logs(self, name: str, *, follow: bool) -> AsyncIterator[pb.LogLine]:
        _, runner = await self._current(name)
        return runner.output.lines(follow=follow)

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
            for runner in self._runners:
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
    def _counted_in_flight(self, interrupt: Callable[[HostlerError], None]) -> Iterator[None]:
        # Checked here, with nothing awaited before the request counts, so `drain` misses none.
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

    # Runners.

    async def _current(self, name: str) -> tuple[str, Runner]:
        """A model's own name and its runner, even if its files have gone."""
        if (runner := self._runners.of(name)) is None:
            entry = await self.listings.look_up(name)
            name, runner = entry.name, self._runners.of(entry.name) or self._runners.own(entry)
        return name, runner

    def _start_runner(self, entry: Entry) -> tuple[Runner, Stop]:
        runner, scope = Runner(entry, self._services), anyio.CancelScope()

        async def run() -> None:
            with scope:
                await runner.run()
            runner.output.close()

        self._group.start_soon(run)
        return runner, scope.cancel

    # The spare process. It only saves time, so no failure of it may end the server.

    async def _keep_spare(self) -> None:
        try:
            await self._guess_first_backend()
        except HostlerError:
            pass  # a request for that model will say what is wrong with it
        except Exception as error:
            log.warning("could not plan a spare process", reason=describe_exception(error))
        await self._services.launcher.keep_spare(self._until_idle)

    async def _guess_first_backend(self) -> None:
        """Until a model has been asked for, the newest one is the best guess."""
        services = self._services
        if not (entries := await self.listings.entries()):
            return
        newest = max(entries, key=lambda entry: entry.modified)
        facts, machine = await services.inspector.facts(newest), await services.memory.available()
        plan = make_plan(facts, newest.config.load, services.plugins, machine)
        if plan.candidates:
            services.launcher.expect(plan.candidates[0].backend)

    async def _until_idle(self) -> None:
        while self._in_flight or time.monotonic() - self._last_request < _IDLE_SECONDS:
            await anyio.sleep(_IDLE_SECONDS)


def _keep_alive_in(request: Any) -> float | None:
    is_set = hasattr(request, "keep_alive_seconds") and request.HasField("keep_alive_seconds")
    return request.keep_alive_seconds if is_set else None


def _shutting_down() -> HostlerError:
    return HostlerError("shutting_down", "The server is shutting down.", retry_after=1)
