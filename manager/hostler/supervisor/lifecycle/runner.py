"""One model's life: stopped, loading, ready, draining, failed.

Only its owner task, `run`, changes the state. Others ask (for a lease, or a stop) and
wake that task, so no two transitions can interleave.
"""

import contextlib
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator

import anyio
import structlog

from hostler.auth.clients import Client
from hostler.backends.registry import describe_exception
from hostler.catalog.snapshot import Entry
from hostler.common.concurrency import first_of
from hostler.planning.contexts import LongerContext
from hostler.planning.crashes import load_backoff
from hostler.planning.eviction import Footprint, Resident
from hostler.planning.fairness import Rivals
from hostler.supervisor.lifecycle.cache_lock import CacheLock
from hostler.supervisor.lifecycle.leases import Lease, LeaseQueue
from hostler.supervisor.lifecycle.loading import (
    Choice,
    LoadedModel,
    Loader,
    Services,
    longer_context,
)
from hostler.supervisor.lifecycle.recovery import Recovery
from hostler.supervisor.metrics import Meter
from hostler.supervisor.process.instance import Instance
from hostler.supervisor.process.output import ModelLog
from hostler_sdk import HostlerError
from hostler_sdk.v1 import manager_pb2 as pb
from hostler_sdk.v1.backend_pb2 import Prefill

# After a failed load, a request sits out a back-off this short. In a longer one it fails at once.
_BACKOFF_WORTH_WAITING = 2.0
_RESTARTS_WITHOUT_DEMAND = 5
_SHORTEST_LOOK_SECONDS = 0.25  # between two looks at whether it has become idle

log = structlog.get_logger()


class Runner:
    def __init__(self, entry: Entry, services: Services) -> None:
        self.entry = entry
        self.output = ModelLog(entry.name)
        self.meter = Meter(services.metrics, entry.name)
        self.prefills: dict[object, Prefill] = {}  # each call keeps its own up to date
        self.keep_when_idle = False
        self.state = pb.MODEL_STATE_STOPPED
        self._leases = LeaseQueue(self._leases_changed)
        self.recovery = Recovery(entry.name, self._leases)
        self._services = services
        self._log = log.bind(model=entry.name)
        self._changed = anyio.Event()
        self._loader: Loader | None = None  # of the latest load
        self._claims = 0  # requests that have chosen it, whether they have a lease yet or not
        self._keep_alives: dict[str, float | None] = {}  # by key; None is the server's time-out
        self._stop_reason = ""
        self.stops = 0
        self._last_used = time.monotonic()
        self._last_good: Choice | None = None
        # It outlasts crashes and evictions, after which its conversation is likely to go on.
        self._longer: LongerContext | None = None
        self._unloadable_context = math.inf
        self._restart = False  # after a crash, load again even if nobody waits
        self._failure: HostlerError | None = None  # of the latest load
        self._failed_loads = 0
        self._not_before = 0.0

    # What callers ask for.

    def update(self, entry: Entry) -> None:
        """Take the catalog's latest word on this model."""
        if entry is self.entry:
            return
        if not entry.needs_same_process(self.entry) or entry.error != self.entry.error:
            self._last_good = self._longer = None
            self.forget_failures()
            self.request_stop("its config or files changed")
        self.entry = entry
        self._notify()

    def forget_failures(self) -> None:
        self._failed_loads, self._not_before = 0, 0.0
        self._unloadable_context = math.inf
        self.recovery.quarantine.clear()
        self._notify()

    @contextlib.contextmanager
    def in_use_by(self, client: Client, keep_alive: float | None) -> Iterator[None]:
        self._note_keep_alive(client, keep_alive)
        self._claims += 1
        try:
            yield
        finally:
            self._claims -= 1

    async def expire(self, client: Client) -> None:
        if self.is_alive and not self._is_kept:
            self._note_keep_alive(client, 0)
            if not self._has_requests and self._keep_alive == 0:
                await self.unload("it was asked to")

    def _note_keep_alive(self, client: Client, seconds: float | None) -> None:
        if seconds is None:
            self._keep_alives.setdefault(client.name, None)
            return
        if client.is_admin:
            self._keep_alives.clear()
        self._keep_alives[client.name] = seconds if seconds >= 0 else math.inf
        self._notify()

    @property
    def _keep_alive(self) -> float | None:
        """None if no key has asked. The longest holds, so that no key unloads another's model."""
        asked = self._keep_alives.values()
        if all(each is None for each in asked):
            return None
        usual = self._services.settings.idle_timeout or math.inf
        return max(usual if each is None else each for each in asked)

    @contextlib.asynccontextmanager
    async def lease(self, lease: Lease) -> AsyncIterator[LoadedModel]:
        self._leases.join(lease)
        try:
            self._limit_the_queue(lease)
            await lease.settled.wait()
            if lease.model is None:
                raise _copy(lease.error)
            yield lease.model
        finally:
            self._last_used = time.monotonic()
            self._leases.leave(lease)

    def _limit_the_queue(self, newest: Lease) -> None:
        limit = self._services.settings.max_queue
        if not newest.ticket.has_begun and self._leases.waiting_requests > limit:
            message = (
                f'"{self.entry.name}" has {limit} requests waiting. '
                "Try again soon, or raise --max-queue."
            )
            error = HostlerError("overloaded", message, retry_after=1)
            self._leases.refuse_one(newest.ticket, error)

    def request_stop(self, reason: str, rivals: Rivals = Counter) -> None:
        self._restart = False
        if self.is_alive and not self._stop_reason:
            self._stop_reason = reason
            self._leases.drain(rivals)
            self._notify()

    async def lengthen_context(self, model: LoadedModel, tokens: int) -> bool:
        """Ends that process, so that the next has room for so many tokens. Hold no lease.

        False if none would do. Each load is longer than the last, or rules its size out.
        """
        longer = await longer_context(model, tokens, self._unloadable_context, self._services)
        if longer is None:
            return False
        self._longer = max(longer, self._longer or longer)
        if not model.ended.is_set():
            self.request_stop(f"a request needs a context of {tokens} tokens")
        await model.ended.wait()
        return True

    def _forget_long_requests(self) -> None:
        """The next load has the usual context, and any longer one may be tried again."""
        self._longer, self._unloadable_context = None, math.inf

    async def unload(self, reason: str) -> None:
        self._forget_long_requests()
        # A later request may start the next process at once, so wait for a stop, not for a state.
        stops = self.stops
        self.request_stop(reason)
        await self._until(lambda: self.stops != stops or not self.is_alive)

    # What callers see.

    @property
    def is_alive(self) -> bool:
        return self.state not in (pb.MODEL_STATE_STOPPED, pb.MODEL_STATE_FAILED)

    @property
    def is_in_use(self) -> bool:
        return self.is_alive or bool(self._claims)

    @property
    def waiting_by_key(self) -> Counter[str]:
        return self._leases.waiting_by_key

    @property
    def _is_kept(self) -> bool:
        return self.keep_when_idle or self.entry.config.pinned

    @property
    def _instance(self) -> Instance | None:
        return self._loader.instance if self._loader and self.is_alive else None

    @property
    def _has_requests(self) -> bool:
        return bool(self._leases.held or self._leases.waiting_requests)

    @property
    def is_settled(self) -> bool:
        instance = self._instance
        in_service = instance is not None and not instance.out_of_service.is_set()
        return in_service and self.state != pb.MODEL_STATE_LOADING

    def status(self) -> pb.ModelStatus:
        status = pb.ModelStatus(
            name=self.entry.name,
            state=self.state,
            active_requests=len(self._leases.held),
            queued_requests=len(self._leases.waiting),
            crashes=self.recovery.crashes.total,
            last_crash=self.recovery.last_crash,
            last_crash_time=self.recovery.last_crash_time,
            tokens_per_second=self.meter.tokens_per_second,
            prefills=self.prefills.values(),
            prompt_cache_bytes=self.prompt_cache_memory(),
        )
        if self._loader and (self.is_alive or self._loader.entry.needs_same_process(self.entry)):
            status.report.CopyFrom(self._loader.report)
            status.error = self._failure.message if self._failure else ""
        elif self.state == pb.MODEL_STATE_FAILED:  # that was with other files or settings
            status.state = pb.MODEL_STATE_STOPPED
        if self._loader and self.state == pb.MODEL_STATE_LOADING:
            status.progress.CopyFrom(self._loader.progress)
        if instance := self._instance:
            status.backend, status.pid = instance.backend, instance.child.pid
            status.memory_bytes, _ = instance.memory()
            status.loaded.CopyFrom(instance.loaded)
            if not self._is_kept and (left := self._idle_seconds_left()) < math.inf:
                status.idle_seconds_left = max(0, left)
        return status

    def as_resident(self, footprint: Footprint) -> Resident:
        return Resident(
            self.entry.name,
            footprint,
            last_used=self._last_used,
            pinned=self.entry.config.pinned,
            busy=self._has_requests,
            leaving=bool(self._stop_reason),
        )

    def private_memory(self) -> int:
        return self._instance.memory()[1] if self._instance else 0

    def prompt_cache_memory(self) -> int:
        return self._instance.prompt_cache.used if self._instance else 0

    def allow_prompt_cache(self, ram_bytes: int) -> None:
        if self._loader is not None:
            self._loader.prompt_cache.allow(ram_bytes)

    # The owner task.

    async def run(self) -> None:
        while True:
            await self._until(lambda: bool(self._leases.waiting_requests) or self._restart)
            if (wait := self._not_before - time.monotonic()) > 0:
                await self._back_off(wait)
                continue
            self._restart = False
            try:
                await self._run_process()
            finally:
                self.state = pb.MODEL_STATE_FAILED if self._failure else pb.MODEL_STATE_STOPPED
                if self._stop_reason and not self._claims:
                    self._keep_alives.clear()
                self._stop_reason = ""
                self.stops += 1
                self._leases.close()
                self._services.memory.release(self)
                self._notify()

    def _notify(self) -> None:
        self._changed.set()

    def _leases_changed(self) -> None:
        # While ready, the owner waits only for a reason to stop, and need not wake at each request.
        if self.state != pb.MODEL_STATE_READY:
            self._notify()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            # Nothing is awaited between the check and the wait, so no change can be missed.
            if self._changed.is_set():
                self._changed = anyio.Event()
            await self._changed.wait()

    async def _back_off(self, wait: float) -> None:
        if self._failure and wait > _BACKOFF_WORTH_WAITING:
            self._failure.retry_after = math.ceil(wait)
            self._leases.refuse(self._failure)
            self._restart = False
        else:
            with anyio.move_on_after(wait):
                await self._until(lambda: not self._not_before)

    async def _run_process(self) -> None:
        """One process's life: load, serve, stop."""
        self.state, self._failure = pb.MODEL_STATE_LOADING, None
        self._loader = loader = Loader(self.entry, self._services, self.output, self._reserve)
        lock = CacheLock(self._services.settings.cache, self._services.catalog)
        model: LoadedModel | None = None

        async def load_and_serve() -> None:
            nonlocal model
            if model := await self._try_loading(loader, lock):
                self._failed_loads, self._last_good = 0, model.choice
                await self._serve(model)

        async def stop_when_removed() -> None:
            await lock.until_wanted()
            self.request_stop("it was removed")
            await anyio.sleep_forever()

        try:
            await first_of(load_and_serve, stop_when_removed)
        finally:
            if loader.instance is not None and not loader.instance.stopped.is_set():
                await loader.instance.stop(gently=True)
            # Only now that the process has ended, since it writes prompts to the cache as it does.
            lock.release()
            if model is not None:  # its retries wake only after `run` has closed the queue
                model.ended.set()

    async def _reserve(self, need: Footprint) -> None:
        force = not self.entry.config.load.check_memory
        await self._services.memory.reserve(self, need, force=force)

    async def _try_loading(self, loader: Loader, lock: CacheLock) -> LoadedModel | None:
        async def unwanted() -> None:
            await self._until(lambda: bool(self._stop_reason) and not self._leases.may_be_served())

        async def load() -> LoadedModel:
            facts = await self._services.inspector.facts(loader.entry)
            await lock.acquire(loader.entry, facts.path)
            longer = self._longer
            model = await loader.run(facts, self.recovery.disabled, self._last_good, longer)
            size = min(model.attempt.context_size, model.instance.loaded.context_size)
            if longer and size < longer.size:  # or each long request would cost another load
                self._longer, self._unloadable_context = None, longer.size
            return model

        try:
            model: LoadedModel | None = await first_of(load, unwanted)
            return model
        except HostlerError as error:
            self._failure = error
        except Exception as error:  # a fault here must not take the other models down
            self._log.exception("unexpected error in a load")
            message = f'Loading "{self.entry.name}" failed: {describe_exception(error)}'
            self._failure = HostlerError("internal", message)
        self._log.error("model failed to load", detail=self._failure.message)
        # Looking at files again costs nothing, so only failures that started a process back off.
        attempts = loader.report.attempts
        started_a_process = any(each.outcome == pb.OUTCOME_FAILED for each in attempts)
        if started_a_process and not self._stop_reason:
            self._failed_loads += 1
            self._not_before = time.monotonic() + load_backoff(self._failed_loads)
        self._leases.refuse(self._failure)
        return None

    async def _serve(self, model: LoadedModel) -> None:
        instance, attempt = model.instance, model.attempt
        if attempt.max_context_size:
            kv_cache_in_ram = 0 if attempt.vram_bytes else attempt.kv_cache_bytes
            self._services.memory.track_growth(self, kv_cache_in_ram)

        async def serve() -> None:
            await self.recovery.self_test(model)
            self.state = pb.MODEL_STATE_READY
            self._leases.open(model)
            await self._serve_until_drained(instance)

        started = self._last_used = time.monotonic()
        await first_of(instance.watch, serve)
        await instance.stop(gently=not instance.failure)
        if not instance.failure:
            self._log.info("model unloaded", because=self._stop_reason)
            self.recovery.note_clean_stop()
            return
        # No new request need have come since the files changed, and the replacement must know
        # which weights it has: an answer is never continued with other ones.
        with contextlib.suppress(HostlerError):
            self.update(await self._services.catalog.look_up(self.entry.name))
        self._services.metrics.restarts.labels(self.entry.name, instance.backend).inc()
        self.recovery.note_crash(model, time.monotonic() - started)
        crashes = self.recovery.crashes
        self._not_before = time.monotonic() + crashes.backoff
        self._restart = not self._stop_reason and crashes.in_a_row < _RESTARTS_WITHOUT_DEMAND

    async def _serve_until_drained(self, instance: Instance) -> None:
        while not self._stop_reason:
            with anyio.move_on_after(self._idle_seconds_left()):
                await self._until_stopped_or_retimed()
            if self._idle_seconds_left() <= 0:
                self._forget_long_requests()
                self.request_stop("it was idle")
        self.state = pb.MODEL_STATE_DRAINING
        await self._until(lambda: not self._leases.held and not self._leases.may_be_served())
        if instance.out_of_service.is_set():
            await anyio.sleep_forever()  # the watch is about to say what happened

    async def _until_stopped_or_retimed(self) -> None:
        keep_alive = self._keep_alive
        await self._until(lambda: bool(self._stop_reason) or self._keep_alive != keep_alive)

    def _idle_seconds_left(self) -> float:
        timeout = self._services.settings.idle_timeout or math.inf
        if self._is_kept:
            return timeout
        if self._keep_alive is not None:
            timeout = self._keep_alive
        # The request that has just set a shorter time may have no lease yet.
        if self._has_requests or (self._claims and self._keep_alive is not None):
            return max(timeout, _SHORTEST_LOOK_SECONDS)
        return self._last_used + timeout - time.monotonic()


def _copy(error: HostlerError | None) -> HostlerError:
    """One exception object raised for many requests would collect all their tracebacks."""
    assert error is not None
    return HostlerError(
        error.code, error.message, retry_after=error.retry_after, report=error.report
    )
