"""Comparing the ranks, to find one that holds up the rest."""

import socket
from collections.abc import Sequence
from dataclasses import replace
from statistics import median_low
from typing import NamedTuple

from ...pipeline import Interval, Statistics
from ...pipeline._internal import Scope, slowest_hook

#: A straggler needs this many times as long as a typical rank for the same samples.
SLOWER = 1.25
#: It costs at least this share of the time, and this many seconds: less may be one hiccup of a host.
_LEAST_SHARE = 0.1
_LEAST_SECONDS = 0.25
#: How many ranks have a line for one interval.
MOST_RANKS = 16
_ALL_THE_RUN = Scope()


class Pace(NamedTuple):
    """The little that the ranks tell each other about an interval. Times are seconds."""

    host: str
    samples: int
    seconds: float
    computing: float
    waiting_for_ranks: float
    #: How long the rank would have needed for its samples on its own.
    needed: float
    #: The stage before compute that worked longest on them.
    slowest_stage: str
    in_callbacks: float
    slowest_hook: str


class Straggler(NamedTuple):
    rank: int
    #: `"compute"`, `"callbacks"`, or the stage that holds it up.
    cause: str
    gain: float
    advice: str


def pace_of(statistics: Statistics) -> Pace:
    stages, waits = dict(statistics.stages), statistics.waits
    compute = stages.pop("compute")
    samples, seconds = compute.samples, compute.seconds
    working = seconds * max(0.0, 1 - waits["ranks"] - waits["checkpoints"])
    # A rank that waits for another prefetches meanwhile, so only its stages' work shows how fast it could go.
    work = {
        name: stage.busy_seconds * min(1.0, samples / max(1, stage.samples)) for name, stage in stages.items()
    }
    slowest = max(work, key=work.__getitem__)
    computing = max(0.0, working - seconds * (waits["data"] + waits["callbacks"]))
    needed = max(working, work[slowest])
    host, hooks = socket.gethostname(), (seconds * waits["callbacks"], slowest_hook(statistics))
    return Pace(host, samples, seconds, computing, seconds * waits["ranks"], needed, slowest, *hooks)


def find_straggler(paces: Sequence[Pace], scope: Scope = _ALL_THE_RUN) -> Straggler | None:
    rank = max(range(len(paces)), key=lambda each: paces[each].needed)
    slow = paces[rank]
    others = [pace for each, pace in enumerate(paces) if each != rank and pace.samples]
    if not others or slow.seconds <= 0:
        return None
    # A rank with a larger share of the batch may take longer by as much.
    scales = [max(1.0, slow.samples / pace.samples) for pace in others]
    typical = median_low(pace.needed * scale for pace, scale in zip(others, scales, strict=True))
    # As long a wait as the slowest rank has too is for the exchange, or for ranks that are late in turn.
    waited = median_low(pace.waiting_for_ranks for pace in others) - slow.waiting_for_ranks
    lost = min(slow.needed - typical, waited)
    if slow.needed < SLOWER * typical or lost < max(_LEAST_SECONDS, _LEAST_SHARE * slow.seconds):
        return None
    usual = median_low(pace.computing * scale for pace, scale in zip(others, scales, strict=True))
    cause = "compute" if slow.computing - usual >= (slow.needed - typical) / 2 else slow.slowest_stage
    if slow.in_callbacks - median_low(pace.in_callbacks for pace in others) >= (slow.needed - typical) / 2:
        cause = "callbacks"
    gain = scope.gain(slow.seconds / max(slow.seconds - lost, typical, slow.seconds / 1000), slow.seconds)
    alike = sum(
        pace.needed * scale > (typical + slow.needed) / 2 for pace, scale in zip(others, scales, strict=True)
    )
    company = f", and {alike} more {'is' if alike == 1 else 'are'} nearly as slow" if alike else ""
    culprit, remedy = {
        "compute": (cause, "Look for other work on its cores or GPU, and for costlier samples"),
        "callbacks": (f"callback {slow.slowest_hook}", "Make that cheaper, or have it act less often"),
    }.get(cause, (cause, "Check the load, storage and network of that host"))
    where = f" in {scope.part}" if scope.part else ""
    # Of their own intervals, as their lines have it: those may be longer than the straggler's.
    share = median_low(pace.waiting_for_ranks / pace.seconds if pace.seconds else 0.0 for pace in others)
    advice = (
        f"rank {rank} on {slow.host} holds up the others{where}: they wait for it "
        f"{share:.0%} of the time, because its {culprit} is slow{company}. "
        f"{remedy}; at the others' pace the run would be up to {gain:.1f}\N{MULTIPLICATION SIGN} as fast."
    )
    return Straggler(rank, cause, gain, advice)


def with_straggler(interval: Interval, straggler: Straggler | None) -> Interval:
    """With the verdict on all ranks in place of one rank's."""
    if straggler is None:
        return interval
    limit = straggler.cause if interval.rank == straggler.rank else "ranks"
    return replace(
        interval, bottleneck=limit, gain=straggler.gain, advice=straggler.advice, straggler=straggler.rank
    )


def ranks_to_keep(paces: Sequence[Pace]) -> set[int]:
    """Rank 0 and the slowest."""
    slowest = sorted(range(1, len(paces)), key=lambda rank: -paces[rank].needed)
    return {0, *slowest[: MOST_RANKS - 1]}
