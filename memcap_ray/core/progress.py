"""Progress goes to stderr, so that stdout holds results alone."""

import logging
import sys
import time

log = logging.getLogger("memcap")


def show_progress() -> None:
    """Print memcap's messages. Commands and Ray workers call this; the library alone stays quiet."""
    if not log.handlers:
        log.addHandler(logging.StreamHandler(sys.stderr))
        log.setLevel(logging.INFO)
        log.propagate = False


class Progress:
    """A counter that logs a line now and then, which reads as well in a job's log as in a terminal."""

    def __init__(self, what: str, total: int, every_seconds: float = 15) -> None:
        self.what, self.total, self.every_seconds = what, total, every_seconds
        self.done = 0
        self.started = self.shown = time.monotonic()

    def advance(self, count: int) -> None:
        self.done += count
        now = time.monotonic()
        if self.done and now - self.shown >= self.every_seconds:
            self.shown = now
            rate = self.done / (now - self.started)
            minutes = (self.total - self.done) / rate / 60
            log.info("%s: %d of %d, %.1f a second, %.1f min left", self.what, self.done, self.total, rate, minutes)
