"""From a delimited text file to columns of cells.

`pyarrow.csv` parses it, a block at a time. Arrow takes only even rows and counts no lines, so Python's `csv`
reads the first rows, from which the layout is judged, and any block with an uneven row or a loose quote.
"""

import csv
import gzip
import io
import re
import reprlib
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ....store._internal import usable_memory
from ..._data._columns import Array
from ..._data._reader import quoted

#: How many rows the layout is judged from. All rows are then held to it.
SAMPLE_ROWS = 200
#: Parsing takes several times the text's size.
_MEMORY_SHARE = 16
_BLOCK_BYTES = 2**21
_SHOWN = reprlib.Repr()
_SHOWN.maxstring, _SHOWN.maxlist = 60, 8


@dataclass(frozen=True)
class Options:
    """What the user has settled. `None` leaves a thing to be found from the file."""

    delimiter: str | None
    decimal: str | None
    header: bool | None
    quotes: bool
    skip_lines: list[int] | None
    missing: list[str] | None
    text: list[str]


class Row(NamedTuple):
    #: The line on which it starts, from 1.
    line: int
    #: Without the spaces around them.
    cells: list[str]

    @property
    def filled(self) -> list[int]:
        return [place for place, cell in enumerate(self.cells) if cell]


@dataclass(frozen=True)
class Grid:
    """The rows that hold anything, all cut or padded to one width."""

    #: An Arrow table of strings, which still have their spaces.
    cells: Any
    lines: Array
    #: By line, the count of cells in each row that was padded, or that lost a value.
    uneven: dict[int, int]

    def __len__(self) -> int:
        return len(self.lines)

    def row(self, index: int) -> Row:
        return Row(int(self.lines[index]), [column[index].as_py().strip() for column in self.cells.columns])

    def column(self, place: int) -> Any:
        return pc.utf8_trim_whitespace(self.cells.column(place))

    def part(self, start: int, stop: int | None = None) -> "Grid":
        return replace(self, cells=self.cells[start:stop], lines=self.lines[start:stop])

    def without(self, indices: Any) -> "Grid":
        kept = np.ones(len(self), bool)
        kept[indices] = False
        return replace(self, cells=self.cells.filter(kept), lines=self.lines[kept])


def shown(value: object) -> str:
    """A cell or a row for a message: quoted, escaped and short."""
    return _SHOWN.repr(value)


def read_text(path: Path, encoding: str) -> str:
    """The whole file, with `\\n` for each kind of line end."""
    source, limit = quoted(path), usable_memory() // _MEMORY_SHARE
    data = _unzipped(path, limit) if path.stat().st_size <= limit else None
    if data is None:
        raise ValueError(
            f"{source} holds over {limit:,} bytes of text, 1/{_MEMORY_SHARE} of this machine's memory, "
            "and a CSV file is parsed whole. Save it as Parquet, which is read in place, or split it."
        )
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{source} is a workbook or a zip archive, not text. Export the table as CSV.")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"line {line} of {source} is not {encoding} text: it holds the bytes "
            f"{data[error.start : error.start + 8]!r}. Save it as UTF-8, or name its encoding: "
            "encoding='cp1252' for Excel's CSV in western languages, encoding='utf-16' for its Unicode Text."
        ) from None
    del data
    if "\0" in text[:1024].partition("\n")[0]:
        raise ValueError(
            f"line 1 of {source} holds NUL characters ({shown(text[:60])}), so it is not {encoding} "
            "text. If it is text, name its encoding, such as encoding='utf-16-le'."
        )
    text = io.IncrementalNewlineDecoder(None, translate=True).decode(text.removeprefix("\ufeff"), True)
    # An accented letter has two spellings, which would make two classes of one name.
    return unicodedata.normalize("NFC", text)


def _unzipped(path: Path, limit: int) -> bytes | None:
    with path.open("rb") as file:
        if not file.peek(2).startswith(b"\x1f\x8b"):
            return path.read_bytes()
        stream, data = gzip.GzipFile(fileobj=file), io.BytesIO()
        try:
            while data.tell() <= limit and (piece := stream.read(_BLOCK_BYTES)):
                data.write(piece)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{quoted(path)} is cut off or damaged: {error}. Copy it again.") from None
    return data.getvalue() if data.tell() <= limit else None


def split_lines(lines: Iterable[str], delimiter: str, *, quotes: bool, strict: bool) -> Any:
    return csv.reader(
        (line.rstrip(" \n") + "\n" for line in lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )


class Text:
    """A file's text, read forwards: as `rows` from the top, or as a `grid` from some line on."""

    def __init__(self, source: str, text: str, options: Options) -> None:
        self.source, self.options = source, options
        #: The lines left out so far, which an option in a message must name too.
        self.skipped = list(options.skip_lines or ())
        if self.skipped:
            lines = text.split("\n", max(0, *self.skipped))
            for line in self.skipped:
                if not 1 <= line <= len(lines):
                    count = text.count("\n") + 1
                    raise ValueError(
                        f"skip_lines has {line}, but the lines of {source} run from 1 to {count:,}"
                    )
                lines[line - 1] = ""
            text = "\n".join(lines)
        #: Empty until it is found, unless an option or Excel's first line gives it.
        self.delimiter = options.delimiter or ""
        if hint := re.match(r'"?sep=([^"\n])"?\1* *(?=\n)', text, re.IGNORECASE):
            self.delimiter, text = self.delimiter or hint[1], text[hint.end() :]
        if self.delimiter == " ":  # NumPy's mark before a header would become a column of its own.
            text = re.sub("(?m)^# +", "#\u00a0", text)
        self._text, self._at, self._line = text, 0, 1

    def fingerprint(self) -> int:
        return hash((self.delimiter, self._text))

    def describe(self, row: Row) -> str:
        return f"line {row.line} of {self.source} ({shown(row.cells)})"

    def skip_option(self, *lines: int) -> str:
        """The option that leaves out these lines too."""
        every = sorted({*self.skipped, *map(int, lines)})
        return f"skip_lines={every if len(every) <= SAMPLE_ROWS else shown(every)}"

    def first_lines(self) -> list[str]:
        self._at = 0
        return list(islice(filter(str.strip, self._lines()), SAMPLE_ROWS))

    def first_rows(self) -> list[Row]:
        self._at, self._line = 0, 1
        return list(islice(self._rows(len(self._text)), SAMPLE_ROWS))

    def grid(self, line: int, width: int, usual: int) -> Grid:
        """The rows from `line` on, after which the text is let go. Most have `usual` cells."""
        self._at, self._line = 0, line
        list(islice(self._lines(), line - 1))
        blocks = []
        while self._at < len(self._text):
            end = self._text.find("\n", self._at + _BLOCK_BYTES) + 1 or len(self._text)
            block = self._even_block(end, width, max(width, usual))
            blocks.append(self._uneven_block(end, width) if block is None else block)
        self._text = ""
        return Grid(
            pa.concat_tables(block.cells for block in blocks),
            np.concatenate([block.lines for block in blocks]),
            {line: count for block in blocks for line, count in block.uneven.items()},
        )

    def _lines(self) -> Iterator[str]:
        while (start := self._at) < len(self._text):
            self._at = self._text.find("\n", start) + 1 or len(self._text)
            yield self._text[start : self._at]

    def _rows(self, end: int) -> Iterator[Row]:
        """The rows that start before `end` and hold anything."""
        first = self._line
        reader = split_lines(self._lines(), self.delimiter, quotes=self.options.quotes, strict=True)
        while (start := self._at) < end:
            try:
                row = Row(self._line, list(map(str.strip, next(reader))))
            except csv.Error as error:
                raise ValueError(
                    f"line {self._line} of {self.source} ({shown(self._text[start : start + 60])}) has a "
                    f"quoted cell that does not end at a {self.delimiter!r} or at the end of a line "
                    f"({str(error)!r}), so rows would run together. Close the quote, or pass quotes=False "
                    "if quotation marks are ordinary text in this file."
                ) from None
            self._line = first + reader.line_num
            if any(row.cells):
                yield row

    def _even_block(self, end: int, width: int, usual: int) -> Grid | None:
        """The rows up to `end`, if each is one line of `usual` cells."""
        text, names = self._text[self._at : end], [str(place) for place in range(usual)]
        if not self._suits_arrow(text):
            return None
        data, quote = text.encode(), self.options.quotes and '"'
        try:
            cells = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter, quote_char=quote, ignore_empty_lines=False
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        if usual > width and not _blank(cells.columns[width:]).all():
            return None
        lines = np.arange(self._line, self._line + len(cells))
        self._at, self._line = end, self._line + len(cells)
        grid, blank = Grid(cells.select(range(width)), lines, {}), _blank(cells.columns)
        return grid.without(blank) if blank.any() else grid

    def _suits_arrow(self, text: str) -> bool:
        """Arrow would let an open quote swallow rows, and would see an empty cell between two spaces."""
        if not self.delimiter.isascii() or (self.delimiter == " " and re.search("(?m)^ | $|  ", text)):
            return False
        if not self.options.quotes or '"' not in text:
            return True
        ends = rf"\x{ord(self.delimiter):02x}\n"
        cell = rf'(?:"(?:[^"\n]|"")*"|[^"{ends}]*)'
        return bool(pc.match_substring_regex(text.encode(), f"^(?:{cell}[{ends}])*{cell}$").as_py())

    def _uneven_block(self, end: int, width: int) -> Grid:
        lines, flat, uneven = [], [], {}
        for line, cells in self._rows(end):
            if len(cells) < width or any(cells[width:]):
                uneven[line] = len(cells)
            lines.append(line)
            flat += cells[:width] + [""] * (width - len(cells))
        columns = {str(place): pa.array(flat[place::width], pa.string()) for place in range(width)}
        return Grid(pa.table(columns), np.array(lines, np.int64), uneven)


def _blank(columns: list[Any]) -> Array:
    """The rows that have nothing in any of these columns."""
    blank = np.ones(len(columns[0]), bool)
    for column in columns:
        blank &= pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)).to_numpy()
        if not blank.any():
            break
    return blank
