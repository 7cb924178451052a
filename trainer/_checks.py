"""Checks on the numbers and names that users pass."""

from numbers import Integral, Real


def check_count(name: str, value: object, *, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name}={value!r} is not a whole number. Pass an int of {least} or more.")
    if int(value) < least:
        raise ValueError(f"{name}={value} is too small. Pass {least} or more.")


def check_seconds(value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"seconds={value!r} is not a number. Pass a number of 0 or more.")
    if not float(value) >= 0:
        raise ValueError(f"seconds={value} is not a length of time. Pass 0 or more.")


def check_name(name: object, of: str) -> None:
    if not (isinstance(name, str) and name and name.isprintable()):
        raise ValueError(f"name={name!r} cannot label a {of}. Pass printable text.")
