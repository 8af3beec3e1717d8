"""An answer on its way from a backend to a front, through any crashes.

A task of the supervisor reads the backend, so a slow or vanishing client never holds a lease.
"""

from collections.abc import Awaitable, Callable, Sequence
from typing import Self, TypeVar
from urllib.parse import quote

import anyio

from hostler.reports import fallback_summary
from hostler.supervisor.fitting import fit
from hostler.supervisor.instance import ConnectionLostError, Instance
from hostler.supervisor.leases import Lease, next_ticket
from hostler.supervisor.loading import Load
from hostler.supervisor.runner import Runner
from hostler_sdk import HostlerError
from hostler_sdk._chunks import merge_chunk
from hostler_sdk.v1 import backend_pb2 as pb

_RETRIES = 2
T = TypeVar("T")


class Origin:
    """Which backend served a request, and which failed before it."""

    backend = ""
    fallback_from = ""

    def note(self, load: Load, instance: Instance) -> None:
        self.backend, self.fallback_from = instance.backend, fallback_summary(load.report)

    def headers(self) -> dict[str, str]:
        values = {"X-Hostler-Backend": self.backend, "X-Hostler-Fallback-From": self.fallback_from}
        return {key: quote(value, safe=", ") for key, value in values.items() if value}


async def with_retries(
    runner: Runner, work: Callable[[Load, Instance], Awaitable[T]], *, takes_place: bool = True
) -> T:
    """Do `work` under a lease, and again on the replacement if the process dies meanwhile."""
    ticket = next_ticket()
    for retry in range(_RETRIES + 1):
        # The last try runs alone, so that a request that kills backends cannot take others' last tries with it.
        lease = Lease(ticket, takes_place=takes_place, alone=takes_place and retry == _RETRIES)
        try:
            async with runner.lease(lease, is_retry=retry > 0) as load:
                assert load.instance is not None
                instance = load.instance
                return await work(load, instance)
        except ConnectionLostError:
            continue
        except HostlerError as error:
            if retry and error.code in ("model_load_failed", "model_invalid"):
                message = f"The backend died while serving this request, and did not come back. {error.message}"
                raise HostlerError("backend_failed", message, report=error.report) from None
            raise
    raise await _death(runner, instance, f"{_RETRIES + 1} times while serving this request")


async def _death(runner: Runner, instance: Instance, when: str) -> HostlerError:
    await instance.stopped.wait()
    last_words = "".join(f" Its last output: {line[:300]}" for line in instance.child.tail.splitlines()[-1:])
    return HostlerError(
        "backend_failed",
        f"The {instance.backend} backend died {when} ({instance.failure or 'it was stopped'}).{last_words}\n"
        f"Full output: hostler logs {runner.entry.name}",
    )


class Answer(Origin):
    """Iterate for the chunks of all its choices. Unread ones merge, so the context bounds its size."""

    def __init__(self, runner: Runner, requests: Sequence[pb.GenerateRequest]) -> None:
        wanted = [(request, number) for request in requests for number in range(request.n or 1)]
        self._choices = [_Choice(self, runner, index, *each) for index, each in enumerate(wanted)]
        self._unfinished = len(wanted)
        self._scope = anyio.CancelScope()
        self._news = anyio.Event()
        self._unread: dict[int, pb.GenerateChunk] = {}
        self._error: HostlerError | None = None
        self._ended = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> pb.GenerateChunk:
        while not self._unread:
            if self._error is not None:
                raise self._error
            if self._ended:
                raise StopAsyncIteration
            self._news = anyio.Event()
            await self._news.wait()
        return self._unread.pop(next(iter(self._unread)))

    def deliver(self, chunk: pb.GenerateChunk) -> None:
        if (unread := self._unread.setdefault(chunk.index, chunk)) is not chunk:
            merge_chunk(unread, chunk)
        self._unfinished -= chunk.HasField("finish")
        self._ended |= not self._unfinished
        self._news.set()

    def end(self, error: HostlerError | None = None) -> None:
        """Stop the work. Synchronous, because aiohttp's cancellation pierces shields."""
        if not self._ended:
            self._ended, self._error = True, error
            self._scope.cancel()
            self._news.set()

    async def pump(self) -> None:
        with self._scope:
            if len(self._choices) == 1:  # the usual case, spared a task and its group
                await self._choices[0].run()
                return
            async with anyio.create_task_group() as choices:
                for choice in self._choices:
                    choices.start_soon(choice.run)


class _Choice:
    def __init__(self, answer: Answer, runner: Runner, index: int, request: pb.GenerateRequest, number: int) -> None:
        self._answer = answer
        self._runner = runner
        self._index = index
        self._request = request
        self._number = number
        self._arrived = anyio.current_time()
        self._queue_seconds = 0.0
        self._delivered = False
        self._tokens: list[int] = []
        self._previous: tuple[Load, Instance, pb.GenerateRequest] | None = None

    async def run(self) -> None:
        try:
            await with_retries(self._runner, self._generate)
        except HostlerError as error:
            self._answer.end(error)

    async def _generate(self, load: Load, instance: Instance) -> None:
        if self._delivered and self._previous is not None:
            earlier_load, earlier, request = self._previous
            same_weights = earlier.backend == instance.backend and load.entry.needs_same_process(earlier_load.entry)
            if not same_weights or pb.CAPABILITY_RESUME not in instance.loaded.capabilities:
                why = "it cannot resume one" if same_weights else "its replacement has other weights"
                raise await _death(self._runner, earlier, f"in mid-answer, and {why}")
            if instance.loaded.context_size < earlier.loaded.context_size:
                raise await _death(self._runner, earlier, "in mid-answer, and its replacement has a smaller context")
        else:
            self._queue_seconds = anyio.current_time() - self._arrived
            self._tokens.clear()
            request = fit(self._request, self._runner.entry.config, instance, self._number)
        self._previous = load, instance, request
        self._answer.note(load, instance)
        await instance.generate(pb.BackendGenerateRequest(request=request, resume_tokens=self._tokens), self._deliver)

    def _deliver(self, wrapped: pb.BackendGenerateChunk) -> None:
        self._tokens += wrapped.tokens
        chunk = wrapped.chunk
        if not chunk.ListFields():
            return
        if chunk.HasField("finish"):
            chunk.finish.timings.queue_seconds = self._queue_seconds
        chunk.index, self._delivered = self._index, True
        self._answer.deliver(chunk)
