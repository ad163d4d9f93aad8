"""Numbers as people type them: with a unit, or with a decimal comma."""

import re
from collections.abc import Mapping

from shrinker.core.errors import CourseError

_QUANTITY = re.compile(r"(?P<number>[+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d+)?)\s*(?P<unit>\D*)")
_AMBIGUOUS_COMMA = re.compile(r"[1-9]\d{0,2},\d{3}")  # 1,000 is one in some countries, and a thousand in others


def read_quantity(flag: str, text: str, units: Mapping[str, float], advice: str) -> float:
    """Return the number in `text`, times the value of its unit. `units` has the key "" if none is needed."""
    match = _QUANTITY.fullmatch(text.strip().lower())
    if not match or match["unit"] not in units:
        raise unusable_value(flag, text, advice)
    number = match["number"]
    with_point = number.replace(",", ".")
    if _AMBIGUOUS_COMMA.fullmatch(number):
        raise CourseError(
            f"{flag} {text!r} is ambiguous, because a comma may mark decimals or thousands.\n"
            f"Write {with_point} or {number.replace(',', '')}."
        )
    return float(with_point) * units[match["unit"]]


def unusable_value(flag: str, value: object, advice: str) -> CourseError:
    """Return the error that refuses a flag's value. `advice` describes what to give instead."""
    return CourseError(f"{flag} {value!r} cannot be used.\nGive {advice}.")
