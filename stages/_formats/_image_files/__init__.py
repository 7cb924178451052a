"""Data sets of one image a file.

_reader   the reader, and its compact index of paths
_folder   a folder of images, or of one folder for each class
_walk     which of a folder's files are images
_list     a text file of `path label` lines
_reuse    one listing for all the readers of the same folder or list
_labels   class numbers written as text
"""

from ._folder import is_image_folder, open_image_folder
from ._labels import class_number, is_numeric
from ._list import is_image_list, open_image_list
from ._reader import is_image, named_as_images, open_image, open_images

__all__ = [
    "class_number",
    "is_image",
    "is_image_folder",
    "is_image_list",
    "is_numeric",
    "named_as_images",
    "open_image",
    "open_image_folder",
    "open_image_list",
    "open_images",
]
