"""The engine thread: it loads the engine, then steps it for as long as there is work."""

import os
import queue
import threading
import traceback
from collections import deque
from collections.abc import Callable

from hostler_sdk._runtime.serving.driver import Driver
from hostler_sdk._runtime.serving.jobs import Job

_CLOSE_SECONDS = 2.0


class Worker:
    def __init__(self) -> None:
        self.steps = 0
        self._barren_steps = 0
        self.active: list[Job] = []
        self._waiting: deque[Job] = deque()
        self._inbox: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._stepping: threading.Thread | None = None

    def start(self, load: Callable[[], Driver | None]) -> None:
        threading.Thread(target=self._run, args=(load,), name="engine", daemon=True).start()

    def submit(self, job: Job) -> None:
        self._inbox.put(job)

    def stop(self) -> None:
        self._inbox.put(None)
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
                self._barren_steps = 0
                driver.add(job)
        if self.active:
            self._step_engine(driver)
        for job in [job for job in self.active if job.over]:
            self.active.remove(job)
            driver.remove(job)

    def _step_engine(self, driver: Driver) -> None:
        """Take a step. Steps without a token are progress only for as long as prompts could explain them."""
        before = sum(job.generated for job in self.active)
        driver.step()
        self._barren_steps = (
            0 if sum(job.generated for job in self.active) > before else self._barren_steps + 1
        )
        if self._barren_steps <= driver.engine.context_size * len(self.active):
            self.steps += 1
