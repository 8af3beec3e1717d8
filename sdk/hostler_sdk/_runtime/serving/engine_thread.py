"""The engine thread: it loads the engine, then steps it for as long as there is work."""

import os
import queue
import threading
import traceback
from collections import deque
from collections.abc import Callable

from hostler_sdk._runtime.serving.driver import Driver
from hostler_sdk._runtime.serving.jobs import Job

_CLOSE_SECONDS = 4.5  # the supervisor kills after 5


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
