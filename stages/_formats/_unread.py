"""Formats and layouts that are not read: how each is told, what it is, and the way out."""

import re
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from .._data._reader import quoted

_ARRAYS = "and pass the arrays to open_data, or save them as .npy."
_PARQUET = "and save it with to_parquet."
_ZIP = rb"PK\x03\x04.{26}"

#: By a file's first bytes.
_SIGNATURES = [
    (rb"\x0e\x03\x13\x01", "an HDF4 file", "Convert it with h4toh5."),
    (
        rb"([\s!-~]{0,80}|\0*)GRIB...[\x01\x02]",
        "a GRIB file",
        "Pass xarray.open_dataset(path, engine='cfgrib') to open_data, or convert it with grib_to_netcdf.",
    ),
    (rb"SIMPLE  = +[TF]", "a FITS file", f"Read it with astropy.io.fits, {_ARRAYS}"),
    (rb".{128}DICM", "a DICOM file", f"Read it with pydicom, {_ARRAYS}"),
    (rb"NRRD000\d", "an NRRD file", f"Read it with pynrrd, {_ARRAYS}"),
    (rb"root\0", "a ROOT file", f"Read it with uproot, {_ARRAYS}"),
    (rb"# Created by Octave|Octave-1-", "in Octave's own format", "Save it with save('-v7', ...)."),
    (
        _ZIP
        + rb"(\[Content_Types\]\.xml|_rels/|docProps/|xl/|mimetypeapplication/vnd\.oasis)|\xd0\xcf\x11\xe0",
        "an Excel workbook or another office document",
        f"Save the sheet as CSV, or read it with pandas.read_excel {_PARQUET}",
    ),
    (
        _ZIP + rb"[^/]*/data\.pkl|\x80\x02\x8a\x0al\xfc\x9cF",
        "a file of torch.save",
        "Load it with torch.load, and pass the tensors to open_data.",
    ),
    (rb'....\0{4}\{"', "a safetensors file", f"Read it with safetensors.numpy.load_file, {_ARRAYS}"),
    (rb"\x80[\x02-\x05]", "a pickle, whose loading can run any code", f"If you trust it, load it, {_ARRAYS}"),
    (rb"ARROW1|FEA1", "an Arrow or Feather file", f"Read it with pandas.read_feather, {_PARQUET}"),
    (rb"SQLite format 3\0", "an SQLite database", f"Read a table with pandas.read_sql, {_PARQUET}"),
    (rb"RD[XA][23]\n|X\n\0\0\0[\x02\x03]", "a file of R's", "Save its table with arrow::write_parquet."),
]

_SPARSE = f"Name dense arrays with fields=, or read it with anndata, call toarray(), {_ARRAYS}"
#: By an attribute of an HDF5 or Zarr group, and its value.
_ATTRIBUTES = [
    ("pandas_type", ".*table", "in pandas' table format", f"Read it with pandas.read_hdf, {_PARQUET}"),
    ("pandas_type", ".*", "in pandas' fixed format", f"Read it with pandas.read_hdf, {_PARQUET}"),
    ("encoding-type", "cs[rc]_matrix", "a sparse matrix of AnnData's", _SPARSE),
    ("h5sparse_format", "cs[rc]", "a sparse matrix of AnnData's", _SPARSE),
]


def refuse_by_signature(path: Path, head: bytes) -> None:
    """`head` may be in gzip."""
    with suppress(zlib.error):
        head = zlib.decompressobj(wbits=31).decompress(head, len(head) + 1024)
    for start, kind, remedy in _SIGNATURES:
        if re.match(start, head, re.DOTALL):
            raise ValueError(f"{quoted(path)} is {kind}, and Headrace does not read those. {remedy}")


def refuse_by_attributes(attributes: Mapping[str, Any], name: Callable[[], str]) -> None:
    """For a group whose arrays are only the parts of something else."""
    for attribute, pattern, kind, remedy in _ATTRIBUTES if len(attributes) else ():
        value = attributes.get(attribute)
        value = value.decode(errors="replace") if isinstance(value, bytes) else value
        if isinstance(value, str) and re.fullmatch(pattern, value):
            raise ValueError(
                f"{name()} is {kind}, whose stored arrays are not its rows and columns, "
                f"so Headrace does not read it. {remedy}"
            )
