import math

import pytest

from course_utils import CourseError
from shrinker.core.targets import checked_targets

USUAL = {"max_drop": None, "speedup": None, "latency": None, "size": None, "batch": 1, "threads": 1, "minutes": 20}


@pytest.mark.parametrize(
    ("size", "count"),
    [
        ("5MB", 5_000_000),
        (" 2.5 mib", 2_621_440),
        ("800k", 800_000),
        (".5GB", 5 * 10**8),
        (999, 999),
        ("5,5MB", 5_500_000),
    ],
)
def test_a_size_is_read_as_people_write_it(size, count):
    assert checked_targets(**USUAL | {"size": size}).bytes == count


@pytest.mark.parametrize(
    "wrong",
    [
        *({"size": size} for size in ("5", "0MB", "-1MB", "5 parsecs", 2.5)),
        *({"max_drop": limit} for limit in (-1, 101, math.nan, "1")),
        *({"speedup": 0.5}, {"latency": 0}, {"minutes": 0}, {"minutes": math.inf}),
        *({"batch": 0}, {"batch": 1.5}, {"batch": 10**6}, {"threads": 10**4}, {"threads": True}),
    ],
    ids=str,
)
def test_a_wrong_value_is_refused_by_its_flag(wrong):
    with pytest.raises(CourseError, match=f"--{next(iter(wrong)).replace('_', '-')} .*\nGive"):
        checked_targets(**USUAL | wrong)


def test_the_stricter_of_a_speedup_and_a_latency_holds():
    targets = checked_targets(**USUAL | {"speedup": 4, "latency": 3})
    assert (targets.most_ms(8), targets.most_ms(20)) == (2, 3)
