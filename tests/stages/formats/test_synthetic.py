import numpy as np
import pytest
from numpy.testing import assert_array_equal

from headrace.stages import synthetic


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8", "int8", "int64"])
def test_a_sample_depends_only_on_seed_and_index(dtype):
    def make(count, seed=0):
        return synthetic(count, (2, 3), classes=4, responses=2, dtype=dtype, seed=seed)

    reader = make(3 * 10**9)
    together = reader.read([3 * 10**9 - 1, 5, 0])
    for name, field in reader.fields.items():
        assert (together[name].shape[1:], together[name].dtype) == (field.shape, field.dtype)
        assert reader.read([])[name].shape == (0, *field.shape)
        assert_array_equal(together[name][0], reader[-1][name])
        assert_array_equal(together[name][1], make(6)[5][name])
    assert together["samples"].min() >= 0
    assert not np.array_equal(make(6, seed=1)[5]["samples"], together["samples"][1])


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
def test_a_linear_model_learns_the_targets(dtype):
    columns = synthetic(2000, 32, classes=5, responses=3, dtype=dtype).read(range(2000))
    inputs = np.c_[columns["samples"], np.ones(2000)]

    def predict(targets):
        return inputs[1000:] @ np.linalg.lstsq(inputs[:1000], targets[:1000])[0]

    assert np.bincount(columns["labels"]).min() > 340
    assert (predict(np.eye(5)[columns["labels"]]).argmax(1) == columns["labels"][1000:]).mean() > 0.95
    assert columns["responses"].std(axis=0).min() > 0.1
    np.testing.assert_allclose(predict(columns["responses"]), columns["responses"][1000:], atol=1e-5)


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"count": 1e6}, TypeError, "count must be a whole number"),
        ({"count": -1}, ValueError, "count must be at least 1"),
        ({"shape": (3, 0)}, ValueError, "shape must be at least 1"),
        ({"classes": 0}, ValueError, "classes must be at least 1"),
        ({"responses": True}, TypeError, "responses must be a whole number"),
        ({"dtype": str}, TypeError, "integer or float type"),
    ],
)
def test_bad_arguments(changed, error, message):
    with pytest.raises(error, match=message):
        synthetic(**{"count": 4, "shape": 3, **changed})
