"""What travels between a loader's stages."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from ...pipeline._internal import Cargo, size_of
from ._arithmetic import Owed
from ._columns import Columns, Indices, join
from ._structures import rebuilt
from ._unreadable import Skipped


class Form(Enum):
    """What one of a reader's samples is. A batch has the same form."""

    MAPPING = "mapping"
    TUPLE = "tuple"
    #: One array or other object, held in the field `samples`.
    LONE = "lone"
    #: Whatever `__getitem__` returned, held in the field `samples` and not yet taken apart into fields.
    WHOLE = "whole"

    @property
    def base(self) -> "Form":
        return self

    def of(self, field: str) -> "Form":
        return self


class Mould(NamedTuple):
    """The form of whole samples that were taken apart. Their batch gets the structure that torch gives."""

    base: Form
    #: The fields whose rows are lists of views, each with a view's axes if that is an array. Transforms
    #: get such rows stacked where they can be, so only this tells them from rows that were one array.
    views: Mapping[str, int | None]
    #: A sample without its values, unless it is a plain dict or tuple, and the fields that it had.
    example: Any = None
    names: tuple[str, ...] = ()
    #: The fields that `merge` has added from readers of columns, whose lists and objects stay rows.
    merged: frozenset[str] = frozenset()

    def of(self, field: str) -> "Form | Mould":
        """What decides how that field's rows are batched."""
        return self.base if field in self.merged else self

    def cast(self, values: dict[str, Any]) -> Any:
        """`values` in the samples' own class. None if that is plain, or has no room for these fields."""
        if isinstance(self.example, Mapping):
            return rebuilt(self.example, values)
        if self.example is None or values.keys() != set(self.names):
            return None
        return rebuilt(self.example, {name: values[name] for name in self.names})

    def has_stacked_views(self, name: str, column: Any) -> bool:
        axes = self.views.get(name)
        return axes is not None and getattr(column, "ndim", None) == axes + 2

    def with_views_apart(self, columns: Columns) -> Columns:
        """`columns` with each ragged row a list of views again, if it was stacked."""
        apart: Columns = {
            name: [list(row) if getattr(row, "ndim", None) == axes + 1 else row for row in column]
            for name, axes in self.views.items()
            if axes is not None and type(column := columns.get(name)) is list
        }
        return columns | apart


def tuple_fields(length: int) -> list[str]:
    """The field names of a tuple's places."""
    return ["samples", "labels", *map(str, range(2, length))][:length]


@dataclass
class Parcel(Cargo):
    """This rank's rows of one or more consecutive batches of an epoch.

    A hop between stages costs as much as the work on a small batch, so small batches travel together and
    built-in transforms treat them as one. Their number depends on timing, and must change no value.
    """

    epoch: int
    #: The step of the first batch.
    step: int
    #: Batch k has the rows from `bounds[k]` up to `bounds[k + 1]`.
    bounds: list[int]
    #: Each batch's size over all ranks.
    global_sizes: list[int]
    #: For each batch, whether this rank has none of its samples. It then holds one row of another rank's,
    #: which goes through the transforms so that the empty batch gets its fields' shapes and types.
    stand_ins: list[bool]
    #: Each row's place in the epoch's order, which keys its randomness.
    positions: Indices
    #: Each row's index in the loader's reader.
    indices: Indices
    #: The arrays belong to the parcel, and may be changed in place. Arrays inside a list may not.
    columns: Columns = field(default_factory=dict)
    form: Form | Mould = Form.MAPPING
    #: The size of a full global batch. A row's place in that is its position, less `origin`, modulo this.
    batch_size: int = 1
    origin: int = 0
    #: The rows that have been left out of a parcel of one batch.
    skipped: list[Skipped] = field(default_factory=list)
    #: For a stream's batch, every rank's place after it.
    bookmarks: list[Any] = field(default_factory=list)
    #: For one transformed batch, the arithmetic that is left for the device.
    owed: Owed = field(default_factory=dict)
    #: If it was read batch by batch, as batches that may differ in shape are, these hold the columns.
    parts: list["Parcel"] = field(default_factory=list)
    #: Until it has been read, what keeps the rows that a store has gathered for it.
    ticket: Any = None

    def part(self, first: int, end: int) -> "Parcel":
        """The batches from `first` up to `end`. Its arrays are views of this parcel's."""
        rows = slice(self.bounds[first], self.bounds[end])
        return Parcel(
            self.epoch,
            self.step + first,
            [bound - rows.start for bound in self.bounds[first : end + 1]],
            self.global_sizes[first:end],
            self.stand_ins[first:end],
            self.positions[rows],
            self.indices[rows],
            {name: column[rows] for name, column in self.columns.items()},
            self.form,
            self.batch_size,
            self.origin,
        )

    def split(self) -> list["Parcel"]:
        """One parcel per batch."""
        count = len(self.global_sizes)
        return self.parts or ([self] if count == 1 else [self.part(k, k + 1) for k in range(count)])

    def to_read(self, *, by_batch: bool) -> list["Parcel"]:
        """The parcels whose columns a read fills: this one, or its `parts`."""
        if by_batch and len(self.global_sizes) > 1:
            self.parts = self.split()
        return self.parts or [self]

    def joined(self) -> list["Parcel"]:
        """Its rows as one parcel, unless it has parts whose fields are not arrays that agree."""
        kinds = {
            tuple((name, x.dtype, x.shape[1:]) if isinstance(x, np.ndarray) else None for name, x in columns)
            for columns in (part.columns.items() for part in self.parts)
        }
        if len(kinds) != 1 or None in kinds.pop():
            return self.parts or [self]
        first = self.parts[0]
        columns = {name: join([part.columns[name] for part in self.parts]) for name in first.columns}
        return [replace(self, columns=columns, form=first.form, parts=[])]

    def measure(self) -> tuple[int, int]:
        return len(self.indices), sum(size_of(part.columns) for part in self.parts or [self])

    def describe(self) -> str:
        return describe_batches(self.epoch, self.step, len(self.global_sizes), self.indices)


def describe_batches(epoch: int, step: int, count: int, indices: Indices) -> str:
    steps = f"steps {step} to {step + count - 1}" if count > 1 else f"step {step}"
    shown = ", ".join(map(str, indices[:8].tolist())) + (", …" if len(indices) > 8 else "")
    return f"epoch {epoch}, {steps} (samples {shown})"
