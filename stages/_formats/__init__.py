"""The built-in readers of files. A format gives each stored array to a `NamedReader`, as a `Variable`.

_open          `open_data`: patterns, options, and the table that picks a file's format
_held_out      validation and test data's labels, numbered as those of the training data that `_splits` finds
_many          several files as one reader, with one numbering of classes
_unread        the formats and layouts that are refused by name

The formats:
_idx, _numpy, _zarr, _hdf5
_labelled      netCDF, xarray's objects, and what named dimensions and coordinates mean
_image_files   image folders and lone images
_tables        CSV, TSV, image lists and Parquet
_matlab        MATLAB's files of every version
_tar           WebDataset shards
_sample_lists  LBANN's lists of files and their samples
_tokens        `tokens`: token files and columns of token lists, cut into rows
_synthetic     seeded data that needs no storage

What they share:
_files         a file's first bytes, the layout and loading of raw arrays, and the error for damage
_mapped        raw arrays that are read in place
_class_numbers whole numbers that are written as text
_versions      noticing that a source has changed
_stamps        the same between launches, for a cache
"""

from ._open import open_data
from ._synthetic import synthetic
from ._tokens import tokens

__all__ = ["open_data", "synthetic", "tokens"]
