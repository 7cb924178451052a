"""subset, split, concat and merge."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.stages import Loader, concat, merge, open_data, split, subset
from support.loading import READERS, AsyncBySample, ByBatch, BySample


def values(reader, field="samples"):
    column = Loader(reader, len(reader), shuffle=False).peek()[field]
    return column.reshape(len(column), -1)[:, 0].tolist()


@pytest.mark.parametrize("kind", READERS)
def test_subsets_of_every_kind_of_reader(kind):
    assert values(subset(kind(10), first=3)) == [0, 1, 2]
    assert values(subset(kind(10), indices=[7, 2, 7])) == [7, 2, 7]
    assert values(subset(kind(10), count=4)) == values(subset(np.arange(10), fraction=0.49))


def test_random_choices_are_pinned_and_follow_their_seed():
    assert values(subset(np.arange(100), count=4)) == [4, 37, 47, 70]
    assert values(split(np.arange(100), validation=0.04)["validation"]) == [4, 9, 82, 98]
    assert values(subset(np.arange(100), count=4, seed=1)) != values(subset(np.arange(100), count=4))


@given(size=st.integers(20, 9000), percent=st.integers(5, 60), shuffle=st.booleans())
def test_a_split_has_each_sample_once(size, percent, shuffle):
    parts = split(np.arange(size), validation=percent / 100, test=0.1, shuffle=shuffle)
    assert (len(parts["validation"]), len(parts["test"])) == (size * percent // 100, size // 10)
    rows = [part.read(np.arange(len(part)))["samples"] for part in parts.values()]
    assert np.array_equal(np.sort(np.concatenate(rows)), np.arange(size))


def test_an_unshuffled_split_is_consecutive_with_gaps():
    parts = split(np.arange(10), shuffle=False, gap=1, validation=0.2, test=0.1)
    found = {name: values(part) for name, part in parts.items()}
    assert found == {"train": [0, 1, 2, 3, 4], "validation": [6, 7], "test": [9]}


def test_parts_in_storage_order_keep_their_chunks():
    reader = ByBatch(100)
    reader.chunks = np.arange(0, 100, 25)
    assert split(reader, shuffle=False, validation=0.3)["validation"].chunks.tolist() == [0, 5]
    chosen = subset(reader, count=20)
    pieces = np.split(np.array(values(chosen)) // 25, chosen.chunks[1:])
    assert [set(piece) for piece in pieces] == [{0}, {1}, {2}, {3}]
    assert concat(reader, reader).chunks.tolist() == list(range(0, 200, 25))


def test_concat_mixes_kinds_of_reader_under_a_shuffle():
    expected = [0, 1, 2, 0, 1, 2, 3, 4, 9, 8]
    for batch in Loader(concat(ByBatch(3), AsyncBySample(5), subset(BySample(10), indices=[9, 8])), 4):
        assert batch["samples"][:, 0].tolist() == [expected[index] for index in batch.indices]


def test_concat_gives_one_type_whichever_part_a_batch_is_from():
    joined = concat(np.arange(2, dtype="u1"), np.array([0.5], "f4"))
    assert joined.read([0])["samples"].dtype == joined.fields["samples"].dtype == np.float32
    assert joined.read([2, 1])["samples"].tolist() == [0.5, 1]


def test_merge_joins_fields():
    merged = merge(AsyncBySample(5), {"weight": np.arange(5) * 10})
    assert (values(merged, "labels"), values(merged, "weight")) == ([0, 1, 2, 0, 1], [0, 10, 20, 30, 40])


def test_views_describe_themselves_and_read_directly():
    packed = open_data({"a": np.zeros((6, 2)), "b": np.ones((6, 3))}, fields={"samples": ["a", "b"]})
    view = subset(merge(concat(packed, packed), {"labels": np.arange(12)}), indices=[11, 3])
    assert view.slice_points("samples") == [0, 2, 5]
    assert view.fields["samples"].shape == (5,)
    assert view[-1]["labels"] == 3
    assert subset([("a", 1), ("b", 2)], indices=[1])[0] == ("b", 2)
    assert subset(BySample(9), first=4).read([3, 1])["labels"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: subset(x), "but got none"),
        (lambda x: subset(x, count=2, fraction=0.5), "but got count and fraction"),
        (lambda x: subset(x, count=11), "more than the reader's 10"),
        (lambda x: subset(x, fraction=0.05), "of 10 samples is none"),
        (lambda x: subset(x, indices=[10]), "index 10 is out of range"),
        (lambda x: subset(x, indices=[True, False]), "list of integers"),
        (lambda x: subset(x, indices=[]), "no samples"),
        (lambda x: split(x, validation=10), "at most 1"),
        (lambda x: split(x, validation=0.5, test=0.5), "leave none of the 10"),
        (lambda x: split(x, train=0.5), "train gets the rest"),
        (lambda x: split(x, validation=0.2, gap=1), "needs shuffle=False"),
        (lambda x: concat(x, np.zeros((3, 2))), r"shape \(\) in one reader and \(2,\)"),
        (lambda x: concat(x, {"other": x}), "cannot be concatenated"),
        (lambda x: merge(x, {"other": x[:3]}), r"\[3, 10\] samples"),
        (lambda x: concat(np.zeros((1, 2, 2), "u1"), np.zeros((1, 2, 2), "f4")), "uint8 in one reader"),
        (lambda x: list(Loader(concat((x, x), {"samples": x, "labels": x}), 1)), "gives tuples"),
        (lambda x: list(Loader(concat(ByBatch(3), [{"samples": np.ones(2), "labels": 1}]), 1)), "one type"),
        (lambda x: merge(x, x), "have a field 'samples'"),
        (lambda x: subset(AsyncBySample(3), first=1)[0], "only through a Loader"),
    ],
)
def test_mistakes_are_explained(make, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        make(np.arange(10))
