"""Arrays with named dimensions and coordinates, as netCDF, xarray's Zarr and xarray's own objects have them.

_arrays    such an array, and which of them are coordinates, and which dimension is time
_decoding  stored values as xarray decodes them. Only attributes that call for it import xarray.
_reader    the reader, with its samples along one dimension
_joining   several files in the order of their times, and on one grid
_objects   a `Dataset` or a `DataArray`
_netcdf    netCDF files
_classic   where a netCDF-3 file keeps its values
_masks     what netCDF4 masks and xarray does not
_library   netCDF4's C library, one thread at a time
"""

from ._arrays import Labelled, columns_of, data_arrays, described_by, with_units
from ._decoding import PACKING, decoded
from ._joining import lined_up
from ._netcdf import is_netcdf3, netcdf_reader, open_netcdf3
from ._objects import open_xarray
from ._reader import labelled_reader

__all__ = [
    "PACKING",
    "Labelled",
    "columns_of",
    "data_arrays",
    "decoded",
    "described_by",
    "is_netcdf3",
    "labelled_reader",
    "lined_up",
    "netcdf_reader",
    "open_netcdf3",
    "open_xarray",
    "with_units",
]
