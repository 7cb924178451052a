"""The warning that an epoch will take many passes over the data, with what `ByChunk` would trade for one."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from ...store._internal import size_text
from .._data._columns import Indices
from .._data._reader import Reader, chunks_of
from .._orders import ByChunk, bind_order
from .._views._view import plan_reads
from ._lookahead import Wanted
from ._schedule import Schedule

_log = logging.getLogger("headrace.loader")

_MANY_PASSES = 3
#: The stretches that are in use hold memory too.
_SLACK = 1.2
#: Mixing is the mean over so many batches, spread over an epoch.
_BATCHES = 4


def warn_of_passes(reader: Any, schedule: Schedule, seed: int, first: list[Wanted], steps: int) -> None:
    """`first` are the stretches that memory holds at once, which cover `steps`."""
    caches = {cache for wanted in first for cache in wanted}
    decoded = total = 0.0
    for cache in caches:
        units = [np.unique(cache.ownership.unit_of(wanted[cache])) for wanted in first if cache in wanted]
        touched = int(cache.ownership.sizes_of(np.unique(np.concatenate(units))).sum())
        share = cache.source.whole_chunks * (1 - cache.household.disk_share(cache.tenant))
        decoded += touched * cache.gathered_bytes * share
        total += cache.ownership.length * cache.gathered_bytes
    if (passes := -(-schedule.steps * _SLACK // steps) * decoded / max(total, 1)) < _MANY_PASSES:
        return
    _log.warning(
        "%s has %s, too much for the store's memory and disk, so each epoch takes about %.0f passes over it. "
        "More memory, more ranks or DataStore(spill=FOLDER) would keep this order with fewer.%s",
        next(iter(caches)).source.name + " with the rest" * (len(caches) > 1),
        size_text(int(total)),
        passes,
        _by_chunk(reader, schedule, seed, steps, passes),
    )


def _by_chunk(reader: Any, schedule: Schedule, seed: int, steps: int, passes: float) -> str:
    if (chunks := chunks_of(reader)) is None or schedule.order.name != "shuffled":
        return ""
    window = max(1, len(chunks) * steps // schedule.steps * 2 // 3)
    other = bind_order(ByChunk(window), reader, schedule.batch_size, seed, shuffle=True)
    size = min(schedule.batch_size, other.size)
    starts = np.linspace(0, other.size - size, _BATCHES, dtype=np.int64)
    batches = [
        [order.at(0, start + np.arange(size)) for start in starts] for order in (other, schedule.order)
    ]

    def compared(what: str, of: Callable[[Indices], Any]) -> str:
        then, now = (np.mean([len(np.unique(of(batch))) for batch in each]) for each in batches)
        return f"{then:.0f} {what} in place of {now:.0f}"

    mixing = compared("chunks", lambda indices: chunks.searchsorted(indices, side="right"))
    with suppress(Exception):  # there are no such labels, or the read stage will say what is wrong with them
        mixing += ", and " + compared("distinct labels", lambda indices: _labels(reader, indices))
    return (
        f" order=ByChunk({window}) takes one pass, about {1 / passes:.0%} of the reading time, but mixes "
        f"less: a batch would have {mixing}."
    )


def _labels(reader: Any, indices: Indices) -> Indices:
    """Their class numbers, in any order, where those can be read without the samples."""
    found = []
    for leaf, wanted in plan_reads(reader, indices).reads:
        field = leaf.fields.get("labels") if isinstance(leaf, Reader) else None
        if field and not field.shape and field.dtype.kind in "biu" and (labels := leaf.only(["labels"])):
            found.append(labels.read_stored(wanted)["labels"])
    return np.concatenate(found)
