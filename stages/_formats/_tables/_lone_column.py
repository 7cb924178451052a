"""Files in which one column and several look alike: `1,5` on each line, or words between spaces."""

import csv
import logging
import re
from statistics import mode

import pyarrow.compute as pc

from ._rows import SAMPLE_ROWS, Rows
from ._spelling import MISSING, is_number, shown

_log = logging.getLogger("headrace.stages")

_DECIMAL = r"[-+]?(0|[1-9][0-9]*|[1-9][0-9]{0,2}(\.[0-9]{3})+)(,[0-9]+([eE][-+]?[0-9]+)?)?"
#: Of so many distinct whole numbers, some would end in 0. Decimals often lose their last zeros.
_ENOUGH_VALUES = 100


def check_not_decimals(rows: Rows) -> None:
    """For a table whose delimiter was found and not given. A header or a third column settles it."""
    if rows.delimiter != "," or not all(map(is_number, first := rows.row(0))) or len(first) > 2:
        return
    # Not `column`, which would hide the space in `1, 5`.
    lines = pc.binary_join(rows.cells, pc.cast(",", rows.cells.type.value_type))
    if not (_all_match(lines, _DECIMAL) and _any_match(lines, ",")):
        return
    fractions = pc.unique(rows.column(1))
    no_last_zero = len(fractions) >= _ENOUGH_VALUES and not _any_match(fractions, "0$")
    message = (
        f"{rows.describe(0)} may be two numbers or one with a decimal comma, and the file has no header to "
        "tell. Pass delimiter=',' for two columns, or decimal=',' for one."
    )
    if no_last_zero or _any_match(lines, r",0[0-9]|^-0,|,.*[eE]|^[^,]*$"):
        raise ValueError(message)
    _log.warning("%s It is read as two.", message)


def check_not_spaced(rows: Rows) -> None:
    """For a table of one column, whose delimiter was not given. `rows` includes any header."""
    lines = [" ".join(rows.row(index)) for index in range(min(len(rows), SAMPLE_ROWS))]
    if any("\n" in line for line in lines):  # a quoted cell
        return
    first, *rest = (next(csv.reader([line[:4096]], delimiter=" ", skipinitialspace=True)) for line in lines)
    width = mode(map(len, rest)) if rest else 0
    if width < 2 or len(first) not in (width, max(2, width - 1)):
        return
    # A cell of several words, such as `New York`, makes its row longer.
    even = [words for words in rest if len(words) == width]
    if min(map(len, rest)) < width or 2 * len(even) <= len(rest):
        return
    if all(map(is_number, lines[1:])):  # `1 234`
        return
    columns = [set(column) for column in zip(*even, strict=True)]
    numbers = [column for column in columns if all(map(is_number, column.difference(MISSING) or [""]))]
    # `Room 12` and `5 kg` differ in one word only.
    varied = sum(len(column) > 1 for column in columns) > 1 or len(rest) == 1
    message = (
        f"{'every row' if even == rest else 'nearly every row'} of {rows.source} has {width} words between "
        f"spaces, as in {shown(' '.join(even[-1]))}, so they may be columns. Pass delimiter=' ' to split at "
        "spaces, or delimiter=',' for one column of text."
    )
    if even == rest and ((numbers and varied) or all(re.search(r"\S  +\S", line) for line in lines)):
        raise ValueError(message)
    if len(even) > 1:
        _log.warning("%s It is read as one.", message)


def _all_match(cells: object, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(cells, f"^{pattern}$")).as_py())


def _any_match(cells: object, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())
