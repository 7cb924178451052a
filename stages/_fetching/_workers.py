"""How much each of a loader's stages does at once: as the user says, or within what bounds it is tuned."""

import math
import os
import weakref
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from ...pipeline._internal import Bounds, Knob, Tuning, whole_number
from .._data._reader import Reader, chunks_of, name_of
from .._data._rows import reads_async, reads_batches
from ._fetcher import one_at_a_time

WorkersSetting: TypeAlias = int | Literal["auto"] | Mapping[str, int]

_MOST_THREADS, _MOST_TASKS = 512, 4096
#: A call to a reader with chunks may take far more memory than its samples do.
_MOST_CHUNKS = 32


class _ReaderKnob(Knob):
    #: Held so that its `id` is not used again.
    reader: Any


#: Loaders that read the same reader with the same setting share its calls, and what was learnt about them.
_knobs: weakref.WeakValueDictionary[tuple[int, int | None], _ReaderKnob] = weakref.WeakValueDictionary()


class Workers:
    """The meaning of a loader's `workers` argument."""

    def __init__(self, setting: WorkersSetting, cores: int) -> None:
        self._cores = cores
        self.inline = False
        self._given: dict[str, int] = {}
        if isinstance(setting, Mapping):
            if unknown := setting.keys() - {"read", "transform"}:
                raise ValueError(f"workers can be set for 'read' and 'transform', not for {min(unknown)!r}")
            self._given = {name: whole_number(f"workers[{name!r}]", n, 1) for name, n in setting.items()}
        elif setting != "auto":
            count = whole_number('workers, unless it is "auto" or a dict,', setting, 0)
            self.inline = count == 0
            # Hundreds of reads may wait at once, but transforms need cores.
            self._given = {"read": max(1, count), "transform": max(1, min(count, 4 * cores))}

    @property
    def automatic(self) -> bool:
        return "read" not in self._given

    @property
    def transform(self) -> int:
        """The transform's threads at the start."""
        return self._given.get("transform", min(self._cores, 16))

    @property
    def most_transforms(self) -> int:
        """Only a transform that mostly waits gets more threads than there are cores."""
        return self._given.get("transform", 4 * self._cores)

    def transform_tuning(self) -> Tuning:
        automatic = "transform" not in self._given
        bounds = Bounds(self.most_transforms, self._cores, computes=True) if automatic else None
        return Tuning([Knob("transform", self.transform, bounds)], automatic=automatic)

    def knob(self, leaf: Any) -> Knob:
        """The calls to one reader that may be under way at once."""
        key = (id(leaf), 1 if one_at_a_time(leaf) else self._given.get("read"))
        if (knob := _knobs.get(key)) is None:
            name = f"read {name_of(leaf)}"
            if key[1] is None:
                start = self.calls(leaf)
                bounds = Bounds(max(start, _most_calls(leaf)), self._cores, on_loop=reads_async(leaf))
                knob = _ReaderKnob(name, start, bounds)
            else:
                knob = _ReaderKnob(name, key[1], ceiling="not thread-safe" if one_at_a_time(leaf) else None)
            knob.reader = leaf
            _knobs[key] = knob
        return knob

    def fit_chunks(self, leaf: Any, sample_bytes: int, memory: int) -> None:
        """Keep tuning from having more of `leaf`'s chunks open than `memory` holds."""
        if (bounds := (knob := self.knob(leaf)).bounds) and (chunks := chunks_of(leaf)) is not None:
            fitting = memory // (sample_bytes * int(np.diff(chunks, append=len(leaf)).max()))
            if fitting < bounds.most:
                knob.bounds = bounds._replace(most=max(fitting, self.calls(leaf)), reason="memory")

    def calls(self, leaf: Any) -> int:
        """The calls to one reader at the start."""
        if "read" in self._given:
            return self._given["read"]
        if isinstance(leaf, Reader):
            return min(self._cores + 1, 8)
        if reads_async(leaf):
            return 16 if reads_batches(leaf) else 128
        return 8

    def parcels(self, leaf: Any, batch_size: int, batches: int, calls: int, *, stored: bool) -> int:
        """The parcels, of so many batches, that must be in the read stage to keep `calls` going."""
        if self.inline or (one_at_a_time(leaf) and not stored):
            return 1
        if not self.automatic and reads_batches(leaf):
            return self._given["read"]
        if not reads_batches(leaf):
            # Calls tend to end in waves, and the next wave must be at hand.
            needed = math.ceil(2 * calls / (batch_size * batches)) + 1
        else:
            needed = math.ceil(calls / (1 if stored or isinstance(leaf, Reader) else batches)) + 1
        # What a store holds is copied with no call to the reader, and that too gains from several cores.
        return max(needed, min(self._cores + 1, 8)) if stored else needed


def _most_calls(leaf: Any) -> int:
    if chunks_of(leaf) is not None:
        return _MOST_CHUNKS
    # Each call may hold a file or a socket open, and tuning must not make a reader run out of those.
    files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    most = _MOST_TASKS if reads_async(leaf) else _MOST_THREADS
    return min(most, files * 3 // 4) if files > 0 else most
