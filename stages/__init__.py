"""From a reader to batches.

Each part imports only those above it.

_data        value types, the reader protocol, keyed randomness and image decoding
_orders      which sample stands where
_views       readers made of readers
_formats     from files to readers: `open_data`
transforms   operations on batches
_fetching    calling a reader, through a store or not
_processes   worker processes for the user's code
_transfer    the copy to the device
_loader      `Loader`, which wires these together and owns their runs
"""

from . import transforms
from ._data._batch import Batch
from ._formats import open_data, synthetic, tokens
from ._loader._loader import Loader
from ._loader._moments import Moments, moments
from ._orders import ByChunk, ByLength, Weighted
from ._views._joins import concat, merge
from ._views._patches import patches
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
    "patches",
    "split",
    "subset",
    "synthetic",
    "tokens",
    "transforms",
    "windows",
]
