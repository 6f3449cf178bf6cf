"""The logger and a progress counter. Both write to stderr, so that stdout holds only results."""

import logging
import sys
import time

log = logging.getLogger("memcap")

_LEAST_SECONDS_FOR_A_RATE = 1


def show_progress() -> None:
    """Print memcap's messages. Commands and Ray workers call this; the library alone stays quiet."""
    if not log.handlers:
        log.addHandler(logging.StreamHandler(sys.stderr))
        log.setLevel(logging.INFO)
        log.propagate = False


class Progress:
    """A counter that logs a line now and then, which reads as well in a job's log as in a terminal.

    The first line comes after a fifth of `every_seconds`, and the pauses double from there.
    """

    def __init__(self, what: str, total: int, every_seconds: float = 15) -> None:
        self.what, self.total, self.every_seconds = what, total, every_seconds
        self.done = 0
        self._shown, self._pause = time.monotonic(), every_seconds / 5
        self._first: tuple[float, int] | None = None
        """The rate counts from the first result, which also waited for workers and models to start."""

    def advance(self, count: int) -> None:
        self.done += count
        now = time.monotonic()
        since, before = self._first = self._first or (now, self.done)
        if not 0 < self.done < self.total or now - self._shown < self._pause:
            return
        pace = ""
        if self.done > before and now - since >= _LEAST_SECONDS_FOR_A_RATE:
            seconds_each = (now - since) / (self.done - before)
            rate = f"{1 / seconds_each:.1f} a second" if seconds_each <= 1 else f"{seconds_each:.1f} s each"
            pace = f", {rate}, {duration_text((self.total - self.done) * seconds_each)} left"
            self._pause = min(2 * self._pause, self.every_seconds)
        self._shown = now
        log.info("%s: %d of %d%s", self.what, self.done, self.total, pace)


def counted(count: int, noun: str) -> str:
    """Return "1 image" or "2,000 images"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def duration_text(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"
