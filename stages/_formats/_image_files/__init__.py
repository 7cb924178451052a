"""Data sets of one sample a file.

_arrays   `.npy`, `.npz` and NIfTI files that hold one sample each
_reader   the reader, and the compact listing of paths that readers share
_walk     finding the samples' files in a tree of folders
_pairs    images with their masks, matched by name
_folder   a folder of images, or of one folder for each class
"""

from ._folder import class_folders, is_image_folder, open_image_folder
from ._reader import ImageReader, is_image, named_as_images, open_image, open_images
from ._walk import PART, SPLIT

__all__ = [
    "PART",
    "SPLIT",
    "ImageReader",
    "class_folders",
    "is_image",
    "is_image_folder",
    "named_as_images",
    "open_image",
    "open_image_folder",
    "open_images",
]
