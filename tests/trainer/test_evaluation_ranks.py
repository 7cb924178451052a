"""The scenarios of tests/support/evaluation_scenarios.py, alone and in one job of two ranks."""

import pytest

from support import evaluation_scenarios as scenarios
from support.ranks import reports
from support.training import read_log

JOB = """
from support import evaluation_scenarios as scenarios
from headrace.trainer import Evaluation
import torch

for scenario in scenarios.ON_SEVERAL:
    scenario()
scenarios.begin_a_travelling_epoch()
report(len(scenarios.ON_SEVERAL))
Evaluation()(torch.ones(1), size)  # the job ends with a sum that nobody has read
"""


@pytest.mark.parametrize("scenario", scenarios.ON_ANY_COUNT, ids=lambda each: each.__name__)
def test_on_one_rank(scenario, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scenario()


def test_on_two_ranks_and_resumed_on_one(tmp_path):
    assert reports(2, JOB, tmp_path) == [len(scenarios.ON_SEVERAL)] * 2
    model = scenarios.model_of(scenarios.collecting, metrics={"seen": scenarios.Collect()})
    scenarios.trainer_of(run_dir=tmp_path / "travelling").train(model, epochs=1)
    assert [line["seen"] for line in read_log(tmp_path / "travelling")] == [scenarios.X[:, 0].tolist()]
