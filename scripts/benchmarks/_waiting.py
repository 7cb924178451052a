"""An async reader that waits 20 ms per sample, as one that asks an object store does."""

import asyncio
import gc
import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
import trio
from numpy.typing import NDArray

from headrace.stages import Loader

from ._workload import Contender, Epoch, Facts, Source, Tick, Workload

LATENCY = 0.02
_BATCH, _SAMPLES, _IN_FLIGHT = 64, 65_536, 512
_ROWS = np.arange(251 * 256, dtype=np.float32).reshape(251, 256)
#: What a loader sets by itself for as many calls.
_GC_THRESHOLD = 32 * _IN_FLIGHT


class Remote:
    def __init__(self, samples: int | None = None) -> None:
        self._samples = samples or _SAMPLES

    def __len__(self) -> int:
        return self._samples

    @staticmethod
    def row(index: int) -> NDArray[np.float32]:
        row: NDArray[np.float32] = _ROWS[index % len(_ROWS)]
        return row


class OnAsyncio(Remote):
    async_library = "asyncio"

    async def __getitem__(self, index: int) -> NDArray[np.float32]:
        await asyncio.sleep(LATENCY)
        return self.row(index)


class Awaiting(Remote):
    async def __getitem__(self, index: int) -> NDArray[np.float32]:
        await trio.sleep(LATENCY)
        return self.row(index)


def _draining(batches: Callable[[], Iterable[torch.Tensor]]) -> Epoch:
    def epoch(tick: Tick, *, inspect: bool) -> Facts:
        count, total = 0, 0.0
        for batch in batches():
            count += len(batch)
            if inspect:
                total += float(batch.double().sum())
            tick(len(batch))
        return {"samples": count, "sum of values": total}

    return epoch


def _loading(reader: Remote) -> Epoch:
    loader = Loader(reader, _BATCH)
    return _draining(lambda: (batch["samples"] for batch in loader))


def _headrace(source: Source) -> Epoch:
    return _loading(OnAsyncio(source.samples))


def _headrace_on_trio(source: Source) -> Epoch:
    return _loading(Awaiting(source.samples))


def _spdl(source: Source, in_flight: int, thread_queue: bool) -> Epoch:
    from spdl.pipeline import PipelineBuilder

    samples = len(Remote(source.samples))

    def orders() -> Iterator[list[int]]:
        for epoch in itertools.count():
            order = np.random.default_rng(epoch).permutation(samples).tolist()
            yield from (order[start : start + _BATCH] for start in range(0, samples, _BATCH))

    async def read(index: int) -> NDArray[np.float32]:
        await asyncio.sleep(LATENCY)
        return Remote.row(index)

    async def read_batch(indices: list[int]) -> torch.Tensor:
        return torch.from_numpy(np.stack(await asyncio.gather(*map(read, indices))))

    pipeline = (
        PipelineBuilder()
        .add_source(orders())
        .pipe(read_batch, concurrency=in_flight // _BATCH, output_order="input")
        .add_sink(32)
        .build(num_threads=1, use_thread_output_queue=thread_queue)
    )
    gc.set_threshold(_GC_THRESHOLD * in_flight // _IN_FLIGHT)
    pipeline.start()
    return _draining(lambda: (pipeline.get_item() for _ in range(0, samples, _BATCH)))


def _bare_tasks(source: Source) -> Epoch:
    """The most that any loader could get of this reader on one Trio loop."""
    reader = Awaiting(source.samples)

    def epoch(tick: Tick, *, inspect: bool) -> Facts:
        indices, total = iter(range(len(reader))), 0.0

        async def lane() -> None:
            nonlocal total
            for index in indices:
                row = await reader[index]
                if inspect:
                    total += float(row.sum(dtype=np.float64))
                tick(1)

        async def lanes() -> None:
            async with trio.open_nursery() as nursery:
                for _ in range(_IN_FLIGHT):
                    nursery.start_soon(lane)

        trio.run(lanes)
        return {"samples": len(reader), "sum of values": total}

    gc.set_threshold(_GC_THRESHOLD)
    return epoch


WORKLOAD = Workload(
    "An asyncio reader: it waits 20 ms per sample, in batches of 64",
    [
        Contender("Headrace", _headrace),
        Contender(
            "SPDL, batched by hand",
            _spdl,
            [{"in_flight": n, "thread_queue": queue} for n in (1024, 2048) for queue in (False, True)],
            1,
        ),
        Contender("Headrace, with the reader written for Trio", _headrace_on_trio),
        Contender(f"{_IN_FLIGHT} bare Trio tasks that make no batches", _bare_tasks),
    ],
    tolerances={},
    # Calls end in waves, and those under way when a turn ends have their wait for free.
    turn=3,
)
