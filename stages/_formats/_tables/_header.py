"""Finds the header among the first rows, and the titles above it."""

import logging
import re
from collections import Counter
from collections.abc import Collection
from itertools import pairwise

from ._rows import SAMPLE_ROWS, Options, Rows
from ._spelling import is_number, readings

_log = logging.getLogger("headrace.stages")

Row = list[str]

_ENOUGH_FOR_A_RANGE = 4


def split_header(rows: Rows, options: Options, missing: Collection[str]) -> tuple[Row | None, Rows]:
    """The header's cells, if there is one, and the rows below it."""
    if options.skip_lines is None:
        rows = _without_top(rows, _comment_count(rows))
        if options.header is not False:
            rows = _without_top(rows, _title_count(rows, missing))
    sample = _sample(rows)
    has_header = _has_header(rows, sample, missing) if options.header is None else options.header
    if not has_header:
        return None, rows
    return [re.sub(r"^#\s", "", sample[0][0]), *sample[0][1:]], rows.part(1)


def numeric_places(sample: list[Row], missing: Collection[str]) -> list[int]:
    """The columns in which at least half of the values are numbers."""
    balance: Counter[int] = Counter()
    seen = set()
    for row in sample:
        for place, cell in enumerate(row):
            if cell not in missing:
                number = is_number(cell)
                balance[place] += 1 if number else -1
                if number:
                    seen.add(place)
    return sorted(place for place in seen if balance[place] >= 0)


def filled(row: Row) -> list[int]:
    return [place for place, cell in enumerate(row) if cell]


def _sample(rows: Rows) -> list[Row]:
    return [rows.row(index) for index in range(min(len(rows), SAMPLE_ROWS))]


def _without_top(rows: Rows, count: int) -> Rows:
    if count:
        _log.info("left out %d row(s) above the table, from %s", count, rows.describe(0))
    return rows.skipping(rows.lines[:count]).part(count)


def _comment_count(rows: Rows) -> int:
    """A row such as `#,name`, `#ff0000,3` or NumPy's `# x,y` belongs to the table."""
    sample = _sample(rows)
    count = next((index for index, row in enumerate(sample) if not row[0].startswith("#")), 0)
    width = len(filled(sample[count]))
    return next((index for index in range(count) if len(filled(sample[index])) >= max(2, width)), count)


def _title_count(rows: Rows, missing: Collection[str]) -> int:
    """Titles are the rows above the first one that reaches the table's last column."""
    sample = _sample(rows)
    last = sorted(filled(row)[-1] for row in sample)[-2:][0]  # One long row is a fault, and no measure.
    top = next(index for index, row in enumerate(sample) if filled(row)[-1] >= last)
    if not top:
        return 0
    numeric = numeric_places(sample[top + 1 :] or sample[top:], missing)
    if _names_numbers(sample[top], numeric, missing):
        if sum(is_number(cell) for row in sample[:top] for cell in row) > 1:
            raise ValueError(
                f"{rows.describe(top)} looks like a header, but the rows above it hold numbers, so they may "
                f"be another table. Pass skip_lines=range(1, {rows.lines[top]}) to leave them out."
            )
        return top
    lone = next((index for index in range(top) if len(filled(sample[index])) > 1), top)
    if lone < top and not numeric:
        raise ValueError(
            f"{rows.describe(lone)} ends before the table's last column, so it may be a title or the header. "
            f"Pass {rows.skip_option(*range(top))} to leave it out, or {rows.skip_option(*range(lone))} "
            "to keep it."
        )
    if lone < top:  # A header whose last names are empty, or a row of data with gaps.
        return lone
    if not numeric and rows.lines[top] > rows.lines[top - 1] + 1:
        return top
    if all(is_number(row[filled(row)[0]]) and len(row) > last for row in sample[:top]):
        return 0
    single = " If the file is one column with decimal commas, pass decimal=','." * (len(sample[top]) == 2)
    raise ValueError(
        f"{rows.describe(top - 1)} has one cell, and no clear header follows, so it may be a title, a header "
        f"or data. Pass {rows.skip_option(*range(top))} to leave it out, or {rows.skip_option()} to keep it."
        f"{single if rows.delimiter == ',' else ''}"
    )


def _names_numbers(row: Row, numeric: list[int], missing: Collection[str]) -> bool:
    """Whether the row has mostly words where the rows below have numbers."""
    cells = [row[place] for place in numeric if place < len(row) and row[place] not in missing]
    return 2 * sum(map(is_number, cells)) < len(cells)


def _has_header(rows: Rows, sample: list[Row], missing: Collection[str]) -> bool:
    first, rest = sample[0], sample[1:]
    numeric = numeric_places(rest or sample, missing)
    if _names_numbers(first, numeric, missing):
        return True
    if first == ["", *map(str, range(len(first) - 1))]:  # pandas, given an array
        return True
    doubt = _doubt_of_data(first, rest, numeric, missing) if numeric else _doubt_of_header(first, rest)
    if doubt:
        raise ValueError(
            f"{rows.describe(0)} may be a header or data: {doubt}. "
            "Pass header=True if it names the columns, or header=False if it is a sample."
        )
    return not numeric


def _doubt_of_header(first: Row, rest: list[Row]) -> str | None:
    """In a table of text, the first row is the header unless something speaks against it."""
    if any(cell and cell == other for row in rest for cell, other in zip(first, row, strict=False)):
        return "the table has no numbers, and a value of this row comes again below"
    if any(re.match(r"[0-9]+[-/.:][0-9]|.*\.(jpe?g|png|npy|wav)$", cell) for cell in first):
        return "the table has no numbers, and this row holds a date or a file name"
    return None


def _doubt_of_data(first: Row, rest: list[Row], numeric: list[int], missing: Collection[str]) -> str | None:
    cells = [first[place] for place in numeric if place < len(first) and first[place] not in missing]
    if not all(map(is_number, cells)):
        return "it has both words and numbers above columns of numbers"
    if not cells:
        return "it has no value above the columns of numbers"
    if not first[0] and len(rest) > 1 and len({row[0] for row in rest} - {""}) == len(rest):
        return "it has numbers, but its first cell is empty, as above a column of row names"
    below_marks = Counter(mark for row in rest for mark in _marks_of_names(row, numeric))
    for mark in sorted(_marks_of_names(first, numeric), reverse=True):
        if 4 * below_marks[mark] < len(rest):
            return f"its numbers {mark}, unlike those of the other rows"
    if _stands_apart(first, rest, numeric):
        return "its numbers are in order, and each is far from all those below it"
    for place in set(filled(first)) - set(numeric):
        below = [row[place] for row in rest if place < len(row)]
        # The first of a few classes in a sorted file comes again at once; a column's name never does.
        if first[place] not in below and below and 3 * len(set(below)) <= len(below):
            return f"it has numbers, but {first[place]!r} is unlike the values that repeat below it"
    return None


def _stands_apart(first: Row, rest: list[Row], numeric: list[int]) -> bool:
    """Whether the first row is like a header of wavelengths or quantiles, above what was measured at them."""
    tops = []
    for place in numeric:
        top = _values([first], place)
        below = _values(rest, place)
        if not top or len(below) < _ENOUGH_FOR_A_RANGE:
            return False
        spread = max(below) - min(below)
        if min(below) - spread <= top[0] <= max(below) + spread:
            return False
        tops += top
    return len(set(tops)) == len(tops) > 1 and tops in (sorted(tops), sorted(tops, reverse=True))


def _values(sample: list[Row], place: int) -> list[float]:
    return [value for row in sample if place < len(row) for value in readings(row[place])[:1]]


def _marks_of_names(row: Row, numeric: list[int]) -> set[str]:
    """The ways in which a row's numbers resemble a header's."""
    cells = [row[place] for place in numeric if place < len(row) and is_number(row[place])]
    values = [readings(cell)[0] for cell in cells]
    steps = {after - before for before, after in pairwise(values)}
    ordered = not steps or min(steps) > 0 or max(steps) < 0
    whole = all(map(str.isdecimal, cells))
    marks = {
        "look like years": whole and all(1900 <= value <= 2100 for value in values),
        "count the columns": row == ["0"] or (steps == {1} and values[0] == 0),
        "run in order": len(values) > 7 or (len(values) > 2 and len(steps) == 1),
    }
    found = {mark for mark, holds in marks.items() if holds and ordered and values}
    return found | ({"are whole"} if whole and len(values) > 1 and any(values) else set())
