"""Some rows of a file, as a reader."""

import numpy as np

from ..._data._columns import Columns, Indices
from ..._data._reader import Field, Reader, name_of

_LABELS = Field((), np.dtype(np.int64))


class Chosen(Reader):
    """The given rows of one file's reader, with the labels that the list gives them."""

    def __init__(self, reader: Reader, rows: Indices, labels: Indices | None) -> None:
        self._reader, self._rows, self._labels = reader, rows, labels
        self.source, self.packed = name_of(reader), reader.packed
        self.fields = {**reader.fields, **({} if labels is None else {"labels": _LABELS})}
        self.whole_chunks, self.sample_bytes = reader.whole_chunks, reader.sample_bytes
        if reader.chunks is not None:
            self.chunks = np.flatnonzero(np.diff(reader.chunks.searchsorted(rows, "right"), prepend=0))

    def __len__(self) -> int:
        return len(self._rows)

    def read_stored(self, indices: Indices) -> Columns:
        columns = self._reader.read_stored(self._rows[indices])
        return columns if self._labels is None else columns | {"labels": self._labels[indices]}

    def locate(self, index: int) -> str | None:
        return self._reader.locate(int(self._rows[index]))
