"""Shares memory and the --max-loaded places among models, first come first served."""

import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable, Iterable
from dataclasses import replace
from itertools import chain, repeat, zip_longest
from typing import Protocol

import anyio

from hostler.planning.eviction import Footprint, Resident, choose_victims, share_spare_ram, together
from hostler.planning.fairness import Rivals
from hostler_sdk import Gpu, Hardware, HostlerError


class Model(Protocol):
    """What this needs of a runner."""

    @property
    def is_settled(self) -> bool:
        """Whether its process holds what it reserved, and is neither starting nor ending."""

    @property
    def waiting_by_key(self) -> Counter[str]: ...
    def as_resident(self, footprint: Footprint) -> Resident: ...
    def private_memory(self) -> int: ...
    def prompt_cache_memory(self) -> int: ...
    def allow_prompt_cache(self, ram_bytes: int) -> None: ...
    def request_stop(self, reason: str, rivals: Rivals = Counter) -> None: ...


class MemoryManager:
    def __init__(self, probe: Callable[[Hashable, bool], Hardware], max_loaded: int) -> None:
        """`probe` is as `EngineQueries.hardware`."""
        self._probe = probe
        self._max_loaded = max_loaded
        self._reserved: dict[Model, Footprint] = {}
        self._memory_at_load: dict[Model, int] = {}  # of those whose context can grow
        self._gpus: tuple[Gpu, ...] = ()  # as they would be with no model, when last measured
        self._ram = 0  # likewise
        self._line = anyio.Lock()
        self._in_line: set[Model] = set()
        self._changed = anyio.Event()

    async def available(self, *, fresh: bool = True) -> Hardware:
        """The hardware as a new model could have it, with all unpinned models gone."""
        capacity, pinned = await self._capacity(fresh), self._pinned()
        return replace(
            capacity,
            free_ram_bytes=max(0, capacity.free_ram_bytes - pinned.ram),
            gpus=_with_more_free(capacity.gpus, (-each for each in pinned.vram)),
        )

    async def reserve(self, model: Model, need: Footprint, *, force: bool = False) -> None:
        """Wait until `need` fits, evicting other models. Later callers wait behind this one.

        With `force` it loads even beside pinned models that leave it too little memory.
        Prompt caches shrink to make room, and never cause an eviction.
        """
        self.release(model)
        async with self._turn_of(model):
            hardware = await self._capacity()
            # The planner has accepted this need, so at worst it fits with no other model.
            least = together([need, self._pinned()]) if force else need
            free_vram = (gpu.free_bytes for gpu in hardware.gpus)
            capacity = Footprint(
                max(hardware.free_ram_bytes, least.ram),
                tuple(map(max, zip_longest(free_vram, least.vram, fillvalue=0))),
            )
            while victims := self._victims(need, capacity):
                reason = f"to make room for {model.as_resident(need).name}"
                for victim in victims:
                    victim.request_stop(reason, self._requests_in_line)
                await self._changed.wait()
            self._reserved[model] = need
            self._ram = hardware.free_ram_bytes
            self._share_spare_ram()

    @contextlib.asynccontextmanager
    async def _turn_of(self, model: Model) -> AsyncIterator[None]:
        self._in_line.add(model)
        try:
            async with self._line:
                yield
        finally:
            self._in_line.remove(model)

    def _requests_in_line(self) -> Counter[str]:
        return sum((model.waiting_by_key for model in self._in_line), Counter())

    def _share_spare_ram(self) -> None:
        shares = share_spare_ram(list(map(self._footprint, self._reserved)), self._ram)
        for model, share in zip(self._reserved, shares, strict=True):
            model.allow_prompt_cache(share)

    def track_growth(self, model: Model, kv_cache: int = 0) -> None:
        """Add to a loaded model's reservation whatever RAM it takes from now on.

        Reserving all that it might grow to would evict others for memory that is seldom used.
        Growth in VRAM needs no tracking: it shows as less capacity.
        An engine may put off allocating its `kv_cache`, which is reserved already.
        """
        self._memory_at_load[model] = model.private_memory() + kv_cache

    def release(self, model: Model) -> None:
        self._memory_at_load.pop(model, None)
        if self._reserved.pop(model, None) is not None:
            self._share_spare_ram()
            self._changed.set()
            self._changed = anyio.Event()

    async def _capacity(self, fresh: bool = True) -> Hardware:
        """What all models together may use: what is free, and what they hold already."""
        while True:
            # A model that came or went during the probe would be counted twice, or not at all.
            before = self._states()
            uses = ((self._reserved[each].vram, settled) for each, settled in before.items())
            epoch = tuple(use for use in uses if any(use[0]))
            hardware = await anyio.to_thread.run_sync(self._probe, epoch, fresh)
            if self._states() == before:
                break
        # A process's VRAM cannot be read, only estimated. One that is still loading holds an
        # unknown part of its estimate, so the last sound measurement stands until it has settled.
        on_gpus = {model: each for model, each in self._reserved.items() if any(each.vram)}
        if all(model.is_settled for model in on_gpus):
            self._gpus = _with_more_free(hardware.gpus, together(on_gpus.values()).vram)
        ram = hardware.free_ram_bytes + sum(model.private_memory() for model in self._reserved)
        return replace(hardware, free_ram_bytes=min(ram, hardware.total_ram_bytes), gpus=self._gpus)

    def _states(self) -> dict[Model, bool]:
        return {model: model.is_settled for model in self._reserved}

    def _residents(self) -> dict[Model, Resident]:
        return {model: model.as_resident(self._footprint(model)) for model in self._reserved}

    def _footprint(self, model: Model) -> Footprint:
        reserved = self._reserved[model]
        if model not in self._memory_at_load:
            return reserved
        needed = model.private_memory() - model.prompt_cache_memory()
        growth = max(0, needed - self._memory_at_load[model])
        return replace(reserved, ram=reserved.ram + growth)

    def _pinned(self) -> Footprint:
        return together(each.footprint for each in self._residents().values() if each.pinned)

    def _victims(self, need: Footprint, capacity: Footprint) -> list[Model]:
        residents = self._residents()
        victims = choose_victims(list(residents.values()), need, capacity, self._max_loaded)
        if victims is None:
            pinned = ", ".join(each.name for each in residents.values() if each.pinned)
            or_raise = ", or raise --max-loaded" if self._max_loaded else ""
            raise HostlerError(
                "model_load_failed",
                f"There is no room for another model beside the pinned ones: {pinned}. "
                f"Unload or unpin one{or_raise}.",
            )
        return [model for model, resident in residents.items() if resident in victims]


def _with_more_free(gpus: tuple[Gpu, ...], changes: Iterable[int]) -> tuple[Gpu, ...]:
    return tuple(
        replace(gpu, free_bytes=max(0, min(gpu.total_bytes, gpu.free_bytes + change)))
        for gpu, change in zip(gpus, chain(changes, repeat(0)), strict=False)
    )
