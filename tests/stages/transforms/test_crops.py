from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.stages import transforms as T
from headrace.stages._data._random import Draws
from support.transforms import pixels, samples, transformed


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
@pytest.mark.parametrize(
    ("padding", "widths"),
    [(2, [(2, 2), (2, 2)]), ((1, 2), [(2, 2), (1, 1)]), ((1, 2, 3, 0), [(2, 0), (1, 3)])],
)
def test_sides_are_in_torchvisions_order(mode, padding, widths):
    images = pixels(2, 3, 5, 6)
    padded = transformed([T.Pad(padding, padding_mode=mode)], samples=images)["samples"]
    np.testing.assert_array_equal(padded, np.pad(images, [(0, 0), (0, 0), *widths], mode), strict=True)


def test_each_field_and_channel_has_its_fill():
    pad = T.Pad(1, {"samples": (1, 2, 3), "labels": -1}, fields=["samples", "labels"])
    batch = transformed([pad], samples=pixels(1, 3, 5, 6), labels=pixels(1, 5, 6, dtype="i8"))
    assert batch["samples"][0, :, 0, 0].tolist() == [1, 2, 3]
    assert batch["labels"][0, 0].tolist() == [-1] * 8


@pytest.mark.parametrize(("name", "value"), [("padding", -1), ("fill", "red"), ("padding_mode", "wrap")])
def test_bad_paddings_are_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name}"):
        T.Pad(**{"padding": 1, name: value})


@given(
    leading=st.sampled_from([(), (1,), (3,), (2, 3)]),
    dtype=st.sampled_from(["u1", "i2", "f4", "i8", "?"]),
    size=st.tuples(st.integers(1, 6), st.integers(1, 7)),
    padding=st.tuples(*[st.integers(0, 3)] * 4),
    mode=st.sampled_from(["constant", "edge", "reflect", "symmetric"]),
    count=st.integers(1, 5),
)
def test_crops_equal_slices_of_the_padded_images(leading, dtype, size, padding, mode, count):
    images = pixels(count, *leading, 6, 7, dtype=dtype)
    crops = transformed([T.RandomCrop(size, padding, padding_mode=mode)], samples=images)["samples"]
    left, top, right, bottom = padding
    padded = np.pad(images, [(0, 0)] * (images.ndim - 2) + [(top, bottom), (left, right)], mode)
    places = np.subtract(padded.shape[-2:], size) + 1
    corners = (Draws(0, 0, 0, np.arange(count)).uniform(2).T * places).astype(int)
    expected = [padded[row, ..., y : y + size[0], x : x + size[1]] for row, (y, x) in enumerate(corners)]
    np.testing.assert_array_equal(crops, np.array(expected), strict=True)
    assert crops.flags.carray


def test_every_place_is_equally_likely():
    images = np.tile(np.arange(20).reshape(4, 5), (6000, 1, 1))
    counts = Counter(transformed([T.RandomCrop(3)], samples=images)["samples"][:, 0, 0].tolist())
    assert sorted(counts) == [0, 1, 2, 5, 6, 7]
    assert all(880 < count < 1120 for count in counts.values())


def test_two_paddings_are_horizontal_then_vertical_and_fill_is_per_channel():
    images = pixels(2, 2, 5, 5)
    expected = np.empty((2, 2, 7, 9), np.uint8)
    expected[:, 0], expected[:, 1] = 8, 9
    expected[..., 1:6, 2:7] = images
    crop = T.RandomCrop((7, 9), (2, 1), fill=np.array([8, 9]))
    np.testing.assert_array_equal(transformed([crop], samples=images)["samples"], expected)


def test_pad_if_needed_puts_a_small_image_anywhere_in_the_crop():
    crops = transformed([T.RandomCrop((1, 3), pad_if_needed=True)], samples=np.ones((50, 1, 1), int))
    assert {tuple(crop[0]) for crop in crops["samples"].tolist()} == {(1, 0, 0), (0, 1, 0), (0, 0, 1)}


@pytest.mark.parametrize("ragged", [False, True])
def test_an_image_and_its_mask_stay_aligned(ragged):
    images = [pixels(3, 8 + row * ragged, 9) for row in range(12)]
    both = ["samples", "labels"]
    batch = transformed(
        [T.RandomCrop(8, 2, fill={"labels": -1}, fields=both), T.RandomHorizontalFlip(fields=both)],
        samples=images,
        labels=[image[0].astype(np.int64) for image in images],
    )
    first = batch["samples"][:, 0].astype(np.int64)
    assert batch["samples"].shape == (12, 3, 8, 8)
    assert (first == 0).any()
    np.testing.assert_array_equal(batch["labels"], np.where(first == 0, -1, first))


@pytest.mark.parametrize(
    ("crop", "shape", "message"),
    [
        (T.RandomCrop(9, 1), (1, 6, 8), r"\(9, 9\) does not fit .* \(8, 10\).*pad_if_needed"),
        (T.RandomCrop(2), (8, 8, 3), "height, width, channels"),
        (T.RandomCrop(2), (8,), "not images"),
        (T.RandomCrop(2, 1, fill=-1), (1, 6, 6), "cannot be held"),
        (T.RandomCrop(2, 1, fill=0.5), (1, 6, 6), "cannot be held"),
        (T.RandomCrop(2, 1, fill=(1, 2, 3)), (6, 6), "3 values.*1 channel"),
        (T.RandomCrop(2, fields=["samples", "labels"]), (1, 6, 6), "differ in height and width"),
    ],
)
def test_unfit_data_is_refused(crop, shape, message):
    with pytest.raises(ValueError, match=message):
        transformed([crop], samples=pixels(2, *shape), labels=pixels(2, 4, 5))


def test_a_small_image_among_ragged_ones_is_named():
    with pytest.raises(ValueError, match="in sample 1001"):
        transformed([T.RandomCrop(6)], samples=[pixels(1, 7, 7), pixels(1, 5, 7)])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("size", 0),
        ("size", 2.5),
        ("size", (1, 3, 8, 8)),
        ("padding", -1),
        ("padding", (1, 2, 3)),
        ("padding_mode", "wrap"),
        ("fill", "black"),
        ("fill", {"mask": 255}),
        ("fields", []),
        ("fields", ["samples", "samples"]),
    ],
)
def test_bad_arguments_are_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name}"):
        T.RandomCrop(**{"size": 4, "fields": "samples", name: value})


def test_center_crop_rounds_and_pads_as_torchvision():
    rows = pixels(1, 10, 12)
    np.testing.assert_array_equal(samples(T.CenterCrop(5), rows), rows[:, 2:7, 4:9])
    padded = np.pad(rows[:, :, 4:8], ((0, 0), (1, 2), (0, 0)))
    np.testing.assert_array_equal(samples(T.CenterCrop((13, 4)), rows), padded)


def test_random_crops_cover_their_ranges():
    grid = np.tile(np.mgrid[:60, :80].astype(np.int16), (300, 1, 1, 1))
    crops = samples(T.RandomResizedCrop(80, scale=(0.1, 0.5), interpolation="nearest"), grid)
    first, last = crops[:, :, 0, 0], crops[:, :, -1, -1]
    heights, widths = (last - first + 1).T
    areas, ratios = heights * widths / 4800, widths / heights
    assert 0.09 < areas.min() < 0.12 and 0.48 < areas.max() < 0.52
    assert 0.7 < ratios.min() < 0.8 and 1.25 < ratios.max() < 1.42
    assert first.min(0).tolist() == [0, 0] and last.max(0).tolist() == [59, 79]


def test_a_crop_that_never_fits_is_taken_from_the_middle():
    rows = pixels(1, 6, 200)
    np.testing.assert_array_equal(
        samples(T.RandomResizedCrop((6, 8), scale=(0.9, 1)), rows), rows[..., 96:104]
    )


@pytest.mark.parametrize("named", [{"fields": ["mask", "samples"]}, {"masks": "mask"}])
def test_a_mask_follows_its_image_and_gains_no_class(named):
    mask = np.tile(np.kron(pixels(4, 4) % 2, np.full((16, 16), 200, np.uint8)), (6, 1, 1))
    batch = transformed([T.RandomResizedCrop(24, **named)], samples=np.stack([mask] * 3, 1), mask=mask)
    assert set(np.unique(batch["mask"])) == {0, 200} < set(np.unique(batch["samples"]))
    assert ((batch["samples"][:, 0] > 100) == (batch["mask"] > 100)).mean() > 0.97
