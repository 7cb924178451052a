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
from ._team import Team

logger = logging.getLogger("headrace.trainer")

_SECONDS_PER_STAGE_REPORT = 10.0


class StageWatch:
    """Reports a loader's statistics, one interval at a time, and the rest on closing."""

    def __init__(self, loader: Loader, context: Context, team: Team, record: Callable[[bytes], None]) -> None:
        self._loader = loader
        self._context = context
        self._team = team
        self._record = record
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
        if self._team.leads:
            logger.info("Stages of %s, up to step %d:\n%s", context.mode, context.step, interval)
        place = {"mode": context.mode, "model": context.model.name, "step": context.step}
        self._record(
            encode({"time": time.time(), "rank": self._team.ranks.rank, **place, **interval.as_dict()})
        )


class Reporter:
    """Only rank 0 prints and writes: appends from several hosts garble a file on a network file system."""

    def __init__(self, folder: Path | None, team: Team, *, progress: bool) -> None:
        self._team = team
        self._metrics = MetricsLog(folder / "metrics.jsonl") if folder and team.leads else None
        self._stages = None if folder is None else JsonLines(folder / "stages.jsonl")
        self._stage_lines: list[bytes] = []
        self._progress = progress and team.leads and team.ranks.group == 0

    def announce(self, loader: Loader, device: torch.device) -> None:
        if not self._team.leads:
            return
        ranks = self._team.ranks.size
        least, more = divmod(loader.batch_size, ranks)
        logger.info(
            "Global batch size %d, local batch size %s, %s batches per epoch, on %s.",
            loader.batch_size,
            f"{least} or {least + 1}" if more else least,
            loader._steps or "any number of",
            f"{ranks} ranks ({device.type})" if ranks > 1 else device,
        )

    def rewind(self, course: Course) -> None:
        def rewind_file() -> None:
            if self._metrics is not None:
                self._metrics.rewind(course)

        self._team.by_leader("matching the log to the checkpoint", rewind_file)

    def watch(self, loader: Loader, context: Context) -> StageWatch:
        return StageWatch(loader, context, self._team, self._record_stages)

    @property
    def wants_stages(self) -> bool:
        """Whether it is time for `collect_stages`, by rank 0's clock."""
        return self._team.leads and bool(self._stage_lines)

    def collect_stages(self) -> None:
        """Write every rank's lines about its stages. All ranks call this together."""
        if self._stages is None:
            return
        own, self._stage_lines = b"".join(self._stage_lines), []
        lines = b"".join(self._team.meet("reporting on the stages", own))
        if lines and self._team.leads:
            self._stages.append(lines)

    def _record_stages(self, line: bytes) -> None:
        if self._stages is not None:
            self._stage_lines.append(line)
            if not self._team.several:
                self.collect_stages()

    @contextmanager
    def following(
        self, context: Context, watch: StageWatch, batches: int | None, *, epoch: int
    ) -> Iterator[Callable[[int], None]]:
        """Time and show one pass over a loader. Call what this yields with the number of batches done."""
        progress = Progress(context, self._title(context, epoch), batches) if self._progress else None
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

    def finished(self, context: Context, *, logged: bool = True) -> None:
        """Record an epoch or an evaluation."""
        if self._metrics is not None and logged:
            self._metrics.write(context)
        if self._progress:
            show(self._title(context, context.epoch), context.metrics)

    def _title(self, context: Context, epoch: int) -> str:
        trainer = "trainer 0, " if self._team.ranks.groups > 1 else ""
        model = "" if context.model.name == "model" else f"{context.model.name}, "
        return f"{trainer}{model}epoch {epoch}, {context.mode}"
