import colorsys

import numpy as np
import pytest

from headrace.stages import transforms as T
from support.transforms import pixels, transformed

#: One image of three pixels.
COLOURS = np.array([0.8, 0.1, 0.3, 0.4, 0.9, 0.3, 0.2, 0.5, 0.7]).reshape(1, 3, 1, 3)
TYPES = pytest.mark.parametrize(
    ("dtype", "white", "error"), [("f4", 1, 2e-4), ("u1", 255, 0.006), ("u2", 65535, 2e-4)]
)


def colours(dtype, white):
    return (COLOURS if white == 1 else np.rint(COLOURS * white)).astype(dtype)


def jittered(images, **amounts):
    return transformed([T.ColorJitter(**amounts)], samples=images)["samples"]


@TYPES
@pytest.mark.parametrize(
    ("name", "amount", "expected"),
    [
        ("brightness", 1.4, [1, 0.14, 0.42, 0.56, 1, 0.42, 0.28, 0.7, 0.98]),
        ("contrast", 1.6, [0.9885, 0, 0.1885, 0.3485, 1, 0.1885, 0.0285, 0.5085, 0.8285]),
        ("saturation", 1.7, [1, 0, 0.2681, 0.3323, 1, 0.2681, 0, 0.4194, 0.9481]),
        ("hue", 0.2, [0.48, 0.1, 0.7, 0.8, 0.34, 0.3, 0.2, 0.9, 0.62]),
        ("hue", -0.45, [0.2, 0.9, 0.58, 0.42, 0.1, 0.7, 0.8, 0.26, 0.3]),
    ],
)
def test_each_change_gives_torchvisions_values(name, amount, expected, dtype, white, error):
    result = jittered(colours(dtype, white), **{name: (amount, amount)})
    assert result.dtype == dtype
    np.testing.assert_allclose(result.ravel() / white, expected, atol=error)


def test_hue_turns_as_in_hsv_for_greys_and_ties_too():
    images = pixels(1, 3, 20, 20) // 52 / 4
    turned = [colorsys.rgb_to_hsv(*pixel) for pixel in images.reshape(3, -1).T]
    expected = [colorsys.hsv_to_rgb((hue + 0.3) % 1, *rest) for hue, *rest in turned]
    np.testing.assert_allclose(jittered(images, hue=(0.3, 0.3)).reshape(3, -1).T, expected, atol=1e-12)


@pytest.mark.parametrize(("amount", "ends"), [(0.4, [0.6, 1.4]), (2, [0, 3])])
def test_a_number_is_a_range_around_one(amount, ends):
    factors = jittered(np.full((2000, 1, 1), 0.25), brightness=amount) * 4
    assert [factors.min(), factors.max()] == pytest.approx(ends, abs=0.01)


def test_each_sample_has_its_own_order():
    # Brightening first clips the light pixel; flattening first does not.
    result = jittered(np.tile([0, 0.8], (1000, 1, 1)), brightness=(2, 2), contrast=(0, 0))
    values, counts = np.unique(result[:, 0, 0], return_counts=True)
    assert values.tolist() == [0.5, 0.8]
    assert counts.tolist() == pytest.approx([500, 500], abs=60)


def test_grey_images_have_no_saturation_or_hue():
    images = pixels(3, 1, 6, 6)
    np.testing.assert_array_equal(jittered(images, saturation=1, hue=0.5), images, strict=True)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (COLOURS * 255, "204.*Scale"),
        (COLOURS * 2 - 1, "before Normalize"),
        (pixels(1, 3, 6, 6, dtype="i2"), "white is unknown"),
        (pixels(1, 4, 6, 6), "4 channels"),
        (pixels(1, 6, 6, 3), "channels first"),
    ],
)
def test_what_is_not_pixels_is_refused(images, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jittered(images, brightness=0.1)


@pytest.mark.parametrize(("name", "value"), [("brightness", -1), ("contrast", (-1, 1)), ("hue", 0.6)])
def test_bad_arguments_are_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name}"):
        T.ColorJitter(**{name: value})


@TYPES
@pytest.mark.parametrize("channels", [1, 3])
def test_grayscale_gives_torchvisions_values(channels, dtype, white, error):
    grey = transformed([T.Grayscale(channels)], samples=colours(dtype, white))["samples"]
    assert (grey.dtype, grey.shape) == (dtype, (1, channels, 1, 3))
    np.testing.assert_allclose(grey[0, :, 0] / white, [[0.4967, 0.6152, 0.3456]] * channels, atol=error)


def test_grey_stays_as_it_is():
    levels = np.arange(256, dtype=np.uint8).reshape(1, 16, 16)
    grey = transformed([T.Grayscale(3), T.Grayscale()], samples=levels)["samples"]
    np.testing.assert_array_equal(grey, levels[:, None], strict=True)
