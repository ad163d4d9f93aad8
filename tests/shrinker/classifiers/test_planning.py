from dataclasses import replace

import pytest
from course_utils.engine.shrinking.judging import Standing, chosen
from course_utils.engine.shrinking.ledger import Candidate
from course_utils.engine.shrinking.planning import next_plan

from shrinker.tasks.drops import Drop


def standings(*results, most_ms=None, aims="this"):
    """The original at 10 ms and its int8 file at 4, and then a trained candidate for each (ms, drop)."""
    made = []
    for number, (ms, points) in enumerate([(10, 0), (4, 0.1), *results]):
        network = max(0, number - 1)
        candidate = Candidate(number, network, [], 1, True, aims, 1000 * network, [100] * bool(network))
        made.append(
            Standing(candidate, ms, Drop(points, 0.3, points, 5000), points, points <= 1, ms / (most_ms or 1e999), 0)
        )
    return made


def plan(made, left=800):
    return next_plan(made, "this", 1, left, 150, 10**6)


def test_the_choice_is_the_most_accurate_that_meets_the_targets_or_else_the_nearest():
    results = (3, 0.2), (2, 0.9), (1, 1.1)
    assert [chosen(standings(*results, most_ms=ms)).ms for ms in (None, 20, 3.5, 2.5, 1.5)] == [2, 10, 3, 2, 2]


@pytest.mark.parametrize(("drop", "winner"), [(0.4, 3), (0.6, 2)])
def test_a_lead_within_the_noise_gives_way_to_less_divergence(drop, winner):
    *others, longer_trained = standings((2, 0.2), (2, drop), most_ms=3)
    assert chosen([*others, replace(longer_trained, divergence=0.01)]).candidate.number == winner


def test_it_cuts_on_from_what_held():
    after = plan(standings((3, 0.5)))
    assert after.parent.ms == 3 and after.depth.most < 1


def test_a_near_miss_is_trained_further_while_there_is_time():
    assert plan(standings((2, 2))).depth is None
    assert plan(standings((2, 2)), left=50).parent.ms == 4


def test_after_a_clear_failure_it_goes_back_and_cuts_half_as_deep():
    after = plan(standings((1, 9)))
    assert (after.parent.ms, after.depth.least, after.depth.most) == (4, 0.5, 0.5)


def test_a_network_that_can_be_trained_on_few_images_is_cut_less_at_once():
    kept = [next_plan(standings(), "this", 1, 800, 150, images).depth.least for images in (10**6, 20_000, 5000, 10)]
    assert kept == pytest.approx([0.3, 0.55, 0.73, 0.75], abs=0.01)


def test_it_cuts_no_deeper_than_a_target_needs():
    assert plan(standings(most_ms=3.2)).depth.least == pytest.approx(0.75, abs=0.01)


def test_a_met_target_ends_the_search_unless_training_can_still_win_something_back():
    assert plan(standings(most_ms=5)) is None
    assert plan(standings((2, -0.1), most_ms=3)) is None
    assert plan(standings((2, 0.5), most_ms=3, aims="others")) is None
    assert plan(standings((2, 0.5), most_ms=3)).depth is None
    *others, met = standings((2, -0.1), most_ms=3)
    assert plan([*others, replace(met, drop=Drop(-0.1, 0.9, -0.1, 500))]).seconds == 800


def test_the_last_round_gets_all_that_is_left():
    assert (plan(standings(), left=800).seconds, plan(standings(), left=200).seconds) == (150, 200)


def test_a_far_target_is_reached_in_two_cuts_and_then_gets_all_the_time():
    assert 0.5 < plan(standings(most_ms=1.5)).depth.least < 0.6
    for drop in (0.2, 1.2):
        second = plan(standings((2.5, drop), most_ms=1.5))
        assert second.parent.ms == 2.5 and 1.35 < 2.5 * second.depth.most <= 1.5
    last = plan(standings((2.5, 0.2), (1.4, 2.5), most_ms=1.5))
    assert (last.parent.ms, last.depth, last.seconds) == (1.4, None, 800)


@pytest.mark.parametrize(("drop", "most_ms", "left"), [(2.5, 1.5, 800), (1.2, 0.1, 800), (1.2, 1.5, 400)])
def test_a_miss_is_not_cut_further_if_it_is_large_the_target_far_or_the_time_short(drop, most_ms, left):
    assert plan(standings((2.5, drop), most_ms=most_ms), left).depth is None
