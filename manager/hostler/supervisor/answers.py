"""An answer on its way from a backend to a front, through any crashes.

A task of its own reads the backend, so a slow or vanishing client never holds a lease.
What runs for every request uses asyncio's tasks and events, which cost a fraction of anyio's.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Self, TypeVar

import anyio
import structlog

from hostler.backends.registry import describe_exception
from hostler.supervisor.fitting import fit
from hostler.supervisor.instance import ConnectionLostError, Instance
from hostler.supervisor.leases import Lease, next_ticket
from hostler.supervisor.loading import Load
from hostler.supervisor.runner import Runner
from hostler.supervisor.trace import Trace
from hostler_sdk import HostlerError
from hostler_sdk._shared.chunks import merge_chunk
from hostler_sdk.v1 import backend_pb2 as pb

_RETRIES = 2
T = TypeVar("T")

log = structlog.get_logger()


async def with_retries(
    runner: Runner,
    trace: Trace,
    work: Callable[[Load, Instance], Awaitable[T]],
    *,
    takes_place: bool = True,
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
                trace.backend, trace.fallback_from = instance.backend, load.fallback_from
                return await work(load, instance)
        except ConnectionLostError:
            log.warning(
                "request lost its backend", id=trace.id, model=trace.model, backend=trace.backend
            )
        except HostlerError as error:
            if retry and error.code in ("model_load_failed", "model_invalid"):
                message = f"The backend died while serving this request, and did not come back. {error.message}"
                raise HostlerError("backend_failed", message, report=error.report) from None
            raise
    raise await _death(runner, instance, f"{_RETRIES + 1} times while serving this request")


async def _death(runner: Runner, instance: Instance, when: str) -> HostlerError:
    await instance.stopped.wait()
    last_words = "".join(
        f" Its last output: {line[:300]}" for line in instance.child.tail.splitlines()[-1:]
    )
    return HostlerError(
        "backend_failed",
        f"The {instance.backend} backend died {when} ({instance.failure or 'it was stopped'}).{last_words}\n"
        f"Full output: hostler logs {runner.entry.name}",
    )


class Answer:
    """Iterate for the chunks of all its choices. Unread ones merge, so the context bounds its size."""

    def __init__(
        self, runner: Runner, trace: Trace, requests: Sequence[pb.GenerateRequest]
    ) -> None:
        self.trace = trace
        wanted = [(request, number) for request in requests for number in range(request.n or 1)]
        self._choices = [_Choice(self, runner, index, *each) for index, each in enumerate(wanted)]
        self._unfinished = len(wanted)
        self._scope = anyio.CancelScope()
        self._news = asyncio.Event()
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
            self._news.clear()
            await self._news.wait()
        return self._unread.pop(next(iter(self._unread)))

    def deliver(self, chunk: pb.GenerateChunk) -> None:
        if (unread := self._unread.setdefault(chunk.index, chunk)) is not chunk:
            merge_chunk(unread, chunk)
        self._unfinished -= chunk.HasField("finish")
        if not self._unfinished and not self._ended:
            self._ended, self.trace.outcome = True, "ok"
        self._news.set()

    def end(self, error: HostlerError | None = None) -> None:
        """Stop the work. Synchronous, because aiohttp's cancellation pierces shields."""
        if not self._ended:
            self._ended, self._error = True, error
            self.trace.outcome = error.code if error else "cancelled"
            self._scope.cancel()
            self._news.set()

    def start(self) -> None:
        """The caller must see to `end`."""
        self._task = asyncio.create_task(self._pump())

    async def _pump(self) -> None:
        try:
            await self._run_choices()
        except Exception as error:
            log.exception("unexpected error in a request", id=self.trace.id)
            self.end(HostlerError("internal", describe_exception(error)))

    async def _run_choices(self) -> None:
        if self._ended:
            return
        with self._scope:
            if len(self._choices) == 1:  # the usual case, spared a task and its group
                await self._choices[0].run()
                return
            async with anyio.create_task_group() as choices:
                for choice in self._choices:
                    choices.start_soon(choice.run)


class _Choice:
    def __init__(
        self, answer: Answer, runner: Runner, index: int, request: pb.GenerateRequest, number: int
    ) -> None:
        self._answer = answer
        self._runner = runner
        self._index = index
        self._request = request
        self._number = number
        self._arrived = time.monotonic()
        self._queue_seconds = 0.0
        self._delivered = False
        self._tokens: list[int] = []
        self._resumed_at = 0
        self._counted: dict[str, int] = {}
        self._previous: tuple[Load, Instance, pb.GenerateRequest] | None = None

    async def run(self) -> None:
        try:
            await with_retries(self._runner, self._answer.trace, self._generate)
        except HostlerError as error:
            self._answer.end(error)

    async def _generate(self, load: Load, instance: Instance) -> None:
        if self._delivered and self._previous is not None:
            earlier_load, earlier, request = self._previous
            same_weights = earlier.backend == instance.backend and load.entry.needs_same_process(
                earlier_load.entry
            )
            if not same_weights or pb.CAPABILITY_RESUME not in instance.loaded.capabilities:
                why = (
                    "it cannot resume one" if same_weights else "its replacement has other weights"
                )
                raise await _death(self._runner, earlier, f"in mid-answer, and {why}")
            if instance.loaded.context_size < earlier.loaded.context_size:
                raise await _death(
                    self._runner,
                    earlier,
                    "in mid-answer, and its replacement has a smaller context",
                )
        else:
            self._queue_seconds = time.monotonic() - self._arrived
            self._tokens.clear()
            request = fit(self._request, self._runner.entry.config, instance, self._number)
        self._previous, self._resumed_at = (load, instance, request), len(self._tokens)
        wrapped = pb.BackendGenerateRequest(request=request, resume_tokens=self._tokens)
        await instance.generate(wrapped, self._answer.trace.id, self._deliver)

    def _deliver(self, wrapped: pb.BackendGenerateChunk) -> None:
        self._tokens += wrapped.tokens
        chunk = wrapped.chunk
        if not chunk.ListFields():
            return
        if chunk.HasField("finish"):
            chunk.finish.timings.queue_seconds = self._queue_seconds
        first = not self._delivered
        chunk.index, self._delivered = self._index, True
        self._answer.deliver(chunk)
        asyncio.get_running_loop().call_soon(
            self._measure, chunk, first
        )  # once the front has had its turn

    def _measure(self, chunk: pb.GenerateChunk, first: bool) -> None:
        """Tokens count as they come, so that a long answer shows at once and an abandoned one at all."""
        meter, totals = self._runner.meter, {"completion_tokens": len(self._tokens)}
        if first:
            meter.first_token.observe(time.monotonic() - self._arrived)
            totals |= {
                "prompt_tokens": chunk.prompt.tokens,
                "cached_tokens": chunk.prompt.cached_tokens,
            }
        if chunk.HasField("finish"):
            usage = chunk.finish.usage
            totals |= {field: getattr(usage, field) for field in meter.tokens}
            meter.note_pace(
                usage.completion_tokens - self._resumed_at, chunk.finish.timings.generation_seconds
            )
        for field, total in totals.items():
            if (more := total - self._counted.get(field, 0)) > 0:
                meter.tokens[field].inc(more)
                self._counted[field] = total
