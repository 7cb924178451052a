"""Image files, from bytes to pixels.

_headers  what a file says of itself: its format, its size and which way is up
_pillow   most formats, unusual JPEGs, and the images that a user's reader has opened
_jpeg     JPEG through libjpeg-turbo, at full or reduced size
_tiff     TIFF through tifffile, with every band and page
_reading  what all the files of one field are decoded to, unless they are photographs
_image    `EncodedImage`, the row that readers give, and `RawImage`, the row that a decoded store keeps
"""

from ._headers import HEAD_BYTES, MOST_PIXELS, SUFFIXES, Contents, image_kind, mirrors, swaps_axes
from ._image import EncodedImage, as_raw_images, require_decoders
from ._jpeg import OpenJpeg, Pixels
from ._pillow import pictures_to_arrays
from ._reading import Reading

__all__ = [
    "HEAD_BYTES",
    "MOST_PIXELS",
    "SUFFIXES",
    "Contents",
    "EncodedImage",
    "OpenJpeg",
    "Pixels",
    "Reading",
    "as_raw_images",
    "image_kind",
    "mirrors",
    "pictures_to_arrays",
    "require_decoders",
    "swaps_axes",
]
