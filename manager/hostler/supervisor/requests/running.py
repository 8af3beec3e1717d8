"""One request while it runs, whatever its task: it waits for leases, and is retried after a crash.

An asyncio task of its own talks to the backend, and the front reads what that has queued. So a
slow or vanished client never holds a place in the engine. This runs for every request, and so uses
asyncio's tasks and events, which cost a fraction of anyio's.
"""

import asyncio
import hashlib
from collections import deque
from collections.abc import Sequence
from typing import Any

import anyio
import structlog

from hostler.backends.registry import describe_exception
from hostler.common.concurrency import off_the_loop_if_large
from hostler.planning.crashes import Suspect
from hostler.supervisor.lifecycle.leases import Lane, Lease, Ticket
from hostler.supervisor.lifecycle.loading import LoadedModel
from hostler.supervisor.lifecycle.runner import Runner
from hostler.supervisor.process.channel import ConnectionLostError
from hostler.supervisor.requests.calls import (
    BackendCall,
    EmbedCall,
    PluginTaskCall,
    RequestContext,
    TokenizeCall,
    TranscribeCall,
    crash_error,
)
from hostler.supervisor.requests.generate import GenerateCall
from hostler_sdk import HostlerError

# For the methods that need more than their request and replies passed on.
_CALLS: dict[str, type[BackendCall]] = {
    "Embed": EmbedCall,
    "Generate": GenerateCall,
    "RunTask": PluginTaskCall,
    "Tokenize": TokenizeCall,
    "Transcribe": TranscribeCall,
}
# Each call in flight holds a few copies of the request, so a large one's calls take turns.
_BYTES_IN_FLIGHT = 2 * 2**20

log = structlog.get_logger()


class _CrashingRequestError(HostlerError):
    """The request kept crashing backends that had no other work."""


class RunningRequest:
    def __init__(self, context: RequestContext, runner: Runner, variants: Sequence[Any]) -> None:
        """`runner` may be another model's, if the two can share a process."""
        self._context, self._runner, self._variants = context, runner, variants
        self._ticket = Ticket(context.trace.client.name)
        self._unstarted = deque(_CALLS.get(context.task.method, BackendCall).of(context, variants))
        context.replies.expect(call.index for call in self._unstarted)
        self._scope = anyio.CancelScope()

    def start(self) -> None:
        """The caller must see to `close`."""
        self._task = asyncio.create_task(self._run())  # the loop itself keeps no reference

    def stop(self, error: HostlerError | None = None) -> None:
        """Synchronous, because aiohttp's cancellation pierces shields."""
        # A request that has all its replies is left to end by itself, which clears its suspects.
        if not self._context.replies.has_ended:
            self._context.replies.cut_short(error)
            self._scope.cancel()

    def close(self) -> None:
        """The front has read all that it will."""
        self.stop()
        self._context.replies.close()
        self._unstarted.clear()

    async def _run(self) -> None:
        if self._context.replies.has_ended:
            return
        try:
            with self._scope:
                await self._run_calls()
        except Exception as error:
            log.exception("unexpected error in a request", id=self._context.trace.id)
            self.stop(HostlerError("internal", describe_exception(error)))

    async def _run_calls(self) -> None:
        quarantine = self._runner.recovery.quarantine
        if quarantine and (error := quarantine.error_for(await self._digest())):
            self.stop(error)
        elif len(self._unstarted) <= 1:  # the usual case, spared a task and its group
            await self._take_calls()
        else:
            at_once = min(len(self._unstarted), 1 + _BYTES_IN_FLIGHT // self._context.size)
            async with anyio.create_task_group() as group:
                for _ in range(at_once):
                    group.start_soon(self._take_calls)

    async def _take_calls(self) -> None:
        replies = self._context.replies
        while self._unstarted and not replies.has_ended:
            call = self._unstarted.popleft()
            try:
                await call.check()
                await self._run_with_retries(call)
            except HostlerError as error:
                if isinstance(error, _CrashingRequestError):
                    self._runner.recovery.quarantine.add(await self._digest(), error.message)
                self.stop(error.with_traceback(None))  # which would keep a large request alive
            else:
                replies.finish(call.index)

    async def _run_with_retries(self, call: BackendCall) -> None:
        """Makes the call under a lease, and again on the replacement if the process dies.

        A process whose context is too short for the call is replaced too.
        """
        runner, trace, suspect = self._runner, self._context.trace, Suspect()
        lane = Lane.TOKENIZER if self._context.task.uses_tokenizer_lane else Lane.ENGINE
        while not suspect.convicted:
            lease = Lease(self._ticket, lane, suspect)
            try:
                async with runner.lease(lease) as model:
                    if await self._try(call, model):
                        runner.recovery.note_served(lease)
                        return
            except asyncio.CancelledError:
                runner.recovery.note_cancelled(suspect)
                raise
            except HostlerError as error:
                needed = error.needed_context
                if lease.model and needed and await runner.lengthen_context(lease.model, needed):
                    continue
                if suspect.crashes and error.code in ("model_load_failed", "model_invalid"):
                    message = "The backend died while serving this request, and did not come back."
                    raise HostlerError(
                        "backend_failed", f"{message} {error.message}", report=error.report
                    ) from None
                raise
        when = f"{suspect.crashes} times while serving this request, at the last with no other"
        raise _CrashingRequestError(
            "backend_failed", crash_error(model.instance, trace, when).message
        )

    async def _try(self, call: BackendCall, model: LoadedModel) -> bool:
        """False if the process died."""
        entry, trace = self._context.entry, self._context.trace
        trace.backend, trace.fallback_from = model.instance.backend, model.fallback_from
        if model.entry.name != entry.name and not model.entry.needs_same_process(entry):
            message = f"{model.entry.name}, whose process it shared, has changed. Send it again."
            raise HostlerError("overloaded", message, retry_after=1)
        try:
            await call.run(model)
        except ConnectionLostError:
            names = {"id": trace.id, "model": trace.model, "backend": trace.backend}
            log.warning("request lost its backend", **names)
            # The runner charges the crash to those who hold a lease, so keep it till then.
            await model.ended.wait()
            return False
        return True

    async def _digest(self) -> bytes:
        context = self._context

        def digest() -> bytes:
            whole = hashlib.sha256(context.task.method.encode())
            for message in (context.request, *self._variants):
                whole.update(message.SerializeToString(deterministic=True))
            whole.update(context.upload.digest() if context.upload else b"")
            return whole.digest()

        return await off_the_loop_if_large(context.size * max(1, len(self._variants)), digest)
