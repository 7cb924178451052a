"""A table's columns of paths, as the images that they name."""

import logging
import os
from array import array
from collections.abc import Collection, Mapping
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np

from ..._data._columns import Column, Indices
from ..._data._images import SUFFIXES
from ..._data._reader import quoted
from .._image_files._reader import ImageFiles, Listing, Paths, starts_as_image
from ._reader import TableColumn, TableReader
from ._several_images import SeveralImages

_log = logging.getLogger("headrace.stages")

_FILES_PROBED = 8
_BLOCK_ROWS = 2**16
#: As text, paths in these would be of no use, or would pass for the names of classes.
_NEVER_TEXT = ("samples", "labels", "responses")


def with_image_files(table: TableReader, root: Path, text: Collection[str]) -> TableReader:
    """`table`, with images for each column that names files in `root` and is not in `text`."""
    images = {}
    for name, column in table.columns.items():
        some = [path for value in column.some_values() for path in _paths_in(value) if path]
        if name in text or not some or 2 * sum(names_image(root, path) for path in some) <= len(some):
            continue
        needed = any(table.given.get(field) == name for field in _NEVER_TEXT)
        remedy = f"text={[*text, name]}"
        if not needed and not any(
            is_file(root, _as_stored(root, x).lstrip("/")) or is_file(root, x) for x in some
        ):
            _log.info(
                "column %r of %s is text, since its files are not in %s", name, table.source, quoted(root)
            )
            continue
        if name.lower().endswith(SUFFIXES):
            raise ValueError(
                f"{table.source} has {name!r} for a column's name, so its first sample would be lost. "
                "Pass header=False, and choose columns by their positions: '0', '1' and so on."
            )
        paths, bounds = list_files(table, name, root, f", or pass {remedy} to read the column as text")
        check_root(f"column {name!r} of {table.source}", paths, f", or keep the paths as text with {remedy}")
        images[name] = _Files(Listing(paths, absent=paths.not_in_root()), bounds)
    return _ImageTable(table, images, text) if images else table


class _Files(TableColumn):
    """With `bounds`, a row has the files from its bound to the next."""

    encodes = True

    def __init__(self, listing: Listing, bounds: Indices | None) -> None:
        self.paths, self._bounds, self._files = listing.paths, bounds, ImageFiles(listing)
        self.shape, self.dtype = self._files.shape, self._files.dtype
        if bounds is not None:
            self.shape = (len(bounds) - 1, None, *self.shape[1:])
        self.mean_bytes = listing.mean_bytes * len(self.paths) // (self.shape[0] or 1)

    def take(self, indices: Indices) -> Column:
        if self._bounds is None:
            return self._files.take(indices)
        spans = zip(self._bounds[indices], self._bounds[indices + 1], strict=True)
        return [SeveralImages(list(self._files.take(np.arange(*span)))) for span in spans]

    def first_missing(self) -> None:
        return None


class _ImageTable(TableReader):
    def __init__(self, table: TableReader, images: Mapping[str, _Files], text: Collection[str]) -> None:
        columns = {**table.columns, **images}
        openers = {name: partial(columns.__getitem__, name) for name in columns}
        super().__init__(table.source, openers, table.given, table.lines)
        self.sample_bytes = (table.sample_bytes or 0) + sum(column.mean_bytes for column in images.values())
        # A row group of labels is no reason to read all of its files at once.
        self.whole_chunks = table.encodes
        self.chunks = table.chunks if table.encodes else None
        self.earlier_reading = (
            *table.earlier_reading,
            f"text={[*text, *images]} reads the paths as text, as version 0.1 did",
        )


def list_files(table: TableReader, name: str, root: Path, or_else: str = "") -> tuple[Paths, Indices | None]:
    """The paths in a column, and where each row's begin if its rows are lists."""
    column, paths, bounds = table.columns[name], Paths(root), array("q", [0])
    rooted: bool | None = None
    for start, end in pairwise([*range(0, len(table), _BLOCK_ROWS), len(table)]):
        for index, value in enumerate(column.take(np.arange(start, end)), start):
            for written in _paths_in(value) if value or len(column.shape) > 1 else [""]:
                path = _as_stored(root, written)
                if rooted is None and path.startswith("/"):
                    # Places365 and others write the paths below their root as `/a/abbey/1.jpg`.
                    rooted = not is_file(root, path) and is_file(root, path.lstrip("/"))
                path = path.lstrip("/") if rooted else path
                # Only a path that does not look like an image's is looked up: a million look-ups are slow.
                if not path.lower().endswith(SUFFIXES) and not is_file(root, path):
                    raise ValueError(
                        f"{written[:200]!r} in {table.cell(index, name)} names no file in {quoted(root)}, so "
                        f"the sample has no image. Correct or remove the row{or_else}."
                    )
                paths.append(path)
            bounds.append(len(paths))
    return paths, np.asarray(bounds) if len(column.shape) > 1 else None


def check_root(source: str, paths: Paths, or_else: str = "") -> None:
    spread = range(0, len(paths), -(-len(paths) // _FILES_PROBED))
    if not any(is_file(paths.root, paths.text_of(index)) for index in spread):
        raise FileNotFoundError(
            f"{source} lists files that are not there, such as {quoted(paths[0])}. Relative paths start from "
            f"{quoted(paths.root)}; give another folder with open_data(..., root=...){or_else}."
        )


def names_image(root: Path, text: str) -> bool:
    if text.lower().endswith(SUFFIXES):
        return "://" not in text
    return is_file(root, text) and starts_as_image(root / text)


def is_file(root: Path, name: str) -> bool:
    return os.path.isfile(root / name)  # noqa: PTH113 (Path.is_file raises on a name that is too long)


def _paths_in(value: Any) -> list[str]:
    if isinstance(value, list):
        return [path for item in value for path in _paths_in(item) or [""]]
    # Hugging Face's datasets leave out the bytes of a local file.
    if isinstance(value, dict) and value.keys() == {"bytes", "path"} and value["bytes"] is None:
        value = value["path"] or ""
    return [value] if isinstance(value, str) else []


def _as_stored(root: Path, path: str) -> str:
    """A path that may have been written on Windows, or with the other Unicode spelling of its accents."""
    if "\\" in path and not is_file(root, path):
        path = path.replace("\\", "/")
    if path.isascii() or normalize("NFC", path) == normalize("NFD", path) or is_file(root, path):
        return path
    found: list[str] = []
    for part in path.split("/"):
        forms = (part, normalize("NFC", part), normalize("NFD", part))
        found.append(next((x for x in forms if os.path.lexists(root / "/".join([*found, x]))), part))
    return "/".join(found)
