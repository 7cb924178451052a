import numpy as np
import pytest

from headrace.stages import transforms as T
from support.transforms import pixels, transformed

RAMP = np.arange(10, 210, 10).reshape(1, 1, 4, 5)
FIXED = {"degrees": (33, 33), "scale": (1.2, 1.2), "shear": (10, 10, -17, -17)}
BOTH = ["samples", "labels"]


def warped(images, *arguments, **options):
    return transformed([T.RandomAffine(*arguments, **options)], samples=images)["samples"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (
            {},
            [[110, 70, 70, 30, 0], [170, 120, 80, 80, 40], [170, 130, 130, 90, 40], [0, 180, 140, 140, 100]],
        ),
        (
            {"center": (1, 1), "fill": 7},
            [[60, 20, 7, 7, 7], [60, 20, 30, 7, 7], [120, 80, 30, 40, 7], [130, 130, 90, 40, 50]],
        ),
    ],
)
def test_nearest_gives_torchvisions_values(options, expected):
    assert warped(RAMP, **FIXED, **options)[0, 0].tolist() == expected


@pytest.mark.parametrize("dtype", ["u1", "u2", "i8", "f2", "f4"])
def test_bilinear_gives_torchvisions_values_inside_the_image(dtype):
    result = warped(RAMP.astype(dtype), **FIXED, interpolation="bilinear")
    assert result.dtype == dtype
    np.testing.assert_allclose(result[0, 0, 1:3, 1:4], [[116, 88, 61], [149, 122, 94]], atol=0.6)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
def test_a_quarter_turn_is_clockwise_and_exact(interpolation):
    images = pixels(3, 2, 3, 6, 6)
    result = warped(images, (90, 90), interpolation=interpolation)
    np.testing.assert_array_equal(result, np.rot90(images, -1, (3, 4)), strict=True)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
def test_what_comes_into_view_is_the_fill(interpolation):
    result = warped(pixels(1, 3, 9, 9), 0, scale=(0.3, 0.3), fill=(1, 2, 3), interpolation=interpolation)
    assert result[0, :, 0, 0].tolist() == [1, 2, 3]


def test_a_fill_of_nan_does_not_seep_into_an_unmoved_image():
    images = pixels(2, 1, 5, 6, dtype="f4")
    np.testing.assert_array_equal(warped(images, 0, interpolation="bilinear", fill=np.nan), images)


def test_moves_are_whole_pixels_up_to_a_share_of_each_side():
    dots = np.zeros((500, 11, 21), np.uint8)
    dots[:, 5, 10] = 1
    _, lines, columns = warped(dots, 0, translate=(0.19, 0.09)).nonzero()
    assert (set(lines - 5), set(columns - 10)) == ({-1, 0, 1}, set(range(-4, 5)))


def test_a_mask_moves_with_its_image():
    images = pixels(6, 1, 9, 12)
    affine = T.RandomAffine(40, (0.2, 0.2), (0.7, 1.3), 10, fill={"labels": -1}, fields=BOTH)
    batch = transformed([affine], samples=images, labels=images[:, 0].astype("i8"))
    moved = batch["samples"][:, 0].astype("i8")
    np.testing.assert_array_equal(batch["labels"], np.where(moved == 0, -1, moved))


def test_a_mask_is_never_blended():
    masks = pixels(4, 9, 9) // 128 * 200
    batch = transformed(
        [T.RandomAffine(40, interpolation="bilinear", fields=BOTH)], samples=masks, labels=masks.copy()
    )
    assert set(batch["labels"].ravel()) == {0, 200} < set(batch["samples"].ravel())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("degrees", -5),
        ("degrees", (5, -5)),
        ("degrees", float("inf")),
        ("translate", 0.1),
        ("translate", (4, 4)),
        ("scale", (0, 1)),
        ("shear", (1, 2, 3)),
        ("shear", 120),
        ("interpolation", "bicubic"),
        ("center", (1, None)),
    ],
)
def test_bad_arguments_are_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name}"):
        T.RandomAffine(**{"degrees": 0, name: value})
