"""From a delimited text file to columns of cells.

`pyarrow.csv` parses its blocks side by side. Arrow takes only even rows and counts no lines, so Python's
`csv` reads the first rows, from which the layout is judged, and blocks with uneven rows or loose quotes.
"""

import codecs
import csv
import gzip
import io
import os
import re
import reprlib
import unicodedata
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from ....store._internal import usable_memory
from ..._data._columns import Array
from ..._data._machine import SourceChanged
from ..._data._reader import quoted
from .._files import GZIP_FAULTS, as_damage

#: How many rows the layout is judged from. All rows are then held to it.
SAMPLE_ROWS = 200
#: Parsing takes several times the text's size.
_MEMORY_SHARE = 16
_BLOCK_BYTES = 2**21
_LINE = re.compile(rb"[^\r\n]*(\r\n?|\n|\Z)")
_SHOWN = reprlib.Repr()
_SHOWN.maxstring, _SHOWN.maxlist = 60, 8


@dataclass(frozen=True)
class Options:
    """What the user has settled. `None` leaves a thing to be found from the file."""

    delimiter: str | None
    decimal: str | None
    header: bool | None
    quotes: bool
    skip_lines: Sequence[int] | None
    missing: Sequence[str] | None
    text: Sequence[str]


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


def side_by_side(work: Callable[[Any], Any], pieces: Sequence[Any]) -> list[Any]:
    """On as many threads as Arrow's own reader takes. Its calls release the GIL."""
    if len(pieces) < 2:
        return list(map(work, pieces))
    with ThreadPoolExecutor(pa.cpu_count()) as threads:
        return list(threads.map(work, pieces))


def read_text(path: Path, encoding: str) -> memoryview:
    """The whole file in UTF-8."""
    source, data = quoted(path), _unzipped(path)
    if bytes(data[:4]) in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        raise ValueError(f"{source} is a workbook or a zip archive, not text. Export the table as CSV.")
    if codecs.lookup(encoding).name.startswith("utf-8"):
        data, encoding = data[3 * (bytes(data[:3]) == codecs.BOM_UTF8) :], "utf-8"
    try:
        if encoding != "utf-8" or np.frombuffer(data, np.int8).min(initial=0) < 0:
            # An accented letter has two spellings, which would make two classes of one name.
            data = memoryview(
                unicodedata.normalize("NFC", str(data, encoding).removeprefix("\ufeff")).encode()
            )
    except UnicodeDecodeError as error:
        line = bytes(data[: error.start]).count(b"\n") + 1
        raise ValueError(
            f"line {line} of {source} is not {encoding} text: it holds the bytes "
            f"{bytes(data[error.start :][:8])!r}. Save it as UTF-8, or name its encoding: "
            "encoding='cp1252' for Excel's CSV in western languages, encoding='utf-16' for its Unicode Text."
        ) from None
    if b"\0" in (first := bytes(data[:1024]).partition(b"\n")[0]):
        raise ValueError(
            f"line 1 of {source} holds NUL characters ({shown(first)}), so it is not {encoding} "
            "text. If it is text, name its encoding, such as encoding='utf-16-le'."
        )
    return data


def _unzipped(path: Path) -> memoryview:
    limit, size = usable_memory() // _MEMORY_SHARE, path.stat().st_size
    with path.open("rb") as file:
        if size <= limit and not file.peek(2).startswith(b"\x1f\x8b"):
            # Arrow's pool then has these pages ready for the columns, which is faster than fresh ones.
            view = memoryview(pa.allocate_buffer(size)).cast("B")
            starts = range(0, size, _BLOCK_BYTES)
            counts = side_by_side(lambda at: os.preadv(file.fileno(), [view[at:][:_BLOCK_BYTES]], at), starts)
            if sum(counts) < size:
                raise SourceChanged.of(quoted(path), "was cut short")
            return view
        stream, data = gzip.GzipFile(fileobj=file), io.BytesIO()
        with as_damage(quoted(path), *GZIP_FAULTS):
            while size <= limit and data.write(stream.read(_BLOCK_BYTES)):
                size = data.tell()
    if size > limit:
        raise ValueError(
            f"{quoted(path)} holds over {limit:,} bytes of text, 1/{_MEMORY_SHARE} of this machine's memory, "
            "and a CSV file is parsed whole. Save it as Parquet, which is read in place, or split it."
        )
    return data.getbuffer()


def split_lines(lines: Iterable[str], delimiter: str, *, quotes: bool, strict: bool) -> Any:
    return csv.reader(
        (line.rstrip(" ") + "\n" for line in lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )


class Text:
    """A file's text, read forwards: as `rows` from the top, or as a `grid` from some line on."""

    def __init__(self, source: str, data: memoryview, options: Options) -> None:
        self.source, self.options, self._data = source, options, data
        #: The lines left out so far, which an option in a message must name too.
        self.skipped = list(options.skip_lines or ())
        self._hidden, self._at, self._line = set(self.skipped), 0, 1
        #: Empty until it is found, unless an option or Excel's first line gives it.
        self.delimiter = options.delimiter or ""
        if hint := re.fullmatch(r'(?i)"?sep=([^"])"?\1* *', next(self._from_top(), "")):
            self.delimiter = self.delimiter or hint[1]
            self._hidden.add(1)

    def fingerprint(self) -> tuple[str, int, str]:
        pieces = [self._data[at : at + _BLOCK_BYTES] for at in range(0, len(self._data), _BLOCK_BYTES)]
        return self.source, hash((len(self._data), *side_by_side(zlib.crc32, pieces))), repr(self.options)

    def describe(self, row: Row) -> str:
        return f"line {row.line} of {self.source} ({shown(row.cells)})"

    def skip_option(self, *lines: int) -> str:
        """The option that leaves out these lines too."""
        every = sorted({*self.skipped, *map(int, lines)})
        return f"skip_lines={every if len(every) <= SAMPLE_ROWS else shown(every)}"

    def first_lines(self) -> list[str]:
        return list(islice(filter(str.strip, self._from_top()), SAMPLE_ROWS))

    def first_rows(self) -> list[Row]:
        return list(islice(self._rows(self._from_top(), len(self._data)), SAMPLE_ROWS))

    def grid(self, line: int, width: int, usual: int) -> Grid:
        """The rows from `line` on, after which the text is let go. Most have `usual` cells."""
        lines, data = self._from_top(), self._data
        list(islice(lines, line - 1))
        cuts, blocks = [self._at], []
        while cuts[-1] < len(data):
            cuts.append(next(_LINE.finditer(data, cuts[-1] + _BLOCK_BYTES)).end())
        spans, kind = list(pairwise(cuts)), np.int32 if len(data) < 2**31 else np.int64
        parsed = side_by_side(
            lambda span: self._even_block(span[0], span[1], width, max(width, usual)), spans
        )
        for (start, end), block in zip(spans, parsed, strict=True):
            # A block may begin inside a quoted cell.
            if block is None or start != self._at:
                blocks.append(self._uneven_block(self._rows(lines, end), width))
                continue
            cells, blank = block
            blocks.append(Grid(cells, np.arange(self._line, self._line + len(cells), dtype=kind), {}))
            self._at, self._line = end, self._line + len(cells)
            if self._hidden:
                blank |= np.isin(blocks[-1].lines, list(self._hidden))
            if blank.any():
                blocks[-1] = blocks[-1].without(blank)
        if beyond := [line for line in self._hidden if not 1 <= line <= self._line]:
            raise ValueError(
                f"skip_lines has {beyond[0]}, but the lines of {self.source} run from 1 to {self._line - 1:,}"
            )
        self._data = memoryview(b"")
        return Grid(
            pa.concat_tables(block.cells for block in blocks),
            np.concatenate([block.lines for block in blocks]),
            {line: count for block in blocks for line, count in block.uneven.items()},
        )

    def _from_top(self) -> Iterator[str]:
        """The lines without their ends. `_at` and `_line` are the place of the next one, and may be moved."""
        self._at, self._line = 0, 1
        return iter(self._next_line, None)

    def _next_line(self) -> str | None:
        raw = next(_LINE.finditer(self._data, self._at))[0]
        if not raw:
            return None
        line = "" if self._line in self._hidden else str(raw, "utf-8").rstrip("\r\n")
        self._at, self._line = self._at + len(raw), self._line + 1
        # NumPy's mark before a header would become a column of its own.
        return re.sub("^# +", "#\u00a0", line) if self.delimiter == " " else line

    def _rows(self, lines: Iterator[str], end: int) -> Iterator[Row]:
        """The rows that start before `end` and hold anything."""
        reader = split_lines(lines, self.delimiter, quotes=self.options.quotes, strict=True)
        while (start := self._at) < end:
            line = self._line
            try:
                cells = list(map(str.strip, next(reader)))
            except csv.Error as error:
                text = str(self._data[start : start + 60], "utf-8", "ignore")
                raise ValueError(
                    f"line {line} of {self.source} ({shown(text)}) has a quoted cell that does not end at a "
                    f"{self.delimiter!r} or at the end of a line ({str(error)!r}), so rows would run "
                    "together. Close the quote, or pass quotes=False if quotation marks are ordinary text."
                ) from None
            if any(cells):
                yield Row(line, cells)

    def _even_block(self, start: int, end: int, width: int, usual: int) -> tuple[Any, Array] | None:
        """A table and its blank rows, if each line from `start` to `end` has `usual` cells."""
        block, names = bytes(self._data[start:end]), [str(place) for place in range(usual)]
        quote = self.options.quotes and b'"' in block and '"'
        # Arrow would let an open quote swallow rows, and would see an empty cell between two spaces.
        ends = rf"\x{{{ord(self.delimiter):x}}}\r\n"
        cell = rf'(?:"(?:[^"\r\n]|"")*"|[^"{ends}]*)'
        if (
            not self.delimiter.isascii()
            or (quote and not _holds(block, f"^(?:{cell}[{ends}])*{cell}$"))
            or (self.delimiter == " " and _holds(block, r"(^|[\r\n ]) | ([\r\n]|$)"))
        ):
            return None
        try:
            cells = pyarrow.csv.read_csv(
                pa.BufferReader(block),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(block) + 1),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter, quote_char=quote, ignore_empty_lines=False
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        if usual > width and not _blank(cells.columns[width:]).all():
            return None
        return cells.select(range(width)), _blank(cells.columns)

    def _uneven_block(self, rows: Iterator[Row], width: int) -> Grid:
        lines, flat, uneven = [], [], {}
        for line, cells in rows:
            if len(cells) < width or any(cells[width:]):
                uneven[line] = len(cells)
            lines.append(line)
            flat += cells[:width] + [""] * (width - len(cells))
        columns = {str(place): pa.array(flat[place::width], pa.string()) for place in range(width)}
        return Grid(pa.table(columns), np.array(lines, np.int64), uneven)


def _holds(block: bytes, pattern: str) -> bool:
    return bool(pc.match_substring_regex(block, pattern).as_py())


def _blank(columns: list[Any]) -> Array:
    """The rows that have nothing in any of these columns."""
    blank = np.ones(len(columns[0]), bool)
    for column in columns:
        blank &= pc.or_(pc.equal(column, ""), pc.utf8_is_space(column)).to_numpy()
        if not blank.any():
            break
    return blank
