"""What the first rows of a text file tell: its delimiter, its titles and its header.

Where two readings are likely, the error names the option that settles it.
"""

import csv
import logging
import math
import re
from collections import Counter
from collections.abc import Collection
from decimal import Decimal
from itertools import pairwise
from statistics import mode

from ._cells import is_number, missing_marks, value_of
from ._text import Row, Text, shown, split_lines

_log = logging.getLogger("headrace.stages")

#: In the order that breaks a tie: the earlier ones are rarer inside cells.
_DELIMITERS = "\t;,|"
_DECIMAL = re.compile(r"[-+]?(0|[1-9][0-9]*|[1-9][0-9]{0,2}(\.[0-9]{3})+)(,[0-9]+([eE][-+]?[0-9]+)?)?")
_ENOUGH_FOR_A_RANGE = 4


def find_delimiter(text: Text) -> str:
    options, lines = text.options, text.first_lines()
    named = options.header or any(line.startswith("#") and "," in line for line in lines)
    lines = [line for line in lines if not line.startswith("#")] or lines
    comma_is_taken = options.decimal == "," and not any('"' in line for line in lines)
    candidates = _DELIMITERS.replace(",", "") if comma_is_taken else _DELIMITERS
    fits = {delimiter: _fit(lines, delimiter, options.quotes) for delimiter in candidates}
    best = max(fits, key=fits.__getitem__)
    if not fits[best]:
        _check_not_spaced(text, lines)
        return ";" if comma_is_taken else ","
    if best == "," and not (options.decimal or named) and all(map(_DECIMAL.fullmatch, lines)):
        raise ValueError(
            f"{shown(lines[0])} in {text.source} may be two numbers or one with a decimal comma, and the "
            "file has no header to tell. Pass delimiter=',' for two columns, or decimal=',' for one."
        )
    return best


def _fit(lines: list[str], delimiter: str, quotes: bool) -> float:
    """How much like a table the lines look when split at `delimiter`: even rows, with numbers in them."""
    try:
        rows = list(split_lines(lines, delimiter, quotes=quotes, strict=False))
    except csv.Error:  # A quote that runs on past the limit of a cell's size.
        rows = [line.split(delimiter) for line in lines]
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths or 3 * widths.total() < len(rows):
        return 0
    cells = [cell.strip() for row in rows for cell in row[:50]]
    # By characters, so that the `5` of `owl;2,5` counts for less than the `2,5`.
    numeric = sum(map(len, filter(is_number, cells))) / max(1, sum(map(len, cells)))
    return max(widths.values()) / len(rows) + numeric


def _check_not_spaced(text: Text, lines: list[str]) -> None:
    """Lines with no delimiter may be one column of text, or columns between spaces."""
    rows = list(split_lines((line[:4096] for line in lines), " ", quotes=True, strict=False))
    first, rest = rows[:1], rows[1:] or rows
    width = mode(map(len, rest)) if rest else 0
    if width < 2 or all(is_number(line.strip()) for line in lines[1:] or lines):  # `1 234`
        return
    # A cell of several words, such as `New York`, makes its row longer.
    even = [words for words in rest if len(words) == width]
    message = (
        f"the rows of {text.source} have {width} words between spaces, as in {shown(' '.join(even[-1]))}, "
        "so they may be columns. Pass delimiter=' ' to split at spaces, or delimiter=',' for one column."
    )
    if any(2 * sum(map(is_number, words)) > max(2, len(words)) for words in (even[-1], rest[-1])):
        raise ValueError(message)
    if len(first[0]) not in (width, max(2, width - 1)) or min(map(len, rest)) < width:
        return
    columns = [set(column) - missing_marks(text.options) for column in zip(*even, strict=True)]
    numbers = any(column and all(map(is_number, column)) for column in columns)
    # `Room 12` and `5 kg` differ in one word only.
    varied = sum(len(column) > 1 for column in columns) > 1 or len(rest) == 1
    if even == rest and ((numbers and varied) or all(re.search(r"\S  +\S", line) for line in lines)):
        raise ValueError(message)
    if 2 * len(even) > len(rest) > 1:
        _log.warning("%s It is read as one.", message)


def split_header(text: Text) -> tuple[Row | None, list[Row]]:
    """The header, if there is one, and the first rows below it."""
    options, rows = text.options, text.first_rows()
    missing = missing_marks(options)
    if rows and options.skip_lines is None:
        rows = _without_top(text, rows, _comment_count(rows))
        if options.header is not False:
            rows = _without_top(text, rows, _title_count(text, rows, missing))
    if not rows or not (_has_header(text, rows, missing) if options.header is None else options.header):
        return None, rows
    line, (first, *others) = rows[0]
    return Row(line, [re.sub(r"^#\s", "", first), *others]), rows[1:]


def numeric_places(rows: list[Row], missing: Collection[str]) -> list[int]:
    """The columns in which at least half of the values are numbers."""
    cells = [(place, cell) for row in rows for place, cell in enumerate(row.cells) if cell not in missing]
    values = Counter(place for place, _ in cells)
    numbers = Counter(place for place, cell in cells if is_number(cell))
    return sorted(place for place, count in numbers.items() if 2 * count >= values[place])


def _without_top(text: Text, rows: list[Row], count: int) -> list[Row]:
    if count:
        _log.info("left out %d row(s) above the table, from %s", count, text.describe(rows[0]))
    text.skipped += [row.line for row in rows[:count]]
    return rows[count:]


def _comment_count(rows: list[Row]) -> int:
    """A row such as `#,name`, `#ff0000,3` or NumPy's `# x,y` belongs to the table."""
    count = next((index for index, row in enumerate(rows) if not row.cells[0].startswith("#")), 0)
    width = max(2, len(rows[count].filled))
    return next((index for index in range(count) if len(rows[index].filled) >= width), count)


def _title_count(text: Text, rows: list[Row], missing: Collection[str]) -> int:
    """Titles are the rows above the first one that reaches the table's last column."""
    last = sorted(row.filled[-1] for row in rows)[-2:][0]  # One long row is a fault, and no measure.
    top = next(index for index, row in enumerate(rows) if row.filled[-1] >= last)
    if not top:
        return 0
    numeric, lines = numeric_places(rows[top + 1 :] or rows[top:], missing), [row.line for row in rows]
    if _names_numbers(rows[top], numeric, missing):
        if sum(is_number(cell) for row in rows[:top] for cell in row.cells) > 1:
            raise ValueError(
                f"{text.describe(rows[top])} looks like a header, but the rows above it hold numbers, so "
                f"they may be another table. Pass skip_lines=range(1, {lines[top]}) to leave them out."
            )
        return top
    lone = next((index for index in range(top) if len(rows[index].filled) > 1), top)
    if lone < top and not numeric:
        raise ValueError(
            f"{text.describe(rows[lone])} ends before the table's last column, so it may be a title or the "
            f"header. Pass {text.skip_option(*lines[:top])} to leave it out, or "
            f"{text.skip_option(*lines[:lone])} to keep it."
        )
    if lone < top:  # A header whose last names are empty, or a row of data with gaps.
        return lone
    if not numeric and lines[top] > lines[top - 1] + 1:
        return top
    if all(is_number(row.cells[row.filled[0]]) and len(row.cells) > last for row in rows[:top]):
        return 0
    single = text.delimiter == "," and len(rows[top].cells) == 2
    raise ValueError(
        f"{text.describe(rows[top - 1])} has one cell, and no clear header follows, so it may be a title, a "
        f"header or data. Pass {text.skip_option(*lines[:top])} to leave it out, or {text.skip_option()} to "
        "keep it." + " If the file is one column with decimal commas, pass decimal=','." * single
    )


def _cells_at(row: Row, places: list[int], missing: Collection[str] = ("",)) -> list[str]:
    return [
        row.cells[place] for place in places if place < len(row.cells) and row.cells[place] not in missing
    ]


def _names_numbers(row: Row, numeric: list[int], missing: Collection[str]) -> bool:
    """Whether the row has mostly words where the rows below have numbers."""
    cells = _cells_at(row, numeric, missing)
    return 2 * sum(map(is_number, cells)) < len(cells)


def _has_header(text: Text, rows: list[Row], missing: Collection[str]) -> bool:
    first, rest = rows[0], rows[1:]
    numeric = numeric_places(rest or rows, missing)
    from_pandas = first.cells == ["", *map(str, range(len(first.cells) - 1))]  # which was given an array
    if from_pandas or _names_numbers(first, numeric, missing):
        return True
    if doubt := _doubt_of_data(first, rest, numeric, missing) if numeric else _doubt_of_header(first, rest):
        raise ValueError(
            f"{text.describe(first)} may be a header or data: {doubt}. "
            "Pass header=True if it names the columns, or header=False if it is a sample."
        )
    return not numeric


def _doubt_of_header(first: Row, rest: list[Row]) -> str | None:
    """In a table of text, the first row is the header unless something speaks against it."""
    if any(_cells_at(row, [place]) == [first.cells[place]] for row in rest for place in first.filled):
        return "the table has no numbers, and a value of this row comes again below"
    if any(re.match(r"[0-9]+[-/.:][0-9]|.*\.(jpe?g|png|npy|wav)$", cell) for cell in first.cells):
        return "the table has no numbers, and this row holds a date or a file name"
    return None


def _doubt_of_data(first: Row, rest: list[Row], numeric: list[int], missing: Collection[str]) -> str | None:
    """A first row of numbers is data, unless it is unlike the rows below it."""
    cells = _cells_at(first, numeric, missing)
    if not all(map(is_number, cells)):
        return "it has both words and numbers above columns of numbers"
    if not cells:
        return "it has no value above the columns of numbers"
    if not first.cells[0] and len({row.cells[0] for row in rest} - {""}) == len(rest) > 1:
        return "it has numbers, but its first cell is empty, as above a column of row names"
    below_marks = Counter(mark for row in rest for mark in _marks_of_names(row, numeric))
    for mark in _marks_of_names(first, numeric):
        if 4 * below_marks[mark] < len(rest):
            return f"its numbers {mark}, unlike those of the other rows"
    if likeness := _likeness_to_a_scale(first, rest, numeric):
        return f"its numbers are in order, and {likeness} those below them"
    for place in set(first.filled) - set(numeric):
        below = [cell for row in rest for cell in row.cells[place : place + 1]]
        # The first of a few classes in a sorted file comes again at once; a column's name never does.
        if first.cells[place] not in below and 0 < 3 * len(set(below)) <= len(below):
            return f"it has numbers, but {first.cells[place]!r} is unlike the values that repeat below it"
    return None


def _values(rows: list[Row], places: list[int]) -> list[float]:
    return [value_of(cell) for row in rows for cell in _cells_at(row, places) if is_number(cell)]


def _in_order(values: list[float]) -> bool:
    return sorted(set(values)) in (values, values[::-1])


def _likeness_to_a_scale(first: Row, rest: list[Row], numeric: list[int]) -> str | None:
    """How the first row is like a header of wavelengths or quantiles, above what was measured at them."""
    tops = _values([first], numeric)
    if not (len(tops) == len(numeric) > 1 and _in_order(tops)):
        return None
    if 4 * sum(_last_digit(_values([row], numeric)) >= _last_digit(tops) for row in rest) < len(rest):
        return "rounder than"
    columns = (_values(rest, [place]) for place in numeric)
    far = all(
        len(below) >= _ENOUGH_FOR_A_RANGE
        and not 2 * min(below) - max(below) <= top <= 2 * max(below) - min(below)
        for top, below in zip(tops, columns, strict=True)
    )
    return "far from" if far else None


def _last_digit(values: list[float]) -> float:
    """The power of ten that all the values are multiples of."""
    digits = (Decimal(repr(value)).normalize().as_tuple() for value in values if value)
    return min((each.exponent for each in digits if isinstance(each.exponent, int)), default=math.inf)


def _marks_of_names(row: Row, numeric: list[int]) -> list[str]:
    """The ways in which a row's numbers resemble a header's."""
    values = _values([row], numeric)
    steps = {round(after - before, 9) for before, after in pairwise(values)}
    ordered = bool(values) and _in_order(values)
    whole = all(map(str.isdecimal, filter(is_number, _cells_at(row, numeric))))
    marks = {
        "run in order": ordered and (len(values) > 4 or (len(values) > 2 and len(steps) == 1)),
        "look like years": ordered and whole and all(1900 <= value <= 2100 for value in values),
        "count the columns": row.cells == ["0"] or (steps == {1} and values[0] == 0),
        "are whole": whole and len(values) > 1 and any(values),
    }
    return [mark for mark, holds in marks.items() if holds]
