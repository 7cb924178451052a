"""`tables` has, for each channel, the float32 that each of the 256 bytes becomes. If empty, bytes stay bytes.

`batch` is contiguous, as (samples, channels, height, width).
"""

from typing import Any

from .._data._columns import Array

def render(images: list[Any], jobs: Array, tables: Array, batch: Array, /) -> bytes:
    """Decode, scale and write each image: a JPEG file's bytes, or (height, width, channels) uint8.

    `jobs` is int64, with a `Job` of _kernel.c for each. Gives 1 for each row that was written, and 0 where
    libjpeg complained or the job does not fit its image.
    """

def shift(images: Array, shifts: Array, fill: Array, tables: Array, batch: Array, /) -> None:
    """Crop and flip contiguous uint8 images. `shifts` is int64, with each one's top, left and flip.

    What lies outside an image is `fill`, which has a byte for each channel.
    """
