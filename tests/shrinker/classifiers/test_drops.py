import pytest
import torch

from shrinker.tasks.drops import Drop, count_views, view


def drop(lost, gained, images, views=1):
    original, candidate = torch.zeros(2, views, images)
    candidate[:, :lost], original[:, lost : lost + gained] = 1, 1
    return Drop.between(original, candidate, torch.zeros(1, images))


def test_the_error_is_that_of_a_paired_difference():
    assert drop(20, 10, 1000).points == 1
    assert drop(20, 10, 1000).error == pytest.approx(100 * (31 - 0.1) ** 0.5 / 1000)


def test_views_that_agree_add_no_certainty():
    assert drop(20, 10, 1000, views=4) == drop(20, 10, 1000)


def test_a_lucky_gain_on_few_images_is_not_believed():
    assert drop(1, 3, 60).cautious(tried=5) > 1 > drop(50, 30, 5000).cautious(tried=5)


def test_the_luckiest_of_many_is_neither_flattered_nor_outside_its_interval():
    """Each of eight candidates loses 2 points in truth, and is wrong on its own among the doubtful images."""
    cautious, covered = [], []
    for _ in range(300):
        original = (torch.rand(1, 100) < 0.5).float()
        drops = [
            Drop.between(
                *(torch.cat([each, torch.zeros(1, 400)], 1) for each in (original, wrong)), torch.zeros(1, 500)
            )
            for wrong in (torch.rand(8, 1, 100) < 0.6).float()
        ]
        luckiest = min(drops, key=lambda each: each.points)
        cautious.append(luckiest.points + luckiest.allowance(8))
        covered.append(abs(luckiest.points - 2) <= luckiest.margin(8))
    assert sum(cautious) / 300 == pytest.approx(2, abs=0.25) and sum(covered) >= 0.95 * 300


def test_few_images_get_several_views_if_there_is_time(shapes):
    assert [count_views(*each) for each in ((500, 10**6), (500, 1000), (5000, 10**6), (500, 0))] == [4, 2, 1, 1]
    views = torch.stack([view(shapes.test.images, number) for number in range(4)])
    assert torch.equal(views[0], shapes.test.images) and len(views.flatten(1).unique(dim=0)) == 4
