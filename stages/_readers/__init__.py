"""The built-in readers.

_open       `open_data`: from a path, glob or list to a reader
_formats    the table that picks a file's format
_idx, _npy, _npz, _zarr    one format each
_image_files    image folders, `path label` lists and lone images
_tar        WebDataset shards; _braces expands their patterns
_hdf5       HDF5, netCDF-4 and MATLAB 7.3
_sample_lists   LBANN's lists of files and their samples
_natural    the order of numbered names
_many       several files as one reader
_memory     arrays, tensors and lists that are already in memory
_synthetic  seeded data that needs no storage
_named      the reader over named variables: field mapping, packing, class numbers and `chunks`
_variable   what a format gives to that reader; _conventions unpacks it as netCDF's attributes say
_binary     raw arrays in files: mapped, or loaded whole
"""

from ._memory import arrays_reader
from ._open import open_data
from ._synthetic import synthetic

__all__ = ["arrays_reader", "open_data", "synthetic"]
