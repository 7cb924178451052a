"""A run of tokens, cut into rows."""

import numpy as np

from ..._data._columns import Array, Columns, Indices
from ..._data._narrow import WIDE, widened
from ..._data._reader import Field, Reader
from ..._data._rows import Rows
from ..._views._view import View
from ._runs import Joined


class _Narrow(Reader):
    """Each row's tokens and the next one, in the stored type: a store keeps far fewer bytes of these."""

    def __init__(self, run: Joined, length: int, positions: bool) -> None:
        self.source, self._run, self._length = run.source, run, length
        self.fields = fields = {"tokens": Field((length + 1,), run.dtype)}
        if positions:
            fields["positions"] = Field((length,), np.min_scalar_type(length))
        # The page cache already keeps what is not compressed.
        self.on_storage = self.whole_chunks = run.compressed
        if run.compressed:
            firsts = np.unique(-(-run.bounds // length))
            self.chunks = firsts[firsts < len(self)]

    def __len__(self) -> int:
        return (self._run.size - 1) // self._length

    def read_stored(self, indices: Indices) -> Columns:
        if not len(indices):
            return {name: column[:0] for name, column in self.read_stored(np.zeros(1, np.int64)).items()}
        starts, sizes = indices * self._length, np.full(len(indices), self._length)
        columns: Columns = {"tokens": self._run.read(starts, sizes + 1).reshape(len(indices), -1)}
        if "positions" in self.fields:
            columns["positions"] = self._positions(self._run.beginnings(starts, sizes), len(indices))
        return columns

    def _positions(self, beginnings: Indices, rows: int) -> Array:
        length, dtype = self._length, self.fields["positions"].dtype
        zeros = np.sort(np.concatenate([beginnings, np.arange(rows + 1) * length]))
        since = (zeros[:-1] % length).astype(dtype).repeat(np.diff(zeros)).reshape(rows, length)
        positions: Array = np.subtract(np.arange(length, dtype=dtype), since, out=since)
        return positions

    def locate(self, index: int) -> str:
        first = index * self._length
        owner = int(self._run.bounds.searchsorted(first, side="right")) - 1
        return f"from token {first - self._run.bounds[owner]:,} of {self._run.runs[owner].source}"


class TokenRows(View):
    def __init__(self, run: Joined, length: int, positions: bool) -> None:
        self._narrow = narrow = _Narrow(run, length, positions)
        self.parts, self.source, self.chunks = [narrow], narrow.source, narrow.chunks
        self.fields = dict.fromkeys(["samples", "labels", *["positions"] * positions], Field((length,), WIDE))

    def __len__(self) -> int:
        return len(self._narrow)

    def route(self, indices: Indices) -> list[tuple[_Narrow, Indices]]:
        return [(self._narrow, indices)]

    def join(self, indices: Indices, answers: list[Rows]) -> Rows:
        return Rows(widened(answers[0].columns), self.form)

    def narrowed(self) -> Reader:
        return self._narrow
