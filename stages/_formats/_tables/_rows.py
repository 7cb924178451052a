"""From a text file to rows of cells."""

import csv
import gzip
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ....store._internal import usable_memory
from ..._data._columns import Indices
from ..._data._reader import quoted
from ._spelling import is_number, shown

#: In the order that breaks a tie: the earlier ones are rarer inside cells.
_DELIMITERS = "\t;,|"
#: How many rows the layout is judged from. All rows are then held to it.
SAMPLE_ROWS = 200
#: Parsing takes several times the text's size.
_MEMORY_SHARE = 16
_BLOCK = 4096
_CELLS = pa.large_list(pa.large_string())


@dataclass(frozen=True)
class Options:
    """What the user has settled. `None` leaves a thing to be found from the file."""

    delimiter: str | None
    decimal: str | None
    header: bool | None
    encoding: str
    quotes: bool
    skip_lines: list[int] | None
    missing: list[str] | None
    text: list[str]


@dataclass(frozen=True)
class Rows:
    """The rows that hold anything."""

    source: str
    delimiter: str
    #: An Arrow list of strings for each row.
    cells: Any
    #: The line on which each row starts, from 1.
    lines: Indices
    #: The lines left out so far.
    skipped: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.lines)

    def row(self, index: int) -> list[str]:
        return [cell.strip() for cell in self.cells[index].as_py()]

    def part(self, start: int, stop: int | None = None) -> "Rows":
        return replace(self, cells=self.cells[start:stop], lines=self.lines[start:stop])

    def skipping(self, lines: Iterable[int]) -> "Rows":
        return replace(self, skipped=(*self.skipped, *map(int, lines)))

    def column(self, place: int) -> Any:
        """One cell of each row, without the spaces around it. It is empty where the row is too short."""
        offsets = self.cells.offsets.to_numpy()
        places = offsets[:-1] + place
        cells = self.cells.values.take(pa.array(places, mask=places >= offsets[1:]))
        return pc.utf8_trim_whitespace(cells.fill_null(""))

    def describe(self, index: int) -> str:
        return f"line {self.lines[index]} of {self.source} ({shown(self.row(index))})"

    def skip_option(self, *indices: int) -> str:
        """The option that leaves out these rows too."""
        return f"skip_lines={sorted({*self.skipped, *self.lines[list(indices)].tolist()})}"


def read_rows(source: str, text: str, options: Options) -> Rows:
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    if "\0" in lines[0]:
        raise ValueError(
            f"line 1 of {source} holds NUL characters ({shown(lines[0])}), so it is not {options.encoding} "
            "text. If it is text, name its encoding, such as encoding='utf-16-le'."
        )
    for line in options.skip_lines or ():
        if not 1 <= line <= len(lines):
            raise ValueError(f"skip_lines has {line}, but the lines of {source} run from 1 to {len(lines):,}")
        lines[line - 1] = ""
    delimiter = options.delimiter
    if hint := re.fullmatch(r'"?sep=([^"])"?\1* *', lines[0], re.IGNORECASE):
        delimiter, lines[0] = delimiter or hint[1], ""
    delimiter = delimiter or _find_delimiter(source, lines, options)
    if delimiter == " ":  # NumPy's mark before a header would become a column of its own.
        lines = [re.sub("^# +", "#\u00a0", line) if line.startswith("# ") else line for line in lines]
    # Arrow splits lines much faster than `csv` does, but knows nothing of quotes.
    quoted_end = next((end for end in range(len(lines), 0, -1) if '"' in lines[end - 1]), 0)
    split = len(lines) if delimiter == " " else quoted_end if options.quotes else 0
    blocks = [
        *_parse(source, lines[:split], delimiter, options.quotes),
        _split(lines[split:], split + 1, delimiter),
    ]
    cells, numbers = zip(*blocks, strict=True)
    skipped = tuple(options.skip_lines or ())
    return Rows(source, delimiter, pa.concat_arrays(cells), np.concatenate(numbers), skipped)


def read_text(path: Path, encoding: str) -> str:
    data = _bytes(path)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{quoted(path)} is a workbook or a zip archive, not text. Export the table as CSV.")
    try:
        # An accented letter has two spellings, which would make two classes of one name.
        return unicodedata.normalize("NFC", data.decode(encoding).removeprefix("\ufeff"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"line {line} of {quoted(path)} is not {encoding} text: it holds the bytes "
            f"{data[error.start : error.start + 8]!r}. Save it as UTF-8, or name its encoding: "
            "encoding='cp1252' for Excel's CSV in western languages, encoding='utf-16' for its Unicode Text."
        ) from None


def _bytes(path: Path) -> bytes:
    limit = usable_memory() // _MEMORY_SHARE
    size, pieces = 0, []
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        stored = path.stat().st_size
        try:
            while max(size, stored) <= limit and (piece := stream.read(2**24)):
                pieces.append(piece)
                size += len(piece)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{quoted(path)} is cut off or damaged: {error}. Copy it again.") from None
    if max(size, stored) > limit:
        raise ValueError(
            f"{quoted(path)} holds over {limit:,} bytes of text, 1/{_MEMORY_SHARE} of this machine's memory, "
            "and a CSV file is parsed whole. Save it as Parquet, which is read in place, or split it."
        )
    return b"".join(pieces)


def _csv_reader(lines: Iterable[str], delimiter: str, quotes: bool, *, strict: bool) -> Any:
    return csv.reader(
        (line.rstrip(" ") + "\n" for line in lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=strict,
    )


def _parse(source: str, lines: list[str], delimiter: str, quotes: bool) -> Iterator[tuple[Any, Indices]]:
    reader = _csv_reader(lines, delimiter, quotes, strict=True)
    line = 1
    while line <= len(lines):
        rows, numbers = [], []
        try:
            for row in islice(reader, _BLOCK):
                if any(map(str.strip, row)):
                    rows.append(row)
                    numbers.append(line)
                line = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"line {line} of {source} ({shown(lines[line - 1])}) has a quoted cell that does not end at "
                f"a {delimiter!r} or at the end of a line ({str(error)!r}), so rows would run together. "
                "Close the quote, or pass quotes=False if quotation marks are ordinary text in this file."
            ) from None
        yield pa.array(rows, _CELLS), np.array(numbers, np.int64)


def _split(lines: list[str], first: int, delimiter: str) -> tuple[Any, Indices]:
    text = pa.array(lines, pa.large_string())
    # The spaces are those of `str.strip`, which are more than RE2's.
    filled = pc.match_substring_regex(text, rf"[^\s\v\x1c-\x1f\x85\p{{Z}}\x{{{ord(delimiter):x}}}]")
    cells = pc.split_pattern(text.filter(filled), delimiter).cast(_CELLS)
    return cells, np.flatnonzero(filled.to_numpy(zero_copy_only=False)) + first


def _find_delimiter(source: str, lines: list[str], options: Options) -> str:
    sample = list(islice(filter(str.strip, lines), SAMPLE_ROWS))
    sample = [line for line in sample if not line.startswith("#")] or sample
    comma_is_taken = options.decimal == "," and not any('"' in line for line in sample)
    candidates = _DELIMITERS.replace(",", "") if comma_is_taken else _DELIMITERS
    fits = {delimiter: _fit(sample, delimiter, options.quotes) for delimiter in candidates}
    best = max(fits, key=fits.__getitem__)
    if fits[best]:
        return best
    words = sample[-1].split() if sample else []
    if 2 * sum(map(is_number, words)) > max(2, len(words)) and not is_number(sample[-1].strip()):
        raise ValueError(
            f"{source} has only spaces between its numbers, as in {shown(sample[-1])}, so it would be one "
            "column of text. Pass delimiter=' ' to split at spaces."
        )
    return ";" if comma_is_taken else ","


def _fit(sample: list[str], delimiter: str, quotes: bool) -> float:
    """How much like a table the lines look when split at `delimiter`: even rows, with numbers in them."""
    try:
        rows = list(_csv_reader(sample, delimiter, quotes, strict=False))
    except csv.Error:  # A quote that runs on past the limit of a cell's size.
        rows = [line.split(delimiter) for line in sample]
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths or 3 * widths.total() < len(rows):
        return 0
    cells = [cell.strip() for row in rows for cell in row[:50]]
    return max(widths.values()) / len(rows) + sum(map(is_number, cells)) / len(cells)
