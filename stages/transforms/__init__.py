"""Transforms for `Loader(transforms=[...])`, with torchvision's names and arguments.

One operation a file: `_random_crop`, `_random_horizontal_flip`, `_to_float`, `_normalize`, `_per_sample`.

    _transform   the base class of the built-in operations
    _images      what the geometric ones share
    _functions   a user's plain function of a batch
    _fusion      which neighbours run as one operation
    _chain       a loader's list of transforms, checked and run on parcels
"""

from ._normalize import Normalize
from ._per_sample import PerSample
from ._random_crop import RandomCrop
from ._random_horizontal_flip import RandomHorizontalFlip
from ._to_float import ToFloat

__all__ = ["Normalize", "PerSample", "RandomCrop", "RandomHorizontalFlip", "ToFloat"]
