import numpy as np
import pytest

from headrace.stages import transforms as T
from headrace.stages._data._random import Draws
from support.transforms import pixels, transformed


@pytest.mark.parametrize("p", [0, 0.3, 1])
def test_the_chosen_images_and_masks_are_turned_over(p):
    expected = {"samples": pixels(20, 3, 5, 6), "labels": pixels(20, 5, 6, dtype="i8")}
    batch = transformed([T.RandomVerticalFlip(p, fields=list(expected))], **expected)
    chosen = Draws(0, 0, 0, np.arange(20)).uniform(1)[0] < p
    for name, rows in expected.items():
        rows[chosen] = rows[chosen, ..., ::-1, :]
        np.testing.assert_array_equal(batch[name], rows, strict=True)
