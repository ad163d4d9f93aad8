"""Adapting a profile's recipes to another network or other images."""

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
_TUNED_SIDE = 32  # the profiles' shifts and cutouts are in pixels of such an image
_MIN_SCAN_IMAGES = 100
# A small data set of the user's gets more epochs, as if it had about this many images, and small batches.
_SMALL_DATA_IMAGES = 4000
_MAX_EPOCH_FACTOR = 8
_OWN_DATA_BATCH = 32
# AdamW needs far less tuning than SGD, so it trains what the profiles were not tuned for.
_ADAMW_RATES = {"baseline": 2e-3, "fine_tuning": 5e-4, "distillation": 3e-4}
_PRETRAINED_RATE = 3e-4
_ADAMW_DECAY = 0.02


def fitted_profile(profile: Profile, start: StartingPoint, effort: float, flip: bool) -> Profile:
    """Return `profile` adapted to `start`. Its recipes were tuned for ResNet20 on 45,000 images of 32 pixels."""
    if not (isinstance(effort, Real) and 0 < effort < math.inf):
        raise CourseError(f"The effort {effort!r} cannot be used.\nGive a number above 0: 2 trains twice as long.")
    own_images = start.data.name not in BUILT_IN
    is_tuned_for = isinstance(start.model, ResNet) and not own_images
    if profile.from_scratch and is_tuned_for and not (start.trained or start.pretrained):
        baseline, fine_tuning, distillation = profile.from_scratch
        profile = replace(profile, baseline=baseline, fine_tuning=fine_tuning, distillation=distillation)

    zoom = math.sqrt(math.prod(start.data.image_shape[1:])) / _TUNED_SIDE
    shortfall = (profile.images[0] or _SMALL_DATA_IMAGES) // len(start.data.train)
    repeats = min(_MAX_EPOCH_FACTOR, max(1, shortfall)) if own_images else 1
    rates = _ADAMW_RATES | {"baseline": _PRETRAINED_RATE} if start.pretrained else _ADAMW_RATES
    recipes: dict[str, Any] = {}
    for stage in RECIPES:
        recipe: Recipe = getattr(profile, stage)
        recipe = replace(recipe, epochs=recipe.epochs * effort * repeats, check_every=recipe.check_every * repeats)
        recipe = replace(recipe, shift=round(recipe.shift * zoom), cutout=round(recipe.cutout * zoom), flip=flip)
        if own_images:
            recipe = replace(recipe, batch_size=min(recipe.batch_size, _OWN_DATA_BATCH))
        if stage in rates and not is_tuned_for:
            recipe = replace(recipe, adamw=True, learning_rate=rates[stage], weight_decay=_ADAMW_DECAY, muon_rate=0.0)
        recipes[stage] = recipe

    # A search scores and recalibrates hundreds of times, so it uses fewer images if they are larger.
    pixel_ratio = max(1, zoom**2)
    scan_images = max(_MIN_SCAN_IMAGES, round(profile.scan_images / pixel_ratio))
    calibration_batch = max(2, round(profile.calibration_batch / pixel_ratio))
    return replace(profile, **recipes, scan_images=scan_images, calibration_batch=calibration_batch)
