"""Transforms on image files."""

import numpy as np
import pytest
from PIL import Image

from headrace.stages import transforms as T
from headrace.stages._data._encoded import Undecodable
from headrace.stages._data._images import EncodedImage, as_raw_images
from headrace.stages._data._random import Draws
from headrace.stages.transforms._chain import Chain
from support.pictures import encoded, exif_of, mean_error, planes_of, scene
from support.transforms import parcel_of, transformed

NORMALIZE = [T.ToFloat(), T.Normalize((0.5, 0.4, 0.3), (0.2, 0.3, 0.4))]
FILES = [
    encoded(scene(40 + row, 56 - 3 * row, row), kind, f"{row}.img", exif=exif_of(row + 1))
    for row, kind in enumerate(["JPEG", "PNG"] * 4)
]


def unchanged(batch):
    return batch


@pytest.mark.parametrize(
    "transforms",
    [
        [T.RandomResizedCrop(24), T.RandomHorizontalFlip(), *NORMALIZE],
        [T.Resize(30), T.CenterCrop(24), T.ToFloat()],
        [T.RandomHorizontalFlip(), T.Resize(30), T.RandomCrop(28, padding=2)],
        [T.CenterCrop(34), T.CenterCrop(31), T.Resize(20), T.RandomVerticalFlip()],
        [T.CenterCrop(50), *NORMALIZE],
    ],
)
def test_fusing_decoding_first_and_grouping_change_no_value(transforms):
    expected = transformed(transforms, samples=FILES)["samples"]
    arrays = [file.decode() for file in FILES]
    np.testing.assert_array_equal(transformed(transforms, samples=arrays)["samples"], expected)
    np.testing.assert_array_equal(transformed(transforms, samples=as_raw_images(FILES))["samples"], expected)
    for row, array in enumerate(arrays):  # A stacked array goes through the transforms one by one.
        (alone,) = Chain(transforms, 0)(parcel_of({"samples": array[None].copy()}, positions=np.array([row])))
        np.testing.assert_array_equal(alone.columns["samples"][0], expected[row])
    batches = Chain(transforms, 0)(parcel_of({"samples": arrays}, batch_size=3))
    np.testing.assert_array_equal(np.concatenate([each.columns["samples"] for each in batches]), expected)
    assert all(np.array_equal(array, file.decode()) for array, file in zip(arrays, FILES, strict=True))


@pytest.mark.parametrize("size", [224, 40])
def test_photographs_are_within_two_levels_of_pillow(shared, size):
    paths = sorted((shared / "photos").glob("*.jpg"))
    files = [EncodedImage(path.read_bytes(), path.name) for path in paths]
    crop = T.RandomResizedCrop(size)
    resized = transformed([T.Resize((size, size))], samples=files)["samples"]
    cropped = transformed([crop], samples=files)["samples"]
    draws = Draws(0, 0, 0, np.arange(len(files))).uniform(crop._draws).T.tolist()
    errors = []
    for row, path in enumerate(paths):
        with Image.open(path) as opened:
            photo = opened.convert("RGB")
        top, left, height, width, _ = crop._window(photo.size[::-1], draws[row])
        for ours, part in [(resized, photo), (cropped, photo.crop((left, top, left + width, top + height)))]:
            errors.append(
                mean_error(ours[row], planes_of(part.resize((size, size), Image.Resampling.BILINEAR)))
            )
    assert max(errors) <= 2


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_jpeg_decoded_smaller_shows_the_same_place(orientation):
    files = [encoded(scene(401, 329), "JPEG", exif=exif_of(orientation), quality=95)] * 3
    assert files[0].open().pixels(4).values.size == 101 * 83 * 3
    transforms = [T.CenterCrop(321), T.RandomResizedCrop(20, scale=(0.3, 1))]
    small = transformed(transforms, samples=files)["samples"]
    assert 0 < mean_error(small, transformed(transforms, samples=[files[0].decode()] * 3)["samples"]) < 2


def test_a_mask_file_is_never_blended():
    mask = np.kron(scene(8, 8)[..., 0] % 2, np.full((20, 20), 7, np.uint8))
    both = {"fields": ["samples", "mask"]}
    transforms = [T.RandomResizedCrop(16, **both), T.RandomHorizontalFlip(**both), T.ToFloat()]
    for masks in ([encoded(mask)] * 4, np.stack([mask.astype(np.int64)] * 4)):
        batch = transformed(transforms, samples=[encoded(mask * 30)] * 4, mask=masks)
        assert set(np.unique(batch["mask"])) == {0, 7}
        assert (
            (batch["samples"][:, 0] > 0.41) == (batch["mask"].reshape(4, -1, 16, 16)[:, 0] > 0)
        ).mean() > 0.9


def test_everything_else_sees_arrays():
    expected = np.stack([FILES[0].decode()] * 2)
    for transforms in (
        [],
        [unchanged],
        [T.PerSample(lambda sample, rng: {"samples": sample["samples"] + 0})],
    ):
        np.testing.assert_array_equal(transformed(transforms, samples=FILES[:1] * 2)["samples"], expected)


def test_a_damaged_file_is_refused_by_every_crop_that_reaches_the_damage():
    whole = encoded(scene(200, 200), "JPEG")
    scan = whole.data.index(b"\xff\xda")
    at_the_start, at_the_end = (whole.data[:end] + whole.data[-2:] for end in (scan + 30, -300))
    cases = [(at_the_start, T.RandomResizedCrop(8))] * 10 + [
        (at_the_end, T.Resize((8, 8))),
        (at_the_end, T.CenterCrop(160)),
    ]
    for epoch, (data, crop) in enumerate(cases):
        broken = EncodedImage(data, "broken.jpg")
        with pytest.raises(Undecodable) as caught:
            Chain([crop], 0)(parcel_of({"samples": [whole, broken]}, epoch=epoch))
        assert caught.value.value is broken


def test_sizes_that_differ_name_both_samples():
    message = (
        r"1000 \(0.img\) has shape \(3, 20, 28\) and sample 1001 \(1.img\) has shape \(3, 20, 25\).*Resize"
    )
    with pytest.raises(ValueError, match=message):
        transformed([T.Resize(20)], samples=FILES)
    with pytest.raises(ValueError, match=message):
        transformed([T.Resize(20)], samples=as_raw_images(FILES))
    (batch,) = Chain([], 0, ragged=True)(parcel_of({"samples": FILES[:2]}))
    assert [row.shape for row in batch.columns["samples"]] == [(3, 40, 56), (3, 41, 53)]
