"""Shares memory and the --max-loaded places among models, first come first served."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import anyio

from hostler.planning.eviction import Footprint, Resident, choose_victims
from hostler_sdk import Hardware, HostlerError


class Tenant(Protocol):
    def as_resident(self, footprint: Footprint) -> Resident: ...
    def private_memory(self) -> int: ...
    def request_stop(self, reason: str) -> None: ...


class Room:
    def __init__(self, probe: Callable[[], Hardware], max_loaded: int) -> None:
        self._probe = probe
        self._max_loaded = max_loaded
        self._tenants: dict[Tenant, Footprint] = {}
        self._line = anyio.Lock()
        self._changed = anyio.Event()

    async def available(self) -> Hardware:
        """The hardware as a new model could have it, with all unpinned models gone."""
        hardware = await anyio.to_thread.run_sync(self._probe)
        residents = self._residents()
        pinned = [each.footprint for each in residents.values() if each.pinned]
        ram = hardware.free_ram_bytes + sum(tenant.private_memory() for tenant in residents)
        ram = min(ram, hardware.total_ram_bytes) - sum(each.ram for each in pinned)
        # How a model spreads over GPUs is not known, so what it would free is shared out evenly.
        vram = sum(each.footprint.vram for each in residents.values() if not each.pinned)
        share = vram // max(1, len(hardware.gpus))
        gpus = tuple(
            replace(gpu, free_bytes=min(gpu.total_bytes, gpu.free_bytes + share))
            for gpu in hardware.gpus
        )
        return replace(hardware, free_ram_bytes=max(0, ram), gpus=gpus)

    async def reserve(self, tenant: Tenant, need: Footprint) -> None:
        """Wait until `need` fits, asking other models to leave. Later callers wait behind this one."""
        self.release(tenant)
        async with self._line:
            hardware = await self.available()
            pinned = [each.footprint for each in self._residents().values() if each.pinned]
            free = Footprint(hardware.free_ram_bytes, sum(gpu.free_bytes for gpu in hardware.gpus))
            # The planner has accepted this need, or was told not to check it: at worst all others leave.
            capacity = Footprint(
                max(free.ram, need.ram) + sum(each.ram for each in pinned),
                max(free.vram, need.vram) + sum(each.vram for each in pinned),
            )
            while victims := self._victims(need, capacity):
                changed = self._changed
                for victim in victims:
                    victim.request_stop(f"to make room for {tenant.as_resident(need).name}")
                await changed.wait()
            self._tenants[tenant] = need

    def _residents(self) -> dict[Tenant, Resident]:
        return {
            tenant: tenant.as_resident(footprint) for tenant, footprint in self._tenants.items()
        }

    def _victims(self, need: Footprint, capacity: Footprint) -> list[Tenant]:
        residents = self._residents()
        victims = choose_victims(list(residents.values()), need, capacity, self._max_loaded)
        if victims is None:
            pinned = ", ".join(each.name for each in residents.values() if each.pinned)
            raise HostlerError(
                "model_load_failed",
                f"There is no room for another model beside the pinned ones: {pinned}. "
                "Unload or unpin one, or raise --max-loaded.",
            )
        return [tenant for tenant, resident in residents.items() if resident in victims]

    def release(self, tenant: Tenant) -> None:
        if self._tenants.pop(tenant, None) is not None:
            self._changed.set()
            self._changed = anyio.Event()
