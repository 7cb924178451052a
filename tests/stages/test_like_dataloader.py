"""Batches against those of `DataLoader(num_workers=0)`."""

import copy
import dataclasses
import pickle
import random
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, StackDataset, Subset, TensorDataset, default_collate

from headrace.pipeline import Stage
from headrace.stages import Batch, Loader, concat, merge, subset, windows
from headrace.stages import transforms as T
from headrace.store import DataStore
from headrace.trainer import Model, Trainer

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Record:
    first: Any
    second: Any


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    first: Any
    second: Any


class Encoding(UserDict):
    """Like a tokenizer's result."""

    def __getattr__(self, name):
        try:
            return self.__dict__["data"][name]
        except KeyError:
            raise AttributeError(name) from None


class ReadOnly(Mapping):
    def __init__(self, items):
        self._items = dict(items)

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Writable(ReadOnly):
    def __setitem__(self, key, value):
        self._items[key] = value


class Rows:
    def __init__(self, sample, size):
        self.sample, self.size = sample, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.sample(index)


class ManyRows(Rows):
    def __getitems__(self, indices):
        return [self.sample(index) for index in indices]


def keyed(kind):
    return lambda first, second: kind({"first": first, "second": second})


CONTAINERS = {
    "tuple": lambda *parts: parts,
    "list": lambda *parts: list(parts),
    "named tuple": Pair,
    "dataclass": Record,
    "frozen": Frozen,
    "dict": keyed(dict),
    "OrderedDict": keyed(OrderedDict),
    "defaultdict": keyed(lambda items: defaultdict(list, items)),
    "UserDict": keyed(Encoding),
    "Mapping": keyed(ReadOnly),
}
LEAVES = {
    "int": lambda i: i,
    "float": lambda i: i / 3,
    "bool": lambda i: i % 2 == 0,
    "NumPy number": lambda i: np.float32(i),
    "text": lambda i: "ab" * i,
    "bytes": lambda i: b"a" * i,
    "numbers": lambda i: [i, i + 1, 7],
    "array": lambda i: np.arange(6, dtype="i2").reshape(2, 3).T + i,
    "tensor": lambda i: torch.arange(3.0) + i,
    "0-d tensor": lambda i: torch.tensor(i, dtype=torch.uint8),
    "bfloat16": lambda i: torch.full((2,), i, dtype=torch.bfloat16),
    "mixed types": lambda i: torch.full((2,), i, dtype=torch.float32 if i % 2 else torch.int64),
    "ragged": lambda i: torch.arange(i % 3),
}
TREES = st.recursive(
    st.sampled_from(list(LEAVES)),
    lambda inner: st.tuples(st.sampled_from(list(CONTAINERS)), inner, inner),
    max_leaves=6,
)
EACH_CONTAINER = pytest.mark.parametrize("container", CONTAINERS)


def grown(tree, index):
    if isinstance(tree, str):
        return LEAVES[tree](index)
    return CONTAINERS[tree[0]](grown(tree[1], index), grown(tree[2], index + 1))


def parts_of(value):
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return dict(value)
    return dict(enumerate(value)) if isinstance(value, tuple | list) else None


@dataclasses.dataclass
class Kept:
    """A list with a row for each sample, which torch is kept from seeing."""

    rows: list


def is_one_row(value):
    if type(value) is not list:
        return False
    while value and all(type(item) in (list, tuple) for item in value):
        value = [inner for item in value for inner in item]
    return any(all(isinstance(x, kinds) for x in value) for kinds in (int | float | np.number, str | bytes))


def expected_batch(samples):
    """torch's `default_collate`, with the differences that the manual lists."""
    first = samples[0]
    if is_one_row(first):
        try:
            return torch.from_numpy(np.array(samples))
        except (TypeError, ValueError):
            return Kept(samples)
    if isinstance(first, str | bytes) or len({getattr(x, "shape", None) for x in samples}) > 1:
        return Kept(samples)
    if (keys := parts_of(first)) is None:
        return default_collate(samples)
    parts = {key: expected_batch([parts_of(sample)[key] for sample in samples]) for key in keys}
    if dataclasses.is_dataclass(first):
        return type(first)(**parts)
    # torch chooses the container, around numbers that stand in for the parts.
    shell = default_collate([with_parts(first, dict.fromkeys(parts, 0))])
    return with_parts(first if type(first) is tuple else shell, parts)


def with_parts(like, parts):
    if isinstance(like, Mapping):
        return defaultdict(list, parts) if isinstance(like, defaultdict) else type(like)(parts)
    return type(like)(*parts.values()) if hasattr(like, "_fields") else type(like)(parts.values())


def assert_same(got, wanted):
    """Only a batch itself may be of a subclass."""
    if isinstance(wanted, Kept):
        wanted = wanted.rows
    assert isinstance(got, type(wanted)) if isinstance(got, Batch) else type(got) is type(wanted)
    if (parts := parts_of(wanted)) is not None:
        own = parts_of(got)
        assert list(own) == list(parts)
        for key, part in parts.items():
            assert_same(own[key], part)
    elif isinstance(wanted, torch.Tensor | np.ndarray):
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    else:
        assert got == wanted


def with_lone_named(samples):
    lone = parts_of(samples[0]) is None or is_one_row(samples[0])
    return {"samples": expected_batch(samples)} if lone else expected_batch(samples)


def reversed_samples(samples):
    assert type(samples) is list
    return {"given": samples[::-1]}


@settings(max_examples=35)
@given(
    TREES,
    st.sampled_from([Rows, ManyRows]),
    st.sampled_from([lambda rows: rows, lambda rows: Subset(rows, range(len(rows))[::-1]), StackDataset]),
    st.integers(1, 4),
    st.integers(0, 6),
    st.sampled_from([None, None, reversed_samples]),
    st.booleans(),
)
def test_generated_datasets_give_dataloaders_batches(tree, kind, wrap, size, more, collate_fn, drop_last):
    dataset = wrap(kind(lambda index: grown(tree, index), size + more))
    wanted = list(DataLoader(dataset, size, collate_fn=collate_fn or with_lone_named, drop_last=drop_last))
    for options in ({}, {"processes": 0}, {"processes": 2}):
        with Loader(
            dataset, size, shuffle=False, collate_fn=collate_fn, drop_last=drop_last, **options
        ) as ours:
            assert_same(list(ours), wanted)


def two_views(container):
    def sample(i):
        views = [torch.full((3,), i + 0.0), torch.full((3,), i + 0.5)]
        return CONTAINERS[container](views, Record({"n": i, "views": views}, Pair(i, str(i))))

    return sample


def check(batch, sample):
    assert isinstance(batch, Batch)
    assert_same(batch, expected_batch([sample(index) for index in batch.indices.tolist()]))


@EACH_CONTAINER
def test_a_batch_is_copied_and_pickled_with_its_attributes(container):
    sample = two_views(container)
    batch = Loader(Rows(sample, 5), 3).peek()
    for each in (batch, copy.copy(batch), copy.deepcopy(batch), pickle.loads(pickle.dumps(batch))):
        check(each, sample)
        assert (each.epoch, each.step, each.global_size, each.loss_scale) == (0, 0, 3, 1)
        assert each["labels" if isinstance(each, tuple | list) else "second"].first["n"].shape == (3,)


@EACH_CONTAINER
@pytest.mark.parametrize(
    "options",
    [
        lambda: {"store": DataStore()},
        lambda: {"store": DataStore(), "processes": 1},
        lambda: {"transforms": [lambda batch: batch], "processes": 1},
        lambda: {"transforms": [T.PerSample(lambda sample, rng: sample)]},
        lambda: {"stages": [Stage(lambda batch: batch, name="own")], "processes": 1},
        lambda: {"skip_bad": 1, "processes": 1},
    ],
)
@pytest.mark.parametrize("kind", [Rows, ManyRows])
def test_structures_pass_through_views_and_every_stage(container, options, kind):
    sample = two_views(container)
    joined = concat(subset(kind(sample, 9), first=3), Rows(lambda index: sample(index + 3), 4))
    with Loader(joined, 3, **options()) as loader:
        for batch in loader:
            check(batch, sample)


def devices_in(value):
    if isinstance(value, torch.Tensor):
        return {value.device.type}
    return {device for part in (parts_of(value) or {}).values() for device in devices_in(part)}


@EACH_CONTAINER
def test_every_tensor_goes_to_the_device(container):
    dataset = Rows(two_views(container), 3)
    batch = Loader(dataset, 3, device="meta").peek()
    assert (devices_in(batch), batch.global_size) == ({"meta"}, 3)
    collated = Loader(dataset, 3, device="meta", collate_fn=lambda rows: Frozen([torch.ones(2)], rows)).peek()
    assert devices_in(collated) == {"meta"}


@EACH_CONTAINER
@pytest.mark.parametrize("options", [{"processes": 0}, {"processes": 1, "transforms": [lambda batch: batch]}])
def test_an_empty_batch_has_the_structure_of_a_full_one(container, options):
    def emptied(value):
        if isinstance(value, Kept | torch.Tensor):
            return [] if isinstance(value, Kept) else value[:0]
        parts = {key: emptied(part) for key, part in parts_of(value).items()}
        return type(value)(**parts) if dataclasses.is_dataclass(value) else with_parts(value, parts)

    sample = two_views(container)
    dataset = Rows(lambda index: sample(index) if index else 1 / 0, 2)
    batch = Loader(dataset, 1, shuffle=False, skip_bad=1, **options).peek()
    assert_same(batch, emptied(expected_batch([sample(1)])))
    assert (len(batch.indices), batch.loss_scale) == (0, 0)


@pytest.mark.parametrize("container", ["named tuple", "frozen", "UserDict"])
def test_a_trainer_takes_structures(container):
    def step(module, batch):
        check(batch, sample)
        one, other = next(iter(parts_of(batch).values()))
        seen.append(batch.step)
        return (module(one) - module(other)).square().mean()

    sample, seen, net = two_views(container), [], torch.nn.Linear(3, 1)
    model = Model(net, step, optimizer=torch.optim.SGD(net.parameters(), lr=0.1))
    Trainer({"train": Loader(Rows(sample, 5), 2)}).train(model, epochs=1)
    assert seen == [0, 1, 2]


@pytest.mark.parametrize("device", [None, "meta"])
def test_views_are_transformed_as_one_array_and_stay_views(device):
    dataset = Rows(lambda i: ([np.full((1, 2, 2), i, "u1"), np.full((1, 2, 2), i + 9, "u1")], i), 3)
    views, _ = Loader(dataset, 3, shuffle=False, transforms=[T.Scale(2.0)], device=device).peek()
    assert type(views) is list
    assert [(x.shape, x.is_contiguous()) for x in views] == [((3, 1, 2, 2), True)] * 2
    assert device or [x[:, 0, 0, 0].tolist() for x in views] == [[0, 2, 4], [18, 20, 22]]


@pytest.mark.parametrize("transforms", [[], [lambda batch: batch]])
def test_views_may_be_pictures_or_ragged(transforms):
    def sample(i):
        return [Image.new("RGB", (5, 4))] * 2, [torch.ones(i), torch.zeros(i)], [torch.ones(2)] * i

    pictures, ragged, uneven = Loader(Rows(sample, 3), 3, shuffle=False, transforms=transforms).peek()
    assert [x.shape for x in pictures] == [(3, 3, 4, 5)] * 2
    assert [[len(row) for row in view] for view in ragged] == [[0, 1, 2]] * 2
    assert [len(row) for row in uneven] == [0, 1, 2]


@EACH_CONTAINER
def test_collate_fn_after_a_transform_gets_the_samples_class(container):
    def sample(i):
        return CONTAINERS[container]([torch.full((2,), i), torch.ones(2, dtype=int)], torch.tensor(i))

    options = {"transforms": [lambda batch: batch], "collate_fn": reversed_samples, "shuffle": False}
    assert_same(Loader(Rows(sample, 2), 2, **options).peek()["given"], [sample(1), sample(0)])


def test_merged_and_windowed_datasets_keep_their_views():
    views = Rows(lambda i: {"samples": [torch.full((2,), i), torch.full((2,), -i)]}, 4)
    merged = Loader(merge(views, {"labels": np.arange(4)}), 3, shuffle=False).peek()
    assert [x[:, 0].tolist() for x in merged["samples"]] == [[0, 1, 2], [0, -1, -2]]
    assert Loader(windows(views, {"samples": [0, 1]}), 3).peek()["samples"].shape == (3, 2, 2, 2)


@pytest.mark.parametrize("join", [lambda reader: reader, lambda reader: merge(reader, Rows(int, 2))])
def test_lists_in_a_readers_own_columns_stay_rows(join):
    rows = [{"boxes": [{"id": i}]} for i in range(2)]
    batch = Loader(join({"json": rows}), 2, shuffle=False).peek()
    assert batch["json"] == {"boxes": [[{"id": 0}], [{"id": 1}]]}


@pytest.mark.parametrize(
    "kind",
    [
        namedtuple("Named", "step labels"),
        dataclasses.make_dataclass("Plain", ["step", "labels"]),
        dataclasses.make_dataclass("Slotted", ["step", "labels"], slots=True),
        lambda step, labels: Encoding(step=step, labels=labels),
    ],
)
def test_a_samples_own_field_wins_over_an_attribute(kind):
    batch = Loader(Rows(lambda i: kind(i + 5, i), 2), 2, shuffle=False, processes=1).peek()
    for each in (batch, copy.deepcopy(batch)):
        assert (each.step.tolist(), each["labels"].tolist(), each.epoch) == ([5, 6], [0, 1], 0)


def test_a_named_tuples_names_win_over_those_of_its_places():
    batch = Loader([namedtuple("Swapped", "labels samples")(1, 2.0)], 1, transforms=[T.Scale(2)]).peek()
    assert (batch["labels"].item(), batch["samples"].item(), batch[1].item()) == (1, 4, 4)


def test_a_dataclass_is_not_constructed_again_and_has_only_its_own_variables():
    @dataclasses.dataclass
    class Checked:
        x: int

        def __post_init__(self):
            assert isinstance(self.x, int)
            self.double = 2 * self.x

    batch = Loader(Rows(Checked, 3), 3, shuffle=False).peek()
    assert {name: x.tolist() for name, x in vars(batch).items()} == {"x": [0, 1, 2], "double": [0, 2, 4]}


@pytest.mark.parametrize(("container", "plain"), [("named tuple", tuple), ("dataclass", dict)])
def test_a_class_with_no_room_for_a_new_field_gives_way(container, plain):
    dataset = Rows(lambda i: CONTAINERS[container](i, i), 2)
    batch = Loader(dataset, 2, transforms=[lambda batch: batch | {"new": np.ones(2)}]).peek()
    assert isinstance(batch, plain)
    assert (len(batch), batch["new"].tolist()) == (3, [1, 1])


class Mirrored(dict):
    def __init__(self, items):
        super().__init__(items)
        self.__dict__ = self


class Dotted(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


@pytest.mark.parametrize("kind", [Writable, MappingProxyType, Mirrored, Dotted])
@pytest.mark.parametrize("processes", [0, 1])
def test_odd_mappings_are_batched_and_left_as_they_were(kind, processes):
    dataset = [kind({"x": i}) for i in range(2)]
    batch = copy.deepcopy(Loader(dataset, 2, shuffle=False, processes=processes).peek())
    assert (list(batch), batch["x"].tolist(), batch.step) == (["x"], [0, 1], 0)
    assert not issubclass(kind, dict) or batch.x.tolist() == [0, 1]
    assert [sample["x"] for sample in dataset] == [0, 1]


def test_samples_of_two_kinds_are_refused():
    with pytest.raises(ValueError, match="one sample is a Record and another a dict"):
        Loader([Record(1, 2), {"first": 1, "second": 2}], 2, shuffle=False).peek()


class Padding:
    """Its samples tell which call made them."""

    def __len__(self):
        return 403

    def __getitem__(self, index):
        raise AssertionError("read alone")

    def __getitems__(self, indices):
        assert type(indices) is list and type(indices[0]) is int
        return [{"call": list(indices)} for _ in indices]


class SafePadding(Padding):
    thread_safe = True


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Padding(), {}),
        (Padding(), {"processes": 2, "transforms": [lambda batch: batch]}),
        (Padding(), {"workers": 0}),
        (SafePadding(), {}),
        (Subset(Padding(), range(400)), {}),
        (subset(Padding(), first=400), {}),
    ],
)
def test_getitems_is_called_once_for_each_batch(dataset, options):
    with Loader(dataset, 4, **options) as loader:
        for batch in loader:
            assert batch["call"].tolist() == [batch.indices.tolist()] * len(batch.indices)


class Finished(Padding):
    def __getitems__(self, indices):
        return torch.tensor(indices), torch.tensor(indices) * 2


@pytest.mark.parametrize("size", [2, 100])
@pytest.mark.parametrize("options", [{"processes": 0}, {"processes": 1}, {"processes": 1, "skip_bad": 1}])
def test_collate_fn_gets_a_batch_that_getitems_has_finished(size, options):
    with Loader(Finished(), size, shuffle=False, collate_fn=lambda batch: batch, **options) as loader:
        assert_same(list(loader), list(DataLoader(Finished(), size, collate_fn=lambda batch: batch)))


@pytest.mark.parametrize("options", [dict, lambda: {"store": DataStore(), "collate_fn": list}])
def test_a_finished_batch_is_refused_where_samples_are_needed(options):
    with pytest.raises(TypeError, match=r"Finished.__getitems__ returned a tuple of 2 for \d+ indices"):
        Loader(Finished(), 5, **options()).peek()


def test_an_error_in_getitems_names_its_sample():
    with pytest.raises(ZeroDivisionError, match="while reading sample 5"):
        Loader(ManyRows(lambda index: 1 / (index - 5), 8), 8).peek()


@pytest.mark.parametrize("wrap", [lambda rows: Subset(rows, range(8)), lambda rows: StackDataset(x=rows)])
def test_torchs_wrappers_draw_the_same_however_the_samples_are_shared_out(wrap):
    def draws(size):
        loader = Loader(wrap(Rows(lambda index: random.random(), 8)), size, shuffle=False, collate_fn=list)
        return [sample for batch in loader for sample in batch]

    assert draws(8) == draws(3)


def test_a_wrapper_is_not_bypassed_for_the_getitems_inside_it():
    class Wrapper(Rows):
        def __getattr__(self, name):
            return getattr(ManyRows(lambda index: -1, 2), name)

    assert Loader(Wrapper(int, 2), 2, shuffle=False).peek()["samples"].tolist() == [0, 1]


@pytest.mark.parametrize("options", [{}, {"workers": 0}, {"collate_fn": default_collate, "processes": 1}])
def test_a_tensor_dataset_may_change_between_epochs(options):
    def check_epoch():
        theirs = DataLoader(dataset, 4)
        assert len(loader) == len(theirs)
        torch.testing.assert_close(list(loader), list(theirs))

    dataset = TensorDataset(torch.arange(10.0), torch.arange(10))
    with Loader(dataset, 4, shuffle=False, **options) as loader:
        check_epoch()
        dataset.tensors[0].mul_(2)
        check_epoch()
        dataset.tensors[0].data = torch.ones(10)
        check_epoch()
        for length in (10, 17, 3):
            dataset.tensors = (torch.rand(length, 2), torch.arange(length), torch.ones(length))
            check_epoch()


def test_a_part_of_a_tensor_dataset_follows_it_too():
    dataset = TensorDataset(torch.zeros(4))
    with Loader(subset(dataset, first=2), 2) as loader:
        assert [x.tolist() for (x,) in loader] == [[0, 0]]
        dataset.tensors = (torch.ones(4),)
        assert [x.tolist() for (x,) in loader] == [[1, 1]]
