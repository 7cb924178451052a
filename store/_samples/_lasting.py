"""A source that keeps what it has read in a folder, for later launches."""

import errno
import logging
import os
from pathlib import Path
from typing import Any, cast

import numpy as np
import trio

from ...pipeline._internal import byte_count
from ._cache_folder import CacheFolder
from ._logs import Logs
from ._ownership import grouped
from ._records import Indices, Records, Source, copy_soon

_log = logging.getLogger("headrace.store")


def checked_cache(folder: Any, size: Any) -> tuple[Path | None, int | None]:
    """`DataStore`'s `cache` and `cache_size`."""
    if folder is None and size is not None:
        raise ValueError(f"cache_size={size!r} limits a cache, and there is none. Pass cache=folder too.")
    if folder is not None and (not isinstance(folder, str | os.PathLike) or folder == ""):
        raise TypeError(f"cache must be a folder's path, or None, not {folder!r}")
    limit = None if size is None else byte_count("cache_size", size)
    return None if folder is None else Path(folder).expanduser().absolute(), limit


def lasting(source: Source, folder: Path, limit: int | None, key: str) -> Source:
    """`key` is 32 hexadecimal digits, which differ if any record of `source` may."""
    try:
        return cast(Source, _Lasting(source, CacheFolder(folder, limit, key)))
    except OSError as error:
        problem = f"cache={str(folder)!r} cannot keep samples: {error.strerror}."
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise type(error)(f"{problem} Choose a folder of your own, on a disk that has owners.") from None
        _log.warning("%s They are read from their source.", problem)
        return source


class _Lasting:
    def __init__(self, source: Source, folder: CacheFolder) -> None:
        chunks = source.chunks if source.whole_chunks else None
        self._source, self._folder = source, folder
        self._logs = Logs(folder, source.length, in_chunks=chunks is not None)
        #: Of the chunks that cost as much in part as whole.
        self._bounds = None if chunks is None else np.append(chunks, source.length)
        self._busy, self._freed = np.zeros(source.length, bool), trio.Event()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    async def read(self, indices: Indices) -> Records:
        """Passes overlap, and the later must find what the earlier is fetching."""
        bounds = self._bounds
        units = indices if bounds is None else bounds[bounds.searchsorted(indices, "right") - 1]
        while self._busy[units].any() and not self._folder.is_full:
            await self._freed.wait()
        self._busy[units] = True
        try:
            await self._fetch_whole(self._logs.missing(indices))
            return await self._read(indices)
        finally:
            self._busy[units] = False
            self._freed.set()
            self._freed = trio.Event()

    async def _fetch_whole(self, indices: Indices) -> None:
        """Keep the chunks of which only these samples are wanted now. A pass asks for the rest later."""
        if (bounds := self._bounds) is None:
            return
        ends, counts = np.unique(bounds.searchsorted(np.unique(indices), "right"), return_counts=True)
        ends = ends[counts < bounds[ends] - bounds[ends - 1]]
        firsts, sizes = bounds[ends - 1], bounds[ends] - bounds[ends - 1]
        try:
            for _, some in grouped(sizes.cumsum() // max(1, self._source.read_together)):
                if not self._folder.is_full:
                    whole = [np.arange(firsts[at], firsts[at] + sizes[at]) for at in some.tolist()]
                    await self._fetch(np.concatenate(whole))
        except Exception:  # The sample at fault may be one that nobody wants.
            self._bounds = None

    async def _read(self, indices: Indices) -> Records:
        found = await trio.to_thread.run_sync(self._logs.find, indices)
        if not len(found.rows):
            return await self._fetch(indices)
        self._source.layouts.update(self._logs.layouts)
        if len(rest := np.delete(np.arange(len(indices)), found.rows)):
            fresh = (await self._fetch(indices[rest])).at(rest)
            return await copy_soon(found.nbytes + fresh.nbytes, _together, found, fresh)
        return await copy_soon(found.nbytes, found.packed)

    async def _fetch(self, indices: Indices) -> Records:
        records = await self._source.read(indices)
        if len(indices) and not self._folder.is_full:
            await trio.to_thread.run_sync(self._logs.add, indices, records, dict(self._source.layouts))
        return records


def _together(first: Records, second: Records) -> Records:
    """One after another, in the order of their rows."""
    rows, lengths = np.append(first.rows, second.rows), np.append(first.lengths, second.lengths)
    starts = np.append(first.starts, second.starts + len(first.data))
    return Records(rows, np.append(first.data, second.data), starts, lengths).pick(rows.argsort()).packed()
