"""windows and moments."""

import itertools

import numpy as np
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from headrace.stages import Loader, concat, moments, open_data, split, subset, transforms, windows
from headrace.store import DataStore
from support.loading import READERS, ByBatch

OFFSETS = st.lists(st.integers(-4, 4), min_size=1, max_size=3)
RANDOM = subset(np.arange(9), count=5)


@given(before=OFFSETS, after=OFFSETS)
def test_windows_are_all_those_that_pass_no_end(before, after):
    reader = windows(np.arange(12) * 10, {"samples": before, "responses": after})
    inside = [row for row in range(12) if all(0 <= row + step < 12 for step in before + after)]
    found = reader.read(np.arange(len(reader))[::-1])
    for name, steps in {"samples": before, "responses": after}.items():
        assert found[name].tolist() == [[(row + step) * 10 for step in steps] for row in reversed(inside)]
        assert reader.fields[name].shape == (len(steps),)


@pytest.mark.parametrize("kind", READERS)
def test_the_store_reads_each_row_once_for_moments_and_all_windows(kind):
    store, parts = DataStore(), split(reader := kind(40), shuffle=False, validation=0.25)
    assert moments(parts["train"], store=store).mean == (14.5, 15)
    for part, first in zip(parts.values(), (0, 30), strict=True):
        for batch in Loader(windows(part, {"samples": [-1, 0], "responses": [1]}), 4, store=store):
            rows = batch.indices + first + 1
            assert batch["samples"][:, :, 0].tolist() == np.stack([rows - 1, rows], 1).tolist()
            assert batch["responses"][:, 0, 0].tolist() == (rows + 1).tolist()
            assert batch["labels"].tolist() == (rows % 3).tolist()
    assert sorted(reader.asked) == list(range(40))


def test_windows_take_a_named_field():
    data = {"wind": np.arange(3), "rain": np.arange(3) * 2}
    assert windows(data, {"x": [0, 1]}, field="rain")[1]["x"].tolist() == [2, 4]
    assert {k: v.tolist() for k, v in windows(data, {"wind": [-1], "rain": [1]})[0].items()} == {
        "wind": [0],
        "rain": [4],
    }


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: windows(np.arange(5), {"samples": [-3, 2]}), "spans 6 rows, and the data has 5"),
        (lambda: windows({"a": np.arange(5)}, {"samples": [0]}), "Name one of those with field="),
        (lambda: windows(np.arange(5), {"samples": [0.5]}), "list of whole numbers"),
        (lambda: windows(split(np.arange(9), test=0.5)["test"], {"samples": [1]}), "not neighbours in time"),
        (lambda: windows(subset(RANDOM, first=3), {"samples": [1]}), "not neighbours in time"),
        (lambda: windows(concat(RANDOM, RANDOM), {"samples": [1]}), "not neighbours in time"),
        (lambda: moments(np.full((3, 2), [1, np.nan])), "channel 1 of 'samples' holds nothing but NaN"),
        (lambda: moments(np.full((3, 2), [np.inf, 1])), "channel 0 of 'samples' holds an infinite value"),
        (lambda: moments([np.ones(3), np.ones(1)]), "3 and 1 channels .* axis=None"),
        (lambda: moments(ByBatch(3), "wind"), "no field 'wind'"),
        (lambda: moments(ByBatch(3), axis=1), "axis=1 is not an axis"),
    ],
)
def test_mistakes_are_explained(make, message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        make()


@pytest.mark.parametrize(("axis", "others"), [(0, (0, 2)), (-1, (0, 1)), (None, (0, 1, 2))])
def test_moments_equal_numpys_despite_nan_and_a_large_mean(axis, others):
    rng = np.random.default_rng(0)
    data = 1e9 + rng.normal(size=(70, 3, 4)) * [[1], [2], [3]]
    data[rng.random(data.shape) < 0.3] = data[:20, 1] = np.nan
    found = moments(list(data), axis=axis)
    assert found.mean == pytest.approx(np.ravel(np.nanmean(data, others)), rel=1e-7)
    assert found.std == pytest.approx(np.ravel(np.nanstd(data, others)), rel=1e-6)
    assert list(found.count) == np.ravel((~np.isnan(data)).sum(others)).tolist()


def test_a_constant_channel_can_divide_and_ragged_rows_count():
    assert moments(np.full((9000, 1), 0.1)).std == (1,)
    assert moments([np.ones((1, 3)), np.zeros((1, 1))]).mean == (0.75,)
    assert moments([np.ones((2, 3)), np.ones((2, 0))]).count == (3, 3)


@pytest.fixture
def cube(tmp_path):
    values = np.arange(2 * 5 * 2.0).reshape(2, 5, 2)
    group = zarr.create_group(tmp_path / "cube.zarr")
    for name, names in {"a": "y time x", "b": "y time x", "turned": "x time y"}.items():
        group.create_array(name, data=values * len(name), chunks=(2, 2, 1), dimension_names=names.split())
    group.create_array("land", data=values[:, 0], dimension_names=["y", "x"])
    return tmp_path / "cube.zarr", values


@pytest.mark.parametrize("dimension", ["time", 1, -2])
def test_variables_stack_as_channels_along_any_dimension(cube, dimension):
    path, values = cube
    reader = open_data(path, fields={"samples": ["a", "b"]}, dimension=dimension, stack=True)
    assert (len(reader), reader.fields["samples"].shape, reader.chunks.tolist()) == (5, (2, 2, 2), [0, 2, 4])
    for rows in ([4, 0, 4], [1, 2]):
        assert reader.read(rows)["samples"].tolist() == [[values[:, row].tolist()] * 2 for row in rows]


def test_variables_that_do_not_fit_are_left_out_named_or_turned(cube):
    path, values = cube
    assert list(open_data(path, dimension="time").fields) == ["a", "b", "turned"]
    with pytest.raises(ValueError, match="'y', 'x', so dimension='time' cannot count"):
        open_data(path, fields={"samples": "land"}, dimension="time")
    both = open_data(path, fields={"samples": ["a", "turned"]}, stack=True)[3]["samples"]
    assert both.tolist() == [values[:, 3].tolist(), (6 * values[:, 3].T).tolist()]


@pytest.mark.parametrize("axis", [1, -2])
def test_normalize_along_another_axis(axis):
    normalise = transforms.Normalize([1, 2], [1, 4], axis=axis)
    batch = Loader(np.full((1, 2, 2, 2), 10.0), 1, transforms=[normalise]).peek()
    assert batch["samples"][0].tolist() == [[[9, 9], [2, 2]]] * 2


@pytest.fixture
def film(tmp_path):
    (tmp_path / "scene").mkdir()
    for number in range(6):
        Image.new("RGB", (5, 4), (number,) * 3).save(tmp_path / f"scene/{number}.png")
    return tmp_path


@pytest.mark.parametrize("store", ["auto", DataStore(decoded=True)])
def test_windows_of_image_files_are_pixels(film, store):
    reader = windows(open_data(film), {"samples": [-1, 0], "responses": [1]})
    assert reader[1]["samples"][:, 0, 0, 0].tolist() == [1, 2]
    batch = Loader(reader, 2, shuffle=False, store=store, transforms=[transforms.ToFloat()]).peek()
    assert batch["samples"].shape == (2, 2, 3, 4, 5)
    np.testing.assert_allclose(batch["samples"][..., 0, 0, 0] * 255, [[0, 1], [1, 2]], atol=1e-5)
    assert batch["responses"][..., 0, 0, 0].tolist() == [[2], [3]]


def test_a_damaged_frame_is_named_and_only_its_windows_are_skipped(film):
    (bad := film / "scene/4.png").write_bytes(bad.read_bytes()[:45])
    reader = windows(open_data(film), {"samples": [0, 1]})
    with pytest.raises(ValueError, match=r"sample 3 .*4.png\) could not be decoded"):
        list(Loader(reader, 5, shuffle=False))
    assert [x.indices.tolist() for x in Loader(reader, 5, shuffle=False, skip_bad=2)] == [[0, 1, 2]]


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: concat(x), lambda x: subset(x, first=40)])
def test_no_row_is_in_two_parts_of_a_split_of_windows(wrap):
    reader = wrap(windows(np.arange(50), {"samples": [-2, 0], "responses": [3]}))
    parts = split(reader, shuffle=False, validation=0.2, test=0.1).values()
    rows = [np.hstack([*part.read(np.arange(len(part))).values()]) for part in parts]
    assert [later.min() - earlier.max() for earlier, later in itertools.pairwise(rows)] == [1, 1]
    with pytest.raises(ValueError, match=r"windows up to 5 apart share rows.*shuffle=False"):
        split(reader, validation=0.2)
    for shuffle in (False, True):
        assert sum(map(len, split(reader, shuffle=shuffle, gap=0, validation=0.2).values())) == len(reader)
