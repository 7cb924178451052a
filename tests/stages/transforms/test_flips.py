import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.stages import transforms as T
from headrace.stages._data._random import Draws
from support.transforms import pixels, transformed


@given(
    count=st.integers(1, 9),
    leading=st.sampled_from([(), (1,), (3,), (2, 3)]),
    size=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    dtype=st.sampled_from(["u1", "i1", "u2", "f4", "f8"]),
    p=st.sampled_from([0, 0.5, 1]),
)
def test_the_chosen_samples_are_mirrored(count, leading, size, dtype, p):
    expected = pixels(count, *leading, *size, dtype=dtype)
    flipped = transformed([T.RandomHorizontalFlip(p)], samples=expected)["samples"]
    chosen = Draws(0, 0, 0, np.arange(count)).uniform(1)[0] < p
    expected[chosen] = expected[chosen, ..., ::-1]
    np.testing.assert_array_equal(flipped, expected, strict=True)


def test_p_is_the_share_that_is_mirrored():
    flipped = transformed([T.RandomHorizontalFlip(0.2)], samples=np.tile([[[0, 1]]], (10_000, 1, 1)))
    assert flipped["samples"][:, 0, 0].mean() == pytest.approx(0.2, abs=0.015)


def test_channels_last_is_refused():
    with pytest.raises(ValueError, match="channels first"):
        transformed([T.RandomHorizontalFlip()], samples=pixels(2, 8, 8, 3))


@pytest.mark.parametrize("p", [-0.1, 50, float("nan")])
def test_p_must_be_a_probability(p):
    with pytest.raises(ValueError, match="not a probability"):
        T.RandomHorizontalFlip(p)


@pytest.mark.parametrize("p", [0, 0.3, 1])
def test_the_chosen_images_and_masks_are_turned_over(p):
    expected = {"samples": pixels(20, 3, 5, 6), "labels": pixels(20, 5, 6, dtype="i8")}
    batch = transformed([T.RandomVerticalFlip(p, fields=list(expected))], **expected)
    chosen = Draws(0, 0, 0, np.arange(20)).uniform(1)[0] < p
    for name, rows in expected.items():
        rows[chosen] = rows[chosen, ..., ::-1, :]
        np.testing.assert_array_equal(batch[name], rows, strict=True)
