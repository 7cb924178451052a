"""How numbers and missing values are written. The patterns suit both `re` and pyarrow's RE2."""

import re
import reprlib

#: Missing in a column of numbers. A dash is not here: accountants write it for zero.
MISSING = ("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NULL", "null", "\\N", "?", "None", "na")
#: These are missing only among numbers, since they make good names for classes.
ALSO_NAMES = ("None", "na")

#: Spaces of several widths, and apostrophes: these can only separate thousands.
GAPS = " \u00a0\u202f\u2009'\u2019"
MINUS = "\u2212"
_SIGN = f"[-+{MINUS}]?"


def _number(decimal: str, thousands: str) -> str:
    plain = rf"([0-9]+([{decimal}][0-9]*)?|[{decimal}][0-9]+)([eE][-+]?[0-9]+)?"
    groups = rf"[1-9][0-9]{{0,2}}(([{thousands}][0-9]{{3}})+|([{GAPS}][0-9]{{3}})+)([{decimal}][0-9]*)?"
    return rf"{_SIGN}({plain}|{groups}|(?i:inf|infinity))"


#: For each decimal mark, the other mark, which then separates thousands.
OTHER_MARK = {".": ",", ",": "."}
NUMBER = {mark: _number(mark, other) for mark, other in OTHER_MARK.items()}
ANY_NUMBER = f"({NUMBER['.']}|{NUMBER[',']})"
_UNIT = f"([{GAPS}]?[-%$€£¥]|[{GAPS}][A-Za-z°µ/]{{1,4}})"
#: A number with a currency, a unit or an accountant's minus.
DRESSED_NUMBER = rf"{_SIGN}[$€£¥] ?{ANY_NUMBER}|\({ANY_NUMBER}\)|{ANY_NUMBER}{_UNIT}"

_ANY_NUMBER = re.compile(ANY_NUMBER)
_SHOWN = reprlib.Repr()
_SHOWN.maxstring, _SHOWN.maxlist = 60, 8


def is_number(cell: str) -> bool:
    return _ANY_NUMBER.fullmatch(cell) is not None


def readings(cell: str) -> list[float]:
    """What a cell may mean, under either decimal mark."""
    return [
        float(re.sub(f"[{GAPS}{other}]", "", cell).replace(mark, ".").replace(MINUS, "-"))
        for mark, other in OTHER_MARK.items()
        if re.fullmatch(NUMBER[mark], cell)
    ]


def shown(value: object) -> str:
    """A cell or a row for a message: quoted, escaped and short."""
    return _SHOWN.repr(value)
