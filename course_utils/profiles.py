"""The four profiles. They change amounts of data and recipes, never which code runs."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from course_utils._system.settings import checked_seed, data_source, home_folder
from course_utils.recipes import Recipe
from shrinker.core import CourseError


@dataclass(frozen=True, kw_only=True)
class Profile:
    """How much data and training the lessons and commands use."""

    name: str
    baseline: Recipe
    fine_tuning: Recipe
    distillation: Recipe
    int8_tuning: Recipe
    """Quantization-aware training of the int8 network, with its own float version as the teacher."""
    from_scratch: tuple[Recipe, Recipe, Recipe] | None = None
    """Replace the first three recipes when `run` trains a new ResNet on built-in data, for which they were tuned."""
    images: tuple[int | None, int | None, int | None] = (None, None, None)
    """How many training, validation and test images to use. None is all."""
    scan_images: int = 2000
    """Validation images for a score that is repeated many times, as in a search."""
    calibration_batch: int = 32
    """Images in each of the 50 batches that recalibrate BatchNorm."""
    lesson_epochs: float = float("inf")
    """The epochs that `Lesson.shorten` divides between a lesson's runs."""
    search_limits: tuple[int, float] = (12, 100)
    """The most rounds that `shrink` makes, and the most epochs in each, however many minutes it has."""
    language_model: str = "HuggingFaceTB/SmolLM2-135M"
    flops: str = "74%"
    seed: int = 0


_COLAB_RECIPE = Recipe(
    epochs=20,
    learning_rate=0.2,
    batch_size=256,
    nesterov=False,
    weight_decay=1e-4,
    warmup=2 / 20,
    mixed_precision=False,
)

# BatchNorm is folded away, so the steps are small. Decay would pull every logarithm of a scale towards zero.
_INT8_TUNING = Recipe(epochs=0.1, learning_rate=1e-4, weight_decay=0, shift=2, mixed_precision=False)

# A few epochs cannot overfit 45,000 images, so small crops or none do best, and small batches give more steps.
_SHORT_RECOVERY = Recipe(
    epochs=1, learning_rate=0.02, batch_size=64, momentum=0.85, label_smoothing=0.1, shift=0, check_every=0.5
)

PROFILES = {
    profile.name: profile
    for profile in (
        Profile(
            name="smoke",
            baseline=Recipe(epochs=2, learning_rate=0.05, batch_size=32, shift=2),
            fine_tuning=Recipe(epochs=1, learning_rate=0.01, batch_size=32, shift=2),
            distillation=Recipe(epochs=1, learning_rate=0.01, batch_size=32, shift=2),
            int8_tuning=replace(_INT8_TUNING, epochs=0.2, batch_size=32),
            images=(320, 100, 200),
            scan_images=50,
            calibration_batch=2,
            search_limits=(2, 1),
            language_model="tiny",
        ),
        Profile(
            name="quick",
            baseline=Recipe(epochs=4, learning_rate=0.2, muon_rate=0.035, shift=2, check_every=0.5),
            fine_tuning=Recipe(epochs=0.75, learning_rate=0.02, muon_rate=0.012, shift=2, check_every=0.5),
            distillation=Recipe(epochs=0.9, learning_rate=0.02, muon_rate=0.008, shift=2, check_every=0.5),
            int8_tuning=_INT8_TUNING,
            from_scratch=(
                Recipe(epochs=4, learning_rate=0.2, muon_rate=0.04, label_smoothing=0.1, shift=1, check_every=0.5),
                replace(_SHORT_RECOVERY, epochs=1.25, muon_rate=0.018),
                replace(_SHORT_RECOVERY, epochs=0.42, muon_rate=0.003),
            ),
            lesson_epochs=1.5,
        ),
        Profile(
            name="tutorial",
            baseline=_COLAB_RECIPE,
            fine_tuning=replace(_COLAB_RECIPE, epochs=12, learning_rate=0.1, warmup=2 / 12),
            # The Colab recipe ends with fine-tuning. These two come on top of it.
            distillation=replace(_COLAB_RECIPE, epochs=2, learning_rate=0.01),
            int8_tuning=_INT8_TUNING,
            images=(12_000, 2_000, 4_000),
            calibration_batch=256,
            flops="60e6",
            seed=123,
        ),
        Profile(
            name="full",
            # No label smoothing: it would flatten the soft targets that distillation learns from.
            baseline=Recipe(epochs=80, learning_rate=0.1, muon_rate=0.016, warmup=0.02, cutout=8, check_every=2),
            fine_tuning=Recipe(epochs=12, learning_rate=0.03, muon_rate=0.005, warmup=0.02, cutout=8),
            distillation=Recipe(epochs=140, learning_rate=0.03, muon_rate=0.01, warmup=0.02, cutout=8, check_every=2),
            int8_tuning=replace(_INT8_TUNING, epochs=0.5),
            scan_images=5000,
        ),
    )
}


@dataclass(frozen=True)
class Settings:
    """What a lesson or a command runs with."""

    profile: Profile
    data: str
    seed: int
    home: Path


def read_settings(
    *,
    profile: str | None = None,
    data: str | Path | None = None,
    seed: int | None = None,
    home: str | Path | None = None,
) -> Settings:
    """Return the settings. An argument overrides an environment variable, which overrides the default."""
    name = profile or os.environ.get("COURSE_PROFILE") or "quick"
    if name not in PROFILES:
        raise CourseError(f"There is no profile {name!r}.\nChoose one of: {', '.join(PROFILES)}.")
    return Settings(
        profile=PROFILES[name],
        data=data_source(data),
        seed=PROFILES[name].seed if seed is None else checked_seed(seed),
        home=home_folder(home),
    )
