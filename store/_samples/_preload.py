"""Reading everything before the first batch. All ranks do this together."""

import logging
import sys
import time
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

import numpy as np
import trio

from ...pipeline._internal import Bar, background, gather
from ._cache import Cache
from ._records import Indices

_log = logging.getLogger("headrace.store")

_BLOCK_BYTES = 4 * 2**20
_BLOCK_SAMPLES = 4096
#: The most that is being read at once, unless one sample is larger.
_BYTES_UNDER_WAY = 256 * 2**20


def preload(cache: Cache, wanted: Iterable[Indices], tolerated: Callable[[Exception], bool]) -> None:
    """Shelve the samples that a loader can ask for. `wanted` gives their indices, a block at a time.

    A sample whose error is `tolerated` stays off the shelves.
    """
    group, started = cache.group, time.monotonic()
    own, copied = _shares(cache, wanted)
    shown = group.rank == 0 and sys.stderr is not None and sys.stderr.isatty()
    with Bar(desc="preloading", total=len(own) + len(copied), unit="sample", disable=not shown) as bar:
        background.run(_in_blocks, cache, own, partial(_around_faults, cache.load, tolerated), bar.update)
        group.meetings.meet("preloading", None)
        if cache.shelves.per_host:
            copy = partial(_around_faults, partial(_copy, cache), tolerated)
            background.run(_in_blocks, cache, copied, copy, bar.update)
            # The meeting also orders the writes to shared memory before the reads of the host's other ranks.
            for layouts in group.meetings.meet("copying samples to each host", dict(cache.source.layouts)):
                cache.source.layouts.update(layouts)
    if group.rank == 0:
        _log.info("Preloaded %s in %.1f s.", cache.source.name, time.monotonic() - started)


def _shares(cache: Cache, wanted: Iterable[Indices]) -> tuple[Indices, Indices]:
    """The samples that this rank reads, and those that it copies to its host from their owners elsewhere."""
    group, host = cache.group, cache.group.host
    copiers = np.full(group.size, -1)
    if cache.shelves.per_host:
        elsewhere = np.setdiff1d(np.arange(group.size), host.meet("finding the host's ranks", group.rank))
        copiers[elsewhere] = np.arange(len(elsewhere)) % host.size
    own, copied = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for indices in wanted:
        owners = cache.ownership.owner_of(indices)
        own.append(indices[owners == group.rank])
        copied.append(indices[copiers[owners] == host.rank])
    return np.unique(np.concatenate(own)), np.unique(np.concatenate(copied))


async def _around_faults(
    load: Callable[[Indices], Awaitable[None]], tolerated: Callable[[Exception], bool], indices: Indices
) -> None:
    try:
        await load(indices)
    except Exception as error:
        if not tolerated(error):
            raise
        for half in np.array_split(indices, 2) if len(indices) > 1 else ():
            await _around_faults(load, tolerated, half)


async def _copy(cache: Cache, indices: Indices) -> None:
    indices = cache.filling.missing(indices)
    for records in await cache.fetch_others(indices):
        await cache.shelves.keep(indices[records.rows], records)


async def _in_blocks(
    cache: Cache, indices: Indices, load: Callable[[Indices], Awaitable[None]], show: Callable[[int], object]
) -> None:
    """Blocks start at one sample, since a sample may be huge, and grow to a few megabytes."""
    taken, size = 0, 1
    before = sum(cache.shelves.used)

    def added() -> int:
        return sum(cache.shelves.used) - before

    async def work(enough: Callable[[], object] = lambda: False) -> None:
        nonlocal taken, size
        while taken < len(indices) and not cache.shelves.full and not enough():
            block = indices[taken : taken + size]
            taken += len(block)
            await trio.lowlevel.checkpoint()  # samples that are held already need no wait
            await load(block)
            show(len(block))
            size = max(1, min(2 * size, _BLOCK_BYTES * taken // max(1, added()), _BLOCK_SAMPLES))

    async with cache.source.held_open():
        await work(enough=added)
        # The first read has shown what one takes: a sample, or a whole chunk.
        await gather([work] * max(1, min(cache.source.calls + 1, _BYTES_UNDER_WAY // max(1, added()))))
