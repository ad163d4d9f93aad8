"""The techniques of one round, in the form that the engine's steps take."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from course_utils._system.allocator import release_freed_memory
from course_utils._system.devices import default_device
from course_utils.compression import fastnas
from course_utils.compression.guided.imitation import Teacher, Views, imitate, with_more_views
from course_utils.compression.guided.statistics import with_own_statistics
from course_utils.data import Split
from course_utils.engine.shrinking.ranking import Cutter, Depth
from course_utils.engine.shrinking.wording import NO_TIME, NOTHING_TO_CUT
from course_utils.engine.steps import Job, Made
from course_utils.measure import count_flops, weighted_layers
from course_utils.recipes import Recipe

_TEACHERS_SHARE = 0.3
_MOST_KEPT_VALUES = 2**27
_SETTLING_STEPS = 300


class Fruitless(Exception):
    """The search cannot go on, for the reason in the message."""


def cut(job: Job, cutter: Cutter, batches: Sequence[Tensor], depth: Depth, seconds: float) -> Made:
    model = with_own_statistics(job.model, batches)
    smaller = cutter.cut(model, batches, depth, seconds)
    if smaller is model:
        raise Fruitless(NOTHING_TO_CUT)
    return Made(smaller)


def searched(job: Job, like: nn.Module) -> Made:
    """FastNAS's subnet with the FLOPs of the network `like`, or else its smallest."""
    divisor, data = fastnas.DIVISORS[0], job.data
    flops = max(count_flops(like, data.image_shape), fastnas.smallest_flops(job.model, data, divisor))
    subnet = fastnas.prune(
        job.model, data, min(flops, 1e18), channel_divisor=divisor, calibration=data.train.batches(4)
    )
    return Made(subnet)


@dataclass
class Tutor:
    """The teacher, and the views that it has answered so far."""

    teacher: Teacher
    split: Split
    labelled: bool
    seed: int
    batch: int
    flip: bool = True
    views: Views | None = None
    made: int = 0
    seconds_per_view: float = 0

    def prepare(self, count: int) -> Views:
        release_freed_memory()
        started = time.monotonic()
        numbers = range(self.made, self.made + count)
        views = with_more_views(self.views, self.teacher, self.split, self.labelled, numbers, self.seed, self.flip)
        self.made += count
        self.seconds_per_view = (time.monotonic() - started) / count
        self.views = views.tail(max(count, _MOST_KEPT_VALUES // views.targets.shape[1]))
        release_freed_memory()
        return self.views


def distilled(job: Job, tutor: Tutor, was_cut: bool, until: float, latest: float) -> Made:
    """As many steps as fit `until` that time. If the machine slows down so much that `latest` passes, it gives up."""
    model, views = job.model.to(default_device()), tutor.views or tutor.prepare(2 * tutor.batch)
    stamps: list[float] = []
    trial = views.tail(tutor.batch)
    imitate(
        model,
        trial,
        _recipe(model, trial, 3 * len(trial), tutor.batch, was_cut),
        job.seed,
        lambda *_: stamps.append(time.monotonic()),
    )
    per_image = (stamps[-1] - stamps[0]) / (len(stamps) - 1) / min(tutor.batch, len(views))
    most = job.profile.search_limits[1] * len(tutor.split)
    seconds = until - time.monotonic()
    # A fresh view teaches more than a repeated one, as long as the teacher is quick.
    fresh = min(
        seconds / (per_image + tutor.seconds_per_view), _TEACHERS_SHARE * seconds / tutor.seconds_per_view, most
    )
    views = tutor.prepare(max(tutor.batch, int(fresh)))
    images = int(max(tutor.batch, min(most, (until - time.monotonic()) / per_image)))
    views = views.tail(images)

    def give_up_if_late(*_: object) -> None:
        if time.monotonic() > latest:
            raise Fruitless(NO_TIME)

    started = time.monotonic()
    student = imitate(model, views, _recipe(model, views, images, tutor.batch, was_cut), job.seed, give_up_if_late)
    release_freed_memory()
    return Made(student, None, {"images_seen": images, "seconds": time.monotonic() - started})


def _recipe(model: nn.Module, views: Views, images: int, batch: int, was_cut: bool) -> Recipe:
    """AdamW's steps do not grow with the weights, so the rate must.

    Without BatchNorm a network bears less. In a short run it bears less still, or it ends further from its teacher.
    """
    sizes = sorted(layer.weight.detach().square().mean().sqrt().item() for layer in weighted_layers(model).values())
    has_norms = any(isinstance(layer, _BatchNorm) for layer in model.modules())
    share = (0.005 if has_norms else 0.002 * min(1, images / batch / _SETTLING_STEPS)) * (1 if was_cut else 0.6)
    return Recipe(
        epochs=images / len(views),
        learning_rate=share * max(1e-3, sizes[len(sizes) // 2]),
        batch_size=batch,
        adamw=True,
        weight_decay=0.01,
        warmup=0.05,
        average_steps=has_norms * min(50, images // batch // 10),  # steadies BatchNorm's statistics
    )
