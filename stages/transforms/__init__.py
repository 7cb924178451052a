"""Transforms for `Loader(transforms=[...])`, with torchvision's names and arguments.

Each operation, or close family, has a file named after it. The rest:

    _transform    the base class of the built-in operations
    _elementwise  the base class of those that can run on the device
    _window       the base class of those that cut out a rectangle and scale it
    _arguments    probabilities, ranges and sizes
    _fill         the value of added or blanked pixels
    _planes       images as arrays
    _resample     scaling arrays of any type
    _blocks       arithmetic on a few rows at a time
    _functions    a user's plain function of a batch
    _from_torchvision  what replaces the names that only torchvision has
    _chain        running a loader's list of transforms
"""

from typing import TYPE_CHECKING

from ._center_crop import CenterCrop
from ._colour import ColorJitter, Grayscale
from ._erasing import Cutout, RandomErasing
from ._gan_labels import GANLabels
from ._mixup import MixUp
from ._normalize import Normalize
from ._pad import Pad
from ._per_sample import PerSample
from ._random_affine import RandomAffine
from ._random_crop import RandomCrop
from ._random_horizontal_flip import RandomHorizontalFlip
from ._random_resized_crop import RandomResizedCrop
from ._random_vertical_flip import RandomVerticalFlip
from ._resize import Resize
from ._scale import SampleNormalize, Scale
from ._to_float import ToFloat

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
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "RandomVerticalFlip",
    "Resize",
    "SampleNormalize",
    "Scale",
    "ToFloat",
]

if not TYPE_CHECKING:  # a type checker would accept any name
    from ._from_torchvision import refuse_name as __getattr__  # noqa: F401
