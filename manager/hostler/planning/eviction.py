"""Which loaded models must go to make room for another."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest


@dataclass(frozen=True)
class Footprint:
    ram: int = 0
    vram: tuple[int, ...] = ()  # on each GPU
    prompt_cache: int = 0  # more RAM that it could use, but does not need


@dataclass(frozen=True)
class Resident:
    name: str
    footprint: Footprint
    last_used: float = 0
    pinned: bool = False
    busy: bool = False
    leaving: bool = False


def together(footprints: Iterable[Footprint]) -> Footprint:
    footprints = list(footprints)
    by_gpu = zip_longest(*(each.vram for each in footprints), fillvalue=0)
    return Footprint(sum(each.ram for each in footprints), tuple(map(sum, by_gpu)))


def choose_victims(
    residents: Sequence[Resident], need: Footprint, capacity: Footprint, max_loaded: int
) -> list[Resident] | None:
    """The fewest, least recently used models to evict; None if pinned ones are in the way."""

    def fits_without(victims: list[Resident]) -> bool:
        staying = [each.footprint for each in residents if each not in victims]
        has_place = not max_loaded or len(staying) < max_loaded
        total = together([*staying, need])
        by_gpu = zip(need.vram, total.vram, capacity.vram, strict=False)
        has_vram = all(not needed or taken <= room for needed, taken, room in by_gpu)
        return has_place and total.ram <= capacity.ram and has_vram

    # Those that are leaving anyway go first, then idle ones, then busy ones.
    movable = (each for each in residents if each.leaving or not each.pinned)
    victims = sorted(movable, key=lambda each: (not each.leaving, each.busy, each.last_used))
    if not fits_without(victims):
        return None
    # Spare as many as possible, the most valuable first.
    for victim in reversed(victims.copy()):
        if fits_without([each for each in victims if each is not victim]):
            victims.remove(victim)
    return victims


def share_spare_ram(footprints: Sequence[Footprint], capacity: int) -> list[int]:
    """Each model's RAM for its prompt cache. Together they leave half of what no model needs."""
    spare = max(0, capacity - sum(each.ram for each in footprints)) // 2
    wanted = sum(each.prompt_cache for each in footprints)
    return [each.prompt_cache * min(spare, wanted) // max(1, wanted) for each in footprints]
