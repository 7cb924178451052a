"""What travels between a loader's stages."""

from dataclasses import dataclass, field
from enum import Enum

from ..pipeline._cargo import Cargo, size_of
from ._columns import Columns, Indices


class Form(Enum):
    """What one of a reader's samples is. A batch has the same form."""

    MAPPING = "mapping"
    TUPLE = "tuple"
    #: One array or other object, held in the field `samples`.
    LONE = "lone"
    #: Whatever `__getitem__` returned, held in the field `samples` and not yet taken apart into fields.
    WHOLE = "whole"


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
    form: Form = Form.MAPPING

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
        )

    def split(self) -> list["Parcel"]:
        """One parcel per batch."""
        count = len(self.global_sizes)
        return [self] if count == 1 else [self.part(batch, batch + 1) for batch in range(count)]

    def measure(self) -> tuple[int, int]:
        return len(self.indices), size_of(self.columns)

    def describe(self) -> str:
        shown = ", ".join(map(str, self.indices[:8].tolist())) + (", …" if len(self.indices) > 8 else "")
        last = self.step + len(self.global_sizes) - 1
        steps = f"step {last}" if last == self.step else f"steps {self.step} to {last}"
        return f"epoch {self.epoch}, {steps} (samples {shown})"
