import numpy as np
import pytest

from headrace.stages import transforms as T
from support.transforms import pixels, transformed


def holes(transform, *shape):
    return transformed([transform], samples=np.ones(shape, np.uint8))["samples"] == 0


def test_holes_are_as_frequent_large_and_shaped_as_torchvisions():
    erased = holes(T.RandomErasing(), 4000, 16, 32)
    shares = [erased.any((1, 2)).mean(), erased.mean(), erased.any(2).mean(), erased.any(1).mean()]
    assert shares == pytest.approx([0.5, 0.081, 0.262, 0.155], rel=0.05)


def test_a_hole_has_the_given_area_and_ratio_and_reaches_every_pixel():
    erased = holes(T.RandomErasing(1, (0.08, 0.08), (2, 2)), 1000, 10, 10)
    assert (set(erased.any(2).sum(1)), set(erased.any(1).sum(1))) == ({4}, {2})
    assert erased.any(0).all()


def test_a_hole_that_cannot_fit_is_left_out():
    assert not holes(T.RandomErasing(1, (1, 1)), 20, 8, 8).any()


def test_each_field_and_channel_has_its_value():
    erasing = T.RandomErasing(1, value={"samples": (0, 8, 9), "labels": -1}, fields=["samples", "labels"])
    batch = transformed([erasing], samples=pixels(5, 3, 9, 9), labels=pixels(5, 9, 9, dtype="i8"))
    erased = batch["labels"] == -1
    np.testing.assert_array_equal(batch["samples"][:, 0] == 0, erased)
    assert set(map(tuple, batch["samples"].transpose(0, 2, 3, 1)[erased])) == {(0, 8, 9)}


def test_random_values_are_standard_normal():
    result = transformed([T.RandomErasing(1, value="random")], samples=np.full((60, 3, 32, 32), 99.0))
    noise = result["samples"][result["samples"] != 99]
    assert [noise.mean(), noise.std(), (abs(noise) < 1).mean()] == pytest.approx([0, 1, 0.683], abs=0.02)
    assert len(set(noise)) == len(noise)


def test_noise_is_not_cast_to_integers():
    with pytest.raises(TypeError, match="after ToFloat"):
        holes(T.RandomErasing(value="random"), 1, 8, 8)


def test_cutout_centres_a_square_on_any_pixel():
    erased = holes(T.Cutout(3), 1000, 2, 6, 7)
    np.testing.assert_array_equal(erased[:, 0], erased[:, 1])
    assert set(erased[:, 0].sum((1, 2))) == {4, 6, 9}
    assert len(np.unique(erased, axis=0)) == 6 * 7


def test_cutout_makes_several_holes():
    assert holes(T.Cutout(1, num_holes=3), 50, 20, 20).sum((1, 2)).max() == 3


@pytest.mark.parametrize(
    ("name", "value"),
    [("p", 2), ("scale", (0.1, 2)), ("ratio", (0, 1)), ("ratio", (3, 1)), ("value", "noise")],
)
def test_bad_arguments_are_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name}"):
        T.RandomErasing(**{name: value})
