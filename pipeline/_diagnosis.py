"""Which stage limits a pipeline, and what to change."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ._statistics import StageStatistics

COMPUTE = "compute"

#: Compute that waits for less than this share of its time has nothing to gain from the stages before it.
_NEGLIGIBLE = 0.05


class Verdict(NamedTuple):
    bottleneck: str
    advice: str


def diagnose(stages: Mapping[str, "StageStatistics"], remedies: Mapping[str, str]) -> Verdict:
    """The limit is the stage whose workers are busy for the largest share of the time."""
    compute = stages[COMPUTE]
    if compute.seconds == 0:
        return Verdict(COMPUTE, "Nothing has been consumed yet, so no stage has shown a limit.")
    limit = compute if compute.starved < _NEGLIGIBLE else max(stages.values(), key=lambda stage: stage.busy)
    if limit is compute:
        return Verdict(
            COMPUTE,
            f"compute limits this run: it waits for data {compute.starved:.0%} of the time, "
            "so only a faster loop or model would help.",
        )
    remedy = remedies.get(limit.name, f"give it more than its {limit.workers} workers, or make it cheaper")
    return Verdict(
        limit.name,
        f"{limit.name} limits this run: it is busy {limit.busy:.0%} of the time and compute waits "
        f"{compute.starved:.0%}; {remedy}.",
    )
