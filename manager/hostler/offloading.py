"""Keeps work on large requests off the event loop, which must go on answering everyone else."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

# Up to this size, any input is dealt with in a few milliseconds.
LARGE_BYTES = 32 * 2**10
T = TypeVar("T")

# One thread: more would only compete with the loop for the GIL, and each would hold its copies.
_thread = ThreadPoolExecutor(1, "large requests")


async def off_the_loop(work: Callable[[], T]) -> T:
    return await asyncio.wrap_future(_thread.submit(work))


async def off_the_loop_if_large(size: int, work: Callable[[], T]) -> T:
    return await off_the_loop(work) if size > LARGE_BYTES else work()
