"""What one model remembers of its crashes, and what follows from them."""

import contextlib
import math
import time
from collections.abc import Callable

import anyio
import structlog
from google.protobuf.message import Message

from hostler.planning.crashes import Crash, CrashRecord, Suspect
from hostler.planning.diagnosis import gpu_ran_out, remedy_for
from hostler.supervisor.calls import ConnectionLostError
from hostler.supervisor.instance import Instance
from hostler.supervisor.leases import Lane, Lease, LeaseQueue
from hostler.supervisor.loading import Choice, Load, note_ending
from hostler_sdk import HostlerError
from hostler_sdk.v1 import backend_pb2
from hostler_sdk.v1 import manager_pb2 as pb

# Given what a backend has declared: a method, and a harmless request for it.
SampleFinder = Callable[[backend_pb2.Loaded], tuple[str, Message] | None]
_QUARANTINE_SECONDS = 600
_QUARANTINED_REQUESTS = 256

log = structlog.get_logger()


class Quarantine:
    """Requests that crashed the backend. Clients send a failed request again, often unasked."""

    def __init__(self) -> None:
        self._requests: dict[bytes, tuple[float, str]] = {}  # until when, and why; oldest first

    def __bool__(self) -> bool:
        now = time.monotonic()
        return any(until > now for until, _ in self._requests.values())

    def add(self, digest: bytes, message: str) -> None:
        self._requests[digest] = time.monotonic() + _QUARANTINE_SECONDS, message
        if len(self._requests) > _QUARANTINED_REQUESTS:
            del self._requests[next(iter(self._requests))]

    def error_for(self, digest: bytes) -> HostlerError | None:
        until, message = self._requests.get(digest, (0, ""))
        if (seconds := until - time.monotonic()) <= 0:
            return None
        refusal = (
            f"The same request crashed the backend, so it is refused for {math.ceil(seconds)} s "
            "more. Change it, or run hostler load to let it try again."
        )
        return HostlerError("backend_failed", f"{refusal} {message}")

    def clear(self) -> None:
        self._requests.clear()


class Recovery:
    def __init__(self, model: str, leases: LeaseQueue, find_sample: SampleFinder) -> None:
        self.crashes = CrashRecord()
        self.quarantine = Quarantine()
        self.deposed: dict[Choice, pb.AttemptRecord] = {}  # they loaded, but kept crashing
        self.last_crash: pb.AttemptRecord | None = None
        self.last_crash_time = 0.0
        self._leases = leases
        self._find_sample = find_sample
        self._in_self_test = False
        self._log = log.bind(model=model)

    async def self_test(self, load: Load, instance: Instance) -> None:
        """Before a request is blamed for crashes in a row, see whether the backend works at all.

        If the process dies of the test, this never returns: the caller's watch reports that.
        """
        someone_is_suspected = any(lease.suspect.crashes for lease in self._leases.waiting)
        is_last_resort = load.choice in self.deposed  # so a failure would change nothing
        if self.crashes.in_a_row < 2 or not someone_is_suspected or is_last_resort:
            return
        if (sample := self._find_sample(instance.loaded)) is None:
            return
        method, request = sample
        self._in_self_test = True
        try:
            with contextlib.suppress(HostlerError):  # a refusal also shows that it lives
                message = request.SerializeToString()
                await instance.call(method, Lane.ENGINE, message, "self-test", lambda _: False)
        except ConnectionLostError:
            await anyio.sleep_forever()
        self._in_self_test = False
        self.crashes.note_passed_self_test()

    def note_crash(self, load: Load, instance: Instance, uptime: float) -> None:
        running = [lease for lease in self._leases.held if lease.lane is not Lane.NO_CALL]
        crash = Crash(
            suspects=[lease.suspect for lease in running],
            by_fault=instance.failed_by_fault,
            uptime=uptime,
            had_answered=instance.answered,
            after_abandonment=instance.had_abandoned_call,
            in_self_test=self._in_self_test,
            gpu_ran_out=instance.failed_by_fault and gpu_ran_out(instance.child.tail),
        )
        self._in_self_test = False
        self.crashes.note_crash(crash)
        self.last_crash = _record_of(instance, instance.failure, uptime)
        self.last_crash_time = time.time()
        self._log.warning(
            "backend died",
            backend=instance.backend,
            reason=instance.failure,
            restart_in=self.crashes.backoff,
        )
        if crash.by_fault and len(running) == 1:
            self._leases.release_suspects()
        if load.choice not in self.deposed and self.crashes.take_verdict():
            self._depose(load, instance, uptime)
            for lease in (*running, *self._leases.waiting):
                lease.suspect.forgive()

    def note_served(self, lease: Lease) -> None:
        lease.suspect.was_served = True
        self.crashes.has_served |= lease.usual_lane is Lane.ENGINE

    def note_departure(self, suspect: Suspect) -> None:
        """Its client has left. It may have been the culprit, whom no crash will now show."""
        if suspect.must_run_alone:
            self._leases.release_suspects()

    def note_clean_stop(self) -> None:
        self.crashes.start_afresh()
        self.deposed.clear()

    def _depose(self, load: Load, instance: Instance, uptime: float) -> None:
        reason = f"it kept crashing, the last time: {instance.failure}"
        self.deposed[load.choice] = _record_of(instance, reason, uptime)
        self.quarantine.clear()  # the next backend may well serve them
        self._log.warning(
            "backend keeps crashing and gives way to the next attempt", backend=instance.backend
        )


def _record_of(instance: Instance, reason: str, uptime: float) -> pb.AttemptRecord:
    record = pb.AttemptRecord(
        backend=instance.backend, outcome=pb.OUTCOME_FAILED, reason=reason, seconds=uptime
    )
    note_ending(record, instance)
    record.remedy = remedy_for(instance.backend, f"{reason}\n{record.stderr_tail}")
    return record
