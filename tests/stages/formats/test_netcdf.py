"""netCDF files, against netCDF4 and xarray."""

import fcntl
import os
import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import netCDF4
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

from headrace.stages import Loader, concat, merge, open_data, subset, windows

FORMATS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA", "NETCDF4_CLASSIC", "NETCDF4"]
GRID = ("time", "lat", "lon")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def whole(reader):
    return reader.read(np.arange(len(reader)))


def days(numbers):
    return np.datetime64("2001-01-01", "ns") + np.array(numbers, "m8[D]")


def add_random_variable(file, name, rng):
    wide = ["u1", "u2", "u4", "i8"] * (file.data_model in ("NETCDF4", "NETCDF3_64BIT_DATA"))
    dtype = np.dtype(rng.choice(["i1", "i2", "i4", "f4", "f8", *wide]))
    options = {"fill_value": [None, None, 7, False][rng.integers(4)]}
    if file.data_model.startswith("NETCDF4") and rng.random() < 0.6:
        options |= {"zlib": rng.random() < 0.5, "chunksizes": (2, 2, 3)}
    variable = file.createVariable(name, dtype, ("time", *rng.permutation(GRID[1:])), **options)
    choices = {
        "missing_value": np.array([3, 4][: rng.integers(1, 3)], dtype),
        "valid_range": np.array([2, 90], dtype),
        "valid_min": dtype.type(5),
        "valid_max": [dtype.type(80), 70.5][rng.integers(2)],
        "scale_factor": [np.float32(0.5), 0.25][rng.integers(2)],
        "add_offset": [np.float32(10), -3.0][rng.integers(2)],
    } | ({"_Unsigned": "true"} if dtype.kind == "i" and dtype.itemsize < 4 else {})
    variable.setncatts({name: value for name, value in choices.items() if rng.random() < 0.25})
    variable.set_auto_maskandscale(False)
    values = rng.integers(-9 * (dtype.kind != "u"), 100, (5, *variable.shape[1:])).astype(dtype)
    if rng.random() < 0.5:
        values[rng.random(values.shape) < 0.2] = netCDF4.default_fillvals[dtype.str[1:]]
    variable[:5] = values


@pytest.mark.parametrize("kind", FORMATS)
def test_whatever_netcdf4_masks_is_nan(kind):
    rng = np.random.default_rng(FORMATS.index(kind))
    with netCDF4.Dataset("a.nc", "w", format=kind) as file:
        for name, size in zip(GRID, (None, 3, 4), strict=True):
            file.createDimension(name, size)
        for number in range(60):
            add_random_variable(file, f"v{number}", rng)
    rows = [4, 0, 1, 4]
    found = pickle.loads(pickle.dumps(open_data("a.nc"))).read(rows)
    as_xarray = open_data("a.nc", masked=False).read(rows)
    with warnings.catch_warnings(action="ignore"), netCDF4.Dataset("a.nc") as file:
        for name, variable in file.variables.items():
            # netCDF4 cannot make its array where a signed default fill value meets unsigned values.
            if "_Unsigned" not in vars(variable) or "_FillValue" in vars(variable):
                expected = variable[:].astype(float).filled(np.nan)[rows]
                assert_allclose(found[name], expected, rtol=1e-6, err_msg=str(variable))
    with warnings.catch_warnings(action="ignore"), xr.open_dataset("a.nc") as data:
        for name, values in data.items():
            assert_array_equal(
                as_xarray[name], values.values[rows], strict=True, err_msg=str(values.encoding)
            )


def test_integers_stay_integers_and_a_late_fill_value_is_no_number():
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("n", 900_000)
        file.createVariable("k", "i4", ("n",))[:] = np.ma.masked_equal(np.arange(900_000), 450_000)
    reader = open_data("a.nc")
    assert_array_equal(reader.read([3])["k"], np.int32([3]), strict=True)
    with pytest.raises(ValueError, match=r"'k' in 'a.nc' holds -2147483647.*masked=True"):
        reader[450_000]
    assert_array_equal(open_data("a.nc", masked=True).read([3, 450_000])["k"], [3, np.nan])


def test_groups_text_records_and_variables_that_end_early():
    with netCDF4.Dataset("a.nc", "w") as file:
        file.createDimension("time", None), file.createDimension("letters", 5), file.createDimension("x", 2)
        file.createVariable("time", "i4", ("time",))[:] = [0, 1, 5]
        group = file.createGroup("north")
        group.createVariable("short", "f4", ("time",))[:2] = [1, 2]
        group.createVariable("name", str, ("time",))[:] = np.array(["a", "é", ""], object)
        letters = np.array([b"owl", "émeu".encode(), b"owl"]).view("S1").reshape(3, 5)
        group.createVariable("kind", "S1", ("time", "letters"))[:] = letters
        pair = file.createCompoundType(np.dtype([("a", "i4"), ("b", "f4")]), "pair")
        group.createVariable("table", pair, ("time",))[:] = np.array([(1, 2)] * 3, pair.dtype)
        file.createVariable("x", "f4", ("time", "x"))[:] = np.ones((3, 2))
    short = open_data("a.nc", fields={"x": "north/short"})
    with Path("a.nc").open("rb") as holder:  # The library can then have no lock, as on some mounts.
        fcntl.flock(holder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        assert short[1]["x"] == 2
    found = whole(north := open_data("a.nc", group="north"))
    assert_array_equal(found.pop("short"), [1, 2, np.nan])
    assert {name: list(values) for name, values in found.items()} == {
        "name": ["a", "é", ""],
        "kind": ["owl", "émeu", "owl"],
        "table/a": [1] * 3,
        "table/b": [2] * 3,
    }
    assert len(windows(north, {"short": [0, 1]})) == 1
    reader = open_data("a.nc", fields={"samples": "x", "labels": "/north/kind"})
    assert (reader.fields["labels"].classes, reader[1]["samples"].tolist()) == (("owl", "émeu"), [1, 1])


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("names", ["a", "ab"])
@pytest.mark.parametrize("length", [None, 5])
def test_a_file_that_is_cut_off_is_refused(kind, names, length):
    with netCDF4.Dataset("a.nc", "w", format=kind) as file:
        file.createDimension("time", length)
        file.history = "made"
        for name in names:
            file.createVariable(name, "i2", ("time",))[:] = np.arange(5)
    reader = open_data("a.nc")
    assert reader[4]["a"] == 4
    for size in (Path("a.nc").stat().st_size - 3, 30):
        os.truncate("a.nc", size)
        with pytest.raises((OSError, ValueError), match=r"'a.nc'.* cut off"):
            open_data("a.nc")
    with pytest.raises(OSError, match=r"'a.nc' changed after it was opened"):
        reader[4]


@pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day", "julian"])
def test_files_join_by_their_decoded_times_and_months_make_no_gap(calendar):
    times = xr.date_range("1999-11-01", periods=9, freq="MS", calendar=calendar)
    data = xr.Dataset({"month": ("time", np.arange(9))}, {"time": times}).drop_isel(time=6)
    for name, part in {"c": slice(3), "a": slice(3, 4), "b": slice(4, None)}.items():
        data.isel(time=part).to_netcdf(f"{name}.nc")  # each counts from a date of its own
    reader = open_data("*.nc", fields={"samples": "month", "when": "time"})
    assert list(whole(reader)["when"]) == list(data.time.values)
    (batch,) = Loader(windows(reader, {"samples": [0, 1]}), 9, shuffle=False)
    assert batch["samples"][:, 0].tolist() == [0, 1, 2, 3, 4, 7]
    assert list(batch["when"]) == list(data.time.values[[0, 1, 2, 3, 4, 6]])
    earlier = open_data("*.nc", fields={"samples": "month", "when": "time"}, coordinates=False)
    assert (whole(earlier)["samples"].tolist(), earlier[0]["when"]) == ([3, 4, 5, 7, 8, 0, 1, 2], 0)


def test_times_that_make_no_dates_stay_numbers_and_calendars_must_agree():
    for name, attributes in {"a": {}, "b": {"calendar": "360_day"}}.items():
        time = ("t", [0, 1, 3], {"units": "months since 1960-01-01", **attributes})
        xr.Dataset({"v": ("t", [0, 1, 3])}, {"t": time}).to_netcdf(f"{name}.nc")
        assert whole(windows(open_data(f"{name}.nc"), {"v": [0, 1]}))["v"].tolist() == [[0, 1]]
    with pytest.raises(ValueError, match=r"'months since 1960-01-01' in 'a.nc' and '360_day' in 'b.nc'"):
        open_data("*.nc")


def test_the_members_of_an_ensemble_are_not_spliced():
    for year in (0, 1):
        for member in (0, 1):
            data = xr.Dataset({"member": ("time", [member] * 2)}, {"time": days([2 * year, 2 * year + 1])})
            data.to_netcdf(f"{year}_{member}.nc")
    assert whole(windows(open_data("*.nc"), {"member": [0, 1]}))["member"].tolist() == [[0, 0], [1, 1]] * 2


def atmosphere(seed, numbers):
    rng, count = np.random.default_rng(seed), len(numbers)
    return xr.Dataset(
        {
            "surface": (GRID, rng.random((count, 3, 3))),
            "wind": (("level", "lon", "time", "lat"), rng.random((2, 3, count, 3))),
            "land": (GRID[1:], rng.random((3, 3))),
            "sun": ("time", rng.random(count)),
        },
        {"time": days(numbers), "level": [850, 500], "lat": [-30.1, 0, 30.1], "lon": [0.0, 120, 240]},
    )


def channels(data):
    parts = [data.surface, *data.wind, data.land, data.sun, data.lat]
    return np.stack([part.broadcast_like(data.surface).transpose(*GRID) for part in parts], axis=1)


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_64BIT", "zarr"])
def test_levels_and_static_fields_stack_on_the_grid_of_the_first_file(kind):
    rng, parts = np.random.default_rng(0), [atmosphere(n, [2 * n, 2 * n + 1]) for n in range(4)]
    for number, part in enumerate(parts):
        if number:
            part = part.isel({name: rng.permutation(part.sizes[name]) for name in ("level", "lat", "lon")})
            part = part.transpose(*rng.permutation(list(part.dims)))
            part = part.assign_coords(lat=part.lat.astype("float32"))
        if kind == "zarr":
            part.to_zarr(f"{9 - number}.data", consolidated=False, zarr_format=2 + number % 2)
        else:
            part.to_netcdf(f"{9 - number}.data", format=kind)
    fields = {"samples": ["surface", "wind", "land", "sun", "lat"], "wind": "wind"}
    found = whole(pickle.loads(pickle.dumps(open_data("*.data", fields=fields, stack=True))))
    assert_allclose(found["samples"], np.concatenate([channels(part) for part in parts]), rtol=1e-7)
    assert_array_equal(found["wind"], np.concatenate([part.wind.transpose("time", ...) for part in parts]))
    assert list(open_data("*.data").fields) == list(open_data("9.data").fields)
    assert set(open_data("*.data").fields) == {"surface", "wind", "sun"}


def test_renamed_dimensions_and_tiles_without_times_are_aligned():
    atmosphere(0, [0]).to_netcdf("a.nc")
    atmosphere(0, [1]).isel(lat=slice(None, None, -1)).rename(lat="y", time="valid").to_netcdf("b.nc")
    first, second = whole(open_data("*.nc"))["surface"]
    assert_array_equal(first, second)
    assert_array_equal(open_data("*.nc", fields={"x": "surface"}, coordinates=False)[1]["x"], first[::-1])
    for number, places in enumerate([[0, 1], [6, 5]]):
        xr.Dataset({"v": (("n", "y"), [places])}, {"y": places}).to_netcdf(f"{number}.tile")
    assert whole(open_data("*.tile"))["v"].tolist() == [[0, 1], [5, 6]]
    xr.Dataset({"v": (("y", "n"), np.eye(2))}).to_netcdf("2.tile")
    with pytest.raises(ValueError, match=r"along \('n', 'y'\) in '0.tile' and \('y', 'n'\)"):
        open_data("*.tile")


def test_other_grids_are_refused_by_name():
    atmosphere(0, [0]).to_netcdf("a.nc")
    atmosphere(0, [1]).assign_coords(lon=[-120.0, 0, 100]).to_netcdf("b.nc")
    with pytest.raises(ValueError, match=r"'lon' is \[.*240.\] in 'a.nc' and \[-120.*coordinates=False"):
        open_data("*.nc")
    assert len(open_data("*.nc", fields={"samples": "sun"})) == 2
    for day, step in enumerate([1, -1]):
        curved = {"time": days([day]), "lat": (("y", "x"), np.arange(4.0).reshape(2, 2)[::step])}
        xr.Dataset({"v": (("time", "y", "x"), np.ones((1, 2, 2)))}, curved).to_netcdf(f"{day}.cdf")
    with pytest.raises(ValueError, match="the coordinate 'lat'"):
        open_data("*.cdf")


def test_threads_and_forked_children_share_the_library():
    data = atmosphere(0, range(40))
    data.to_netcdf("4.nc")
    # With records along another axis than the samples, the library itself reads them.
    data.transpose("lat", ...).to_netcdf("3.nc", format="NETCDF3_64BIT", unlimited_dims="lat")
    expected = data.surface.values
    with xr.open_dataset("3.nc") as lazy, ThreadPoolExecutor(4) as threads:
        readers = [open_data("3.nc", dimension="time"), open_data(lazy)]

        def is_right(row):
            chosen = [*readers, open_data("4.nc")] if row % 8 == 0 else readers
            return all(np.array_equal(each[row]["surface"], expected[row]) for each in chosen)

        answers = threads.map(is_right, range(40))
        for _ in range(3):
            with warnings.catch_warnings(action="ignore"):
                if not (child := os.fork()):
                    try:
                        os._exit(0 if all(map(is_right, range(1, 8))) else 1)
                    finally:
                        os._exit(2)
            assert os.waitpid(child, 0)[1] == 0
        assert all(answers)


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_64BIT", "zarr"])
def test_dates_on_a_grid_and_missing_dates(kind):
    times = days([0, 1, "NaT", 3, 4])
    data = xr.Dataset({"seen": (("time", "x"), np.stack([times, times[::-1]], 1))}, {"time": times})
    encoding = {name: {"dtype": "i4", "_FillValue": -1} for name in ("time", "seen")}
    if kind == "zarr":
        data.to_zarr("a", encoding=encoding, consolidated=False)
    else:
        data.to_netcdf("a", encoding=encoding, format=kind)
    reader = open_data("a")
    assert_array_equal(whole(reader)["seen"], data.seen.values, strict=True)
    assert np.isnat(reader[2]["seen"]).all()
    assert len(windows(reader, {"seen": [0, 1]})) == 2


@pytest.mark.parametrize("time", ["time", "n"])
def test_longitudes_from_either_meridian_are_aligned(time):
    for day, places in enumerate([[0.1, 120.1, 240.1], np.float32([-119.9, 0.1, 120.1])]):
        data = xr.Dataset({"v": ((time, "lon"), [np.round(places) % 360])}, {"lon": places, time: [day]})
        data.to_netcdf(f"{day}.nc")
    assert whole(open_data("*.nc"))["v"].tolist() == [[0, 120, 240]] * 2


def test_concat_and_merge_take_other_places_but_not_another_order():
    data, fields = atmosphere(0, [0, 1]), {"samples": ["surface", "land"]}
    data.to_netcdf("a.nc")
    data.assign(surface=data.surface + 1).to_netcdf("b.nc")
    first = subset(open_data(["a.nc", "b.nc"], fields=fields, stack=True), first=1)

    def joined(other, **options):
        return concat(first, open_data(other, fields=fields, stack=True, **options))

    assert len(joined(data)) == len(joined(data.assign_coords(lat=[40, 50, 60]))) == 3
    for other, said in [
        (data.isel(lat=[2, 1, 0]), "the coordinate 'lat'"),
        (data.assign_coords(lat=[60, 50, 40]), "the coordinate 'lat'"),
        (data.assign_coords(lon=[-120, 0, 120]), "the coordinate 'lon'"),
        (data.transpose("time", "lon", ...), r"along \['lat', 'lon'.*and \['lon', 'lat'"),
    ]:
        with pytest.raises(ValueError, match=said):
            joined(other)
        assert len(joined(other, coordinates=False, dimension="time")) == 3
    assert len(merge(open_data(data.surface), open_data(data.wind))) == 2
    with pytest.raises(ValueError, match="the coordinate 'lat'"):
        merge(open_data(data.surface), open_data(data.wind.isel(lat=[2, 1, 0])))


@pytest.mark.parametrize("write", ["to_netcdf", "to_zarr"])
def test_bounds_and_durations_mean_the_same_in_files_with_other_units(write):
    leads = np.array([1, 2], "m8[D]").astype("m8[ns]")
    for day, unit in enumerate(["hours", "days"]):
        time = ("time", days([day]), {"bounds": "ends"})
        data = xr.Dataset({"ends": (("time", "end"), [days([day, day + 1])])}, {"time": time, "step": leads})
        data["lead"] = ("time", "step"), [leads]
        data.time.encoding["units"] = f"{unit} since 199{day}-01-01"
        encoding = {name: {"units": unit} for name in ("step", "lead")}
        getattr(data, write)(
            f"{day}.data", encoding=encoding, **{"consolidated": False} if write == "to_zarr" else {}
        )
    found = whole(open_data("*.data", fields={"ends": "ends", "lead": "lead"}))
    assert_array_equal(found["ends"], [days([0, 1]), days([1, 2])])
    assert_array_equal(found["lead"], [leads] * 2)


def test_dates_that_numpy_cannot_hold_do_not_turn_the_others_into_numbers():
    for year in (2200, 2300):
        time = ("time", [0], {"units": f"days since {year}-01-01"})
        xr.Dataset(coords={"time": time}).to_netcdf(f"{year}.nc")
    with pytest.raises(ValueError, match=r"'time' is datetime64.* and object"):
        open_data("*.nc")


def test_a_mask_for_each_series_of_images_makes_those_the_samples():
    masks = np.arange(8).reshape(2, 2, 2)
    arrays = {
        "bands": (("plot", "time", "y", "x"), np.ones((2, 3, 2, 2))),
        "crop": (("plot", "y", "x"), masks),
    }
    xr.Dataset(arrays, {"time": days(range(3))}).to_netcdf("a.nc")
    assert_array_equal(
        whole(open_data("a.nc", fields={"samples": "bands", "labels": "crop"}))["labels"], masks
    )


def test_the_rows_of_a_map_at_one_time_are_no_samples():
    data = atmosphere(0, [0, 1])[["surface"]]
    for step in range(2):
        data.isel(time=step).to_netcdf(f"{step}.nc")
    with pytest.raises(ValueError, match=r"a single 'time'.*open_mfdataset.*dimension='lat'"):
        open_data("*.nc")
    assert len(open_data("*.nc", dimension="lat")) == 6
    with xr.open_mfdataset("*.nc", combine="nested", concat_dim="time") as joined:
        assert_array_equal(whole(open_data(joined))["surface"], data.surface)


def test_a_valid_range_of_the_unpacked_values_does_not_blank_them():
    attributes = {"scale_factor": 0.01, "add_offset": 300.0, "valid_range": np.float32([150, 350])}
    xr.Dataset({"air": (("n", "x"), np.int16([[-1000, 200, 1000]]), attributes)}).to_netcdf("a.nc")
    with pytest.raises(ValueError, match=r"valid range of 'air'.*masked=False"):
        open_data("a.nc")
    assert_allclose(open_data("a.nc", masked=False)[0]["air"], [290, 302, 310])
    assert_allclose(open_data("a.nc", masked=True)[0]["air"], [np.nan, 302, np.nan])
