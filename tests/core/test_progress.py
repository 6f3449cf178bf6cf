import pytest

from memcap_ray.core import progress


@pytest.fixture
def lines_at(monkeypatch):
    """Returns what a counter logs when it starts at 0 and advances by `count` at each of these times."""

    def run(total, count, times):
        clock, lines = iter([0, *times]), []
        monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
        monkeypatch.setattr(progress.log, "info", lambda text, *values: lines.append(text % values))
        counter = progress.Progress("Read", total)
        for _ in times:
            counter.advance(count)
        return lines

    return run


def test_the_pace_leaves_out_a_slow_start_and_the_end_is_not_announced(lines_at):
    assert lines_at(12, 4, [100, 120, 140]) == ["Read: 4 of 12", "Read: 8 of 12, 5.0 s each, 20 s left"]


def test_the_time_left_comes_within_seconds_and_then_less_often(lines_at):
    assert lines_at(3, 1, [1, 2, 2.5]) == []
    lines = lines_at(6000, 1, range(1, 52))
    assert lines[0] == "Read: 3 of 6000, 1.0 a second, 1.7 h left"
    assert [int(line.split()[1]) for line in lines] == [3, 9, 21, 36, 51]
