"""Image files, from bytes to pixels.

_image   `EncodedImage`, the row that readers give, and `RawImage`, the row that a decoded store keeps
_kinds   which format some bytes are, and the limit on their size
_jpeg    JPEG through libjpeg-turbo, at full or reduced size
_pillow  the other formats, and unusual JPEGs
_exif    which way is up, and the TIFF directories that say so
"""

from ._image import EncodedImage, OpenJpeg, Pixels, as_raw_images
from ._kinds import HEAD_BYTES, MOST_PIXELS, SUFFIXES, image_kind, require_decoders

__all__ = [
    "HEAD_BYTES",
    "MOST_PIXELS",
    "SUFFIXES",
    "EncodedImage",
    "OpenJpeg",
    "Pixels",
    "as_raw_images",
    "image_kind",
    "require_decoders",
]
