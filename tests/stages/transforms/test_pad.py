import numpy as np
import pytest

from headrace.stages import transforms as T
from support.transforms import pixels, transformed


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
@pytest.mark.parametrize(
    ("padding", "widths"),
    [(2, [(2, 2), (2, 2)]), ((1, 2), [(2, 2), (1, 1)]), ((1, 2, 3, 0), [(2, 0), (1, 3)])],
)
def test_sides_are_in_torchvisions_order(mode, padding, widths):
    images = pixels(2, 3, 5, 6)
    padded = transformed([T.Pad(padding, padding_mode=mode)], samples=images)["samples"]
    np.testing.assert_array_equal(padded, np.pad(images, [(0, 0), (0, 0), *widths], mode), strict=True)


def test_each_field_and_channel_has_its_fill():
    pad = T.Pad(1, {"samples": (1, 2, 3), "labels": -1}, fields=["samples", "labels"])
    batch = transformed([pad], samples=pixels(1, 3, 5, 6), labels=pixels(1, 5, 6, dtype="i8"))
    assert batch["samples"][0, :, 0, 0].tolist() == [1, 2, 3]
    assert batch["labels"][0, 0].tolist() == [-1] * 8


@pytest.mark.parametrize(("name", "value"), [("padding", -1), ("fill", "red"), ("padding_mode", "wrap")])
def test_bad_arguments_are_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name}"):
        T.Pad(**{"padding": 1, name: value})
