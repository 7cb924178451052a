"""The trainers of a job side by side, as both viewers list them."""

from collections import Counter

from . import _words
from ._curves import title
from ._folder import Run, Trainer
from ._state import state


def census(run: Run, now: float) -> str:
    states = Counter(state(trainer, now) for trainer in run.trainers)
    return f"{len(run.trainers):,} trainers: " + ", ".join(f"{n:,} {word}" for word, n in states.items())


def foremost(run: Run, now: float, count: int) -> list[Trainer]:
    """So many trainers, in order: the one shown, those in trouble and the best are sure to be among them."""

    def dullness(trainer: Trainer) -> tuple[bool, ...]:
        well = state(trainer, now) not in ("failed", "silent")
        return trainer is not run.shown, well, trainer.number != run.best

    return sorted(sorted(run.trainers, key=dullness)[:count], key=lambda trainer: trainer.number or 0)


def table(run: Run, now: float, count: int) -> list[list[str]]:
    """A row of headings, and a row for each of the foremost trainers."""
    results = [line for line in run.shown.results if line.values]
    judged = [line for line in results if line.mode == "validation"] or results
    model, mode, names = (
        (judged[-1].model, judged[-1].mode, [*judged[-1].values][:2]) if judged else ("", "", [])
    )
    headings = [f"{mode} {_words.shortened(title(model, name), 24)}" for name in names]
    rows = [["trainer", "state", "step", *headings, "adopted"]]
    for trainer in foremost(run, now, count):
        own = [line.values for line in trainer.results if (line.model, line.mode) == (model, mode)]
        adopted = sum(match.adopted for match in trainer.matches)
        rows.append(
            [
                f"{trainer.number}{' (best)' * (trainer.number == run.best)}",
                state(trainer, now),
                _words.count(trainer.status.step if trainer.status else None),
                *(_words.metric(own[-1][n]) if own and n in own[-1] else _words.UNKNOWN for n in names),
                f"{adopted:,} of {len(trainer.matches):,}" if trainer.matches else _words.UNKNOWN,
            ]
        )
    return rows
