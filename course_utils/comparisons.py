"""The public names of `lesson/comparisons.py`."""

from course_utils.lesson.comparisons import Gap, gap, per_seed, summary

__all__ = ["Gap", "gap", "per_seed", "summary"]
