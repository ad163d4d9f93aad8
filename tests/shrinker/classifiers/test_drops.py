import pytest
import torch

from shrinker.tasks.classification.views import count_scoring_views, scoring_view
from shrinker.tasks.drops import Drop


def drop(lost, gained, images, views=1):
    """Every label is 0, so a prediction of 1 is a mistake."""
    original, candidate = torch.zeros(2, views, images)
    candidate[:, :lost] = 1
    original[:, lost : lost + gained] = 1
    return Drop.between(original, candidate, torch.zeros(1, images))


def test_the_error_is_that_of_a_paired_difference():
    assert drop(20, 10, 1000).points == 1
    assert drop(20, 10, 1000).standard_error == pytest.approx(100 * (31 - 0.1) ** 0.5 / 1000)


def test_views_that_agree_add_no_certainty():
    assert drop(20, 10, 1000, views=4) == drop(20, 10, 1000)


def test_a_lucky_gain_on_few_images_is_not_believed():
    assert drop(1, 3, 60).cautious(tried=5) > 1 > drop(50, 30, 5000).cautious(tried=5)


def test_the_luckiest_of_many_is_neither_flattered_nor_outside_its_interval():
    """Each of eight candidates loses 2 points in truth, and is wrong on its own among the doubtful images."""

    def predictions(error_rate):
        doubtful = (torch.rand(1, 100) < error_rate).float()
        return torch.cat([doubtful, torch.zeros(1, 400)], dim=1)

    cautious = []
    covered = []
    for _ in range(300):
        original = predictions(0.5)
        drops = [Drop.between(original, predictions(0.6), torch.zeros(1, 500)) for _ in range(8)]
        luckiest = min(drops, key=lambda drop: drop.points)
        cautious.append(luckiest.points + luckiest.allowance(8))
        covered.append(abs(luckiest.points - 2) <= luckiest.margin(8))
    assert sum(cautious) / 300 == pytest.approx(2, abs=0.25)
    assert sum(covered) >= 0.95 * 300


@pytest.mark.parametrize(
    ("images", "affordable", "views"), [(500, 10**6, 4), (500, 1000, 2), (5000, 10**6, 1), (500, 0, 1)]
)
def test_few_images_get_several_views_if_there_is_time(images, affordable, views):
    assert count_scoring_views(images, affordable) == views


def test_the_first_scoring_view_is_the_images_and_the_others_differ(shapes):
    views = torch.stack([scoring_view(shapes.test.images, number) for number in range(4)])
    assert torch.equal(views[0], shapes.test.images)
    assert len(views.flatten(1).unique(dim=0)) == 4
