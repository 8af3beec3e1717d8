"""A machine that the user describes, to plan for cards that are not there."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from hostler.common.units import format_bytes, parse_size
from hostler.hardware.gpus import with_dedicated_memory
from hostler_sdk import Gpu, Hardware

_CARDS = re.compile(r"(?:(\d{1,2})\s*[x\N{MULTIPLICATION SIGN}*])?\s*(\d[^:]*?)(\s*:\s*shared)?")
_MOST_CARDS = 16  # that llama.cpp can use
_PLAUSIBLE_BYTES = range(2**28, 2**42)
_EXAMPLES = "Write each card's memory, as in 24GiB,12GiB or 4x24GiB or 96GiB:shared, or none."


def with_gpus(hardware: Hardware, text: str, users: Sequence[str]) -> Hardware:
    """In place of its own. `users` are the backends that are taken to reach them."""
    cards = [] if text.strip().lower() == "none" else list(_cards_in(text))
    if len(cards) > _MOST_CARDS:
        raise ValueError(f"that is {len(cards)} cards, and at most {_MOST_CARDS} can be used.")
    if len(cards) > 1 and any(card.shares_ram for card in cards):
        raise ValueError("a GPU that shares the RAM is used only where there is no other.")
    gpus = tuple(
        with_dedicated_memory(replace(card, listed_by=tuple(users)), hardware.total_ram_bytes)
        for card in cards
    )
    return replace(hardware, gpus=gpus, unlisted_gpus=())


def with_ram(hardware: Hardware, text: str) -> Hardware:
    size = _size_in(text)
    return replace(hardware, total_ram_bytes=size, free_ram_bytes=size)


def _cards_in(text: str) -> Iterator[Gpu]:
    for part in text.split(","):
        match = _CARDS.fullmatch(part.strip().lower())
        if match is None or int(match[1] or 1) == 0:
            raise ValueError(f"{part.strip()!r} is not a card. {_EXAMPLES}")
        size, is_shared = _size_in(match[2]), bool(match[3])
        card = Gpu(
            name=f"described GPU of {format_bytes(size)}",
            kind="vulkan" if is_shared else "cuda",
            total_bytes=size,
            free_bytes=size,
            shares_ram=is_shared,
        )
        yield from [card] * int(match[1] or 1)


def _size_in(text: str) -> int:
    # Memory is sold in powers of 1024, though its box says GB.
    size = parse_size(re.sub(r"(?i)([kmgt])b", r"\1iB", text))
    if size not in _PLAUSIBLE_BYTES:
        raise ValueError(f"{format_bytes(size)} is no likely size of memory. Write one like 24GiB.")
    return size
