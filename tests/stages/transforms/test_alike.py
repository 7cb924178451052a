"""With no `fields`, whatever has the image's height and width moves with it."""

import tarfile

import numpy as np
import pytest
import xarray as xr
from PIL import Image

from headrace.stages import Loader, open_data
from headrace.stages import transforms as T
from support.transforms import pixels, transformed

BOTH = ["samples", "labels"]
RECIPES = {
    "flips": lambda **x: [T.RandomHorizontalFlip(**x), T.RandomVerticalFlip(**x), T.RandomFlip(-1, **x)],
    "shift": lambda **x: [T.RandomCrop(9, padding=2, **x), T.RandomHorizontalFlip(**x), T.ToFloat()],
    "pad": lambda **x: [T.Pad((1, 2, 3, 4), padding_mode="reflect", **x), T.CenterCrop(16, **x)],
    "evaluation": lambda **x: [T.Resize(8, **x), T.CenterCrop(6, **x), T.ToFloat()],
    "training": lambda **x: [T.RandomResizedCrop(7, **x), T.RandomHorizontalFlip(**x), T.ToFloat()],
    "affine": lambda **x: [T.RandomAffine(40, interpolation="bilinear", **x), T.RandomCrop(8, **x)],
}


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name in expected:
        for row, wanted in zip(got[name], expected[name], strict=True):
            np.testing.assert_array_equal(row, wanted, strict=True)


@pytest.mark.parametrize("layout", ["stacked", "floats", "ragged", "pictures"])
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_a_mask_moves_as_if_it_were_named_and_the_image_as_if_it_were_alone(recipe, layout):
    images, masks = pixels(12, 3, 12, 14), pixels(12, 12, 14) // 64 * 50
    if layout == "floats":
        images, masks = images.astype(np.float32), masks.astype(np.int64)
    elif layout != "stacked":
        images, masks = ([x[..., : 10 + at % 5].copy() for at, x in enumerate(y)] for y in (images, masks))
    if layout == "pictures":
        images, masks = (
            [Image.fromarray(x.transpose(1, 2, 0)) for x in images],
            [*map(Image.fromarray, masks)],
        )

    got = transformed(recipe(), samples=images, labels=masks)

    assert_same(got, transformed(recipe(fields=BOTH), samples=images, labels=masks))
    assert_same({"samples": got["samples"]}, transformed(recipe(fields="samples"), samples=images))
    assert {value for row in got["labels"] for value in np.unique(row)} <= {0, 50, 100, 150}


@pytest.mark.parametrize("kind", ["jpg", "png"])
@pytest.mark.parametrize("recipe", ["shift", "evaluation", "training", "affine"])
def test_files_of_several_sizes_move_with_their_masks_files(tmp_path, recipe, kind):
    with tarfile.open(tmp_path / "shard.tar", "w") as shard:
        for number in range(6):
            picture = pixels(12 + number, 20 - number, 3)
            for name, values in [(f"{number}.{kind}", picture), (f"{number}.mask.png", picture // 64)]:
                Image.fromarray(values).save(tmp_path / name)
                shard.add(tmp_path / name, name)
    data = open_data(tmp_path / "shard.tar", fields={"samples": kind, "labels": "mask.png"})

    got, named = (Loader(data, 6, transforms=RECIPES[recipe](**x)).peek() for x in ({}, {"fields": BOTH}))

    assert_same(dict(got), dict(named))


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_what_only_looks_alike_is_left_alone(recipe):
    others = {
        "vector": pixels(12, 12),  # as a batch, it has an image's shape
        "pose": pixels(12, 4, 4),
        "points": [pixels(1 + at, 2) for at in range(12)],
        "letters": np.full((12, 12, 12), "a"),
        "names": list("abcdefghijkl"),
    }
    got = transformed(recipe(), samples=pixels(12, 1, 12, 12), **others)
    assert_same(got, transformed(recipe(), samples=pixels(12, 1, 12, 12)) | others)


@pytest.mark.parametrize(
    "transform", [T.RandomHorizontalFlip(1, fields="samples"), T.RandomErasing(1), T.Cutout(4)], ids=repr
)
def test_named_fields_and_erasing_leave_the_mask(transform):
    masks = pixels(4, 8, 8)
    assert (transformed([transform], samples=pixels(4, 3, 8, 8), labels=masks)["labels"] == masks).all()


@pytest.mark.parametrize("stacked", [True, False])
def test_a_mask_moves_from_the_step_at_which_the_image_has_its_size(stacked):
    images, masks = pixels(4, 3, 16, 20), pixels(4, 8, 10)
    steps = [T.Resize(8), T.RandomHorizontalFlip(1)]
    got = transformed(steps, samples=images if stacked else list(images), labels=masks)
    assert (got["labels"] == masks[..., ::-1]).all()


@pytest.mark.parametrize(
    ("fill", "colour", "border"),
    [((7, 8, 9), [7, 8, 9], 0), (7, [7] * 3, 0), ({"labels": 255}, [0] * 3, 255)],
)
@pytest.mark.parametrize(
    "make",
    [
        lambda fill: T.Pad(2, fill),
        lambda fill: T.RandomCrop(12, 2, fill=fill),
        lambda fill: T.RandomAffine((45, 45), fill=fill),
    ],
)
def test_the_images_colour_does_not_become_a_class(make, fill, colour, border):
    got = transformed([make(fill)], samples=pixels(2, 3, 8, 8), labels=np.ones((2, 8, 8), np.uint8))
    assert (got["samples"][0, :, 0, 0].tolist(), got["labels"][0, 0, 0]) == (colour, border)


def test_naming_one_mask_blends_no_other():
    masks = pixels(2, 8, 8) // 128 * 200
    batch = {"samples": pixels(2, 3, 8, 8), "soft": masks.astype(np.float32), "labels": masks}
    got = transformed([T.Resize(13, masks="soft")], **batch)
    assert {*np.unique(got["soft"]), *np.unique(got["labels"])} == {0, 200}
    assert len(np.unique(transformed([T.Resize(13, masks=[])], **batch)["labels"])) > 2


@pytest.mark.parametrize("named", [{}, {"fields": BOTH}], ids=["alike", "named"])
@pytest.mark.parametrize("layout", [np.array, list])
@pytest.mark.parametrize("recipe", ["evaluation", "training", "affine"])
def test_floats_are_masks_in_the_samples_that_hold_whole_numbers(recipe, layout, named):
    def moved(labels):
        steps, images = RECIPES[recipe](**named), layout(pixels(4, 3, 12, 14))
        return transformed(steps, samples=images, labels=labels)["labels"]

    classes, heights = pixels(4, 12, 14) // 64 * 50, pixels(4, 12, 14) / 7
    expected = np.where(moved(classes) == 150, np.nan, moved(classes))
    floats = np.where(classes == 150, np.nan, classes)
    np.testing.assert_array_equal(moved(floats), expected)
    assert not np.isin(moved(heights)[1], [0, *heights.flat]).all()
    floats[1], expected[1] = heights[1], moved(heights)[1]
    np.testing.assert_array_equal(moved(floats), expected)


def test_a_netcdf_mask_with_a_fill_value_gains_no_class(tmp_path):
    classes = pixels(2, 12, 14, dtype=np.int16) // 64 * 50
    data = xr.Dataset({"samples": (list("nyx"), classes / 1), "cover": (list("nyx"), classes)})
    data.to_netcdf(tmp_path / "a.nc", encoding={"cover": {"_FillValue": 150}})
    batch = Loader(open_data(tmp_path / "a.nc"), 2, transforms=[T.Resize(20)]).peek()
    np.testing.assert_array_equal(np.unique(batch["cover"].numpy()), [0, 50, 100, np.nan])
    assert len(batch["samples"].unique()) > 4


def test_an_image_may_have_any_number_of_masks():
    masks = [pixels(count, 8, 8) for count in (2, 0, 1)]
    got = transformed([T.RandomHorizontalFlip(1), T.CenterCrop(4)], samples=pixels(3, 3, 8, 8), masks=masks)
    assert_same({"masks": got["masks"]}, {"masks": [x[:, 2:6, 5:1:-1] for x in masks]})


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize(
    ("transform", "labels", "message"),
    [
        (T.RandomHorizontalFlip(), [pixels(8, 9), pixels(8, 7)], r"sample 1001 its shape is \(8, 7\)"),
        (T.RandomHorizontalFlip(), [pixels(8, 9), None], r"sample 1001 its shape is \(\)"),
        (T.RandomHorizontalFlip(), pixels(2, 8, 9, 2), "Put channels first"),
        (T.RandomHorizontalFlip(), pixels(2, 16, 18), r"\(16, 18\) beside images of .*8, 9\).*left behind"),
        (T.RandomCrop(4), [pixels(9, 8)] * 2, "Bring both to one size"),
        (T.RandomResizedCrop(4), pixels(2, 1, 6, 7), "Bring both to one size"),
        (T.RandomCrop(4), [{"masks": pixels(2, 8, 9)}] * 2, "a dict that holds an array"),
        (T.RandomCrop(4, fill={"label": 255}), pixels(2, 8, 9), r"fill names \['label'\]"),
        (T.MixUp(), pixels(2, 8, 9), "neither one integer class"),
    ],
)
def test_what_would_be_misaligned_is_refused(transform, labels, message, dtype):
    with pytest.raises(ValueError, match=message):
        transformed([transform], samples=pixels(2, 3, 8, 9, dtype=dtype), labels=labels)


def test_mixup_leaves_no_mask_behind_unasked():
    batch = {"samples": pixels(4, 3, 8, 8), "labels": np.arange(4), "mask": pixels(4, 8, 8)}
    with pytest.raises(ValueError, match=r"'mask' has the image's height and width.*targets="):
        transformed([T.MixUp(num_classes=4)], **batch)
    assert (transformed([T.MixUp(num_classes=4, targets="labels")], **batch)["mask"] == batch["mask"]).all()


def test_labels_that_are_scaled_alone_gain_no_classes():
    masks = pixels(4, 12, 14) // 128 * 200
    scaled = transformed([T.Resize(9, fields="labels")], samples=pixels(4, 3, 5, 5), labels=masks)
    assert np.unique(scaled["labels"]).tolist() == [0, 200]
