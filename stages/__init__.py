"""From a reader to batches.

_loader        `Loader`, which joins the stages; _from_torch answers `DataLoader`'s arguments
_supply        its stages up to the last transform: _reading for a reader, _streams for a stream
_orders        which sample stands where; _permutation and _random are their arithmetic
_looping       its position, and the runs that feed its loops
_workers       how much each stage does at once
_advice        what the verdict advises for a loader
_services      what it answers other ranks about, and for how long

transforms     operations on batches
_batch_stages  the transform and user stages
_processes     worker processes for the user's code; _global_random seeds it there
_transfer      the copy to the device, and the _arithmetic left for it; _tensors converts, _batch comes out

_reader        the base of built-in readers; _extras imports their optional libraries
_readers       `open_data` and the formats
_views         readers made of readers
_moments       a field's mean and deviation

_parcel        batches on their way, as _columns; _rows makes those of what a reader returns
_encoded       values that are decoded late, such as _images; _unreadable is a sample that failed
"""

from . import transforms
from ._data._batch import Batch
from ._formats import open_data, synthetic
from ._loader._loader import Loader
from ._loader._moments import Moments, moments
from ._orders import ByChunk, ByLength, Weighted
from ._views._joins import concat, merge
from ._views._subsets import split, subset
from ._views._windows import windows

__all__ = [
    "Batch",
    "ByChunk",
    "ByLength",
    "Loader",
    "Moments",
    "Weighted",
    "concat",
    "merge",
    "moments",
    "open_data",
    "split",
    "subset",
    "synthetic",
    "transforms",
    "windows",
]
