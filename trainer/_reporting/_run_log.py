"""Bringing the ranks' intervals together, judging them, and keeping the run folder's files up to date."""

import logging
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ...pipeline import Interval, Statistics
from ...pipeline._internal import added
from .._team._team import Team
from ._run_files import RunFiles
from ._stragglers import find_straggler, pace_of, ranks_to_keep, with_straggler
from ._timesheet import Timesheet
from ._timing import Clocks
from ._tracing import TeamTrace
from ._watch import Place, StageWatch
from ._whole_call import TRAINING, Judgement, WholeCall, account_of

logger = logging.getLogger("headrace.trainer")

_DOING = "reporting on the stages"


class RunLog:
    """All ranks call `call` and `collect` together, with or without a folder, and rank 0 writes."""

    def __init__(
        self, folder: Path | None, team: Team, device: torch.device, clocks: Clocks, *, trace: bool
    ) -> None:
        self._team = team
        self._device = device
        self._clocks = clocks
        self._files = RunFiles(folder, team.ranks.rank, team.ranks.size, device.type)
        self._trace = TeamTrace(folder / "trace.json", team) if folder and trace else None
        #: The watches under way, innermost last, and those that have ended but are not reported yet.
        self.open: list[StageWatch] = []
        self._closed: list[StageWatch] = []
        #: The watch of what the call under way was made for.
        self._main: StageWatch | None = None
        self.in_call = False
        self._began = self._status_written = clocks.now()
        self.sheet = Timesheet()
        #: For each activity of the call, its mode and the sum of its watches that have ended.
        self._modes: dict[str, str] = {}
        self._ended: dict[str, Statistics] = {}
        #: On rank 0, the verdict on all of the latest call, once there is one.
        self.whole: Judgement | None = None

    @property
    def wants_collecting(self) -> bool:
        """Whether rank 0's clock says that the innermost watch's interval is over."""
        return self._team.leads and self.open[-1].is_overdue

    @contextmanager
    def call(self, facts: dict[str, Any], stopped: Callable[[], bool]) -> Iterator[None]:
        """A call of the script's, with the run folder held. `facts` go into the status."""
        own = (self._trace is not None, self._files.lasting_status() if self._team.leads else {})
        tracing, (lasting, *_) = zip(*self._team.meet("starting the logs", own), strict=True)
        if len(set(tracing)) > 1:
            raise ValueError("Only some ranks have trace=True, but they write one trace. Give all the same.")
        fresh = {"state": "running", "started": time.time(), "error": None, "later_verdict": None}
        self._files.status |= {**lasting, **facts, **fresh}
        self._began, self._main, self._closed, self.whole = self._clocks.now(), None, [], None
        self.sheet, self._ended = Timesheet(self._clocks.of_device(self._device)), {}
        self.in_call = True
        try:
            self._write_status()
            recording = nullcontext() if self._trace is None else self._trace.recording.running()
            with recording, self.sheet.keeping():
                yield
            self.collect()
            self._judge_call()
            signalled = self._team.anyone(stopped(), "ending the logs")
            self._gather_trace(only_if_full=False)
            self._write_status(state="stopped" if signalled else "finished")
        except BaseException as error:
            self._record_failure(error)
            raise
        finally:
            self.in_call, self._main = False, None

    def watch(self, statistics: Callable[[], Statistics], place: Callable[[], Place]) -> StageWatch:
        watch = StageWatch(statistics, place, self.sheet, self._note_closed)
        watch.due = self._clocks.now() + self._interval()
        self.open.append(watch)
        self._modes[watch.activity] = place().mode
        if self.in_call and self._main is None and not watch.is_a_callbacks:
            self._main = watch
        return watch

    def end_interval(self, watch: StageWatch) -> None:
        """One rank calls this by its own clock. Several ranks report only where they meet anyway."""
        watch.due = self._clocks.now() + self._interval()
        if self._team.several:
            watch.is_overdue = True
            self._write_status()
        else:
            self._report([*self._closed, watch])

    def collect(self) -> None:
        """Report the watches that have ended, or if there are none, the innermost one's interval."""
        self._report(self._closed or self.open[-1:])

    def _note_closed(self, watch: StageWatch) -> None:
        self.open.remove(watch)
        self._closed.append(watch)
        if self.in_call:
            _add(self._ended, watch)

    def _report(self, watches: list[StageWatch]) -> None:
        self._closed = []
        for watch in watches:
            if watch.has_news:
                watch.values.read()
                self._compare_ranks(watch)
        if not watches:
            return
        self._gather_trace(only_if_full=True)
        # Short evaluations may follow each other closely.
        is_old = self._team.leads and self._clocks.now() - self._status_written >= self._interval()
        if self._main in watches or self._team.anyone(is_old, _DOING):
            self._judge_call()
            self._write_status()

    def _compare_ranks(self, watch: StageWatch) -> None:
        team, (statistics, own) = self._team, self._cut(watch)
        # Only some ranks' lines are kept, so all the others send is their pace.
        paces = team.meet(_DOING, pace_of(statistics))
        kept = team.meet(_DOING, own if team.ranks.rank in ranks_to_keep(paces) else None)
        if team.leads:
            straggler, now = find_straggler(paces), time.time()
            self._files.write_intervals([with_straggler(replace(x, time=now), straggler) for x in kept if x])
            if straggler is not None:
                logger.info("%s", straggler.advice)

    def _judge_call(self) -> None:
        if self._main is None or not self._main.has_batches:
            return
        statistics, status = dict(self._ended), self._files.status
        for watch in self.open:
            _add(statistics, watch)
        paces = {activity: pace_of(each) for activity, each in statistics.items()}
        accounts = self._team.meet(_DOING, account_of(self.sheet, socket.gethostname(), paces))
        if not self._team.leads:
            return
        call = WholeCall(accounts, statistics, self._main.activity)
        self.whole = whole = call.judge()
        verdict = {key: getattr(whole, key) for key in ("bottleneck", "gain", "advice", "straggler")}
        during = whole.activity and self._modes[whole.activity]
        verdict = {"mode": self._main.place().mode, **verdict, "during": during, "seconds": call.seconds}
        # The test after training does not take the place of the verdict on the training.
        trained = isinstance(earlier := status["verdict"], dict) and earlier.get("mode") == "train"
        status["later_verdict" if trained and self._main.activity != TRAINING else "verdict"] = verdict

    def _cut(self, watch: StageWatch) -> tuple[Statistics, Interval]:
        statistics, (model, mode, _, step) = watch.cut(), watch.place()
        if self._team.leads:
            logger.info("Stages of %s, up to step %d:\n%s", mode, step, statistics)
        figures = {**statistics.as_dict(), "values": watch.values.take()}
        rank = self._team.ranks.rank
        return statistics, Interval(time=time.time(), rank=rank, mode=mode, model=model, step=step, **figures)

    def _record_failure(self, error: BaseException) -> None:
        """With no collective, since the other ranks may know nothing of it."""
        unreported, self._closed = [watch for watch in self._closed if watch.has_news], []
        self._note_place()
        self._files.write_error(error)
        if self._team.leads:
            self._files.write_intervals([interval for _, interval in map(self._cut, unreported)])
            if self._trace is not None:
                with self._files.writing():
                    self._trace.write()

    def _gather_trace(self, *, only_if_full: bool) -> None:
        if self._trace is not None and self._trace.gather(only_if_full=only_if_full):
            with self._files.writing():
                self._trace.write()

    def _write_status(self, **changes: Any) -> None:
        if self.in_call and self._team.leads:
            now = self._clocks.now()
            # It is written between steps, so steps that outlast an interval set the pace.
            interval = max(self._interval(), now - max(self._status_written, self._began))
            self._status_written = now
            self._note_place()
            self._files.write_status(interval=interval, **changes)

    def _note_place(self) -> None:
        if self._main is not None:
            place = self._main.place()
            self._files.status |= {"epoch": place.epoch, "step": place.step}

    def _interval(self) -> float:
        return self._clocks.interval(self._began)


def _add(sums: dict[str, Statistics], watch: StageWatch) -> None:
    earlier = sums.get(watch.activity)
    sums[watch.activity] = watch.whole() if earlier is None else added(watch.whole(), earlier)
