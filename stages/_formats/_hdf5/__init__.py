"""HDF5, and so netCDF-4 and MATLAB 7.3.

_open      telling the format, and whether samples are rows or groups
_catalog   the names of the arrays in a group, and which of them are data
_rows      datasets with an axis that counts samples: how each is read
_values    what their stored values mean
_netcdf    telling netCDF-4, and the fast way to its variables
_groups    one group per sample
_chunks    chunked datasets, read without h5py and its lock
_filters   undoing gzip, shuffle and Fletcher-32
_elsewhere the other files in which links, virtual and external datasets keep their data
_files     files held open, but only so many
"""

from ._catalog import catalog
from ._files import File
from ._open import is_hdf5, open_groups, open_hdf5, top_groups
from ._rows import stored_rows

__all__ = ["File", "catalog", "is_hdf5", "open_groups", "open_hdf5", "stored_rows", "top_groups"]
