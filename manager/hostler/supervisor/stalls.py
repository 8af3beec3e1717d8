"""Tells a backend that is stuck from one that is slow."""


class StallTimer:
    """Runs while there is work, and starts again at each sign of progress."""

    def __init__(self, timeout: float) -> None:
        self.has_run_out = False
        self._timeout = timeout
        self._progress: object = None
        self._since: float | None = None

    def note(self, now: float, busy: bool, progress: object) -> None:
        if not busy:
            self._since = None
        elif self._since is None or progress != self._progress:
            self._since, self._progress = now, progress
        self.has_run_out = self._since is not None and now - self._since >= self._timeout
