from memcap_ray.core import progress


def test_the_pace_leaves_out_a_slow_start_and_the_end_is_not_announced(monkeypatch):
    clock, lines = iter([0, 100, 120, 140]), []
    monkeypatch.setattr(progress, "time", type("Clock", (), {"monotonic": lambda: next(clock)}))
    monkeypatch.setattr(progress.log, "info", lambda text, *values: lines.append(text % values))
    counter = progress.Progress("Read", 14)
    for count in (4, 4, 6):
        counter.advance(count)
    assert lines == ["Read: 4 of 14", "Read: 8 of 14, 5.0 s each, 0.5 min left"]
