"""The model and the text that lab F's target is attempted on."""

import os
from typing import Any

from course_kit.labs.lab import Trial
from course_utils._system.settings import SHAPES, data_source
from course_utils.language.model import SMOLLM2, TINY, load_language_model
from course_utils.lesson.start import LanguageLesson
from shrinker.core import user_path
from shrinker.loading.language.text import TextData, TextSplit, load_text

_SMOLLM2_WEIGHTS = 134_515_008  # a copy's folder may have any name
_LENGTH = 128  # many short windows cover more subjects than a few long ones


def notebook_trial(lesson: LanguageLesson) -> Trial:
    """Return a trial on the lesson's own model and text."""
    return _trial(lesson.model, lesson.text, slice(0, 32, 4), lesson.seed)


def grading_trial(seed: int) -> Trial:
    """Return a trial on validation windows that lie between a notebook's. Nothing is downloaded."""
    model, tokenizer = load_language_model(TINY if data_source() == SHAPES else _local_model())
    return _trial(model, load_text(tokenizer), slice(2, 34, 4), seed)


def _local_model() -> str:
    """Return the name of a real model that is on this machine, or else that of the tiny one."""
    from huggingface_hub import try_to_load_from_cache

    if (folder := os.environ.get("COURSE_LANGUAGE_MODEL")) and user_path(folder).is_dir():
        return folder
    return SMOLLM2 if isinstance(try_to_load_from_cache(SMOLLM2, "model.safetensors"), str) else TINY


def _trial(model: Any, text: TextData, held_out: slice, seed: int) -> Trial:
    def cut(split: TextSplit, windows: slice) -> TextSplit:
        return TextSplit(split.tokens[windows, :_LENGTH], split.labels[windows, :_LENGTH])

    is_full = model.network.num_parameters() == _SMOLLM2_WEIGHTS
    return Trial(model, cut(text.train, slice(None)), cut(text.validation, held_out), seed, is_full)
