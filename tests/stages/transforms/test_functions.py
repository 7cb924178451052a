import numpy as np
import pytest
import torch

from headrace.stages import transforms as T
from headrace.stages.transforms._chain import Chain
from support.transforms import parcel_of, transformed


def test_changes_in_place_leave_the_users_data_alone():
    def spoil(sample, rng):
        sample["samples"] += 1
        sample["tags"]["seen"].append(1)
        return sample

    tensor, tags = torch.zeros(2), {"seen": []}
    (batch,) = Chain([T.PerSample(spoil)], 0)(parcel_of({"samples": [tensor] * 2, "tags": [tags] * 2}))
    assert batch.columns["samples"].tolist() == [[1, 1], [1, 1]]
    assert batch.columns["tags"] == [{"seen": [1]}] * 2
    assert (tensor.tolist(), tags) == ([0, 0], {"seen": []})


def test_results_are_batched_by_kind():
    def expand(sample, rng):
        n = int(sample["samples"])
        return {"same": torch.full((2,), n), "ragged": np.ones(n), "text": str(n), "number": n / 2}

    batch = transformed([T.PerSample(expand)], samples=np.array([1, 2]))
    assert list(batch) == ["same", "ragged", "text", "number"]
    assert batch["same"].tolist() == [[1, 1], [2, 2]]
    assert [len(row) for row in batch["ragged"]] == [1, 2]
    assert (batch["text"], batch["number"].tolist()) == (["1", "2"], [0.5, 1])


def test_a_function_may_fill_and_return_the_same_buffer_each_time():
    result = {"samples": np.zeros(1)}

    def reuse(sample, rng):
        result["samples"][:] = sample["samples"]
        return result

    assert transformed([T.PerSample(reuse)], samples=np.arange(3))["samples"].tolist() == [[0], [1], [2]]


def test_a_function_may_return_numpys_strings_of_any_length():
    batch = transformed([lambda batch: {"names": batch["samples"].astype("T")}], samples=np.array([7, 42]))
    assert batch["names"].tolist() == ["7", "42"]


def test_values_of_the_whole_batch_pass_by():
    transforms = [lambda batch: {**batch, "weight": 0.3}, T.PerSample(lambda sample, rng: {"n": len(sample)})]
    batch = transformed(transforms, samples=np.arange(2))
    assert (batch["n"].tolist(), batch["weight"]) == ([1, 1], 0.3)


def test_an_exception_arrives_as_itself_and_names_the_sample():
    error = KeyError("mine")

    def fail(sample, rng):
        if sample["samples"] == 2:
            raise error
        return sample

    with pytest.raises(KeyError) as caught:
        transformed([T.PerSample(fail)], samples=np.arange(4))
    assert caught.value is error
    assert error.__notes__ == [
        "in sample 1002",
        "in transforms[0], PerSample(fail), on epoch 0, step 0 (samples 1000, 1001, 1002, 1003)",
    ]


def test_results_that_make_no_batch_are_refused():
    with pytest.raises(TypeError, match="returned None"):
        transformed([T.PerSample(lambda sample, rng: None)], samples=np.arange(2))
    with pytest.raises(ValueError, match=r"\['1'\], but \['0'\] for sample 1000"):
        transformed([T.PerSample(lambda sample, rng: {str(sample["samples"]): 0})], samples=np.arange(2))


def test_it_needs_a_function():
    with pytest.raises(TypeError, match=r"fn\(sample, rng\)"):
        T.PerSample(3)
