"""Changing the height and width of arrays, with Pillow's filters, on the calling thread."""

from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch

from .._data._columns import Array

Size: TypeAlias = tuple[int, int]
Kernel: TypeAlias = Literal["nearest", "bilinear", "bicubic"]

#: By torchvision's names and Pillow's numbers.
_KERNELS: dict[Any, Kernel] = {
    **dict.fromkeys(("nearest", "nearest-exact", 0), "nearest"),
    **dict.fromkeys(("bilinear", 2), "bilinear"),
    **dict.fromkeys(("bicubic", 3), "bicubic"),
}


class Filter(NamedTuple):
    kernel: Kernel
    antialias: bool


def kernel_named(interpolation: Any) -> Kernel:
    """The kernel for a name, or for a member of torchvision's or Pillow's enumeration."""
    name = getattr(interpolation, "value", interpolation)
    if not isinstance(name, str | int) or name not in _KERNELS:
        raise ValueError(
            f'interpolation={interpolation!r} is unknown. Use "bilinear", "bicubic" or "nearest".'
        )
    return _KERNELS[name]


def resample(planes: Array, size: Size, how: Filter) -> Array:
    """(samples, planes, height, width) at `size`, in the same type. The result may be strided, or a view."""
    if planes.shape[2:] == size:
        return planes
    if how.kernel == "nearest":
        rows, columns = map(_nearest, planes.shape[2:], size)
        return planes[:, :, rows].take(columns, axis=3)
    if planes.dtype == np.uint8:
        return _resample_bytes(planes, size, how)
    values = planes.astype(np.promote_types(planes.dtype, np.float32), copy=False)
    # Whole lines are gathered much faster than single values, so each pass works on the rows.
    for length in size:
        values = _resample_rows(np.ascontiguousarray(values), length, how).swapaxes(2, 3)
    return _as_type(values, planes.dtype)


def _nearest(old: int, new: int) -> Array:
    return (2 * np.arange(new) + 1) * old // (2 * new)


def _resample_bytes(planes: Array, size: Size, how: Filter) -> Array:
    """torch's kernel for up to four channels is vectorised, releases the GIL, and starts no threads."""
    count, channels = planes.shape[:2]
    # NumPy makes the copy, because torch would share it out among its threads.
    if channels == 3 and planes.strides[1] == 1:
        pixels = _contiguous(planes.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    else:
        pixels = _contiguous(planes).reshape(-1, channels if channels <= 4 else 1, *planes.shape[2:])
    tensor = torch.from_numpy(pixels)
    resized = torch.nn.functional.interpolate(tensor, size, mode=how.kernel, antialias=how.antialias)
    return resized.numpy().reshape(count, channels, *size)


def _contiguous(array: Array) -> Array:
    # An axis of length 1 may have a negative stride in a contiguous array, and torch refuses that.
    usable = array.flags.carray and min(array.strides) > 0
    return array if usable else array.copy()


def _resample_rows(values: Array, length: int, how: Filter) -> Array:
    if values.shape[2] == length:
        return values
    rows, weights = _taps(values.shape[2], length, how)
    total = np.zeros((*values.shape[:2], length, values.shape[3]), values.dtype)
    with np.errstate(invalid="ignore"):  # Infinities of both signs may meet.
        for tap_rows, tap_weights in zip(rows, weights.astype(values.real.dtype), strict=True):
            term = values.take(tap_rows, axis=2)
            term *= tap_weights[:, None]
            term[:, :, tap_weights == 0] = 0  # A NaN must not reach past the filter.
            total += term
    return total


def _taps(old: int, new: int, how: Filter) -> tuple[Array, Array]:
    """The old rows that each new row is made of, and their weights, both of shape (taps, new)."""
    stretch = max(old / new, 1) if how.antialias else 1
    reach = stretch * (2 if how.kernel == "bicubic" else 1)
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    rows = np.floor(centres - reach).astype(np.intp) + np.arange(1, int(np.ceil(2 * reach)) + 1)[:, None]
    distance = np.abs(rows - centres) / stretch
    if how.kernel == "bicubic":
        weights = _cubic(distance, -0.5 if how.antialias else -0.75)
    else:
        weights = np.maximum(1 - distance, 0)
    if how.antialias:  # As in torch, the filter is cut at the edge; without it, the edge is repeated.
        weights[(rows < 0) | (rows >= old)] = 0
    return rows.clip(0, old - 1), weights / weights.sum(axis=0)


def _cubic(distance: Array, slope: float) -> Array:
    """Keys' cubic convolution kernel (1981)."""
    near = (slope + 2) * distance**3 - (slope + 3) * distance**2 + 1
    far = slope * (distance - 1) * (distance - 2) ** 2
    weights: Array = np.select([distance < 1, distance < 2], [near, far])
    return weights


def _as_type(values: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "b":
        values = np.rint(values).clip(0, 1)
    elif dtype.kind in "iu":
        limits = np.iinfo(dtype)
        # The largest 64-bit integers round up to a float that would overflow.
        highest = limits.max if dtype.itemsize < 8 else np.nextafter(float(limits.max), 0)
        values = np.rint(values).clip(limits.min, highest)
    return np.asarray(values, dtype)
