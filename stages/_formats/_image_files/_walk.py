"""Which of a folder's files are images."""

import os
from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import TypeAlias

from ..._data._images import HEAD_BYTES, SUFFIXES, image_kind
from ._reuse import Sources

Entry: TypeAlias = os.DirEntry[str]

#: What operating systems and file servers leave behind, besides names that start with a dot.
_STRAYS = {"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found", "__pycache__"}
#: When only asking whether a folder has images, this many files with other names are opened.
_MOST_OPENED = 100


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


def starts_as_image(path: Path) -> bool:
    try:
        with path.open("rb", buffering=0) as file:
            return image_kind(file.read(HEAD_BYTES)) is not None
    except OSError:
        return False


def has_images(folder: str | Path, sources: Sources | None = None) -> bool:
    return any(
        is_image_file(entry)
        for count, entry in enumerate(files_under(folder, ordered=False, sources=sources))
        if count < _MOST_OPENED or entry.name.lower().endswith(SUFFIXES)
    )
