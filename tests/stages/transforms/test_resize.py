import numpy as np
import pytest
import torch
from PIL import Image

from headrace.stages import transforms as T
from support.pictures import planes_of, scene
from support.transforms import pixels, samples


@pytest.mark.parametrize(
    ("transform", "size", "expected"),
    [
        (T.Resize(16), (30, 47), (16, 25)),
        (T.Resize([16]), (47, 30), (25, 16)),
        (T.Resize((9, 70)), (30, 47), (9, 70)),
        (T.Resize(16, max_size=20), (30, 47), (12, 20)),
        (T.Resize(None, max_size=94), (30, 47), (60, 94)),
    ],
)
def test_sizes(transform, size, expected):
    assert samples(transform, pixels(2, 3, *size)).shape == (2, 3, *expected)


@pytest.mark.parametrize("kernel", ["bilinear", "bicubic", "nearest"])
@pytest.mark.parametrize("size", [(17, 23), (64, 32)])  # No centre falls exactly between two pixels.
def test_values_are_pillows(kernel, size):
    resampling = Image.Resampling[kernel.upper()]
    expected = planes_of(Image.fromarray(scene()).resize(size[::-1], resampling))
    assert np.abs(samples(T.Resize(size, kernel), planes_of(scene())[None]) - expected.astype(int)).max() <= 2


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("kernel", ["bilinear", "bicubic"])
def test_floats_are_torchs(kernel, antialias):
    rows = pixels(2, 5, 30, 41, dtype=np.float64)
    expected = torch.nn.functional.interpolate(torch.tensor(rows), (11, 50), mode=kernel, antialias=antialias)
    np.testing.assert_allclose(
        samples(T.Resize((11, 50), kernel, antialias=antialias), rows), expected, atol=1e-8
    )


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i4", "i8", "f2", "f4", "c8"])
@pytest.mark.parametrize("leading", [(), (1,), (6,), (2, 3)])
def test_types_and_leading_axes_are_kept(dtype, leading):
    values = np.arange(2 * np.prod(leading, dtype=int)).reshape(2, *leading, 1, 1).astype(dtype)
    result = samples(T.Resize(5), np.tile(values, (12, 12)))
    assert result.dtype == dtype
    np.testing.assert_allclose(result.astype(complex), np.tile(values, (5, 5)).astype(complex), atol=1e-5)


def test_a_missing_value_spreads_no_further_than_the_filter():
    rows = np.ones((1, 16, 16), np.float32)
    rows[0, 0, 0] = np.nan
    assert np.argwhere(np.isnan(samples(T.Resize(8), rows)[0])).tolist() == [[0, 0]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.Resize(0), "size=0"),
        (lambda: T.Resize((4, 4), max_size=9), "max_size=9"),
        (lambda: T.Resize(4, "lanczos"), "lanczos"),
        (lambda: T.RandomResizedCrop(4, scale=(1, 0.5)), "scale"),
        (lambda: samples(T.Resize(300), pixels(1, 1, 9000)), "limit of 89,000,000"),
        (lambda: samples(T.Resize(8), pixels(1, 20, 20, 3)), "channels first"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
