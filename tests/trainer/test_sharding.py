"""Most of sharding on real ranks is tested in test_ranks.py."""

import pytest
import torch
from torch import nn

from headrace.trainer._layouts._sharded_passes import choose_units
from support import ranks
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


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("blocks", "optimizer", "limit"), [(40, "SGD", 400), (1, "SGD", 400), (40, "Adam", 900)]
)
def test_a_checkpoint_of_a_gigabyte_adds_about_its_share_to_each_of_four(
    engine, tmp_path, blocks, optimizer, limit
):
    program = f"from support.sharded_memory import measure; report(measure(1000, {blocks}, {optimizer!r}))"
    each = ranks.reports(4, program, tmp_path, engine=engine, timeout=800)
    print(blocks, optimizer, added := {name: max(report[name] for report in each) for name in each[0]})
    assert max(added["save"], added["resume"]) < limit and added["weights"] < 400
