"""The row groups of one or more Parquet files, read a column at a time."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..._data._machine import raise_machine_fault
from ..._data._recent import recent
from .._files import as_damage
from .._versions import FileVersion

_PAGE_BYTES = 2**16
_FAULTS = (pa.ArrowException, OSError)


class Part:
    """One file. It holds no open handle, so there may be thousands, and it can be pickled."""

    def __init__(self, path: Path) -> None:
        self.file = FileVersion.of(path)
        self.source = self.file.source
        with as_damage(self.source, *_FAULTS), self.file, pq.ParquetFile(self.file.path) as file:
            self.metadata, self.schema = file.metadata, file.schema_arrow
        #: For each column or struct member, by its dotted name, the stored columns that make it up.
        self.places: dict[str, list[int]] = {}
        for place in range(self.metadata.num_columns):
            names = self.metadata.schema.column(place).path.split(".")
            for end in range(1, len(names) + 1):
                self.places.setdefault(".".join(names[:end]), []).append(place)

    def read(self, group: int, name: str, most: int | None = None) -> Any:
        """A top-level column of a row group, or its first `most` rows, as one Arrow array."""
        self.file.check_unchanged()
        try:
            with (
                self.file,
                pq.ParquetFile(
                    self.file.path,
                    metadata=self.metadata,
                    page_checksum_verification=True,
                    **({"buffer_size": _PAGE_BYTES, "pre_buffer": False} if most else {}),
                ) as file,
            ):
                if most:
                    return next(file.iter_batches(most, [group], [name], use_threads=False)).column(name)
                column = file.read_row_group(group, [name], use_threads=False).column(name)
        except _FAULTS as error:
            raise_machine_fault(error, self.source)
            raise ValueError(
                f"column {name!r} in row group {group} of {self.source} is damaged: {str(error)!r}. "
                "Copy or write the file again."
            ) from None
        # A row group of images can pass the 2 GiB that Arrow's plain binary type holds.
        if column.num_chunks > 1:
            column = column.cast(_large(column.type))
        return column.combine_chunks()


def _large(kind: Any) -> Any:
    if pa.types.is_struct(kind):
        return pa.struct([member.with_type(_large(member.type)) for member in kind])
    return {pa.binary(): pa.large_binary(), pa.string(): pa.large_string()}.get(kind, kind)


class RowGroups:
    """The row groups that hold rows, numbered through all parts."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._groups = [
            (part, group)
            for part in parts
            for group in range(part.metadata.num_row_groups)
            if part.metadata.row_group(group).num_rows
        ]
        sizes = [part.metadata.row_group(group).num_rows for part, group in self._groups]
        #: The first row of each group, and then the count of rows.
        self.starts = np.cumsum([0, *sizes], dtype=np.int64)
        # Arrow imports pandas for its first array. A child forked while a read did that would hang on it.
        pa.array(self.starts)

    def __len__(self) -> int:
        return len(self._groups)

    def source(self, number: int) -> str:
        return self._groups[number][0].source

    def read(self, number: int, path: tuple[str, ...], most: int | None = None, *, keep: bool = True) -> Any:
        """A column, or a member of a struct column. With `keep`, it may soon be wanted again."""
        part, group = self._groups[number]
        # Without a store, each shuffled batch needs most row groups again.
        read = partial(part.read, group, path[0], most)
        array = recent.get((part.file, group, path[0], most), read) if keep or len(path) > 1 else read()
        for member in path[1:]:
            array = array.flatten()[array.type.get_field_index(member)]
        return array

    def stored(self, number: int, path: tuple[str, ...]) -> list[Any]:
        """The footer's record of each stored column under `path`."""
        part, group = self._groups[number]
        record = part.metadata.row_group(group)
        return [record.column(place) for place in part.places.get(".".join(path), ())]
