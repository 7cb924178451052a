"""The built-in callbacks and export under mpiexec, all in one launch."""

from support import rank_callbacks
from support.ranks import reports

JOB = """
from support.rank_callbacks import SCENARIOS
passed = []
for scenario in SCENARIOS:
    scenario()
    passed.append(scenario.__name__)
report(passed)
"""


def test_the_scenarios_pass_on_two_ranks(tmp_path):
    assert reports(2, JOB, tmp_path) == [[each.__name__ for each in rank_callbacks.SCENARIOS]] * 2
