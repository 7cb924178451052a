import json
import logging
import pickle
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from torch.utils.data import ConcatDataset

from headrace.stages import Loader, Mixture, concat, subset
from support.loading import ByBatch, BySample

RANDOM = np.random.default_rng(0)


def mixed(lengths, weights, batch_size=10, *, samples=None, **options):
    order = Mixture(weights, samples=samples)
    return Loader(concat(*map(ByBatch, lengths)), batch_size, order=order, workers=0, **options)


def listed(loader, steps, first=0):
    return np.concatenate([loader.indices_at(0, step) for step in range(first, first + steps)])


def parts_of(indices, lengths):
    return np.searchsorted(np.cumsum(lengths), indices, side="right")


def take(loader, steps):
    """Go on for that many batches, over the ends of epochs. Gives their indices and the state."""
    found = []
    while len(found) < steps:
        found += [batch.indices for _, batch in zip(range(steps - len(found)), loader, strict=False)]
    return np.concatenate(found), json.loads(json.dumps(loader.state_dict()))


def check_passes(indices, lengths):
    """Each part gives all its rows before any again."""
    parts, firsts = parts_of(indices, lengths), np.cumsum([0, *lengths])
    for part, length in enumerate(lengths):
        rows = indices[parts == part] - firsts[part]
        for one_pass in np.split(rows, range(length, len(rows), length)):
            assert len(set(one_pass.tolist())) == len(one_pass)


@pytest.mark.parametrize(
    ("weights", "samples", "epochs"),
    [
        ([0.7, 0.3], 4001, 3),
        ([1, 1, 1], 10, 300),
        ([0.999, 0, 0.001], 333, 9),
        ([5, 3, 2], 1, 1100),
        ([0, 0, 3, 0], 1000, 2),
        ([*[1] * 150, 300, *[1] * 150], 2345, 3),
        (RANDOM.random(60) ** 4, 1777, 4),
        (0.5 ** np.arange(40), 3000, 2),
        ([1e308, 1e308, 1e-300], 1001, 2),
    ],
    ids=range(9),
)
def test_shares_hold_in_every_stretch_and_epoch_and_parts_are_used_up(weights, samples, epochs):
    lengths = [7 + 50 * (part % 9) for part in range(len(weights))]
    shares = np.divide(weights, max(weights)) / np.divide(weights, max(weights)).sum()
    indices = listed(mixed(lengths, weights, samples, samples=samples), epochs)
    is_part = parts_of(indices, lengths)[:, None] == np.arange(len(weights))
    counts = np.vstack([np.zeros(len(weights)), is_part.cumsum(0)])
    assert abs(counts[1000:] - counts[:-1000] - 1000 * shares).max() < 5
    assert abs(np.diff(counts[::samples], axis=0) - samples * shares).max() < 1
    assert not counts[-1, shares == 0].any()
    check_passes(indices, lengths)


def test_each_pass_and_seed_has_its_own_order_and_ranks_see_all_parts():
    indices = listed(mixed([50, 50], [1, 1], 100), 4)
    assert len({tuple(x) for x in indices[indices < 50].reshape(4, 50)}) == 4
    assert 0.35 < (indices[::2] < 50).mean() < 0.65
    assert not np.array_equal(indices, listed(mixed([50, 50], [1, 1], 100, seed=1), 4))


def test_the_order_is_pinned():
    loader = mixed([5, 3, 5000], {0: [5, 3, 2], 3: [1, 0, 1]}, 4, samples=10, seed=7)
    assert listed(loader, 5).tolist() == [
        4,
        600,
        3,
        5,
        6,
        0,
        2,
        3403,
        7,
        1,
        4205,
        2,
        4,
        3393,
        3,
        4522,
        1473,
        1,
    ]


def test_it_is_exact_at_a_trillion_in_little_memory():
    lengths, weights, samples = [3 * 10**12, 1000, 10**11], [4, 2, 1], 4 * 10**12 + 1
    tracemalloc.start()
    loader = mixed(lengths, {0: [1, 0, 1], 10**8: weights}, 7000, samples=samples)
    first = 2 * 10**8 + 12345
    indices, peak = listed(loader, 3, first), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7
    is_part = parts_of(indices, lengths)[:, None] == np.arange(3)
    assert abs(is_part.cumsum(0) - np.outer(np.arange(1, 21001), weights) / 7).max() < 3
    assert len(np.unique(indices[~is_part[:, 1]])) == (~is_part[:, 1]).sum()
    # The small part's passes begin where its count since the second stage says.
    given = int(Fraction(2, 7) * (first - 10**8) * 7000)
    small = indices[is_part[:, 1]]
    whole = [
        start
        for start in range(1000)
        if all(len(set(small[x : x + 1000])) == 1000 for x in range(start, 5000, 1000))
    ]
    assert any(abs((start + given + 500) % 1000 - 500) <= 3 for start in whole)
    loader.seek(0, first)
    assert loader.peek().indices.tolist() == indices[:7000].tolist()


def test_stages_begin_at_their_steps_and_go_on_in_each_part():
    lengths, stages = [13, 29, 7], {0: [1, 0, 0], 3: [0, 1, 0], 4: [2, 1, 1], 30: [0, 0, 1], 33: [1, 1, 1]}
    loader = mixed(lengths, stages)
    indices, _ = take(loader, 60)
    assert indices.tolist() == listed(loader, 60).tolist()
    used = [set(parts_of(loader.indices_at(0, step), lengths)) for step in range(34)]
    assert used[:5] == [{0}, {0}, {0}, {1}, {0, 1, 2}] and used[29:] == [{0, 1, 2}, {2}, {2}, {2}, {0, 1, 2}]
    check_passes(indices, lengths)


@pytest.mark.parametrize("batch_size", [10, 4, 17])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_resume_takes_new_weights_for_the_steps_to_come(batch_size, drop_last):
    lengths, past = [40, 23], {0: [0.7, 0.3], 3: [1, 2]}
    before, state = take(first := mixed(lengths, past | {9: [1, 0]}, drop_last=drop_last), 9)
    # The same shares in other words, and with other last bits.
    stages = {0: [7, 3], 1: [7, 3], 3: [1, 2 + 1e-15], 9: [1, 1], 12: [0, 1]}
    (resumed := mixed(lengths, stages, batch_size, drop_last=drop_last)).load_state_dict(state)
    after, state = take(resumed, 8)
    check_passes(np.append(before, after), lengths)
    assert [(resumed.indices_at(0, step) < 40).any() for step in (9, 11, 12, 16)] == [
        True,
        True,
        False,
        False,
    ]
    (third := mixed(lengths, stages, 6, drop_last=drop_last)).load_state_dict(state)
    assert listed(third, 17).tolist() == [*before, *after]
    assert listed(first, 9).tolist() == before.tolist()


@pytest.mark.parametrize(
    ("lengths", "weights", "options", "message"),
    [
        ([40, 23], [1, 1], {}, r"step 0 were \[0.7, 0.3\].*Mixture\({0: \[0.7, 0.3\], 9: \[...\]}\)"),
        ([40, 23], {0: [7, 3], 8: [1, 1]}, {}, "shares at step 8"),
        ([23, 40], [7, 3], {}, "order was"),
        ([40, 23], [7, 3], {"samples": 100}, "order was"),
    ],
)
def test_a_changed_past_is_refused(lengths, weights, options, message):
    _, state = take(mixed([40, 23], [7, 3]), 9)
    before = (loader := mixed(lengths, weights, 5, **options)).state_dict()
    with pytest.raises(ValueError, match=message):
        loader.load_state_dict(state)
    assert loader.state_dict() == before


def test_the_log_gives_shares_and_repeats(caplog):
    with caplog.at_level(logging.WARNING, "headrace"):
        mixed([900, 100], {0: [7, 3], 50: [1, 0]})
    assert "part 1: 30%, or 3 passes an epoch over its 100 rows" in caplog.text
    assert "from step 50" in caplog.text


def test_torchs_concatenation_and_a_copy_give_the_same():
    loader = Loader(ConcatDataset([BySample(9), BySample(4)]), 5, order=Mixture([1, 3]), processes=0)
    expected = listed(mixed([9, 4], [1, 3], 5), 3).tolist()
    assert take(pickle.loads(pickle.dumps(loader)), 3)[0].tolist() == expected


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Mixture([0, 0]), "all zero"),
        (lambda: Mixture([1, -1]), r"weights\[1\] is -1"),
        (lambda: Mixture([1, np.nan]), "is nan"),
        (lambda: Mixture([[1, 2]]), "one number per part"),
        (lambda: Mixture({5: [1]}), "under the key 0"),
        (lambda: Mixture({"web": 0.7}), "first step must be a whole number"),
        (lambda: Mixture([1], samples=0), "at least 1"),
        (lambda: mixed([4, 4], [1, 1], samples=2**60), "too long"),
        (lambda: mixed([4, 4], {0: [1, 1], 9: [1]}), "1 weights from step 9, for 2 parts"),
        (lambda: mixed([4, 0], [1, 1]), "part 1 of the mixture has no samples"),
        (lambda: Loader(subset(concat(ByBatch(4)), first=2), 2, order=Mixture([1])), "concat"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
