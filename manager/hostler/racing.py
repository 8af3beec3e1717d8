"""Waiting for whichever of several things happens first."""

from collections.abc import Awaitable, Callable
from typing import Any

import anyio
import anyio.lowlevel


async def first_of(*functions: Callable[[], Awaitable[Any]]) -> Any:
    """Run all, and return or raise what the first to end does."""
    outcomes: list[Any] = []

    async def run(function: Callable[[], Awaitable[Any]]) -> None:
        try:
            outcomes.append(await function())
        except Exception as error:
            outcomes.append(error)
        group.cancel_scope.cancel()

    async with anyio.create_task_group() as group:
        for function in functions:
            group.start_soon(run, function)
    if not outcomes:  # cancelled from outside
        await anyio.lowlevel.checkpoint()
    if isinstance(outcomes[0], Exception):
        raise outcomes[0]
    return outcomes[0]
