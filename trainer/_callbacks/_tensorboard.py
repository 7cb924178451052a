"""Scalars for TensorBoard."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...pipeline._internal import whole_number
from ...stages._internal import require
from .._metrics._means import Metrics, Totals
from .._resuming._run_state import run_of
from .._state._callback import Callback
from .._state._context import Context, record_of
from ._built_in import course_of, folder_name

if TYPE_CHECKING:
    from ._event_file import EventFile

logger = logging.getLogger("headrace.trainer")

#: Each number of a metric becomes a chart, and a confusion matrix of 1,000 classes would be a million.
_MOST_NUMBERS = 100


class TensorBoard(Callback):
    """Writes scalars to `run_dir/tensorboard/MODEL/` from rank 0, against the count of optimizer steps.

    Each epoch and evaluation gives `MODE/NAME` for each value.

    Args:
        steps: Write `step/loss` and `step/learning_rate` at each multiple of this many optimizer steps.
    """

    def __init__(self, *, steps: int = 50) -> None:
        self._steps = whole_number("steps", steps, 1)
        require("tensorboard", extra="tensorboard", needed_by="TensorBoard")
        self._files: dict[Path, EventFile] = {}
        self._too_large: set[str] = set()
        #: The optimizer step under way, if it is to be written, with its batches' losses and its rates.
        self._due: int | None = None
        self._losses = Metrics()
        self._rates: list[float] = []

    def on_train_begin(self, context: Context) -> None:
        course = course_of(context)
        self._losses = Metrics()

        def is_ahead(tag: str, step: int) -> bool:
            return course.is_behind({"mode": tag.partition("/")[0], "step": step})

        team = run_of(context).settings.team
        team.by_leader("matching the events to the checkpoint", lambda: self._file(context).drop(is_ahead))

    def on_batch_begin(self, context: Context) -> None:
        if context.mode == "train":
            self._due = None if (context.step + 1) % self._steps else context.step + 1
            if self._due and context.model.optimizer is not None:
                groups = context.model.optimizer.param_groups
                self._rates = [float(group.get("lr", math.nan)) for group in groups]

    def on_batch_end(self, context: Context) -> None:
        if context.mode == "train" and self._due:
            for name, loss in record_of(context).losses:
                self._losses.add({name: loss}, 0)
            if context.step == self._due:
                self._write_step(context)

    def on_epoch_end(self, context: Context) -> None:
        self._write_metrics(context)

    def on_evaluate_end(self, context: Context) -> None:
        # Otherwise the weights belong to no step of the run, and metrics.jsonl leaves it out too.
        if not run_of(context).catching_up:
            self._write_metrics(context)

    def _join_trainer(self, run_dir: Path | None, callbacks: Sequence[Callback]) -> None:
        self._files = {}  # those of an earlier trainer may be gone
        if run_dir is None:
            raise ValueError(
                "TensorBoard was given but no run_dir, so it has nowhere to write. Pass run_dir."
            )

    def _before_save(self, context: Context) -> None:
        for file in self._files.values():
            file.sync()

    def _write_step(self, context: Context) -> None:
        team = run_of(context).settings.team
        own, self._losses = self._losses, Metrics()
        own.complete()
        sums: Totals = {}
        for rank in team.meet("summing a step's loss", own.sums):
            for name, (total, weight) in rank.items():
                so_far = sums.get(name, (0.0, 0.0))
                sums[name] = so_far[0] + total, so_far[1] + weight
        if team.leads:
            scalars = {f"step/{name}": mean for name, mean in own.means_of(sums).items()}
            for group, rate in enumerate(self._rates):
                scalars[f"step/learning_rate/{group}" if group else "step/learning_rate"] = rate
            self._file(context).add(context.step, scalars)

    def _write_metrics(self, context: Context) -> None:
        if run_of(context).settings.team.leads:
            self._file(context).add(context.step, self._scalars(context.mode, context.metrics))

    def _scalars(self, mode: str, metrics: Mapping[str, Any]) -> dict[str, float]:
        scalars: dict[str, float] = {}
        for name, value in metrics.items():
            numbers = dict(islice(_numbers(f"{mode}/{name}", value), _MOST_NUMBERS + 1))
            if len(numbers) > _MOST_NUMBERS:
                if name not in self._too_large:
                    logger.warning("%r has too many numbers to chart. Read it from metrics.jsonl.", name)
                self._too_large.add(name)
            elif name != "samples":
                scalars |= numbers
        return scalars

    def _file(self, context: Context) -> "EventFile":
        from ._event_file import EventFile

        run_dir = run_of(context).folder.path
        assert run_dir is not None
        folder = run_dir / "tensorboard" / folder_name(context.model.name)
        if folder not in self._files:
            self._files[folder] = EventFile(folder)
        return self._files[folder]


def _numbers(tag: str, value: Any) -> Iterator[tuple[str, float]]:
    """Each number of nested lists, which may be ragged, as a precision-recall curve's are."""
    if isinstance(value, list):
        for place, item in enumerate(value):
            yield from _numbers(f"{tag}/{place}", item)
    else:
        yield tag, float(value)
