"""What a script that was written for torch's DataLoader meets."""

import inspect

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from headrace.stages import Loader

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


def test_the_dataset_is_the_one_given():
    assert Loader(DATA, 4).dataset is DATA
