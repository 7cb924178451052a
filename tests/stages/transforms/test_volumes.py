import itertools

import numpy as np
import pytest

from headrace.stages import transforms as T
from support.transforms import pixels, samples, transformed


@pytest.mark.parametrize("mode", ["constant", "reflect"])
def test_a_random_crop_takes_every_block_of_the_padded_volume_with_its_mask_and_map(mode):
    volume = np.arange(1, 1 + 5 * 6 * 4, dtype=np.uint8).reshape(5, 6, 4)
    volumes, padded = np.tile(volume, (400, 1, 1, 1)), np.pad(volume, 1, mode)
    blocks = {
        padded[z : z + 5, y : y + 6, x : x + 5].tobytes(): np.pad(volume[0], 1, mode)[y : y + 6, x : x + 5]
        for z, y, x in itertools.product(range(3), range(3), range(2))
    }
    crop = T.RandomCrop((5, 6, 5), padding=1, padding_mode=mode)

    got = transformed([crop], samples=volumes[:, None], labels=volumes.astype(int), map=volumes[:, 0])

    assert {row.tobytes() for row in got["samples"]} == set(blocks)
    assert (got["samples"][:, 0] == got["labels"]).all()
    assert (got["map"] == [blocks[row.tobytes()] for row in got["samples"]]).all()


def test_volumes_of_several_depths_come_out_at_one_size():
    volumes = [pixels(depth, 8, 9) for depth in (2, 5, 9)]
    for crop in (T.RandomCrop((4, 5, 6), pad_if_needed=True), T.CenterCrop((4, 5, 6))):
        got = transformed([crop, T.RandomFlip(-3)], samples=volumes, labels=[x > 99 for x in volumes])
        assert got["samples"].shape == (3, 4, 5, 6)
        assert ((got["samples"] > 99) == got["labels"]).all()


def test_a_centre_crop_takes_the_middle_and_pads_what_is_thin():
    volumes = pixels(2, 2, 7, 8, 9)
    assert (samples(T.CenterCrop((3, 4, 5)), volumes) == volumes[:, :, 2:5, 2:6, 2:7]).all()
    assert (
        samples(T.CenterCrop((9, 8, 9)), volumes) == np.pad(volumes, [(x, x) for x in (0, 0, 1, 0, 0)])
    ).all()


@pytest.mark.parametrize("axis", [-1, -2, -3, -4])
def test_a_flip_reverses_its_axis_in_some_samples_and_their_masks(axis):
    volumes = pixels(40, 2, 3, 4, 5, 6)
    got = transformed([T.RandomFlip(axis)], samples=volumes, labels=volumes[:, 0].astype(int))
    flipped = [(row != given).any() for row, given in zip(got["samples"], volumes, strict=True)]
    assert 10 < sum(flipped) < 30
    assert (got["samples"][flipped] == np.flip(volumes[flipped], axis)).all()
    assert (got["samples"][:, 0] == got["labels"]).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.RandomFlip(0), "count from the end"),
        (lambda: T.RandomFlip(-4), "needs 4 axes"),
        (lambda: T.RandomCrop((6, 2, 2)), "depth is 5 after padding"),
        (lambda: T.CenterCrop((2, 2, 2), fields=["samples", "thin"]), "differ in depth, height and width"),
        (lambda: T.CenterCrop((2, 2, 2, 2)), "2 or 3 of them"),
    ],
)
def test_what_does_not_suit_the_volume_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        transformed([make()], samples=pixels(2, 5, 6, 7), thin=pixels(2, 4, 6, 7))


def test_a_mask_with_its_classes_last_is_not_left_behind():
    with pytest.raises(ValueError, match=r"'labels' has samples of shape \(5, 6, 7, 2\).*left behind"):
        transformed([T.RandomFlip(-3)], samples=pixels(2, 1, 5, 6, 7), labels=pixels(2, 5, 6, 7, 2))
