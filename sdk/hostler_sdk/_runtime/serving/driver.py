"""The engine thread, and the one interface through which it drives every kind of engine."""

import json
import os
import queue
import threading
import traceback
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator
from typing import Any

from hostler_sdk._engine import Engine, TaskEngine
from hostler_sdk._runtime.serving.jobs import Job
from hostler_sdk._runtime.serving.outbox import Replies
from hostler_sdk.shared.errors import HostlerError
from hostler_sdk.v1 import backend_pb2 as pb

NO_REPLY = object()  # for a generator to yield when it only lets other requests have their turn
_CLOSE_SECONDS = 4.5  # the supervisor kills after 5


class Driver(ABC):
    request_type: type
    beats = 0  # signs of life within long steps

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def describe(self, loaded: pb.Loaded) -> None:
        describe_limits(self.engine, loaded)

    # On the engine thread.

    @abstractmethod
    def add(self, job: Any) -> None: ...

    @abstractmethod
    def remove(self, job: Any) -> None: ...

    @abstractmethod
    def step(self) -> None: ...

    # On any thread.

    @abstractmethod
    def prepare(self, request: Any, replies: Any) -> Job:
        """Check a request of `request_type`, and make the job that will write its replies."""

    def tokenize(self, request: pb.TokenizeRequest) -> list[int]:
        raise unsupported("token ids")

    def detokenize(self, tokens: list[int]) -> str:
        raise unsupported("token ids")


class GeneratorJob(Job):
    """Each step takes one reply from a generator."""

    _stream: Replies

    def __init__(self, replies: Replies, generator: Generator[Any, None, None]) -> None:
        super().__init__(replies)
        self.generator = generator

    def step(self) -> None:
        reply = next(self.generator, None)
        self.generated += 1
        if reply is None:
            self.finished = True
            self._stream.end()
        elif reply is not NO_REPLY:
            self._stream.write(reply)


class TurnTakingDriver(Driver):
    """For engines that do one thing at a time. A long request then holds up no short one."""

    survives: type[BaseException] = BaseException  # any other exception ends the process

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._jobs: list[GeneratorJob] = []

    def beat(self, replies: Replies) -> None:
        """For an engine to call within a long step, which this ends if its client has left."""
        self.beats += 1
        if replies.abandoned:
            raise HostlerError("invalid_request", "The client has left.")

    def add(self, job: GeneratorJob) -> None:
        self._jobs.append(job)

    def remove(self, job: GeneratorJob) -> None:
        self._jobs.remove(job)
        job.generator.close()

    def step(self) -> None:
        self._jobs.append(job := self._jobs.pop(0))
        with job.failing_alone("The engine", survived=self.survives):
            job.step()


class TaskDriver(TurnTakingDriver):
    engine: TaskEngine
    request_type = pb.TaskRequest

    def describe(self, loaded: pb.Loaded) -> None:
        super().describe(loaded)
        loaded.capabilities.append(pb.CAPABILITY_PLUGIN_TASK)

    def prepare(self, request: pb.TaskRequest, replies: Replies) -> Job:
        def run() -> Generator[pb.TaskResponse, None, None]:
            output = self.engine.run(json.loads(request.input))
            yield pb.TaskResponse(output=json.dumps(output, allow_nan=False))

        return GeneratorJob(replies, run())


def describe_limits(engine: Engine, loaded: pb.Loaded) -> None:
    loaded.context_size = engine.context_size
    loaded.concurrency = engine.concurrency
    loaded.placement = engine.placement
    loaded.honours_cache_salt = engine.honours_cache_salt


def unsupported(what: str) -> HostlerError:
    return HostlerError("unsupported", f"This model and its backend do not support {what}.")


class EngineThread:
    def __init__(self) -> None:
        # The event loop reads `steps` and the length of `active` for Status. Only the engine
        # thread writes them, so they need no lock.
        self.steps = 0
        self.active: list[Job] = []
        self._steps_without_token = 0
        self._waiting: deque[Job] = deque()
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._stepping: threading.Thread | None = None

    def start(self, load: Callable[[], Driver | None]) -> None:
        threading.Thread(target=self._run, args=(load,), name="engine", daemon=True).start()

    def submit(self, job: Job) -> None:
        self._inbox.put(job)

    def stop(self) -> None:
        self._inbox.put(None)
        # A thread that is still loading does not read its inbox, so it is not waited for. Nor is
        # one that is stuck in a step, past a moment.
        if self._stepping is not None:
            self._stepping.join(_CLOSE_SECONDS)

    def _run(self, load: Callable[[], Driver | None]) -> None:
        if (driver := load()) is None:
            return
        self._stepping = threading.current_thread()
        try:
            while self._receive():
                self._step(driver)
            driver.engine.close()
        except BaseException:
            # The engine's state is unknown now. A new process can resume the requests.
            traceback.print_exc()
            os._exit(1)

    def _receive(self) -> bool:
        """Take in new jobs, blocking only when idle. False means stop."""
        # Only this thread takes from the inbox, so after `empty` says no, `get` cannot block.
        while not self._inbox.empty() or not (self.active or self._waiting):
            if (job := self._inbox.get()) is None:
                return False
            self._waiting.append(job)
        return True

    def _step(self, driver: Driver) -> None:
        while self._waiting and len(self.active) < driver.engine.concurrency:
            job = self._waiting.popleft()
            if not job.over:
                self.active.append(job)
                self._steps_without_token = 0
                driver.add(job)
        if self.active:
            self._step_engine(driver)
        # Only between steps: an engine cannot let go of a sequence that is in its batch. `over` is
        # read once for each job, since the event loop may abandon one at any moment.
        for job in [job for job in self.active if job.over]:
            self.active.remove(job)
            driver.remove(job)

    def _step_engine(self, driver: Driver) -> None:
        """Take a step, and count it if it shows progress to the supervisor's watchdog."""
        generated_before = self._generated()
        driver.step()
        if self._generated() > generated_before:
            self._steps_without_token = 0
        else:
            self._steps_without_token += 1
        # Prefill yields no token, but takes at most a step for each token of each prompt. An engine
        # that goes on for longer is spinning.
        longest_prefill = driver.engine.context_size * len(self.active)
        if self._steps_without_token <= longest_prefill:
            self.steps += 1

    def _generated(self) -> int:
        return sum(job.generated for job in self.active)
