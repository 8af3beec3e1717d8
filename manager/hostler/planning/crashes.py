"""How long to wait before starting a model again, and when its backend should give way to the next."""

from dataclasses import dataclass

# One bad request crashes a backend three times, with its two retries. That alone must not depose it.
_STRIKES_TO_GIVE_WAY = 4
_STABLE_SECONDS = 60


def load_backoff(failures_in_a_row: int) -> float:
    return float(min(30, 0.5 * 2 ** min(failures_in_a_row - 1, 10)))


@dataclass
class CrashRecord:
    total: int = 0
    in_a_row: int = 0  # with no whole answer between them
    _strikes: int = 0
    _ever_spoke: bool = False

    def note_crash(self, *, uptime: float, spoke: bool, answered: bool) -> None:
        if answered:
            self.in_a_row = 0
            if uptime >= _STABLE_SECONDS:
                self._strikes = 0
        self.total += 1
        self.in_a_row += 1
        self._ever_spoke |= spoke
        # A backend that has yet to produce any text gives way in time for a request's last retry.
        self._strikes += 1 if self._ever_spoke else 2

    def note_clean_stop(self) -> None:
        self.in_a_row = self._strikes = 0

    def take_verdict(self) -> bool:
        """Whether the backend should give way now. The next one starts with a clean record."""
        if self._strikes < _STRIKES_TO_GIVE_WAY:
            return False
        self._strikes, self._ever_spoke = 0, False
        return True

    @property
    def backoff(self) -> float:
        return 0.0 if self.in_a_row < 2 else min(10.0, 0.1 * 2.0 ** min(self.in_a_row - 2, 10))
