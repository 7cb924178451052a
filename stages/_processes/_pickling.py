"""Messages between a loader and its workers: a pickle, and its large arrays beside it."""

import io
import marshal
import mmap
import pickle
import sys
import weakref
from collections.abc import Container, Sequence
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch

#: Smaller arrays go inside the pickle, which takes less time than a system call.
_LARGE = 2**15

#: Classes that no import would find, such as a script's, by their `id` in the parent. Sent back as itself,
#: cloudpickle would replace the methods of the parent's class with copies that have other globals.
_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, known: Container[int] | None, maps: bool) -> None:
        self.file = io.BytesIO()
        self.large: list[memoryview] = []
        #: The classes that were sent whole.
        self.sent: list[tuple[int, type]] = []
        self._known, self._maps = known, maps
        large = self.large

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= _LARGE:
                large.append(raw)
            return raw.nbytes < _LARGE

        super().__init__(self.file, protocol=5, buffer_callback=stays_inside)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is torch.Tensor:
            return _reduce_tensor(value)
        if kind is CodeType:  # cloudpickle drops the file's name, which a traceback needs
            return marshal.loads, (marshal.dumps(value),)
        if kind is np.memmap and self._maps:
            return _reduce_memmap(value)
        if self._known is not None and (kind is FunctionType or issubclass(kind, type)):
            _send_whole_if_unfindable(sys.modules.get(value.__module__))
        reduced = super().reducer_override(value)
        if reduced is NotImplemented or not issubclass(kind, type):
            return reduced
        if self._known is None:
            number = next((number for number, own in _classes.items() if own is value), None)
            return reduced if number is None else (_class, (number,))
        if id(value) in self._known:
            return _class, (id(value),)
        _classes[id(value)] = value
        self.sent.append((id(value), value))
        return reduced


def pack(
    value: Any, known: Container[int] | None = None, *, maps: bool = False
) -> tuple[list[memoryview], dict[int, type]]:
    """The pieces of a message, and the classes that it holds whole.

    A parent says which classes its workers have `known`. With `maps`, mapped arrays go by their file's name.
    """
    pickler = _Pickler(known, maps)
    # The list is complete by the time that its turn comes.
    pickler.dump((value, pickler.sent))
    return [pickler.file.getbuffer(), *pickler.large], dict(pickler.sent)


def unpack(pieces: Sequence[Any]) -> Any:
    value, classes = pickle.loads(pieces[0], buffers=pieces[1:])
    _classes.update(classes)
    return value


def _class(number: int) -> type:
    return _classes[number]


@cache
def _send_whole_if_unfindable(module: ModuleType | None) -> None:
    """cloudpickle takes any loaded module for importable, but one that was loaded from a path is not."""
    file = getattr(module, "__file__", None)
    if module is None or not str(file).endswith(".py") or module.__name__ == "__main__":
        return
    top = module.__name__.partition(".")[0]
    found = next(filter(None, (finder.find_spec(top, None) for finder in sys.meta_path)), None)
    if found is None or (top == module.__name__ and found.origin not in (file, "frozen")):
        cloudpickle.register_pickle_by_value(module)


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


def _reduce_memmap(array: np.memmap) -> Any:
    """A large mapped array is mapped again. NumPy would copy it, though it may be larger than memory."""
    root: Any = array
    while isinstance(root.base, np.memmap):
        root = root.base
    mapped = isinstance(root.base, mmap.mmap) and root.filename and root.mode != "c"
    if not mapped or array.nbytes < _LARGE or not Path(root.filename).is_file():
        return NotImplemented
    start = root.offset + array.ctypes.data - root.ctypes.data
    return _memmap, (root.filename, array.flags.writeable, array.shape, array.dtype, start, array.strides)


def _memmap(path: str, writable: bool, shape: Any, dtype: Any, start: int, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r+" if writable else "r"), start, strides)
