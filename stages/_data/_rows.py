"""What a reader returned, in one shape whichever method it has."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import Dataset

from ...pipeline._internal import is_async
from ._columns import Column, Columns, Indices, join, native, stack, take
from ._images import pictures_to_arrays
from ._parcel import Form, tuple_fields
from ._reader import Reader


class Rows(NamedTuple):
    columns: Columns
    form: Form

    def by_field(self) -> "Rows":
        """Whole samples taken apart into a list per field."""
        if self.form is not Form.WHOLE:
            return self
        samples = self.columns["samples"]
        form, names = _layout(samples[0])
        for sample in samples:
            if (other := _layout(sample)) != (form, names) and (other[0], {*other[1]}) != (form, {*names}):
                raise ValueError(
                    f"one sample has the fields {names} and another {other[1]}, so they cannot share a "
                    "batch. Return the same fields for every sample, or pass a collate_fn."
                )
        if form is Form.LONE:
            return Rows(self.columns, form)
        keys = names if form is Form.MAPPING else range(len(names))
        pairs = zip(names, keys, strict=True)
        return Rows({name: [sample[key] for sample in samples] for name, key in pairs}, form)

    def stacked(self) -> "Rows":
        """Whole samples as `read` would have given them: an array per field, where the rows allow that."""
        if self.form is not Form.WHOLE:
            return self
        columns, form = self.by_field()
        return Rows({name: stack(pictures_to_arrays(column)) for name, column in columns.items()}, form)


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


def _layout(sample: object) -> tuple[Form, list[str]]:
    if isinstance(sample, Mapping):
        return Form.MAPPING, list(sample)
    # `[image, label]` is meant as a tuple, but a list of numbers or words is one value.
    if isinstance(sample, tuple) or (isinstance(sample, list) and any(getattr(x, "ndim", 0) for x in sample)):
        return Form.TUPLE, tuple_fields(len(sample))
    return Form.LONE, ["samples"]


def reads_batches(reader: object) -> bool:
    kind: type = type(reader)
    return _has_batch_method(kind)


def is_dataset(reader: Any) -> bool:
    """Whether it is the user's own, and is read as torch reads a map-style dataset."""
    return not (isinstance(reader, Reader) or reads_batches(reader))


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
    return is_async(reader.read if reads_batches(reader) else reader.__getitem__)


def gives_plain_rows(reader: object) -> bool:
    """Whether its rows need neither stacking nor decoding."""
    return reads_batches(reader) and not (isinstance(reader, Reader) and reader.encodes)


@lru_cache(maxsize=256)
def _has_batch_method(kind: type) -> bool:
    if not callable(read := getattr(kind, "read", None)):
        return False
    # An existing torch dataset may well have a `read` of its own, which takes a path.
    if issubclass(kind, Dataset) and kind.__getitem__ is not Dataset.__getitem__:
        return "indices" in inspect.signature(read).parameters
    return True


def read_batch(reader: Any, indices: Indices) -> Rows:
    """The rows from a reader whose `read` is a plain method."""
    if isinstance(reader, Reader):
        return Rows(reader.read_stored(indices), reader.form)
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
    if isinstance(values, torch.Tensor):
        try:
            values = values.detach().numpy()
        except TypeError:  # bfloat16, or on a device
            return list(values.detach().clone())
    array = np.array(values, order="C")
    return array.tolist() if array.dtype.kind in "OSUT" else native(array)
