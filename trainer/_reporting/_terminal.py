"""What a run says on standard error. Progress is a bar on a terminal, and plain lines elsewhere."""

import logging
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from ...pipeline._internal import Bar
from ._timing import Clocks
from ._watch import UNNAMED, Place
from ._whole_call import TRAINING, Judgement

logger = logging.getLogger("headrace.trainer")

_SECONDS_PER_REDRAW = 0.2
#: Reading the means drains a GPU's queue.
_SECONDS_PER_GPU_READ = 5.0
#: A limit that has cost fewer seconds than this is not worth advice.
_WORTH_SAYING = 0.5
#: The same for `evaluate` and `predict`, which otherwise end without a verdict.
_WORTH_SAYING_OF_A_PASS = 5.0

Values = Mapping[str, Any]


class Terminal:
    """Says nothing unless it is `aloud`. Among several trainers, only the first one's is."""

    def __init__(self, clocks: Clocks, *, aloud: bool, among_trainers: bool = False) -> None:
        self._clocks = clocks
        self._aloud = aloud
        self._trainer = "trainer 0, " if among_trainers else ""
        self._said_all_is_well = self._said_resumed = False

    def resumed(self, place: Place, folder: Path | None) -> None:
        """Say so once, or a finished run that is started again would end without a word."""
        if self._aloud and not self._said_resumed:
            _say(f"Resumed {folder} at step {place.step:,}; epochs finished: {place.epoch:,}")
        self._said_resumed = True

    def progress(
        self, place: Place, batches: int | None, means: Callable[[], Values], *, mid_epoch: bool
    ) -> "Progress | None":
        return Progress(self._title(place, mid_epoch), batches, means, self._clocks) if self._aloud else None

    def finished(self, place: Place, metrics: Callable[[], Values], *, mid_epoch: bool) -> None:
        if self._aloud:
            _show(self._title(place, mid_epoch), metrics())

    def conclude(self, whole: Judgement, *, trained: bool) -> None:
        """Give the verdict on a call."""
        logger.info("Over the whole call, %s", whole.advice)
        if not trained:
            if self._aloud and whole.lost >= _WORTH_SAYING_OF_A_PASS:
                _say(whole.advice)
            return
        advice, all_is_well = whole.advice, whole.lost < _WORTH_SAYING
        if (whole.bottleneck, whole.activity) == ("compute", TRAINING):
            advice = f"data loading is not the limit; {advice}" if whole.fed else advice
        elif all_is_well:
            limit = whole.activity if whole.bottleneck == "compute" else whole.bottleneck
            advice = f"waiting for {limit} limits this run, but has cost only {whole.lost:.2f} s."
        # A script may call `train` for every few steps.
        if self._aloud and not (all_is_well and self._said_all_is_well):
            _say(advice)
        self._said_all_is_well = all_is_well

    def _title(self, place: Place, mid_epoch: bool) -> str:
        model = "" if place.model == UNNAMED else f"{place.model}, "
        step = f"step {place.step:,}, " if mid_epoch else ""
        return f"{self._trainer}{model}epoch {place.epoch + mid_epoch}, {step}{place.mode}"


class Progress:
    """Shows one pass over a loader."""

    def __init__(self, title: str, batches: int | None, means: Callable[[], Values], clocks: Clocks) -> None:
        self._title = title
        self._batches = batches
        self._means = means
        self._on_terminal = sys.stderr.isatty()
        self._pause = _SECONDS_PER_REDRAW if self._on_terminal else clocks.between_lines
        self._bar: Bar | None = None
        self._next_read = 0.0
        self._next_update = 0.0 if self._on_terminal else clocks.now() + self._pause

    def update(self, done: int, now: float) -> None:
        if now < self._next_update:
            return
        self._next_update = now + self._pause
        if not self._on_terminal:
            total = "" if self._batches is None else f" of {self._batches:,}"
            _show(f"{self._title}, batch {done:,}{total}", self._means())
            return
        if self._bar is None:
            self._bar = Bar(
                desc=self._title, total=self._batches, initial=done, unit="batch", leave=False, miniters=0
            )
        if now >= self._next_read:
            self._next_read = now + _SECONDS_PER_GPU_READ * torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
            self._bar.set_postfix_str(_numbers(self._means()), refresh=False)
        self._bar.update(done - self._bar.n)

    def leave_out(self, seconds: float) -> None:
        """That time was not the pass's, so it does not lower the rate."""
        if self._bar is not None:
            self._bar.start_t += seconds
            self._bar.last_print_t += seconds

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _show(title: str, metrics: Values) -> None:
    """Print a line of the metrics that are single numbers, above any bar."""
    values = _numbers(metrics)
    counted = f"{values} ({metrics['samples']:,} samples)" if values else f"{metrics['samples']:,} samples"
    Bar.write(f"{title}: {counted}" if metrics["samples"] else title, file=sys.stderr)


def _say(text: str) -> None:
    """Print one line, above any bar. A stage's or a host's name cannot steer the terminal."""
    Bar.write(text if text.isprintable() else repr(text), file=sys.stderr)


def _numbers(metrics: Values) -> str:
    numbers = {name: x for name, x in metrics.items() if name != "samples" and not isinstance(x, list)}
    return ", ".join(f"{name} {value:.4g}" for name, value in numbers.items())
