"""From a sample list's lines to a reader."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ....store._internal import once_per_job, usable_memory
from ..._data._columns import Columns, Indices
from ..._data._images import image_kind
from ..._data._named import Fields, wanted_names
from ..._data._reader import Field, Reader, listed, quoted
from ..._data._series import Series
from .._files import head_of
from .._hdf5 import is_hdf5, open_groups, open_hdf5, top_groups
from .._image_files._reader import ImageReader, Listing, Paths
from .._many import Wrapper, join_files
from .._numpy import is_npy, open_npy
from ._text import Kind, Line, SampleList, is_number, list_for, parse_labels, parse_list

#: What a sample's row, its label and the check for repeats take while a list is opened.
_BYTES_PER_SAMPLE = 64


def open_sample_list(
    path: Path, fields: Fields | None, *, trainer: int | None = None, max_files: int | None = None
) -> Reader:
    path = list_for(path, trainer)
    source = quoted(path)
    if fields is not None:
        wanted_names(fields)
    loaded = once_per_job(_load, path.absolute(), path.stat().st_mtime_ns, max_files)
    if isinstance(loaded, Listing):
        return ImageReader(path, loaded, fields)
    folder, lines = _base_folder(path, loaded), loaded.lines
    labels = None
    # The label file supplies `labels`, unless `fields` takes them from an array.
    if loaded.label_file is not None and (fields is None or fields.get("labels", "labels") == "labels"):
        labels = _Labels(path, folder, loaded.label_file)
        fields = {field: names for field, names in (fields or {}).items() if field != "labels"} or None
    excess = _excess(source, sum(line.included for line in lines))
    opened = [(folder / x.file, _open_line(folder, x, loaded.kind, fields, labels, excess)) for x in lines]
    files = [(file, reader) for file, reader in opened if reader is not None]
    if not files:
        raise ValueError(f"{source} includes no samples, so there is nothing to read. Add some.")
    return join_files([file for file, _ in files], [reader for _, reader in files])


def _excess(source: str, samples: int) -> ValueError | None:
    """Raised once a line is known to fit its file, since a wrong count is the likelier fault."""
    if samples <= (most := usable_memory() // _BYTES_PER_SAMPLE):
        return None
    return ValueError(
        f"{source} includes {samples:,} samples, and this machine's memory can list {most:,}. Open its "
        "files themselves, which needs no list of their samples."
    )


def _load(path: Path, version: int, most: int | None) -> SampleList | Listing:
    """`version` keeps a list that was written again from getting the old answer."""
    parsed = parse_list(path)
    if not parsed.texts:
        raise ValueError(f"{quoted(path)} lists no files, so there is nothing to read. Add some.")
    if parsed.lines:
        return SampleList(parsed.kind, parsed.folder, parsed.label_file, [], parsed.lines[:most])
    folder, names = _base_folder(path, parsed), [text for _, text in parsed.texts[:most]]
    first = next((folder / name for name in names if (folder / name).is_file()), None)
    if first is None:
        raise FileNotFoundError(
            f"none of the files in {quoted(path)} exists, starting with {quoted(folder / names[0])}. "
            "Correct its base folder."
        )
    if not image_kind(head := head_of(first)) and (is_npy(first, head) or is_hdf5(first, head)):
        raise ValueError(
            f"{quoted(path)} is a SINGLE-SAMPLE list, whose files are images, but {quoted(first)} holds "
            "arrays. List its rows or groups in a MULTI-SAMPLE list."
        )
    labels = _Labels(path, folder, parsed.label_file or "").of([name] for name in names)
    paths = Paths(folder, names)
    return Listing(paths, labels, absent=paths.not_in_root())


def _found(what: str, path: Path, name: str, folders: Sequence[Path]) -> Path:
    places = list(dict.fromkeys(folder / name for folder in folders))
    for place in places:
        if os.path.exists(place):  # noqa: PTH110 (Path.exists raises for a name that is too long)
            return place
    raise FileNotFoundError(
        f"the {what} {name!r:.200} of {quoted(path)} does not exist (tried {listed(map(str, places))}). "
        "Correct that line."
    )


def _base_folder(path: Path, parsed: SampleList) -> Path:
    return _found("base folder", path, parsed.folder, [path.absolute().parent, Path.cwd()])


class _Labels:
    def __init__(self, path: Path, folder: Path, name: str) -> None:
        self._path = _found("label file", path, name, [path.absolute().parent, folder, Path.cwd()])
        self._numbers: Mapping[str, int] = parse_labels(self._path)

    def of(self, samples: Iterable[Sequence[str]]) -> Indices:
        """The labels of samples, each given by the names that it may go by, the most exact first."""
        return np.fromiter(map(self._label, samples), np.int64)

    def _label(self, names: Sequence[str]) -> int:
        for name in names:
            if name in self._numbers:
                return self._numbers[name]
        raise ValueError(
            f"{quoted(self._path)} has no line for {' or '.join(map(repr, names))}, so that sample has no "
            "label. Add a line with its name and label."
        )


def _open_line(
    folder: Path,
    line: Line,
    kind: Kind,
    fields: Fields | None,
    labels: _Labels | None,
    excess: Exception | None,
) -> Reader | None:
    """The samples that one line includes, if any."""
    path = folder / line.file
    if not path.is_file():
        raise FileNotFoundError(
            f"{line.place} names {quoted(path)}, which is not a file. Correct the line, or the base folder."
        )
    if not line.included:
        return None
    head = head_of(path)
    if is_npy(path, head):
        reader = open_npy(path, fields)
    elif not is_hdf5(path, head):
        raise ValueError(
            f"{line.place} names {quoted(path)}, which is neither HDF5 nor .npy, so it has no samples to "
            "choose from. Images go in a SINGLE-SAMPLE list."
        )
    elif _names_groups(line, groups := top_groups(path)):
        names = _chosen_groups(line, kind, groups)
        reader = open_groups(path, names, fields)
        return _Chosen(reader, np.arange(len(names)), _labels_of(line, names, labels))
    else:
        reader = open_hdf5(path, fields, samples="rows")
    _check_total(line, len(reader), "rows")
    if excess is not None:
        raise excess
    rows = _chosen_rows(line, kind, len(reader))
    return _Chosen(reader, rows, _labels_of(line, map(str, rows), labels))


def _labels_of(line: Line, ids: Iterable[str], labels: _Labels | None) -> Indices | None:
    return None if labels is None else labels.of((f"{line.file}/{name}", name, line.file) for name in ids)


def _names_groups(line: Line, groups: Sequence[str]) -> bool:
    first = next(line.ids(), None)
    if first is None:
        return len(groups) == line.included or sum(map(_is_numbered, groups)) > 1
    return first in groups or not is_number(first)


def _is_numbered(name: str) -> bool:
    return any(map(str.isdigit, name))


def _chosen_groups(line: Line, kind: Kind, groups: Sequence[str]) -> list[str]:
    _check_total(line, len(groups), "groups")
    ids = list(line.ids())
    if unknown := set(ids) - set(groups):
        raise ValueError(
            f"{line.place} names {listed(sorted(unknown))}, but {line.file!r} has no such top-level group. "
            f"It has {listed(groups)}. Correct the line."
        )
    _check_distinct(line, ids)
    named = set(ids)
    return [name for name in groups if name not in named] if kind.drops else ids


def _chosen_rows(line: Line, kind: Kind, length: int) -> Indices:
    parts = []
    for item in line.written:
        if not isinstance(item, str):
            # Its ends are ids of their own, so a span that is too long is refused at the next one.
            parts.append(np.arange(item.numbers.start, min(item.numbers.stop, length)))
        elif is_number(item) and int(item) < length:
            parts.append(np.array([int(item)]))
        else:
            raise ValueError(
                f"{line.place} has the id {item!r:.80}, but the rows of {line.file!r} go from 0 to "
                f"{length - 1:,}. Correct the line."
            )
    rows: Indices = np.concatenate([np.empty(0, np.int64), *parts])
    if len(np.unique(rows)) < len(rows):
        _check_distinct(line, map(str, rows))
    return np.delete(np.arange(length), rows) if kind.drops else rows


def _check_total(line: Line, held: int, unit: str) -> None:
    if line.included > held or (line.excluded is not None and line.included + line.excluded != held):
        excluded = "" if line.excluded is None else f" and excludes {line.excluded:,}"
        raise ValueError(
            f"{line.place} includes {line.included:,} samples{excluded}, but {line.file!r} has {held:,} "
            f"{unit}. The list may be for another version of the file; write it again."
        )


def _check_distinct(line: Line, ids: Iterable[str]) -> None:
    if twice := [name for name, count in Counter(ids).items() if count > 1]:
        raise ValueError(f"{line.place} names {listed(twice)} more than once. Name each sample once.")


class _Chosen(Wrapper):
    """The given rows of one file's reader, with the labels that the list gives them."""

    def __init__(self, reader: Reader, rows: Indices, labels: Indices | None) -> None:
        super().__init__(reader)
        self._rows, self._labels = rows, labels
        if labels is not None:
            self.fields = {**reader.fields, "labels": Field((), labels.dtype)}
        if reader.chunks is not None:
            self.chunks = np.flatnonzero(np.diff(reader.chunks.searchsorted(rows, "right"), prepend=0))

    def __len__(self) -> int:
        return len(self._rows)

    def read_stored(self, indices: Indices) -> Columns:
        columns = self._reader.read_stored(self._rows[indices])
        return columns if self._labels is None else columns | {"labels": self._labels[indices]}

    def series(self) -> Series:
        return self._reader.series().at(self._rows)

    def locate(self, index: int) -> str | None:
        return self._reader.locate(int(self._rows[index]))
