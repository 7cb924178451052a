"""`Tournament`, and how the trainers of a job begin and end a call of `train` together."""

import math
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from torch.nn.parameter import is_lazy

from ...pipeline._internal import whole_number
from ...store._internal import Peers
from .._loops._evaluation import Evaluator
from .._loops._training import Interlude
from .._model._model import Model, model_core
from .._reporting._json_lines import JsonLines, encode
from .._resuming._run_state import RunState
from .._state._callback import Callback
from .._state._context import Context, record_of
from .._state._course import Limits
from .._state._settings import Settings
from .._team._signals import Signals
from ._contest import Contest, Mutation, Scores, costs
from ._match import Referee
from ._rounds import Rounds


class Tournament(Callback):
    """Has the trainers of `world().split(n)` meet in pairs, and each adopt its partner's model if better.

    Each trainer scores both models on its own `tournament` loader.

    Args:
        steps: How many optimizer steps a trainer takes between rounds.
        metrics: For each value that counts, whether `"min"` or `"max"` is better. The partner's model must be
            strictly better on all. The default is `{"loss": "min"}`.
        mutate: `mutate(model, rng)` is called after an adoption, with the same NumPy generator on all the
            trainer's ranks. It may change the weights and the optimizer's settings.

    Attributes:
        scores: After `train`, the metrics of each trainer's final model on its tournament data.
        best: After `train`, the trainer whose score is best on the first metric; the others break ties.
    """

    def __init__(
        self,
        *,
        steps: int,
        metrics: Mapping[str, Literal["min", "max"]] | None = None,
        mutate: Mutation | None = None,
    ) -> None:
        steps = whole_number("steps", steps, 1)
        metrics = {"loss": "min"} if metrics is None else metrics
        if not (
            isinstance(metrics, Mapping) and metrics and all(x in ("min", "max") for x in metrics.values())
        ):
            raise ValueError(
                f"metrics={metrics!r} does not say which model is better. Pass 'min' or 'max' for each value "
                "that counts, as in {'loss': 'min'}."
            )
        if not (mutate is None or callable(mutate)):
            raise TypeError(f"mutate is {mutate!r}. Pass a function mutate(model, rng).")
        self.scores: list[dict[str, float]] = []
        self.best: int | None = None
        self._contest = Contest(steps, dict(metrics), mutate)

    def on_train_begin(self, context: Context) -> None:
        self._contest.stopped_in = None
        if context.step == 0:
            self._contest.played.pop(context.model.name, None)

    def on_train_end(self, context: Context) -> None:
        if record_of(context).stopping:
            self._contest.stopped_in = self._contest.call

    def state_dict(self) -> dict[str, Any]:
        return {"played": dict(self._contest.played), "stopped_in": self._contest.stopped_in}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._contest.played, self._contest.stopped_in = dict(state["played"]), state["stopped_in"]


@contextmanager
def among_trainers(
    run: RunState, evaluator: Evaluator, model: Model, limits: Limits, signals: Signals, *, aloud: bool
) -> Iterator[Interlude]:
    """Goes around each call of `train`, also one that is skipped: another trainer may not skip it."""
    if not (tournaments := [each for each in run.hooks.callbacks if isinstance(each, Tournament)]):
        yield Interlude()
        return
    peers, tournament = _check(run.settings, tournaments), tournaments[0]
    contest, folder = tournament._contest, run.folder.run_dir
    if folder is None:
        signals.share_with(peers, "in a tournament. Nothing was saved, since its trainers have no run_dir.")
    else:
        signals.share_with(peers, f"in a tournament. It is saved in {folder}; start it again to go on.")
    _wait_for_all(peers, signals)
    peers.everyone.agree("beginning a tournament", _facts(contest, model, folder))
    tournament.scores, tournament.best = [], None
    contest.call = run.calls.name_training(f"{model.name!r}, {limits.common}")
    try:
        rounds = Rounds(contest, run, Referee(evaluator, peers, contest.metrics), peers, model, signals)
        yield rounds
        finals = peers.meet("ending a tournament", rounds.sit_out())
    finally:
        contest.call = None
    if None not in finals:
        tournament.scores = scores = [each for each in finals if each is not None]
        tournament.best = best = min(range(len(scores)), key=lambda x: costs(scores[x], contest.metrics))
        if min(costs(scores[best], contest.metrics)) == math.inf:
            raise FloatingPointError(
                f"All the trainers have diverged, so none is the best: their scores are {scores}. Look at "
                "the data, or lower the learning rates."
            )
        if peers.everyone.rank == 0:
            _announce(model.name, contest.rounds, best, scores, folder, aloud=aloud)


def _wait_for_all(peers: Peers, signals: Signals) -> None:
    """A signal may have ended another trainer between two tournaments, while it evaluated, say."""
    try:
        peers.assemble("beginning a tournament", signals.exit_if_others_have)
    except RuntimeError:  # a rank has ended
        signals.exit_if_others_have()
        raise


def _check(settings: Settings, tournaments: list[Tournament]) -> Peers:
    if len(tournaments) > 1:
        raise ValueError(f"The trainer has {len(tournaments)} Tournaments, but can play in one. Pass one.")
    if tournaments[0]._contest.call is not None:
        raise RuntimeError(
            "train was called from within a tournament, whose other trainers would not follow. Use a Trainer "
            "without this Tournament for that."
        )
    if settings.loaders.get("tournament") in (None, settings.loaders["train"]):
        raise ValueError(
            "A Tournament scores models in the middle of an epoch, on a Loader of its own. Give the trainer "
            "one under 'tournament'."
        )
    if (peers := settings.team.group.peers) is None:
        raise ValueError(
            "The trainer's ranks are not one of several groups, so its Tournament would have no partner. "
            "Give each of its loaders ranks=world().split(n)."
        )
    return peers


def _facts(contest: Contest, model: Model, folder: Path | None) -> dict[str, Any]:
    """What trainers must have in common to trade models."""
    core = model_core(model)
    shapes = {
        f"the shape of {name!r}": tuple(value.shape)
        for name, value in core.layout.outline().items()
        if not is_lazy(value) and hasattr(value, "shape")
    }
    settings = {"run_dir": folder and str(folder), "the model's name": model.name}
    return settings | {"metrics": list(contest.metrics.items())} | core.parts.recipe() | shapes


def _announce(
    model: str, rounds: int, best: int, scores: list[Scores], folder: Path | None, *, aloud: bool
) -> None:
    if folder is not None:
        standings = {"model": model, "rounds": rounds, "best": best, "scores": dict(enumerate(scores))}
        JsonLines(folder / "standings.json").replace([encode(standings)])
    if aloud:
        values = ", ".join(f"{name} {value:.4g}" for name, value in scores[best].items())
        print(f"trainer {best} is the best of {len(scores)} after round {rounds}: {values}", file=sys.stderr)
