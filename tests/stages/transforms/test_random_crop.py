from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.stages import transforms as T
from headrace.stages._data._random import Draws
from support.transforms import pixels, transformed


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
        transformed([crop], samples=pixels(2, *shape), labels=pixels(2, 5, 5))


def test_a_small_image_among_ragged_ones_is_named():
    with pytest.raises(ValueError, match="in sample 1001"):
        transformed([T.RandomCrop(6)], samples=[pixels(1, 7, 7), pixels(1, 5, 7)])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("size", 0),
        ("size", 2.5),
        ("size", (3, 8, 8)),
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
        T.RandomCrop(**{"size": 4, name: value})
