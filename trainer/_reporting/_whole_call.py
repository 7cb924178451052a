"""The verdict on all of a call's time, over all ranks: its loaders' passes, callbacks, saves and rounds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import median_low
from typing import NamedTuple

from ...pipeline import Statistics
from ...pipeline._internal import MOST_GAIN, NOTABLE, Scope, least_seconds, up_to, verdict_in
from ._stragglers import SLOWER, Pace, find_straggler
from ._timesheet import Path, Timesheet

TRAINING, OTHER = "training", "other"
#: Stands for who asked, of the save that ends a call.
_LAST = "the end"
#: The call's own activity is spoken of as the run if it takes this share of the time.
_NEARLY_ALL = 0.8


class Part(NamedTuple):
    #: An activity, "callbacks", "checkpoints", "tournament", "writing" or "other".
    kind: str
    #: The callback and hook that it is, or that asked for it.
    by: str = ""


class Account(NamedTuple):
    """What one rank tells the others of a call."""

    host: str
    #: Each part's seconds, without and with its waits for other ranks.
    own: dict[Part, float]
    spent: dict[Part, float]
    #: Of each activity.
    paces: dict[str, Pace]


class Judgement(NamedTuple):
    bottleneck: str
    gain: float
    advice: str
    #: The seconds that the limit has cost. The compute that the call was made for is no loss.
    lost: float
    straggler: int | None = None
    #: The activity whose stages are the limit.
    activity: str | None = None
    #: Whether that activity's wait for data is too short to be worth naming.
    fed: bool = True


def activity_of(mode: str) -> str:
    """The name of a pass in eval mode."""
    return {"validation": "validation", "predict": "prediction"}.get(mode, f"evaluation on {mode}")


def account_of(sheet: Timesheet, host: str, paces: dict[str, Pace]) -> Account:
    on_host, on_device = sheet.on_host(), sheet.on_device()
    booked = on_device if any(on_device.values()) else on_host
    # A GPU lags behind its host, so it is its shares that are applied to the time.
    scale = sum(on_host.values()) / sum(booked.values())
    own: defaultdict[Part, float] = defaultdict(float)
    spent: defaultdict[Part, float] = defaultdict(float)
    for path, seconds in booked.items():
        part = _part_of(path)
        spent[part] += scale * seconds
        own[part] += 0.0 if "ranks" in dict(path) else scale * seconds
    return Account(host, dict(own), dict(spent), paces)


def _part_of(path: Path) -> Part:
    """The innermost, except that a save or a round is one thing."""
    part, by, watched = Part(OTHER), "", False
    for kind, name in path:
        if kind == "activity":
            part = Part(name, by)
        elif kind == "callbacks":
            part, by = Part(kind, name), name
        elif kind == "watch":
            watched = True
        elif kind == "checkpoints":
            return Part(kind, by or ("" if watched else _LAST))
        elif kind in ("tournament", "writing"):
            return Part(kind)
    return part


class WholeCall:
    """`statistics` are rank 0's, of each activity. `main` is the activity that the call was made for."""

    def __init__(self, accounts: Sequence[Account], statistics: Mapping[str, Statistics], main: str) -> None:
        self._accounts = accounts
        self._statistics = statistics
        self._main = main
        self._wall = sum(accounts[0].spent.values())
        self._parts = list(dict.fromkeys(part for account in accounts for part in account.spent))
        costs = {part.kind: self._cost(self._of_kind(part.kind)) for part in self._parts}
        #: What each kind of part has cost, the largest first.
        self.seconds = dict(sorted(costs.items(), key=lambda item: -item[1]))

    def judge(self) -> Judgement:
        """The main activity's limit, unless something beside it costs more, and enough to be worth naming."""
        own = self._of_activity(self._main)
        beside = next((kind for kind in self.seconds if kind not in (self._main, OTHER)), None)
        if beside is None or self.seconds[beside] < max(NOTABLE * self._wall, own.lost):
            return own
        return self._of_activity(beside) if beside in self._statistics else self._of_pause(beside)

    def _of_activity(self, activity: str) -> Judgement:
        statistics, cost = self._statistics[activity], self.seconds.get(activity, 0.0)
        beside = activity != self._main
        named = beside or cost < _NEARLY_ALL * self._wall
        scope = Scope(self._wall, f"{activity}, which takes {self._share(cost)}" if named else None)
        paces = [account.paces[activity] for account in self._accounts]
        limit, gain, advice = verdict_in(statistics, scope)
        if straggler := find_straggler(paces, scope):
            limit, gain, advice = "ranks", straggler.gain, straggler.advice
        if (cause := straggler.cause if straggler else limit) in ("callbacks", "checkpoints"):
            return self._of_pause(cause)
        if beside and limit == "compute":
            gain = self._gain(self._of_kind(activity))
            seen = f"it takes {self._share(cost)}, and waits for data {statistics.waits['data']:.0%} of that"
            advice = f"{activity} limits this run: {seen}; {self._less_of(activity)}{up_to(gain)}."
        elif beside:
            advice += f" It also helps to {self._less_of(activity)}."
        # The gain is small where a second stage is as slow, and the waits are small where the GIL is lost.
        waited = statistics.waits["data"] * paces[0].seconds + min(x.waiting_for_ranks for x in paces)
        lost = 0.0 if limit == "compute" else min(cost, max(self._wall * (1 - 1 / gain), waited))
        rank, fed = None if straggler is None else straggler.rank, statistics.waits["data"] < NOTABLE
        return Judgement(limit, gain, advice, cost if beside else lost, rank, activity, fed)

    def _less_of(self, activity: str) -> str:
        if by := self._costliest(activity).by:
            return f"have {by} evaluate less often, or on fewer samples"
        return "validate less often, with a larger validate_every=N, or on fewer samples"

    def _of_pause(self, kind: str) -> Judgement:
        part, rank = self._costliest(kind), None
        gain, share = self._gain([part]), self._share(cost := self._cost([part]))
        if kind == "callbacks":
            limit, seen = f"the callback {part.by} limits", f"it takes {share}"
            if (rank := self._slow_rank(part)) is not None:
                seen += f" on rank {rank} ({self._accounts[rank].host}), and the others wait for it"
            if self.seconds[kind] - cost >= NOTABLE / 2 * self._wall:
                seen += f", and all callbacks {self.seconds[kind] / self._wall:.0%}"
            change = "make it cheaper, or have it act less often"
        elif kind == "tournament":
            limit, seen = "the tournament limits", f"its rounds take {share}"
            change = "play less often, with a larger Tournament(steps=N), or score on fewer samples"
            if max(account.own.get(part, 0.0) for account in self._accounts) < cost / 2:
                seen += ", mostly in waiting for other trainers and trading models"
                change = f"speed up the slowest trainer, or {change}"
        elif kind == "writing":
            limit, seen = "writing the predictions limits", f"it takes {share}"
            change = "return fewer or smaller outputs, or write to a faster disk"
        elif part.by == _LAST:
            limit, seen = "checkpoints limit", f"the save at its end takes {share}"
            change = "train for longer in each call, or save to a faster disk"
        elif part.by:
            limit, seen = "checkpoints limit", f"those of {part.by.rpartition('.')[0]} take {share}"
            change = "validate less often, with a larger validate_every=N, or save to a faster disk"
        else:
            limit, seen = "checkpoints limit", f"they take {share}"
            change = "save less often with Checkpoint(seconds=N), or to a faster disk"
        advice = f"{limit} this run: {seen}; {change}{up_to(gain)}."
        return Judgement(kind, gain, advice, self.seconds.get(kind, 0.0), rank)

    def _of_kind(self, kind: str) -> list[Part]:
        return [part for part in self._parts if part.kind == kind]

    def _costliest(self, kind: str) -> Part:
        return max(self._of_kind(kind), key=lambda part: self._cost([part]), default=Part(kind))

    def _cost(self, parts: Sequence[Part]) -> float:
        """The slowest rank's own time. A wait that not all ranks have is for something else, elsewhere."""
        own = max(_sum(account.own, parts) for account in self._accounts)
        return max(own, min(_sum(account.spent, parts) for account in self._accounts))

    def _gain(self, parts: Sequence[Part]) -> float:
        """Without them, each rank still has its other work, and the loaders, which read ahead meanwhile."""
        gone = {part.kind for part in parts}
        working = max(sum(account.own.values()) - _sum(account.own, parts) for account in self._accounts)
        loading = sum(least_seconds(each) for kind, each in self._statistics.items() if kind not in gone)
        left = max(self._wall - self._cost(parts), working, loading, self._wall / MOST_GAIN)
        return max(1.0, self._wall / left)

    def _slow_rank(self, part: Part) -> int | None:
        seconds = [account.own.get(part, 0.0) for account in self._accounts]
        *others, most = sorted(seconds)
        stands_out = others and most > SLOWER * median_low(others) + NOTABLE / 2 * self._wall
        return seconds.index(most) if stands_out else None

    def _share(self, seconds: float) -> str:
        return f"{min(1.0, seconds / self._wall):.0%} of the run's time"


def _sum(seconds: Mapping[Part, float], parts: Sequence[Part]) -> float:
    return sum(seconds.get(part, 0.0) for part in parts)
