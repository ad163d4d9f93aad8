import pytest
from scipy import stats

from course_utils import CourseError
from course_utils.comparisons import Gap, gap, per_seed, summary


def method(*accuracies, first_seed=0):
    return per_seed(
        {"settings": {"seed": seed}, "test_accuracy": value} for seed, value in enumerate(accuracies, first_seed)
    )


def test_arms_that_share_their_seeds_are_paired():
    # The differences are 1, 2 and 3: a standard error of 1 / √3, and t = 4.303 for two degrees of freedom.
    assert str(gap(method(11, 22, 33), method(10, 20, 30))) == "+2.00 ± 2.48"
    assert gap(method(11, 22, 33), method(10, 20, 30, first_seed=5)) == gap([11, 22, 33], [10, 20, 30])
    assert [gap(method(11, 21), method(value, value + 10)) for value in (10, 11)] == [Gap(1, 0), Gap(0, 0)]


def test_other_gaps_have_welchs_interval():
    first, second = [85.1, 85.9, 85.4], [84.0, 84.1, 83.2, 84.9]
    low, high = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    found = gap(first, second)
    assert (found.mean - found.margin, found.mean + found.margin) == pytest.approx((low, high))


def test_one_seed_decides_nothing_and_no_spread_does():
    assert (str(gap([90], [10, 11])), gap([90], [10, 11]).verdict()) == ("+79.50 (one seed)", "too close to call")
    assert gap([3, 3], [2, 2]).verdict() == "held here" and gap([3, 3], [3, 3]).verdict() == "too close to call"


@pytest.mark.parametrize(
    ("mean", "above_zero", "within_one"),
    [(0.4, "held here", "held here"), (-2, "did not hold", "did not hold"), (0.9, "held here", "too close to call")],
)
def test_verdicts(mean, above_zero, within_one):
    assert (Gap(mean, 0.3).verdict(), Gap(mean, 0.3).verdict(within=1)) == (above_zero, within_one)


def test_an_arm_is_picked_in_seed_order_and_never_mixed_with_another():
    rows = [
        {"settings": {"arm": method, "seed": seed}, "test_accuracy": seed + len(method)}
        for seed in (1, 0)
        for method in ("a", "bb")
    ]
    assert per_seed(rows, arm="bb") == [2, 3]
    assert summary("", {"bb": [2, 3]}, {"more": ["x"]}).rows == [("bb", 2, "2.50%", "2.00 to 3.00", "x")]
    with pytest.raises(CourseError, match="Several runs"):
        per_seed(rows)
    with pytest.raises(CourseError, match="No run"):
        per_seed(rows, arm="c")
