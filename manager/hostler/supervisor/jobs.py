"""Pulls and installs that the server watches itself, so that they need no client to go on."""

import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import anyio
import structlog
from anyio.abc import TaskGroup

from hostler.backends.registry import describe_exception
from hostler_sdk import HostlerError

_KEPT = 20  # that have ended
Watch = Callable[[str], AsyncGenerator[Any, None]]


@dataclass
class Job:
    kind: str
    name: str
    state: str = "running"  # and then "done", "failed" or "cancelled"
    text: str = ""  # its latest line, or its error
    model: str = ""  # the name that a pull's model gets
    done_bytes: int = 0
    total_bytes: int = 0


class Jobs:
    def __init__(self, kinds: Mapping[str, Watch], group: TaskGroup) -> None:
        self._kinds, self._group = kinds, group
        self._jobs: dict[tuple[str, str], Job] = {}
        self._running: dict[tuple[str, str], anyio.CancelScope] = {}

    def __iter__(self) -> Iterator[Job]:
        return iter(self._jobs.values())

    @property
    def pulled(self) -> list[str]:
        return [job.model for job in self if job.model and job.state == "done"]

    def start(self, kind: str, name: str) -> None:
        if (kind, name) in self._running:
            return
        for ended in [key for key in self._jobs if key not in self._running][:-_KEPT]:
            del self._jobs[ended]
        job = self._jobs[kind, name] = Job(kind, name)
        scope = self._running[kind, name] = anyio.CancelScope()
        self._group.start_soon(self._run, job, scope)

    def cancel(self, kind: str, name: str) -> None:
        if scope := self._running.get((kind, name)):
            scope.cancel()

    def dismiss(self, kind: str, name: str) -> None:
        if (kind, name) not in self._running:
            self._jobs.pop((kind, name), None)

    async def _run(self, job: Job, scope: anyio.CancelScope) -> None:
        try:
            with scope:
                async with contextlib.aclosing(self._kinds[job.kind](job.name)) as steps:
                    async for step in steps:
                        for field in ("text", "model", "done_bytes", "total_bytes"):
                            setattr(job, field, getattr(step, field, getattr(job, field)))
            job.state = "cancelled" if scope.cancelled_caught else "done"
        except HostlerError as error:
            job.state, job.text = "failed", error.message
        except Exception as error:  # a fault here must not end the server
            structlog.get_logger().exception("unexpected error in a job", name=job.name)
            job.state, job.text = "failed", describe_exception(error)
        finally:
            del self._running[job.kind, job.name]
