"""What a script that was written for torch's DataLoader meets."""

import asyncio
import copy
import inspect
import json

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from headrace.stages import Loader, split
from headrace.stages import transforms as T

DATA = TensorDataset(torch.arange(10))


def test_every_argument_that_only_dataloader_has_gets_a_remedy():
    theirs, ours = (inspect.signature(kind).parameters.keys() for kind in (DataLoader, Loader))
    names = sorted(theirs - ours - {"dataset", "pin_memory_device"})
    with pytest.raises(TypeError) as caught:
        Loader(DATA, 4, **dict.fromkeys(names))
    for name, line in zip(names, str(caught.value).splitlines(), strict=True):
        fault, remedy = line.split(". ", 1)
        assert fault == f"Loader has no argument {name!r}" and remedy


def test_a_misspelt_argument_is_refused():
    with pytest.raises(TypeError, match="no argument 'shufle'"):
        Loader(DATA, 4, shufle=False)


def test_torchvisions_own_names_get_a_remedy():
    with pytest.raises(AttributeError, match=r"no attribute 'ToTensor'\. Use ToFloat"):
        T.ToTensor()
    assert not hasattr(T, "Nothing")


def test_a_whole_split_is_told_to_choose_a_part():
    with pytest.raises(TypeError, match=r"parts\['train'\]"):
        Loader(split(DATA, validation=0.2), 4)


def test_a_function_of_a_tensor_is_told_what_it_gets():
    with pytest.raises(TypeError, match=r"a dict with the fields \['samples'\]"):
        list(Loader(DATA, 4, transforms=[lambda x: x * 2]))


def test_asyncio_in_a_reader_is_no_bad_sample():
    class Remote(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        async def __getitem__(self, index):
            await asyncio.sleep(1)

    with pytest.raises(RuntimeError, match="run on Trio, not asyncio"):
        list(Loader(Remote(), 4, skip_bad=4))


def test_the_dataset_is_the_one_given():
    assert Loader(DATA, 4).dataset is DATA


class Augmented:
    """The usual way to give the parts of a `random_split` transforms of their own."""

    def __init__(self, part):
        self.part = part

    def __len__(self):
        return len(self.part)

    def __getitem__(self, index):
        return self.part[index]


@pytest.mark.parametrize("wrap", [lambda part: part, Augmented])
def test_a_state_from_another_random_split_is_refused(wrap):
    def make(seed):
        part = torch.utils.data.random_split(DATA, [8, 2], torch.Generator().manual_seed(seed))[0]
        return Loader(wrap(part), 2, processes=0)

    next(iter(first := make(0)))
    state = json.loads(json.dumps(first.state_dict()))
    (same := make(0)).load_state_dict(state)
    assert same.step == 1
    with pytest.raises(ValueError, match=r"another choice of samples.*random_split draws anew"):
        (other := make(1)).load_state_dict(state)
    assert other.step == 0
    first.dataset.__dict__.get("part", first.dataset).indices.reverse()
    assert copy.deepcopy(first).epoch == 1


def test_an_unrelated_subset_with_the_name_of_an_attribute_does_not_count(monkeypatch):
    def make(shown):
        monkeypatch.setitem(globals(), "part", torch.utils.data.Subset(DATA, shown))
        return Loader(Augmented(DATA), 2, processes=0)

    next(iter(first := make([0, 1])))
    (second := make([5, 2])).load_state_dict(first.state_dict())
    assert second.step == 1
