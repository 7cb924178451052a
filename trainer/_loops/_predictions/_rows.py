"""From rows in the order they were computed to Zarr chunks in the reader's order.

Each rank appends its rows to files of its own. Then the ranks share out the chunks, and each fetches the rows
of one chunk at a time from everyone's files. So no file has two writers, and no rank holds all rows.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....stages._internal import Tiling
from ..._team._signals import Signals
from ..._team._team import Team
from ._destination import Destination
from ._stitching import Mosaic, is_tile

#: The array that tells which rows were written, if any were not.
MASK = "predicted"
_CHUNK_BYTES = 4 << 20


class Kind(NamedTuple):
    """What one row of an output is."""

    dtype: str
    shape: tuple[int, ...]


Kinds = dict[str, Kind]


class Rows:
    """One rank's rows on disk."""

    def __init__(self, folder: Path, rank: int) -> None:
        self.folder = folder
        self.kinds: Kinds = {}
        self.count = 0
        self._rank = rank
        self._files: list[Any] = []

    def append(self, indices: NDArray[np.int64], outputs: Mapping[str, NDArray[Any]]) -> None:
        kinds = {name: Kind(outputs[name].dtype.name, outputs[name].shape[1:]) for name in sorted(outputs)}
        if not self._files:
            self.kinds = kinds
            self._files = [
                _path(self.folder, self._rank, x).open("wb") for x in ("indices", *range(len(kinds)))
            ]
        _check_alike(self.kinds, kinds)
        arrays = [np.ascontiguousarray(indices, np.int64), *(outputs[name] for name in kinds)]
        for file, array in zip(self._files, arrays, strict=True):
            file.write(array.data)
            file.flush()
        self.count += len(indices)

    def close(self) -> None:
        for file in self._files:
            with suppress(OSError):  # it would only repeat a failure of `append`
                file.close()

    def write_index(self) -> None:
        """The samples in ascending order, above the place of each in the files."""
        if self.count:
            indices = np.fromfile(_path(self.folder, self._rank, "indices"), np.int64)
            places = indices.argsort()
            _path(self.folder, self._rank, "index").write_bytes(np.stack([indices[places], places]).data)


def write_group(
    rows: Rows, to: Destination, team: Team, size: int, step: int, signals: Signals, tiling: Tiling | None
) -> bool:
    """Write and publish the group, unless a signal comes first. All ranks call this together."""
    import zarr

    with to.writing():
        rows.write_index()
    everyones = team.meet("comparing their outputs", (rows.count, rows.kinds))
    counts = {rank: count for rank, (count, _) in enumerate(everyones) if count}
    if not counts:
        raise ValueError("Every sample was skipped, so there is nothing to write. Repair the data.")
    kinds, missing = everyones[min(counts)][1], size - sum(counts.values())
    for rank in counts:
        _check_alike(kinds, everyones[rank][1])
    arrays = kinds | ({MASK: Kind("bool", ())} if missing else {})
    mosaics = {
        name: Mosaic(tiling, size, kind.shape, _CHUNK_BYTES // np.dtype(kind.dtype).itemsize)
        for name, kind in kinds.items()
        if tiling is not None and is_tile(tiling, kind.shape)
    }

    def create() -> None:
        attributes = to.attributes(list(arrays), step=step, skipped=missing)
        with to.writing():
            group = zarr.create_group(to.draft, attributes=attributes)
            for name, kind in arrays.items():
                shape, chunks = (size, *kind.shape), (_chunk_rows(kind, size), *kind.shape)
                if name in mosaics:
                    shape, chunks = mosaics[name].shape, mosaics[name].chunks
                blank = _blank(kind)
                group.create_array(name, shape=shape, dtype=kind.dtype, chunks=chunks, fill_value=blank)

    team.by_leader("creating the predictions' arrays", create)
    for number, (name, kind) in enumerate(arrays.items()):
        # A chunk of nothing but fill values is written too, so that a missing file means damage.
        array = zarr.open_array(to.draft / name, mode="r+").with_config({"write_empty_chunks": True})
        length, mosaic = _chunk_rows(kind, size), mosaics.get(name)
        starts = range(0, size, length) if mosaic is None else range(mosaic.count)
        for start in starts[(team.ranks.rank + number) % team.ranks.size :: team.ranks.size]:
            if signals.received is not None:
                break
            if mosaic is not None:
                place, values = mosaic.chunk(
                    start, partial(_found, rows.folder, counts, number, kind), _blank(kind)
                )
                with to.writing():
                    array[place] = values
                continue
            chunk = np.full((min(length, size - start), *kind.shape), _blank(kind), kind.dtype)
            for rank, samples, places in _holders(rows.folder, counts, start, start + length):
                if name == MASK:
                    chunk[samples - start] = True
                else:
                    path, shape = _path(rows.folder, rank, number), (counts[rank], *kind.shape)
                    chunk[samples - start] = np.memmap(path, kind.dtype, "r", shape=shape)[places]
            with to.writing():
                array[start : start + len(chunk)] = chunk
    if team.confer([signals.received is not None], "writing predictions")[0]:
        return False
    to.publish()
    if missing:
        message = "%d skipped samples have blank rows in %s; see its array %r."
        team.log(logging.WARNING, message, missing, to.path, MASK)
    return True


def _holders(
    folder: Path, counts: Mapping[int, int], start: int, end: int
) -> Iterator[tuple[int, NDArray[np.int64], NDArray[np.int64]]]:
    """Each rank, its samples from `start` to `end`, and their places in its files."""
    for rank, count in counts.items():
        samples, places = np.memmap(_path(folder, rank, "index"), np.int64, "r", shape=(2, count))
        first, last = samples.searchsorted([start, end])
        if first < last:
            yield rank, samples[first:last], places[first:last]


def _found(
    folder: Path, counts: Mapping[int, int], number: int, kind: Kind, wanted: NDArray[np.int64]
) -> list[tuple[int, NDArray[Any]]]:
    """Those of the wanted samples that any rank has, in ascending order, with their rows on disk."""
    found: dict[int, NDArray[Any]] = {}
    for rank, samples, places in _holders(folder, counts, wanted[0], wanted[-1] + 1):
        values = np.memmap(_path(folder, rank, number), kind.dtype, "r", shape=(counts[rank], *kind.shape))
        at = samples.searchsorted(wanted).clip(max=len(samples) - 1)
        found |= {int(samples[x]): values[places[x]] for x in at[samples[at] == wanted]}
    return sorted(found.items())


def _check_alike(kinds: Kinds, others: Kinds) -> None:
    if kinds != others:
        name = min(name for name in kinds | others if kinds.get(name) != others.get(name))
        one, other = (f"{x[name].dtype} {x[name].shape}" if name in x else "absent" for x in (kinds, others))
        raise ValueError(
            f"The output {name!r} has rows that are {one} in one batch and {other} in another, so they do "
            "not fit one array. Return the same outputs for every batch, padded to one shape."
        )


def _path(folder: Path, rank: int, part: str | int) -> Path:
    return folder / f"{rank}.{part}"


def _chunk_rows(kind: Kind, size: int) -> int:
    return max(1, min(size, _CHUNK_BYTES // (np.dtype(kind.dtype).itemsize * math.prod(kind.shape))))


def _blank(kind: Kind) -> Any:
    return np.dtype(kind.dtype).type(math.nan if np.dtype(kind.dtype).kind in "fc" else 0)
