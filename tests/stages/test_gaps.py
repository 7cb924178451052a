"""Windows, gaps in time, and the ends of files."""

import itertools

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from headrace.scripts import main
from headrace.stages import concat, merge, open_data, split, subset, windows

PAIR = {"samples": [0, 1]}


def series(hours):
    times = np.datetime64("2001-01-01", "ns") + np.array(hours, "m8[h]")
    return open_data(xr.DataArray(np.array(hours), {"time": times}, "time"))


def joined_as(kind, parts, folder):
    for n, part in enumerate(parts):
        if kind == "zarr":
            part.to_zarr(folder / str(n), consolidated=False, zarr_format=2)
        elif kind != "xarray":
            part.to_netcdf(folder / str(n), format=kind)
    return concat(*map(open_data, parts)) if kind == "xarray" else open_data(folder / "*")


def found(reader, **options):
    reader = windows(reader, PAIR, **options)
    return reader.read(np.arange(len(reader)))["samples"].tolist()


@given(
    lengths=st.lists(st.integers(1, 7), max_size=3),
    offsets=st.lists(st.integers(-2, 2), min_size=1, max_size=2),
    stride=st.integers(1, 3),
    cut=st.integers(1, 7),
)
def test_windows_are_those_within_each_run(lengths, offsets, stride, cut):
    runs = [range(100 * n, 100 * n + length) for n, length in enumerate([*lengths, 8])]
    hours, low, high = list(itertools.chain(*runs)), min(0, *offsets), max(0, *offsets)
    reader = windows(concat(series(hours[:cut]), series(hours[cut:])), {"samples": offsets}, stride=stride)
    own = [hour for run in runs for hour in range(run.start - low, run.stop - high, stride)]
    assert reader.read(np.arange(len(reader)))["samples"].tolist() == np.add.outer(own, offsets).tolist()


def test_gaps_hold_through_views():
    data = series([0, 1, 2, 3, 4, 10, 11, 12, 20, 21])
    assert found(subset(data, first=7)) == [[0, 1], [1, 2], [2, 3], [3, 4], [10, 11]]
    assert found(subset(data, indices=[0, 2, 4, 5, 7])) == [[0, 2], [2, 4], [10, 12]]
    assert found(subset(data, indices=[0, 1, 3, 4])) == [[0, 1], [3, 4]]
    parts = split(data, shuffle=False, validation=0.5, test=0.2)
    assert found(parts["validation"]) == [[3, 4], [10, 11], [11, 12]]
    assert found(concat(*parts.values())) == found(data) == found(merge({"other": np.arange(10)}, data))
    assert found(concat(parts["train"], parts["test"])) == [[0, 1], [1, 2], [20, 21]]
    assert found(windows(data, PAIR), stride=2) == [[[0, 1], [1, 2]], [[2, 3], [3, 4]], [[10, 11], [11, 12]]]
    assert len(found(data, across=True)) == 9
    with pytest.raises(ValueError, match=r"at most 1 between two gaps.*across=True"):
        found(split(subset(data, first=6), shuffle=False, validation=0.34)["validation"])


def test_time_that_stands_still_or_runs_backwards():
    assert found(series([0, 1, 1, 2])) == [[0, 1], [1, 2]]
    assert found(series([9, 8, 2, 1, 0])) == [[9, 8], [2, 1], [1, 0]]
    with pytest.raises(ValueError, match="at most 1 between two gaps"):  # two stations in turn
        found(series([0, 0, 1, 1, 2, 2]))


def test_a_converted_store_keeps_its_gaps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, hours in {"a": [0, 1, 5, 6], "b": [7, 8]}.items():
        data = xr.Dataset(
            {"samples": ("time", hours), "times": ("time", np.ones(len(hours)))}, {"time": hours}
        )
        data.to_netcdf(f"{name}.nc")
        np.save(f"{name}.npy", hours)
        assert main(["convert", f"{name}.nc", f"{name}.zarr"]) == 0
    assert found(open_data("*.zarr")) == [[0, 1], [5, 6], [6, 7], [7, 8]]
    assert list(open_data("a.zarr", dimension=0).fields) == ["samples", "times"]
    assert open_data("a.zarr")[2] == {"samples": 5, "times": 1}
    assert main(["convert", "*.npy", "both"]) == 0
    assert found(open_data("both")) == [[0, 1], [1, 5], [5, 6], [7, 8]]


def dated(hours, **singles):
    times = np.datetime64("2001-01-01", "ns") + np.array(hours, "m8[h]")
    return xr.Dataset({"samples": ("time", hours)}, {"time": times, **singles})


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_64BIT", "zarr", "xarray"])
@pytest.mark.parametrize(
    "values",
    [
        (1, 1.0, 2),
        (0.1, np.float32(0.1), 0.2),
        ("r1", "r1", "r2"),
        np.array([1, 1, 2], "M8[D]").astype("M8[s]"),
    ],
    ids=["members", "levels", "names", "dates"],
)
def test_no_window_spans_files_that_differ_in_a_scalar_coordinate(tmp_path, kind, values):
    parts = [dated([2 * n, 2 * n + 1], which=value) for n, value in enumerate(values)]
    assert found(joined_as(kind, parts, tmp_path)) == [[0, 1], [1, 2], [2, 3], [4, 5]]


def test_scalar_coordinates_hold_through_views_and_convert(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for n in range(4):
        dated([2 * n, 2 * n + 1], member=n % 2).to_netcdf(f"{n}.nc")
    for n in range(2):
        assert main(["convert", f"{n}.nc", f"{n}.zarr"]) == 0
    assert found(open_data("*.zarr")) == [[0, 1], [2, 3]]
    assert found(concat(open_data("[01].nc"), open_data("[23].nc"))) == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_files_that_overlap_are_refused_unless_they_are_of_different_things(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, hours in {"a": [0, 1, 2], "b": [2, 3], "c": [0, 1]}.items():
        (dated(hours) + ord(name)).to_netcdf(f"{name}.nc")
        dated(hours, member=name).to_netcdf(f"{name}.cdf")
    with pytest.raises(ValueError, match=r"'a.nc' and 'b.nc' have 1 of their times in common"):
        open_data("*.nc")
    assert len(open_data("*.cdf")) == len(open_data("*.nc", coordinates=False)) == 7
    assert len(open_data("[ac].nc")) == len(concat(open_data("a.nc"), open_data("b.nc"))) == 5


@pytest.mark.parametrize("hours", [[0, 1, 2], [0, 1], [0]])
def test_a_copy_is_refused_and_a_simulation_with_the_same_start_and_inputs_is_not(tmp_path, hours):
    first = dated([0, 1, 2]).assign(heat=("time", [np.nan, 5, 0]))
    first.to_netcdf(tmp_path / "a.nc")
    first.assign(heat=("time", [np.nan, 6, 0])).to_netcdf(tmp_path / "b.nc")
    for fields in (None, {"samples": "samples"}):
        assert len(open_data(tmp_path / "[ab].nc", fields=fields)) == 6
    first.isel(time=hours).assign_attrs(history="again").to_netcdf(tmp_path / "c.nc", format="NETCDF3_64BIT")
    with pytest.raises(ValueError, match=r"a.nc' and .*c.nc' have the same values at the same times"):
        open_data(tmp_path / "*.nc")
    assert len(open_data(tmp_path / "*.nc", coordinates=False)) == 6 + len(hours)


def test_a_run_that_parts_from_its_control_at_the_end_is_no_copy(tmp_path):
    for name in "ab":
        dated(range(60)).assign(heat=("time", [0] * 59 + [ord(name)])).to_netcdf(tmp_path / f"{name}.nc")
    assert len(open_data(tmp_path / "*.nc")) == 120


@pytest.mark.parametrize(("hours", "fault"), [([0, 1, 2], "the same values"), ([2, 3], "times in common")])
def test_a_file_that_has_lost_its_attributes_is_not_another_member(tmp_path, hours, fault):
    dated([0, 1, 2]).assign_attrs(variant_label="r1i1").to_netcdf(tmp_path / "a.nc")
    dated(hours).to_netcdf(tmp_path / "b.nc")
    with pytest.raises(ValueError, match=fault):
        open_data(tmp_path / "*.nc")


def test_a_member_may_be_named_by_any_json(tmp_path):
    dated([0, 1]).assign_attrs(ensemble=[[1], [1, 2]]).to_zarr(tmp_path, consolidated=False, zarr_format=2)
    assert len(open_data(tmp_path)) == 2


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_64BIT", "zarr", "xarray"])
@pytest.mark.parametrize(
    ("name", "values"), [("variant_label", ["r1i1", "r1i1", "r2i1"]), ("Ensemble_Member", [1, 1.0, 2])]
)
def test_no_window_spans_members_that_a_global_attribute_names(tmp_path, kind, name, values):
    parts = [
        dated([2 * n, 2 * n + 1]).assign_attrs({name: value, "history": str(n), "experiment_id": str(n)})
        for n, value in enumerate(values)
    ]
    assert found(joined_as(kind, parts, tmp_path)) == [[0, 1], [1, 2], [2, 3], [4, 5]]


def test_merge_refuses_other_times():
    def merged(hours, **options):
        return merge(series([0, 1, 2]), open_data(dated(hours), fields={"later": "samples"}, **options))

    assert len(merged([0, 1, 2])) == len(merged([1, 2, 3], coordinates=False)) == 3
    for hours, row in [([1, 2, 3], 0), ([0, 1, 3], 2), ([2, 1, 0], 0)]:
        with pytest.raises(ValueError, match=f"different times in row {row},"):
            merged(hours)
    rounded = [xr.DataArray([1, 2], {"time": np.array([0.1, 0.2], x)}, "time", x) for x in ("f4", "f8")]
    assert len(merge(*map(open_data, rounded))) == 2


def test_a_sample_list_has_the_gaps_between_its_rows(tmp_path):
    dated([0, 1, 2, 3, 4, 5]).to_netcdf(tmp_path / "a.nc")
    (tmp_path / "list.txt").write_text("MULTI-SAMPLE_INCLUSION_V2\n4 1\n.\na.nc 4 0 1 4 5\n")
    assert found(open_data(tmp_path / "list.txt")) == [[0, 1], [4, 5]]


def test_files_without_times_are_not_spanned(tmp_path):
    for number, values in enumerate([[0, 1, 2], [], [3, 4]]):
        np.save(tmp_path / f"{number}.npy", np.array(values, int))
    files = open_data(tmp_path / "*.npy")
    for reader in (files, subset(files, indices=range(5)), concat(np.arange(3), np.arange(3, 5))):
        assert found(reader) == [[0, 1], [1, 2], [3, 4]]
        assert len(found(reader, across=True)) == 4
    assert windows(files, PAIR).chunks.tolist() == [0, 2]


@pytest.mark.parametrize(("stride", "between"), [(2, 2), (3, 2), (5, 1), (9, 5)])
def test_a_split_of_strided_windows_leaves_out_just_enough(stride, between):
    reader = windows(np.arange(90), {"samples": [-2, 2]}, stride=stride)
    train, test = split(reader, shuffle=False, test=0.3).values()
    assert test[0]["samples"][0] - train[-1]["samples"][1] == between
