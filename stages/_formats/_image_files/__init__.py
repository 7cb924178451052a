"""Data sets of one sample a file.

_arrays   `.npy`, `.npz` and NIfTI files that hold one sample each
_reader   the reader, and the compact listing of paths that readers share
_walk     finding the samples' files in a tree of folders
_pairs    images with their masks, matched by name
_folder   a folder of images, or of one folder for each class
_list     a text file of `path label` lines, and class numbers written as text
"""

from ._folder import is_image_folder, open_image_folder
from ._list import class_number, is_image_list, is_numeric, open_image_list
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
