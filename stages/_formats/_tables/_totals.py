"""Rows that are no samples: totals, which are known by their sums, and notes, which are known by their shape.

Each sum has *odds* against its being chance: about how many other values its cell could as well have held. A
row is left out when they are long, and is an error when they leave a doubt. A word gives at most a warning.
"""

import logging
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ..._data._columns import Array
from ._cells import is_number
from ._text import SAMPLE_ROWS, Grid, Text

_log = logging.getLogger("headrace.stages")

_CERTAIN, _LIKELY = 1000, 5
#: How far a rounded total may be from the sum of rounded terms, as a share of it.
_ROUNDING = 0.005
_MOST_COLUMNS = 20
_MOST_NOTES = 50
#: How many rows one subtotal may cover.
_LONGEST_GROUP = 5000
_TOTAL = "(sub[- ]?|sous-|grand )?total[es]?|sum|(zwischen)?summe|gesamt|ergebnis|(sub)?totaal|somme|suma"
_NAME = rf"(?i)^(({_TOTAL})\b.*|(.+ )?({_TOTAL}|average|avg|mean|median|mittelwert|moyenne|promedio):?)$"


class Summaries:
    """`numbers` reads cells, with NaN for what is no number. `numeric` has the places of such columns."""

    def __init__(self, text: Text, numbers: Callable[[Any], Array], numeric: list[int]) -> None:
        self._text, self._numbers, self._numeric = text, numbers, numeric

    def removed_from(self, grid: Grid) -> Grid:
        end = len(grid)
        while end > max(1, len(grid) - _MOST_NOTES) and _may_be_note(grid, end - 1):
            end -= 1
        data = grid.part(0, end)
        subtotals = self._subtotals(data)
        data = data.without(subtotals) if subtotals else data
        total = [int(grid.lines.searchsorted(data.lines[-1]))] if self._ends_with_total(data) else []
        notes = self._notes(grid, end, after_sums=end - 1 in subtotals + total)
        for kind, rows in [("subtotals", subtotals), ("totals", total), ("notes", notes)]:
            if rows:
                first = self._text.describe(grid.row(rows[0]))
                _log.warning("left out %d row(s) of %s, starting with %s", len(rows), kind, first)
                self._text.skipped += grid.lines[rows].tolist()
        grid = grid.without(subtotals + total + notes) if subtotals + total + notes else grid
        self._warn_of_names(grid)
        return grid

    def _warn_of_names(self, grid: Grid) -> None:
        """For averages of groups, subtotals above their rows, and totals of rows that were filtered out."""
        places = [place for place in range(grid.cells.num_columns) if place not in self._numeric]
        named = {
            line
            for ends in (grid.part(0, _LONGEST_GROUP), grid.part(max(0, len(grid) - _MOST_NOTES)))
            for place in places[:_MOST_COLUMNS]
            for line in ends.lines[pc.match_substring_regex(ends.column(place), _NAME).to_numpy()]
        }
        if named and self._numeric:
            _log.warning(
                "%s is named like a summary, but is not clearly a sum of the rows above, so it is read as a "
                "sample. Pass %s to leave them out, or %s to keep the rows so named.",
                self._text.describe(grid.row(int(grid.lines.searchsorted(min(named))))),
                *(self._text.skip_option(*named), self._text.skip_option()),
            )

    def _columns(self, grid: Grid) -> list[Array]:
        return [self._numbers(grid.cells.column(place)) for place in self._numeric[:_MOST_COLUMNS]]

    def _subtotals(self, grid: Grid) -> list[int]:
        """The rows between the data that hold the sums of their groups."""
        columns = self._columns(grid.part(0, 2 * _LONGEST_GROUP))
        chains = [_chain(values) for values in columns]
        if len(grid) > 2 * _LONGEST_GROUP and any(odds >= _CERTAIN for _, odds in chains):
            columns = self._columns(grid)
            chains = [_chain(values) for values in columns]
        rows, odds = max(chains, key=lambda chain: chain[1], default=([], 0))
        # Subtotals cover the whole table, though a rounded grand total may follow them.
        complete = len(rows) > 1 and rows[-1] >= len(grid) - 2
        if odds < (_LIKELY if complete else _CERTAIN) or rows == [len(grid) - 1]:
            return []
        agree = all(
            found == rows or np.isnan(values[rows]).all()
            for values, (found, _) in zip(columns, chains, strict=True)
        )
        if complete and agree and (odds >= _CERTAIN or _have_own_gap(grid, rows)):
            return rows
        reason = f"holds the sum of the rows above it, so it may be a subtotal; {len(rows):,} row(s) do so"
        raise self._doubt(grid, rows, reason)

    def _ends_with_total(self, grid: Grid) -> bool:
        columns = self._columns(grid.part(max(0, len(grid) - _LONGEST_GROUP)))
        if len(grid) > _LONGEST_GROUP:  # Long columns are added up only if a last cell stands out.
            if not any(abs(values[-1]) > 2 * np.nanmax(abs(values[:-1]), initial=0) for values in columns):
                return False
            columns = self._columns(grid)
        cells = [(x[-1], x[:-1][~np.isnan(x[:-1])]) for x in columns if not np.isnan(x[-1])]
        sums = [(last, terms) for last, terms in cells if abs(terms.sum() - last) <= _ROUNDING * abs(last)]
        count = max((np.count_nonzero(terms) for _, terms in sums), default=0)
        each = {_odds(last, terms) for last, terms in sums if np.count_nonzero(terms) > 1}
        # Two terms are too few to trust: in columns that count up, the third row is the sum of the first two.
        odds = math.prod(each) if count > 2 else max(each, default=0)
        throughout = len(sums) == len(cells) and count > 2
        if throughout and odds >= _CERTAIN:
            return True
        several = len(sums) == len(cells) and len(each) > 1 and math.prod(each) >= _LIKELY**2
        if several or odds >= (_LIKELY if throughout else _CERTAIN):
            raise self._doubt(grid, [len(grid) - 1], "holds the sums of the rows above, so it may be a total")
        if _odds_of_means(cells) >= _CERTAIN:
            raise self._doubt(
                grid, [len(grid) - 1], "holds the means of the rows above, so it may be a summary"
            )
        return False

    def _notes(self, grid: Grid, start: int, *, after_sums: bool) -> list[int]:
        """Of the rows from `start` on, which have the shape of notes, those that cannot be samples."""
        for index in range(start, len(grid)):
            row = grid.row(index)
            cell, numeric = row.cells[row.filled[0]], row.filled[0] in self._numeric
            # Some programs leave a blank line after every row.
            set_apart = index > 1 and row.line - grid.lines[index - 1] > grid.lines[1] - grid.lines[0]
            if after_sums or set_apart or re.match(r"#\s", cell) or (numeric and " " in cell):
                return list(range(index, len(grid)))
            if not numeric and (" " in cell or row.line in grid.uneven):
                reason = "has only text, so it may be a note, a sample or a row that was cut off"
                raise self._doubt(grid, list(range(index, len(grid))), reason)
        return []

    def _doubt(self, grid: Grid, rows: list[int], reason: str) -> ValueError:
        text = self._text
        return ValueError(
            f"{text.describe(grid.row(rows[0]))} {reason}. Pass {text.skip_option(*grid.lines[rows])} to "
            f"leave out such rows, or {text.skip_option()} to keep them."
        )


def _may_be_note(grid: Grid, index: int) -> bool:
    """Whether a row has one cell of text that no row above has, or is short and has no number."""
    row = grid.row(index)
    if len(row.cells) == 1 or any(map(is_number, row.cells)):
        return False
    if len(row.filled) > 1:
        return grid.uneven.get(row.line, len(row.cells)) < len(row.cells)
    (place,) = row.filled
    return not pc.any(pc.equal(grid.part(0, index).column(place), row.cells[place])).as_py()


def _have_own_gap(grid: Grid, rows: list[int]) -> bool:
    """Whether some column is empty in just these rows."""
    places = set(range(grid.cells.num_columns)) - set(grid.row(rows[0]).filled)
    return any(
        np.flatnonzero(pc.equal(grid.column(place), "").to_numpy()).tolist() == rows for place in places
    )


def _chain(values: Array) -> tuple[list[int], float]:
    """From the top, each row that holds the sum of those since the last such row; and the odds for all."""
    rows, sums, odds, start = list[int](), list[float](), 1.0, 0
    # Small counts give a row of that kind every few rows, and no odds.
    while start < len(values) and odds >= len(rows) / 8:
        group = values[start : start + _LONGEST_GROUP]
        terms = np.nan_to_num(group)
        count = np.cumsum(terms != 0) - (terms != 0)
        fits = _equal(group, terms.cumsum() - terms)
        if sums and _equal(group[0], np.append(np.cumsum(sums[:-SAMPLE_ROWS:-1])[1:], sum(sums))).any():
            length = 0  # a subtotal of subtotals
        elif (fits & (count > 1)).any():
            length = int(np.argmax(fits & (count > 1)))
            # Any row of the group could have fitted. A first sum of two terms may be that of 1, 2, 3.
            link = _odds(group[length], terms[:length]) / length
            odds *= link if sums or count[length] > 2 else min(link, _LIKELY)
        elif fits[1:2].any():
            length = 1
        else:
            break
        sums += [group[length]] * bool(length)
        rows.append(start + length)
        start += length + 1
    return rows, odds


def _equal(first: Any, second: Any) -> Array:
    return np.asarray(np.isclose(first, second, rtol=1e-9, atol=0))


def _grain(values: Array) -> float:
    """The step that all the values are multiples of, to nine digits. Not all are 0."""
    scale = 10.0 ** min(300, 9 - math.ceil(math.log10(abs(values).max())))
    return float(max(1, np.gcd.reduce(np.rint(values * scale).astype(np.int64))) / scale)


def _odds(total: float, terms: Array) -> float:
    return float(abs(total) / max(_grain(terms), 2 * abs(terms.sum() - total)))


def _odds_of_means(cells: list[tuple[float, Array]]) -> float:
    """For a last row, given each of its numbers with those above it."""
    odds = 1.0
    for last, terms in cells:
        if len(terms) < 3 or not (spread := terms.std()) > 0:
            continue
        if (miss := abs(terms.mean() - last)) > spread / 50:
            return 0
        odds *= spread / max(_grain(np.append(terms, last)), 2 * miss)
    return odds
