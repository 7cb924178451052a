"""Sub-grids under mpiexec. A launch is slow, so each job runs many scenarios, which are in tests/support."""

import json

import pytest
import torch

from headrace.scripts.examples import surrogate
from headrace.trainer._layouts._subgrids._grids import block
from support import rank_subgrids
from support.ranks import run

SCENARIOS = {2: rank_subgrids.ON_ANY_COUNT + rank_subgrids.ON_TWO, 4: rank_subgrids.ON_ANY_COUNT}

JOB = """
import traceback
from support import rank_subgrids

outcomes = {}
for name in sys.argv[1:]:
    try:
        getattr(rank_subgrids, name)()
        outcomes[name] = "passed"
    except AssertionError:
        outcomes[name] = traceback.format_exc()
        print(outcomes[name], file=sys.stderr)
report(outcomes)

if size == 2:
    model = rank_subgrids.make_model()
    rank_subgrids.make_trainer().evaluate(model)
    if rank == 0:
        model.module(rank_subgrids.torch.zeros(1, 7).double())
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("subgrids")


@pytest.fixture(scope="module")
def jobs(folder):
    rank_subgrids.travel(1, folder / "travelled")
    return {size: run(size, JOB, folder, *names) for size, names in SCENARIOS.items()}


@pytest.mark.parametrize(("size", "name"), [(n, name) for n, names in SCENARIOS.items() for name in names])
def test_on_ranks(jobs, folder, size, name):
    for rank in range(size):
        report = folder / f"report-{size}-{rank}.json"
        assert report.exists(), jobs[size].stderr
        assert json.loads(report.read_text())[name] == "passed"


def test_one_process_finishes_what_sub_grids_left(jobs, folder):
    assert jobs[4].returncode == 0, jobs[4].stderr
    lines = (folder / "travelled" / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [3, 6]
    resumed, unbroken = rank_subgrids.travel(9, folder / "travelled"), rank_subgrids.travel(9, None)
    torch.testing.assert_close(resumed, unbroken, **rank_subgrids.CLOSE)


def test_a_rank_that_calls_the_branches_alone_is_told(jobs):
    assert jobs[2].returncode != 0
    assert "rank 1 has ended, so rank 0 would wait for ever while sending the pieces" in jobs[2].stderr


def test_the_surrogate_explains_most_of_each_output(jobs):
    errors = dict(each.split(": ") for each in jobs[2].stdout.splitlines()[-1].split(", "))
    runs = surrogate.simulate(1024)
    for name in surrogate.OUTPUTS:
        assert float(errors[name]) < 0.1 * runs[name].var(0).mean()


@pytest.mark.parametrize(
    ("size", "expected"),
    [(6, [[0, 1], [2, 3], [4, 5]]), (4, [[0], [1], [2, 3]]), (2, [[0], [0], [1]]), (1, [[0], [0], [0]])],
)
def test_the_ranks_of_three_branches(size, expected):
    assert [list(block(branch, 3, size)) for branch in range(3)] == expected
