"""Pickling tensors and arrays so that they take no more time or memory than they must."""

import mmap
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

#: Smaller arrays go inside the pickle, which takes less time than a system call.
LARGE = 2**15


def reduce_tensor(tensor: torch.Tensor, *, lasting: bool) -> Any:
    """torch's own way is many times slower, and for a row it would send the whole tensor."""
    if vars(tensor) or tensor.requires_grad or tensor.layout != torch.strided or not tensor.is_cpu:
        return NotImplemented
    if tensor.is_quantized or tensor.is_nested:
        return NotImplemented
    bits, axes = None, None
    if not tensor.is_contiguous():  # channels-last stays so
        order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
        tensor, axes = tensor.permute(order), np.argsort(order).tolist()
        tensor = tensor if lasting else tensor.contiguous()
    if tensor.dtype is torch.bfloat16:
        tensor, bits = tensor.view(torch.int16), torch.bfloat16
    try:
        return _tensor, (tensor.numpy(force=True), bits, axes)
    except TypeError:  # another type that NumPy lacks
        return NotImplemented


def reduce_lasting(array: np.ndarray) -> Any:
    """For an array that a dataset holds. NumPy would copy a map or a view whole, once for each worker."""
    if array.nbytes < LARGE or array.dtype.hasobject:
        return NotImplemented
    if (root := _mapped_file(array)) is not None:
        start = root.offset + array.ctypes.data - root.ctypes.data
        layout = (array.shape, array.dtype, start, array.strides)
        return _memmap, (root.filename, array.flags.writeable, *layout)
    if array.flags.forc:
        return NotImplemented
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    span = sum(map(abs, reaches)) + array.itemsize
    if span >= array.nbytes:
        return np.ascontiguousarray(array).__reduce_ex__(5)
    # Sliding windows and broadcasts repeat the same memory.
    lowest = array[tuple(slice(-1, None) if reach < 0 else slice(1) for reach in reaches)]
    memory = as_strided(lowest.reshape(1).view(np.uint8), (span,), (1,))
    start = -sum(reach for reach in reaches if reach < 0)
    return np.ndarray, (array.shape, array.dtype, memory, start, array.strides)


def _mapped_file(array: np.ndarray) -> np.memmap | None:
    """The map that `array` is a view of, if its file has the same bytes."""
    root: Any = array
    while root is not None and not isinstance(base := getattr(root, "base", None), mmap.mmap):
        root = base
    mapped = isinstance(root, np.memmap) and root.mode != "c" and Path(root.filename or "").is_file()
    return root if mapped else None


def _tensor(array: np.ndarray, dtype: torch.dtype | None, axes: list[int] | None) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    tensor = tensor if dtype is None else tensor.view(dtype)
    return tensor if axes is None else tensor.permute(axes)


def _memmap(path: str, writable: bool, shape: Any, dtype: Any, start: int, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r+" if writable else "r"), start, strides)
