"""Image files, from bytes to pixels.

_image   `EncodedImage`, the row that readers give
_kinds   which format some bytes are, and the limit on their size
_jpeg    JPEG through libjpeg-turbo, at full or reduced size
_pillow  the other formats, and unusual JPEGs
_exif    which way is up, and the TIFF directories that say so
"""

from ._image import EncodedImage
from ._kinds import HEAD_BYTES, SUFFIXES, image_kind, require_decoders

__all__ = ["HEAD_BYTES", "SUFFIXES", "EncodedImage", "image_kind", "require_decoders"]
