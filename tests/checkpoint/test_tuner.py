import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.checkpoint.checkfreq import IntervalTuner, tuned_interval
from common.checkpoint.pacing import SavePolicy

times = st.floats(1e-3, 1e2)


@given(times, times, times, st.floats(0.001, 0.5))
def test_the_interval_is_the_shortest_that_meets_both_bounds(step, cost, duration, overhead):
    def meets(steps, slack):
        return steps * step * slack >= duration and steps * step * overhead * slack >= cost

    interval = tuned_interval(step, cost, duration, overhead)
    assert meets(interval, 1 + 1e-9) and not meets(interval - 1, 1 - 1e-9)


def settle(tuner, step, stall, duration, slowdown=0.0):
    for _ in range(3):
        for _ in range(100):
            tuner.record_step(step, beside_write=False)
        tuner.begin_save()
        tuner.record_step(step + slowdown, beside_write=True)
        tuner.record_save(stall, duration)
    return tuner.interval


def test_it_follows_the_disk_and_the_step_both_ways():
    tuner = IntervalTuner(overhead=1 / 32, min_seconds=0)
    assert tuner.interval is None
    assert settle(tuner, 0.5, stall=0.25, duration=2) == 16
    assert settle(tuner, 0.5, stall=0.25, duration=2, slowdown=0.5) == 48
    assert settle(tuner, 0.5, stall=0.25, duration=100) == 200
    assert "the disk" in tuner.explain()
    assert settle(tuner, 0.5, stall=0.25, duration=2) == 16
    assert settle(tuner, 2.0, stall=0.25, duration=2) == 4


@pytest.mark.parametrize(("stall", "interval", "reason"), [(0.25, 120, "--chk-min-seconds"), (4, 256, "overhead")])
def test_the_floor(stall, interval, reason):
    tuner = IntervalTuner(overhead=1 / 32, min_seconds=60)
    assert settle(tuner, 0.5, stall, duration=5) == interval
    assert reason in tuner.explain()


@pytest.mark.parametrize(
    ("policy", "interval"),
    [
        (SavePolicy(), "every 60 s (less often if that costs over 2% of the time), "),
        (SavePolicy(min_seconds=0, overhead=0.05), "as often as they fit into 5% of the time, "),
        (SavePolicy(every=7), "every 7 step(s), "),
        (SavePolicy(every=0), ""),
    ],
)
def test_the_banner_says_when_a_run_saves(policy, interval):
    assert policy.describe() == f"Background checkpoints: {interval}after each epoch and on a stop."
