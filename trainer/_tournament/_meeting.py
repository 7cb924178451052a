"""How the trainers of a job begin and end a call of `train` together."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.nn.parameter import is_lazy

from ...store._internal import Peers, group_of
from .._loops._setup import Setup
from .._model._model import Model
from .._reporting._json_lines import JsonLines, encode
from .._resuming._model_state import recipe_of
from .._resuming._run_folder import common_folder
from .._state._course import Limits
from .._team._signals import Signals
from ._callback import Tournament
from ._rounds import Rounds
from ._selection import Scores, costs


def rounds_of(setup: Setup) -> Rounds | None:
    """The rounds of the call of `train` that is under way, if the trainer is in a tournament."""
    return next((each._rounds for each in _tournaments(setup)), None)


@contextmanager
def among_trainers(setup: Setup, model: Model, limits: Limits, signals: Signals) -> Iterator[None]:
    """Goes around each call of `train`, also one that is skipped: another trainer may not skip it."""
    if not (tournaments := _tournaments(setup)):
        yield
        return
    peers, tournament = _check(setup, tournaments), tournaments[0]
    own = setup.run.folder.path
    folder = None if own is None else common_folder(own, setup.team.ranks)
    if folder is None:
        signals.share_with(peers, "in a tournament. Nothing was saved, since its trainers have no run_dir.")
    else:
        signals.share_with(peers, f"in a tournament. It is saved in {folder}; start it again to go on.")
    _wait_for_all(peers, signals)
    peers.everyone.agree("beginning a tournament", _facts(tournament, model, folder))
    call = setup.run.calls.name_training(f"{model.name!r}, {limits.common}")
    tournament.scores, tournament.best = [], None
    tournament._rounds = Rounds(tournament, setup, peers, model, call, signals)
    try:
        yield
        scores = peers.meet("ending a tournament", tournament._rounds.sit_out())
    finally:
        tournament._rounds = None
    if None not in scores:
        _rank(tournament, [each for each in scores if each is not None])
        if peers.everyone.rank == 0:
            _announce(tournament, model, folder, aloud=setup.reporter.shows_progress)


def _wait_for_all(peers: Peers, signals: Signals) -> None:
    """A signal may have ended another trainer between two tournaments, while it evaluated, say."""
    try:
        peers.assemble("beginning a tournament", signals.exit_if_others_have)
    except RuntimeError:  # a rank has ended
        signals.exit_if_others_have()
        raise


def _tournaments(setup: Setup) -> list[Tournament]:
    return [each for each in setup.callbacks if isinstance(each, Tournament)]


def _check(setup: Setup, tournaments: list[Tournament]) -> Peers:
    if len(tournaments) > 1:
        raise ValueError(f"The trainer has {len(tournaments)} Tournaments, but can play in one. Pass one.")
    if tournaments[0]._rounds is not None:
        raise RuntimeError(
            "train was called from within a tournament, whose other trainers would not follow. Use a Trainer "
            "without this Tournament for that."
        )
    if setup.loaders.get("tournament") in (None, setup.loaders["train"]):
        raise ValueError(
            "A Tournament scores models in the middle of an epoch, on a Loader of its own. Give the trainer "
            "one under 'tournament'."
        )
    if (peers := group_of(setup.team.ranks).peers) is None:
        raise ValueError(
            "The trainer's ranks are not one of several groups, so its Tournament would have no partner. "
            "Give each of its loaders ranks=world().split(n)."
        )
    return peers


def _facts(tournament: Tournament, model: Model, folder: Path | None) -> dict[str, Any]:
    """What trainers must have in common to trade models."""
    shapes = {
        f"the shape of {name!r}": tuple(value.shape)
        for name, value in model._layout.outline().items()
        if not is_lazy(value) and hasattr(value, "shape")
    }
    settings = {"run_dir": folder and str(folder), "the model's name": model.name}
    return settings | {"metrics": list(tournament._metrics.items())} | recipe_of(model) | shapes


def _rank(tournament: Tournament, scores: list[Scores]) -> None:
    tournament.scores = scores
    tournament.best = min(range(len(scores)), key=lambda each: costs(scores[each], tournament._metrics))


def _announce(tournament: Tournament, model: Model, folder: Path | None, *, aloud: bool) -> None:
    best, scores, rounds = tournament.best, tournament.scores, tournament._count
    assert best is not None
    if folder is not None:
        standings = {"model": model.name, "rounds": rounds, "best": best, "scores": dict(enumerate(scores))}
        JsonLines(folder / "standings.json").replace([encode(standings)])
    if aloud:
        values = ", ".join(f"{name} {value:.4g}" for name, value in scores[best].items())
        print(f"trainer {best} is the best of {len(scores)} after round {rounds}: {values}", file=sys.stderr)
