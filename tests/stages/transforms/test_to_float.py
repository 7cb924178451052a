import numpy as np
import pytest

from headrace.stages import transforms as T
from support.transforms import transformed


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


def test_complex_values_are_refused():
    with pytest.raises(TypeError, match="imaginary"):
        transformed([T.ToFloat()], samples=np.ones(2, complex))
