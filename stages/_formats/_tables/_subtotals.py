"""Finds rows between the data that add up the rows above them."""

import logging
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow.compute as pc

from ..._data._columns import Array
from ._header import filled, numeric_places
from ._rows import SAMPLE_ROWS, Rows
from ._spelling import is_number, readings, shown

_log = logging.getLogger("headrace.stages")

_WORDS = "(sub[- ]?|sous-|grand )?total[es]?|sum|(zwischen)?summe|gesamt|ergebnis|(sub)?totaal|somme|suma"
#: `Subtotal`, `Total East`, or `East Total` as Excel writes it.
_LABEL = rf"(?i)^(({_WORDS})\b.{{0,40}}|.{{1,40}} ({_WORDS}):?)$"
_AVERAGE = r"(?i)^(.{1,40} )?(average|avg|mean|median|mittelwert|moyenne|promedio):?$"
_MOST_COLUMNS = 20
#: How many rows are tried, and then how many more, before a whole column is added up.
_TRIALS = (6, 60)
_PLAIN = r"^-?[0-9]{1,30}([.,][0-9]+)?([eE][-+]?[0-9]{1,2})?$"
_MAYBE_THOUSANDS = r"^-?[1-9][0-9]{0,2}[.,][0-9]{3}$"
#: How many groups a subtotal of subtotals may span.
_MOST_GROUPS = 100
_MOST_LINES_SHOWN = 50


def without_subtotals(rows: Rows, missing: Collection[str]) -> Rows:
    """`rows`, less those that are certainly subtotals. Doubtful ones are an error."""
    sample = [rows.row(index) for index in range(min(len(rows), SAMPLE_ROWS))]
    numeric = numeric_places(sample, missing)[:_MOST_COLUMNS]
    text = sorted({place for row in sample for place in filled(row)} - set(numeric))[:_MOST_COLUMNS]
    if not numeric or not text:
        return rows
    named, averages, blank = np.zeros(len(rows), bool), np.zeros(len(rows), bool), np.ones(len(rows), bool)
    for cells in (rows.column(place) for place in text if _holds_words(sample, place)):
        named |= np.asarray(pc.match_substring_regex(cells, _LABEL))
        averages |= np.asarray(pc.match_substring_regex(cells, _AVERAGE))
        blank &= np.asarray(pc.equal(cells, ""))
    for marked in (named, named | blank):
        found = np.flatnonzero(marked).tolist()
        # A lone row with no label may be a sum by chance, and totals below all the data are a footer.
        if len(found) <= (marked is not named) or not _has_data_after(rows, found[0], marked):
            continue
        by_column = (_sums_among(rows, found, place, named=marked is named) for place in numeric)
        if sums := next(filter(None, by_column), None):
            return _without(rows, sums, certain=marked is named and sums == found)
    _warn_of_names(rows, named | averages)
    return rows


def _warn_of_names(rows: Rows, marked: Array) -> None:
    """For averages, subtotals above their rows, and subtotals of rows that have been filtered out."""
    found = np.flatnonzero(marked).tolist()
    if found and _has_data_after(rows, found[0], marked):
        _log.warning(
            "%s is named like a summary, but is not clearly a sum of the rows above, so it is read as a "
            "sample; %d row(s) are like that. Pass %s to leave them out, or %s to keep them.",
            *(rows.describe(found[0]), len(found), _skip_option(rows, found), rows.skip_option()),
        )


def _skip_option(rows: Rows, indices: list[int]) -> str:
    if len(indices) <= _MOST_LINES_SHOWN:
        return rows.skip_option(*indices)
    return f"skip_lines={shown(rows.lines[indices].tolist())}"


def _holds_words(sample: list[list[str]], place: int) -> bool:
    return any(place < len(row) and row[place] and not is_number(row[place]) for row in sample)


def _has_data_after(rows: Rows, first: int, marked: Array) -> bool:
    after = (np.flatnonzero(~marked[first:]) + first)[:SAMPLE_ROWS].tolist()
    return any(is_number(cell) for index in after for cell in rows.row(index))


def _sums_among(rows: Rows, found: list[int], place: int, *, named: bool) -> list[int]:
    """Those of the rows `found` that hold sums in this column, if most of them do."""
    checked, terms = _checked(rows, found, place), list[int | None]()
    for more in (*_TRIALS, None):
        terms += islice(checked, more)
        counts = [count for count in terms if count is not None]
        # In a column of small counts, most rows equal a sum of no number or of one by chance.
        telling = counts if named or len(counts) == len(terms) else [x for x in counts if x > 1]
        if 2 * len(telling) <= len(terms) or max(counts) < 2:
            return []
    return [index for index, count in zip(found, terms, strict=True) if count is not None]


def _checked(rows: Rows, found: list[int], place: int) -> Iterator[int | None]:
    """For each row, how many numbers other than 0 it is the sum of, or None if it is no sum."""
    # At the top and after each found row: the column's sum so far under either decimal mark, and its terms.
    marks, start = [np.zeros(3)], 0
    for index in found:
        cells = rows.part(start, index + 1).column(place)
        now, start, cell = marks[-1] + _added_up(cells[:-1]), index + 1, cells[-1].as_py()
        spans = now - np.array([*marks[: -_MOST_GROUPS - 1 : -1], marks[0]])
        marks.append(now)
        totals = readings(cell) or [np.nan]
        digits = re.search(r"[.,]([0-9]+)$", cell)
        rounding = 0.51 * 10.0 ** -len(digits[1]) if digits else 0
        fits = np.isclose(spans[:, :2], [totals[0], totals[-1]], rtol=1e-9, atol=rounding).any(1)
        yield int(spans[fits.argmax(), 2]) if fits.any() else None


def _added_up(cells: Any) -> Array:
    """The cells' sum under either decimal mark, and how many are numbers other than 0."""
    # Any table with a few blank labels comes here with whole columns, so the usual spellings stay in Arrow.
    is_plain = pc.match_substring_regex(cells, _PLAIN)
    plain = cells.filter(is_plain)
    values = np.asarray(pc.cast(pc.replace_substring(plain, ",", "."), "float64"))
    grouped = np.where(np.asarray(pc.match_substring_regex(plain, _MAYBE_THOUSANDS)), 1000 * values, values)
    comma = np.asarray(pc.match_substring(plain, ","))
    by_mark = np.where(comma, grouped, values), np.where(comma, values, grouped)
    total = np.array([*map(np.sum, by_mark), np.count_nonzero(values)])
    for other in pc.value_counts(cells.filter(pc.invert(is_plain))).to_pylist():
        if (x := readings(other["values"])) and np.isfinite(x).all():
            total += other["counts"] * np.array([x[0], x[-1], bool(x[0])])
    return total


def _without(rows: Rows, sums: list[int], *, certain: bool) -> Rows:
    # Statistical tables have `Total` as a category, in rows that are as full as any other.
    first, above = rows.row(sums[0]), rows.row(max(0, sums[0] - 1))
    category = "total" in map(str.lower, first) and len(filled(first)) >= len(filled(above))
    if category or not certain:
        raise ValueError(
            f"{rows.describe(sums[0])} holds the sum of the rows above it, so it may be a subtotal and no "
            f"sample; {len(sums):,} row(s) are like that. Pass {_skip_option(rows, sums)} to leave them "
            f"out, or {rows.skip_option()} to keep them."
        )
    _log.warning("left out %d row(s) of subtotals, starting with %s", len(sums), rows.describe(sums[0]))
    kept = np.delete(np.arange(len(rows)), sums)
    return replace(rows, cells=rows.cells.take(kept), lines=rows.lines[kept]).skipping(rows.lines[sums])
