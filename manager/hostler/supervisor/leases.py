"""The line of requests for one model. A lease is the right to use its process, which stays until it ends."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from hostler.supervisor.loading import Load
from hostler_sdk import HostlerError

_tickets = itertools.count(1)


def next_ticket() -> int:
    return next(_tickets)


@dataclass(eq=False)
class Lease:
    ticket: int  # a retry keeps its ticket, and so its place
    takes_place: bool = True  # False for calls that do not occupy the engine
    alone: bool = False
    load: Load | None = None  # set when granted
    error: HostlerError | None = None
    settled: asyncio.Event = field(default_factory=asyncio.Event)


class LeaseQueue:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.held: set[Lease] = set()
        self.waiting: deque[Lease] = deque()
        self._on_change = on_change
        self._load: Load | None = None
        self._last_ticket: int | None = None
        self._places_taken = 0
        self._held_alone = False

    def join(self, lease: Lease) -> None:
        position = len(self.waiting)
        while position and _order(self.waiting[position - 1]) > _order(lease):
            position -= 1
        self.waiting.insert(position, lease)
        self._grant()

    def leave(self, lease: Lease) -> None:
        """Synchronous, so that no cancellation can skip it."""
        if lease in self.held:
            self.held.remove(lease)
            self._places_taken -= lease.takes_place
            self._held_alone &= not lease.alone
        elif not lease.settled.is_set():
            self.waiting.remove(lease)
        self._grant()

    def open(self, load: Load) -> None:
        self._load = load
        self._grant()

    def drain(self) -> None:
        """Grant nothing to those who come from now on. Those who came before are still served."""
        self._last_ticket = self._last_ticket or next_ticket()

    def close(self) -> None:
        self._load = self._last_ticket = None

    def may_be_served(self) -> bool:
        return self._next() is not None

    def refuse(self, error: HostlerError) -> None:
        while lease := self._next():
            self.waiting.remove(lease)
            lease.error = error
            lease.settled.set()

    def _next(self) -> Lease | None:
        return next(
            (each for each in self.waiting if each.ticket <= (self._last_ticket or each.ticket)),
            None,
        )

    def _grant(self) -> None:
        instance = self._load and self._load.instance
        while instance and not instance.suspect.is_set() and (lease := self._next()):
            places = 1 if lease.alone or self._held_alone else max(1, instance.loaded.concurrency)
            if lease.takes_place and self._places_taken >= places:
                break
            self.waiting.remove(lease)
            self.held.add(lease)
            self._places_taken += lease.takes_place
            self._held_alone |= lease.alone
            lease.load = self._load
            lease.settled.set()
        self._on_change()


def _order(lease: Lease) -> tuple[bool, int]:
    return lease.takes_place, lease.ticket
