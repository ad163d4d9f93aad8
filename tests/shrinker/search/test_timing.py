import pytest

from shrinker.core.timing import benchmark, time_call
from tests.fakes import FakeClock


def call_that_takes(clock, *durations):
    """Return a call that takes each of `durations` once, and the last one from then on."""
    waiting = list(durations)

    def call():
        clock.time += waiting.pop(0) if len(waiting) > 1 else waiting[0]

    return call


def test_the_first_call_is_not_counted():
    clock = FakeClock(tick=0)
    assert time_call(call_that_takes(clock, 60, 2, 99), clock) == 2


def test_a_short_call_is_repeated_and_one_slow_call_does_not_count():
    clock = FakeClock(tick=0)
    assert time_call(call_that_takes(clock, 0, 5, 1), clock, least_seconds=8) == 1
    assert clock.time == 8


def test_a_benchmark_gives_milliseconds_in_about_its_time():
    clock = FakeClock(tick=0)
    calls = [call_that_takes(clock, 0.001), call_that_takes(clock, 0.02)]
    assert benchmark(calls, 2, clock) == pytest.approx([1, 20])
    assert 2 <= clock.time < 2.1


def test_a_benchmark_without_time_still_outvotes_one_slow_turn():
    clock = FakeClock(tick=0)
    assert benchmark([call_that_takes(clock, 1, 50, 1)], 0, clock) == pytest.approx([1000])


def test_a_machine_that_slows_down_midway_slows_all_calls_alike():
    clock = FakeClock(tick=0)

    def work(seconds):
        clock.time += seconds * (1 if clock.time < 0.1 else 3)

    fast, slow = benchmark([lambda: work(0.005), lambda: work(0.01)], 2, clock)
    assert (fast, slow) == pytest.approx((15, 30))
