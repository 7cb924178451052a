"""One short epoch of small images from a cold start: a new loader is made, looped over and closed."""

import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from ._fashion import BATCH, OwnReader, Vectorised, augmented
from ._results import Comparison, Result
from ._workload import Source

_BATCHES = 400


def _headrace(reader: Any, workers: Any) -> Iterable[Any]:
    with augmented(reader, workers) as loader:
        yield from ((batch["samples"], batch["labels"]) for batch in loader)


def _rate(batches: Callable[[], Iterable[Any]]) -> float:
    started = time.perf_counter()
    return sum(len(labels) for _, labels in batches()) / (time.perf_counter() - started)


def measure(source: Source, rounds: int, seconds: float) -> list[Comparison]:
    source = replace(source, samples=source.samples or _BATCHES * BATCH)
    reader, bare = OwnReader(source), Vectorised(source)
    readers = {
        "a dict": {"samples": reader.images[:, None], "labels": reader.labels},
        "read(indices)": reader,
    }
    comparisons = []
    for workers, target in (("auto", 1.0), (0, 0.5)):
        for name, data in readers.items():
            _, *turns = [
                (_rate(partial(_headrace, data, workers)), _rate(bare.__iter__)) for _ in range(1 + rounds)
            ]
            ours, theirs = zip(*turns, strict=True)
            results = [
                Result("Headrace", {"workers": workers}, None, ours),
                Result("Bare loop", {}, target, theirs),
            ]
            title = f"A cold epoch of {len(bare.order)} batches from {name}, workers={workers}"
            comparisons.append(Comparison(title, results))
    return comparisons
