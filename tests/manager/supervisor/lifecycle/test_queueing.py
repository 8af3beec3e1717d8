"""The lease queue, eviction and the runner, without processes."""

import asyncio
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest

from hostler.catalog.models.config import LoadSettings, ModelConfig
from hostler.catalog.snapshot import Entry
from hostler.common.settings import SupervisorSettings
from hostler.planning.crashes import Suspect
from hostler.planning.eviction import Footprint, Resident
from hostler.supervisor.lifecycle import runner as runner_module
from hostler.supervisor.lifecycle.eviction import MemoryManager
from hostler.supervisor.lifecycle.leases import Lane, Lease, LeaseQueue, Ticket
from hostler.supervisor.lifecycle.loading import LoadedModel
from hostler.supervisor.lifecycle.runner import Runner
from hostler.supervisor.metrics import Metrics
from hostler.supervisor.process.instance import PromptCacheBudget
from hostler_sdk import Attempt, Gpu, Hardware, HostlerError
from hostler_sdk.v1 import backend_pb2
from hostler_sdk.v1 import manager_pb2 as pb

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


class FakeInstance:
    backend, failure, failed_by_fault = "fake", "", False
    descriptor = SimpleNamespace(name=backend)
    answered = had_abandoned_call = False
    child = SimpleNamespace(pid=1, tail="", ended_by_itself=False)

    def __init__(self, concurrency):
        self.loaded = backend_pb2.Loaded(concurrency=concurrency)
        self.out_of_service, self.stopped = anyio.Event(), anyio.Event()
        self.prompt_cache = PromptCacheBudget()

    async def watch(self):
        await self.out_of_service.wait()
        self.failure = "killed"

    async def stop(self, *, gently):
        self.stopped.set()

    def memory(self):
        return 0, 0


# The lease queue.


def open_queue(concurrency):
    queue = LeaseQueue(lambda: None)
    queue.open(SimpleNamespace(instance=FakeInstance(concurrency)))
    return queue


def join(queue, lane=Lane.ENGINE, ticket=None, **suspicion):
    queue.join(lease := Lease(ticket or Ticket(), lane, Suspect(**suspicion)))
    return lease


async def test_places_go_in_the_order_of_arrival_and_a_retry_keeps_its_turn():
    queue, early = open_queue(2), Ticket()
    first, second, third = (join(queue) for _ in range(3))
    retry = join(queue, ticket=early)
    assert queue.held == {first, second}
    queue.leave(first)
    assert (queue.held, queue.waiting) == ({second, retry}, [third])


async def test_a_full_lane_holds_up_no_other():
    queue = open_queue(1)
    answer, _ = join(queue), join(queue)
    quick = [join(queue, Lane.TOKENIZER) for _ in range(5)]
    load = join(queue, Lane.NO_CALL)
    assert queue.held == {answer, *quick[:4], load}


async def test_the_parts_of_a_request_wait_as_one():
    queue, ticket = open_queue(1), Ticket()
    parts = [join(queue, ticket=ticket) for _ in range(4)]
    assert (len(queue.waiting), queue.waiting_requests) == (3, 1)
    for part in parts:
        queue.leave(part)
    assert (queue.held, queue.waiting_requests) == (set(), 0)


async def test_suspects_run_alone_and_the_newest_first():
    queue = open_queue(4)
    running = join(queue, Lane.TOKENIZER)
    older, newer = (join(queue, crashes=2) for _ in range(2))
    later = join(queue)
    for turn in (running, newer, older, later):
        assert queue.held == {turn}
        queue.leave(turn)


async def test_released_suspects_share_the_engine_once_the_culprit_is_done():
    queue = LeaseQueue(lambda: None)
    culprit = join(queue, crashes=2, evidence=3)
    others = {join(queue, crashes=2) for _ in range(3)}
    queue.release_suspects()
    queue.open(SimpleNamespace(instance=FakeInstance(4)))
    assert queue.held == {culprit}
    queue.leave(culprit)
    assert queue.held == others


async def test_draining_serves_or_refuses_only_those_who_came_before():
    queue = open_queue(1)
    running, before, also_before = (join(queue) for _ in range(3))
    queue.drain()
    after = join(queue)
    queue.leave(running)
    queue.refuse(error := HostlerError("internal", "no"))
    assert (queue.held, also_before.error, queue.may_be_served()) == ({before}, error, False)
    queue.leave(before)
    assert (queue.held, queue.waiting) == (set(), [after])


async def test_a_process_that_is_out_of_service_gets_no_more():
    queue = open_queue(2)
    first = join(queue)
    first.model.instance.out_of_service.set()
    join(queue)
    assert queue.held == {first}


# Eviction.


class Machine:
    """A GPU of 100, of which other programs hold 20. Models take theirs once they have loaded."""

    def __init__(self):
        self.tenants = []

    def __call__(self, epoch, fresh):
        used = 20 + sum(each.vram for each in self.tenants if each.is_settled)
        gpu = Gpu(name="", kind="cuda", total_bytes=100, free_bytes=100 - used)
        return Hardware(threads=1, total_ram_bytes=100, free_ram_bytes=100, gpus=(gpu,))


class Tenant:
    def __init__(self, room, name, vram, **facts):
        self.room, self.name, self.vram, self.facts = room, name, vram, facts
        self.is_settled, self.asked_to_stop = False, anyio.Event()
        room.machine.tenants.append(self)

    def as_resident(self, footprint):
        return Resident(self.name, footprint, leaving=self.asked_to_stop.is_set(), **self.facts)

    def private_memory(self):
        return 0

    def prompt_cache_memory(self):
        return 0

    def allow_prompt_cache(self, ram_bytes):
        self.prompt_cache = ram_bytes

    def request_stop(self, reason, rivals):
        self.asked_to_stop.set()

    async def load(self, *, settle=True, force=False):
        await self.room.reserve(self, Footprint(vram=(self.vram,)), force=force)
        self.is_settled = settle
        return self

    def stop(self):
        self.is_settled = False
        self.room.release(self)


def make_room(max_loaded=0):
    room = MemoryManager(machine := Machine(), max_loaded)
    room.machine = machine
    return room


async def test_the_least_recently_used_is_evicted_and_waited_for():
    room = make_room()
    recent = await Tenant(room, "recent", 30, last_used=2).load()
    old = await Tenant(room, "old", 30, last_used=1).load()
    newcomer = asyncio.create_task(Tenant(room, "new", 30).load())
    await old.asked_to_stop.wait()
    assert not newcomer.done()
    old.stop()
    await newcomer
    assert not recent.asked_to_stop.is_set()


async def test_the_ram_that_a_model_has_grown_by_is_not_free():
    room = make_room()
    grown = Tenant(room, "grown", 0)
    await room.reserve(grown, Footprint(ram=30))
    room.track_growth(grown)
    await room.reserve(Tenant(room, "pinned", 0, pinned=True), Footprint(ram=30))
    grown.private_memory = lambda: 20
    newcomer = asyncio.create_task(room.reserve(Tenant(room, "new", 0), Footprint(ram=30)))
    with anyio.fail_after(60):
        await grown.asked_to_stop.wait()
    grown.stop()
    await newcomer


async def test_vram_that_a_loading_model_has_yet_to_take_is_not_free():
    room = make_room()
    loading = await Tenant(room, "loading", 45).load(settle=False)
    assert (await room.available()).gpus[0].free_bytes == 80
    second = asyncio.create_task(Tenant(room, "second", 45).load())
    await loading.asked_to_stop.wait()
    loading.stop()
    await second


async def test_a_small_model_does_not_overtake_one_that_waits():
    room = make_room()
    resident = await Tenant(room, "resident", 50).load()
    order = []

    async def load(name, vram):
        order.append((await Tenant(room, name, vram).load()).name)

    large = asyncio.create_task(load("large", 60))
    await resident.asked_to_stop.wait()
    small = asyncio.create_task(load("small", 5))
    await anyio.wait_all_tasks_blocked()
    resident.stop()
    await asyncio.gather(large, small)
    assert order == ["large", "small"]


@pytest.mark.parametrize("settled", [True, False])
async def test_a_pinned_model_stays_and_keeps_its_memory(settled):
    room = make_room()
    pinned = await Tenant(room, "fixture", 50, pinned=True).load(settle=settled)
    assert (await room.available()).gpus[0].free_bytes == 30
    with pytest.raises(HostlerError, match="pinned ones: fixture"):
        await Tenant(room, "other", 50).load()
    await Tenant(room, "unchecked", 50).load(force=True)
    assert not pinned.asked_to_stop.is_set()


# The runner.


class FakeLoader:
    """Reserves memory as a real one does, and then has a process at once."""

    def __init__(self, entry, services, output, reserve):
        self.entry, self._reserve, self.instance = entry, reserve, None
        self.report, self.progress = pb.LoadReport(), backend_pb2.LoadProgress()
        self.prompt_cache = PromptCacheBudget()

    async def run(self, facts, disabled, last_good, longer):
        await self._reserve(Footprint())
        self.instance = FakeInstance(concurrency=1)
        return LoadedModel(
            entry=self.entry,
            facts=facts,
            instance=self.instance,
            choice=("fake", 0),
            attempt=Attempt(context_size=1),
            fallback_from="",
            own_task=None,
        )


@pytest.fixture
async def runners(monkeypatch, tmp_path):
    """Makes runners that share room for one model, with queues of two."""
    monkeypatch.setattr(runner_module, "Loader", FakeLoader)
    entries = {}

    async def look_up(name):
        return entries[name]

    async def facts(entry):
        if entry.error:
            raise HostlerError("model_invalid", entry.error)
        return SimpleNamespace(path=tmp_path)

    services = SimpleNamespace(
        settings=SupervisorSettings(max_queue=2, cache=tmp_path),
        metrics=Metrics(),
        memory=make_room(max_loaded=1),
        inspector=SimpleNamespace(facts=facts),
        catalog=SimpleNamespace(look_up=look_up),
    )

    def make(name, **fields):
        entries[name] = Entry(name, Path(name), "file", **fields)
        runner = Runner(entries[name], services)
        group.start_soon(runner.run)
        return runner

    async with anyio.create_task_group() as group:
        yield make
        group.cancel_scope.cancel()


class Request:
    """Holds a lease from when it is granted until `finish`."""

    def __init__(self, runner, ticket=None):
        self.lease, self._finished = Lease(ticket or Ticket()), anyio.Event()
        self._task = asyncio.create_task(self._hold(runner))

    async def _hold(self, runner):
        async with runner.lease(self.lease):
            await self._finished.wait()

    async def granted(self):
        await self.lease.settled.wait()
        return self.lease.model

    async def finish(self):
        self._finished.set()
        await self._task


async def test_a_full_queue_refuses_new_requests_but_not_the_parts_of_one(runners):
    runner, ticket = runners("a"), Ticket()
    await (running := Request(runner)).granted()
    waiting = [Request(runner), *(Request(runner, ticket) for _ in range(5))]
    with pytest.raises(HostlerError, match="has 2 requests waiting"):
        await Request(runner).finish()
    await asyncio.gather(*(request.finish() for request in (running, *waiting)))


async def test_an_evicted_model_first_serves_those_who_waited_and_comes_back_for_the_rest(runners):
    a, b = runners("a"), runners("b")
    first_load = await (running := Request(a)).granted()
    waited, for_b = Request(a), Request(b)
    while a.state != pb.MODEL_STATE_DRAINING:
        await anyio.wait_all_tasks_blocked()
    late = Request(a)

    await running.finish()
    assert await waited.granted() is first_load
    await waited.finish()
    await for_b.granted()
    assert first_load.instance.stopped.is_set()
    assert late.lease.model is None
    await for_b.finish()
    assert await late.granted() is not first_load
    await late.finish()


async def test_only_a_change_that_needs_a_new_process_brings_one(runners):
    async def load_for(config):
        runner.update(replace(runner.entry, config=config))
        load = await (request := Request(runner)).granted()
        await request.finish()
        return load

    runner = runners("a")
    first = await load_for(ModelConfig())
    assert await load_for(ModelConfig(sampling={"top_k": 1})) is first
    assert await load_for(ModelConfig(load=LoadSettings(threads=1))) is not first


async def test_a_crash_is_charged_to_those_who_held_a_lease(runners):
    runner = runners("a")
    load = await (running := Request(runner)).granted()
    waiting = Request(runner)
    load.instance.out_of_service.set()
    await load.ended.wait()
    await running.finish()
    assert await waiting.granted() is not load
    assert (running.lease.suspect.crashes, waiting.lease.suspect.crashes) == (1, 0)
    await waiting.finish()


async def test_a_failed_load_gives_each_who_waited_its_own_error(runners):
    runner, errors = runners("a", error="broken"), []
    for request in [Request(runner), Request(runner)]:
        with pytest.raises(HostlerError, match="broken") as caught:
            await request.finish()
        errors.append(caught.value)
    assert errors[0] is not errors[1]
    await anyio.wait_all_tasks_blocked()
    assert runner.status().state == pb.MODEL_STATE_FAILED
