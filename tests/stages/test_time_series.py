"""windows and moments."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.stages import Loader, moments, split, windows
from headrace.store import DataStore
from support.loading import READERS, ByBatch

OFFSETS = st.lists(st.integers(-4, 4), min_size=1, max_size=3)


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
        (lambda: moments(np.full((3, 2), [1, np.nan])), "channel 1 of 'samples' holds nothing but NaN"),
        (lambda: moments(np.full((3, 2), [np.inf, 1])), "channel 0 of 'samples' holds an infinite value"),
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
