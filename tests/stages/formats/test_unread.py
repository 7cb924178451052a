import gzip
import pickle
import sqlite3
import zipfile
from contextlib import closing

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest
import torch
import zarr

from headrace.stages import open_data


def workbook(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("[Content_Types].xml", "<Types/>")


def database(path):
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("create table birds (name)")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x0e\x03\x13\x01\0\x10", "HDF4.*h4toh5"),
        (b"GRIB\0\0\0\2\0\0\0\0", "GRIB.*cfgrib"),
        (b"HTXA50 KWBC 010000\r\r\nGRIB\0\x20\0\1", "GRIB"),
        (b"SIMPLE  =                    T".ljust(2880), "FITS.*astropy"),
        (gzip.compress(b"SIMPLE  =                    T".ljust(2880)), "FITS"),
        (bytes(128) + b"DICM\2\0", "DICOM.*pydicom"),
        (b"II*\0".ljust(128, b"\0") + b"DICM\2\0", "DICOM"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "Excel"),
        (workbook, "Excel.*CSV"),
        (pickle.dumps([1, 2]), "a pickle"),
        (gzip.compress(pickle.dumps([1, 2], 2)), "a pickle"),
        (lambda path: torch.save(torch.ones(2), path), r"torch\.save.*torch\.load"),
        (lambda path: torch.save(torch.ones(2), path, _use_new_zipfile_serialization=False), r"torch\.save"),
        (lambda path: pa.feather.write_feather(pa.table({"a": [1]}), path), "Feather"),
        (database, "SQLite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_are_refused_by_name(tmp_path, content, message):
    path = tmp_path / "data.bin"
    content(path) if callable(content) else path.write_bytes(content)
    with pytest.raises(ValueError, match=rf"data\.bin' is .*{message}"):
        open_data(path)


@pytest.mark.parametrize(
    "options",
    [{}, {"group": "X1"}, {"fields": {"samples": "X1"}}, {"fields": {"samples": "X1/data"}}],
    ids=str,
)
@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"pandas_type": np.bytes_("frame")}, "pandas' fixed format.*read_hdf"),
        ({"pandas_type": np.bytes_("frame_table")}, "pandas' table format.*read_hdf"),
        ({"encoding-type": "csr_matrix"}, "sparse matrix of AnnData's.*toarray"),
    ],
)
def test_layouts_within_hdf5_are_refused_by_name_but_not_their_neighbours(
    tmp_path, attributes, message, options
):
    with h5py.File(path := tmp_path / "data.h5", "w") as file:
        file["dense"] = np.ones((3, 2))
        for name in ("X1", "X2"):
            file[f"{name}/data"] = np.ones(3)
            file[name].attrs.update(attributes)
    with pytest.raises(ValueError, match=f"'/X1' in .*{message}"):
        open_data(path, **options)
    assert len(open_data(path, fields={"samples": "dense"})) == 3


@pytest.mark.parametrize("version", [2, 3])
def test_a_sparse_matrix_in_zarr_is_refused_by_name_but_not_its_neighbours(tmp_path, version):
    root = zarr.create_group(path := tmp_path / "cells.zarr", zarr_format=version)
    root["dense"] = np.ones((3, 2))
    root.create_group("X", attributes={"encoding-type": "csr_matrix"})["data"] = np.ones(3)
    for source, fields in [(path, None), (path, {"samples": "X"}), (path / "X", None)]:
        with pytest.raises(ValueError, match=r"X.* is a sparse matrix of AnnData's.*toarray"):
            open_data(source, fields=fields)
    assert len(open_data(path, fields={"samples": "dense"})) == 3
