import pytest
import torch

from course_utils import CourseError
from course_utils.profiles import PROFILES, read_settings
from shrinker.core.devices import default_device


def test_arguments_beat_the_environment_which_beats_the_defaults(monkeypatch):
    assert (read_settings().profile.name, read_settings().data) == ("smoke", "shapes")
    given = read_settings(profile="tutorial", data="cifar10")
    assert (given.profile.name, given.data, given.seed) == ("tutorial", "cifar10", 123)
    assert read_settings(profile="tutorial", seed=0).seed == 0
    monkeypatch.delenv("COURSE_PROFILE")
    monkeypatch.setenv("COURSE_DATA", "")
    assert (read_settings().profile.name, read_settings().data) == ("quick", "auto")


def test_an_unknown_device_is_explained(monkeypatch):
    monkeypatch.setenv("COURSE_DEVICE", "tpu")
    with pytest.raises(CourseError, match="COURSE_DEVICE is 'tpu'"):
        default_device()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a GPU that does not work")
def test_a_gpu_that_cannot_compute_is_explained(monkeypatch):
    monkeypatch.delenv("COURSE_DEVICE", raising=False)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    with pytest.raises(CourseError, match="COURSE_DEVICE=cpu"):
        default_device()


def test_the_tutorial_profile_is_the_colab_recipe():
    profile = PROFILES["tutorial"]
    assert (profile.images, profile.seed, profile.flops) == ((12_000, 2_000, 4_000), 123, "60e6")
    assert (profile.scan_images, profile.calibration_batch) == (2_000, 256)
    for recipe, epochs, rate in ((profile.baseline, 20, 0.2), (profile.fine_tuning, 12, 0.1)):
        assert (recipe.epochs, recipe.learning_rate, recipe.epochs * recipe.warmup) == (epochs, rate, 2)
        assert (recipe.batch_size, recipe.momentum, recipe.weight_decay, recipe.shift) == (256, 0.9, 1e-4, 4)
        assert recipe.flip and recipe.cosine_decay and recipe.check_every == 1
        assert not any((recipe.nesterov, recipe.label_smoothing, recipe.cutout, recipe.muon_rate, recipe.patience))
