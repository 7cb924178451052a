"""Telling the terminal, the logger and the run folder how a run is going."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ..stages._loader import Loader
from ._context import Context
from ._course import Course
from ._logs import JsonLines, MetricsLog, encode
from ._progress import Progress, show

logger = logging.getLogger("headrace.trainer")

_SECONDS_PER_STAGE_REPORT = 10.0


class StageWatch:
    """Reports a loader's statistics, one interval at a time, and the rest on closing."""

    def __init__(self, loader: Loader, context: Context, file: JsonLines | None) -> None:
        self._loader = loader
        self._context = context
        self._file = file
        self._earlier = loader.statistics()
        self._next_report = time.monotonic() + _SECONDS_PER_STAGE_REPORT
        self._unreported = False

    def update(self, now: float) -> None:
        self._unreported = True
        if now >= self._next_report:
            self._next_report = now + _SECONDS_PER_STAGE_REPORT
            self._report()

    def close(self) -> None:
        if self._unreported:
            self._report()

    def _report(self) -> None:
        latest, context = self._loader.statistics(), self._context
        interval = latest.since(self._earlier)
        self._earlier, self._unreported = latest, False
        logger.info("Stages of %s, up to step %d:\n%s", context.mode, context.step, interval)
        if self._file is not None:
            place = {"mode": context.mode, "model": context.model.name, "step": context.step}
            self._file.append(encode({"time": time.time(), "rank": 0, **place, **interval.as_dict()}))


class Reporter:
    def __init__(self, folder: Path | None, *, progress: bool) -> None:
        self._metrics = None if folder is None else MetricsLog(folder / "metrics.jsonl")
        self._stages = None if folder is None else JsonLines(folder / "stages.jsonl")
        self._progress = progress

    def announce(self, loader: Loader, device: torch.device) -> None:
        logger.info(
            "Global batch size %d, local batch size %d, %d batches per epoch, on %s.",
            loader.batch_size,
            loader.batch_size,
            len(loader),
            device,
        )

    def rewind(self, course: Course) -> None:
        if self._metrics is not None:
            self._metrics.rewind(course)

    def watch(self, loader: Loader, context: Context) -> StageWatch:
        return StageWatch(loader, context, self._stages)

    @contextmanager
    def following(
        self, context: Context, watch: StageWatch, batches: int, *, epoch: int
    ) -> Iterator[Callable[[int], None]]:
        """Time and show one pass over a loader. Call what this yields with the number of batches done."""
        progress = Progress(context, _title(context, epoch), batches) if self._progress else None
        origin = time.monotonic() - context.seconds

        def update(done: int) -> None:
            now = time.monotonic()
            context.seconds = now - origin
            watch.update(now)
            if progress is not None:
                progress.update(done, now)

        try:
            yield update
        finally:
            context.batch = None
            if progress is not None:
                progress.close()

    def finished(self, context: Context) -> None:
        """Record an epoch or an evaluation."""
        if self._metrics is not None:
            self._metrics.write(context)
        if self._progress:
            show(_title(context, context.epoch), context)


def _title(context: Context, epoch: int) -> str:
    model = "" if context.model.name == "model" else f"{context.model.name}, "
    return f"{model}epoch {epoch}, {context.mode}"
