import numpy as np
import pytest
import torch

from headrace.stages import transforms as T
from support.transforms import pixels, transformed


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535)])
def test_pixels_are_divided_exactly(dtype, white):
    values = np.arange(white + 1).astype(dtype)
    floats = transformed([T.ToFloat()], samples=values)["samples"]
    np.testing.assert_array_equal(floats, values.astype("f4") / np.float32(white), strict=True)


@pytest.mark.parametrize("dtype", ["?", "i1", "i2", "u4", "i8", "f2", "f4", "f8"])
def test_other_types_keep_their_values(dtype):
    values = np.array([[0, 1, 100]]).astype(dtype)
    floats = transformed([T.ToFloat()], samples=values)["samples"]
    np.testing.assert_array_equal(floats, values.astype("f4"), strict=True)


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("u2", 65535), ("i2", 1), ("f4", 1)])
@pytest.mark.parametrize("layout", [np.asarray, list])
def test_the_scale_is_the_same_after_crops_and_flips(dtype, white, layout):
    values = pixels(2, 3, 6, 6, dtype=dtype)
    for crop in (T.RandomCrop(6), T.CenterCrop(6)):
        steps = [crop, T.RandomHorizontalFlip(1), T.ToFloat(), T.Normalize(0, 0.5)]
        found = transformed(steps, samples=layout(values))["samples"]
        np.testing.assert_allclose(found, values[..., ::-1] / white * 2, rtol=1e-6)


def test_complex_values_are_refused():
    with pytest.raises(TypeError, match="imaginary"):
        transformed([T.ToFloat()], samples=np.ones(2, complex))


@pytest.mark.parametrize(("dtype", "result"), [("u1", "f4"), ("i8", "f4"), ("f2", "f2"), ("f8", "f8")])
def test_scale_multiplies_without_wrapping(dtype, result):
    scaled = transformed([T.Scale(2.5)], samples=np.array([[0, 200]], dtype))["samples"]
    np.testing.assert_array_equal(scaled, np.array([[0, 500]], result), strict=True)


@pytest.mark.parametrize("factor", [(224, 224), float("nan"), "2"])
def test_a_factor_is_one_finite_number(factor):
    with pytest.raises(ValueError, match=r"^factor.*Resize"):
        T.Scale(factor)


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_each_sample_is_standardised_over_all_its_values(dtype):
    images = pixels(5, 3, 6, 7, dtype=dtype)
    result = transformed([T.SampleNormalize()], samples=images)["samples"]
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, [(image - image.mean()) / image.std() for image in images], atol=1e-5)


def test_constant_samples_become_zero_and_large_offsets_lose_nothing():
    rows = np.array([[0.1] * 6, [1e12, 1e12 + 2] * 3, [np.nan, 1] * 3])
    result = transformed([T.SampleNormalize()], samples=rows)["samples"]
    np.testing.assert_array_equal(result, [[0] * 6, [-1, 1] * 3, [np.nan] * 6])


@pytest.mark.parametrize("shape", [(4,), (4, 1)])
def test_a_lone_value_is_not_normalised_away(shape):
    with pytest.raises(ValueError, match="several real values"):
        transformed([T.SampleNormalize()], samples=np.ones(shape))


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
