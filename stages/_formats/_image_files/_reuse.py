"""One listing for all the readers of a folder or list, such as one for each choice of fields."""

import os
import time
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path

from ....store._internal import once_per_job
from ._reader import Listing

#: A time stamp this recent may not move at the next change: some file systems count in steps of 2 seconds.
_SETTLED_SECONDS = 2


class Sources:
    """The folders and files that a listing was made from, each noted before it was read."""

    def __init__(self) -> None:
        self._stamps: dict[str, tuple[int, ...]] = {}
        self._settled = True

    def note(self, path: str | Path) -> None:
        status = Path(path).stat()
        self._stamps.setdefault(os.fspath(path), _stamp(status))
        self._settled &= status.st_mtime < time.time() - _SETTLED_SECONDS

    def unchanged(self) -> bool:
        try:
            return self._settled and all(_stamp(Path(x).stat()) == was for x, was in self._stamps.items())
        except OSError:
            return False


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


_listings: weakref.WeakValueDictionary[Hashable, Listing] = weakref.WeakValueDictionary()
_sources: weakref.WeakKeyDictionary[Listing, Sources] = weakref.WeakKeyDictionary()


def listing_of(make: Callable[..., Listing], *arguments: Hashable) -> Listing:
    """`make(sources, *arguments)` on one rank, unless a reader there holds a listing that is still true."""
    return once_per_job(_kept_or_made, make, arguments)


def _kept_or_made(make: Callable[..., Listing], arguments: tuple[Hashable, ...]) -> Listing:
    listing = _listings.get((make, arguments))
    if listing is None or not _sources[listing].unchanged():
        sources = Sources()
        listing = make(sources, *arguments)
        _sources[listing] = sources
        _listings[make, arguments] = listing
    return listing
