"""`workers="auto"` after five seconds, against the best of several settings by hand."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import trio

from headrace.stages import Loader, open_data, subset
from headrace.stages import transforms as T

from . import _fashion
from ._photos import jpeg_files
from ._results import markdown, outcome
from ._training import lenet, step
from ._turns import ratios, run, speed, take_turns
from ._workload import CORES, Source

_LATENCY, _TARGET = 0.02, 0.9
_TUNING, _ROUNDS = 5.0, 9
_ROW = np.zeros(256, np.float32)


class _Work(NamedTuple):
    name: str
    #: Takes the `workers` argument.
    loader: Callable[[Any], Loader]
    #: Pairs of reads and transforms.
    sweep: Sequence[tuple[int, int]]
    compute: Callable[[Any], object] = lambda batch: None
    #: The seconds of a turn.
    turn: float = 0.8


class _Remote:
    def __len__(self) -> int:
        return 1_000_000


class _Sleeping(_Remote):
    thread_safe = True

    def __getitem__(self, index: int) -> Any:
        time.sleep(_LATENCY)
        return _ROW


class _Awaiting(_Remote):
    async def __getitem__(self, index: int) -> Any:
        await trio.sleep(_LATENCY)
        return _ROW


def _waiting(name: str, reader: type[_Remote], reads: Sequence[int]) -> _Work:
    # With hundreds of calls at once, a new loop takes a second to fill its queues.
    sweep = [(count, 1) for count in reads]
    return _Work(name, lambda workers: Loader(reader(), 64, workers=workers), sweep, turn=1.8)


def _decoding(photos: str) -> _Work:
    files = jpeg_files(photos)
    transforms = [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToFloat()]

    def loader(workers: Any) -> Loader:
        reader = subset(open_data(files), indices=np.arange(100_000) % len(files))
        return Loader(reader, 16, transforms=transforms, workers=workers)

    sweep = [(1, CORES), (CORES + 1, CORES + 1), (CORES, 2 * CORES)]
    return _Work("Decode-bound: JPEG files", loader, sweep)


def _training(source: Source) -> _Work:
    network, optimizer = lenet(CORES)

    def train(batch: Mapping[str, Any]) -> None:
        optimizer.zero_grad()
        step(network, batch)["loss"].backward()  # type: ignore[no-untyped-call]
        optimizer.step()

    sweep = [(1, 1), (CORES + 1, CORES), (4 * CORES, 2 * CORES)]
    return _Work(
        "Compute-bound: LeNet", lambda workers: _fashion.headrace_loader(source, workers), sweep, train
    )


def _works(source: Source) -> Iterator[_Work]:
    yield _waiting("Latency-bound: a reader that sleeps", _Sleeping, (128, 256, 512))
    yield _waiting("Latency-bound: an async reader", _Awaiting, (256, 512, 1024))
    if source.photos is None:
        print("tuning: decode-bound work is skipped: it needs --photos DIR.", file=sys.stderr)
    else:
        yield _decoding(source.photos)
    yield _training(source)


def _best_by_hand(work: _Work) -> dict[str, int]:
    def trial(setting: dict[str, int]) -> float:
        with work.loader(setting) as loader:
            return speed(loader, work.compute, 2 * work.turn)

    return max(({"read": read, "transform": transform} for read, transform in work.sweep), key=trial)


def _row(work: _Work) -> list[str]:
    print(f"tuning: {work.name}", file=sys.stderr, flush=True)
    best = _best_by_hand(work)
    # The winner is timed again, since it may have won by luck.
    with work.loader(best) as by_hand, work.loader("auto") as automatic:
        run(by_hand, work.compute, _TUNING)
        run(automatic, work.compute, _TUNING)
        speeds = take_turns([by_hand, automatic], work.compute, _ROUNDS, work.turn)
    ratio, spread = ratios(speeds[1], speeds[0])
    setting = f"read {best['read']}, transform {best['transform']}"
    target = outcome(f"{_TARGET:g}", ratio >= _TARGET)
    return [work.name, setting, *(f"{median(own):,.0f}" for own in speeds), f"{ratio:.2f}", spread, target]


def measure(source: Source, rounds: int, seconds: float) -> list[str]:
    head = ["Work", "Best by hand", "Its batches/s", "Auto's batches/s", "Ratio", "Middle half", "Target"]
    title = f'`workers="auto"` after {_TUNING:g} s, against a sweep of settings by hand ({_ROUNDS} rounds)'
    return [f"{title}\n\n{markdown([head, *map(_row, _works(source))])}"]
