"""Finds totals and notes below the data."""

import logging
import math
import re
from collections.abc import Collection

import pyarrow.compute as pc

from ._header import filled, numeric_places
from ._rows import SAMPLE_ROWS, Rows
from ._spelling import is_number, readings

_log = logging.getLogger("headrace.stages")

_SUMMARY = re.compile(
    r"((grand |sub-?)?total[es]?|sum|summe|gesamt|totaal|somme|suma|average|avg|mean|median)\b.{0,12}",
    re.IGNORECASE,
)
_NOTE = re.compile(r"#\s|\*|©|\(\d+ rows?\)|(notes?|sources?)\s*:|(generated|exported) ", re.IGNORECASE)
_MOST_ROWS = 50
_MOST_COLUMNS = 20


def without_footer(rows: Rows, width: int, missing: Collection[str]) -> Rows:
    """`rows`, less those at the end that are certainly not samples. A doubtful one is an error."""
    for _ in range(min(_MOST_ROWS, len(rows) - 1)):
        last = len(rows) - 1
        above = [rows.row(index) for index in range(min(last, SAMPLE_ROWS // 10))]
        numeric = numeric_places(above, missing)
        if width > 1 and _is_note(rows, width, numeric):
            kind = "a note"
        elif _is_total(rows, numeric):
            kind = "a row of totals"
        else:
            break
        _log.warning("left out %s, which is %s", rows.describe(last), kind)
        rows = rows.skipping(rows.lines[last:]).part(0, last)
    return rows


def _is_note(rows: Rows, width: int, numeric: list[int]) -> bool:
    last = len(rows) - 1
    row = rows.row(last)
    place, *others = filled(row)
    text = row[place]
    if (others and len(row) >= width) or is_number(text) or _occurs_above(rows, place):
        return False
    if _NOTE.match(text):
        return True
    if others:
        return False
    if _is_set_apart(rows) or (place in numeric and " " in text):
        return True
    if place in numeric or (len(row) >= width and " " not in text):
        return False
    raise _doubt(rows, "has one cell of text, so it may be a note, a sample or a row that was cut off")


def _is_set_apart(rows: Rows) -> bool:
    """Whether a blank line lies above the run of lone cells at the end."""
    for index in range(len(rows) - 1, max(1, len(rows) - _MOST_ROWS), -1):
        if len(filled(rows.row(index))) > 1:
            break
        # Some programs leave a blank line after every row.
        if rows.lines[index] - rows.lines[index - 1] > rows.lines[1] - rows.lines[0]:
            return True
    return False


def _is_total(rows: Rows, numeric: list[int]) -> bool:
    row = rows.row(len(rows) - 1)
    numbers = [place for place in filled(row) if is_number(row[place])]
    words = [place for place in filled(row) if place not in numbers]
    named = any(_SUMMARY.fullmatch(row[place]) and not _occurs_above(rows, place) for place in words[:1])
    if not numbers or len(words) > 1:
        return False
    if named:
        if any(_is_sum(rows, place, 1) for place in numbers):
            return True
        raise _doubt(rows, "is named like a summary, but does not hold the sums of the rows above")
    # One sum may be chance, unless the row is odd in some other way too.
    odd = any(place not in numbers for place in numeric) or any(
        not _occurs_above(rows, place) for place in words
    )
    sums = sum(_is_sum(rows, place, 3) for place in numbers[:_MOST_COLUMNS])
    if sums > 1 or (odd and sums == len(numbers)):
        raise _doubt(rows, "holds the sums of the rows above, so it may be a row of totals")
    return False


def _is_sum(rows: Rows, place: int, least_terms: int) -> bool:
    """Whether the last cell of a column is the sum of the others, as far as its digits go."""
    cell = rows.row(len(rows) - 1)[place]
    totals = readings(cell)
    # A long column is summed only if its last cell stands out, since that takes a step per distinct value.
    if len(rows) > SAMPLE_ROWS and least_terms > 1:
        nearby = rows.part(len(rows) - SAMPLE_ROWS, len(rows) - 1).column(place).to_pylist()
        sizes = [abs(value) for other in nearby for value in readings(other)[:1]]
        if max(map(abs, totals)) <= 2 * max(sizes, default=0):
            return False
    counted = pc.value_counts(rows.part(0, len(rows) - 1).column(place)).to_pylist()
    found = [(values, each["counts"]) for each in counted if (values := readings(each["values"]))]
    if sum(count for values, count in found if values[0]) < least_terms:
        return False
    digits = re.search(r"[.,]([0-9]+)$", cell)
    rounding = 0.51 * 10.0 ** -len(digits[1]) if digits else 0.5 * (least_terms == 1)
    return any(
        math.isclose(sum(values[mark] * count for values, count in found), totals[mark], abs_tol=rounding)
        for mark in (0, -1)
    )


def _occurs_above(rows: Rows, place: int) -> bool:
    column = rows.column(place)
    return bool(pc.any(pc.equal(column[:-1], column[-1])).as_py())


def _doubt(rows: Rows, reason: str) -> ValueError:
    last = len(rows) - 1
    return ValueError(
        f"{rows.describe(last)} {reason}. Pass {rows.skip_option(last)} to leave it out, "
        f"or {rows.skip_option()} to keep it."
    )
