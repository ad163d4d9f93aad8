import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from course_utils import CourseError, Recipe, measure, train, training
from course_utils.models import VisionTransformer
from course_utils.muon import Muon, orthogonalize
from course_utils.schedulers import warmup_cosine
from shrinker.core.devices import device_of
from tests.helpers import same_weights

RECIPE = Recipe(epochs=3, learning_rate=0.05, batch_size=32)  # four steps an epoch on 100 images


def interrupt_at(last_step):
    def after_step(_, step):
        if step == last_step:
            raise KeyboardInterrupt

    return after_step


def scripted_accuracies(monkeypatch, *values):
    remaining = iter(values)
    monkeypatch.setattr(training, "accuracy", lambda *_: next(remaining))


def test_it_learns(shapes, small_resnet):
    memorise = replace(RECIPE, epochs=25, shift=0, flip=False, check_every=25)
    assert measure.accuracy(train(small_resnet, shapes, memorise).model, shapes.train) > 35


def test_the_input_and_the_random_state_are_left_alone(shapes, small_resnet):
    before, random_state = copy.deepcopy(small_resnet), torch.get_rng_state()
    result = train(small_resnet, shapes, RECIPE)
    assert same_weights(small_resnet, before) and torch.equal(torch.get_rng_state(), random_state)
    assert not result.model.training and all(weight.is_contiguous() for weight in result.model.parameters())


def test_the_seed_decides_the_result(shapes, small_resnet):
    first, again, other = (train(small_resnet, shapes, RECIPE, seed=seed).model for seed in (1, 1, 2))
    assert same_weights(first, again) and not same_weights(first, other)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"muon_rate": 0.02, "cutout": 8},
        {"momentum": 0},
        {"check_every": 0.75},
        {"adamw": True},
        {"average_steps": 3},
        {"linear_decay": True, "small_images": 0.75},
    ],
)
@pytest.mark.parametrize("last_step", [2, 7])
def test_resumption_is_exact_even_with_dropout(shapes, small_resnet, tmp_path, change, last_step):
    model, recipe, state = nn.Sequential(nn.Dropout(0.1), small_resnet), replace(RECIPE, **change), tmp_path / "state"
    with pytest.raises(KeyboardInterrupt):
        train(model, shapes, recipe, resume_file=state, after_step=interrupt_at(last_step))
    steps = []
    resumed = train(model, shapes, recipe, resume_file=state, after_step=lambda _, step: steps.append(step))
    unbroken = train(model, shapes, recipe)
    assert steps[0] == (1 if last_step == 2 else 7 if "check_every" in change else 5)
    assert same_weights(resumed.model, unbroken.model)
    assert (resumed.history, resumed.images_seen) == (unbroken.history, 300)


def test_resumption_is_exact_with_float16_loss_scaling(shapes, small_resnet, tmp_path, monkeypatch):
    if not torch.cuda.is_available():  # only CUDA gets float16 unforced, and its scaler needs float64, which MPS lacks
        monkeypatch.setenv("COURSE_DEVICE", "cpu")
    monkeypatch.setattr(training, "half_precision", lambda _: torch.float16)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3072, 10))
    with pytest.raises(KeyboardInterrupt):
        train(model, shapes, RECIPE, resume_file=tmp_path / "state", after_step=interrupt_at(7))
    assert train(model, shapes, RECIPE, resume_file=tmp_path / "state").history == train(model, shapes, RECIPE).history


def test_another_runs_state_is_refused_and_kept(shapes, small_resnet, tmp_path):
    state = tmp_path / "state"
    trained = train(small_resnet, shapes, RECIPE, resume_file=state).model
    saved = state.read_bytes()
    for model, data, recipe, seed in [
        (trained, shapes, RECIPE, 0),
        (small_resnet, shapes.subset(train=90), RECIPE, 0),
        (small_resnet, shapes, replace(RECIPE, epochs=4), 0),
        (small_resnet, shapes, RECIPE, 1),
    ]:
        with pytest.raises(CourseError, match="other weights, data, recipe, seed or loss"):
            train(model, data, recipe, seed=seed, resume_file=state)
    with pytest.raises(CourseError, match="seed or loss"):
        train(small_resnet, shapes, RECIPE, loss=lambda model, images, _: model(images).sum(), resume_file=state)
    assert state.read_bytes() == saved


def test_numpy_numbers_are_as_good_as_pythons(shapes, small_resnet, tmp_path):
    train(small_resnet, shapes, RECIPE, seed=1, resume_file=tmp_path / "state")
    recipe = replace(RECIPE, epochs=np.int64(3), batch_size=np.int32(32), learning_rate=np.float64(0.05))
    assert train(small_resnet, shapes, recipe, seed=np.int64(1), resume_file=tmp_path / "state").images_seen == 300


def test_patience_stops_and_the_first_best_check_is_returned(shapes, small_resnet, monkeypatch):
    scripted_accuracies(monkeypatch, 10, 30, 20, 30, 99)
    snapshots = {}
    recipe = replace(RECIPE, patience=2, check_every=0.5)
    result = train(small_resnet, shapes, recipe, after_step=lambda m, step: snapshots.update({step: copy.deepcopy(m)}))
    assert [check.step for check in result.history] == [2, 4, 6, 8]
    assert result.best.step == 4 and same_weights(result.model, snapshots[4])


def test_an_epoch_shows_every_image_once_to_a_custom_loss(shapes, small_resnet):
    seen = []

    def loss(model, images, labels):
        seen.append(images.cpu())
        return F.cross_entropy(model(images), labels)

    result = train(small_resnet, shapes, replace(RECIPE, epochs=1.5, shift=0, flip=False), loss=loss)
    expected = (shapes.train.images.to(device_of(result.model)) / 255).cpu()  # a GPU rounds the division differently
    assert torch.equal(torch.cat(seen[:4]).unique(dim=0), expected.unique(dim=0))
    assert not torch.equal(seen[0], seen[4])
    assert result.images_seen == 164


@pytest.mark.parametrize(("decay", "rates"), [(True, [0.025, 0.05, 0.05, 0.025]), (False, [0.025, 0.05, 0.05, 0.05])])
def test_the_schedule_sets_the_size_of_each_step(shapes, decay, rates):
    recipe = replace(RECIPE, epochs=1, warmup=0.5, cosine_decay=decay, momentum=0, weight_decay=0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3072, 10))
    biases = [model[1].bias[0].item()]
    train(
        model,
        shapes,
        recipe,
        loss=lambda m, *_: m[1].bias[0],
        after_step=lambda m, _: biases.append(m[1].bias[0].item()),
    )
    assert (-torch.tensor(biases).diff()).tolist() == pytest.approx(rates, rel=1e-4)
    assert warmup_cosine(0, 1, 0) == 1


def test_a_diverging_loss_stops_with_advice(shapes):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3072, 10))
    with pytest.raises(CourseError, match=r"(?s)loss became (nan|inf).*Lower the learning rate"):
        train(model, shapes, replace(RECIPE, learning_rate=1e30))


def test_weights_that_the_last_step_ruins_are_not_returned(shapes, small_resnet):
    def ruin(model, step):
        if step == 4:
            model.linear.weight.data.fill_(torch.nan)

    with pytest.raises(CourseError, match="Lower the learning rate"):
        train(small_resnet, shapes, replace(RECIPE, epochs=1), after_step=ruin)


@pytest.mark.parametrize(
    "change",
    [
        {"epochs": 0},
        {"epochs": "3"},
        {"learning_rate": float("nan")},
        {"batch_size": 32.5},
        {"warmup": 2},
        {"small_images": 75},
        {"patience": 0},
    ],
)
def test_an_impossible_recipe_names_the_setting(change):
    with pytest.raises(CourseError, match=next(iter(change))):
        replace(RECIPE, **change)


@pytest.mark.parametrize("shape", [(16, 144), (64, 27)])
def test_orthogonalize_brings_singular_values_near_one(shape):
    values = torch.linalg.svdvals(orthogonalize(100 * torch.randn(shape)))
    assert values.min() > 0.6 and values.max() < 1.25


@pytest.mark.parametrize("rank", [1, 8, 64])
def test_orthogonalize_applies_its_polynomial_five_times_to_each_singular_value(rank):
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(64, rank, generator=generator) @ torch.randn(rank, 576, generator=generator)
    columns, values, rows = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    torch.testing.assert_close(orthogonalize(matrix), (columns * values @ rows).float(), atol=1e-4, rtol=0)


def test_muon_moves_weights_of_one_shape_as_it_would_each_alone():
    together = [nn.Parameter(torch.randn(shape)) for shape in [(8, 4, 3, 3), (8, 8, 1, 1), (8, 4, 3, 3)]]
    alone = [nn.Parameter(weight.detach().clone()) for weight in together]
    optimizers = [Muon(weights, lr=0.1, momentum=0.9) for weights in (together, *([weight] for weight in alone))]
    for _ in range(2):
        for scale, (first, second) in enumerate(zip(together, alone, strict=True)):
            first.grad = second.grad = 100**scale * torch.randn_like(first)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)


def test_muon_moves_downhill_by_its_rate_and_keeps_the_norm():
    weight = nn.Parameter(torch.randn(8, 4, 3, 3))
    before, weight.grad = weight.detach().clone(), torch.randn_like(weight)
    Muon([weight], lr=0.01, momentum=0.9).step()
    assert weight.norm().item() == pytest.approx(before.norm().item())
    assert ((weight - before).norm() / before.norm()).item() == pytest.approx(0.01, rel=0.05)
    assert ((weight - before) * weight.grad).sum() < 0


def test_a_linear_decay_falls_by_equal_steps_after_the_warm_up(shapes, small_resnet):
    recipe = replace(RECIPE, epochs=1.5, learning_rate=0.04, warmup=1 / 3, linear_decay=True, check_every=0.25)
    rates = [check.learning_rate for check in train(small_resnet, shapes, recipe).history]
    assert rates == pytest.approx([0.02, 0.04, 0.04, 0.03, 0.02, 0.01])


def test_small_images_grow_to_their_full_size(shapes, small_resnet):
    sides = []

    def loss(model, images, labels):
        sides.append(images.shape[2:])
        return F.cross_entropy(model(images), labels)

    train(small_resnet, shapes, replace(RECIPE, epochs=2, small_images=0.75), loss=loss)
    assert sides == [(side, side) for side in (16, 16, 16, 16, 24, 24, 32, 32)]


@pytest.mark.parametrize("model", [nn.Sequential(nn.Flatten(), nn.Linear(3072, 10)), VisionTransformer()])
def test_small_images_are_refused_for_a_network_of_one_size(shapes, model):
    with pytest.raises(CourseError, match="Leave small_images at 0"):
        train(model, shapes, replace(RECIPE, small_images=0.5))


def test_a_moving_average_is_what_is_kept_and_does_not_disturb_training(shapes, small_resnet):
    recipe, seen = replace(RECIPE, epochs=1), []
    train(small_resnet, shapes, recipe, after_step=lambda model, _: seen.append(model.linear.weight.detach().clone()))
    averaged = train(small_resnet, shapes, replace(recipe, average_steps=2)).model
    torch.testing.assert_close(averaged.linear.weight, (seen[0] + seen[1]) / 8 + seen[2] / 4 + seen[3] / 2)


def test_adamw_takes_steps_of_the_rate_and_decays_only_matrices(shapes):
    model = nn.Sequential(nn.Flatten(), nn.Linear(3072, 10))
    recipe = Recipe(epochs=1, learning_rate=0.01, adamw=True, weight_decay=10)
    trained = train(model, shapes, recipe, loss=lambda model, *_: 5 * (model[1].weight.sum() + model[1].bias.sum()))
    torch.testing.assert_close(trained.model[1].weight.cpu(), 0.9 * model[1].weight - 0.01)
    torch.testing.assert_close(trained.model[1].bias.cpu(), model[1].bias - 0.01)
