"""A folder of images, of one folder for each class, or of images and their masks."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ....store._internal import once_per_job
from ..._data._named import Fields, wanted_names
from ..._data._reader import listed, quoted
from ._arrays import NIFTI_SUFFIXES
from ._pairs import find_pair, list_pair, pairs_in, side_by_side
from ._reader import ImageReader, Listing, Sources, listing_of
from ._walk import (
    SPLIT,
    Entry,
    Found,
    by_name,
    entries,
    files_in,
    files_under,
    has_samples,
    is_array_file,
    is_image_file,
)

_log = logging.getLogger("headrace.stages")

_ONLY_SAMPLES = frozenset({"samples"})
_UNLABELLED = "For all its images without labels, pass fields={'samples': 'samples'}."


def is_image_folder(path: Path, head: bytes) -> bool:
    """NumPy's files need class folders: side by side, they are as likely to hold many samples each."""
    return not head and (
        has_samples(path, arrays=False)
        or any(
            has_samples(x.path) if x.is_dir() else x.name.lower().endswith(NIFTI_SUFFIXES)
            for x in entries(path)
        )
    )


def open_image_folder(
    path: Path, fields: Fields | None, *, classes: Sequence[str] | None = None
) -> ImageReader:
    """Each folder in `path` is a class, and owns the files at any depth below it, unless it has masks."""
    wanted = None if fields is None else frozenset(wanted_names(fields))
    if not classes and (pair := once_per_job(find_pair, path.absolute())):
        listing = listing_of(list_pair, pair, wanted)
    else:
        listing = listing_of(_list_folder, path.absolute(), wanted != _ONLY_SAMPLES, tuple(classes or ()))
    reader = ImageReader(path, listing, fields)
    if listing.targets:
        folders = once_per_job(class_folders, path.absolute(), False)
        option = f"classes={folders}" if folders else "fields={'samples': 'samples'}"
        reader.earlier_reading = (f"{option} reads images and masks unpaired, as version 0.1 did",)
    return reader


def _list_folder(sources: Sources, root: Path, labelled: bool, given: tuple[str, ...]) -> Listing:
    sources.note(root)
    inside = by_name(root)
    folders = [entry for entry in inside if labelled and entry.is_dir()]
    if not {entry.name for entry in folders} <= set(given):
        _refuse_splits(root, [entry.name for entry in folders])
        _refuse_masks_in_class(Path(folders[0]))
    found = Found(root)
    for each in folders:
        found.add(files_under(each.path, ordered=True, above=(os.path.realpath(root),), sources=sources))
    counts = dict(zip((entry.name for entry in folders), found.counts(), strict=True))
    names = [name for name, count in counts.items() if count]
    is_sample = is_array_file if found.are_arrays else is_image_file
    loose = [entry for entry in inside if not entry.is_dir()] if names else []
    # Images side by side may have folders of arrays, such as their features.
    if not names or (
        found.are_arrays and sum(map(is_image_file, loose)) * len(names) >= sum(counts.values())
    ):
        paths = files_in(root, sources)
        return (side_by_side(paths) if labelled else None) or Listing(paths)
    paths = found.finished()
    if not given and (pairs := side_by_side(paths)):
        return pairs
    if len(names) == 1 and not given:
        _refuse_wrapper(root / names[0])
    _check_loose(root, list(filter(is_sample, loose)), len(paths))
    if empty := [name for name, count in counts.items() if not count]:
        _log.warning(
            "%s: the folders %s hold no images, so they are not classes", quoted(root), listed(empty)
        )
    labels = np.repeat(np.arange(len(names), dtype=np.int64), [counts[name] for name in names])
    return Listing(paths, labels, names)


def _refuse_masks_in_class(folder: Path) -> None:
    if pairs := pairs_in(folder):
        raise ValueError(
            f"{quoted(folder)} holds both {pairs[0].images.name!r} and {pairs[0].targets[0].name!r}, so "
            f"masks would be taken for images of a class. For pairs, open {quoted(folder.parent / '*')}. "
            "To read every file as an image all the same, list the folders in classes=."
        )


def _refuse_splits(root: Path, names: list[str]) -> None:
    splits = [name for name in names if SPLIT.fullmatch(name)]
    # Among many classes, `train` is a vehicle.
    if len(splits) > 1 and 3 * len(splits) >= len(names):
        first = next((name for name in splits if "train" in name.lower()), splits[0])
        raise ValueError(
            f"{quoted(root)} holds {listed(splits)}, which look like parts of a data set and would be taken "
            f"for its classes. Open one part, such as {quoted(root / first)}. If they are classes, list all "
            f"the folders in classes=. {_UNLABELLED}"
        )


def _refuse_wrapper(only: Path) -> None:
    inside = by_name(only)
    if sum(entry.is_dir() for entry in inside) > 1 and not any(
        e.is_file() and (is_image_file(e) or is_array_file(e)) for e in inside
    ):
        raise ValueError(
            f"all the images are in folders inside {quoted(only)}, which would be their one class. Open that "
            f"folder instead, or confirm it with classes={[only.name]!r}. {_UNLABELLED}"
        )


def _check_loose(root: Path, loose: list[Entry], in_classes: int) -> None:
    if not loose:
        return
    found = f"{quoted(root)} has {len(loose):,} image(s) in no class folder, such as {loose[0].name!r}"
    if len(loose) >= in_classes:
        raise ValueError(f"{found}, and {in_classes:,} in folders. Move each into its class. {_UNLABELLED}")
    _log.warning("%s. They have no label, and are left out.", found)


def class_folders(root: Path, arrays: bool) -> list[str]:
    """The classes that `root` would have, without listing their files."""
    try:
        return [x.name for x in by_name(root) if x.is_dir() and has_samples(x.path, arrays=arrays)]
    except (PermissionError, NotADirectoryError):
        return []
