"""A bound on the requests that a replica holds, so that overload is a quick refusal and never a long wait."""

from collections.abc import Iterator
from contextlib import contextmanager

from memcap_ray.serving.errors import Unavailable


class Admission:
    """For one event loop."""

    def __init__(self, limit: int, what: str) -> None:
        self.limit, self.what, self.held = limit, what, 0

    @contextmanager
    def place(self) -> Iterator[None]:
        if self.held >= self.limit:
            raise Unavailable(f"the server is busy with {self.limit} {self.what}: try again shortly")
        self.held += 1
        try:
            yield
        finally:
            self.held -= 1
