"""The orders that replace the shuffle."""

import numpy as np
import pytest

from headrace.stages import ByLength, Loader, Weighted, transforms
from support.loading import ByBatch, check_resumes_everywhere

LENGTHS = np.random.RandomState(0).randint(1, 200, 1003)


def epoch_of(loader):
    return [batch.indices.tolist() for batch in loader]


def strided(seed, epoch, step):
    return (np.arange(4) * 3 + step + epoch + seed) % 10


def test_weighted_draws_in_proportion_and_never_a_sample_of_no_weight():
    weights = np.array([0, 1, 0, 3, 6, 0]) * 1e307
    loader = Loader(ByBatch(6), 1000, order=Weighted(weights, samples=20_000))
    counts = np.bincount(np.concatenate(epoch_of(loader)), minlength=6)
    assert counts[[0, 2, 5]].tolist() == [0, 0, 0]
    assert counts[[1, 3, 4]] == pytest.approx([2000, 6000, 12000], abs=250)


def test_a_sample_drawn_twice_gets_two_augmentations():
    noise = transforms.PerSample(lambda sample, rng: sample | {"noise": rng.random()})
    batch = Loader(ByBatch(2), 8, order=Weighted([0, 1], 8), transforms=[noise]).peek()
    assert batch.indices.tolist() == [1] * 8
    assert len(set(batch["noise"].tolist())) == 8


def test_by_length_has_each_sample_once_and_pads_little():
    with Loader(ByBatch(1003), 10, order=ByLength(LENGTHS, pool=25)) as loader:
        first, second = epoch_of(loader), epoch_of(loader)
    assert sorted(index for batch in first for index in batch) == list(range(1003))
    assert first != second
    longest = [LENGTHS[batch].max() for batch in first]
    assert sum(longest) * 10 < 1.07 * LENGTHS.sum()
    assert longest[:25] != sorted(longest[:25])


def test_the_orders_are_pinned():
    assert Loader(ByBatch(5), 8, order=Weighted([1, 2, 3, 4, 5], 8)).peek().indices.tolist() == [
        4,
        1,
        2,
        4,
        2,
        0,
        2,
        3,
    ]
    assert Loader(ByBatch(1003), 4, order=ByLength(LENGTHS)).peek().indices.tolist() == [377, 35, 168, 310]


def test_given_indices_and_a_function():
    assert epoch_of(Loader(ByBatch(9), 2, order=[8, 8, 1])) == [[8, 8], [1]]
    loader = Loader(ByBatch(10), 4, order=strided, seed=2)
    loader.set_epoch(1)
    assert epoch_of(loader) == [[3, 6, 9, 2], [4, 7, 0, 3], [5, 8]]


@pytest.mark.parametrize(
    "order", [Weighted(np.arange(10)), ByLength(LENGTHS[:10], 2), [3, 1, 4, 1, 5], strided]
)
def test_each_resumes_from_every_position(order):
    check_resumes_everywhere(lambda: Loader(ByBatch(10), 4, order=order))


def test_a_state_is_refused_when_the_weights_have_changed():
    state = Loader(ByBatch(3), 2, order=Weighted([1, 2, 3])).state_dict()
    with pytest.raises(ValueError, match="order was '3 draws by the weights"):
        Loader(ByBatch(3), 2, order=Weighted([1, 2, 4])).load_state_dict(state)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Weighted([1, -2] * 5), r"weights\[1\] is -2"),
        (lambda: Weighted([1, np.nan]), r"weights\[1\] is nan"),
        (lambda: Weighted([0] * 10), "all zero"),
        (lambda: Weighted([1, 2]), "2 weights for 10 samples"),
        (lambda: ByLength([[1]] * 10), "one number per sample"),
        (lambda: [0, 10], "index 10 is out of range"),
        (list, "empty list"),
        (
            lambda: lambda seed, epoch, step: np.arange(4) + 4 * step,
            "epoch 0, step 2: index 10 is out of range",
        ),
        (lambda: lambda seed, epoch, step: [0], "returned 1 indices for epoch 0, step 0"),
        (lambda rng=np.random.default_rng(0): lambda *_: rng.integers(0, 10, 4), "two different batches"),  # noqa: B008
        (lambda: Weighted, "It must be Weighted"),
    ],
)
def test_mistakes_are_refused_when_the_loader_is_made(make, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        Loader(ByBatch(10), 4, order=make())
