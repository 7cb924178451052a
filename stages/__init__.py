"""From a reader to batches.

_loader        `Loader`, which joins the stages; _from_torch answers `DataLoader`'s arguments
_supply        its stages up to the last transform: _reader_supply for a reader, _streams for a stream
_orders        which sample stands where; _permutation and _random are their arithmetic
_schedule      an order cut into batches, and batches into parcels (_parcel), at the _pace that suits
_cursor        a loader's position and state
_feeds         running pipelines, handing out batches
_parking       a limit on the runs that wait between epochs
_services      what a loader answers other ranks about, and for how long
_workers       how much each stage does at once

_read_stage    fills parcels, through a _fetcher per reader (_lanes for `__getitem__`, _rows for results)
_persistence   time-outs and retries of a reader's calls
_stores        which readers go through a store; _packing turns their rows into its records
_skipping      leaving out _unreadable samples; _skips_agreed tells the other ranks
transforms     operations on batches
_batch_stages  the transform and user stages
_processes     worker processes for the user's code; _global_random seeds it there
_transfer      the copy to the device, and the _arithmetic left for it; _tensors converts, _batch comes out

_reader        the base of built-in readers; _columns is the shape of their data
_readers       `open_data` and the formats
_view          readers made of readers: _subsets, _joins and _windows
_moments       a field's mean and deviation
"""

from . import transforms
from ._batch import Batch
from ._joins import concat, merge
from ._loader import Loader
from ._moments import Moments, moments
from ._orders import ByChunk, ByLength, Weighted
from ._readers import open_data, synthetic
from ._subsets import split, subset
from ._windows import windows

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
