"""Training under mpiexec. A launch is slow, so each job runs many scenarios, which are in tests/support."""

import json

import pytest
import torch

from support import rank_control, rank_gradients, rank_reruns
from support.ranks import reports, run
from support.training import read_log

SCENARIOS = {
    2: rank_gradients.ON_ANY_COUNT + rank_control.ON_TWO + rank_reruns.SCENARIOS,
    3: rank_gradients.ON_ANY_COUNT + rank_gradients.ON_THREE,
    4: rank_gradients.ON_ANY_COUNT,
}

SCENARIO_JOB = """
import traceback
from support import rank_control, rank_gradients, rank_reruns

outcomes = {}
for name in sys.argv[1:]:
    try:
        (vars(rank_control) | vars(rank_gradients) | vars(rank_reruns))[name]()
        outcomes[name] = "passed"
    except AssertionError:
        outcomes[name] = traceback.format_exc()
        print(outcomes[name], file=sys.stderr)
if size < 4:
    rank_control.travel("travelled", {2: 2, 3: 7}[size])
report(outcomes)
"""

KILLED_JOB = """
import logging, signal
from headrace.trainer import Checkpoint
from support.rank_control import noisy_model, on_rank_1
from support.training import make_trainer, weights

def train(folder, *callbacks, epochs=3):
    model = noisy_model()
    make_trainer(folder, Checkpoint(steps=1), *callbacks).train(model, epochs=epochs)
    return weights(model)

def sending(number, step):
    return on_rank_1("on_batch_end", lambda _: signal.raise_signal(number), step=step)

if sys.argv[1] == "first":
    train("run", sending(signal.SIGKILL, 6))
began = []
report([train("run", on_rank_1("on_train_begin", lambda c: began.append(c.step))), train("unbroken"), began])
logging.basicConfig(level=logging.INFO)
train("signalled", sending(signal.SIGTERM, 2))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def outcomes(folder):
    return {
        ranks: reports(ranks, SCENARIO_JOB, folder, *(each.__name__ for each in scenarios))
        for ranks, scenarios in SCENARIOS.items()
    }


@pytest.mark.parametrize(
    ("ranks", "name"),
    [(ranks, each.__name__) for ranks, scenarios in SCENARIOS.items() for each in scenarios],
)
def test_scenario(outcomes, ranks, name):
    for outcome in outcomes[ranks]:
        assert outcome[name] == "passed", outcome[name]


def global_batches(run_dir):
    batches = {}
    for file in sorted(run_dir.glob("seen-*.json")):
        for step, indices in json.loads(file.read_text()):
            batches.setdefault(step, []).append(indices)
    return {
        step: [shares[place % len(shares)][place // len(shares)] for place in range(sum(map(len, shares)))]
        for step, shares in batches.items()
    }


@pytest.mark.usefixtures("outcomes")
def test_a_run_moves_from_two_ranks_to_three_to_one(folder):
    travelled, unbroken = (rank_control.travel(folder / name, 9) for name in ("travelled", "stayed"))
    assert len(list(folder.glob("travelled/seen-*.json"))) == 2 + 3 + 1
    assert global_batches(folder / "travelled") == global_batches(folder / "stayed")
    torch.testing.assert_close(travelled.module.state_dict(), unbroken.module.state_dict(), rtol=0, atol=1e-4)
    assert read_log(folder / "travelled") == [pytest.approx(x, abs=1e-4) for x in read_log(folder / "stayed")]


@pytest.fixture(scope="module")
def relaunched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    assert run(2, KILLED_JOB, folder, "first").returncode != 0
    return folder, run(2, KILLED_JOB, folder, "second")


def test_a_killed_job_resumes_bit_for_bit(relaunched):
    folder, _ = relaunched
    resumed, unbroken, began = json.loads((folder / "report-2-1.json").read_text())
    assert began in ([4], [5])
    assert resumed == unbroken
    assert read_log(folder / "run") == read_log(folder / "unbroken")


def test_a_signal_on_one_rank_ends_the_job_with_one_message(relaunched):
    _, done = relaunched
    assert done.returncode == 75, done.stderr
    assert done.stderr.count("Stopped by SIGTERM at step 2") == 1
    assert done.stderr.count("Global batch size 8, local batch size 4") == 1


def test_a_callbacks_error_on_one_rank_ends_the_job(tmp_path):
    program = """
    from headrace.trainer import Checkpoint
    from support.rank_control import on_rank_1
    from support.training import make_model, make_trainer

    failing = on_rank_1("on_batch_end", lambda _: 1 / 0, mode="validation")
    make_trainer("run", Checkpoint(steps=1), failing).train(make_model(), epochs=10**6)
    """
    done = run(2, program, tmp_path)
    assert done.returncode == 1
    assert "ZeroDivisionError" in done.stderr and "on rank 1 of 2" in done.stderr
