"""Rows at fixed offsets from each row, for time series."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...pipeline._internal import whole_number
from .._data._columns import Array, Column, Indices, stack, take
from .._data._encoded import Encoded, Undecodable, is_encoded
from .._data._parcel import Form
from .._data._reader import Reader, chunks_of
from .._data._rows import Rows
from .._data._series import Series
from ._view import View, as_reader, fields_of, is_tiled, series_of

_log = logging.getLogger("headrace.stages")


class Windows(View):
    def __init__(
        self, reader: Any, offsets: Mapping[str, Indices], field: str | None, stride: int, across: bool
    ) -> None:
        self.parts, self._offsets, self._field, self._stride = [reader], offsets, field, stride
        #: Every offset in use. 0 is among them, so each window's own row exists.
        self._used = np.unique(np.concatenate([[0], *offsets.values()]))
        span = int(self._used[-1] - self._used[0]) + 1
        #: Where each run of rows begins that a window may span, and how many windows come before it.
        self._runs = np.concatenate([[0], () if across else series_of(reader).breaks]).astype(np.int64)
        lengths = np.diff(self._runs, append=len(reader))
        self._before = np.cumsum(np.concatenate([[0], np.maximum(0, (lengths - span) // stride + 1)]))
        self._length, self.overlap = int(self._before[-1]), (span - 1) // stride
        spanned = f"a window from offset {self._used[0]} to {self._used[-1]} spans {span:,} rows"
        if span > len(reader):
            raise ValueError(
                f"{spanned}, and the data has {len(reader):,}, so there is none. Use smaller offsets or a "
                "longer series."
            )
        if not self._length:
            raise ValueError(
                f"{spanned}, and the data has at most {lengths.max():,} between two gaps in time, or in one "
                "of its files or parts that have no times, so there is none. Use smaller offsets, or pass "
                "across=True if the rows do follow each other."
            )
        if len(self._runs) > 1 and span > 1:
            self.earlier_reading = ("across=True gives the windows of version 0.1",)
            _log.info(
                "No window spans the %s gaps in time or ends of files, the first of which is before row %s.",
                f"{len(self._runs) - 1:,}",
                f"{self._runs[1]:,}",
            )
        self._describe(reader)
        if (chunks := chunks_of(reader)) is not None:
            self.chunks = self._first_from(chunks)

    def _describe(self, reader: Any) -> None:
        if (fields := fields_of(reader)) is not None:
            self.fields = described = {}
            self.packed = packed = {}
            for name, (source, steps) in self._layout(fields).items():
                lead = () if steps is None else (len(steps),)
                described[name] = replace(fields[source], shape=(*lead, *fields[source].shape))
                if source in reader.packed:
                    packed[name] = reader.packed[source]

    def __len__(self) -> int:
        return self._length

    def series(self) -> Series:
        rows = series_of(self.parts[0])
        breaks = self._first_from(rows.breaks)
        times = None if rows.times is None else rows.times[self._own(np.arange(len(self)))]
        return Series(breaks[breaks > 0], times, rows.scale)

    def _own(self, indices: Indices) -> Indices:
        """The row at each window's offset 0."""
        runs = self._before.searchsorted(indices, "right") - 1
        own: Indices = self._runs[runs] + (indices - self._before[runs]) * self._stride - self._used[0]
        return own

    def _first_from(self, rows: Indices) -> Indices:
        """The first window that begins at or after each of the rows, where there is one, and each once."""
        runs = self._runs.searchsorted(rows, "right") - 1
        firsts = self._before[runs] - (self._runs[runs] - rows) // self._stride
        found: Indices = np.unique(np.minimum(firsts, self._before[runs + 1]))
        return found[found < self._length]

    def _layout(self, available: Mapping[str, object]) -> dict[str, tuple[str, Indices | None]]:
        """Each field's source and offsets. Fields that feed no window pass as they are, with none."""
        layout: dict[str, tuple[str, Indices | None]] = {}
        for name, steps in self._offsets.items():
            source = self._field or (name if name in available else "samples")
            if source not in available:
                raise ValueError(
                    f"the window {name!r} takes its rows from the field {source!r}, but the reader has "
                    f"{list(available)}. Name one of those with field=."
                )
            layout[name] = (source, steps)
        used = {source for source, _ in layout.values()} | layout.keys()
        return layout | {name: (name, None) for name in available if name not in used}

    def _needed(self, indices: Indices) -> Indices:
        """Each row once, however many of the windows hold it."""
        return np.unique(self._own(indices)[:, None] + self._used)

    def route(self, indices: Indices) -> list[tuple[Any, Indices]]:
        return [(self.parts[0], self._needed(indices))]

    def join(self, indices: Indices, answers: list[Rows]) -> Rows:
        (columns, form), needed, own = answers[0].stacked(), self._needed(indices), self._own(indices)
        # A window is a list too, so a row's own views become an axis.
        columns = columns | {name: stack(columns[name]) for name in getattr(form, "views", ())}
        return Rows(
            {
                name: _rows_at(
                    columns[source], needed.searchsorted(own if steps is None else own[:, None] + steps)
                )
                for name, (source, steps) in self._layout(columns).items()
            },
            Form.MAPPING,
        )


class TiledWindows(Windows):
    """`windows` over `tiles`, which has `count` samples for each row. A window stays in one place."""

    def __init__(self, windows: Windows, tiles: Reader, count: int) -> None:
        self.parts, self._windows, self._count = [tiles], windows, count
        self._field, self._used, self._length = windows._field, windows._used * count, len(windows) * count
        self._offsets = {name: steps * count for name, steps in windows._offsets.items()}
        self._describe(tiles)

    def _own(self, indices: Indices) -> Indices:
        return self._windows._own(indices // self._count) * self._count + indices % self._count


class _EncodedWindow(Encoded):
    """Frames that are still the bytes of their files, for the transform stage to decode as one row."""

    def __init__(self, frames: list[Any]) -> None:
        super().__init__(b"", next(frame.place for frame in frames if isinstance(frame, Encoded)))
        self._frames = frames

    @property
    def nbytes(self) -> int:
        return sum(frame.nbytes for frame in self._frames)

    def decode(self) -> Array:
        try:
            frames = [frame.decode() if isinstance(frame, Encoded) else frame for frame in self._frames]
        except Undecodable as error:
            # The loader finds the sample by its row, and names the file by `place`.
            self.place = error.value.place
            raise Undecodable(self, error.reason) from None
        if len(shapes := {frame.shape for frame in frames}) > 1:
            raise ValueError(
                f"the window that begins with {self.place} has frames of the shapes {sorted(shapes)}, "
                "which do not stack; save all frames at one size"
            )
        return np.stack(frames)


def _rows_at(column: Column, rows: Indices) -> Column:
    if isinstance(column, list) and rows.ndim == 2:
        taken = [[column[row] for row in window] for window in rows.tolist()]
        return [_EncodedWindow(window) if is_encoded(window) else window for window in taken]
    return take(column, rows)


def _is_random(reader: Any) -> bool:
    return isinstance(reader, View) and (reader.random or any(map(_is_random, reader.parts)))


def windows(
    reader: Any,
    offsets: Mapping[str, Sequence[int]],
    *,
    field: str | None = None,
    stride: int = 1,
    across: bool = False,
) -> Reader:
    """A reader whose samples hold the rows at `offsets` from each row, along a new first axis.

    `{"samples": [-1, 0], "responses": [1]}` gives two steps in and the next one out. Rows come from `field`;
    by default from the reader's field of the same name, or else from `samples`. Windows that would pass an
    end are left out. The reader's other fields keep the value of the window's own row.

    No window spans a gap in time, nor the end of a file or part that has no times, unless `across` is set.
    One begins at every `stride`-th row, counted anew after each gap.
    """
    reader = as_reader(reader)
    if is_tiled(reader):
        raise ValueError(
            "this reader's samples are tiles, so neighbours in it are not neighbours in time. Take the "
            "windows first: patches(windows(reader, offsets), size) has the same place at consecutive times."
        )
    if _is_random(reader):
        raise ValueError(
            "this reader is a random choice of rows, so neighbours in it are not neighbours in time. "
            "Use split(..., shuffle=False), or take a subset of the windows."
        )
    if not isinstance(offsets, Mapping) or not offsets:
        raise TypeError(
            f"offsets must be a dict such as {{'samples': [-1, 0], 'responses': [1]}}, not {offsets!r}"
        )
    arrays = {name: np.array(steps) for name, steps in offsets.items()}
    for name, steps in arrays.items():
        if steps.ndim != 1 or steps.dtype.kind not in "iu" or not len(steps):
            raise TypeError(f"the offsets of {name!r} must be a list of whole numbers, not {offsets[name]!r}")
    arrays = {name: steps.astype(np.int64) for name, steps in arrays.items()}
    return Windows(reader, arrays, field, whole_number("stride", stride, 1), across)
