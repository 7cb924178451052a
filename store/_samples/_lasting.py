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
        self._source, self._folder, self._logs = source, folder, Logs(folder, source)
        self._busy, self._freed = np.zeros(source.length, bool), trio.Event()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._source, name)

    async def read(self, indices: Indices) -> Records:
        """Passes overlap, and the later must find what the earlier is fetching."""
        while self._busy[indices].any() and not self._folder.is_full:
            await self._freed.wait()
        self._busy[indices] = True
        try:
            return await self._read(indices)
        finally:
            self._busy[indices] = False
            self._freed.set()
            self._freed = trio.Event()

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
