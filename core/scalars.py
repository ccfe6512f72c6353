"""Numbers as users' code returns them, made into Python's own."""

import math
from typing import Any

LARGEST = 1e100
"""The most that a reward or an info number may be in size. Sums and squares of such numbers cannot overflow."""
_LABEL_CHARACTERS = 100


def is_usable(number: float) -> bool:
    """False of NaN too."""
    return abs(number) <= LARGEST


def as_number(value: Any) -> float | None:
    """None if it is no number. A flag stays a bool, and an array or a tensor of one element is that element."""
    try:
        value = value.item() if hasattr(value, "item") else value
        if isinstance(value, bool):
            return value
        return float(value) if hasattr(value, "__float__") else None
    except OverflowError:  # An int can be larger than any float.
        return math.inf if value > 0 else -math.inf
    except (TypeError, ValueError, RuntimeError):  # As for a tensor of several elements.
        return None


def plain_values(info: Any) -> dict[str, float | str]:
    """The numbers, flags and texts of a mapping."""
    values = {str(name): str(value) if isinstance(value, str) else as_number(value) for name, value in info.items()}
    return {name: value for name, value in values.items() if value is not None}


def numbers_and_labels(values: dict[str, float | str]) -> tuple[dict[str, float], dict[str, str]]:
    """Those that can be averaged, and the texts that are short enough to keep."""
    numbers = {name: value for name, value in values.items() if not isinstance(value, str) and is_usable(value)}
    labels = {name: text for name, text in values.items() if isinstance(text, str) and len(text) <= _LABEL_CHARACTERS}
    return numbers, labels
