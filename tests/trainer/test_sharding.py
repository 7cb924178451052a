"""Sharded models under mpiexec. The scenarios are in tests/support/rank_sharding.py."""

import json

import torch
from torch import nn

from headrace.trainer._layouts._sharded_units import choose_units
from support.rank_sharding import SCENARIOS, Network, adam, close, fit, new_model, small_units, travel
from support.ranks import run

JOB = """
import traceback, warnings
from support.rank_sharding import SCENARIOS, fit, new_model, small_units, travel
warnings.simplefilter("error")

outcomes = {}
with small_units():
    for scenario in SCENARIOS[size]:
        try:
            scenario()
            outcomes[scenario.__name__] = "passed"
        except AssertionError:
            outcomes[scenario.__name__] = traceback.format_exc()
            traceback.print_exc()
    if size == 2:
        travel(2, "sharded")
        travel(3, "replicated")
        travel(4, "sharded")
    else:
        travel(5, "sharded")
    report(outcomes)
    if size == 2:
        def fail(gradient):
            if rank == 1:
                raise OSError("in the middle of a backward pass")
        def step(module, batch):
            scores = module(batch["samples"])
            scores.register_hook(fail)
            return scores.sum(1)
        fit(new_model(step))
"""


def test_sharded_jobs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    travel(1, "replicated")
    jobs = {size: run(size, JOB, tmp_path) for size in SCENARIOS}
    for size, scenarios in SCENARIOS.items():
        for rank in range(size):
            report = tmp_path / f"report-{size}-{rank}.json"
            assert report.exists(), jobs[size].stderr
            assert json.loads(report.read_text()) == {each.__name__: "passed" for each in scenarios}
    assert (jobs[3].returncode, jobs[3].stderr) == (0, "")
    assert jobs[2].returncode != 0 and "OSError: in the middle of a backward pass" in jobs[2].stderr
    close(travel(6, "replicated"), fit(new_model(optimizer=adam), epochs=6)[0], atol=1e-4)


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
