"""Class numbers that are written as text."""

import re
from decimal import Decimal

_NUMBER = re.compile(r"[-+]?[0-9]{1,18}(?:\.[0-9]*)?(?:[eE][-+]?[0-9]{1,2})?")
_ANY = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?"
#: A range or a date, such as `18-25`, is a name.
_NUMBERS = re.compile(rf"\[?{_ANY}(?:[,\s]++{_ANY})*+,?\]?")


def is_numeric(label: str) -> bool:
    """Whether it is a number of any kind, or several."""
    return _NUMBERS.fullmatch(label) is not None


def class_number(label: str) -> int | None:
    """The whole number in `7`, `7.0` or `7.000e+00`, as `numpy.savetxt` writes it."""
    if not _NUMBER.fullmatch(label):
        return None
    number = Decimal(label)
    return int(number) if number == int(number) and abs(number) < 2**63 else None
