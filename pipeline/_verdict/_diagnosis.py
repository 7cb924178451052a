"""Which stage limits a pipeline, said in a sentence."""

from typing import NamedTuple

from .._measuring._readings import COMPUTE, Reading, StageStatistics, clues_of
from ._advisor import Advisor, Remedy
from ._load import MOST_GAIN, Load

#: Compute that waits for less than this share of its time has nothing to gain from the stages before it.
_NEGLIGIBLE = 0.05
#: A wait that is worth naming.
NOTABLE = 0.2
_MOSTLY = 0.5
#: A stage that spends this share of its busy time waiting for the GIL is the holder's victim.
_VICTIM = 0.3
_FEWEST_BATCHES, _REDECODED = 3, 3
_WORTH_NAMING = 1.05


class Verdict(NamedTuple):
    bottleneck: str
    gain: float
    advice: str


class Waits(NamedTuple):
    """A trainer's seconds. To the pipeline, the waits are part of compute."""

    ranks: float = 0.0
    checkpoints: float = 0.0
    callbacks: float = 0.0
    #: How long the GPU was busy.
    device: float | None = None
    #: The callback and hook that took longest.
    slowest_hook: str = ""

    def shares(self, compute: StageStatistics) -> dict[str, float]:
        seconds = {"ranks": self.ranks, "checkpoints": self.checkpoints, "callbacks": self.callbacks}
        data = compute.starved_seconds
        if self.device is not None:  # a GPU that works while its host waits has not waited
            data = min(data, max(0.0, compute.seconds - self.device - sum(seconds.values())))
        seconds = {"data": data, **seconds}
        whole = max(compute.seconds, sum(seconds.values()))
        return {name: part / whole if whole > 0 else 0.0 for name, part in seconds.items()}

    def plus(self, earlier: "Waits") -> "Waits":
        return Waits(
            self.ranks + earlier.ranks,
            self.checkpoints + earlier.checkpoints,
            self.callbacks + earlier.callbacks,
            earlier.device if self.device is None else self.device + (earlier.device or 0.0),
            max(self, earlier, key=lambda each: each.callbacks).slowest_hook,
        )


class Scope(NamedTuple):
    """The run of which the pipeline's time is a part. By default it is all of it."""

    seconds: float = 0.0
    #: What to call that part.
    part: str | None = None

    @property
    def subject(self) -> str:
        return self.part or "this run"

    def gain(self, own: float, seconds: float) -> float:
        """The whole run's, if so many of its seconds pass `own` times as fast."""
        return own if seconds >= self.seconds else self.seconds / (self.seconds - seconds + seconds / own)


class Evidence(NamedTuple):
    """All that a verdict rests on."""

    total: Reading
    #: The part of the total that came before each run's first result was finished with.
    warm_up: Reading
    advisor: Advisor
    waits: Waits = Waits()
    #: Whether that is no warm-up, since many short runs each pay it.
    start_counts: bool = False


def diagnose(evidence: Evidence, scope: Scope) -> Verdict:
    total, warm_up, advisor, waits, start_counts = evidence
    if total.seconds <= 0:
        return Verdict(COMPUTE, 1.0, "Nothing has been consumed yet, so no stage has shown a limit.")
    steady, remark = (_with_start if start_counts else _without_warm_up)(total, warm_up)
    load = Load(steady, advisor.store, advisor.cores, min(1.0, (waits.device or 0.0) / total.seconds))
    verdict = _of_waits(load, total.stages[COMPUTE], waits, scope) or _of_stages(load, advisor, scope)
    return verdict._replace(advice=verdict.advice + remark)


def _with_start(total: Reading, warm_up: Reading) -> tuple[Reading, str]:
    if (share := warm_up.stages[COMPUTE].starved_seconds / total.seconds) < _MOSTLY:
        return total, ""
    return total, f" The first batch, which pays for opening and starting, takes {share:.0%} of a pass."


def _without_warm_up(total: Reading, warm_up: Reading) -> tuple[Reading, str]:
    """The reading to judge by, and what the user should know about it."""
    steady = total.plus(warm_up, -1)
    start = total.seconds - steady.seconds
    if start > 0 and (steady.usage.batches < _FEWEST_BATCHES or steady.seconds <= 0):
        return total, " This rests on very few batches, and includes the time to start."
    if start > max(0.25 * total.seconds, 0.1):
        return steady, f" This leaves out the {start:.1f} s that it took to start."
    return steady, ""


def _of_waits(load: Load, compute: StageStatistics, waits: Waits, scope: Scope) -> Verdict | None:
    shares = waits.shares(compute)
    name = max(("ranks", "checkpoints", "callbacks"), key=shares.__getitem__)
    if (lost := shares[name]) < max(NOTABLE, min(shares["data"], load.stages[COMPUTE].starved)):
        return None
    gain = scope.gain(1 / max(1 - lost, load.next_limit(COMPUTE, more_cores=True)), compute.seconds)
    limit, change = {
        "ranks": ("other ranks", "speed up the slowest rank, or take larger batches to meet less often"),
        "checkpoints": ("checkpoints", "save less often with Checkpoint(seconds=N), or to a faster disk"),
        "callbacks": ("callbacks", f"make {waits.slowest_hook} cheaper, or have it act less often"),
    }[name]
    seen = f"compute waits for them {shares[name]:.0%} of the time"
    return Verdict(name, gain, f"{limit} limit {scope.subject}: {seen}; {change}{up_to(gain)}.")


def _of_stages(load: Load, advisor: Advisor, scope: Scope) -> Verdict:
    compute = load.stages[COMPUTE]
    name = _limit_in_lockstep(load) if advisor.lockstep or advisor.on_demand else _limit(load)
    if name == COMPUTE:
        return _of_compute(load, advisor, scope)
    if advisor.lockstep:
        # Only the stages that tune themselves will make several calls at once.
        serial = (x for x in load.stages if load.fact(x, "automatic") is None or load.fact(x, "ceiling"))
        busiest = max(load.stages[x].busy for x in serial)
        gain = 1 / max(busiest, load.used_cores / load.free_cores, load.loop_cores, 1 / MOST_GAIN)
        remedy = Remedy("With workers=0 nothing overlaps", "leave that setting out", gain)
    else:
        remedy = advisor.remedy(load, name)
    seen = f"compute waits {compute.starved:.0%} of the time"
    if name == load.gil_holder and (lost := load.lost_to_gil(COMPUTE, name)) >= _NEGLIGIBLE:
        seen = f"compute waits {compute.starved:.0%} of the time for data and {lost:.0%} for the GIL"
    name, gain = advisor.blamed(load, name), scope.gain(max(1.0, remedy.gain), compute.seconds)
    advice = f"{name} limits {scope.subject}: {seen}. {remedy.cause}; {remedy.change}{up_to(gain)}."
    return Verdict(name, gain, advice)


def _limit(load: Load) -> str:
    """The stage with the largest load, unless that is only waiting for another to let go of the GIL."""
    wait = min(load.stages[COMPUTE].starved, 1 - load.device)
    fed, name = wait < _NEGLIGIBLE, max(list(load.stages)[:-1], key=load.of)
    # A stage that runs on compute's thread is busy for as long as it is asked, and holds up those after it.
    if borrower := next((x for x in load.stages if load.fact(x, "processes") == 0), None):
        return borrower if wait >= NOTABLE else COMPUTE
    if load.loop_blocker and not fed:  # every stage then waits for the loop, and may look like the limit
        return load.loop_blocker
    # A stage that delivers in bursts makes compute wait, although compute is the busier of the two.
    if fed or (wait < _MOSTLY and load.of(name) < min(load.of(COMPUTE), wait if wait >= NOTABLE else 1.0)):
        name = COMPUTE
    holder = load.gil_holder
    if holder is None or holder == name or load.device > 1 - _NEGLIGIBLE:
        return name
    lost = load.lost_to_gil(name, holder)
    if holder == COMPUTE:
        return COMPUTE if lost >= _VICTIM * load.of(name) and load.of(COMPUTE) >= 0.5 else name
    no_room_to_gain = not fed and load.gil(holder) >= min(0.8, load.of(name) - lost)
    return holder if lost >= _VICTIM * load.of(name) or no_room_to_gain else name


def _limit_in_lockstep(load: Load) -> str:
    if load.stages[COMPUTE].starved < NOTABLE:
        return COMPUTE
    *stages, _ = load.stages.values()
    return max(stages, key=lambda stage: stage.busy * stage.workers).name


def _of_compute(load: Load, advisor: Advisor, scope: Scope) -> Verdict:
    *stages, compute = load.stages.values()
    # Libraries' own threads are taken for torch's, unless a reader keeps decoding chunks on them.
    decoding = any(clues_of(stage).decoded > _REDECODED * stage.samples for stage in stages)
    own = compute.cores if decoding else load.used_cores - sum(stage.cores for stage in stages)
    gain = 1 / load.next_limit(COMPUTE, cores_saved=own)
    greedy = max(stages, key=lambda stage: stage.cores)
    seen, change = f"it waits for data {compute.starved:.0%} of the time", None
    if load.device > compute.busy:
        seen = f"the GPU is busy {load.device:.0%} of the time"
    elif load.crowded and load.wanted_cores(COMPUTE) > 0.6 * compute.busy:
        seen += f". The CPU is full: other processes make computing take {load.stretch:.1f} times as long"
        change, gain = "give this job cores of its own", min(gain, load.stretch)
    elif load.full and load.stretch >= 1.15 and greedy.cores >= 0.25 * load.cores:
        seen += f". The CPU is full, and {greedy.name} takes {greedy.cores:.1f} of its {load.cores} cores"
        change = "use more cores"
        gain = max(load.stretch, load.cores / max(load.cores - greedy.cores, 0.25 * load.cores))
    elif load.gil_holder == COMPUTE and compute.starved >= _NEGLIGIBLE:
        seen += ", and its own Python code keeps the stages from running"
    elif compute.starved >= NOTABLE:
        seen += ", though the stages have time to spare"
        change = "free the CPU of other work, or take larger batches"
        gain = min(gain, 1 / max(1 - compute.starved, 1 / MOST_GAIN))
    limit = f"compute limits {scope.subject}: {seen}"
    if change is not None:
        gain = scope.gain(gain, compute.seconds)
        return Verdict(COMPUTE, gain, f"{limit}; {change}{up_to(gain)}.")
    # How much faster the loop can be made is not known, so this gain is room and no forecast.
    room = "The data has little speed to spare"
    if gain >= _WORTH_NAMING:
        room = f"The data could arrive about {_figure(gain)} times as fast"
    return Verdict(COMPUTE, gain, f"{limit}; only a faster loop or model helps. {room}.")


def up_to(gain: float) -> str:
    if gain < _WORTH_NAMING:
        return ", though the next limit is close behind"
    return f" for up to {_figure(gain)}\N{MULTIPLICATION SIGN}"


def _figure(gain: float) -> str:
    return f"{gain:.{0 if gain >= 10 else 1}f}"
