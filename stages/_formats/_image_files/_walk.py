"""Finding the files that are samples in a tree of folders."""

import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import TypeAlias

from ..._data._images import SUFFIXES
from ..._data._reader import listed, quoted
from ._arrays import ARRAY_SUFFIXES
from ._reader import Paths, Sources, starts_as_image

_log = logging.getLogger("headrace.stages")

#: The words for the parts of a data set.
PART = r"(?i:(?P<train>train(?:ing|val)?)|val(?:id(?:ation)?)?|test(?:ing)?|dev|eval|h[eo]ld[-_]?out)"
#: Such as `val`, `train2017`, `seg_test` and `training_set`.
SPLIT = re.compile(rf"(?:.*[-_ ])?{PART}[-_ ]?(?:\d*|set|data|images)", re.IGNORECASE)
_OTHER_IMAGES = {".heic", ".heif", ".avif", ".jxl", ".jp2", ".ppm", ".pgm", ".pbm", ".tga", ".exr", ".dcm"}
Entry: TypeAlias = os.DirEntry[str]

#: What operating systems and file servers leave behind, besides names that start with a dot.
_STRAYS = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found", "__pycache__"}
#: When only asking whether a folder has images, this many files with other names are opened.
_MOST_OPENED = 100
#: Images may have a few arrays each beside them, and a set of arrays may have a few previews.
_MOST_ARRAYS_AN_IMAGE = 3


class Found:
    """Gathers the images and the array files among some files, and counts the rest."""

    def __init__(self, root: Path) -> None:
        self._images, self._arrays = Paths(root), Paths(root)
        self._prefix = len(str(root / "x")) - 1
        self._others: Counter[str] = Counter()
        #: The numbers of images and of arrays after each `add`.
        self._ends = [(0, 0)]

    def add(self, files: Iterable[Entry]) -> None:
        for entry in files:
            if is_array_file(entry):
                self._arrays.append(entry.path[self._prefix :])
            elif is_image_file(entry):
                self._images.append(entry.path[self._prefix :])
            else:
                self._others[Path(entry.name).suffix.lower()] += 1
        self._ends.append((len(self._images), len(self._arrays)))

    @property
    def are_arrays(self) -> bool:
        return len(self._arrays) > _MOST_ARRAYS_AN_IMAGE * len(self._images)

    def counts(self) -> list[int]:
        """The samples that each `add` brought."""
        return [after[self.are_arrays] - before[self.are_arrays] for before, after in pairwise(self._ends)]

    def finished(self) -> Paths:
        paths, rest = (self._arrays, self._images) if self.are_arrays else (self._images, self._arrays)
        others = self._others + Counter(Path(name).suffix.lower() for name in rest.relative())
        if not paths:
            raise ValueError(
                f"the folder {quoted(paths.root)} holds no images, so it has no samples. Check the path."
            )
        if others:
            # A README is no news. Photographs in another format are, and so is a folder of other data.
            odd = others.total() > len(paths) or not _OTHER_IMAGES.isdisjoint(others)
            _log.log(
                logging.WARNING if odd else logging.INFO,
                f"%s: found {len(paths):,} %s, and left out {others.total():,} files that are not %s "
                "(ending in %s)",
                quoted(paths.root),
                "array files" if self.are_arrays else "images",
                ".npy, .npz or NIfTI" if self.are_arrays else "JPEG, PNG, WebP, BMP, TIFF or GIF",
                listed(suffix for suffix, _ in others.most_common()),
            )
        return paths


def files_in(root: Path, sources: Sources) -> Paths:
    """The samples at any depth."""
    found = Found(root)
    found.add(files_under(root, ordered=True, sources=sources))
    return found.finished()


def entries(folder: str | Path) -> Iterator[Entry]:
    """What is in a folder and is neither hidden nor a stray, in no set order."""
    with os.scandir(folder) as found:
        yield from (each for each in found if each.name[0] != "." and each.name.lower() not in _STRAYS)


def by_name(folder: str | Path) -> list[Entry]:
    return sorted(entries(folder), key=attrgetter("name"))


def files_under(
    folder: str | Path, *, ordered: bool, above: tuple[str, ...] = (), sources: Sources | None = None
) -> Iterator[Entry]:
    """The files at any depth. Links are followed, unless they lead back to a folder on the way here."""
    real = os.path.realpath(folder)
    if any(Path(each).is_relative_to(real) for each in above):
        return
    if sources is not None:
        sources.note(folder)
    for entry in by_name(folder) if ordered else entries(folder):
        if entry.is_dir():
            yield from files_under(entry.path, ordered=ordered, above=(*above, real), sources=sources)
        else:
            yield entry


def is_image_file(entry: Entry) -> bool:
    """A file named as an image is one, unopened: if it is broken, reading it must say so."""
    if entry.name.lower().endswith(SUFFIXES):
        return entry.is_symlink() or entry.is_file()
    return entry.is_file() and starts_as_image(Path(entry))


def is_array_file(entry: Entry) -> bool:
    return entry.name.lower().endswith(ARRAY_SUFFIXES) and (entry.is_symlink() or entry.is_file())


def has_samples(folder: str | Path, *, arrays: bool = True) -> bool:
    return any(
        arrays if is_array_file(entry) else is_image_file(entry)
        for count, entry in enumerate(files_under(folder, ordered=False))
        if count < _MOST_OPENED or entry.name.lower().endswith(SUFFIXES + ARRAY_SUFFIXES)
    )
