"""Telling the terminal, the logger and the run folder how a run is going."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch

from ...stages import Loader
from ...stages._internal import core_of
from .._model._model import Model
from .._state._context import Context, record_of
from .._state._course import Course
from .._team._signals import Signals
from .._team._team import Team
from ._metrics_log import MetricsLog
from ._run_log import RunLog
from ._terminal import Terminal
from ._timing import Clocks
from ._watch import Place, StageWatch
from ._whole_call import TRAINING, activity_of

logger = logging.getLogger("headrace.trainer")

_CPU, _CLOCKS = torch.device("cpu"), Clocks()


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
        clocks: Clocks = _CLOCKS,
    ) -> None:
        if not isinstance(trace, bool):
            raise TypeError(f"trace is {trace!r}. Pass True, and find trace.json in the run folder.")
        if trace and folder is None:
            raise ValueError("trace=True was given but no run_dir, so it could not be written. Pass run_dir.")
        self._team = team
        self._now = clocks.now
        self._metrics = MetricsLog(folder / "metrics.jsonl") if folder and team.leads else None
        self.log = RunLog(folder, team, device, clocks, trace=trace)
        self.shows_progress = progress and team.leads and team.ranks.group == 0
        self._terminal = Terminal(clocks, aloud=self.shows_progress, among_trainers=team.ranks.groups > 1)
        #: The models of which this call has begun a training epoch, and not finished it.
        self._mid_epoch: set[str] = set()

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
        self._terminal.resumed(_place_of(context), folder)

    def rewind(self, course: Course) -> None:
        def rewind_file() -> None:
            if self._metrics is not None:
                self._metrics.rewind(_place_of(course.context), course.is_behind)

        self._team.by_leader("matching the log to the checkpoint", rewind_file)

    @contextmanager
    def call(
        self, model: Model, mode: str, signals: Signals, saved: Callable[[], None], **plan: object
    ) -> Iterator[None]:
        """Report on a call of the trainer, unless a callback makes it.

        `saved` waits for its last checkpoint. Only training has a `plan`, which goes into the status.
        """
        facts = {"model": model.name, "mode": mode, **plan}
        if outermost := not self.log.in_call:
            self._mid_epoch.clear()
        with (
            self.log.call(facts, lambda: signals.received is not None) if outermost else nullcontext(),
            self.log.sheet.during("activity", TRAINING) if plan else nullcontext(),
        ):
            yield
            if outermost:
                saved()
        if outermost and self.log.whole is not None:
            self._terminal.conclude(self.log.whole, trained=bool(plan))

    def evaluating(self, context: Context) -> AbstractContextManager[None]:
        """Goes around an evaluation, whose time is then no part of what it interrupts."""
        return self.log.sheet.during("activity", activity_of(context.mode))

    def watch(self, loader: Loader, context: Context) -> StageWatch:
        return self.log.watch(loader.statistics, lambda: _place_of(context))

    @contextmanager
    def following(
        self, context: Context, watch: StageWatch, batches: int | None, *, epoch: int
    ) -> Iterator[Callable[[int], None]]:
        """Time and show one pass over a loader. Call what this yields with the number of batches done."""
        metrics, sheet, place = record_of(context).metrics, self.log.sheet, _place_of(context)
        if trains := watch.activity == TRAINING:
            self._mid_epoch.add(place.model)
        mid_epoch = not trains and place.model in self._mid_epoch
        progress = self._terminal.progress(
            place._replace(epoch=epoch), batches, metrics.means, mid_epoch=mid_epoch
        )
        origin = self._now() - context.seconds

        def update(done: int) -> None:
            now = self._now()
            context.seconds = now - origin
            watch.has_news = watch.has_batches = True
            if now >= watch.due:
                self.log.end_interval(watch)
            if progress is not None:
                progress.update(done, now)

        @contextmanager
        def pause() -> Iterator[None]:
            nonlocal origin
            began = self._now()
            yield
            origin += (seconds := self._now() - began)
            if progress is not None:
                progress.leave_out(seconds)

        watch.values.follow(metrics)
        try:
            with sheet.during("pass"), sheet.pausing(pause):
                yield update
        finally:
            context.batch = None
            if progress is not None:
                progress.close()

    def finished(self, context: Context, *, logged: bool = True) -> None:
        """Record an epoch or an evaluation."""
        place = _place_of(context)
        if dict(self.log.sheet.path).get("activity") == TRAINING:
            self._mid_epoch.discard(place.model)
        if self._metrics is not None and logged:
            self._metrics.write(place, context.metrics)
        self._terminal.finished(place, lambda: context.metrics, mid_epoch=place.model in self._mid_epoch)


def _place_of(context: Context) -> Place:
    return Place(context.model.name, context.mode, context.epoch, context.step)
