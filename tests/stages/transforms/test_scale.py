import numpy as np
import pytest

from headrace.stages import transforms as T
from support.transforms import pixels, transformed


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
