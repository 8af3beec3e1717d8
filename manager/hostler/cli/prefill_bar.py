"""Shows how far a long prompt has come, while `run` waits for its first token."""

import sys
import threading
from collections.abc import Callable

_SECONDS_BETWEEN_LOOKS = 0.7  # so a short prompt shows no bar at all

Look = Callable[[], tuple[int, int] | None]  # the tokens done, and all of them


class PrefillBar:
    def __init__(self, look: Look) -> None:
        self._closed = threading.Event()
        self._drawing = threading.Lock()
        self._erase: Callable[[], None] = lambda: None
        if sys.stderr.isatty():
            threading.Thread(target=self._follow, args=(look,), daemon=True).start()

    def close(self) -> None:
        """Returns once the bar is off the screen. A look that hangs is not waited for."""
        if not self._closed.is_set():
            with self._drawing:
                self._closed.set()
                self._erase()

    def _follow(self, look: Look) -> None:
        bar = None
        while not self._closed.wait(_SECONDS_BETWEEN_LOOKS):
            if (seen := look()) is None:
                continue
            from rich.console import Console
            from rich.progress import Progress

            with self._drawing:
                if self._closed.is_set():
                    return
                if bar is None:
                    bar = Progress(console=Console(stderr=True), transient=True, auto_refresh=False)
                    task, self._erase = bar.add_task(""), bar.stop
                    bar.start()
                done, tokens = seen
                text = f"reading the prompt: {done} of {tokens} tokens"
                bar.update(task, description=text, completed=done, total=tokens, refresh=True)
