import numpy as np
import pytest
import torch

from headrace.stages import transforms as T
from support.transforms import pixels, transformed


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(3,), (3, 4), (3, 3, 3)])
def test_the_first_axis_of_a_sample_is_the_channel(shape, dtype):
    values = pixels(3, *shape, dtype=dtype)
    result = transformed([T.Normalize(torch.tensor([1, 2, 3]), (2, 4, 8))], samples=values)["samples"]
    expected = np.stack([(values[:, 0] - 1) / 2, (values[:, 1] - 2) / 4, (values[:, 2] - 3) / 8], axis=1)
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize("shape", [(), (5, 5), (3, 5, 5)])
def test_one_value_applies_to_all(shape):
    values = pixels(2, *shape, dtype="f4")
    result = transformed([T.Normalize(1, [2], fields="responses")], responses=values)["responses"]
    np.testing.assert_array_equal(result, (values - 1) / 2, strict=True)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "f8"])
@pytest.mark.parametrize("shape", [(4, 3), (100, 3, 32, 32), (2, 3, 224, 224), (2, 3, 0)])
def test_fused_with_to_float_it_differs_only_by_rounding(shape, dtype):
    values = pixels(*shape, dtype=dtype)
    normalize = T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    apart = transformed([normalize], **transformed([T.ToFloat()], samples=values))["samples"]
    buffer_size = np.getbufsize()
    fused = transformed([T.ToFloat(), normalize], samples=values)["samples"]
    np.testing.assert_allclose(fused, apart, rtol=0, atol=1e-6, strict=True)
    assert np.getbufsize() == buffer_size


def test_to_float_on_other_fields_is_not_fused():
    batch = transformed(
        [T.ToFloat(fields=["samples", "labels"]), T.Normalize(1, 2)],
        samples=np.uint8([0]),
        labels=np.uint8([255]),
    )
    assert (batch["samples"].item(), batch["labels"].item()) == (-0.5, 1)


def test_integers_need_to_float_first():
    with pytest.raises(TypeError, match=r"uint8.*Put ToFloat\(\) before"):
        transformed([T.Normalize(0.5, 0.5)], samples=pixels(2, 1, 5, 5))


@pytest.mark.parametrize(("shape", "message"), [((1, 8, 8), "3 channels"), ((8, 8, 3), "channels first")])
def test_other_channel_counts_are_refused(shape, message):
    with pytest.raises(ValueError, match=message) as caught:
        transformed([T.ToFloat(), T.Normalize([0.5] * 3, 1)], samples=pixels(2, *shape))
    assert caught.value.__notes__ == [
        "in transforms[0], ToFloat and transforms[1], Normalize, on epoch 0, step 0 (samples 1000, 1001)"
    ]


@pytest.mark.parametrize(
    ("mean", "std", "message"),
    [(0, [1, 0], "zero"), ([0, 0], [1, 1, 1], "2 values"), (np.nan, 1, "finite"), ([], 1, "finite")],
)
def test_bad_arguments_are_refused(mean, std, message):
    with pytest.raises(ValueError, match=message):
        T.Normalize(mean, std)
