"""A sample's values depend on its position alone, not on the rows that travel with it."""

import numpy as np
import pytest

from headrace.stages import transforms as T
from headrace.stages.transforms._chain import Chain
from support.transforms import parcel_of, pixels, transformed

EVERY = pytest.mark.parametrize(
    "transforms",
    [
        [T.Scale(0.3)],
        [T.SampleNormalize()],
        [T.RandomVerticalFlip()],
        [T.Pad(2, 1)],
        [T.RandomAffine(30, (0.1, 0.1), (0.8, 1.2), 10)],
        [T.RandomAffine(30, interpolation="bilinear")],
        [T.ToFloat(), T.RandomErasing(0.8, value="random")],
        [T.Cutout(9, 2)],
        [T.ColorJitter(0.4, 0.4, 0.4, 0.2)],
        [T.Grayscale()],
    ],
    ids=lambda transforms: type(transforms[-1]).__name__,
)


def alone(transforms, image, position):
    (batch,) = Chain(transforms, 0)(
        parcel_of({"samples": image[None].copy()}, positions=np.array([position]))
    )
    return batch.columns["samples"][0]


@EVERY
@pytest.mark.parametrize("floats", [False, True])
def test_a_batch_equals_its_samples_one_by_one(transforms, floats):
    # More values than one block holds.
    images = pixels(7, 3, 95, 101)
    images = images / np.float32(255) if floats else images
    for position, result in enumerate(transformed(transforms, samples=images)["samples"]):
        np.testing.assert_array_equal(result, alone(transforms, images[position], position), strict=True)


@EVERY
def test_ragged_images_equal_each_alone(transforms):
    images = [pixels(3, 12, 9 + extra) for extra in range(3)]
    for position, result in enumerate(transformed(transforms, samples=images)["samples"]):
        np.testing.assert_array_equal(result, alone(transforms, images[position], position), strict=True)


@pytest.mark.parametrize(
    ("kind", "argument"), [(T.RandomAffine, 10), (T.RandomErasing, 1), (T.Cutout, 2)], ids=str
)
def test_fields_of_different_sizes_are_refused(kind, argument):
    transform = kind(argument, fields=["samples", "labels"])
    with pytest.raises(ValueError, match="differ in height and width"):
        transformed([transform], samples=pixels(2, 3, 8, 8), labels=pixels(2, 6, 6))
