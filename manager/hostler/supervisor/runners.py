"""Which runner serves each name. Models that differ only in what a request could set share one."""

from collections.abc import Callable, Iterator

from hostler.catalog.snapshot import Entry
from hostler.supervisor.runner import Runner
from hostler_sdk.v1 import manager_pb2 as pb


class Runners:
    def __init__(self, start: Callable[[Entry], Runner]) -> None:
        self._start = start
        self._own: dict[str, Runner] = {}
        self._hosts: dict[str, Runner] = {}  # of those that last used another's

    def __iter__(self) -> Iterator[Runner]:
        return iter(list(self._own.values()))

    def own(self, entry: Entry) -> Runner:
        if (runner := self._own.get(entry.name)) is None:
            runner = self._own[entry.name] = self._start(entry)
        runner.update(entry)
        return runner

    def choose(self, entry: Entry) -> Runner:
        """For a request: its own if that is in use, or else another's that would do as well."""
        runner = self.own(entry)
        self._hosts.pop(entry.name, None)
        if not runner.is_in_use:
            others = (each for each in self if each.is_in_use and each.entry.can_share_with(entry))
            if host := next(others, None):
                runner = self._hosts[entry.name] = host
        return runner

    def of(self, name: str) -> Runner | None:
        """The one that serves the name now, or last did."""
        own, host = self._own.get(name), self._hosts.get(name)
        shares = own and host and host.is_alive and host.entry.can_share_with(own.entry)
        return host if shares else own

    def statuses(self) -> dict[str, pb.ModelStatus]:
        return {name: self.status(name) for name in self._own}

    def status(self, name: str) -> pb.ModelStatus:
        own = self._own[name]
        runner = self.of(name) or own
        status = runner.status()
        if runner is not own:
            status.name, status.shared_with = name, runner.entry.name
            status.tokens_per_second = own.meter.tokens_per_second
            status.report.warnings.extend(own.entry.config.warnings)
        return status
