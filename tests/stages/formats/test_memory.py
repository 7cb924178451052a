import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from headrace.stages import open_data
from headrace.stages._data._memory import arrays_reader


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] * 2


@pytest.mark.parametrize("make", [np.zeros, torch.zeros, lambda shape: np.zeros(shape[::-1]).T])
def test_a_lone_array_is_not_copied(make):
    data = make((3, 2))
    reader = open_data(data)
    data[1] = 5
    assert reader.read([1, 0])["samples"].tolist() == [[5, 5], [0, 0]]
    assert not reader.on_storage
    assert reader.chunks is None


@pytest.mark.parametrize("wrap", [tuple, lambda tensors: TensorDataset(*tensors)])
def test_tuples(wrap):
    reader = open_data(wrap([torch.arange(3.0, requires_grad=True), torch.arange(3) * 2, torch.ones(3)]))
    assert list(reader.fields) == ["samples", "labels", "2"]
    assert reader[2] == (2, 4, 1)


def test_lists():
    ragged = [np.zeros((2, 3)), np.ones((1, 3))]
    reader = open_data({"text": ["a", "b"], "labels": ["y", "x"], "mass": [1.5, 2], "points": ragged})
    columns = reader.read([1, 0])
    assert columns["text"] == ["b", "a"]
    assert columns["labels"].tolist() == [0, 1]
    assert columns["mass"].tolist() == [2, 1.5]
    assert [row.tolist() for row in columns["points"]] == [[[1] * 3], [[0] * 3] * 2]
    assert reader.fields["points"].shape == (None, 3)


@pytest.mark.parametrize(
    "convert", [torch.Tensor.bfloat16, torch.Tensor.to_sparse, lambda tensor: tensor.to("meta")]
)
def test_tensors_that_numpy_cannot_view(convert):
    dense = torch.arange(6.0).reshape(3, 2)
    reader = open_data(convert(dense))
    rows = reader.read([2, 0])["samples"]
    torch.testing.assert_close(rows, [convert(dense[2]), convert(dense[0])])
    assert reader.fields["samples"].shape == (2,)


@pytest.mark.parametrize(
    "data", [[np.zeros(2)], (1, 2), (), {0: np.zeros(2)}, "a.npy", Doubled(torch.ones(2))]
)
def test_other_things_are_left_to_others(data):
    assert arrays_reader(data) is None


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ((np.zeros(2), np.zeros(3)), ValueError, "differ in length"),
        (torch.tensor(1.0), ValueError, "0-d"),
        ({}, ValueError, "no arrays"),
        ({"x": np.zeros(3), "name": "abc"}, TypeError, "'name' is of type str"),
        (np.ma.masked_equal([1, -999], -999), ValueError, "masked"),
    ],
)
def test_bad_data(data, error, message):
    with pytest.raises(error, match=message):
        open_data(data)
