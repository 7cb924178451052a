"""The stages' and ranks' figures over several intervals."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from ._folder import Trainer
from ._records import Figures, Interval

#: The lines of one interval, one for each rank that the log kept.
Round = list[Interval]


@dataclass(frozen=True)
class Load:
    """Means over lines, each weighted by its length in time. Over several ranks, they are means per rank."""

    stages: dict[str, Figures]
    waits: Figures
    store: Figures
    bottleneck: str | None


def activities(trainer: Trainer) -> dict[tuple[str, str], list[Round]]:
    """The rounds of each model and mode, the latest first. Training, if there is any, stands alone."""
    found: dict[tuple[str, str], list[Round]] = {}
    ranks: dict[tuple[str, str], set[int]] = {}
    for line in trainer.intervals:
        key = line.model, line.mode
        rounds = found[key] = found.pop(key, [])
        if not rounds or line.rank in ranks[key]:
            rounds.append([])
            ranks[key] = set()
        rounds[-1].append(line)
        ranks[key].add(line.rank)
    latest_first = dict(reversed(found.items()))
    return {key: rounds for key, rounds in latest_first.items() if key[1] == "train"} or latest_first


def length(rounds: Iterable[Round]) -> float:
    return sum(max(line.seconds for line in lines) for lines in rounds)


def last(rounds: list[Round], seconds: float) -> list[Round]:
    """The fewest latest rounds that cover so many seconds."""
    covered, count = 0.0, 0
    while count < len(rounds) and covered < seconds:
        count += 1
        covered += length([rounds[-count]])
    return rounds[-count:]


def periods(rounds: list[Round], most: int) -> list[list[Round]]:
    """The rounds in at most so many consecutive groups that last about equally long."""
    groups, start, total = defaultdict(list), 0.0, length(rounds) or 1.0
    for lines in rounds:
        seconds = length([lines])
        groups[min(most - 1, int((start + seconds / 2) / total * most))].append(lines)
        start += seconds
    return list(groups.values())


def load(rounds: Iterable[Round]) -> Load:
    lines = [line for lines in rounds for line in lines]
    stages = defaultdict(list)
    limits: defaultdict[str | None, float] = defaultdict(float)
    for line in lines:
        limits[line.verdict.bottleneck] += line.seconds
        for name, figures in line.stages.items():
            stages[name].append((figures, line.seconds))
    return Load(
        stages={name: mean(rows) for name, rows in stages.items()},
        waits=mean((line.waits, line.seconds) for line in lines),
        store=_store(lines),
        bottleneck=max(limits, key=limits.__getitem__),
    )


def by_rank(rounds: list[Round]) -> dict[int, Load]:
    own = defaultdict(list)
    for lines in rounds:
        for line in lines:
            own[line.rank].append(line)
    return {rank: load([own[rank]]) for rank in sorted(own)}


def straggler(rounds: list[Round]) -> int | None:
    """The rank that held up the others for most of the time, if one did."""
    seconds: Counter[int | None] = Counter()
    for lines in rounds:
        seconds[lines[0].straggler] += round(1000 * length([lines]))
    return seconds.most_common(1)[0][0]


def telling(rounds: list[Round]) -> tuple[list[Round], str]:
    """The lines that best show the stages, and whose they are: a mean would hide what ails a straggler."""
    rank = straggler(rounds)
    if own := [[line] for lines in rounds for line in lines if line.rank == rank]:
        return own, f", rank {rank}"
    return rounds, ", mean per rank" * any(len(lines) > 1 for lines in rounds)


def slowest(ranks: dict[int, Load], straggler: int | None, count: int) -> list[int]:
    """All ranks in order if they fit; else the straggler, then those that wait least for the others."""
    if len(ranks) <= count:
        return list(ranks)

    def slack(rank: int) -> tuple[bool, float, float]:
        waits = ranks[rank].waits
        return rank != straggler, 1.0 if waits["ranks"] is None else waits["ranks"], -(waits["data"] or 0.0)

    return sorted(ranks, key=slack)[:count]


def mean(rows: Iterable[tuple[Figures, float]]) -> Figures:
    """Each figure's weighted mean over the rows that have it."""
    rows = list(rows)
    if len(rows) == 1:
        return rows[0][0]
    means: Figures = {}
    for name in dict.fromkeys(name for figures, _ in rows for name in figures):
        known = [(x, weight or 1e-9) for figures, weight in rows if (x := figures.get(name)) is not None]
        total = sum(weight for _, weight in known)
        means[name] = sum(x * (weight / total) for x, weight in known) if known else None
    return means


def _store(lines: list[Interval]) -> Figures:
    """Memory is a level, so the latest counts; exchanged bytes are amounts, so they become a rate."""
    stored = [line for line in lines if line.store["hit_rate"] is not None or line.store["memory"]]
    if not stored:
        return {}
    latest = {line.rank: line for line in stored}
    seconds = sum(line.seconds for line in stored)
    exchanged = sum(line.store["bytes_exchanged"] or 0.0 for line in stored)
    return {
        "hit_rate": mean((line.store, line.seconds) for line in stored)["hit_rate"],
        "memory": mean((line.store, 1.0) for line in latest.values())["memory"],
        "exchange_rate": exchanged / seconds if seconds else None,
    }
