"""What needs no other trainer installed. The rest is in tests/other_trainers."""

import pytest
import torch
from torch.utils.data import DataLoader

from headrace.stages import Loader
from headrace.trainer import adapt


def epoch_of(loader):
    return [batch["samples"].tolist() for batch in loader]


@pytest.mark.parametrize("name", ["sampler", "batch_sampler"])
def test_a_script_sets_the_epoch_on_a_sampler(name):
    plain, loader = Loader(torch.arange(19), 4), Loader(torch.arange(19), 4)
    epochs = [epoch_of(plain) for _ in range(3)]
    for epoch in (2, 0, 0):
        getattr(loader, name).set_epoch(epoch)
        assert epoch_of(loader) == epochs[epoch]


def test_setting_the_epoch_keeps_a_loaded_position():
    first, second = Loader(torch.arange(19), 4), Loader(torch.arange(19), 4)
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    second.sampler.set_epoch(0)
    assert epoch_of(second) == epoch_of(batches)


@pytest.mark.parametrize(
    ("size", "drop_last", "lengths"), [(4, False, (19, 5)), (4, True, (16, 4)), (32, False, (19, 1))]
)
def test_the_samplers_count_samples_and_batches(size, drop_last, lengths):
    loader = Loader(torch.arange(19), size, drop_last=drop_last)
    assert (len(loader.sampler), len(loader.batch_sampler)) == lengths


def test_a_data_loader_cannot_be_made_from_a_loaders_parts():
    loader = Loader(torch.arange(19), 4)
    with pytest.raises(TypeError, match="load_state_dict or seek"):
        list(DataLoader(loader.dataset, batch_sampler=loader.batch_sampler))


def test_adapt_refuses_what_is_no_trainer():
    with pytest.raises(TypeError, match="adapt got a Loader"):
        adapt(Loader(torch.arange(19), 4))
