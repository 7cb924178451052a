"""From a reader to batches.

_loader        `Loader`, which joins the stages
_assembly      its stages from the read to the last transform
_order         which sample stands where; _by_chunk is one order, _permutation and _random its arithmetic
_schedule      an order cut into batches, and batches into parcels (_parcel), at the _pace that suits
_cursor        a loader's position and state
_feeds         running pipelines, handing out batches
_workers       how much each stage does at once

_read_stage    fills parcels, through a _fetcher per reader (_lanes for `__getitem__`, _rows for results)
_stores        which readers go through a store; _packing turns their rows into its records
_skipping      leaving out _unreadable samples; _skips_agreed tells the other ranks
transforms     operations on batches
_batch_stages  the transform, user and transfer stages; _tensors converts, _batch is what comes out

_reader        the base of built-in readers; _columns is the shape of their data
_readers       `open_data` and the formats
_view          readers made of readers: _subsets and _joins
"""

from . import transforms
from ._batch import Batch
from ._by_chunk import ByChunk
from ._joins import concat, merge
from ._loader import Loader
from ._readers import open_data, synthetic
from ._subsets import split, subset

__all__ = [
    "Batch",
    "ByChunk",
    "Loader",
    "concat",
    "merge",
    "open_data",
    "split",
    "subset",
    "synthetic",
    "transforms",
]
