from dataclasses import replace

import pytest

from course_utils.data import load_data
from course_utils.models import ResNet, VisionTransformer
from course_utils.profiles import PROFILES
from course_utils.run.fitting import fitted_profile
from shrinker.loading.classifiers.starting_point import StartingPoint

QUICK = PROFILES["quick"]


@pytest.fixture(scope="module")
def new_resnet():
    return StartingPoint(load_data("shapes", images=PROFILES["smoke"].images), ResNet(), "resnet20", trained=False)


def test_a_new_resnet_gets_the_recipes_that_were_tuned_for_it(new_resnet):
    fitted = fitted_profile(QUICK, new_resnet, effort=1, flip=True)
    assert (fitted.baseline, fitted.fine_tuning, fitted.distillation) == QUICK.from_scratch


def test_effort_and_flip_reach_the_tuned_recipes(new_resnet):
    tuned = QUICK.from_scratch[1]
    fitted = fitted_profile(QUICK, new_resnet, effort=2, flip=False)
    assert fitted.fine_tuning == replace(tuned, epochs=2 * tuned.epochs, flip=False)


@pytest.mark.parametrize("difference", ["trained", "pretrained", "another network", "own images"])
def test_any_other_start_keeps_the_general_recipes(new_resnet, difference):
    change = {
        "another network": {"model": VisionTransformer()},
        "own images": {"data": replace(new_resnet.data, name="my photos")},
    }.get(difference, {difference: True})
    start = replace(new_resnet, **change)
    fitted = fitted_profile(QUICK, start, effort=1, flip=True)
    general = fitted_profile(replace(QUICK, from_scratch=None), start, effort=1, flip=True)
    assert replace(fitted, from_scratch=None) == general
