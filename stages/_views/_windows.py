"""Rows at fixed offsets from each row, for time series."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .._data._columns import Array, Column, Indices, stack, take
from .._data._encoded import Encoded, Undecodable, is_encoded
from .._data._parcel import Form
from .._data._reader import Reader, chunks_of
from .._data._rows import Rows
from ._view import View, as_reader, fields_of


class Windows(View):
    def __init__(self, reader: Any, offsets: Mapping[str, Indices], field: str | None) -> None:
        self.parts, self._offsets, self._field = [reader], offsets, field
        #: Every offset in use. 0 is among them, so each window's own row exists.
        self._used = np.unique(np.concatenate([[0], *offsets.values()]))
        span = int(self._used[-1] - self._used[0]) + 1
        if span > len(reader):
            raise ValueError(
                f"a window from offset {self._used[0]} to {self._used[-1]} spans {span:,} rows, and the data "
                f"has {len(reader):,}, so there is none. Use smaller offsets or a longer series."
            )
        self._length, self.overlap = len(reader) - span + 1, span - 1
        if (fields := fields_of(reader)) is not None:
            self.fields = described = {}
            self.packed = packed = {}
            for name, (source, steps) in self._layout(fields).items():
                lead = () if steps is None else (len(steps),)
                described[name] = replace(fields[source], shape=(*lead, *fields[source].shape))
                if source in reader.packed:
                    packed[name] = reader.packed[source]
        if (chunks := chunks_of(reader)) is not None:
            self.chunks = chunks[chunks < self._length]

    def __len__(self) -> int:
        return self._length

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
        return np.unique((indices - self._used[0])[:, None] + self._used)

    def route(self, indices: Indices) -> list[tuple[Any, Indices]]:
        return [(self.parts[0], self._needed(indices))]

    def join(self, indices: Indices, answers: list[Rows]) -> Rows:
        (columns, form), needed, own = answers[0].stacked(), self._needed(indices), indices - self._used[0]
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


def windows(reader: Any, offsets: Mapping[str, Sequence[int]], *, field: str | None = None) -> Reader:
    """A reader whose samples hold the rows at `offsets` from each row, along a new first axis.

    `{"samples": [-1, 0], "responses": [1]}` gives two steps in and the next one out. Rows come from `field`;
    by default from the reader's field of the same name, or else from `samples`. Windows that would pass an
    end are left out. The reader's other fields keep the value of the window's own row.
    """
    reader = as_reader(reader)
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
    return Windows(reader, {name: steps.astype(np.int64) for name, steps in arrays.items()}, field)
