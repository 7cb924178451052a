"""Sharding on real ranks is tested in test_ranks.py."""

import torch
from torch import nn

from headrace.trainer._layouts._sharded_passes import choose_units
from support.rank_sharding import Network, fit, new_model, small_units


def test_one_rank_changes_nothing():
    model = new_model()
    parameters = list(model.module.parameters())
    torch.testing.assert_close(fit(model)[0], fit(new_model(distribution="replicated"))[0], rtol=0, atol=0)
    assert list(map(id, model.module.parameters())) == list(map(id, parameters))
    assert not torch.distributed.is_initialized()


def test_units_are_large_members_of_containers_that_share_no_weight():
    network = Network()
    repeated, small = nn.Linear(5, 5), nn.Linear(2, 2)
    pair = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    module = nn.Sequential(nn.ModuleList([repeated, repeated, pair]), small, network)
    with small_units():
        assert choose_units(module) == [repeated, pair, network.blocks[0], network.blocks[1], network]
    assert choose_units(module) == []
