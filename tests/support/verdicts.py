"""Statistics of ten seconds, made up from shares of the time."""

from dataclasses import replace

from headrace.pipeline import StageStatistics, Statistics
from headrace.pipeline._measuring._readings import Clues, Reading, Usage
from headrace.pipeline._verdict._advisor import Advisor
from headrace.pipeline._verdict._diagnosis import Evidence

_SECONDS, _PROBES = 10, 100


def _stage(name, busy=0, blocked=0, workers=1, cores=0, gil=0, sleeps=0, decodes=0, facts=None):
    """`sleeps` is per second."""
    times = [_SECONDS * share for share in (busy, 1 - busy - blocked, blocked, 0, cores)]
    clues = Clues(sleeps * _SECONDS, gil * _PROBES, 1000 * decodes)
    return StageStatistics(name, workers, 1000, 10**6, *times, _clues=clues)


def measured(advisor=None, *, rank_cores=8, stretch=1, idle=0, loop=0, library=0, **shares):
    shares = {"source": {"blocked": 1}, **shares}
    stages = {name: _stage(name, **given) for name, given in shares.items()}
    facts = {name: given.get("facts", {}) for name, given in shares.items()}
    in_process = (stage for name, stage in stages.items() if "processes" not in facts[name])
    usage = Usage(
        cpu_seconds=_SECONDS * (loop + library) + sum(stage.cpu_seconds for stage in in_process),
        loop_seconds=_SECONDS * loop,
        ran_seconds=1,
        queued_seconds=stretch - 1,
        idle_seconds=idle,
        watched_seconds=1,
        probes=_PROBES,
        gil_wait_seconds=0.25,
        gil_sleeps=100,
        batches=100,
    )
    advisor = replace(advisor or Advisor(), cores=rank_cores)
    return Statistics(Evidence(Reading(stages, usage, facts), Reading({}), advisor))
