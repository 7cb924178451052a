"""Bringing the ranks' intervals together, judging them, and keeping the run folder's files up to date."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

from ...stages import Loader
from .._state._context import Context
from .._team._team import Team
from ._merging import Line, seconds_of
from ._stage_log import MOST_RANKS, StageLog
from ._status import Status
from ._stragglers import find_straggler, pace_of, ranks_to_keep, with_straggler
from ._timing import device_clock
from ._tracing import TeamTrace
from ._watch import StageWatch

logger = logging.getLogger("headrace.trainer")

_DOING = "reporting on the stages"
_SHORTEST_INTERVAL = 1.0
#: An interval is this share of the time that the call has run for, between the shortest and the longest.
_SHARE_OF_AGE = 0.05


class RunLog:
    """All ranks call `call` and `collect` together, with or without a folder, and rank 0 writes."""

    def __init__(
        self, folder: Path | None, team: Team, device: torch.device, *, trace: bool, longest_interval: float
    ) -> None:
        ranks = team.ranks
        self._team = team
        self._device = device
        self._longest_interval = longest_interval
        self._stages = StageLog(folder / "stages.jsonl") if folder and team.leads else None
        self._status = Status(folder and folder / "status.json", ranks.rank, ranks.size, device.type)
        self._trace = TeamTrace(folder / "trace.json", team) if folder and trace else None
        #: The watches under way, innermost last, and those that have ended but are not reported yet.
        self.open: list[StageWatch] = []
        self._closed: list[StageWatch] = []
        #: The first watch of the call under way, which the call's verdict is about.
        self._main: StageWatch | None = None
        self.in_call = False
        self._began = self._status_written = time.monotonic()
        self._warned = False
        #: Whether rank 0's clock says that the innermost watch's interval is over.
        self.wants_collecting = False
        #: The verdict on the latest call, once it has one.
        self.verdict: dict[str, Any] | None = None
        #: How much of that call its limit has cost.
        self.lost_seconds = 0.0

    @contextmanager
    def call(self, facts: dict[str, Any], stopped: Callable[[], bool]) -> Iterator[None]:
        """A call of the script's, with the run folder held. `facts` go into the status."""
        own = (self._trace is not None, self._status.inherited() if self._team.leads else {})
        everyones = self._team.meet("starting the logs", own)
        if len({tracing for tracing, _ in everyones}) > 1:
            raise ValueError("Only some ranks have trace=True, but they write one trace. Give all the same.")
        self._status.fields |= {
            **everyones[0][1],
            **facts,
            "state": "running",
            "started": time.time(),
            "error": None,
        }
        self._began, self._main, self._closed, self.verdict = time.monotonic(), None, [], None
        self.in_call = True
        try:
            self._write_status()
            with nullcontext() if self._trace is None else self._trace.recording.running():
                yield
            self.collect()
            [signalled] = self._team.vote([stopped()], "ending the logs")
            self._gather_trace(only_if_full=False)
            self._write_status(state="stopped" if signalled else "finished")
        except BaseException as error:
            self._record_failure(error)
            raise
        finally:
            self.in_call, self._main = False, None

    def watch(self, loader: Loader, context: Context) -> StageWatch:
        watch = StageWatch(loader, context, device_clock(self._device), self._note_closed)
        watch.due = time.monotonic() + self._interval()
        self.open.append(watch)
        if self.in_call and self._main is None and context.mode == self._status.fields["mode"]:
            self._main = watch
        return watch

    def end_interval(self, watch: StageWatch) -> None:
        """One rank calls this by its own clock. Several ranks report only where they meet anyway."""
        watch.due = time.monotonic() + self._interval()
        if self._team.several:
            self.wants_collecting = self._team.leads
            self._write_status()
        else:
            self._report([*self._closed, watch])

    def collect(self) -> None:
        """Report the watches that have ended, or if there are none, the innermost one's interval."""
        self._report(self._closed or self.open[-1:])

    def _note_closed(self, watch: StageWatch) -> None:
        self.open.remove(watch)
        self._closed.append(watch)

    def _report(self, watches: list[StageWatch]) -> None:
        self._closed, self.wants_collecting = [], False
        for watch in watches:
            if watch.has_news:
                watch.values.read()
                self._compare(watch)
        if self._trace is not None and watches:
            self._gather_trace(only_if_full=True)
        if self._main in watches or time.monotonic() - self._status_written >= self._interval():
            self._write_status()

    def _compare(self, watch: StageWatch) -> None:
        team, line = self._team, self._cut(watch)
        whole = watch.whole().as_dict() if watch is self._main else None
        # Only some ranks' lines are kept, so all the others send is their pace.
        leaders = whole if team.leads else None
        everyones = team.meet(_DOING, (pace_of(line), whole and pace_of(whole), leaders))
        paces, whole_paces, (leaders, *_) = zip(*everyones, strict=True)
        kept = team.ranks.rank in ranks_to_keep(paces, MOST_RANKS)
        lines = team.meet(_DOING, line if kept else None)
        if team.leads:
            straggler, now = find_straggler(paces), time.time()
            self._append([with_straggler({**each, "time": now}, straggler) for each in lines if each])
            if straggler is not None:
                logger.info("%s", straggler.advice)
        if leaders is not None:
            self._judge(watch, with_straggler({**leaders, "rank": None}, find_straggler(whole_paces)))

    def _judge(self, watch: StageWatch, whole: Line) -> None:
        mode, fields = watch.context.mode, self._status.fields
        self.verdict = {"mode": mode} | {x: whole[x] for x in ("bottleneck", "gain", "advice", "straggler")}
        # The gain is small where a second stage is as slow, and the waits are small where the GIL is lost.
        share = max(1 - 1 / max(1.0, whole["gain"]), sum(whole["waits"].values()))
        self.lost_seconds = seconds_of(whole) * share
        # The test after training does not take the place of the verdict on the training.
        earlier = fields["verdict"]
        if mode == "train" or not (isinstance(earlier, dict) and earlier.get("mode") == "train"):
            fields["verdict"] = self.verdict

    def _cut(self, watch: StageWatch) -> dict[str, Any]:
        interval, context = watch.cut(), watch.context
        if self._team.leads:
            logger.info("Stages of %s, up to step %d:\n%s", context.mode, context.step, interval)
        place = {"mode": context.mode, "model": context.model.name, "step": context.step}
        return {
            "time": time.time(),
            "rank": self._team.ranks.rank,
            **place,
            **interval.as_dict(),
            "values": watch.values.take(),
        }

    def _record_failure(self, error: BaseException) -> None:
        """With no collective, since the other ranks may know nothing of it."""
        unreported, self._closed = [watch for watch in self._closed if watch.has_news], []
        self._note_place()
        with self._writing():
            self._status.write_error(error)
        if self._team.leads:
            self._append([with_straggler(self._cut(watch), None) for watch in unreported])
            if self._trace is not None:
                with self._writing():
                    self._trace.write()

    def _append(self, lines: list[dict[str, Any]]) -> None:
        if self._stages is not None and lines:
            with self._writing():
                self._stages.append(lines)

    def _gather_trace(self, *, only_if_full: bool) -> None:
        if self._trace is not None and self._trace.gather(only_if_full=only_if_full):
            with self._writing():
                self._trace.write()

    def _write_status(self, **changes: Any) -> None:
        if self.in_call and self._team.leads:
            now = time.monotonic()
            # It is written between steps, so steps that outlast an interval set the pace.
            interval = max(self._interval(), now - max(self._status_written, self._began))
            self._status_written = now
            self._note_place()
            with self._writing():
                self._status.write(interval=interval, **changes)

    def _note_place(self) -> None:
        if self._main is not None:
            self._status.fields |= {"epoch": self._main.context.epoch, "step": self._main.context.step}

    def _interval(self) -> float:
        age = time.monotonic() - self._began
        return min(self._longest_interval, max(_SHORTEST_INTERVAL, age * _SHARE_OF_AGE))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """These files only describe the run, so the run does not end for want of them."""
        try:
            yield
        except OSError as error:
            if not self._warned:
                self._warned = True
                logger.warning("A log could not be written, so it will have gaps: %s", error)
