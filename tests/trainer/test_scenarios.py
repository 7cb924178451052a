"""The scenarios of weights, evaluation, callbacks and their combinations, alone and on two ranks."""

import pytest

from support import combinations, rank_callbacks, weights
from support import evaluation_scenarios as evaluation
from support.ranks import reports
from support.training import read_log

ON_ONE = weights.ON_ANY_COUNT + evaluation.ON_ANY_COUNT + combinations.ON_ANY_COUNT
ON_TWO = combinations.ON_SEVERAL + weights.ON_SEVERAL + evaluation.ON_SEVERAL + rank_callbacks.ON_SEVERAL

JOB = """
import torch
from headrace.trainer import Evaluation
from support import combinations, evaluation_scenarios as evaluation, rank_callbacks, weights

passed = []
for part in (combinations, weights, evaluation, rank_callbacks):
    for scenario in part.ON_SEVERAL:
        scenario()
        passed.append(scenario.__name__)
evaluation.begin_a_travelling_epoch()
report(passed)
Evaluation()(torch.ones(1), size)  # the job ends with a sum that nobody has read
"""


@pytest.mark.parametrize("scenario", ON_ONE)
def test_on_one_rank(scenario, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scenario()


@pytest.mark.long(engine="mpi")
def test_on_two_ranks_and_resumed_on_one(tmp_path, engine):
    assert reports(2, JOB, tmp_path, engine=engine) == [[each.__name__ for each in ON_TWO]] * 2
    model = evaluation.model_of(evaluation.collecting, metrics={"seen": evaluation.Collect()})
    evaluation.trainer_of(run_dir=tmp_path / "travelling").train(model, epochs=1)
    assert [line["seen"] for line in read_log(tmp_path / "travelling")] == [evaluation.X[:, 0].tolist()]
