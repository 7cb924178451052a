"""Where the path is in a line of an image list. No parser can tell by spaces, which paths hold too."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..._data._images import SUFFIXES
from ._image_paths import is_file, names_image

#: In place of a delimiter: the path comes first, and ends at its suffix.
AFTER_SUFFIX = ""
_DELIMITERS = (AFTER_SUFFIX, "\t", ",", ";", "|", " ")
_PATH = rf"""(["']?)(.+?(?:{"|".join(map(re.escape, SUFFIXES))}))\1(?:\s+|$)"""
_FIRST_PATH, _LONGEST_PATH = (re.compile(each, re.I) for each in (_PATH, _PATH.replace(".+?", ".+")))
_BINARY = re.compile(r"[\x01-\x08]")
_LINES_PROBED = 8
_TABLES = (".csv", ".tsv")


class ImageRow(NamedTuple):
    delimiter: str
    cells: list[str]
    #: Which of them is the path.
    place: int


def is_image_list(path: Path, head: bytes) -> bool:
    return path.suffix.lower() not in _TABLES and lists_images(path, head)


def lists_images(path: Path, head: bytes) -> bool:
    # Without its zeros UTF-16 is recognised too, so that the message can name the encoding.
    text = head.replace(b"\0", b"").decode("utf-8-sig", "replace")
    lines = [line for line in map(str.strip, text.splitlines()) if line and not is_remark(line, path.parent)]
    for line in lines[:_LINES_PROBED]:
        if _BINARY.search(line):
            return False
        if row := image_row(line, path.parent):
            # In a table, a cell's text may mention a file.
            spaced = row.delimiter in (AFTER_SUFFIX, " ") and any(mark in lines[0] for mark in ",;|")
            if not spaced or is_file(path.parent, row.cells[row.place]):
                return True
    return False


def image_row(line: str, root: Path, delimiter: str | None = None) -> ImageRow | None:
    """A way to split the line that gives an image's path, and if possible that of an existing file."""
    rows = []
    for each in _DELIMITERS if delimiter is None else [delimiter]:
        cells = cells_of(line, each, root)
        if each == AFTER_SUFFIX and any("\t" in cell or cell.startswith((",", ";", "|")) for cell in cells):
            continue
        places = [place for place, cell in enumerate(cells) if names_image(root, cell)]
        if places and (len(cells) > 1 or each in (AFTER_SUFFIX, delimiter)):
            rows.append(ImageRow(each, cells, places[0]))
    found = [row for row in rows if is_file(root, row.cells[row.place].replace("\\", "/"))]
    likely = sorted(rows, key=lambda row: (row.delimiter == " ", row.delimiter == AFTER_SUFFIX))
    return next(iter(found or likely), None)


def is_remark(line: str, root: Path) -> bool:
    """A file's name may start with `#`, and so may a label before the path."""
    if not line.startswith("#"):
        return False
    row = None if line[1:2].isspace() else image_row(line, root)
    return row is None or row.delimiter == " " or not (row.place or is_file(root, row.cells[0]))


def cells_of(line: str, delimiter: str, root: Path) -> list[str]:
    if delimiter != AFTER_SUFFIX:
        try:
            cells: Sequence[str] = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        except csv.Error:
            cells = [line]
        return [cell.strip() for cell in cells]
    line = line.strip()
    if not (first := _FIRST_PATH.match(line)):
        return [_unquoted(cell.strip()) for cell in line.rsplit("\t" if "\t" in line else None, 1)]
    name, rest = _unquoted(first[0].rstrip()), line[first.end() :]
    if "." in rest and _FIRST_PATH.match(rest):  # a second image, unless it is all one name: `a.png 2.png`
        longest = _LONGEST_PATH.match(line)
        if not longest or not is_file(root, longest[2]):
            return [name, *cells_of(rest, delimiter, root)]
        name, rest = longest[2], line[longest.end() :]
    return [name, _unquoted(rest)] if rest else [name]


def _unquoted(text: str) -> str:
    if len(text) > 1 and (quote := text[0]) == text[-1] and quote in "\"'":
        return text[1:-1].replace(quote * 2, quote)
    return text
