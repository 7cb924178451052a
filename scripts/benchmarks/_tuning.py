"""`workers="auto"` after five seconds, against the best of several settings by hand."""

import itertools
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import trio

from headrace.stages import Loader, open_data, subset
from headrace.stages import transforms as T

from . import _fashion
from ._gpu import _jpeg_files
from ._training import lenet, step
from ._workload import CORES, Source

_LATENCY, _TARGET = 0.02, 0.9
#: Seconds of warming up and of timing: in the sweep, for its winner, and for auto.
_SWEEP, _BY_HAND, _AUTO = (1.0, 1.0), (2.0, 2.5), (5.0, 3.0)
_ROW = np.zeros(256, np.float32)


class _Work(NamedTuple):
    name: str
    #: Takes the `workers` argument.
    loader: Callable[[Any], Loader]
    #: Pairs of reads and transforms.
    sweep: Sequence[tuple[int, int]]
    compute: Callable[[Any], object] = lambda batch: None


class _Remote:
    def __len__(self) -> int:
        return 1_000_000


class _Sleeping(_Remote):
    def __getitem__(self, index: int) -> Any:
        time.sleep(_LATENCY)
        return _ROW


class _Awaiting(_Remote):
    async def __getitem__(self, index: int) -> Any:
        await trio.sleep(_LATENCY)
        return _ROW


def _waiting(name: str, reader: type[_Remote], reads: Sequence[int]) -> _Work:
    return _Work(name, lambda workers: Loader(reader(), 64, workers=workers), [(n, 1) for n in reads])


def _decoding(photos: str) -> _Work:
    files = _jpeg_files(photos)
    transforms = [T.RandomResizedCrop(224), T.RandomHorizontalFlip(), T.ToFloat()]

    def loader(workers: Any) -> Loader:
        reader = subset(open_data(files), indices=np.arange(100_000) % len(files))
        return Loader(reader, 16, transforms=transforms, workers=workers)

    sweep = [(1, max(1, CORES // 2)), (1, CORES), (CORES + 1, CORES + 1), (CORES, 2 * CORES)]
    return _Work("Decode-bound: JPEG files", loader, sweep)


def _training(source: Source) -> _Work:
    network, optimizer = lenet(CORES)

    def train(batch: Mapping[str, Any]) -> None:
        optimizer.zero_grad()
        step(network, batch)["loss"].backward()  # type: ignore[no-untyped-call]
        optimizer.step()

    sweep = [(1, 1), (1, CORES), (CORES + 1, CORES), (4 * CORES, 2 * CORES)]
    return _Work(
        "Compute-bound: LeNet", lambda workers: _fashion.headrace_loader(source, workers), sweep, train
    )


def _works(source: Source, photos: str | None) -> Iterator[_Work]:
    yield _waiting("Latency-bound: a reader that sleeps", _Sleeping, (64, 128, 256, 512))
    yield _waiting("Latency-bound: an async reader", _Awaiting, (256, 512, 1024, 2048))
    if photos is None:
        print("tuning: decode-bound work is skipped: it needs --photos DIR.", file=sys.stderr)
    else:
        yield _decoding(photos)
    yield _training(source)


def _speed(work: _Work, workers: Any, warm_up: float, seconds: float) -> float:
    """The samples per second of a new loader, once it has run for `warm_up` seconds."""
    samples, start = 0, None
    with work.loader(workers) as loader:
        began = time.perf_counter()
        for batch in itertools.chain.from_iterable(itertools.repeat(loader)):
            work.compute(batch)
            now = time.perf_counter()
            if start is None:
                start = now if now - began >= warm_up else None
                continue
            samples += len(batch.indices)
            if now - start >= seconds:
                return samples / (now - start)
    raise AssertionError("the epochs never end")


def _row(work: _Work) -> str:
    print(f"tuning: {work.name}", file=sys.stderr, flush=True)
    settings = [{"read": read, "transform": transform} for read, transform in dict.fromkeys(work.sweep)]
    best = max(settings, key=lambda setting: _speed(work, setting, *_SWEEP))
    # The winner is timed again, since it may have won by luck; and on both sides of auto, to cancel drift.
    before, auto, after = (
        _speed(work, best, *_BY_HAND),
        _speed(work, "auto", *_AUTO),
        _speed(work, best, *_BY_HAND),
    )
    by_hand = (before + after) / 2
    verdict = f"{auto / by_hand:.2f} | {_TARGET:g}, {'met' if auto / by_hand >= _TARGET else 'missed'}"
    setting = f"read {best['read']}, transform {best['transform']}"
    return f"| {work.name} | {setting} | {before:,.0f} and {after:,.0f} | {auto:,.0f} | {verdict} |"


def measure(source: Source, photos: str | None) -> str:
    head = ["Work", "Best by hand", "Its samples/s", "Auto's samples/s", "Ratio", "Target"]
    lines = [f"| {' | '.join(head)} |", "| --- " * len(head) + "|", *map(_row, _works(source, photos))]
    return '`workers="auto"` after 5 s, against a sweep of settings by hand\n\n' + "\n".join(lines)
