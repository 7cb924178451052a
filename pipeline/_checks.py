"""Checks of arguments, worded alike everywhere."""

import operator
from typing import Any


def whole_number(name: str, value: Any, minimum: int) -> int:
    """`value` as an int, if it is a whole number of at least `minimum`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    number = operator.index(value)
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {number}")
    return number


def byte_count(name: str, value: Any) -> int:
    """A size in bytes, which may be written as a float such as 4e9."""
    return whole_number(name, int(value) if isinstance(value, float) else value, 0)
