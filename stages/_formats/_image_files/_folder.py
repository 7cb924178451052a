"""A folder of images, or of one folder for each class."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import TypeAlias

import numpy as np

from ..._data._images import SUFFIXES
from ..._data._named import Fields
from ..._data._reader import listed, quoted
from ._reader import ImageReader, Listing, Paths, Sources, listing_of, starts_as_image

_log = logging.getLogger("headrace.stages")

#: Such as `val`, `train2017`, `seg_test` and `training_set`.
_SPLIT = re.compile(
    r"(?:.*[-_ ])?(?:(?P<train>train(?:ing)?)|val(?:id(?:ation)?)?|test(?:ing)?|dev|eval)"
    r"[-_ ]?(?:\d*|set|data|images)",
    re.IGNORECASE,
)
_OTHER_IMAGES = {".heic", ".heif", ".avif", ".jxl", ".jp2", ".ppm", ".pgm", ".pbm", ".tga", ".exr", ".dcm"}
_UNLABELLED = "For all its images without labels, pass fields={'samples': 'samples'}."
Entry: TypeAlias = os.DirEntry[str]

#: What operating systems and file servers leave behind, besides names that start with a dot.
_STRAYS = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found", "__pycache__"}
#: When only asking whether a folder has images, this many files with other names are opened.
_MOST_OPENED = 100


def is_image_folder(path: Path, head: bytes) -> bool:
    return not head and _has_images(path)


def open_image_folder(
    path: Path, fields: Fields | None, *, classes: Sequence[str] | None = None
) -> ImageReader:
    """Each folder in `path` is a class, and owns the images at any depth below it."""
    labelled = not isinstance(fields, Mapping) or any(name != "samples" for name in fields.values())
    listing = listing_of(_list_folder, path.absolute(), labelled, tuple(classes or ()))
    return ImageReader(path, listing, fields)


def _list_folder(sources: Sources, root: Path, labelled: bool, given: tuple[str, ...]) -> Listing:
    images = _Images(root)
    sources.note(root)
    inside = _by_name(root)
    folders = [entry for entry in inside if labelled and entry.is_dir()]
    if not {entry.name for entry in folders} <= set(given):
        _refuse_splits(root, [entry.name for entry in folders])
    walk = partial(_files_under, ordered=True, sources=sources)
    above = (os.path.realpath(root),)
    counts = {each.name: images.add(walk(each.path, above=above)) for each in folders}
    names = [name for name, count in counts.items() if count]
    if not names:
        images.add(walk(root))
        return Listing(images.finished())
    if len(names) == 1 and not given:
        _refuse_wrapper(root / names[0])
    _check_loose(root, [e for e in inside if not e.is_dir() and _is_image_file(e)], len(images.paths))
    if empty := [name for name, count in counts.items() if not count]:
        _log.warning(
            "%s: the folders %s hold no images, so they are not classes", quoted(root), listed(empty)
        )
    classes = names if given else _classes_of_training(root, names, sources)
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.repeat(np.array([numbers[name] for name in names], np.int64), [counts[n] for n in names])
    return Listing(images.finished(), labels, classes)


class _Images:
    """Gathers the images among some files, and counts the rest."""

    def __init__(self, root: Path) -> None:
        self.paths = Paths(root)
        self._prefix = len(str(root / "x")) - 1
        self._others: Counter[str] = Counter()

    def add(self, files: Iterable[Entry]) -> int:
        before = len(self.paths)
        for entry in files:
            if _is_image_file(entry):
                self.paths.append(entry.path[self._prefix :])
            else:
                self._others[Path(entry.name).suffix.lower()] += 1
        return len(self.paths) - before

    def finished(self) -> Paths:
        root, others = quoted(self.paths.root), self._others.total()
        if not self.paths:
            raise ValueError(f"the folder {root} holds no images, so it has no samples. Check the path.")
        if others:
            # A README is no news. Photographs in another format are, and so is a folder of other data.
            odd = others > len(self.paths) or not _OTHER_IMAGES.isdisjoint(self._others)
            _log.log(
                logging.WARNING if odd else logging.INFO,
                f"%s: found {len(self.paths):,} images, and left out {others:,} files that are not JPEG, "
                "PNG, WebP, BMP, TIFF or GIF (ending in %s)",
                root,
                listed(suffix for suffix, _ in self._others.most_common()),
            )
        return self.paths


def _refuse_splits(root: Path, names: list[str]) -> None:
    splits = [name for name in names if _SPLIT.fullmatch(name)]
    # Among many classes, `train` is a vehicle.
    if len(splits) > 1 and 3 * len(splits) >= len(names):
        first = next(filter(_is_training, splits), splits[0])
        raise ValueError(
            f"{quoted(root)} holds {listed(splits)}, which look like parts of a data set and would be taken "
            f"for its classes. Open one part, such as {quoted(root / first)}. If they are classes, list all "
            f"the folders in classes=. {_UNLABELLED}"
        )


def _refuse_wrapper(only: Path) -> None:
    inside = _by_name(only)
    if sum(entry.is_dir() for entry in inside) > 1 and not any(
        e.is_file() and _is_image_file(e) for e in inside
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


def _is_training(name: str) -> bool:
    return bool((match := _SPLIT.fullmatch(name)) and match["train"])


def _classes_of_training(root: Path, names: list[str], sources: Sources) -> list[str]:
    """A `test` folder keeps the numbering of the `train` folder beside it. Its own classes come after."""
    if not _SPLIT.fullmatch(root.name) or _is_training(root.name):
        return names
    try:
        sources.note(root.parent)
        beside = [entry for entry in _by_name(root.parent) if _is_training(entry.name) and entry.is_dir()]
        if len(beside) != 1:
            return names
        sources.note(beside[0].path)
        folders = _by_name(beside[0].path)
        theirs = [entry.name for entry in folders if entry.is_dir() and _has_images(entry.path, sources)]
    except PermissionError:
        return names
    own = sorted(set(names) - set(theirs))
    related = len(own) < len(names)
    if own and theirs:
        _log.warning(
            "%s has the classes %s, which %s lacks. %s",
            quoted(root),
            listed(own),
            quoted(Path(beside[0])),
            "They are numbered after its classes." if related else "The two are numbered separately.",
        )
    return theirs + own if related else names


def _entries(folder: str | Path) -> Iterator[Entry]:
    """What is in a folder and is neither hidden nor a stray, in no set order."""
    with os.scandir(folder) as found:
        yield from (each for each in found if each.name[0] != "." and each.name.lower() not in _STRAYS)


def _by_name(folder: str | Path) -> list[Entry]:
    return sorted(_entries(folder), key=attrgetter("name"))


def _files_under(
    folder: str | Path, *, ordered: bool, above: tuple[str, ...] = (), sources: Sources | None = None
) -> Iterator[Entry]:
    """The files at any depth. Links are followed, unless they lead back to a folder on the way here."""
    real = os.path.realpath(folder)
    if any(Path(each).is_relative_to(real) for each in above):
        return
    if sources is not None:
        sources.note(folder)
    for entry in _by_name(folder) if ordered else _entries(folder):
        if entry.is_dir():
            yield from _files_under(entry.path, ordered=ordered, above=(*above, real), sources=sources)
        else:
            yield entry


def _is_image_file(entry: Entry) -> bool:
    """A file named as an image is one, unopened: if it is broken, reading it must say so."""
    if entry.name.lower().endswith(SUFFIXES):
        return entry.is_symlink() or entry.is_file()
    return entry.is_file() and starts_as_image(Path(entry))


def _has_images(folder: str | Path, sources: Sources | None = None) -> bool:
    return any(
        _is_image_file(entry)
        for count, entry in enumerate(_files_under(folder, ordered=False, sources=sources))
        if count < _MOST_OPENED or entry.name.lower().endswith(SUFFIXES)
    )
