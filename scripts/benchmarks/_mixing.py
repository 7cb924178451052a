"""Three epochs beside loaders that shuffle less than fully, and how well each mixes."""

import sys
from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._jobs import MOST_ROUNDS, Job, Outcome, conditions, run, take_turns
from ._large import CLASSES, Data
from ._results import Comparison, Result, describe, markdown, number
from ._workload import Source

EPOCHS = 3


def mixing(data: Data, order: NDArray[Any]) -> tuple[float, float]:
    """The distinct chunks and the distinct labels in a batch, as shares of those of a full shuffle."""

    def distinct(values: NDArray[Any]) -> float:
        batches = np.sort(values[: len(values) // data.batch * data.batch].reshape(-1, data.batch))
        return 1 + np.count_nonzero(np.diff(batches)) / len(batches)

    full = np.random.default_rng(0).permutation(data.rows)
    chunks = distinct(order // data.chunk) / distinct(full // data.chunk)
    return chunks, distinct(data.labels(order)) / distinct(data.labels(full))


def _fastest(name: str, jobs: Sequence[Job], source: Source) -> Job:
    def seconds(job: Job) -> float:
        total = sum(run(job, source).seconds)
        print(f"  {name}, {describe(job.setting)}: {total:.1f} s", file=sys.stderr, flush=True)
        return total

    return min(jobs, key=seconds) if len(jobs) > 1 else jobs[0]


def _row(name: str, data: Data, outcomes: Sequence[Outcome]) -> list[str]:
    figures = [(each.seconds[0], np.mean(each.seconds[1:]), each.from_disk / 1e6) for each in outcomes]
    first, later, from_disk = np.median(np.array(figures, float), axis=0)
    shares = np.mean([mixing(data, each.order) for each in outcomes], axis=0)
    return [name, number(first), number(later), *(f"{share:.0%}" for share in shares), f"{from_disk:,.0f}"]


def compare(
    title: str, contenders: Mapping[str, Sequence[Job]], source: Source, rounds: int
) -> list[Comparison | str]:
    """Headrace comes first. Of each contender's jobs, the one with the fastest first epoch competes."""
    jobs = [_fastest(name, own, source)._replace(epochs=EPOCHS) for name, own in contenders.items()]
    data, rounds = jobs[0].data, min(rounds, MOST_ROUNDS)
    results: list[Result] = []
    rows = []
    for name, job, own in zip(contenders, jobs, take_turns(jobs, source, rounds), strict=True):
        setting, target = (job.setting, 1) if results else ({}, None)
        used = median(each.cpu for each in own), median(each.memory for each in own)
        # What worker processes use is not seen.
        cpu, memory = (None, None) if setting.get("workers") else used
        results.append(Result(name, setting, target, [sum(each.seconds) for each in own], cpu, memory))
        rows.append(_row(name, data, own))
    title += f": {EPOCHS} epochs of {data} {conditions(source, rounds)}"
    head = ["Contender", "First epoch, s", "A later one, s", "Chunks", "Labels", "MB from the disk"]
    note = "Chunks and labels are the distinct ones in a batch, as shares of a full shuffle's. "
    note += f"The rows are sorted by their {CLASSES} labels."
    return [
        Comparison(title, results, "Seconds", less_is_better=True, work="job"),
        f"{markdown([head, *rows])}\n\n{note}",
    ]
