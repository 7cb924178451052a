"""Whether a run is alive, how far it has come, and its verdict."""

from dataclasses import dataclass

from ._folder import Trainer
from ._records import UNNAMED, Status, Verdict
from ._words import duration

ENDED = ("finished", "stopped", "failed")
#: A running job is late after this many of its intervals, and a margin for clocks and slow file systems.
_INTERVALS_OF_GRACE = 3
_SECONDS_OF_GRACE = 60.0
_LINES_FOR_PACE = 30


@dataclass(frozen=True)
class Progress:
    text: str
    share: float | None
    seconds_left: float | None


def state(trainer: Trainer, now: float) -> str:
    """The status file's word, or "silent", "waiting" (no logs) or "unknown" (logs without a status)."""
    status = trainer.status
    if status is None:
        return "waiting" if trainer.empty else "unknown"
    patience = _INTERVALS_OF_GRACE * (status.interval or 0.0) + _SECONDS_OF_GRACE
    return "silent" if status.state == "running" and now - status.time > patience else status.state


def about_state(trainer: Trainer, now: float) -> str:
    """What follows the state's name."""
    status, word = trainer.status, state(trainer, now)
    if status is None:
        return "for the first logs" if word == "waiting" else "state: there is no readable status.json"
    age = duration(max(0, round(now - status.time)))
    if word == "silent":
        return f"for {age}: the job was probably killed, or is stuck"
    return f"as of {age} ago" if word == "running" else f"{age} ago"


def setting(status: Status) -> str:
    """The model, ranks and device."""
    ranks = f"{status.ranks:,} rank{'s' * (status.ranks > 1)}" if status.ranks else ""
    return ", ".join(filter(None, [status.model * (status.model != UNNAMED), ranks, status.device]))


def verdict(trainer: Trainer) -> Verdict | None:
    """The verdict over the whole call or, failing that, of the latest interval."""
    if trainer.status and trainer.status.verdict.advice:
        return trainer.status.verdict
    judged = [line for line in trainer.intervals if line.verdict.advice]
    trained = [line for line in judged if line.mode == "train"]
    return (trained or judged)[-1].verdict if judged else None


def progress(trainer: Trainer, now: float) -> Progress | None:
    """Progress towards whichever limit will come first."""
    status = trainer.status
    if status is None or status.step is None:
        return None
    epochs, seconds, steps = status.limits["epochs"], status.limits["seconds"], _last_step(status)
    shares, times = [], []
    if steps:
        shares.append(status.step / steps)
        if pace := _steps_per_second(trainer, status):
            times.append((steps - status.step) / pace)
    if epochs and status.epoch is not None:
        shares.append(status.epoch / epochs)
    if seconds and status.started is not None:
        shares.append((status.time - status.started) / seconds)
        times.append(status.started + seconds - status.time)
    running = state(trainer, now) == "running"
    left = max(0.0, min(times) - max(0.0, now - status.time)) if times and running else None
    parts = [f"step {status.step:,}" + (f" of {steps:,.0f}" if steps else "")]
    if status.epoch is not None:
        parts.insert(0, f"{status.epoch:,}" + (f" of {epochs:,.0f}" if epochs else "") + " epochs")
    if left is not None:
        parts.append(f"about {duration(round(left))} left")
    return Progress(", ".join(parts), min(1.0, max(0.0, *shares)) if shares else None, left)


def _last_step(status: Status) -> float | None:
    by_epochs = (status.limits["epochs"] or 0) * (status.steps_per_epoch or 0)
    return min(filter(None, [by_epochs, status.limits["batches"]]), default=None)


def _steps_per_second(trainer: Trainer, status: Status) -> float | None:
    """By the clock, so that validation counts, and within this call, so that no outage does."""
    marks = [
        (line.time, line.step)
        for line in trainer.intervals
        if line.rank == 0 and line.model == status.model and line.step is not None
        if (status.started or 0.0) <= line.time < status.time
    ]
    if not marks or status.step is None:
        return None
    then, step = marks[-_LINES_FOR_PACE:][0]
    return (status.step - step) / (status.time - then) if status.step > step else None
