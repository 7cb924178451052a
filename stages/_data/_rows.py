"""What a reader returned, in one shape whichever method it has."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset, StackDataset, Subset

from ...pipeline._internal import is_async
from ._columns import Array, Column, Columns, Indices, join, snapshot, stack, take
from ._images import pictures_to_arrays
from ._parcel import Form, Mould, tuple_fields
from ._reader import Reader
from ._returned import Returned, checked_samples
from ._structures import attributes_of, first_views, is_views, rebuilt, role_of, roles_in, transposed


class Rows(NamedTuple):
    columns: Columns
    form: Form | Mould

    def by_field(self) -> "Rows":
        """Whole samples taken apart into a list per field."""
        if self.form is not Form.WHOLE:
            return self
        samples: Any = self.columns["samples"]
        first, example = samples[0], None
        form, names = _layout(first)
        if form is Form.LONE:
            if not roles_in(samples).isdisjoint(("mapping", "tuple", "dataclass")):
                raise _unlike(samples)
            return Rows({"samples": checked_samples(samples)}, Mould(form, {}))
        if (parts := transposed(samples)) is None:
            raise _unlike(samples)
        if type(first) not in (dict, tuple):
            example = rebuilt(first, dict.fromkeys(parts))
        columns: Columns = {}
        views: dict[str, int | None] = {}
        for name, part in zip(names, parts.values(), strict=True):
            columns[name] = part
            if row := first_views(part):  # PIL images become arrays with three axes
                views[name] = getattr(row[0], "ndim", 3) if roles_in(row) == {"array"} else None
        return Rows(columns, Mould(form, views, example, tuple(names)))

    def stacked(self) -> "Rows":
        """Whole samples as `read` would have given them: an array per field, where the rows allow that."""
        if self.form is not Form.WHOLE:
            return self
        columns, form = self.by_field()
        assert isinstance(form, Mould)
        return Rows({name: x if name in form.views else stack_rows(x) for name, x in columns.items()}, form)


def stack_rows(column: Column) -> Column:
    """`stack`, for rows that may be PIL images."""
    stacked = stack(column)
    return pictures_to_arrays(column) if stacked is column else stacked


def whole_samples(samples: list[Any]) -> Rows:
    return Rows({"samples": samples}, Form.WHOLE)


def interleave(answers: Sequence[Rows], keys: Indices) -> Rows:
    """One row per key, from answers that each hold the rows of one key, in rising order of keys."""
    if len(answers) == 1:
        return answers[0]
    rows = np.argsort(np.argsort(keys, kind="stable"))
    columns = {
        name: take(join([each.columns[name] for each in answers]), rows) for name in answers[0].columns
    }
    return Rows(columns, answers[0].form)


def _layout(sample: Any) -> tuple[Form, list[str]]:
    kind: type = type(sample)
    if kind is tuple:
        return Form.TUPLE, tuple_fields(len(sample))
    role = role_of(kind)
    if role in ("mapping", "dataclass"):
        return Form.MAPPING, list(sample if role == "mapping" else attributes_of(sample))
    if role != "tuple" and not is_views(sample):
        return Form.LONE, ["samples"]
    places, own = tuple_fields(len(sample)), getattr(kind, "_fields", ())
    # A named tuple's fields go by their places, as any tuple's, unless it means others by those names.
    clash = any(name in places and name != place for name, place in zip(own, places, strict=False))
    return Form.TUPLE, list(own) if clash else places


def _unlike(samples: list[Any]) -> ValueError:
    form, names = _layout(first := checked_samples(samples)[0])
    other = next((x for kind, x in map(_layout, samples) if (kind, {*x}) != (form, {*names})), None)
    found = f"one sample has the fields {names} and another {other}"
    if other is None:
        odd = next(sample for sample in samples if type(sample) is not type(first))
        found = f"one sample is a {type(first).__name__} and another a {type(odd).__name__}"
    return ValueError(
        f"{found}, so they cannot share a batch. "
        "Return the same fields for every sample, or pass a collate_fn."
    )


def has_read(reader: object) -> bool:
    """Whether it gives columns, by `read(indices)`."""
    kind: type = type(reader)
    return _has_batch_method(kind)


def reads_batches(reader: object) -> bool:
    """Whether one call gives many samples: `read_batch` makes it."""
    return has_read(reader) or _has_getitems(reader)


def _has_getitems(dataset: Any) -> bool:
    # Asked of the class: a wrapper's `__getattr__` would offer that of the dataset in it, and be bypassed.
    method = getattr(type(dataset), "__getitems__", None)
    if method is None or is_async(method) or is_async(getattr(dataset, "__getitem__", method)):
        return False
    # These have it in any case. Sample by sample, draws do not depend on the rank's share.
    if method is Subset.__getitems__:
        return _has_getitems(dataset.dataset)
    if method is StackDataset.__getitems__:
        parts = dataset.datasets
        return any(map(_has_getitems, parts.values() if isinstance(parts, dict) else parts))
    return callable(dataset.__getitems__)


def is_dataset(reader: Any) -> bool:
    """Whether it is the user's own, and is read as torch reads a map-style dataset."""
    return not (isinstance(reader, Reader) or has_read(reader))


def is_read_by_batch(reader: object) -> bool:
    """A user's method may pad to the longest row of its call, so its calls must not depend on the parcels."""
    return reads_batches(reader) and not isinstance(reader, Reader)


def needs_entering(reader: object) -> bool:
    """Whether a loader enters and leaves it.

    A dataset whose `__enter__` only returns it has nothing to open, and its `__exit__` would destroy it.
    """
    if not isinstance(reader, AbstractContextManager):
        return False
    code = getattr(type(reader).__enter__, "__code__", None)
    opens = code is not None and code.co_code != (lambda self: self).__code__.co_code
    return opens or callable(getattr(type(reader), "read", None))


def reads_async(reader: Any) -> bool:
    if has_read(reader):
        return is_async(reader.read)
    return not _has_getitems(reader) and is_async(reader.__getitem__)


def gives_plain_rows(reader: object) -> bool:
    """Whether its rows need neither stacking nor decoding."""
    return has_read(reader) and not (isinstance(reader, Reader) and reader.encodes)


@lru_cache(maxsize=256)
def _has_batch_method(kind: type) -> bool:
    if not callable(read := getattr(kind, "read", None)):
        return False
    # An existing torch dataset may well have a `read` of its own, which takes a path.
    if issubclass(kind, Dataset) and kind.__getitem__ is not Dataset.__getitem__:
        return "indices" in inspect.signature(read).parameters
    return True


def read_batch(reader: Any, indices: Indices) -> Rows:
    """The rows from a reader whose `read` or `__getitems__` is a plain method."""
    if isinstance(reader, Reader):
        return Rows(reader.read_stored(indices), reader.form)
    if not has_read(reader):
        result = reader.__getitems__(indices.tolist())
        if type(result) is list and len(result) == len(indices):
            return whole_samples(result.copy())  # it may fill the same list again
        return whole_samples(Returned(result, len(indices), type(reader).__name__))
    return checked_rows(reader, reader.read(indices.copy()), len(indices))


def read_sample(reader: Any, index: int) -> Any:
    """One sample from a reader whose `__getitem__` is a plain method."""
    sample = reader[index]
    if inspect.iscoroutine(sample):
        sample.close()
        raise TypeError(
            f"{type(reader).__name__}.__getitem__ returned a coroutine, which nothing would await. Make it "
            "an async def, or wrap the async reader with headrace.stages.subset or concat."
        )
    return sample


def checked_rows(reader: object, result: object, count: int) -> Rows:
    """A copy of what a user's `read` returned, since that may be its own data or a buffer that it reuses."""
    method = f"{type(reader).__name__}.read"
    if not isinstance(result, Mapping) or not result:
        raise TypeError(
            f"{method} returned {type(result).__name__}; it must return a dict that maps each field's name "
            "to an array or a list, with one row per index"
        )
    columns = {}
    for name, values in result.items():
        column = _as_column(values)
        if column is None or len(column) != count:
            found = f"a single {type(values).__name__}" if column is None else f"{len(column)} rows"
            raise ValueError(
                f"{method} returned {found} for the field {name!r} when given {count} indices; "
                "it must return one row per index"
            )
        columns[name] = column
    return Rows(columns, Form.MAPPING)


def _as_column(values: Any) -> Column | None:
    if isinstance(values, list | tuple):
        return list(values)
    if not getattr(values, "ndim", 0):
        return None
    column = snapshot(values if isinstance(values, torch.Tensor) else np.asarray(values))
    if isinstance(column, torch.Tensor):
        return list(column)
    array: Array = column
    return array.tolist() if array.dtype.kind in "OSUT" else array
