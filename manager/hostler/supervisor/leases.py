"""One model's queue of requests. A lease is the right to use its process."""

from __future__ import annotations

import asyncio
import bisect
import enum
import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from hostler.planning.crashes import Suspect
from hostler_sdk import HostlerError

if TYPE_CHECKING:
    from hostler.supervisor.loading import Load

_TOKENIZER_PLACES = 4
_numbers = itertools.count(1)


class Lane(enum.Enum):
    """Each lane has places of its own, and a request waits only behind those in its lane."""

    ENGINE = enum.auto()  # as many places as the backend's concurrency
    TOKENIZER = enum.auto()  # quick calls, which should not wait for long answers to end
    NO_CALL = enum.auto()  # only waits for the model to be ready
    ALONE = enum.auto()  # suspects of a crash: one at a time, and with all other work held up


@dataclass(eq=False)
class Ticket:
    """A request's place in the order of arrival. All its parts and retries share it."""

    number: int = field(default_factory=_numbers.__next__)
    admitted: bool = False


@dataclass(eq=False)
class Lease:
    ticket: Ticket
    usual_lane: Lane = Lane.ENGINE
    suspect: Suspect = field(default_factory=Suspect)
    load: Load | None = None  # set when granted
    error: HostlerError | None = None  # set when refused
    settled: asyncio.Event = field(default_factory=asyncio.Event)

    def __post_init__(self) -> None:
        self.lane = Lane.ALONE if self.suspect.must_run_alone else self.usual_lane


class LeaseQueue:
    """Every method is synchronous, so no cancellation can leave it half changed."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.held: set[Lease] = set()
        self._on_change = on_change
        self._lines: dict[Lane, list[Lease]] = {lane: [] for lane in Lane}
        self._waiting_parts = Counter[Ticket]()
        self._places_taken = Counter[Lane]()
        self._load: Load | None = None
        self._last_ticket = math.inf  # while draining, later tickets wait for the next process

    @property
    def waiting(self) -> list[Lease]:
        return [lease for line in self._lines.values() for lease in line]

    @property
    def waiting_requests(self) -> int:
        """A request counts once, however many of its parts wait."""
        return len(self._waiting_parts)

    def join(self, lease: Lease) -> None:
        self._line_up(lease)
        self._grant()

    def leave(self, lease: Lease) -> None:
        if lease in self.held:
            self.held.remove(lease)
            self._places_taken[lease.lane] -= 1
        elif not lease.settled.is_set():
            self._step_out(lease)
        self._grant()

    def open(self, load: Load) -> None:
        self._load = load
        self._grant()

    def drain(self) -> None:
        """Grant nothing to those who come from now on. Those who came before are still served."""
        self._last_ticket = min(self._last_ticket, next(_numbers))

    def close(self) -> None:
        self._load, self._last_ticket = None, math.inf

    def may_be_served(self) -> bool:
        return any(self._first_in(lane) for lane in Lane)

    def refuse(self, error: HostlerError) -> None:
        for lane in Lane:
            while lease := self._first_in(lane):
                self._step_out(lease)
                lease.error = error
                lease.settled.set()

    def release_suspects(self) -> None:
        """The culprit is found or gone, so those who wait to run alone may share the engine."""
        for lease in self._lines[Lane.ALONE].copy():
            if not lease.suspect.evidence:
                self._step_out(lease)
                lease.lane = lease.usual_lane
                self._line_up(lease)
        self._grant()

    def _line_up(self, lease: Lease) -> None:
        bisect.insort(self._lines[lease.lane], lease, key=_order)
        self._waiting_parts[lease.ticket] += 1

    def _step_out(self, lease: Lease) -> None:
        self._lines[lease.lane].remove(lease)
        self._waiting_parts[lease.ticket] -= 1
        if not self._waiting_parts[lease.ticket]:
            del self._waiting_parts[lease.ticket]

    def _first_in(self, lane: Lane) -> Lease | None:
        for lease in self._lines[lane]:
            if lease.ticket.number <= self._last_ticket:
                return lease
        return None

    def _grant(self) -> None:
        instance = self._load.instance if self._load else None
        if instance is not None and not instance.out_of_service.is_set():
            taken = self._places_taken
            self._fill(Lane.NO_CALL, math.inf)
            if not taken[Lane.ALONE] and not self._first_in(Lane.ALONE):
                self._fill(Lane.ENGINE, max(1, instance.loaded.concurrency))
                self._fill(Lane.TOKENIZER, _TOKENIZER_PLACES)
            elif not taken[Lane.ENGINE] and not taken[Lane.TOKENIZER]:
                self._fill(Lane.ALONE, 1)
        self._on_change()

    def _fill(self, lane: Lane, places: float) -> None:
        while self._places_taken[lane] < places and (lease := self._first_in(lane)):
            self._step_out(lease)
            self.held.add(lease)
            self._places_taken[lane] += 1
            lease.load = self._load
            lease.settled.set()


def _order(lease: Lease) -> tuple[int, int]:
    if lease.lane is not Lane.ALONE:
        return 0, lease.ticket.number
    # The likeliest culprit goes first: the one with most against it, and then the newest, since
    # the older ones had been running without harm.
    return -lease.suspect.evidence, -lease.ticket.number
