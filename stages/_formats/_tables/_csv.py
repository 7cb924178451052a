"""CSV and TSV files, which are parsed whole on opening."""

import logging
from functools import partial
from pathlib import Path
from statistics import mode
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._data._named import Fields, wanted_names
from ..._data._reader import listed, quoted
from ._cells import Converter, missing_marks
from ._layout import find_delimiter, numeric_places, split_header
from ._reader import TableReader
from ._text import Grid, Options, Row, Text, read_text
from ._totals import Summaries

_log = logging.getLogger("headrace.stages")

_INDEX_NAMES = ("", "Unnamed: 0")
#: The latest reader of each text, for as long as that is in use.
_readers: WeakValueDictionary[tuple[str, int, str], TableReader] = WeakValueDictionary()


def read_csv(
    path: Path, fields: Fields | None, encoding: str, options: Options, data: bytes | None = None
) -> TableReader:
    """`data` is UTF-8 to parse in place of the file's. A text that is open already is not parsed again."""
    text = Text(quoted(path), read_text(path, encoding) if data is None else memoryview(data), options)
    known = _readers.get(key := text.fingerprint())
    if known and fields is not None and known.columns.keys() >= set(wanted_names(fields)):
        columns = {name: partial(known.columns.__getitem__, name) for name in known.columns}
        reader = _readers[key] = TableReader(text.source, columns, fields, known.lines)
        return reader
    reader = _readers[key] = _parsed(text, fields)
    pa.default_memory_pool().release_unused()
    return reader


def _parsed(text: Text, fields: Fields | None) -> TableReader:
    text.delimiter = text.delimiter or find_delimiter(text)
    header, top = split_header(text)
    if not top:
        raise ValueError(f"{text.source} has no rows of data, so it has no samples. Export it again.")
    width = len((header or top[0]).cells)
    grid = text.grid(top[0].line, width, usual=mode(len(row.cells) for row in top))
    places = _places(text, grid, header)
    if text.options.skip_lines is None:
        numeric = [place for place in numeric_places(top, missing_marks(text.options)) if place < width]
        grid = Summaries(text, Converter(text, grid, places).any_numbers, numeric).removed_from(grid)
    _check_widths(text, grid, max(places.values()) + 1, named=header is not None)
    if width == 1:
        _check_no_gaps(text, grid, (header or top[0]).line)
    if fields is None:
        fields = {name: name for name in places}
        # The numbers may repeat, as they do in frames that pandas has concatenated.
        unnamed = header and header.cells[0] in _INDEX_NAMES and len(places) > 1
        if unnamed and pc.all(pc.ascii_is_decimal(grid.column(0))).as_py():
            first = fields.pop(next(iter(places)))
            _log.info("left out the column %r of %s, which numbers its rows", first, text.source)
    if unknown := [name for name in text.options.text if name not in places]:
        raise ValueError(
            f"{text.source} has no column {listed(unknown)}, which an option names. It has {listed(places)}."
        )
    converter = Converter(text, grid, places)
    columns = {name: partial(converter.column, name) for name in places}
    return TableReader(text.source, columns, fields, grid.lines)


def _places(text: Text, grid: Grid, header: Row | None) -> dict[str, int]:
    """Each column's position, by a name of its own. Empty, unnamed columns at either side are left out."""
    names = header.cells if header else [""] * grid.cells.num_columns
    used = [place for place, name in enumerate(names) if name or _has_values(grid, place)] or [0]
    places: dict[str, int] = {}
    given = set(names)
    for place in used if header else range(used[-1] + 1):
        name = wanted = names[place] or ("index" if header and not place else str(place))
        copy = 0
        while name in places or (name != names[place] and name in given):
            copy += 1
            name = f"{wanted}.{copy}"
        if copy and names[place]:
            _log.warning("%s repeats the name %r, so column %d is %r", text.source, wanted, place + 1, name)
        places[name] = place
    return places


def _has_values(grid: Grid, place: int) -> bool:
    return any(pc.any(pc.not_equal(part.column(place), "")).as_py() for part in (grid.part(0, 1), grid))


def _check_widths(text: Text, grid: Grid, least: int, *, named: bool) -> None:
    """A row may differ from the first only in empty cells at its end."""
    width, skipped = grid.cells.num_columns, set(text.skipped)
    bad = {line: n for line, n in grid.uneven.items() if not least <= n <= width and line not in skipped}
    if not bad:
        return
    line, count = min(bad.items())
    row = text.describe(grid.row(int(grid.lines.searchsorted(line))))
    if named and len(bad) == len(grid) > 1 and set(bad.values()) == {width + 1}:
        raise ValueError(
            f"each row of {text.source} has one cell more than the header, as does {row}, so the "
            "names cannot be matched to columns. If the first cells name the rows, as R's write.table saves "
            f"them, put {text.delimiter!r} at the start of the header (col.names=NA in R). Otherwise name "
            f"the last column, or put quotes around cells that hold {text.delimiter!r}."
        )
    remedy = (
        "Complete the row, if the file was cut off"
        if count < least
        else f"Put quotes around cells that hold {text.delimiter!r}, name every column"
    )
    raise ValueError(
        f"{row} has {count} cell(s) where the {'header' if named else 'first row'} has {width}, so its "
        f"values cannot be matched to columns. {remedy}, or pass {text.skip_option(line)} to leave it out. "
        f"If {text.delimiter!r} is not what separates the cells, pass delimiter=."
    )


def _check_no_gaps(text: Text, grid: Grid, first: int) -> None:
    """In a lone column, a spreadsheet saves an empty cell as a blank line. `first` is the top line."""
    spans = pc.count_substring(grid.cells.column(0), "\n").to_numpy() + 1
    ends = np.concatenate([[first + 1], grid.lines + spans])[:-1]
    # Some programs leave a blank line after every row.
    if len(grid) > 2 and (grid.lines[1:] == ends[1:] + 1).all():
        return
    blank = {line for row in np.flatnonzero(ends < grid.lines) for line in range(ends[row], grid.lines[row])}
    if gaps := sorted(blank.difference(text.skipped)):
        raise ValueError(
            f"line {gaps[0]} of {text.source} is blank, and the table has one column, so it may be a missing "
            f"value or no row at all. Write NA there, or leave such lines out with {text.skip_option(*gaps)}."
        )
