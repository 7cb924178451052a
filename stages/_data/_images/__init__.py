"""Image files, from bytes to pixels.

_headers  what a file says of itself: its format, its size and which way is up
_pillow   most formats, unusual JPEGs, and the images that a user's reader has opened
_jpeg     JPEG through libjpeg-turbo, at full or reduced size
_image    `EncodedImage`, the row that readers give, and `RawImage`, the row that a decoded store keeps
"""

from ._headers import HEAD_BYTES, MOST_PIXELS, SUFFIXES, image_kind, mirrors, swaps_axes
from ._image import EncodedImage, as_raw_images, require_decoders
from ._jpeg import OpenJpeg, Pixels
from ._pillow import pictures_to_arrays

__all__ = [
    "HEAD_BYTES",
    "MOST_PIXELS",
    "SUFFIXES",
    "EncodedImage",
    "OpenJpeg",
    "Pixels",
    "as_raw_images",
    "image_kind",
    "mirrors",
    "pictures_to_arrays",
    "require_decoders",
    "swaps_axes",
]
