"""A line on the terminal that counts the operations, once the wait has become long."""

import sys
import time

_SECONDS_OF_SILENCE = 2.0
_SECONDS_BETWEEN_LINES = 0.2


class Progress:
    """It writes nothing to a file or a pipe."""

    def __init__(self, started: float) -> None:
        self._started = started
        self._due = started + _SECONDS_OF_SILENCE
        self._count = 0
        self._width = 0

    def advance(self, is_backward: bool) -> None:
        """Counts one operation."""
        self._count += 1
        now = time.monotonic()
        if now < self._due or not (sys.stderr and sys.stderr.isatty()):
            return
        self._due = now + _SECONDS_BETWEEN_LINES
        text = f"check_numerics: operation {self._count} after {now - self._started:.0f} s"
        text += ", in the backward pass" if is_backward else ""
        self._width = max(self._width, len(text))
        print(f"\r{text:{self._width}}", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        """Leaves the terminal as it was."""
        if self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)
