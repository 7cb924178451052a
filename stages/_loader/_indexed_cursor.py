"""The cursor over data with a length, whose state also holds the run's batch sizes and mixture."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ...pipeline._internal import whole_number
from .._orders import Leg, Timeline, resumed_stages
from ._cursor import Cursor
from ._schedule import Position, Schedule

_log = logging.getLogger("headrace.loader")


class IndexedCursor(Cursor):
    schedule: Schedule
    _free = ("batch_size",)

    def __init__(self, schedule: Schedule, identity: Mapping[str, Any], skip_bad: int) -> None:
        super().__init__(identity, skip_bad, speaks=schedule.rank == 0)
        self.schedule = schedule
        if self._speaks and schedule.order.note:
            _log.warning("%s", schedule.order.note)  # the level that shows by default

    def resize(self, schedule: Schedule, identity: Mapping[str, Any]) -> None:
        self.schedule, self._identity = replace(schedule, fills_ranks=self.schedule.fills_ranks), identity
        if self._position.step >= self.schedule.steps:
            self._position, self._loop = Position(self._position.epoch + 1, 0), None

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if self._position.step == 0:  # an epoch that is done again has the batch size of now
            timeline = self.schedule.timeline.changed(*self._position, self.schedule.batch_size)
            self.schedule = self.schedule.following(timeline)

    def state(self) -> dict[str, Any]:
        state, timeline = super().state(), self.schedule.timeline
        if len(timeline.legs) > 1:
            state |= {"version": 2, "batch_sizes": [list(leg[:3]) for leg in timeline.legs]}
        if timeline.stages:
            state["mixture"] = [[step, list(shares)] for step, shares in timeline.stages]
        return state

    def _follow(self, state: Mapping[str, Any], position: Position) -> Position:
        own, size = self.schedule, self.schedule.batch_size
        saved = _timeline_in(state, own.timeline, position)
        if state["batch_size"] == size and "just loaded" in state:  # a copy may stand before a change
            timeline = saved
        else:
            done = saved.steps_before(position.epoch) + position.step
            stages = resumed_stages(saved.stages, own.order.stages, done)
            timeline = replace(saved.changed(*position, size), stages=stages)
        schedule, sample = own.following(timeline), timeline.position(*position)
        left = position.step < schedule.steps_in(position.epoch)
        if not (left or own.drop_last):
            raise ValueError(
                f"the state stands before a last batch too small for {own.ranks} ranks, whose samples would "
                "be missed. Resume on as many ranks as before."
            )
        if self._speaks and state["batch_size"] != size and schedule is not own:
            _log.warning(
                "The batch size was %d and is now %d. Epoch %d goes on at step %d with its next sample, "
                "after %d of %d.",
                state["batch_size"],
                size,
                *position,
                sample,
                timeline.size,
            )
        self.schedule = schedule
        return position if left else Position(position.epoch + 1, 0)

    def _checked(self, state: Mapping[str, Any]) -> tuple[Position, set[int]]:
        size = self.schedule.batch_size
        if (
            self.schedule.order.fixes_batch_size
            and isinstance(state, Mapping)
            and state.get("batch_size", size) != size
        ):
            raise ValueError(
                f"the state is from another loader: batch_size was {state['batch_size']!r} and is now "
                f"{size}, and an order that is a function of the step has other samples at another size. "
                "Resuming would repeat some samples and miss others. Restore that size, or start afresh."
            )
        return super()._checked(state)


def _timeline_in(state: Mapping[str, Any], own: Timeline, position: Position) -> Timeline:
    try:
        sizes = state["batch_sizes"] if state["version"] > 1 else [[0, 0, state["batch_size"]]]
        legs = [Leg(*map(whole_number, Leg._fields[:3], leg, (0, 0, 1))) for leg in sizes]
        stages = tuple(
            (whole_number("step", step, 0), tuple(map(float, shares)))
            for step, shares in (state["mixture"] if own.stages else ())
        )
        timeline = replace(own, legs=(legs[0],), stages=stages)
        if legs[0][:2] != (0, 0) or legs[-1].batch_size != state["batch_size"] or legs != sorted(legs):
            raise ValueError("the batch sizes do not lead from step 0 to its own")
        if own.stages and stages[0][0]:
            raise ValueError("the mixture does not begin at step 0")
        for leg in legs[1:]:
            timeline = _reaching(timeline, *leg[:2]).changed(*leg[:3])
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"this loader state has format {state['version']}, but is damaged ({error!r}). Pass what "
            "Loader.state_dict() returned, unchanged."
        ) from None
    return _reaching(timeline, *position)


def _reaching(timeline: Timeline, epoch: int, step: int) -> Timeline:
    if step >= (steps := timeline.steps(epoch)):
        raise ValueError(f"the state's step is {step}, but an epoch has {steps}")
    return timeline
