"""`dimension=` in every array format."""

import pickle

import h5py
import numpy as np
import pytest
import torch
import zarr

from headrace.stages import open_data

VALUES = np.arange(5 * 7 * 6, dtype="float32").reshape(5, 7, 6)
LAYOUTS = {
    "contiguous": {},
    "chunks": {"chunks": (2, 3, 4)},
    "thin chunks": {"chunks": (1, 1, 4)},
    "gzip": {"chunks": (2, 3, 4), "compression": "gzip", "shuffle": True},
    "lzf": {"chunks": (2, 3, 4), "compression": "lzf"},
    "growing": {"chunks": (2, 3, 4), "maxshape": (5, None, 6)},
}


def saved(kind, folder):
    if kind in LAYOUTS:
        with h5py.File(folder / "a.h5", "w") as file:
            file.create_dataset("samples", data=VALUES, **LAYOUTS[kind])
    elif kind == "npz":
        np.savez(folder / "a.npz", samples=VALUES)
    elif kind == "zarr":
        zarr.create_array(folder / "a.zarr", data=VALUES, chunks=(2, 3, 4))
    elif kind in "CF":
        np.save(folder / "a.npy", np.asarray(VALUES, order=kind))
    else:
        return VALUES if kind == "array" else {"samples": torch.from_numpy(VALUES)}
    return next(folder.iterdir())


@pytest.mark.parametrize("kind", [*LAYOUTS, "npz", "zarr", "C", "F", "array", "tensor"])
def test_samples_lie_along_any_axis(kind, tmp_path):
    data = saved(kind, tmp_path)
    for axis in (0, 1, 2, -1):
        reader = pickle.loads(pickle.dumps(open_data(data, dimension=axis)))
        assert len(reader) == VALUES.shape[axis]
        for rows in ([4, 0, 4, 1], [1, 2, 3], []):
            found = reader.read(rows)["samples"]
            np.testing.assert_array_equal(found, np.moveaxis(VALUES, axis, 0)[rows], strict=True)
            assert found.flags.c_contiguous
    for wrong in (3, "time", True):
        with pytest.raises(ValueError, match=f"3 dimensions with no names, so dimension={wrong!r} cannot"):
            open_data(data, dimension=wrong)


def test_hdf5_labels_name_an_axis_and_unwritten_chunks_are_filled(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", (5, 7, 6), "f4", chunks=(2, 3, 4), fillvalue=-1)
        dataset[:2, 3:] = VALUES[:2, 3:]
        dataset.dims[1].label = "event"
        expected = np.moveaxis(dataset[:], 1, 0)
    assert open_data(tmp_path / "a.h5", dimension="event").read(range(7))["x"].tolist() == expected.tolist()
