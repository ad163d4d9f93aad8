from functools import partial

import pytest
import torch
from course_utils.compression.guided.imitation import _label_loss, imitate, outputs, with_more_views

from course_utils import Recipe, load_checkpoint, measure
from course_utils.compression import blocks
from course_utils.compression.distillation import distillation_loss
from shrinker.passes.batchnorm import recalibrate, recalibrated_logits, with_own_statistics
from tests.helpers import same_weights, with_random_statistics


def test_the_first_views_are_the_images_and_the_later_ones_are_new(shapes):
    views = with_more_views(None, lambda images: images.mean((2, 3)), shapes.train, True, range(100), 0)
    views = with_more_views(views, lambda images: images.mean((2, 3)), shapes.train, True, range(100, 300), 0)
    pixels = views.pixels(torch.arange(300))
    assert torch.equal(pixels[:100], shapes.train.images / 255) and len(pixels.flatten(1).unique(dim=0)) > 295
    torch.testing.assert_close(views.targets[:, :3], pixels.mean((2, 3)))


def test_a_student_comes_nearer_to_its_teacher_without_labels(shapes):
    teacher = load_checkpoint("baseline", "shapes").model
    student = recalibrate(blocks.remove(teacher, ["layer3.1"]), [shapes.train.images / 255])
    views = with_more_views(None, partial(outputs, teacher), shapes.train, False, range(200), 0)
    taught = imitate(student, views, Recipe(epochs=2, learning_rate=5e-4, batch_size=16, adamw=True), seed=0)
    wanted = measure.predict(teacher, shapes.test)
    before, after = (distillation_loss(measure.predict(each, shapes.test), wanted, 4) for each in (student, taught))
    assert after < 0.8 * before


@pytest.mark.parametrize(("teacher", "label", "loss"), [([0, 0], 1, 0.693), ([9, 0], 1, 0), ([0, 0], -1, 0)])
def test_a_label_counts_unless_it_is_missing_or_the_teacher_rules_it_out(teacher, label, loss):
    truth = torch.tensor([[label, label, 0.25]])
    assert _label_loss(torch.zeros(1, 2), torch.tensor([teacher]).float(), truth) == pytest.approx(loss, abs=1e-3)


def test_taking_on_other_statistics_keeps_the_logits_and_makes_training_mode_agree(shapes, small_resnet, monkeypatch):
    monkeypatch.setattr("shrinker.passes.statistics.half_precision", lambda _: None)
    model, images = with_random_statistics(small_resnet), shapes.train.images / 255
    adapted = with_own_statistics(model, [images])
    torch.testing.assert_close(adapted(images), model(images), atol=1e-4, rtol=1e-4)
    untouched = with_own_statistics(model, [images])
    torch.testing.assert_close(recalibrated_logits(adapted, images), model(images), atol=1e-2, rtol=1e-2)
    assert same_weights(adapted, untouched)
