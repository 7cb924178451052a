"""CSV and TSV files, which are parsed whole on opening."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
import pyarrow.compute as pc

from ..._data._named import Fields, wanted_names
from ..._data._reader import listed, quoted
from ._cells import Converter
from ._footer import without_footer
from ._header import split_header
from ._lone_column import check_not_decimals, check_not_spaced
from ._reader import TableReader, first_true, labels_column
from ._rows import Options, Rows, read_rows, read_text
from ._spelling import MISSING, shown
from ._subtotals import without_subtotals

_log = logging.getLogger("headrace.stages")

_INDEX_NAMES = ("", "Unnamed: 0")
_LABEL_REMEDY = " If its text is a class's name, list the real marks for missing values, as in missing=[]."
#: The latest reader of each text, by its path, its hash and the options, for as long as that is in use.
_readers: WeakValueDictionary[tuple[str, int, str], TableReader] = WeakValueDictionary()


def read_csv(
    path: Path, fields: Fields | None, options: Options, classes: Sequence[str] | None
) -> TableReader:
    """A file that is open already is not parsed again for columns that its reader has."""
    source, text = quoted(path), read_text(path, options.encoding)
    # With `classes`, the labels are text even if they look like numbers.
    key = source, hash(text), repr((options, None if classes is None else labels_column(fields) or ""))
    known = _readers.get(key)
    held = known._used if known else {}
    if known and fields is not None and held.keys() >= set(wanted_names(fields)):
        columns = {name: partial(held.__getitem__, name) for name in held}
        reader = TableReader(source, columns, fields, classes, lines=known._lines, label_remedy=_LABEL_REMEDY)
    else:
        reader = _parsed(read_rows(source, text, options), fields, options, classes)
    _readers[key] = reader
    return reader


def _parsed(
    rows: Rows, fields: Fields | None, options: Options, classes: Sequence[str] | None
) -> TableReader:
    missing = {"", *(MISSING if options.missing is None else options.missing)}
    every_row, every_line = rows, rows.lines
    if len(rows) and options.delimiter is None and options.decimal is None and not options.header:
        check_not_decimals(rows)
    header, rows = split_header(rows, options, missing) if len(rows) else (None, rows)
    if not len(rows):
        raise ValueError(f"{rows.source} has no rows of data, so it has no samples. Export it again.")
    width = len(header or rows.row(0))
    if options.skip_lines is None:
        rows = without_footer(without_subtotals(rows, missing), width, missing)
    if options.delimiter is None and width == 1:
        check_not_spaced(every_row.part(int(every_line.searchsorted(rows.lines[0])) - (header is not None)))
    places = _places(rows, header or [""] * width, named=header is not None)
    _check_widths(rows, width, max(places.values()) + 1, named=header is not None)
    if width == 1:
        _check_no_gaps(rows, int(max(every_line[every_line < rows.lines[0]], default=rows.lines[0])))
    if unknown := [name for name in options.text if name not in places]:
        raise ValueError(
            f"text names {listed(unknown)}, but the columns of {rows.source} are {listed(places)}"
        )
    if fields is None:
        fields = {name: name for name in places}
        if header and header[0] in _INDEX_NAMES and len(places) > 1 and _is_index(rows):
            first = next(iter(places))
            _log.info("left out the column %r of %s, which numbers its rows", first, rows.source)
            del fields[first]
    if classes is not None and (labels := labels_column(fields)) is not None:
        options = replace(options, text=[*options.text, labels])
    converter = Converter(rows, places, options, missing)
    columns = {name: partial(converter.column, name) for name in places}
    return TableReader(rows.source, columns, fields, classes, lines=rows.lines, label_remedy=_LABEL_REMEDY)


def _places(rows: Rows, header: list[str], *, named: bool) -> dict[str, int]:
    """Each column's position, by a name of its own. Empty, unnamed columns at either side are left out."""
    used = [place for place, name in enumerate(header) if name or _has_values(rows, place)] or [0]
    places: dict[str, int] = {}
    given = set(header)
    for place in used if named else range(used[-1] + 1):
        name = wanted = header[place] or ("index" if named and not place else str(place))
        copy = 0
        while name in places or (name != header[place] and name in given):
            copy += 1
            name = f"{wanted}.{copy}"
        if copy and header[place]:
            _log.warning("%s repeats the name %r, so column %d is %r", rows.source, wanted, place + 1, name)
        places[name] = place
    return places


def _has_values(rows: Rows, place: int) -> bool:
    return any(pc.any(pc.not_equal(part.column(place), "")).as_py() for part in (rows.part(0, 1), rows))


def _is_index(rows: Rows) -> bool:
    """The numbers may repeat, as they do in frames that pandas has concatenated."""
    return bool(pc.all(pc.ascii_is_decimal(rows.column(0))).as_py())


def _check_widths(rows: Rows, width: int, least: int, *, named: bool) -> None:
    """A row may differ from the first only in empty cells at its end."""
    widths = np.diff(rows.cells.offsets.to_numpy())
    bad = widths < least
    if widths.max() > width:
        extra = pc.list_slice(rows.cells, width)
        has_value = pc.not_equal(pc.utf8_trim_whitespace(extra.flatten()), "")
        bad[pc.list_parent_indices(extra).filter(has_value).to_numpy()] = True
    if (index := first_true(bad)) is None:
        return
    if named and len(rows) > 1 and bad.all() and (widths == width + 1).all():
        raise ValueError(
            f"each row of {rows.source} has one cell more than the header, as in {rows.describe(0)}, so the "
            "names cannot be matched to columns. If the first cells name the rows, as R's write.table saves "
            f"them, put {rows.delimiter!r} at the start of the header (col.names=NA in R). Otherwise name "
            f"the last column, or put quotes around cells that hold {rows.delimiter!r}."
        )
    remedy = (
        "Complete the row, if the file was cut off"
        if widths[index] < least
        else f"Put quotes around cells that hold {rows.delimiter!r}, name every column"
    )
    raise ValueError(
        f"{rows.describe(index)} has {widths[index]} cell(s) where the {'header' if named else 'first row'} "
        f"has {width}, so its values cannot be matched to columns. {remedy}, or pass "
        f"{rows.skip_option(index)} to leave it out. If {rows.delimiter!r} is not what separates the cells, "
        "pass delimiter=."
    )


def _check_no_gaps(rows: Rows, first: int) -> None:
    """In a lone column, a spreadsheet saves an empty cell as a blank line. `first` is the top line."""
    spans = pc.count_substring(rows.cells.values.take(rows.cells.offsets[:-1]), "\n").to_numpy() + 1
    ends = np.concatenate([[first + 1], rows.lines + spans])[:-1]
    # Some programs leave a blank line after every row.
    if len(rows) > 2 and (rows.lines[1:] == ends[1:] + 1).all():
        return
    blank = {line for row in np.flatnonzero(ends < rows.lines) for line in range(ends[row], rows.lines[row])}
    if gaps := sorted(blank.difference(rows.skipped)):
        raise ValueError(
            f"line {gaps[0]} of {rows.source} is blank, and the table has one column, so it may be a missing "
            f"value or no row at all. Write NA there, or leave such lines out with "
            f"skip_lines={shown(sorted([*rows.skipped, *gaps]))}."
        )
