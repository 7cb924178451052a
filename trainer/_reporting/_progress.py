"""Progress on standard error: a bar on a terminal, plain lines elsewhere."""

import sys
import time
from typing import Any, NoReturn

import torch
from tqdm import tqdm

from .._state._context import Context

_SECONDS_PER_REDRAW = 0.2
_SECONDS_PER_LINE = 30.0
#: Reading the means drains a GPU's queue.
_SECONDS_PER_GPU_READ = 5.0


class Progress:
    """Shows one pass over a loader."""

    def __init__(self, context: Context, title: str, batches: int | None) -> None:
        self._context = context
        self._title = title
        self._batches = batches
        self._on_terminal = sys.stderr.isatty()
        self._bar: tqdm[NoReturn] | None = None
        self._next_read = 0.0
        self._next_update = 0.0 if self._on_terminal else time.monotonic() + _SECONDS_PER_LINE

    def update(self, done: int, now: float) -> None:
        if now < self._next_update:
            return
        self._next_update = now + (_SECONDS_PER_REDRAW if self._on_terminal else _SECONDS_PER_LINE)
        if not self._on_terminal:
            total = "" if self._batches is None else f" of {self._batches:,}"
            show(f"{self._title}, batch {done:,}{total}", self._context._metrics.means())
            return
        if self._bar is None:
            self._bar = tqdm(
                desc=self._title, total=self._batches, initial=done, unit="batch", leave=False, miniters=0
            )
        if now >= self._next_read:
            self._next_read = now + _SECONDS_PER_GPU_READ * torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
            self._bar.set_postfix_str(_values(self._context._metrics.means()), refresh=False)
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def show(title: str, metrics: dict[str, Any]) -> None:
    """Print a line of the metrics that are single numbers, above any bar."""
    values = _values(metrics)
    counted = f"{values} ({metrics['samples']:,} samples)" if values else f"{metrics['samples']:,} samples"
    tqdm.write(f"{title}: {counted}" if metrics["samples"] else title, file=sys.stderr)


def say(text: str) -> None:
    """Print one line, above any bar. A stage's or a host's name cannot steer the terminal."""
    tqdm.write(text if text.isprintable() else repr(text), file=sys.stderr)


def _values(metrics: dict[str, Any]) -> str:
    numbers = {name: x for name, x in metrics.items() if name != "samples" and not isinstance(x, list)}
    return ", ".join(f"{name} {value:.4g}" for name, value in numbers.items())
