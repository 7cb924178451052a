"""The monitor's hold on the terminal."""

import signal
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rich.console import Console, ScreenContext
from rich.control import Control
from rich.text import Text

from ._folder import Run, read_run, runs_nearby
from ._screen import Screen
from ._state import ENDED, state

_SECONDS_PER_READING = 2.0
_SECONDS_PER_SIZE_CHECK = 0.1
#: A script that calls `train` several times is "finished" between the calls, so one such reading is no end.
_READINGS_TO_END = 3


def monitor(folder: Path, trainer: int | None, *, once: bool) -> None:
    console = Console()
    run = _read(folder, trainer)
    if not once and console.file.isatty() and not console.is_dumb_terminal and not _ended(run):
        before = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            with suppress(KeyboardInterrupt), console.screen() as display:
                endings = 0
                while endings < _READINGS_TO_END:
                    screen, size = Screen(console, run, time.time()), None
                    due = time.monotonic() + _SECONDS_PER_READING
                    while size is None or time.monotonic() < due:
                        if size != (size := console.size):
                            _draw(display, screen.lines(size.height))
                        time.sleep(_SECONDS_PER_SIZE_CHECK)
                    run = _read(folder, trainer)
                    endings = endings + 1 if _ended(run) else 0
        finally:
            signal.signal(signal.SIGTERM, before)
    console.print(_joined(Screen(console, run, time.time()).lines()))


def _draw(display: ScreenContext, lines: list[Text]) -> None:
    """In one write and over the last frame, so that nothing flickers or scrolls."""
    with display.console:
        display.console.control(Control.home())
        display.update(_joined(lines))


def _read(folder: Path, trainer: int | None) -> Run:
    run = read_run(folder, trainer, glance=True)
    if run.shown.empty and run.shown.number is None and (hint := runs_nearby(folder)):
        return replace(run, notes=[*run.notes, f"This folder has no logs of its own.{hint}"])
    return run


def _ended(run: Run) -> bool:
    """A trainer that fails ends the job, and the others may get no chance to say so."""
    states = {state(trainer, time.time()) for trainer in run.trainers}
    return "failed" in states or states <= {*ENDED}


def _joined(lines: list[Text]) -> Text:
    for line in lines:
        line.rstrip()
    return Text("\n", no_wrap=True, overflow="crop").join(lines)
