import numpy as np
import pytest

from headrace.stages import Loader
from headrace.stages import transforms as T
from headrace.stages._data._parcel import Parcel
from headrace.stages.transforms._chain import Chain
from support.transforms import parcel_of, pixels, transformed


@pytest.mark.parametrize(("dtype", "error"), [("u1", 0.501), ("f4", 1e-4)])
def test_samples_labels_and_responses_are_blended_alike(dtype, error):
    images, responses = pixels(6, 3, 5, 5, dtype=dtype), np.arange(6) * 7
    batch = transformed([T.MixUp(num_classes=6)], samples=images, labels=np.arange(6), responses=responses)
    shares = batch["labels"]
    assert (batch["samples"].dtype, shares.dtype) == (dtype, np.float32)
    np.testing.assert_allclose(shares.sum(axis=1), 1, atol=1e-6)
    np.testing.assert_allclose(batch["samples"], np.tensordot(shares, images, 1), atol=error)
    np.testing.assert_allclose(batch["responses"], shares @ responses, atol=1e-5)


def test_partners_come_from_the_same_batch_and_a_lone_sample_passes():
    rows = pixels(7, 50) / 7
    parcel = parcel_of({"samples": rows.copy(), "labels": np.arange(7)}, batch_size=3)
    batches = Chain([T.MixUp(num_classes=7)], 0)(parcel)
    classes = [row.nonzero()[0].tolist() for batch in batches for row in batch.columns["labels"]]
    assert classes == [[0, 2], [0, 1], [1, 2], [3, 5], [3, 4], [4, 5], [6]]
    np.testing.assert_array_equal(batches[2].columns["samples"], rows[6:])


@pytest.mark.parametrize("alpha", [0.001, 0.2, 1, 8])
def test_weights_follow_the_beta_distribution(alpha):
    # Each odd row is 1 and its partner 0, so it becomes its weight.
    weights = transformed([T.MixUp(alpha=alpha, targets=())], samples=np.arange(40_000) % 2.0)["samples"][
        1::2
    ]
    for power in range(1, 5):
        moment = np.prod([(alpha + k) / (2 * alpha + k) for k in range(power)])
        assert (weights**power).mean() == pytest.approx(moment, abs=0.01)


def test_named_targets_and_probabilities_are_mixed():
    mixup = T.MixUp(num_classes=4, targets=["kind", "soft"])
    batch = transformed([mixup], samples=pixels(4, 2), kind=np.arange(4), soft=np.eye(4, dtype=int))
    np.testing.assert_array_equal(batch["kind"], batch["soft"], strict=True)


@pytest.mark.parametrize(
    ("num_classes", "columns", "message"),
    [
        (None, {"labels": np.array([0, 1])}, "Pass num_classes"),
        (3, {"labels": np.array([0, 3])}, "sample 1001 has 3"),
        (3, {"labels": np.array([-1, 0])}, "sample 1000 has -1"),
        (3, {"labels": np.array([0.0, 2.0])}, "neither one integer class"),
        (None, {"labels": np.array([[0], [2]])}, "neither one integer class"),
        (3, {"kind": np.array([0, 1])}, "targets="),
        (3, {"labels": np.array([0, 1]), "samples": [pixels(2), pixels(3)]}, r"\(2,\) and \(3,\)"),
    ],
)
def test_what_cannot_be_blended_is_refused(num_classes, columns, message):
    with pytest.raises(ValueError, match=message):
        transformed([T.MixUp(num_classes=num_classes)], **{"samples": pixels(2, 4), **columns})


@pytest.mark.parametrize(("name", "value"), [("alpha", 0), ("num_classes", 0), ("targets", "samples")])
def test_bad_arguments_are_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"^{name}"):
        T.MixUp(**{name: value})


@pytest.mark.parametrize(
    ("value", "expected"),
    [(0, [[1, 1, 0, 0, 0], [1, 1, 0, 0, 0], [1, 0, 0]]), (1, [[1] * 5, [1] * 5, [1] * 3])],
)
def test_labels_follow_the_place_in_the_batch(value, expected):
    loader = Loader([(np.zeros(2), 7)] * 13, 5, transforms=[T.GANLabels(value)])
    assert [labels.tolist() for _, labels in loader] == expected


def test_a_rank_labels_its_share_of_the_global_batch():
    # The second of two ranks, in batches of 8 and 4.
    positions = np.arange(1, 12, 2)
    parcel = Parcel(0, 0, [0, 4, 6], [8, 4], [False] * 2, positions, positions, {}, batch_size=8)
    batches = Chain([T.GANLabels(0, field="real")], 0)(parcel)
    assert [batch.columns["real"].tolist() for batch in batches] == [[1, 1, 0, 0], [1, 0]]


def test_other_values_are_refused():
    with pytest.raises(ValueError, match=r"^value=0\.9"):
        T.GANLabels(0.9)
