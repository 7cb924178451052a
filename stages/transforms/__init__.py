"""Transforms for `Loader(transforms=[...])`, with torchvision's names and arguments.

What they are built on:

    _arguments    probabilities, ranges and sizes
    _transform    `Transform`, and `RowWise` for those that treat each sample by itself
    _alike        the fields that have an image's height and width
    _geometry     `Geometric`, for those that move or blank pixels; images as planes; fill values
    _elementwise  `Elementwise`, for arithmetic that a device can do
    _resample     scaling arrays of any type

The transforms, a family to a file:

    _flips, _crops, _resize, _affine, _erasing, _colour, _values, _targets, and the user's own _functions

Running a loader's list of them:

    _each_image   what gives torchvision's steps their PIL images and tensors
    _torchvision  its steps, as built-in transforms where those do the same
    _steps        the list, checked and fused
    _image_path   its leading steps, as one pass over each image
    _beside       the masks of the images that take that pass
    _chain        `Chain`, which runs the steps on each parcel
    _batching     `Batching`, which then cuts it into batches, and calls `collate_fn`
"""

from typing import TYPE_CHECKING

from ._affine import RandomAffine
from ._colour import ColorJitter, Grayscale
from ._crops import CenterCrop, Pad, RandomCrop, RandomResizedCrop
from ._erasing import Cutout, RandomErasing
from ._flips import RandomFlip, RandomHorizontalFlip, RandomVerticalFlip
from ._functions import PerSample
from ._resize import Resize
from ._targets import GANLabels, MixUp
from ._values import Normalize, SampleNormalize, Scale, ToFloat

__all__ = [
    "CenterCrop",
    "ColorJitter",
    "Cutout",
    "GANLabels",
    "Grayscale",
    "MixUp",
    "Normalize",
    "Pad",
    "PerSample",
    "RandomAffine",
    "RandomCrop",
    "RandomErasing",
    "RandomFlip",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomVerticalFlip",
    "Resize",
    "SampleNormalize",
    "Scale",
    "ToFloat",
]

#: What to write in place of the names that only torchvision has.
_REMEDIES = {
    "Compose": "Give the loader a plain list, as in transforms=[...], or torchvision's Compose.",
    "Lambda": "Put your function of a batch in the list itself, or one of a sample in PerSample.",
    "RandomRotation": "Use RandomAffine(degrees).",
    **dict.fromkeys(("ToTensor", "ToDtype", "ConvertImageDtype"), "Use ToFloat(), which scales to 0..1."),
    **dict.fromkeys(("PILToTensor", "ToImage"), "Leave it out, since images arrive channels first."),
}

if not TYPE_CHECKING:  # a type checker would accept any name

    def __getattr__(name):
        message = f"module {__name__!r} has no attribute {name!r}"
        raise AttributeError(f"{message}. {_REMEDIES[name]}" if name in _REMEDIES else message)
