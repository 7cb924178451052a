"""What a loop over a loader gets."""

from collections import OrderedDict, UserDict
from dataclasses import dataclass
from typing import Any

import torch

from ...pipeline._internal import Cargo
from ._arithmetic import Owed
from ._columns import Indices
from ._parcel import Form, Parcel, describe_batches, tuple_fields
from ._tensors import map_tensors
from ._unreadable import Skipped


class Batch:
    """One rank's share of a global batch: a dict if the samples are mappings or lone arrays, else a tuple.

    Either kind can be indexed by a field's name.
    """

    #: The samples' indices in the reader that the loader was given.
    indices: Indices
    epoch: int
    #: The batch's number within its epoch, from 0.
    step: int
    #: The samples in the batch over all ranks, without any that were skipped.
    global_size: int
    #: What to multiply a mean loss by so that gradients averaged over the ranks are the global batch's.
    loss_scale: float


class MappingBatch(Batch, dict[str, Any]):
    pass


class ListBatch(Batch, list[Any]):
    """A list from a `collate_fn`."""


class TupleBatch(Batch, tuple[Any, ...]):
    _names: tuple[str, ...] = ("samples", "labels")

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return tuple.__getitem__(self, key)
        if key not in self._names:
            raise KeyError(key)
        return tuple.__getitem__(self, self._names.index(key))


def fields_by_name(batch: TupleBatch) -> dict[str, Any]:
    return dict(zip(batch._names, batch, strict=False))


_LABELLED: dict[type, Any] = {dict: MappingBatch, list: ListBatch, tuple: TupleBatch}


@dataclass(slots=True)
class Delivery(Cargo):
    """A batch with its place in the order, which not everything that a `collate_fn` returns can carry."""

    batch: Any
    indices: Indices
    epoch: int
    step: int
    global_size: int
    form: Form
    #: The samples that were left out of it, on any rank.
    skipped: list[Skipped]
    #: For a stream, every rank's place after it.
    bookmarks: list[Any]
    owed: Owed
    nbytes: int = 0
    #: Whether it ends its epoch.
    last: bool = False
    #: The device that all its tensors were sent to, if any, and for a GPU the transfer's `Arrival`.
    device: torch.device | None = None
    arrival: Any = None

    @classmethod
    def of(cls, parcel: Parcel, batch: Any) -> "Delivery":
        """The delivery of a parcel that holds one batch."""
        indices = parcel.indices[:0] if parcel.stand_ins[0] else parcel.indices
        size = parcel.global_sizes[0] - len(parcel.skipped)
        place = (indices, parcel.epoch, parcel.step, size)
        return cls(batch, *place, parcel.form, parcel.skipped, parcel.bookmarks, parcel.owed)

    @property
    def size(self) -> int:
        """The samples on this rank."""
        return len(self.indices)

    def measure(self) -> tuple[int, int]:
        return len(self.indices), self.nbytes

    def describe(self) -> str:
        return describe_batches(self.epoch, self.step, 1, self.indices)

    def as_batch(self, values: dict[str, Any], ranks: int) -> Batch:
        batch: Batch
        if self.form is Form.TUPLE:
            # The reader's places come first and in order, however a transform has rebuilt the dict.
            places = [name for name in tuple_fields(len(values) + 2) if name in values]
            names = tuple(dict.fromkeys([*places, *values]))
            batch = tupled = TupleBatch(values[name] for name in names)
            tupled._names = names
        else:
            batch = MappingBatch(values)
        vars(batch).update(self._attributes(ranks))
        return batch

    def labelled(self, collated: Any, ranks: int) -> Any:
        """What a `collate_fn` made, with those of a batch's attributes that it can take and does not have."""
        kind = _LABELLED.get(type(collated))
        batch = collated if kind is None else kind(collated)
        # An object that is all fields, such as a namespace passed on with **vars(batch), is left alone.
        if kind is not None or isinstance(batch, torch.Tensor | UserDict | OrderedDict):
            vars(batch).update(
                {k: v for k, v in self._attributes(ranks).items() if not hasattr(type(batch), k)}
            )
        return batch

    def move_to(self, device: torch.device | None) -> None:
        """Move a finished batch, which keeps its attributes. None is the host."""
        moved = map_tensors(lambda tensor: tensor.to(device or "cpu"), self.batch)
        if isinstance(moved, Batch | torch.Tensor):
            vars(moved).update(vars(self.batch))
        self.batch, self.device, self.arrival = moved, device, None

    def _attributes(self, ranks: int) -> dict[str, Any]:
        return {
            "indices": self.indices.copy(),
            "epoch": self.epoch,
            "step": self.step,
            "global_size": self.global_size,
            "loss_scale": self.size * ranks / max(1, self.global_size),
        }
