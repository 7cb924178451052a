"""The other files in which links, virtual and external datasets keep their data.

HDF5 gives fill values, and no error, for the parts of a virtual dataset whose files it cannot open.
"""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ..._data._columns import Indices
from .._versions import FileVersion
from ._files import File, check_named_file, h5py


class Elsewhere:
    """The files besides `file` that hold a dataset's rows, as they are now."""

    def __init__(self, file: File, dataset: Any, what: str, axis: int) -> None:
        spans: list[tuple[int, int]] = []
        self._files: list[FileVersion] = []
        parts = [((0, dataset.shape[axis]), [Path(dataset.file.filename), *_external_files(dataset)])]
        files_of = cache(lambda path, name: list(_source_files(dataset, path, name, set())))
        for source in dataset.virtual_sources() if dataset.is_virtual else ():
            paths = files_of(source.file_name, source.dset_name)
            if missing := [path for path in paths if not path.exists()]:
                raise FileNotFoundError(
                    f"{what} is a virtual dataset whose source {missing[0].name!r} is missing, so its rows "
                    "would read as fill values. Put that file beside it."
                )
            parts.append((_rows_of(source.vspace, axis, dataset.shape[axis]), paths))
        for span, paths in parts:
            for path in sorted(set(paths) - {file.path}):
                spans.append(span)
                self._files.append(FileVersion.of(path))
        self._spans = np.array(spans, np.int64).reshape(-1, 2)

    @contextmanager
    def unchanged(self, rows: Indices) -> Iterator[None]:
        """Read the rows, which are sorted, in here."""
        before, within = rows.searchsorted(self._spans).T
        files = {self._files[place] for place in np.flatnonzero(within > before)}
        _check(files)
        try:
            yield
        finally:
            _check(files)


def _check(files: set[FileVersion]) -> None:
    for file in files:
        with file:
            os.close(os.open(file.path, os.O_RDONLY))  # If this fails, so may HDF5's attempt have.


def _rows_of(space: Any, axis: int, length: int) -> tuple[int, int]:
    with suppress(ValueError, RuntimeError, TypeError, IndexError):  # It is empty, or has no end.
        first, last = space.get_select_bounds()
        return min(first[axis], length), min(last[axis] + 1, length)
    return 0, length


def files_behind(group: Any, name: str, seen: set[tuple[str, ...]]) -> Iterator[Path]:
    """The other files on the way to `name`, and those with its data. Some may be missing."""
    library, node, home = h5py(), group, h5py().h5f.get_name(group.id)
    for step in filter(None, name.split("/")):
        if not isinstance(node, library.Group):
            return
        if isinstance(link := node.get(step, getlink=True), library.ExternalLink):
            check_named_file(node, link.filename)
            yield from _found(node, link.filename, "HDF5_EXT_PREFIX")
        if (node := node.get(step)) is None:
            return
    if (own := library.h5f.get_name(node.id)) != home:
        yield Path(os.fsdecode(own))
    if isinstance(node, library.Dataset):
        yield from _external_files(node)
        for source in node.virtual_sources() if node.is_virtual else ():
            yield from _source_files(node, source.file_name, source.dset_name, seen)


def _external_files(dataset: Any) -> list[Path]:
    prefix = Path(os.fsdecode(dataset.id.get_access_plist().get_efile_prefix()) if dataset.external else "")
    return [prefix / name for name, _, _ in dataset.external or () if (prefix / name).exists()]


def _source_files(dataset: Any, file: str, name: str, seen: set[tuple[str, ...]]) -> Iterator[Path]:
    if (source := (os.path.realpath(dataset.file.filename), file, name)) in seen:
        return
    seen.add(source)
    if file == ".":
        yield from files_behind(dataset.file, name, seen)
        return
    check_named_file(dataset, file)
    for path in _found(dataset, file, "HDF5_VDS_PREFIX"):
        yield path
        if path.exists():
            with File.of(path).opened() as root:
                yield from list(files_behind(root, name, seen))


def _found(node: Any, name: str, variable: str) -> list[Path]:
    """Where HDF5 finds a file, or else where it belongs. A name with `%b` stands for any number."""
    path, folder = Path(name.replace("%%", "%")), Path(node.file.filename).parent
    prefixes = os.environ.get(variable, "").replace("${ORIGIN}", str(folder)).split(":")
    short = path.name if path.is_absolute() else path
    places = [path] * path.is_absolute() + [
        Path(x) / short for x in (*filter(None, prefixes), str(folder), "")
    ]
    for place in places:
        if "%b" in name:
            if matches := glob.glob(glob.escape(str(place)).replace("%b", "[0-9]*")):  # noqa: PTH207
                return list(map(Path, matches))
        elif place.exists():
            return [place]
    return [] if "%b" in name else [folder / short]
