"""xarray's objects, and the choice of the samples' dimension."""

import os
import pickle
import subprocess
import sys

import dask.array
import h5py
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_array_equal

from headrace.stages import Loader, concat, open_data, windows

VALUES = np.arange(2 * 7 * 3.0).reshape(2, 7, 3)
DATA = xr.Dataset(
    {"rain": (("lat", "valid", "lon"), VALUES), "kind": ("valid", np.array(list("abababa"), object))},
    {"valid": np.datetime64("2001-01-01", "ns") + np.array([0, 1, 2, 3, 9, 10, 11], "m8[h]"), "height": 2.0},
)


@pytest.mark.parametrize("chunks", ["loaded", None, {"valid": (4, 3)}])
def test_a_dataset_reads_as_xarray_has_it(tmp_path, chunks):
    packed = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1, "chunksizes": (2, 4, 3)}
    DATA.to_netcdf(tmp_path / "a.nc", encoding={"rain": packed})
    with xr.open_dataset(tmp_path / "a.nc", chunks=None if chunks == "loaded" else chunks) as data:
        data = data.load() if chunks == "loaded" else data.chunk(valid=(3, 1, 3)) if chunks else data
        reader = pickle.loads(pickle.dumps(open_data(data, fields={"samples": "rain", "labels": "kind"})))
        for rows in ([6, 0, 6, 3], [2, 3, 4]):
            assert_array_equal(reader.read(rows)["samples"], VALUES.transpose(1, 0, 2)[rows], strict=True)
        assert reader.fields["labels"].classes == ("a", "b")
        assert sum(len(batch["labels"]) for batch in Loader(windows(reader, {"samples": [0, 1]}), 2)) == 5
        assert list(open_data(data).fields) == ["rain", "kind"]
        if chunks != "loaded":
            assert reader.chunks.tolist() == ([0, 3, 4] if chunks else [0, 4])
            os.utime(tmp_path / "a.nc", (0, 0))
            with pytest.raises(OSError, match="changed after it was opened"):
                reader[0]


def test_only_the_chunks_that_are_read_are_computed():
    computed = []

    def block(block_id):
        computed.append(block_id[0])
        return np.full(2, block_id[0])

    lazy = dask.array.map_blocks(block, chunks=((2,) * 5,), meta=np.empty(0, int))
    reader = open_data(xr.DataArray(lazy, dims="time").rename(None))
    assert computed == []
    assert reader.read([9, 2, 3])["samples"].tolist() == [4, 1, 1]
    assert sorted(computed) == [1, 4]


def test_stacked_dimensions_give_the_samples():
    cells = DATA.rain.stack(cell=("lat", "valid"))
    reader = open_data(cells, dimension="cell")
    assert_array_equal(reader.read(np.arange(14))["rain"], cells.T)
    assert len(windows(reader, {"rain": [0, 1]})) == 10


def test_the_samples_dimension():
    assert (len(open_data(DATA.rain)), len(open_data(DATA.rain, dimension="lon"))) == (7, 3)
    assert len(open_data(DATA.rain, coordinates=False)) == len(open_data(DATA.rain, dimension=0)) == 2
    recordings = xr.Dataset({"sound": (("clip", "time"), np.ones((3, 5))), "bird": ("clip", [0, 1, 0])})
    assert (len(open_data(recordings)), len(open_data(recordings.sound))) == (3, 5)


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        ({"u": "x y", "v": "y x"}, {}, "'x' in 'u'; 'y' in 'v'"),
        ({"u": "time y x", "v": "time y x_v"}, {"stack": True}, "not lie on one grid.*'x_v'"),
        ({"u": "time z y x", "v": "time z y_v x"}, {"stack": True}, "not lie on one grid"),
        ({"u": "n y x", "v": "y x"}, {"stack": True}, "not lie on one grid"),
        ({"u": "time y x", "v": "z"}, {"stack": True}, "not lie on one grid"),
        ({"u": "time x", "v": "Time x"}, {"stack": True}, "'v' .* lies along the time 'Time'"),
        ({"u": "time"}, {"group": "a"}, "no option 'group' for xarray's objects"),
    ],
)
def test_what_does_not_fit_is_named(variables, options, message):
    data = xr.Dataset({k: (v.split(), np.ones([2] * len(v.split()))) for k, v in variables.items()})
    with pytest.raises((ValueError, TypeError), match=message):
        open_data(data, fields={"samples": ["u", "v"]} if "stack" in options else None, **options)


def test_an_xarray_object_is_no_reader():
    with pytest.raises(TypeError, match="pass open_data"):
        windows(DATA.rain, {"samples": [0, 1]})


def test_levels_stack_without_names():
    data = {"surface": VALUES, "levels": np.stack([VALUES + 1, VALUES + 2], axis=1)}
    reader = open_data(data, fields={"samples": list(data)}, stack=True)
    assert_array_equal(reader[1]["samples"], [VALUES[1] + n for n in range(3)])


@pytest.mark.parametrize("stack", [False, True, "concat"])
def test_large_integers_beside_floats_lose_no_digits(stack):
    data = {"id": np.array([2**53, -(2**60), 2**53 + 1]), "x": np.ones(3, "float32")}
    if stack == "concat":
        reader = concat(*data.values())
    else:
        reader = open_data(data, fields={"samples": ["id", "x"]}, stack=stack)
    assert np.ravel(reader[1]["samples"])[0] == -(2**60)
    with pytest.raises(
        ValueError, match="holds 9007199254740993, which as float64 would be 9007199254740992"
    ):
        reader[2]


def test_plain_hdf5_and_zarr_do_without_xarray(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = VALUES
    group = zarr.create_group(tmp_path / "a.zarr")
    group.create_array("x", data=VALUES, dimension_names=["y", "time", "x"])
    program = """if True:
        import sys
        from headrace.stages import open_data
        shapes = [open_data(name)[1]["x"].shape for name in ("a.h5", "a.zarr")]
        print(shapes, {"xarray", "netCDF4"} & set(sys.modules))
    """
    said = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert said == "[(7, 3), (2, 3)] set()\n"
