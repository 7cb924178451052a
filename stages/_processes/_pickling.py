"""Messages between a loader and its workers: a pickle, and its large arrays beside it."""

import io
import pickle
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

#: Smaller arrays go inside the pickle, which takes less time than a system call.
_LARGE = 2**15

#: By `id`, the classes that have been looked for.
_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


class Unsendable(TypeError):
    """A sample or a batch cannot come from another process."""


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor:
            return _reduce_tensor(value)
        # A fork has its parent's classes at the same addresses, also those that no import would find.
        if isinstance(value, type) and _is_nameless(value):
            return _class_at, (id(value), value.__qualname__)
        return NotImplemented


def pack(value: Any) -> list[memoryview]:
    """The pieces of a message."""
    file, large = io.BytesIO(), list[memoryview]()

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes >= _LARGE:
            large.append(raw)
        return raw.nbytes < _LARGE

    try:
        _Pickler(file, protocol=5, buffer_callback=stays_inside).dump(value)
    except Exception as error:
        raise Unsendable(f"a sample or a batch cannot be pickled ({error})") from None
    return [file.getbuffer(), *large]


def unpack(pieces: Sequence[Any]) -> Any:
    try:
        return pickle.loads(pieces[0], buffers=pieces[1:])
    except Exception as error:
        raise Unsendable(f"a sample or a batch cannot be unpickled ({error})") from None


def _is_nameless(kind: type) -> bool:
    """Whether its name leads to nothing, or to another class, as after a notebook's cell has run again."""
    found: object = sys.modules.get(kind.__module__)
    for name in kind.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is not kind


def _class_at(address: int, name: str) -> type:
    if address not in _classes:
        _classes.update((address, kind) for kind in _subclasses(object, set()) if id(kind) == address)
    if (kind := _classes.get(address)) is None or kind.__qualname__ != name:
        raise TypeError(f"the class {name} was made in the other process")
    return kind


def _subclasses(kind: type, seen: set[int]) -> Iterator[type]:
    children: list[type] = type.__subclasses__(kind)
    for child in children:
        if id(child) not in seen:
            seen.add(id(child))
            yield child
            yield from _subclasses(child, seen)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """torch's own way is many times slower, and for a row it would send the whole tensor."""
    if vars(tensor) or tensor.requires_grad or tensor.layout != torch.strided or not tensor.is_cpu:
        return NotImplemented
    if tensor.is_quantized or tensor.is_nested:
        return NotImplemented
    bits, axes = None, None
    if not tensor.is_contiguous():  # channels-last stays so
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        tensor, axes = tensor.permute(order).contiguous(), np.argsort(order).tolist()
    if tensor.dtype is torch.bfloat16:
        tensor, bits = tensor.view(torch.int16), torch.bfloat16
    try:
        return _tensor, (tensor.numpy(force=True), bits, axes)
    except TypeError:  # another type that NumPy lacks
        return NotImplemented


def _tensor(array: np.ndarray, dtype: torch.dtype | None, axes: list[int] | None) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    tensor = tensor if dtype is None else tensor.view(dtype)
    return tensor if axes is None else tensor.permute(axes)
