"""One small data set in each format and layout. Row i of `samples` begins with the value i."""

import io
import shutil
import tarfile

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import zarr
from PIL import Image

from headrace.stages import open_data

SIZE = 24
ROWS = np.arange(SIZE, dtype=np.uint8).repeat(48).reshape(SIZE, 48)
IMAGE_KINDS = ("png", "bmp", "tiff", "gif", "webp", "jpeg")


def picture(row):
    file, kind = io.BytesIO(), IMAGE_KINDS[row % len(IMAGE_KINDS)]
    Image.new("L", (8, 8), row).save(file, kind, lossless=True, quality=100)
    return kind, file.getvalue()


def write_zarr(folder):
    zarr.create_array(folder / "v3.zarr", data=ROWS, chunks=(2, 48), shards=(8, 48))
    zarr.create_array(folder / "v2.zarr", data=ROWS, chunks=(5, 48), zarr_format=2)
    zarr.create_array(folder / "whole.zarr", data=ROWS, chunks=(5, 48), config={"write_empty_chunks": True})
    zarr.create_array(folder / "text.zarr", shape=(SIZE,), dtype=str, chunks=(5,))[:] = ROWS[:, 0].astype(str)
    shutil.make_archive(str(folder / "zarr"), "zip", folder / "v2.zarr")


def write_hdf5(folder):
    layouts = {"plain": {}, "gzip": {"compression": "gzip"}, "lzf": {"compression": "lzf"}}
    for name, options in layouts.items():
        with h5py.File(folder / f"{name}.h5", "w") as file:
            file.create_dataset("samples", data=ROWS, chunks=(2, 48) if options else None, **options)
    with h5py.File(folder / "groups.h5", "w") as file:
        for number, row in enumerate(ROWS):
            file[f"s{number:02}/samples"] = row
    ids = " ".join(f"s{number:02}" for number in range(SIZE))
    (folder / "list.txt").write_text(f"MULTI-SAMPLE_INCLUSION_V2\n{SIZE} 1\n.\ngroups.h5 {SIZE} {ids}\n")


def write_images(folder):
    (folder / "images" / "grey").mkdir(parents=True)
    with tarfile.open(folder / "a.tar", "w") as plain, tarfile.open(folder / "a.tar.gz", "w:gz") as packed:
        for row in range(SIZE):
            kind, data = picture(row)
            (file := folder / "images" / "grey" / f"{row:02}.{kind}").write_bytes(data)
            plain.add(file, file.name)
            packed.add(file, file.name)
    files = [{"bytes": picture(row)[1], "path": None} for row in range(SIZE)]
    pq.write_table(pa.table({"samples": files}), folder / "images.parquet", row_group_size=5)


def write_all(folder):
    np.save(folder / "a.npy", ROWS)
    np.savez_compressed(folder / "a.npz", samples=ROWS)
    (folder / "a-idx2-ubyte").write_bytes(bytes([0, 0, 8, 2, 0, 0, 0, SIZE, 0, 0, 0, 48]) + ROWS.tobytes())
    (folder / "a.csv").write_text("samples,other\n" + "".join(f"{row},1\n" for row in range(SIZE)))
    table = pa.table({"samples": ROWS.tolist(), "names": ROWS[:, 0].astype(str), "ids": ROWS[:, 0]})
    pq.write_table(table, folder / "a.parquet", row_group_size=5)
    for write in write_zarr, write_hdf5, write_images:
        write(folder)
    return folder


ZARR = ["v3.zarr", "v2.zarr", "whole.zarr", "text.zarr", "zarr.zip"]
HDF5 = ["plain.h5", "gzip.h5", "lzf.h5", "groups.h5", "list.txt"]
IMAGES = ["images", "a.tar", "a.tar.gz", "images.parquet"]
NAMES = ["a.npy", "a.npz", "a-idx2-ubyte", "a.csv", "a.parquet", *ZARR, *HDF5, *IMAGES]


def opened(folder, name):
    return open_data(folder / name, **{"strict": True} if name == "whole.zarr" else {})


def number_of(sample):
    return int(np.ravel(sample["samples"])[0])
