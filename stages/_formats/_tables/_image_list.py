"""An image list is a table whose column of paths is `samples`, and whose column of labels is `labels`."""

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

import numpy as np
import pyarrow as pa

from ..._data._columns import Indices
from ..._data._images import SUFFIXES
from ..._data._named import Fields, wanted_names
from ..._data._reader import Reader, quoted
from .._class_numbers import class_number, is_numeric
from .._image_files._reader import ImageReader, Listing, Sources, listing_of
from ._csv import read_csv
from ._image_paths import check_root, list_files, names_image, with_image_files
from ._list_lines import AFTER_SUFFIX, ImageRow, cells_of, image_row, is_remark
from ._reader import TableReader
from ._text import Options

_log = logging.getLogger("headrace.stages")

_PATH_NAME = re.compile(r"[a-z_ -]*(path|file|image|img|name)[a-z_ -]*", re.I)
_LABEL_NAMES = (re.compile("labels?", re.I), re.compile(r"(\w*|\w+ )(label|class|category|target)\w*", re.I))
#: Among numbers, these are no names: marks of a gap or a spreadsheet's error, and a number with a remark.
_NO_NAME = re.compile(
    r"nan|none|null|n/?a|<na>|\?|-?inf(inity)?|#\w\S*|[-+]?[0-9]+\s*(?:#.*|[\x00-\x1f]+)|.*\s[0-9]+", re.I
)
_BOX_NUMBERS = 4
_WITH_BOX = re.compile(rf".*(\s+[0-9.]+){{{_BOX_NUMBERS}}}")


class _Top(NamedTuple):
    """The first row with an image, its line, and the lines above it, by their numbers."""

    row: ImageRow
    line: int
    above: dict[int, str]


class _List(NamedTuple):
    path: Path
    root: Path
    encoding: str
    options: Options

    def lines(self) -> Iterator[tuple[int, str]]:
        """Every line with its number. Remarks and skipped lines are empty."""
        skipped = set(self.options.skip_lines or ())
        try:
            with self.path.open(encoding=self.encoding) as file:
                for number, raw in enumerate(file, 1):
                    if "\0" in raw:
                        raise UnicodeError
                    line = raw.lstrip("\ufeff").strip(" \n")  # Lists that were joined keep their marks.
                    blank = line.isspace() or number in skipped or is_remark(line.lstrip(), self.root)
                    yield number, "" if blank else line
        except UnicodeError:
            raise ValueError(
                f"{quoted(self.path)} is not {self.encoding} text, so its paths would be misread. Save it as "
                "UTF-8, or name its encoding, such as encoding='utf-16' or encoding='cp1252'."
            ) from None

    def top(self) -> _Top:
        above: dict[int, str] = {}
        for number, line in self.lines():
            if line and (row := image_row(line, self.root, self.options.delimiter)):
                return _Top(row, number, above)
            if line:
                above[number] = line
            if len(above) > 100:
                break
        raise ValueError(
            f"{quoted(self.path)} starts with no path of an image in {quoted(self.root)}, so it has no "
            "samples. Check the file, and the options root= and delimiter=."
        )

    def table(self, delimiter: str, start: int, fields: Fields | None) -> TableReader:
        """The lines from `start` on. A blank one is never a gap, and no row is a total."""
        data, skipped = bytearray(), []
        for number, line in self.lines():
            if not line or number < start:
                skipped.append(number)
            elif delimiter == AFTER_SUFFIX:
                line = "\t".join(cells_of(line, delimiter, self.root))
            data += normalize("NFC", f"{line}\n").encode()
        options = replace(self.options, delimiter=delimiter or "\t", skip_lines=tuple(skipped))
        if delimiter == AFTER_SUFFIX:
            options = replace(options, quotes=False)
        return read_csv(self.path, fields, "utf-8", options, bytes(data))


def read_image_list(
    path: Path, fields: Fields | None, encoding: str, options: Options, root: Path, *, named: bool
) -> Reader:
    """With `named`, labels are names even if they look like numbers."""
    listed = _List(path.absolute(), root, encoding, options)
    row, first, above = listed.top()
    header = _header(listed, row, above)
    if above and header is None:
        if row.delimiter != AFTER_SUFFIX:  # some other table, with titles or names that tell nothing
            return with_image_files(read_csv(path, fields, encoding, options), root, options.text)
        raise ValueError(
            f"line {min(above):,} of {quoted(path)}, {above[min(above)][:200]!r}, names no file in "
            f"{quoted(root)}. Each line needs an image's path. Start a remark with #, or pass "
            f"skip_lines={sorted({*above, *(options.skip_lines or ())})}."
        )
    if header and row.delimiter == AFTER_SUFFIX and len(header) > 2:
        row = row._replace(delimiter="\t" if "\t" in above[max(above)] else " ")
    names = header or [str(place) for place in range(len(row.cells))]
    roles = _roles(root, row, header)
    wanted = ["samples"] if fields is None else wanted_names(fields)
    if roles and set(wanted) <= {"samples", "labels"} and names[row.place] not in options.text:
        text = tuple(map(str, roles.values()))
        options = replace(options, header=False, text=text, missing=options.missing or ())
        listing = listing_of(_listing, listed._replace(options=options), row.delimiter, first, named)
        if "samples" in wanted:
            check_root(quoted(path), listing.paths)
        reader = ImageReader(path, listing, fields)
        if row.delimiter in (",", ";", "|"):
            reader.earlier_reading = (f"text={[names[row.place]]} reads this file as version 0.1 did",)
        return reader
    if fields is None and header is None and not options.text:
        raise ValueError(
            f"line {first:,} of {quoted(path)} has the values {row.cells!r:.200}, and no header says which "
            "is its one label. Add a line such as 'path label', or choose columns by their positions from 0, "
            f"as in fields={{'samples': '{row.place}', 'labels': '{int(not row.place)}'}}."
        )
    aliases = {role: names[place] for role, place in roles.items() if role not in names}
    options = replace(options, header=header is not None, text=[aliases.get(x, x) for x in options.text])
    if fields is not None:
        fields = {field: aliases.get(x, x) if isinstance(x, str) else x for field, x in fields.items()}
    listed = listed._replace(options=options)
    return with_image_files(
        listed.table(row.delimiter, max(above, default=first), fields), root, options.text
    )


def _header(listed: _List, row: ImageRow, above: dict[int, str]) -> list[str] | None:
    """The line before the first image's, if it names the paths or the labels. Any above it are titles."""
    if not above or listed.options.header is False:
        return None
    line = above[max(above)]
    names = cells_of(line, row.delimiter or ("\t" if "\t" in line else " "), listed.root)
    if any(row.cells[len(names) :]):  # as where R leaves out the name of the first column
        return None
    names_label = row.delimiter and any(map(_LABEL_NAMES[1].fullmatch, names))
    return names if listed.options.header or _PATH_NAME.fullmatch(names[row.place]) or names_label else None


def _roles(root: Path, row: ImageRow, header: list[str] | None) -> dict[str, int]:
    """The positions of `samples`, and of `labels` if there are other columns. Empty if that is not clear."""
    width = max(place for place, cell in enumerate(row.cells) if cell) + 1
    others = [place for place in range(max(width, min(2, len(row.cells)))) if place != row.place]
    cells = [row.cells[place] for place in others]
    if any(names_image(root, cell) for cell in cells):
        return {}
    if not others:
        return {"samples": row.place}
    if header:
        names = [(place, name) for place, name in enumerate(header) if place != row.place]
        matches = ([place for place, name in names if each.fullmatch(name)] for each in _LABEL_NAMES)
        others = next(filter(None, matches), [])
    elif row.place and is_numeric(cells[0]):  # It may number the rows.
        return {}
    elif list(map(is_numeric, cells)) == [False, *[True] * _BOX_NUMBERS]:
        others = others[:1]
    return {"samples": row.place, "labels": others[0]} if len(others) == 1 else {}


def _listing(sources: Sources, listed: _List, delimiter: str, start: int, named: bool) -> Listing:
    sources.note(listed.path)
    fields = dict(zip(("samples", "labels"), listed.options.text, strict=False))
    table = listed.table(delimiter, start, fields)
    paths, _ = list_files(table, fields["samples"], listed.root)
    labels, classes = _labels(table, fields["labels"], named) if "labels" in fields else (None, None)
    del table
    pa.default_memory_pool().release_unused()
    return Listing(paths, labels, classes, absent=paths.not_in_root())


def _labels(table: TableReader, column: str, named: bool) -> tuple[Indices, Sequence[str] | None]:
    """Whole numbers as they are, or else the table's numbering of names, with those names."""
    codes, names = table.class_numbers(), table.fields["labels"].classes or ()
    numbers = [class_number(normalize("NFKC", name)) for name in names]  # Digits may be full-width.
    words = [name for name, number in zip(names, numbers, strict=True) if number is None]
    if named:
        return codes, names
    if not words:
        return np.array(numbers, np.int64)[codes], None
    if odd := [word for word in words if is_numeric(word) or _WITH_BOX.fullmatch(word)]:
        fault = "a fraction or several values"
    elif odd := [word for word in words if word.lower().endswith(SUFFIXES)]:
        fault = "a second image"
    elif len(words) < len(names):
        odd = words if all(map(_NO_NAME.fullmatch, words)) else []
        fault = "no number, unlike the other labels, which would all be numbered anew"
        if not odd:
            _log.warning(
                "%s has both numbers and names, such as %r, for labels. All are numbered anew, as names.",
                *(table.source, words[0]),
            )
    if odd:
        index = int(np.isin(codes, [names.index(odd[0])]).argmax())
        raise ValueError(
            f"the label {odd[0][:200]!r} in {table.cell(index, column)} is {fault}. Give each image one "
            "whole number or class name. For numbers to predict, name the columns: by the header, or as in "
            "fields={'samples': '0', 'responses': '1'}."
        )
    return codes, names
