"""The closing transforms, when they are left for the device. Here torch does them on the CPU."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from headrace.stages import transforms as T
from headrace.stages._data._batch import Delivery
from headrace.stages._data._tensors import to_tensors
from headrace.stages._transfer._sender import Sender
from headrace.stages.transforms._chain import Chain
from support.pictures import encoded, scene
from support.transforms import parcel_of, pixels, transformed

EVERY_BYTE = np.tile(np.arange(256, dtype=np.uint8), 6).reshape(2, 3, 16, 16)
BOTH = ["samples", "responses"]


def fields_left_for_the_device(transforms, **columns):
    """Also checks that each field ends with the bits that the host gives it."""
    (batch,) = Chain(transforms, 0)(parcel_of(deepcopy(columns)), defer=True)
    assert all(batch.columns[name].dtype == np.uint8 for name in batch.owed)
    delivery = Delivery.of(batch, {name: to_tensors(column) for name, column in batch.columns.items()})
    Sender(torch.device("cpu")).send(delivery)
    for name, expected in transformed(transforms, **columns).items():
        found = [(row.numpy().dtype, row.shape, row.numpy().tobytes()) for row in delivery.batch[name]]
        assert found == [(row.dtype, row.shape, row.tobytes()) for row in expected]
    return list(batch.owed)


numbers = st.floats(0.01, 300) | st.floats(-300, -0.01)
per_channel = numbers | st.lists(numbers, min_size=3, max_size=3)
converting = st.builds(T.ToFloat) | st.builds(T.Scale, numbers)


@given(converting, st.lists(converting | st.builds(T.Normalize, per_channel, per_channel), max_size=3))
def test_every_byte_gets_the_bits_that_the_host_gives_it(first, rest):
    assert fields_left_for_the_device([first, *rest], samples=EVERY_BYTE) == ["samples"]


def test_image_files_are_written_as_bytes():
    files = [encoded(scene(40 + 8 * n, seed=n), "JPEG") for n in range(3)]
    recipe = [T.RandomResizedCrop(16), T.RandomHorizontalFlip(), T.ToFloat(), T.Normalize(0.4, [1, 2, 3])]
    assert fields_left_for_the_device(recipe, samples=files) == ["samples"]


@pytest.mark.parametrize("dtype", [np.uint16, np.int8, np.float64])
def test_other_types_are_done_on_the_host(dtype):
    recipe = [T.ToFloat(fields=BOTH), T.Normalize(0.5, 0.3, fields=BOTH), T.Scale(3, fields="responses")]
    other = pixels(2, 5, dtype=dtype)
    assert fields_left_for_the_device(recipe, samples=EVERY_BYTE, responses=other) == ["samples"]


def test_ragged_rows_and_steps_before_another_kind_are_done_on_the_host():
    assert not fields_left_for_the_device([T.ToFloat()], samples=[pixels(2), pixels(3)])
    assert not fields_left_for_the_device([T.ToFloat(), T.RandomErasing(), T.Scale(2)], samples=EVERY_BYTE)


def test_rows_of_mixed_types_keep_their_own_ranges():
    masks = [pixels(1, 9, 9), pixels(1, 8, 8, dtype=np.uint16)]
    recipe = [T.CenterCrop(6, fields=BOTH), T.ToFloat(fields=BOTH)]
    assert not fields_left_for_the_device(recipe, samples=[pixels(3, 9, 9), pixels(3, 8, 8)], responses=masks)


@pytest.mark.parametrize(
    ("recipe", "error", "message"),
    [
        ([T.Normalize(0, 1)], TypeError, "Put ToFloat"),
        ([T.ToFloat(), T.Normalize([0, 0], 1)], ValueError, "values for 2 channels"),
        ([T.ToFloat(fields="absent")], ValueError, "no field 'absent'"),
    ],
)
def test_mistakes_are_refused_as_on_the_host(recipe, error, message):
    with pytest.raises(error, match=message) as raised:
        Chain(recipe, 0)(parcel_of({"samples": EVERY_BYTE}), defer=True)
    assert "in transforms[0]" in raised.value.__notes__[0]
