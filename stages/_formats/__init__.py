"""The built-in readers.

From a name to a reader:
_open          `open_data`; _braces expands its patterns, and _natural orders the matches
_formats       the table that picks a file's format
_many          several files as one reader, with one numbering of classes

The formats:
_idx, _npy, _npz, _zarr, _hdf5
_image_files   image folders, `path label` lists and lone images
_tables        CSV, TSV and Parquet
_tar           WebDataset shards
_sample_lists  LBANN's lists of files and their samples
_memory        arrays, tensors and lists that are already in memory
_synthetic     seeded data that needs no storage

What they share:
_variable      one stored array, which is what a format provides
_named         the reader over named variables: fields, packing, class numbers and `chunks`
_binary        raw arrays in files: mapped, or loaded whole
_conventions   netCDF's and xarray's attributes and dimensions
_files         a file's first bytes, and whether it has changed
_messages      paths and names in messages
"""

from ._open import open_data
from ._synthetic import synthetic

__all__ = ["open_data", "synthetic"]
