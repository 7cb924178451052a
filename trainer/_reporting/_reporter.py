"""Telling the terminal, the logger and the run folder how a run is going."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch

from ...stages import Loader
from ...stages._internal import core_of
from .._model._model import Model
from .._state._context import Context
from .._state._course import Course
from .._team._signals import Signals
from .._team._team import Team
from ._metrics_log import MetricsLog
from ._progress import Progress, say, show
from ._run_log import RunLog
from ._watch import StageWatch

logger = logging.getLogger("headrace.trainer")

T = TypeVar("T")

#: The longest that an interval of stages.jsonl grows to.
_SECONDS_PER_STAGE_REPORT = 60.0
#: A limit that has cost fewer seconds than this is not worth advice on the terminal.
_WORTH_SAYING = 0.5
_CPU = torch.device("cpu")


class Reporter:
    """Only rank 0 prints and writes: appends from several hosts garble a file on a network file system."""

    def __init__(
        self,
        folder: Path | None,
        team: Team,
        *,
        progress: bool,
        device: torch.device = _CPU,
        trace: bool = False,
    ) -> None:
        if not isinstance(trace, bool):
            raise TypeError(f"trace is {trace!r}. Pass True, and find trace.json in the run folder.")
        if trace and folder is None:
            raise ValueError("trace=True was given but no run_dir, so it could not be written. Pass run_dir.")
        self._team = team
        self._metrics = MetricsLog(folder / "metrics.jsonl") if folder and team.leads else None
        self._log = RunLog(folder, team, device, trace=trace, longest_interval=_SECONDS_PER_STAGE_REPORT)
        self.shows_progress = progress and team.leads and team.ranks.group == 0
        self._said_all_is_well = self._said_resumed = False

    def announce(self, loader: Loader, device: torch.device) -> None:
        if not self._team.leads:
            return
        ranks = self._team.ranks.size
        least, more = divmod(loader.batch_size, ranks)
        logger.info(
            "Global batch size %d, local batch size %s, %s batches per epoch, on %s.",
            loader.batch_size,
            f"{least} or {least + 1}" if more else least,
            core_of(loader).steps or "any number of",
            f"{ranks} ranks ({device.type})" if ranks > 1 else device,
        )

    def resumed(self, context: Context, folder: Path | None) -> None:
        """Say so once, or a finished run that is started again would end without a word."""
        if self.shows_progress and not self._said_resumed:
            say(f"Resumed {folder} at step {context.step:,}; epochs finished: {context.epoch:,}")
        self._said_resumed = True

    def rewind(self, course: Course) -> None:
        def rewind_file() -> None:
            if self._metrics is not None:
                self._metrics.rewind(course)

        self._team.by_leader("matching the log to the checkpoint", rewind_file)

    @contextmanager
    def call(
        self, model: Model, mode: str, signals: Signals, saved: Callable[[], None], **plan: object
    ) -> Iterator[None]:
        """Report on a call of the trainer, unless a callback makes it.

        `saved` waits for its last checkpoint. Only training has a `plan`, which goes into the status.
        """
        if self._log.in_call:
            yield
            return
        facts = {"model": model.name, "mode": mode, **plan}
        with self._log.call(facts, lambda: signals.received is not None):
            yield
            saved()
        if plan and self._team.leads and self._log.verdict is not None:
            self._conclude(self._log.verdict["bottleneck"], self._log.verdict["advice"])

    def watch(self, loader: Loader, context: Context) -> StageWatch:
        return self._log.watch(loader, context)

    def timed(self, batches: Iterator[T]) -> Iterator[T]:
        """The batches of the loader that was watched last."""
        return self._log.open[-1].timing.timed(batches)

    @property
    def wants_stages(self) -> bool:
        """Whether it is time for `collect_stages`, by rank 0's clock."""
        return self._log.wants_collecting

    def collect_stages(self) -> None:
        """Write every rank's line about its stages. All ranks call this together."""
        self._log.collect()

    @contextmanager
    def following(
        self, context: Context, watch: StageWatch, batches: int | None, *, epoch: int
    ) -> Iterator[Callable[[int], None]]:
        """Time and show one pass over a loader. Call what this yields with the number of batches done."""
        progress = Progress(context, self._title(context, epoch), batches) if self.shows_progress else None
        origin = time.monotonic() - context.seconds

        def update(done: int) -> None:
            now = time.monotonic()
            context.seconds = now - origin
            watch.has_news = True
            if now >= watch.due:
                self._log.end_interval(watch)
            if progress is not None:
                progress.update(done, now)

        watch.values.follow(context._metrics)
        watch.timing.set_in_pass(True)
        try:
            yield update
        finally:
            watch.timing.set_in_pass(False)
            context.batch = None
            if progress is not None:
                progress.close()

    def finished(self, context: Context, *, logged: bool = True) -> None:
        """Record an epoch or an evaluation."""
        if self._metrics is not None and logged:
            self._metrics.write(context)
        if self.shows_progress:
            show(self._title(context, context.epoch), context.metrics)

    def _conclude(self, bottleneck: str, advice: str) -> None:
        logger.info("Over the whole call, %s", advice)
        lost = self._log.lost_seconds
        all_is_well = bottleneck == "compute" or lost < _WORTH_SAYING
        if bottleneck == "compute":
            advice = f"data loading is not the limit; {advice}"
        elif all_is_well:
            advice = f"waiting for {bottleneck} limits this run, but has cost only {lost:.2f} s."
        # A script may call `train` for every few steps.
        if self.shows_progress and not (all_is_well and self._said_all_is_well):
            say(advice)
        self._said_all_is_well = all_is_well

    def _title(self, context: Context, epoch: int) -> str:
        trainer = "trainer 0, " if self._team.ranks.groups > 1 else ""
        model = "" if context.model.name == "model" else f"{context.model.name}, "
        return f"{trainer}{model}epoch {epoch}, {context.mode}"
