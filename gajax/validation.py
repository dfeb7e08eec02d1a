"""Range checks for numeric settings."""

import math
from numbers import Integral, Real
from typing import Any


def check_count(
    name: str, value: Any, minimum: int, maximum: float = math.inf, optional: bool = False
) -> None:
    """Raise ValueError unless `value` is an integer from `minimum` to `maximum`."""
    if value is None and optional:
        return
    if (
        not isinstance(value, Integral)
        or isinstance(value, bool)
        or not minimum <= int(value) <= maximum
    ):
        range_text = (
            f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum:,}"
        )
        raise ValueError(f"{name} must be an integer {range_text}, not {value!r}.")


def check_number(
    name: str, value: Any, minimum: float, maximum: float, optional: bool = False
) -> None:
    """Raise ValueError unless `value` is a real number from `minimum` to `maximum`."""
    if not (value is None and optional) and not (
        isinstance(value, Real) and minimum <= float(value) <= maximum
    ):
        raise ValueError(f"{name} must be a number from {minimum:g} to {maximum:g}, not {value!r}.")
