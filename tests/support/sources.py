"""A small source in each built-in format."""

import io
import shutil
import struct
import tarfile
import time
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from PIL import Image

ROWS = 8


def filled(value, width=4):
    return np.full((ROWS, width), value, "u1")


# Each writes a source into a folder, and gives what to open and the file that holds its last row.


def npy(folder, value):
    np.save(path := folder / "a.npy", filled(value))
    return path, path


def npz(folder, value):
    np.savez(path := folder / "a.npz", filled(value, 2**21 + 1))
    return path, path


def idx(folder, value):
    (path := folder / "a.idx").write_bytes(
        struct.pack(">4B2I", 0, 0, 8, 2, ROWS, 4) + filled(value).tobytes()
    )
    return path, path


def hdf5(folder, value, **options):
    with h5py.File(path := folder / "a.h5", "w") as file:
        file.create_dataset("samples", data=filled(value), **options)
    return path, path


def hdf5_gzip(folder, value):
    return hdf5(folder, value, chunks=(2, 4), compression="gzip")


def hdf5_lzf(folder, value):
    return hdf5(folder, value, chunks=(2, 4), compression="lzf")


def hdf5_external(folder, value):
    (raw := folder / "a.raw").touch()
    return hdf5(folder, value, external=[(str(raw), 0, ROWS * 4)])[0], raw


def hdf5_link(folder, value):
    with h5py.File(path := folder / "link.h5", "w") as file:
        file["samples"] = h5py.ExternalLink("a.h5", "samples")
    return path, hdf5_lzf(folder, value)[1]


def hdf5_virtual(folder, value, source=hdf5):
    inner, holder = source(folder, value)
    layout = h5py.VirtualLayout((ROWS, 4), "u1")
    layout[:] = h5py.VirtualSource(inner.name, "samples", (ROWS, 4))
    with h5py.File(path := folder / f"over-{inner.name}", "w") as file:
        file.create_virtual_dataset("samples", layout)
    return path, holder


def hdf5_virtual_twice(folder, value):
    return hdf5_virtual(folder, value, hdf5_virtual)


def hdf5_groups(folder, value):
    with h5py.File(path := folder / "a.h5", "w") as file:
        for number, row in enumerate(filled(value)):
            file[f"s{number}/samples"] = row
    return path, path


def hdf5_linked_groups(folder, value):
    with h5py.File(path := folder / "link.h5", "w") as file:
        for number in range(ROWS):
            file[f"s{number}"] = h5py.ExternalLink("a.h5", f"s{number}")
    return path, hdf5_groups(folder, value)[1]


def parquet(folder, value):
    pq.write_table(pa.table({"samples": filled(value)[:, 0]}), path := folder / "a.parquet", row_group_size=2)
    return path, path


def tar(folder, value):
    with tarfile.open(path := folder / "a.tar", "w") as archive:
        for number, row in enumerate(filled(value)):
            np.save(data := io.BytesIO(), row)
            header = tarfile.TarInfo(f"{number}.npy")
            header.size = data.tell()
            archive.addfile(header, io.BytesIO(data.getvalue()))
    return path, path


def image_folder(folder, value):
    (folder / "images").mkdir()
    for number in range(ROWS):
        Image.new("L", (2, 2), value).save(path := folder / "images" / f"{number}.png")
    return folder / "images", path


def image_list(folder, value):
    (path := folder / "a.txt").write_text("".join(f"images/{number}.png 0\n" for number in range(ROWS)))
    return path, image_folder(folder, value)[1]


def sample_list(folder, value):
    (path := folder / "list.txt").write_text(f"CONDUIT_HDF5_EXCLUSION\n{ROWS} 0 1\n.\na.npy {ROWS} 0\n")
    return path, npy(folder, value)[1]


def zarr_array(folder, value, **options):
    zarr.create_array(path := folder / "a.zarr", data=filled(value), chunks=(2, 4), overwrite=True, **options)
    return path, path / "c/3/0"


def zarr_2(folder, value):
    return zarr_array(folder, value, zarr_format=2)[0], folder / "a.zarr/3.0"


def zarr_shards(folder, value):
    return zarr_array(folder, value, shards=(4, 4))[0], folder / "a.zarr/c/1/0"


def zarr_group(folder, value):
    zarr.open_group(path := folder / "a.zarr", mode="w").create_array(
        "samples", data=filled(value), chunks=(2, 4)
    )
    return path, path / "samples/c/3/0"


def zarr_zip(folder, value):
    path = Path(shutil.make_archive(folder / "a", "zip", zarr_array(folder, value)[0]))
    return path, path


ZARRS = [zarr_array, zarr_2, zarr_shards, zarr_group]
SOURCES = [
    npy,
    npz,
    idx,
    hdf5,
    hdf5_gzip,
    hdf5_lzf,
    hdf5_external,
    hdf5_link,
    hdf5_virtual,
    hdf5_virtual_twice,
]
SOURCES += [
    hdf5_groups,
    hdf5_linked_groups,
    parquet,
    tar,
    image_folder,
    image_list,
    sample_list,
    zarr_zip,
    *ZARRS,
]


def tick():
    """File times move in steps of up to 10 ms."""
    time.sleep(0.011)


def written(folder, source, value=1):
    folder.mkdir()
    paths = source(folder, value)
    tick()
    return paths
