"""What a loop over a loader gets."""

from collections import OrderedDict, UserDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import new_class
from typing import Any

import torch

from ...pipeline._internal import Cargo
from ._arithmetic import Owed
from ._columns import Indices
from ._devices import on_device
from ._parcel import Form, Mould, Parcel, describe_batches, tuple_fields
from ._structures import LABELS, attributes_of, contents_of, from_contents
from ._tensors import batch_nested, map_tensors, to_tensors
from ._unreadable import Skipped


class Batch:
    """One rank's share of a global batch, with its samples' structure. Lone arrays give a dict.

    Every kind can be indexed by a field's name.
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


class _Places(Batch):
    _names: tuple[str, ...] = ("samples", "labels")

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            names = own if key in (own := getattr(self, "_fields", ())) else self._names
            if key not in names:
                raise KeyError(key)
            key = names.index(key)
        return super().__getitem__(key)  # type: ignore[misc]


class ListBatch(_Places, list[Any]):
    pass


class TupleBatch(_Places, tuple[Any, ...]):
    pass


def fields_by_name(batch: Any) -> dict[str, Any]:
    if isinstance(batch, _Places):
        named = (zip(names, batch, strict=False) for names in (batch._names, getattr(batch, "_fields", ())))  # type: ignore[call-overload]
        return {name: value for pairs in named for name, value in pairs}
    return dict(batch) if isinstance(batch, Mapping) else attributes_of(batch)


def _with_labels(value: Any, labels: dict[str, Any]) -> Any:
    """A named tuple, a dataclass or a mapping as a `Batch`. Its own attributes win over `labels`."""
    kind = type(value)
    own = {*getattr(value, "__dict__", ())} if kind.__dictoffset__ else set()
    if isinstance(value, Mapping) and hasattr(kind, "__getattr__"):
        own |= {*value}
    labels = {name: x for name, x in labels.items() if name not in own and not hasattr(kind, name)}
    items, state = (tuple(value), {}) if isinstance(value, tuple) else contents_of(value)
    return _new_batch(kind, tuple(labels), items, state | labels)


def _new_batch(kind: Any, labels: tuple[str, ...], items: Any, state: dict[str, Any]) -> Any:
    subclass = _batch_class(kind, labels)
    if not issubclass(kind, tuple):
        return from_contents(subclass, items, state)
    vars(batch := tuple.__new__(subclass, items)).update(state)
    return batch


@lru_cache(maxsize=256)
def _batch_class(kind: Any, labels: tuple[str, ...]) -> Any:
    """A subclass with room for the labels. They are slots where they can be, to stay out of `vars(batch)`."""

    def reduce(batch: Any, protocol: int) -> tuple[Any, ...]:
        contents = (tuple(batch), vars(batch)) if isinstance(batch, tuple) else contents_of(batch)
        return _new_batch, (kind, labels, *contents)

    def field(batch: Any, name: str) -> Any:
        return attributes_of(batch)[name]

    body = {LABELS: labels, "__module__": kind.__module__, "__qualname__": kind.__qualname__}
    body |= {"__reduce_ex__": reduce, "__copy__": None, "__deepcopy__": None}
    if issubclass(kind, tuple):
        return new_class(kind.__name__, (_Places, kind), exec_body=lambda space: space.update(body))
    body["__slots__"] = labels
    if not hasattr(kind, "__getitem__"):
        body |= {"__getitem__": field, "__iter__": getattr(kind, "__iter__", None)}
    return new_class(kind.__name__, (kind, Batch), exec_body=lambda space: space.update(body))


_LABELLED: dict[type, Any] = {dict: MappingBatch, list: ListBatch, tuple: TupleBatch}


@dataclass(slots=True)
class Delivery(Cargo):
    """A batch with its place in the order, which not everything that a `collate_fn` returns can carry."""

    batch: Any
    indices: Indices
    epoch: int
    step: int
    global_size: int
    form: Form | Mould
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
    #: The transfer stage's work, if that is left until the batch is handed over.
    finish: Callable[[list["Delivery"], None], object] | None = None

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

    def batch_nested(self) -> None:
        """Batch the fields whose rows are containers, which are slow to send from a worker one by one."""
        self.batch = {name: batch_nested(x, self.form.of(name)) for name, x in self.batch.items()}

    def make_tensors(self) -> None:
        columns = self.form.with_views_apart(self.batch) if isinstance(self.form, Mould) else self.batch
        self.batch = values = {name: to_tensors(x, self.form.of(name)) for name, x in columns.items()}
        for name in self._stacked_views(values):  # so that each view will be contiguous
            values[name] = values[name].transpose(0, 1).contiguous().transpose(0, 1)

    def _stacked_views(self, values: dict[str, Any]) -> list[str]:
        if not isinstance(form := self.form, Mould):
            return []
        return [name for name in form.views if form.has_stacked_views(name, values.get(name))]

    def as_batch(self, values: dict[str, Any], ranks: int) -> Any:
        form, labels = self.form, self._attributes(ranks)
        for name in self._stacked_views(values):
            values[name] = list(values[name].unbind(1))
        batch: Batch
        if isinstance(form, Mould) and (own := self._as_own_class(form, values, labels)) is not None:
            return own
        if form.base is Form.TUPLE:
            # The reader's places come first and in order, however a transform has rebuilt the dict.
            places = form.names if isinstance(form, Mould) else ()
            places = places or tuple(tuple_fields(len(values) + 2))
            names = tuple(dict.fromkeys([*(name for name in places if name in values), *values]))
            kind = ListBatch if isinstance(getattr(form, "example", None), list) else TupleBatch
            batch = tupled = kind([values[name] for name in names])
            tupled._names = names
        else:
            batch = MappingBatch(values)
        vars(batch).update(labels)
        return batch

    @staticmethod
    def _as_own_class(form: Mould, values: dict[str, Any], labels: dict[str, Any]) -> Any:
        if (own := form.cast(values)) is None or type(own) in _LABELLED:
            return None
        try:
            batch = _with_labels(own, labels)
        except TypeError:  # its class allows no subclass
            return None
        if isinstance(batch, _Places):
            batch._names = form.names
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
        moved = map_tensors(lambda tensor: on_device(tensor, device or torch.device("cpu")), self.batch)
        if isinstance(moved, _Places | torch.Tensor):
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
