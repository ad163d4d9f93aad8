"""Numbers as people type them: with a unit, or with a decimal comma."""

import re
from collections.abc import Mapping

from shrinker.core.errors import CourseError

_QUANTITY = re.compile(r"([+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[+-]?\d+)?)\s*(\D*)")


def read_quantity(flag: str, text: str, units: Mapping[str, float], advice: str) -> float:
    """Return the number in `text`, times the value of its unit. `units` has the key "" if none is needed."""
    match = _QUANTITY.fullmatch(text.strip().lower())
    if not match or match[2] not in units:
        raise CourseError(f"{flag} {text!r} cannot be used.\nGive {advice}.")
    number = match[1]
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", number):
        raise CourseError(
            f"{flag} {text!r} is ambiguous, because a comma may mark decimals or thousands.\n"
            f"Write {number.replace(',', '.')} or {number.replace(',', '')}."
        )
    return float(number.replace(",", ".")) * units[match[2]]
