"""The KV cache: for every slot, room for the longest context, which takes memory only when used."""

import math
import mmap
import sys

import numpy as np
from numpy.typing import NDArray

from hostler_sdk import LoadError

_NORESERVE = 0x4000 if sys.platform == "linux" else 0  # MAP_NORESERVE, which Python 3.11 lacks


class Pool:
    """Pages stay with a slot when its tokens go, since fresh ones are slow to touch."""

    def __init__(self, caches: int, slots: int, heads: int, limit: int, head_size: int) -> None:
        """`caches` counts the keys and the values of all layers."""
        self._cell_bytes = 4 * head_size
        # Whole pages for each head, so that a slot's can be given back alone.
        unit = mmap.PAGESIZE // math.gcd(mmap.PAGESIZE, self._cell_bytes)
        self.positions = math.ceil(limit / unit) * unit
        shape = caches, slots, heads, self.positions, head_size
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NORESERVE
        size = 4 * math.prod(shape)
        try:
            self._memory = mmap.mmap(-1, size, flags=flags)
        except OSError:
            message = f"{size / 2**30:.1f} GiB of address space was refused. Check ulimit -v"
            raise LoadError(message) from None
        if hasattr(mmap, "MADV_NOHUGEPAGE"):  # or each head's first token would take 2 MiB
            self._memory.madvise(mmap.MADV_NOHUGEPAGE)
        self.cells: NDArray[np.float32] = np.frombuffer(self._memory, np.float32).reshape(shape)
        self.bytes_per_token = caches * heads * self._cell_bytes
        self.lengths = [0] * slots
        self._touched = [0] * slots

    def claim(self, lengths: dict[int, int], size: int) -> bool:
        """Let these slots have these lengths, unless all together would then pass `size`."""
        wanted = [lengths.get(slot, length) for slot, length in enumerate(self.lengths)]
        if sum(wanted) > size:
            return False
        self.lengths = wanted
        self._touched = list(map(max, self._touched, wanted))
        while sum(self._touched) > size:
            self._release(max(range(len(wanted)), key=lambda n: self._touched[n] - wanted[n]))
        return True

    def _release(self, slot: int) -> None:
        """Give back the slot's pages past its length."""
        kept = math.ceil(self.lengths[slot] * self._cell_bytes / mmap.PAGESIZE) * mmap.PAGESIZE
        cache_bytes, slot_bytes, head_bytes, *_ = self.cells.strides
        for cache, head in np.ndindex(self.cells[:, slot].shape[:2]):
            start = cache * cache_bytes + slot * slot_bytes + head * head_bytes
            if kept < head_bytes:
                self._memory.madvise(mmap.MADV_DONTNEED, start + kept, head_bytes - kept)
        self._touched[slot] = self.lengths[slot]
