"""Whether a run is alive, how far it has come, its verdict, and its trainers side by side."""

from collections import Counter
from dataclasses import dataclass

from ._folder import Run, Trainer
from ._history import title
from ._records import UNNAMED, Status
from ._words import UNKNOWN, count, duration, metric, shortened, use_of_time

ENDED = ("finished", "stopped", "failed")
#: A running job is late after this many of its intervals, and a margin for clocks and slow file systems.
_INTERVALS_OF_GRACE = 3
_SECONDS_OF_GRACE = 60.0
_LINES_FOR_PACE = 30


@dataclass(frozen=True)
class Progress:
    text: str
    share: float | None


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


def verdict(trainer: Trainer) -> list[str]:
    """Paragraphs on the whole call and on an evaluation after it or, failing that, on the latest interval."""
    status = trainer.status
    if status and (advice := status.verdict["advice"]):
        later = status.later_verdict
        afterwards = later["advice"] and f"Afterwards, in {later['mode']}: {later['advice']}"
        return list(filter(None, [advice, use_of_time(status.verdict["seconds"]), afterwards]))
    judged = [line for line in trainer.intervals if line.advice]
    trained = [line for line in judged if line.mode == "train"]
    return [str(line.advice) for line in (trained or judged)[-1:]]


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
    return Progress(", ".join(parts), min(1.0, max(0.0, *shares)) if shares else None)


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


def census(run: Run, now: float) -> str:
    states = Counter(state(trainer, now) for trainer in run.trainers)
    return f"{len(run.trainers):,} trainers: " + ", ".join(f"{n:,} {word}" for word, n in states.items())


def foremost(run: Run, now: float, most: int) -> list[Trainer]:
    """So many trainers, in order: the one shown, those in trouble and the best are sure to be among them."""

    def dullness(trainer: Trainer) -> tuple[bool, ...]:
        well = state(trainer, now) not in ("failed", "silent")
        return trainer is not run.shown, well, trainer.number != run.best

    return sorted(sorted(run.trainers, key=dullness)[:most], key=lambda trainer: trainer.number or 0)


def standings(run: Run, now: float, most: int) -> list[list[str]]:
    """A row of headings, and a row for each of the foremost trainers."""
    results = [line for line in run.shown.results if line.values]
    judged = [line for line in results if line.mode == "validation"] or results
    model, mode, names = (
        (judged[-1].model, judged[-1].mode, [*judged[-1].values][:2]) if judged else ("", "", [])
    )
    headings = [f"{mode} {shortened(title(model, name), 24)}" for name in names]
    rows = [["trainer", "state", "step", *headings, "adopted"]]
    for trainer in foremost(run, now, most):
        own = [line.values for line in trainer.results if (line.model, line.mode) == (model, mode)]
        rows.append(
            [
                f"{trainer.number}{' (best)' * (trainer.number == run.best)}",
                state(trainer, now),
                count(trainer.status.step if trainer.status else None),
                *(metric(own[-1][n]) if own and n in own[-1] else UNKNOWN for n in names),
                f"{sum(trainer.adoptions):,} of {len(trainer.adoptions):,}" if trainer.adoptions else UNKNOWN,
            ]
        )
    return rows
