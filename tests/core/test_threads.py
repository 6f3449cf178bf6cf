import threading

import pytest

from memcap_ray.core import threads
from memcap_ray.core.threads import map_ahead


def test_results_come_in_order_from_threads_that_run_together_and_stay_close(monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda: 2)
    started, together = [], threading.Barrier(2, timeout=60)

    def double(number):
        started.append(number)
        together.wait()
        return 2 * number

    for number, result in enumerate(map_ahead(double, range(10))):
        assert result == 2 * number and max(started) <= number + 2
    assert len(started) == 10


def test_an_error_reaches_the_caller_and_stops_the_rest(monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda: 2)
    started = []
    with pytest.raises(ZeroDivisionError):
        list(map_ahead(lambda number: started.append(number) or 1 / number, range(100)))
    assert len(started) <= 3


def test_a_process_of_one_thread_starts_no_other(monkeypatch):
    monkeypatch.setattr(threads, "thread_count", lambda: 1)
    assert set(map_ahead(lambda _: threading.current_thread(), range(3))) == {threading.current_thread()}
