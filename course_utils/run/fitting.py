"""Carrying a profile's recipes over to another network or other images."""

import math
from dataclasses import replace
from numbers import Real
from typing import Any

from course_utils._system.settings import BUILT_IN
from course_utils.models import ResNet
from course_utils.profiles import Profile
from course_utils.recipes import Recipe
from shrinker.core import CourseError
from shrinker.loading.classifiers.starting_point import StartingPoint

RECIPES = ("baseline", "fine_tuning", "distillation", "int8_tuning")


def fitted_profile(profile: Profile, start: StartingPoint, effort: float, flip: bool) -> Profile:
    """The profile's recipes are for ResNet20 on 45,000 images of 32 pixels. This carries them over to `start`."""
    if not (isinstance(effort, Real) and 0 < effort < math.inf):
        raise CourseError(f"The effort {effort!r} cannot be used.\nGive a number above 0: 2 trains twice as long.")
    data, own_images = start.data, start.data.name not in BUILT_IN
    zoom = math.sqrt(math.prod(data.image_shape[1:])) / 32
    repeats = min(8, max(1, (profile.images[0] or 4000) // len(data.train))) if own_images else 1
    # AdamW is far less particular than SGD about a network that nobody has tuned for.
    rates = {"baseline": 3e-4 if start.pretrained else 2e-3, "fine_tuning": 5e-4, "distillation": 3e-4}
    is_new_resnet = isinstance(start.model, ResNet) and not (start.trained or start.pretrained)
    if profile.from_scratch and is_new_resnet and not own_images:
        baseline, fine_tuning, distillation = profile.from_scratch
        profile = replace(profile, baseline=baseline, fine_tuning=fine_tuning, distillation=distillation)
    recipes: dict[str, Any] = {}
    for stage in RECIPES:
        recipe: Recipe = getattr(profile, stage)
        recipe = replace(recipe, epochs=recipe.epochs * effort * repeats, check_every=recipe.check_every * repeats)
        recipe = replace(recipe, shift=round(recipe.shift * zoom), cutout=round(recipe.cutout * zoom), flip=flip)
        if own_images:
            recipe = replace(recipe, batch_size=min(recipe.batch_size, 32))
        if stage in rates and (own_images or not isinstance(start.model, ResNet)):
            recipe = replace(recipe, adamw=True, learning_rate=rates[stage], weight_decay=0.02, muon_rate=0.0)
        recipes[stage] = recipe
    fewer = max(1, zoom**2)  # a search repeats these hundreds of times
    return replace(
        profile,
        **recipes,
        scan_images=max(100, round(profile.scan_images / fewer)),
        calibration_batch=max(2, round(profile.calibration_batch / fewer)),
    )
